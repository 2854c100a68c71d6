#!/bin/busybox sh
# shellcheck shell=dash
# The first process of the machine that `aarch64.sh` emulates.
/bin/busybox mkdir -p /busybox /proc /sys
/bin/busybox --install -s /busybox
export PATH=/usr/bin:/usr/sbin:/busybox HOME=/tmp CI=true
# Otherwise every process that imports NumPy starts threads that spin.
export OPENBLAS_NUM_THREADS=1
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
mkdir /dev/shm
mount -t tmpfs shm /dev/shm
ln -s /proc/self/fd /dev/fd
hostname guest
printf '127.0.0.1 localhost guest\n::1 localhost\n' >/etc/hosts
ip link set lo up

python3 -c 'import mmap, platform as p; print(p.platform(), "with pages of", mmap.PAGESIZE, "bytes")'
# Without bytecode, all the ranks of a group would compile these at once.
python3 -c 'import burstwire, cloudpickle, hypothesis.strategies, numpy.random, numpy.testing, pytest'
cd /work && sh /command
echo "The command ended with status $?"
poweroff -f
