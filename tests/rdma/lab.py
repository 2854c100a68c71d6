"""Runs a command on Soft-RoCE, in one QEMU guest or in two that share a link.

    python -m tests.rdma.lab -- ibv_devinfo
    python -m tests.rdma.lab --mtu 4200 --mtu 1500 --loss 2 -- sh -c 'echo $LAB_RANK sees $LAB_PEER'

A guest sees the host's files at the same paths, so the checkout, the virtual environment and whatever is
built in them just work. Its writes vanish with it, except those to $LAB_SHARE, which both guests see.
It has no network beyond the other guest. The command runs as root, in the current folder, with
LAB_RANK (0 or 1), LAB_LINK (the link under rxe0), LAB_ADDRESS and, with two guests, LAB_PEER.
"""

import argparse
import codecs
import contextlib
import os
import platform
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.rdma import image
from tests.rdma.image import LabError

ADDRESSES = ("10.77.0.1", "10.77.0.2")
LINK = "eth0"

#: How long one guest may go on after the other's command has failed.
GRACE = 15

_PROGRAMS = {
    "qemu-system-x86_64": "qemu-system-x86",
    "busybox": "busybox-static",
    "depmod": "kmod",
    "cpio": "cpio",
    "rdma": "iproute2",
    "setpriv": "util-linux",
    "apt-get": "apt",
    "ibv_devinfo": "ibverbs-utils",
}
_INHERITED = ("CI", "HOME", "LANG", "PYTHONPATH", "RUST_BACKTRACE", "BURSTWIRE_", "DAPL_", "HYPOTHESIS_")

# Without address randomisation, QEMU reuses the code that it translated for one process in the next.
_KERNEL_OPTIONS = "console=ttyS0 quiet panic=-1 mitigations=off norandmaps nokaslr tsc=reliable"
_KERNEL_OPTIONS += " cryptomgr.notests init_on_alloc=0 no_timer_check"


@dataclass(frozen=True)
class Guest:
    """A command (a list, or a string for `sh`) and the link that it sees."""

    command: list | str
    #: 4200 gives the port an active MTU of 4096, and 1500 gives 1024.
    mtu: int = 4200
    #: The percentage of outgoing packets that netem drops.
    loss: float = 0
    delay_ms: float = 0

    def __post_init__(self):
        # Below 1280 the link loses IPv6, and the GID table its usual shape.
        for name, least, most in ("mtu", 1280, 9000), ("loss", 0, 100), ("delay_ms", 0, 10_000):
            if not least <= getattr(self, name) <= most:
                raise ValueError(f"{name} must be {least} to {most}, not {getattr(self, name)}")


@dataclass(frozen=True)
class Result:
    #: None if the guest was stopped because the other one's command had failed.
    status: int | None
    #: Standard output and standard error together.
    output: str


class LabTimeout(LabError):
    """The deadline passed, and the guests were stopped."""


def missing():
    """Why the lab cannot run on this machine, or None if it can."""
    if platform.machine() != "x86_64":
        return "the Soft-RoCE guest runs the host's programs, so the host must be x86-64"
    absent = [package for name, package in _PROGRAMS.items() if not shutil.which(name, path=image.PATH)]
    if "busybox-static" not in absent and _is_dynamic(shutil.which("busybox", path=image.PATH)):
        absent.append("busybox-static")
    if not Path("/etc/libibverbs.d/rxe.driver").exists():
        absent.append("ibverbs-providers")
    return f"the Soft-RoCE guest needs the Debian packages {' '.join(absent)}" if absent else None


def _is_dynamic(program):
    with open(program, "rb") as file:
        return b"/ld-linux" in file.read(4096)


def run(command, *, mtu=4200, **options):
    """Run `command` in one guest and return its `Result`. The options are those of `run_guests`."""
    return run_guests(Guest(command, mtu), **options)[0]


