#!/bin/busybox sh
# The guest's first process. `lab.py` leaves the guest's settings and command in the share, under $guest.
/bin/busybox --install -s /bin
export PATH=/bin
set -e
trap 'poweroff -f' EXIT

mkdir -p /proc /sys /dev /host /share /scratch /root
mount -t proc proc /proc
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod "$module"; done

# The host's files under a layer of memory: every path is the same as on the host and can be written,
# and the host's copy never changes.
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000,access=any host /host
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,access=any share /share
mount -t tmpfs scratch /scratch
mkdir /scratch/upper /scratch/work
chmod 755 /scratch/upper
mount -t overlay -o lowerdir=/host,upperdir=/scratch/upper,workdir=/scratch/work root /root
mount -t proc proc /root/proc
mount -t sysfs sys /root/sys
mount -t devtmpfs dev /root/dev
mkdir -p /root/dev/shm /root/dev/pts /root/lab/share /root/lab/files /root/lab/tmp
mount -t tmpfs shm /root/dev/shm
mount -t devpts pts /root/dev/pts
mount -t tmpfs tmp /root/lab/tmp
mount -o bind /share /root/lab/share
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,access=any files /root/lab/files
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr

job=/share/$guest
hostname "$guest"
printf '127.0.0.1 localhost %s\n::1 localhost\n' "$guest" >/root/etc/hosts
chroot /root /bin/sh -e "/lab$job/setup"

# Joined guests start together and stay up until both are done.
meet() {
    touch "$job/$1"
    for other in /share/guest?; do
        until [ -e "$other/$1" ]; do usleep 50000; done
    done
}
meet ready

set +e
mkfifo -m 666 /pipe
cat /pipe >>"$job/output" &
copier=$!
setsid chroot /root /bin/sh "/lab$job/command" </dev/null >/pipe 2>&1 &
command=$!
wait $command
status=$?
# What the command left running would hold the pipe open.
kill -9 -$command 2>/dev/null
(sleep 3; kill $copier) &
wait $copier
echo $status >"$job/status"
meet done
