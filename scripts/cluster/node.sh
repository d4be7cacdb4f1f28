#!/usr/bin/env bash
# The first process in the cluster's namespaces. with-cluster.sh starts it.
set -euo pipefail
[[ $$ == 1 ]] || { echo "This changes mounts and the network: run with-cluster.sh instead." >&2 && exit 1; }
state=$1 tools=$2 hierarchies=("${@:3}")
cgroup=${state##*/}
address=10.250.0.1 services=10.251.0.0/24 pods=10.252.0.0/24 registry=127.0.0.1:5000
source "$(dirname "${BASH_SOURCE[0]}")/configure.sh"
cd "$state"

bind() { mount --bind "$1" "$1" && mount -o "remount,bind,$2" "$1"; }

# Nothing here may change the machine: its files, cgroups and kernel settings are covered or read-only.
isolate() {
    local path setting
    mkdir tools sysctls
    mount --bind "$tools" tools
    for path in /run /var/lib /var/log; do mount -t tmpfs tmpfs "$path"; done
    for path in "${hierarchies[@]}"; do
        bind "$path/$cgroup" rw
        mount -o remount,bind,ro "$path"
    done
    mount -o remount,bind,ro /sys
    bind /proc/sys ro
    bind /proc/sys/net rw
    # kubelet insists on these values, so it is shown files that hold them.
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        path=${setting%=*}
        echo "${setting#*=}" >"sysctls/${path##*/}"
        mount --bind "sysctls/${path##*/}" "/proc/sys/$path"
    done
    mount --make-rshared /
    hostname throwaway
    ip link set lo up
    ip link add node type bridge
    ip address add "$address/24" dev node
    ip link set node up
    ip route add "$services" dev node
    echo 1 >/proc/sys/net/ipv4/ip_forward
}

start() { "$@" >"$1.log" 2>&1 & }

await() {
    local deadline=$((SECONDS + 180))
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || { echo "Gave up waiting for: $*" && exit 1; }
        sleep 0.5
    done
}

# No image can be pulled here, so the one that holds a pod's namespaces is made on the spot.
push_pause_image() {
    mkdir pause
    gcc -static -Os -x c -o pause/pause - <<<$'#include <unistd.h>\nint main(void) { for (;;) pause(); }'
    tar -C pause -cf pause/layer.tar pause
    printf '{"architecture":"%s","os":"linux","config":{"Entrypoint":["/pause"],"User":"65535:65535"},
        "rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
        "$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')" \
        "$(sha256sum pause/layer.tar | cut -d ' ' -f 1)" >pause/config.json
    echo '[{"Config":"config.json","Layers":["layer.tar"]}]' >pause/manifest.json
    tar -C pause -cf pause.tar manifest.json config.json layer.tar
    await curl --fail "http://$registry/v2/"
    skopeo --insecure-policy copy --dest-tls-verify=false docker-archive:pause.tar "docker://$registry/pause:1"
}

isolate
export PATH=$state/tools/bin:$PATH KUBECONFIG=$state/kubeconfig HOME=$state
write_credentials
write_configuration

start docker-registry serve registry.yaml
start containerd --config containerd.toml
start etcd --data-dir /var/lib/etcd
start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address="$address" \
    --service-cluster-ip-range="$services" --tls-cert-file=tls.crt --tls-private-key-file=tls.key \
    --token-auth-file=tokens.csv --authorization-mode=RBAC --service-account-issuer="https://$address:6443" \
    --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key \
    --kubelet-client-certificate=tls.crt --kubelet-client-key=tls.key \
    --kubelet-preferred-address-types=InternalIP
push_pause_image
await kubectl get --raw /readyz
start kube-controller-manager --kubeconfig=kubeconfig --leader-elect=false --secure-port=0 \
    --service-account-private-key-file=accounts.key --root-ca-file=tls.crt --flex-volume-plugin-dir=plugins
start kube-scheduler --kubeconfig=kubeconfig --leader-elect=false --secure-port=0
start kubelet --config=kubelet.yaml --kubeconfig=kubeconfig --root-dir="$state/kubelet" --node-ip="$address"
start kube-proxy --config=kube-proxy.yaml
await kubectl wait --for=condition=Ready --timeout=5s node/throwaway
await kubectl get serviceaccount default
touch ready
wait
