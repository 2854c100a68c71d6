"""Builds the Soft-RoCE guest's kernel and initramfs from Debian's packages, once, into `build/`."""

import fcntl
import hashlib
import lzma
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = ROOT / "build" / "rdma-guest"
INIT = Path(__file__).with_name("init.sh")
PATH = os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin"

# rdma_rxe needs crc32_generic but does not list it.
MODULES = (
    *("virtio_pci", "9pnet_virtio", "9p", "overlay"),
    *("virtio_net", "dummy", "veth", "sch_netem"),
    *("crc32_generic", "ib_uverbs", "rdma_rxe"),
)


class LabError(Exception):
    """The lab itself failed, as opposed to the command in it."""


@dataclass(frozen=True)
class Image:
    kernel: Path
    initramfs: Path


def build():
    """Return the image. Only the first call downloads; delete `build/rdma-guest` for a newer kernel."""
    CACHE.mkdir(parents=True, exist_ok=True)
    modules = CACHE / f"kernel-{_digest(' '.join(MODULES).encode())}"
    image = Image(modules / "vmlinuz", modules / f"initramfs-{_digest(INIT.read_bytes())}")
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for target, make in (modules, _unpack_kernel), (image.initramfs, _pack_initramfs):
            if not target.exists():
                # Renamed into place when whole, so that an interrupted build leaves nothing to trust.
                with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                    make(Path(scratch), modules).rename(target)
    return image


def _digest(data):
    return hashlib.sha256(data).hexdigest()[:12]


def _run(*command, **options):
    env = os.environ | {"PATH": PATH, "LC_ALL": "C"}
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=600, **options)
    if done.returncode:
        raise LabError(f"`{' '.join(map(str, command))}` failed: {done.stderr.strip()}")
    return done.stdout


def _unpack_kernel(scratch, _):
    found = re.search(r"Depends: (linux-image-\S+)", _run("apt-cache", "depends", "linux-image-amd64"))
    if not found:
        raise LabError("apt knows no kernel behind linux-image-amd64: run `apt-get update` on Debian")
    _run("apt-get", "download", found[1], cwd=scratch)
    tree, result = scratch / "tree", scratch / "result"
    _run("dpkg", "-x", next(scratch.glob("*.deb")), tree)
    if not (tree / "lib").exists():
        (tree / "lib").symlink_to("usr/lib")
    version = next((tree / "lib/modules").iterdir()).name
    _run("depmod", "-b", tree, version)
    plan = _run("modprobe", "-C", os.devnull, "-d", tree, "-S", version, "--show-depends", "-a", *MODULES)

    (result / "modules").mkdir(parents=True)
    shutil.copy(tree / "boot" / f"vmlinuz-{version}", result / "vmlinuz")
    for order, name in enumerate(dict.fromkeys(re.findall(r"^insmod (.+?\.ko(?:\.xz)?)", plan, re.M))):
        module = Path(name)
        code = lzma.decompress(module.read_bytes()) if module.suffix == ".xz" else module.read_bytes()
        (result / "modules" / f"{order:02}-{module.name.removesuffix('.xz')}").write_bytes(code)
    return result


def _pack_initramfs(scratch, kernel):
    tree, result = scratch / "tree", scratch / "initramfs"
    shutil.copytree(kernel / "modules", tree / "modules")
    (tree / "bin").mkdir()
    shutil.copy(shutil.which("busybox", path=PATH), tree / "bin")
    shutil.copy(INIT, tree / "init")
    (tree / "init").chmod(0o755)
    names = "".join(f"{path.relative_to(tree)}\n" for path in sorted(tree.rglob("*")))
    _run("cpio", "--create", "--format=newc", "--owner=0:0", "-O", result, cwd=tree, input=names)
    return result
