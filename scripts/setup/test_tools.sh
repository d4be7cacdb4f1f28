#!/usr/bin/env bash
# The real programs that `make test` runs against.
set -euo pipefail
. scripts/setup/common.sh
PATH=$PWD/.venv/tools/bin:$PATH

missing=()
for pair in docker-registry skopeo htpasswd:apache2-utils chromium podman runc mmdebstrap openssl git; do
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

if ! command -v cosign >/dev/null; then
    if command -v micromamba >/dev/null; then
        echo "Installing cosign from conda-forge into .venv/tools."
        quietly micromamba create --yes --prefix "$PWD/.venv/tools" --override-channels --channel conda-forge cosign
    elif can_install && apt-cache show cosign >/dev/null 2>&1; then
        apt_install cosign
    elif [ -n "${CI:-}" ]; then
        fail "The signing tests need cosign." "Put cosign on PATH, or micromamba, which then installs it."
    else
        echo "warning: this system has no cosign package and no micromamba, so the signing tests are skipped."
    fi
fi
