#!/usr/bin/env bash
# Runs a command against an aarch64 wheel, in an emulated machine: Debian 13, 16 KiB pages, two cores and no network.
# Usage: aarch64.sh WHEEL COMMAND..., as root on Debian. `make test-aarch64` builds the wheel and runs the suites.
# The first run downloads the system into build/aarch64. Delete that folder for a newer one.
set -euo pipefail
wheel=$(realpath "$1")
shift
cd "$(dirname "$0")/../.."
cache=$PWD/build/aarch64
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

pack() (
    cd "$1"
    find . | cpio --quiet --create --format=newc
)

if [[ ! -e $cache/system.cpio ]]; then
    root=$scratch/system
    mmdebstrap --quiet --variant=extract --arch=arm64 trixie "$root" \
        --include=linux-image-arm64-16k,busybox,kmod,python3,libstdc++6,iproute2,nftables,ethtool,util-linux
    ln -s usr/{bin,sbin,lib} "$root"
    mkdir -p "$cache"
    mv "$root"/boot/vmlinuz-* "$cache/kernel"
    # The whole system is unpacked into memory at every boot.
    find "$root"/lib/modules/*/kernel/{drivers,fs,sound} -type f ! -name 'veth.*' -delete
    rm -r "$root"/usr/share/{doc,locale,man}
    depmod --basedir "$root" "$(ls "$root/lib/modules")"
    pack "$root" >"$scratch/system.cpio"
    mv "$scratch/system.cpio" "$cache"
fi

job=$scratch/job
mkdir -p "$job/work"
pip install --quiet --disable-pip-version-check --root-user-action ignore --no-compile --only-binary :all: \
    --python-version 3.13 --platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64 \
    --target "$job/usr/local/lib/python3.13/dist-packages" --group suites "$wheel"
cp -r pyproject.toml tests "$job/work"
install tests/platforms/init.sh "$job/init"
printf '%q ' "$@" >"$job/command"
pack "$job" | cat "$cache/system.cpio" - >"$scratch/initramfs"

# Without address randomisation, QEMU reuses the code that it translated for one process in the next.
# On the default tmpfs, the programs themselves would count as shared memory.
qemu-system-aarch64 -machine virt -cpu neoverse-n1 -smp 2 -m 8G -nodefaults -display none -serial stdio -no-reboot \
    -kernel "$cache/kernel" -initrd "$scratch/initramfs" \
    -append 'quiet panic=-1 norandmaps nokaslr mitigations=off init_on_alloc=0 cryptomgr.notests rootfstype=ramfs' \
    </dev/null | tee "$scratch/console"
grep --quiet '^The command ended with status 0' "$scratch/console"
