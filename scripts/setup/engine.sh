#!/usr/bin/env bash
# Uses the running Docker or Podman. Otherwise, as root on Debian or Ubuntu, installs and starts Docker.
set -euo pipefail
. scripts/setup/common.sh
PATH=$PATH:/usr/sbin

answers() {
    # The quick way first, since this runs before every build.
    if [ -z "${DOCKER_HOST:-}${DOCKER_CONTEXT:-}" ] && .venv/bin/python -IS -c '
import _socket; _socket.socket(_socket.AF_UNIX).connect("/var/run/docker.sock")' 2>/dev/null; then return; fi
    .venv/bin/python scripts/setup/ask_engine.py answers
}

start_docker() {
    local log=/var/log/torchcrate-dockerd.log flags=() option engine
    for option in iptables ip6tables ip-forward ip-masq; do
        # dockerd refuses an option that is both in its file and a flag.
        grep -qs "\"$option\"" /etc/docker/daemon.json || flags+=("--$option=false")
    done
    echo "Starting dockerd ${flags[*]} (its log: $log)."
    setsid dockerd "${flags[@]}" >>$log 2>&1 </dev/null 9<&- &
    engine=$!
    for _ in $(seq 60); do
        if .venv/bin/python scripts/setup/ask_engine.py answers 2>/dev/null; then return; fi
        kill -0 $engine 2>/dev/null || break
        sleep 1
    done
    fail "dockerd did not start:" "$(tail -n 5 $log)" "In a container, it needs --privileged; or set DOCKER_HOST to an engine."
}

the_one_command() {
    if command -v dockerd >/dev/null; then echo "sudo systemctl start docker"
    elif [ "$(uname)" = Darwin ]; then echo "brew install colima docker && colima start --vz-rosetta --memory 8"
    elif command -v podman >/dev/null; then echo "systemctl --user start podman.socket"
    elif command -v apt-get >/dev/null; then echo 'sudo apt-get install docker.io && sudo usermod -aG docker "$USER" && newgrp docker'
    else echo "sudo dnf install podman && systemctl --user start podman.socket"
    fi
}

if ! said=$(answers 2>&1); then
    take_turn
    if answers 2>/dev/null; then :
    elif [ -n "${DOCKER_HOST:-}${DOCKER_CONTEXT:-}" ] || [[ $said == *"may not use"* ]]; then fail "$said"
    elif ! can_install || { [ -d /run/systemd/system ] && systemctl --quiet is-enabled docker 2>/dev/null; }; then
        # A service that is set up already is its owner's to start, with its own firewall rules.
        fail "No container engine is running. Run this, then try again:" "    $(the_one_command)"
    else
        echo "No container engine is running, so the distribution's Docker will be started. No firewall rule changes."
        if ! command -v dockerd >/dev/null; then
            apt_install docker.io
            disable_services docker.service docker.socket
        fi
        start_docker
    fi
fi

# mmdebstrap makes a base where the default one cannot be pulled.
if ! command -v mmdebstrap >/dev/null && [ ! -e .venv/.has-base ] && [ -z "${BASE_IMAGE:-}" ] && can_install; then
    take_turn
    if .venv/bin/python scripts/setup/ask_engine.py base 2>/dev/null; then touch .venv/.has-base
    else
        echo "The default base image cannot be pulled, so one will be made from the distribution's packages."
        apt_install mmdebstrap
    fi
fi
