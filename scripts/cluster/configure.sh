# shellcheck shell=bash disable=SC2154
# Sourced by node.sh: writes each component's configuration into the current folder.

# One certificate and one administrator's token serve every component.
write_credentials() {
    local token
    token=$(openssl rand -hex 24)
    openssl req -x509 -newkey rsa:2048 -nodes -days 7 -subj /CN=throwaway -keyout tls.key -out tls.crt \
        -addext "subjectAltName=IP:127.0.0.1,IP:$address" 2>/dev/null
    openssl genrsa -out accounts.key 2048
    echo "$token,admin,admin,system:masters" >tokens.csv
    cat >kubeconfig <<EOF
apiVersion: v1
kind: Config
clusters: [{name: throwaway, cluster: {server: "https://127.0.0.1:6443", certificate-authority: $state/tls.crt}}]
users: [{name: admin, user: {token: "$token"}}]
contexts: [{name: throwaway, context: {cluster: throwaway, user: admin}}]
current-context: throwaway
EOF
}

write_configuration() {
    cat >registry.yaml <<EOF
version: 0.1
log: {level: warn}
storage: {filesystem: {rootdirectory: $state/registry}}
http: {addr: "$registry"}
EOF

    # restrict_oom_score_adj, oomScoreAdj and maxOpenFiles let all this run without CAP_SYS_RESOURCE.
    cat >containerd.toml <<EOF
version = 2
root = "$state/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$registry/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {bin_dir = "/usr/lib/cni", conf_dir = "$state/cni"}
EOF

    mkdir cni
    cat >cni/pods.conflist <<EOF
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{
    "type": "bridge", "bridge": "pods", "isDefaultGateway": true, "hairpinMode": true,
    "ipam": {"type": "host-local", "subnet": "$pods"}
}]}
EOF

    cat >kubelet.yaml <<EOF
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {x509: {clientCAFile: $state/tls.crt}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
cgroupRoot: /$cgroup
enforceNodeAllocatable: []
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
protectKernelDefaults: true
resolvConf: ""
volumePluginDir: $state/plugins
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
serializeImagePulls: false
EOF

    # The zeros leave the machine's conntrack settings alone.
    cat >kube-proxy.yaml <<EOF
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clientConnection: {kubeconfig: $state/kubeconfig}
mode: iptables
iptables: {masqueradeAll: true}
oomScoreAdj: 0
conntrack: {maxPerCore: 0, min: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
EOF
}
