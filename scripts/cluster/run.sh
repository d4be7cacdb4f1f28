#!/usr/bin/env bash
# Run the tests marked `cluster`; arguments go to pytest.
#
# By default they get a throwaway cluster of their own. With TEST_CONTEXT and TEST_REGISTRY they use that
# kubeconfig context and that registry instead. The current context is never used.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
source scripts/cluster/tools.sh
PATH=$PWD/.venv/tools/bin:$PATH
pytest=(.venv/bin/python -m pytest -m cluster "$@")

if [[ -n ${TEST_CONTEXT:-}${TEST_REGISTRY:-} ]]; then
    [[ -n ${TEST_CONTEXT:-} && -n ${TEST_REGISTRY:-} ]] ||
        fail "Give both TEST_CONTEXT and TEST_REGISTRY (one that the cluster can pull from), or neither."
    for program in kubectl skopeo; do
        command -v "$program" >/dev/null || fail "The tests need $program. Install it and run this again."
    done
    exec "${pytest[@]}"
fi

install_tools
# The cluster's network has no way out, so whatever must be downloaded is downloaded now.
.venv/bin/python -m tests.kubernetes.images
exec scripts/cluster/with-cluster.sh "${pytest[@]}"
