set -eu
[ -f /etc/ssh/ssh_host_ed25519_key ] || ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key
mkdir -p /run/sshd /etc/ssh/keys
echo "${AUTHORIZED_KEY:-}" | tee /etc/ssh/keys/root > /etc/ssh/keys/deploy

# The engine makes cgroups for its containers.
awk '$3 ~ /^cgroup/ {print $2}' /proc/mounts | while read -r point; do mount -o remount,bind,rw "$point"; done
if [ -f /sys/fs/cgroup/cgroup.controllers ]; then
    mkdir -p /sys/fs/cgroup/init
    xargs -rn1 < /sys/fs/cgroup/cgroup.procs > /sys/fs/cgroup/init/cgroup.procs || true
    sed 's/\</+/g' /sys/fs/cgroup/cgroup.controllers > /sys/fs/cgroup/cgroup.subtree_control
fi

/usr/sbin/sshd -o 'AuthorizedKeysFile .ssh/authorized_keys /etc/ssh/keys/%u' -o 'PerSourcePenalties no'
exec dockerd --bridge=none --iptables=false --ip-forward=false