def run_guests(*guests, timeout=100, env=None, share=None, echo=True):
    """Boot one or two guests, run their commands at the same time, and return a `Result` for each.

    `timeout` counts from the boot. `share` is a folder to offer as $LAB_SHARE. With `echo`, output is
    copied to `sys.stdout` as it comes.
    """
    if len(guests) not in (1, 2):
        raise ValueError(f"the lab has room for one or two guests, not {len(guests)}")
    if len(guests) == 1 and (guests[0].loss or guests[0].delay_ms):
        raise ValueError("loss and delay need two guests: Soft-RoCE's packets to itself skip the link")
    if reason := missing():
        raise LabError(reason)
    built = image.build()
    for command in {_shell(guest.command): guest.command for guest in guests}.values():
        _compile_python(command)

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="burstwire-lab-")))
        files = Path(share).resolve() if share else folder / "files"
        files.mkdir(parents=True, exist_ok=True)
        cables = [stack.enter_context(end) for end in socket.socketpair()] if len(guests) == 2 else [None]
        machines = [_Machine(folder, rank, len(guests), echo) for rank in range(len(guests))]
        for machine, guest in zip(machines, guests, strict=True):
            machine.prepare(guest, env or {})
        for machine, cable in zip(machines, cables, strict=True):
            machine.boot(built, files, cable)
            stack.callback(machine.stop)
        _watch(machines, timeout)
        return [Result(machine.status(), machine.output) for machine in machines]


def _shell(command):
    return command if isinstance(command, str) else shlex.join(map(str, command))


