#!/bin/busybox sh
# The guest's first process. It takes the host's root as its own, read-only, makes the Soft-RoCE
# devices, runs the script that the kernel's command line names, and powers off.
/bin/busybox --install -s /bin
trap 'poweroff -f' EXIT
set -e

for module in /modules/*.ko; do
    insmod "$module"
done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=262144,cache=loose host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs devtmpfs /host/dev
mount -t tmpfs tmpfs /host/run
mkdir -m 700 /host/run/user
mkdir -m 1777 /host/run/tmp

# Both ends of each cable are addresses of this one host, which the kernel distrusts by default.
for scope in all default; do
    echo 1 >"/host/proc/sys/net/ipv4/conf/$scope/accept_local"
    echo 0 >"/host/proc/sys/net/ipv4/conf/$scope/rp_filter"
done
ip link set lo up
for rail in 0 1; do
    near=$((2 * rail)) far=$((2 * rail + 1))
    echo "link add eth$near mtu 9000 type veth peer name eth$far mtu 9000"
    for end in $near $far; do
        echo "address add 10.$rail.0.$((end % 2 + 1))/24 dev eth$end"
        echo "link set eth$end up"
    done
done | chroot /host /usr/bin/env ip -batch -
for end in 0 1 2 3; do
    echo "link add rxe$end type rxe netdev eth$end"
done | chroot /host /usr/bin/env rdma --batch -

ulimit -l unlimited
# Not chroot, in which a process may not make a user namespace or rejoin a mount namespace.
cd /host
mount --move . /
chroot . /bin/sh "$script"
