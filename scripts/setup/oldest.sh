#!/usr/bin/env bash
# Makes the environment of `make test-oldest` in the folder $1: the oldest torch and the newest Python that
# pyproject.toml allows. The other packages are those of the lock files.
set -euo pipefail
. scripts/setup/common.sh
venv=$1

minor=$(sed -n 's/^requires-python = .*<3\.\([0-9]*\)"$/\1/p' pyproject.toml)
python=${PYTHON:-python3.$((minor - 1))}
"$python" -c "import sys; sys.exit(sys.version_info[:2] != (3, $minor - 1))" 2>/dev/null ||
    fail "$python is not Python 3.$((minor - 1))." "Install that, or name it: make test-oldest PYTHON=/path/to/python"

echo "Setting up $venv. The first time, this downloads about 4 GB."
quietly .venv/bin/uv venv --no-project --allow-existing --python "$python" "$venv"
{
    sed -n 's/^ *"\(torch\|torchvision\)>=\([0-9.]*\),.*/\1==\2/p' pyproject.toml
    sed -n '/^[a-z]/s/ *\\$//p' requirements.lock requirements-dev.lock |
        grep -vE '^(torch==|torchvision==|triton==|nvidia-|cuda-)'
} >"$venv/requirements.txt"
quietly .venv/bin/uv pip install --no-cache --python "$venv/bin/python" -r "$venv/requirements.txt" --editable . ||
    fail "The packages could not be installed." "Check the network, and that 10 GB of disk are free."
"$venv/bin/python" -c 'import sys, torch; print("Python", sys.version.split()[0], "and torch", torch.__version__)'