def _compile_python(command):
    """Fill the bytecode caches on the host, where compiling is some twenty times as fast."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    steps = [["compileall", "-q", image.ROOT / "python", image.ROOT / "tests"]]
    words = [] if isinstance(command, str) else [Path(str(word)).name for word in command]
    if "pytest" in words:
        # pytest keeps its own bytecode for tests and plugins, with the assertions rewritten.
        steps.append(["pytest", "--collect-only", *command[words.index("pytest") + 1 :]])
    for step in steps:
        # Whatever goes wrong here will go wrong in the guest too, and be reported from there.
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run([sys.executable, "-m", *map(str, step)], env=env, capture_output=True, timeout=120)


def _watch(machines, timeout):
    deadline = time.monotonic() + timeout
    give_up = float("inf")
    while True:
        # Read in this order, so that a guest seen to be off has written all that it ever will.
        off = [machine.process.poll() is not None for machine in machines]
        statuses = [machine.status() for machine in machines]
        now = time.monotonic()
        if any(statuses):
            give_up = min(give_up, now + GRACE)
        done = None not in statuses or now > give_up
        for machine in machines:
            machine.read_output(last=done or now > deadline)
        if done:
            return
        for machine, is_off, status in zip(machines, off, statuses, strict=True):
            if is_off and status is None:
                raise LabError(f"a guest stopped before its command ended\n{machine.report()}")
        if now > deadline:
            reports = "\n".join(machine.report() for machine in machines)
            raise LabTimeout(f"the lab was stopped after {timeout:g} s\n{reports}")
        time.sleep(0.05)


class _Machine:
    """One QEMU process, and the folder through which `init.sh` takes its job and reports."""

    def __init__(self, folder, rank, count, echo):
        self.rank, self.joined, self.echo = rank, count == 2, echo
        self.job = folder / f"guest{rank}"
        self.output = ""
        self._read = self._echoed = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def prepare(self, guest, env):
        address = ADDRESSES[self.rank]
        setup = [
            f"export PATH={shlex.quote(image.PATH)}",
            "ip link set lo up",
            "" if self.joined else f"ip link add {LINK} type dummy",
            f"echo 0 >/proc/sys/net/ipv6/conf/{LINK}/accept_dad",
            f"ip link set {LINK} mtu {guest.mtu} up",
            f"ip address add {address}/24 dev {LINK}",
            f"rdma link add rxe0 type rxe netdev {LINK}",
        ]
        if self.joined:
            # A lost ARP request would stall the first address handle for a second.
            peer = 1 - self.rank
            setup.append(f"ip neighbour add {ADDRESSES[peer]} lladdr {_mac(peer)} dev {LINK}")
        if guest.loss or guest.delay_ms:
            setup.append(f"tc qdisc add dev {LINK} root netem loss {guest.loss}% delay {guest.delay_ms}ms")

        variables = {name: value for name, value in os.environ.items() if _inherited(name)}
        variables |= {
            "PATH": f"{Path(sys.executable).parent}:{image.PATH}",
            "PYTHONUNBUFFERED": "1",
            "TMPDIR": "/lab/tmp",
            "LAB_RANK": self.rank,
            "LAB_LINK": LINK,
            "LAB_ADDRESS": address,
            "LAB_SHARE": "/lab/files",
        }
        if self.joined:
            variables["LAB_PEER"] = ADDRESSES[1 - self.rank]
        command = [f"export {name}={shlex.quote(str(value))}" for name, value in (variables | env).items()]
        command += [f"cd {shlex.quote(os.getcwd())} || exit", _shell(guest.command)]

        self.job.mkdir()
        (self.job / "setup").write_text("\n".join(setup) + "\n")
        (self.job / "command").write_text("\n".join(command) + "\n")
        (self.job / "output").touch()

    def boot(self, built, files, cable):
        # The guest must not outlive a test run that is killed.
        command = ["setpriv", "--pdeathsig", "KILL", "qemu-system-x86_64"]
        command += ["-accel", "tcg", "-cpu", "Westmere", "-m", "2048"]
        command += ["-smp", "1" if self.joined and len(os.sched_getaffinity(0)) < 4 else "2"]
        command += ["-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot"]
        command += ["-kernel", built.kernel, "-initrd", built.initramfs]
        command += ["-append", f"{_KERNEL_OPTIONS} guest={self.job.name}"]
        for tag, path in ("host", "/"), ("share", self.job.parent), ("files", files):
            export = f"local,path={str(path).replace(',', ',,')},mount_tag={tag},security_model=none"
            command += ["-virtfs", export + (",readonly=on,multidevs=remap" if tag == "host" else "")]
        if cable:
            command += ["-netdev", f"socket,id=cable,fd={cable.fileno()}"]
            command += ["-device", f"virtio-net-pci,netdev=cable,romfile=,mac={_mac(self.rank)}"]
        with open(self.job / "console", "wb") as console:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                pass_fds=[cable.fileno()] if cable else [],
            )

    def stop(self):
        self.process.kill()
        self.process.wait()

    def status(self):
        with contextlib.suppress(FileNotFoundError):
            text = (self.job / "status").read_text()
            if text.endswith("\n"):
                return int(text)
        return None

    def read_output(self, last):
        with open(self.job / "output", "rb") as file:
            file.seek(self._read)
            data = file.read()
        self._read += len(data)
        self.output += self._decoder.decode(data, last)
        # Two guests are echoed by whole lines, so that they do not mix.
        end = self.output.rfind("\n") + 1 if self.joined and not last else len(self.output)
        text, self._echoed = self.output[self._echoed : end], end
        if self.joined:
            text = "".join(f"[{self.rank}] {line}\n" for line in text.splitlines())
        if self.echo and text:
            print(text, end="", flush=True)

    def report(self):
        console = (self.job / "console").read_text(errors="replace")
        name = self.job.name
        return f"--- {name}, console:\n{console[-4000:]}\n--- {name}, last output:\n{self.output[-2000:]}"


def _inherited(name):
    return any(name.startswith(known) if known.endswith("_") else name == known for known in _INHERITED)


def _mac(rank):
    return f"52:54:00:77:00:0{rank + 1}"


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.rdma.lab", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--mtu", type=int, action="append", help="link MTU (4200); twice for two guests")
    parser.add_argument("--loss", type=float, default=0, help="percent of packets lost in each direction")
    parser.add_argument("--delay-ms", type=float, default=0, help="delay in each direction")
    parser.add_argument("--timeout", type=float, default=900, help="seconds until exit status 124 (900)")
    parser.add_argument("--share", help="a host folder that the guests can write, as $LAB_SHARE")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    try:
        guests = [Guest(args.command, mtu, args.loss, args.delay_ms) for mtu in args.mtu or [4200]]
        results = run_guests(*guests, timeout=args.timeout, share=args.share)
    except ValueError as error:
        parser.error(str(error))
    except LabError as error:
        print(f"lab: {error}", file=sys.stderr)
        return 124 if isinstance(error, LabTimeout) else 125
    except KeyboardInterrupt:
        return 130
    return next((result.status for result in results if result.status), 0)


if __name__ == "__main__":
    sys.exit(main())
