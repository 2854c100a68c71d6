"""The paths that a pair of workers can be put on."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

from tests.support import netns


class ThisHost:
    """Stands in for a namespace where none can be made."""

    ipv4 = "127.0.0.1"

    def command(self, *argv):
        return list(argv)

    def entered(self):
        return contextlib.nullcontext()


def _missing(tools):
    missing = [name for name in tools if shutil.which(name, path=netns.search_path()) is None]
    return f"needs {', '.join(missing)} on PATH" if missing else None


def no_namespaces():
    """Why there can be none, or None."""
    if missing := _missing(netns.TOOLS):
        return missing
    obstacle = netns.obstacle()
    return obstacle and f"needs root or user namespaces ({obstacle})"


def no_delay_line():
    if missing := _missing(("vde_switch", "wirefilter")):
        return f"{missing} (Debian's vde-switch and vde-wirefilter)"
    return no_namespaces() if os.access("/dev/net/tun", os.R_OK | os.W_OK) else "needs /dev/net/tun"


@contextlib.contextmanager
def one_host():
    with contextlib.nullcontext(ThisHost()) if no_namespaces() else netns.isolated() as namespace:
        yield namespace, namespace


@contextlib.contextmanager
def lossy():
    with netns.pair(mtu=1500, offloads=False) as ends:
        for end in ends:
            end.drop_randomly(0.01)
        yield ends


@contextlib.contextmanager
def far():
    """Two taps, joined by a relay that holds each packet for 5 ms. Not every kernel has netem."""
    with contextlib.ExitStack() as stack:
        ends = [stack.enter_context(netns.isolated()) for _ in range(2)]
        hub = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "hub")
        relays = (
            ["vde_switch", "--hub", "--tap", "tap1", "--sock", hub],
            ["wirefilter", "-v", f"{hub}:tap://tap2", "-d", "5"],
        )
        for number, (end, relay) in enumerate(zip(ends, relays, strict=True), start=1):
            end.device, end.ipv4 = f"tap{number}", f"10.77.0.{number}"
            end.run("ip", "tuntap", "add", end.device, "mode", "tap")
            end.run("ip", "link", "set", end.device, "txqueuelen", 10000, "up")
            end.add_address(f"{end.ipv4}/24")
            end.drop_randomly(0.001)
            # Each reads commands from standard input, and ends with it.
            process = subprocess.Popen(end.command(*relay), stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)
            deadline = time.monotonic() + 20
            while "LOWER_UP" not in end.run("ip", "link", "show", end.device) or not os.path.exists(
                f"{hub}/ctl"
            ):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{relay[0]} did not attach to {end.device}")
                time.sleep(0.01)
        yield ends


class Link(NamedTuple):
    #: A context manager that gives the places of rank 0 and rank 1.
    lay: Callable
    #: Says why it cannot be laid, or None.
    obstacle: Callable = lambda: None
    same_host: bool = False
    one_core: bool = False
    #: Variables for both workers.
    env: dict | None = None


LINKS = {
    "host": Link(one_host, same_host=True),
    "one-core": Link(one_host, same_host=True, one_core=True),
    "veth": Link(lambda: netns.pair(mtu=1500), no_namespaces),
    # What a host with Linux's default limits grants a UDP socket. TCP's own buffers are not bound by those.
    "capped": Link(lambda: netns.pair(mtu=1500), no_namespaces, env={"BURSTWIRE_SOCKET_BUFFER": "212992"}),
    "lossy": Link(lossy, no_namespaces),
    "far": Link(far, no_delay_line),
}
