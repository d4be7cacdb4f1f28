#!/usr/bin/env bash
# Run a command beside a real single-node Kubernetes cluster and a registry, then remove both.
#
# The command shares only the cluster's network, which has no way out. Files and unix sockets, the Docker
# engine's among them, stay as they are. It gets KUBECONFIG, TEST_CONTEXT and TEST_REGISTRY.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
source "$here/tools.sh"
(($#)) || fail "Give a command to run, such as: $0 bash"
install_tools

state=$(mktemp -d /var/tmp/torchcrate-cluster.XXXXXX)
cgroup=${state##*/}
node=
mapfile -t hierarchies < <(findmnt --list --noheadings --types cgroup,cgroup2 --output TARGET | grep ^/sys/fs/cgroup)

remove_cgroups() {
    local hierarchy
    for hierarchy in "${hierarchies[@]}"; do
        [[ ! -d $hierarchy/$cgroup ]] || find "$hierarchy/$cgroup" -depth -type d -delete 2>/dev/null || return 1
    done
}

tear_down() {
    trap '' INT TERM
    if [[ -n $node ]]; then
        # unshare takes the namespace's first process with it, and the kernel then ends all the others.
        kill -KILL "$node" 2>/dev/null || true
        wait "$node" 2>/dev/null || true
    fi
    for _ in {1..100}; do
        remove_cgroups && break
        sleep 0.2
    done
    rm -rf --one-file-system "$state"
    say "The cluster is removed."
}
trap tear_down EXIT

for hierarchy in "${hierarchies[@]}"; do
    mkdir "$hierarchy/$cgroup" || fail "Cannot make a cgroup in $hierarchy, as in an unprivileged container." "$INSTEAD"
    # A new version 1 cpuset holds no CPU.
    for file in cpuset.cpus cpuset.mems; do
        [[ ! -e $hierarchy/$file ]] || cat "$hierarchy/$file" >"$hierarchy/$cgroup/$file"
    done
done

say "Starting Kubernetes $KUBERNETES_VERSION in namespaces of its own, with its files in $state"
unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
setpriv --pdeathsig KILL unshare --net --mount --pid --uts --ipc --fork --kill-child --mount-proc \
    "$here/node.sh" "$state" "$TOOLS" "${hierarchies[@]}" >"$state/node.log" 2>&1 &
node=$!
until [[ -e $state/ready ]]; do
    if ! kill -0 "$node" 2>/dev/null; then
        tail -n 12 "$state"/*.log >&2
        fail "The cluster did not start; the ends of its logs are above." "$INSTEAD"
    fi
    sleep 0.5
done

PATH=$TOOLS/bin:$PATH KUBECONFIG=$state/kubeconfig KUBECACHEDIR=$state/kubectl-cache \
    TEST_CONTEXT=throwaway TEST_REGISTRY=127.0.0.1:5000/test TEST_CLUSTER_IS_THROWAWAY=1 \
    setpriv --pdeathsig TERM nsenter --net="/proc/$node/ns/net" "$@"
