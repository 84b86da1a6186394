#!/bin/sh
# The guest's PID 1. It offers a shell to the harness, through a port that qemu forwards.
export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
mount -t cgroup2 none /sys/fs/cgroup
mount --make-rshared /
modprobe overlay
hostname node
ip link set lo up
ip link set eth0 up
ip address add 10.0.2.15/24 dev eth0
ip route add default via 10.0.2.2
socat -t 600 TCP-LISTEN:2222,fork,reuseaddr EXEC:sh,stderr &
while :; do wait; done
