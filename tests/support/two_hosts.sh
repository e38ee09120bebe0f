#!/bin/sh
# Runs a command under mpiexec with one rank on each of two hosts, and prints the bytes that the
# second received. The hosts are network namespaces joined by a virtual cable. They lie within a user
# namespace, so this needs no privileges and leaves nothing behind. If the file $LOSE_HOST appears,
# everything on the second host is killed.
set -eu
PATH=$PATH:/usr/sbin:/sbin
case $1 in
-x) # mpiexec calls this in place of ssh: -x HOST COMMAND
    shift 2
    exec ip netns exec second unshare --uts sh -c "hostname second; $*" ;;
--inside) shift ;;
*) exec unshare --map-root-user --net --mount "$0" --inside "$@" ;;
esac

mount -t tmpfs none /run
mount -t sysfs none /sys
ip netns add second
ip link add name cable type veth peer name cable netns second
ip address add 10.0.0.1/24 dev cable
ip -n second address add 10.0.0.2/24 dev cable
for device in lo cable; do
    ip link set "$device" up
    ip -n second link set "$device" up
done
until ip link show cable | grep -q "state UP" && ip -n second link show cable | grep -q "state UP"; do
    sleep 0.1
done

if [ -n "${LOSE_HOST:-}" ]; then
    (
        until [ -e "$LOSE_HOST" ]; do kill -0 $$ || exit; sleep 0.05; done
        kill -KILL $(ip netns pids second)
    ) >/dev/null 2>&1 &
fi
export MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp
mpiexec -launcher ssh -launcher-exec "$0" -hosts 10.0.0.1,10.0.0.2 \
    -localhost 10.0.0.1 -n 2 "$@" &
trap "kill -KILL $!" TERM
wait $!
ip netns exec second cat /sys/class/net/cable/statistics/rx_bytes
