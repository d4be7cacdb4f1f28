# shellcheck shell=bash
# Sourced: installs what the throwaway cluster runs on.

source "$(dirname "${BASH_SOURCE[0]}")/../setup/common.sh"

KUBERNETES_VERSION=1.34.3
ETCD_VERSION=3.4.16
TOOLS=${XDG_CACHE_HOME:-$HOME/.cache}/torchcrate-cluster/$KUBERNETES_VERSION
PATH=$PATH:/usr/sbin:/sbin

# What is needed, and the Debian package that has it.
NEEDS=(
    containerd:containerd runc:runc /usr/lib/cni/bridge:containernetworking-plugins
    docker-registry:docker-registry skopeo:skopeo iptables:iptables ip:iproute2 openssl:openssl
    curl:curl gcc:gcc /usr/include/unistd.h:libc6-dev unshare:util-linux htpasswd:apache2-utils
)
INSTEAD="Or name a cluster and a registry of your own: make test-cluster TEST_CONTEXT=... TEST_REGISTRY=..."

say() { printf '%s\n' "$@" >&2; }

install_tools() {
    [[ $(uname -s) == Linux && $EUID == 0 ]] ||
        fail "The throwaway cluster needs root on Linux. Run this as root." "$INSTEAD"
    install_kubernetes
    install_packages
}

install_packages() {
    local need missing=()
    for need in "${NEEDS[@]}"; do
        [[ ${need%:*} == /* && -e ${need%:*} ]] || command -v "${need%:*}" >/dev/null || missing+=("${need#*:}")
    done
    ((${#missing[@]})) || return 0
    can_install || fail "These are missing (by their Debian names): ${missing[*]}. Install them." "$INSTEAD"
    apt_install "${missing[@]}" >&2
    [[ " ${missing[*]} " != *" docker-registry "* ]] || disable_services docker-registry
}

install_kubernetes() {
    [[ ! -e $TOOLS/complete ]] || return 0
    command -v micromamba >/dev/null ||
        fail "Kubernetes comes from conda-forge, which needs micromamba, and that is not on PATH." \
            "It is one file: see https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html" \
            "$INSTEAD"
    say "Installing Kubernetes $KUBERNETES_VERSION and etcd $ETCD_VERSION from conda-forge into $TOOLS"
    rm -rf "$TOOLS"
    micromamba create --yes --quiet --prefix "$TOOLS" --override-channels --channel conda-forge \
        kubernetes-{server,node,client}="$KUBERNETES_VERSION" etcd="$ETCD_VERSION" >&2 ||
        fail "micromamba could not install Kubernetes." "$INSTEAD"
    touch "$TOOLS/complete"
}
