#!/usr/bin/env bash
# The init script of the test cluster's namespaces. It isolates them, then runs Kubernetes until stdin is closed.
# There is no default route and no link to the host, so nothing inside can reach anything outside.
set -euo pipefail
state=$1 tools=$2 node=$3
cd "$state"

hierarchies=$(awk '$3 ~ /^cgroup2?$/ { print $3, $2, $4 }' /proc/mounts)
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /sys/fs/cgroup
while read -r type path options; do
  mkdir -p "$path"
  mount -t "$type" -o "$options" "$type" "$path"
done <<<"$hierarchies"

mount --bind "$state" "$state"
cd "$state"
for directory in /run /var/lib /var/log; do
  mkdir -p "root$directory"
  mount --bind "root$directory" "$directory"
done
mkdir -p /run/tmp cni pki
mount --bind /proc/sys/net /proc/sys/net
mount --rbind /proc/sys /proc/sys
for directory in /proc/sys /sys /; do mount -o remount,bind,ro "$directory"; done
mount --make-rshared /
export TMPDIR=/run/tmp XDG_RUNTIME_DIR=/run/tmp HOME=/run/tmp

hostname node
ip link set lo up
ip link add node0 type bridge
ip address add "$node/32" dev node0
ip link set node0 up
ip route add 10.96.0.0/16 dev node0 src "$node"
echo 1 >/proc/sys/net/ipv4/ip_forward
echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables

openssl req -x509 -newkey rsa:2048 -nodes -days 30 -subj /CN=kubernetes -keyout pki/server.key -out pki/server.crt \
  -addext "subjectAltName=IP:$node,IP:10.96.0.1,DNS:kubernetes.default.svc" 2>/dev/null
openssl genrsa -out pki/accounts.key 2048
token=$(openssl rand -hex 16)
echo "$token,admin,admin,system:masters" >pki/tokens.csv
: >resolv.conf

cat >kubeconfig <<END
{"apiVersion": "v1", "kind": "Config", "current-context": "test",
 "clusters": [{"name": "test", "cluster": {"server": "https://$node:6443", "certificate-authority": "$state/pki/server.crt"}}],
 "users": [{"name": "admin", "user": {"token": "$token"}}],
 "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}]}
END
chmod 600 kubeconfig

cat >cni/pods.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "pods0", "isDefaultGateway": true,
 "hairpinMode": true, "ipam": {"type": "host-local", "subnet": "10.244.0.0/20"}}]}
END

cat >containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:test"
  restrict_oom_score_adj = true
  disable_apparmor = true
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = "$tools/conda/lib/cni"
    conf_dir = "$state/cni"
END

cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
featureGates: {KubeletInUserNamespace: true}
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
volumePluginDir: /var/lib/volume-plugins
resolvConf: $state/resolv.conf
clusterDNS: [$node]
clusterDomain: cluster.local
evictionHard: {memory.available: 100Mi}
imageGCHighThresholdPercent: 100
volumeStatsAggPeriod: 5s
END

cat >kube-proxy.yaml <<END
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
featureGates: {KubeletInUserNamespace: true}
clientConnection: {kubeconfig: $state/kubeconfig}
mode: iptables
clusterCIDR: 10.244.0.0/20
oomScoreAdj: 0
conntrack: {maxPerCore: 0, min: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
END

cat >Corefile <<END
cluster.local {
  bind $node
  kubernetes cluster.local {
    kubeconfig $state/kubeconfig
  }
}
END

start_daemon() { "$@" </dev/null >"/var/log/$(basename "$1").log" 2>&1 & }

start_daemon containerd --config containerd.toml
start_daemon etcd --data-dir /var/lib/etcd --unsafe-no-fsync --listen-client-urls http://127.0.0.1:2379 \
  --advertise-client-urls http://127.0.0.1:2379 --listen-peer-urls http://127.0.0.1:2380
start_daemon kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$node" --authorization-mode RBAC \
  --service-cluster-ip-range 10.96.0.0/16 --token-auth-file pki/tokens.csv --cert-dir pki \
  --tls-cert-file pki/server.crt --tls-private-key-file pki/server.key --kubelet-preferred-address-types InternalIP \
  --service-account-issuer https://kubernetes.default.svc --service-account-key-file pki/accounts.key \
  --service-account-signing-key-file pki/accounts.key
until kubectl --kubeconfig kubeconfig get --raw /readyz >/dev/null 2>&1; do sleep 1; done

start_daemon kube-controller-manager --kubeconfig kubeconfig --leader-elect=false --secure-port 0 --root-ca-file pki/server.crt \
  --service-account-private-key-file pki/accounts.key --flex-volume-plugin-dir /var/lib/flex-volumes \
  --node-monitor-grace-period 10m
start_daemon kube-scheduler --kubeconfig kubeconfig --leader-elect=false --secure-port 0
start_daemon kubelet --kubeconfig kubeconfig --config kubelet.yaml --node-ip "$node"
start_daemon kube-proxy --config kube-proxy.yaml
start_daemon coredns -conf Corefile
start_daemon "${@:4}"
cat >/dev/null
