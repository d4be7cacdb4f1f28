# Shared by the set-up scripts, which run in the checkout's root.

fail() {
    printf 'error: %s\n' "$1" >&2
    printf '%s\n' "${@:2}" >&2
    exit 1
}

can_install() {
    [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null
}

# Runs a command, and shows what it said only if it fails.
quietly() {
    local said
    said=$("$@" 2>&1 </dev/null) || { grep -v '^WARNING: Location' <<<"$said" | tail -n 30 >&2; return 1; }
}

# One set-up at a time, where several builds start at once.
take_turn() {
    if command -v flock >/dev/null; then exec 9<Makefile && flock 9; fi
}

# Installs packages without starting their services, which would open ports or change firewall rules.
apt_install() (
    echo "Installing with apt: $*"
    policy=/usr/sbin/policy-rc.d
    if [ ! -e $policy ]; then
        trap 'rm -f $policy' EXIT
        printf '#!/bin/sh\nexit 101\n' >$policy && chmod +x $policy
    fi
    export DEBIAN_FRONTEND=noninteractive
    # One unreachable third-party source should not stop the install.
    quietly apt-get update || true
    quietly apt-get install --yes --no-install-recommends -o DPkg::Lock::Timeout=300 "$@" ||
        fail "apt could not install $*." "Mend what it says above, then run the command again."
)

# A package's services would otherwise start at the next boot.
disable_services() {
    if command -v systemctl >/dev/null; then systemctl disable "$@" >/dev/null 2>&1 || true; fi
}
