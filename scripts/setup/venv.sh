#!/usr/bin/env bash
# Makes .venv from requirements.lock. The wheels stay in torchcrate's cache, where image builds find them.
# With the argument `dev`, adds the test and lint tools of requirements-dev.lock.
set -euo pipefail
. scripts/setup/common.sh
take_turn
lock=requirements${1:+-$1}.lock
stamp=.venv/.installed${1:+-$1}
if [ "$stamp" -nt "$lock" ] && [ "$stamp" -nt pyproject.toml ] && [ ! .venv/.installed -nt "$stamp" ]; then exit 0; fi

supported() {
    "$1" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null
}

make_venv() {
    local python
    for python in ${PYTHON:-python3 python3.13 python3.12 python3.11} ""; do
        [ -n "$python" ] || fail "torchcrate needs Python 3.11 to 3.13." "Install one, or name it: make setup PYTHON=python3.12"
        if supported "$python"; then break; fi
    done
    if ! "$python" -c 'import ensurepip' 2>/dev/null; then
        local package
        package=$("$python" -c 'import sys; print("python3.%d-venv" % sys.version_info[1])')
        can_install || fail "$python has no venv module." "Run: sudo apt-get install $package"
        apt_install "$package"
    fi
    "$python" -m venv --clear .venv
}

if ! { supported .venv/bin/python && .venv/bin/python -c 'import pip' 2>/dev/null; }; then make_venv; fi
if [ -n "${1:-}" ]; then echo "Installing the test and lint tools into .venv."
else echo "Setting up .venv. The first time, this downloads about 3 GB and takes a few minutes."
fi

case $(uname) in
    Darwin) cache=$HOME/Library/Caches/torchcrate ;;
    *) cache=${XDG_CACHE_HOME:-$HOME/.cache}/torchcrate ;;
esac
cache=${TORCHCRATE_CACHE:-$cache}
wheels=${cache/#\~/$HOME}/wheels
if [ ! -d "$wheels" ]; then
    mkdir -p "$wheels"
    printf 'Signature: 8a477f597d28d172789f06886806bc55\n# Made by torchcrate.\n' >"$wheels/CACHEDIR.TAG"
fi

# pip downloads, since it knows this machine's mirrors and certificates. uv unpacks, several times faster.
pip=(.venv/bin/python -m pip --quiet --disable-pip-version-check --no-input)
uv=(.venv/bin/uv pip install --python .venv/bin/python --cache-dir .venv/uv-cache --offline --no-index --no-deps)
install() {
    awk '/^[a-z]/ { wanted = /^uv==/ } wanted' requirements.lock >.venv/uv.txt &&
        "${pip[@]}" install --no-index --find-links "$wheels" --require-hashes -r .venv/uv.txt &&
        "${uv[@]}" --find-links "$wheels" --require-hashes -r "$lock"
}
if ! install >/dev/null 2>&1; then
    quietly "${pip[@]}" download --no-deps --require-hashes -r "$lock" --dest "$wheels" ||
        fail "The packages could not be downloaded." "Check the network and pip's index, then run the command again."
    quietly install || fail "The packages could not be installed." "Check the free disk: .venv needs 9 GB."
fi
quietly "${uv[@]}" --no-build-isolation --editable .
# Where PYTHONDONTWRITEBYTECODE is set, every import of torch would otherwise compile it again.
.venv/bin/python -m compileall -qq -j 0 -x '/(tests?|triton|_internal/(distributed|opinfo))/' .venv/lib \
    builder serving preprocessing >/dev/null 2>&1 || true
rm -rf .venv/uv-cache .venv/uv.txt
# Editors and mypy take a package's name from its folder, and a checkout may have any name.
mkdir -p .venv/import-root/torchcrate
ln -sf ../../../{__init__.py,py.typed,builder,serving,preprocessing} .venv/import-root/torchcrate/
touch "$stamp"
