#!/usr/bin/env bash
# The real programs that `make test` runs against.
set -euo pipefail
. scripts/setup/common.sh
PATH=$PWD/.venv/tools/bin:$PATH

missing=()
for pair in docker-registry skopeo htpasswd:apache2-utils ip:iproute2 chromium podman runc mmdebstrap openssl git; do
    command -v "${pair%:*}" >/dev/null || PATH=/usr/sbin command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}")
done
if ! command -v docker >/dev/null; then
    if apt-cache show docker-cli >/dev/null 2>&1; then missing+=(docker-cli); else missing+=(docker.io); fi
fi
if [ ${#missing[@]} -gt 0 ]; then
    can_install || fail "The tests need more programs." "Run: sudo apt-get install ${missing[*]}"
    apt_install "${missing[@]}"
    if [[ " ${missing[*]} " == *" docker-registry "* ]]; then disable_services docker-registry.service; fi
fi

from_conda_forge() {
    local verb=create
    [ ! -d .venv/tools/conda-meta ] || verb=install
    echo "Installing $1 from conda-forge into .venv/tools."
    quietly micromamba $verb --yes --prefix "$PWD/.venv/tools" --override-channels --channel conda-forge "$1"
}

if ! command -v kubectl >/dev/null; then
    command -v micromamba >/dev/null ||
        fail "The tests of KUBE_PATCH need kubectl." "Put kubectl on PATH, or micromamba, which then installs it."
    from_conda_forge kubernetes-client=1.34
fi

if ! command -v cosign >/dev/null; then
    if command -v micromamba >/dev/null; then
        from_conda_forge cosign
    elif can_install && apt-cache show cosign >/dev/null 2>&1; then
        apt_install cosign
    elif [ -n "${CI:-}" ]; then
        fail "The signing tests need cosign." "Put cosign on PATH, or micromamba, which then installs it."
    else
        echo "warning: this system has no cosign package and no micromamba, so the signing tests are skipped."
    fi
fi

# The containerd store's tests need Docker 28.1 or later. Its programs are unpacked, not installed.
unpack_newer_docker() (
    work=$(mktemp -d) && trap 'rm -rf "$work"' EXIT
    mkdir -p "$work/lists/partial" "$work/cache"
    keyring=/usr/share/keyrings/debian-archive-keyring.gpg
    echo "deb [signed-by=$keyring] http://deb.debian.org/debian sid main" >"$work/sources.list"
    own=(-o "Dir::Etc::SourceList=$work/sources.list" -o "Dir::Etc::SourceParts=$work/none"
        -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache")
    cd "$work" && quietly apt-get "${own[@]}" update &&
        quietly apt-get "${own[@]}" download docker.io/sid containerd/sid || exit 1
    for package in *.deb; do dpkg --extract "$package" root || exit 1; done
    quietly root/usr/sbin/dockerd --version && quietly root/usr/bin/containerd --version &&
        mkdir programs && mv root/usr/bin/* root/usr/sbin/* programs && mv programs "$1"
)

if can_install && [ ! -d .venv/newer-docker ]; then
    echo "Unpacking Debian unstable's Docker into .venv/newer-docker."
    unpack_newer_docker "$PWD/.venv/newer-docker" ||
        echo "warning: that Docker is out of reach or does not run here, so the containerd store's tests are skipped."
fi

# KServe's and Triton's gRPC clients pin an older protobuf than .venv has.
if [ ! .venv/clients/.installed -nt requirements-clients.lock ]; then
    echo "Installing KServe's and Triton's clients into .venv/clients."
    quietly .venv/bin/python -m venv --clear .venv/clients
    quietly .venv/clients/bin/python -m pip install --no-compile --no-deps --require-hashes \
        -r requirements-clients.lock ||
        fail "The clients could not be installed." "Check the network and pip's index, then run the command again."
    touch .venv/clients/.installed
fi
