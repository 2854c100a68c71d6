"""Private network namespaces: one with only loopback, or two joined by a veth pair.

    with netns.pair(mtu=1500, offloads=False) as (a, b):
        b.drop_randomly(0.05)
        subprocess.run(a.command(sys.executable, "client.py", b.ipv4))
        with b.entered():
            ...  # sockets, threads and processes made here live in b

A namespace is held by a descriptor, not by a name under /run/netns. So two runs cannot collide,
and the kernel removes it, with its links and rules, even if this process is killed.
"""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

TOOLS = ("ip", "ss", "tc", "nft", "ethtool", "nsenter")

_CLONE_NEWNET = 0x40000000
_OFFLOADS = ("tso", "gso", "gro", "tx-udp-segmentation", "tx-gso-list")
_libc = ctypes.CDLL(None, use_errno=True)


def search_path():
    """PATH with the directories of administrators' tools, which a user's PATH often lacks."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])


def _tool(name):
    return shutil.which(name, path=search_path()) or name


def _check(result, call):
    if result != 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{call}: {os.strerror(code)}")


def _open_current():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


@contextlib.contextmanager
def _returning():
    """Put the calling thread back in its present namespace afterwards."""
    home = _open_current()
    try:
        yield
    finally:
        try:
            if os.fstat(home).st_ino != os.stat("/proc/thread-self/ns/net").st_ino:
                _check(_libc.setns(home, _CLONE_NEWNET), "setns")
        finally:
            os.close(home)


def _create():
    with _returning():
        _check(_libc.unshare(_CLONE_NEWNET), "unshare")
        return _open_current()


def obstacle():
    """Why this process cannot make a namespace, or None if it can."""
    try:
        os.close(_create())
    except OSError as error:
        return str(error)
    return None


def restart_in_user_namespace():
    """Replace this program with a copy that may make namespaces. Returns only if that is not possible."""
    prefix = [_tool("unshare"), "--user", "--map-root-user", "--net", "--"]
    if os.geteuid() == 0 or shutil.which(prefix[0]) is None:
        return
    if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
        os.execv(prefix[0], [*prefix, sys.executable, *sys.orig_argv[1:]])


class Namespace:
    """In a `pair`, `device`, `ipv4` and `ipv6` describe this end of the veth; otherwise loopback."""

    def __init__(self, fd):
        self._fd = fd
        self.path = f"/proc/{os.getpid()}/fd/{fd}"
        self.device, self.ipv4, self.ipv6 = "lo", "127.0.0.1", "::1"

    def command(self, *argv):
        """The argument list that runs `argv` here. It keeps its pid, so signals reach it."""
        return [_tool("nsenter"), f"--net={self.path}", "--", *map(str, argv)]

    def run(self, tool, *args, input=None):
        """Run a tool here to its end and return its output."""
        argv = self.command(_tool(tool), *args)
        done = subprocess.run(argv, input=input, capture_output=True, text=True, timeout=60)
        if done.returncode != 0:
            raise RuntimeError(f"{tool} {' '.join(map(str, args))} failed: {done.stderr.strip()}")
        return done.stdout

    @contextlib.contextmanager
    def entered(self):
        """Move the calling thread here. What it creates meanwhile stays here."""
        with _returning():
            _check(_libc.setns(self._fd, _CLONE_NEWNET), "setns")
            yield self

    def add_address(self, address):
        """Give the device a further address, such as "10.77.0.3/24", usable at once."""
        self.run("ip", "address", "add", address, "dev", self.device, *(["nodad"] if ":" in address else []))

    def set_offloads(self, on):
        """With offloads on, a train of datagrams crosses the veth, and meets the rules, as one packet."""
        features = _OFFLOADS if not on else [name for name in _OFFLOADS if name != "gro"]
        state = "on" if on else "off"
        self.run("ethtool", "-K", self.device, *[word for name in features for word in (name, state)])

    def limit_rate(self, megabits, queue_ms=20):
        """Make the way out a slow link with one tail-drop queue."""
        shape = ["rate", f"{megabits}mbit", "burst", "32k", "latency", f"{queue_ms}ms"]
        self.run("tc", "qdisc", "replace", "dev", self.device, "root", "tbf", *shape)

    def drop_randomly(self, probability, match=""):
        """Lose this share of the arriving packets."""
        self.drop(f"{match} numgen random mod 1000000 < {round(probability * 1_000_000)}")

    def drop_larger_than(self, size):
        """Lose arriving IP packets of more than `size` bytes, with no ICMP error."""
        self.drop(f"meta length > {size}")

    def drop(self, match=""):
        """Lose the arriving UDP and TCP packets that fit an nftables expression; by default all.

        The rules act on arrival, since a drop on the way out would show the sender EPERM.
        """
        self._add_rule(f'{match} counter name "dropped" drop')

    def reject(self, report):
        """Answer all arriving UDP with an ICMP error, such as "icmp type port-unreachable"."""
        chain = f"type filter hook input priority 0; meta l4proto udp reject with {report};"
        self.run("nft", "-f", "-", input=f"table inet firewall {{ chain input {{ {chain} }}; }}")

    def heal(self):
        """Remove every rule that drops. The counters keep their values."""
        self.run("nft", "flush", "chain", "inet", "faults", "rules")

    def count(self):
        """Start counting arrivals without dropping any."""
        self._add_rule("continue")

    def counters(self):
        """The UDP and TCP packets that have "arrived" since the first rule, and how many were "dropped"."""
        listing = json.loads(self.run("nft", "--json", "list", "counters"))["nftables"]
        return {item["counter"]["name"]: item["counter"]["packets"] for item in listing if "counter" in item}

    def _add_rule(self, rule):
        script = f"""
            add table inet faults
            add counter inet faults arrived
            add counter inet faults dropped
            add chain inet faults rules
            add chain inet faults arrival {{ type filter hook prerouting priority -450; }}
            flush chain inet faults arrival
            add rule inet faults arrival iifname "{self.device}" meta l4proto {{ udp, tcp }} \
                counter name "arrived" jump rules
            add rule inet faults rules {rule}
        """
        self.run("nft", "-f", "-", input=script)


@contextlib.contextmanager
def isolated():
    """A namespace with only loopback: nothing in it can reach another host."""
    fd = _create()
    try:
        namespace = Namespace(fd)
        namespace.run("ip", "link", "set", "lo", "up")
        yield namespace
    finally:
        os.close(fd)


@contextlib.contextmanager
def pair(mtu=1500, offloads=True):
    """Two namespaces that reach only each other. `mtu` is one number, or one for each end."""
    mtus = (mtu, mtu) if isinstance(mtu, int) else mtu
    with isolated() as a, isolated() as b:
        a.run("ip", "link", "add", "veth1", "type", "veth", "peer", "name", "veth2", "netns", b.path)
        for number, (end, end_mtu) in enumerate(zip((a, b), mtus, strict=True), start=1):
            end.device, end.ipv4, end.ipv6 = f"veth{number}", f"10.77.0.{number}", f"fd77::{number}"
            end.run("ip", "link", "set", end.device, "mtu", end_mtu, "up")
            end.add_address(f"{end.ipv4}/24")
            if end_mtu >= 1280:  # IPv6's minimum
                end.add_address(f"{end.ipv6}/64")
            if not offloads:
                end.set_offloads(False)
        yield a, b


@contextlib.contextmanager
def routed(offloads=True):
    """Two namespaces and, between them, a router, whose `device` leads to the second.

    TCP keeps a queue on its own host short by itself, so it competes for one only at a router.
    """
    with isolated() as a, isolated() as router, isolated() as b:
        with router.entered():
            Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        for number, end in enumerate((a, b), start=1):
            end.device = router.device = f"veth{number}"
            end.ipv4, router.ipv4 = f"10.77.{number}.2", f"10.77.{number}.1"
            router.run("ip", "link", "add", end.device, "type", "veth", "peer", end.device, "netns", end.path)
            for side in end, router:
                side.run("ip", "link", "set", side.device, "up")
                side.add_address(f"{side.ipv4}/24")
                side.set_offloads(offloads)
            end.run("ip", "route", "add", "default", "via", router.ipv4)
        yield a, router, b
