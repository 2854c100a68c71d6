"""The checks of `burstwire doctor` that need no other host."""

import contextlib
import os
import re
import resource
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import burstwire as bw
from burstwire import address
from burstwire._node import lookup
from burstwire.cli import _common, _interfaces
from burstwire.cli._findings import Finding
from burstwire.cli._host import Host
from burstwire.cm import auth
from burstwire.params import _units
from burstwire.params._table import PARAMETERS

_SHORTEST_SECRET = 16
_NEW_SECRET = "`(umask 077; openssl rand -hex 32 > ~/.burstwire-secret)`"
_ETHERNET_PAYLOAD = 1472
_PATIENCE = 10.0
_CAP_IPC_LOCK = 14


def findings(host: Host, secret: bytes | None, secret_file: str | None) -> Iterator[Finding]:
    yield _parameters(host)
    yield _secret(auth.read_secret(secret), secret_file)
    yield from _encrypt(host, has_secret=bool(auth.read_secret(secret)))
    yield _host_name()
    yield from _transports()
    yield _socket_buffers(host)
    yield _interface_offloads()
    yield from _rdma(host)
    yield _memlock(host)


def _size(size: int) -> str:
    return _units.show(size, "bytes")


def _parameters(host: Host) -> Finding:
    # What "set_param" has set here is the library's own choice of RDMA port.
    settings = map(host.registry.describe, PARAMETERS)
    chosen = [setting for setting in settings if setting.source not in ("default", "set_param")]
    if capped := [
        f"{setting.source} is capped by {setting.capped_by}" for setting in chosen if setting.capped_by
    ]:
        return Finding("parameters", "note", "; ".join(capped), "`burstwire info` shows the values in force.")
    sources = ", ".join(setting.source for setting in chosen)
    return Finding("parameters", "ok", f"set by {sources}" if chosen else "all at their defaults")


def _secret(secret: bytes | None, path: str | None) -> Finding:
    if secret is None:
        return Finding(
            "secret",
            "note",
            "none is set, so any local user can connect to a loopback listener",
            "To listen for other hosts, give both ends the same BURSTWIRE_SECRET or --secret-file.",
        )
    source = "BURSTWIRE_SECRET" if path is None else path
    if oddity := _common.secret_oddity(secret):
        advice = "That counts as part of the secret: remove it, unless the other end has it too."
        return Finding("secret", "warning", f"{source} {oddity}", advice)
    if path is not None and os.path.isfile(path) and os.stat(path).st_mode & 0o004:
        return Finding("secret", "warning", f"every user can read {path}", f"Run `chmod 600 {path}`.")
    if len(secret) < _SHORTEST_SECRET:
        summary = (
            f"{source} has fewer than {_SHORTEST_SECRET} bytes, so a recorded handshake may give it away"
        )
        return Finding("secret", "warning", summary, f"Make a random one: {_NEW_SECRET}.")
    return Finding("secret", "ok", f"read from {source}")


def _encrypt(host: Host, *, has_secret: bool) -> Iterator[Finding]:
    if host.encrypt and not has_secret:
        advice = "Give both ends the same BURSTWIRE_SECRET or --secret-file."
        yield Finding(
            "encrypt", "error", "BURSTWIRE_ENCRYPT insists on encryption, which needs a secret", advice
        )
    elif host.encrypt:
        yield Finding("encrypt", "ok", "BURSTWIRE_ENCRYPT insists on encryption")
    elif host.encrypt is False:
        advice = "Unset it, unless you trust the network."
        yield Finding("encrypt", "warning", "BURSTWIRE_ENCRYPT turns encryption off", advice)


def _host_name() -> Finding:
    name = socket.gethostname()
    advice = "To listen for other hosts, give an IP address, or :PORT for every interface."
    try:
        found = lookup.find(address.Address(name, 1), _PATIENCE, bind=False)
    except bw.Error:
        return Finding("host_name", "note", f"{name} does not resolve here", advice)
    ip = found[0][0] if found else name
    if address.is_loopback(ip):
        summary = f"{name} means the loopback address {ip} here, so a listener on it serves only this host"
        return Finding("host_name", "note", summary, advice)
    return Finding("host_name", "ok", f"{name} means {ip}")


def _talk_to_ourselves(transport: str) -> dict[str, int]:
    """Returns the endpoint's counters, which by then show whether the kernel took a train of datagrams."""
    message = os.urandom(256 * _units.KIB)
    sizes: dict[str, Any] = {"mtu": _ETHERNET_PAYLOAD, "window": _units.MIB, "max_message_size": _units.MIB}
    with (
        bw.Endpoint(secret=os.urandom(16).hex(), transport=transport, **sizes) as endpoint,
        endpoint.listen() as listener,
        endpoint.connect(listener.address, timeout=_PATIENCE) as client,
        listener.accept(timeout=_PATIENCE) as server,
    ):
        client.send(message, timeout=_PATIENCE)
        if server.recv(timeout=_PATIENCE) != message:
            raise _common.Failure("a message arrived changed")
        return endpoint.stats()


def _shared_memory() -> Finding:
    try:
        _talk_to_ourselves("shm")
    except (bw.Error, _common.Failure) as error:
        advice = (
            "Processes of this host need UDP instead, which is slower. "
            "In a sandbox, allow memfd_create and Unix sockets, and mount /proc."
        )
        return Finding("shm", "warning", str(error), advice)
    return Finding("shm", "ok", "a message crossed shared memory")


def _transports() -> Iterator[Finding]:
    try:
        stats = _talk_to_ourselves("udp")
    except (bw.Error, _common.Failure) as error:
        advice = (
            "Connections within a host start over UDP on loopback: "
            "run `ip link set lo up`, and let the firewall pass it."
        )
        yield Finding("udp", "error", str(error), advice)
        return
    yield Finding("udp", "ok", "a message crossed UDP on loopback")
    yield _shared_memory()  # only now, because its handshake needs UDP
    for check, release in (("udp_segment", "4.18"), ("udp_gro", "5.0")):
        option = check.upper()
        if stats[check]:
            yield Finding(check, "ok", f"the kernel takes {option}")
        else:
            advice = (
                f"Raise the kernel to Linux {release} or later (this is {os.uname().release}), "
                f"or let the sandbox pass {option}. A larger link MTU makes up for some of the loss."
            )
            summary = f"the kernel refuses {option}, so large messages over UDP are several times slower"
            yield Finding(check, "warning", summary, advice)


def _socket_buffers(host: Host) -> Finding:
    asked, window = host.limits.socket_buffer, host.limits.window
    # Linux grants a byte less than the largest request.
    short = [sysctl for sysctl, granted in host.buffers.items() if granted + 1 < asked]
    if short:
        receive, send = map(_size, host.buffers.values())
        summary = f"asked for {_size(asked)}, but got {receive} to receive and {send} to send"
        command = " ".join(f"{sysctl}={asked}" for sysctl in short)
        advice = (
            f"Run `sysctl -w {command}` on the host, outside any container, and keep it in /etc/sysctl.d."
        )
        if min(host.buffers.values()) >= window:
            return Finding("socket_buffer", "note", f"{summary}, which still holds a window", advice)
        return Finding("socket_buffer", "warning", f"{summary}, which limits UDP bandwidth", advice)
    if asked < window:
        summary = f"{_size(asked)} is less than the window of {_size(window)}, which limits UDP bandwidth"
        return Finding("socket_buffer", "warning", summary, f"Raise BURSTWIRE_SOCKET_BUFFER to {window}.")
    return Finding("socket_buffer", "ok", f"{_size(asked)} each way")


def _interface_offloads() -> Finding:
    links = [interface for interface in _interfaces.active() if not interface.loopback]
    off = {
        link.name: features
        for link in links
        if (features := [name for name, on in (("tx", link.tx_checksum), ("gro", link.gro)) if on is False])
    }
    if not off:
        summary = "none has checksum offload or GRO off" if links else "only loopback is up"
        return Finding("interfaces", "ok", summary)
    name, features = next(iter(off.items()))
    command = f"ethtool -K {name} {' '.join(f'{feature} on' for feature in features)}"
    others = f", and on {len(off) - 1} more (see `burstwire info`)" if len(off) > 1 else ""
    what = " and ".join({"tx": "checksum offload", "gro": "GRO"}[feature] for feature in features)
    advice = f"If that is a physical link that carries your traffic, run `{command}`."
    return Finding("interfaces", "note", f"{what} off on {name}{others}", advice)


def _rdma(host: Host) -> Iterator[Finding]:
    rdma, limits = host.rdma, host.limits
    # The kernel lists an adapter even when libibverbs, or its provider for that adapter, is missing.
    adapters = sorted(path.name for path in Path("/sys/class/infiniband").glob("*"))
    expected = bool(adapters or rdma["devices"] or limits.ib_device)
    if rdma["library_loaded"]:
        yield Finding("libibverbs", "ok", "loaded")
    if chosen := rdma["chosen"]:
        where = "{device} port {port}, GID {gid_index}".format_map(chosen)
        if obstacle := host.obstacles["verbs"]:
            advice = "Connections to other hosts use UDP until that is put right."
            yield Finding("rdma", "warning", f"{where} is usable, but verbs is not: {obstacle}", advice)
        else:
            yield Finding("rdma", "ok", where)
        return
    check, problem = "rdma" if rdma["library_loaded"] else "libibverbs", str(rdma["problem"])
    if not expected:
        yield Finding(check, "note", problem, "Without an InfiniBand or RoCE adapter there is nothing to do.")
    elif rdma["devices"] or not adapters:
        advice = (
            "Compare BURSTWIRE_IB_DEVICE, BURSTWIRE_IB_PORT and BURSTWIRE_GID_INDEX with `burstwire info`, "
            "and check the link with `rdma link`."
        )
        yield Finding(check, "warning", problem, advice)
    else:
        advice = "Install rdma-core, run `modprobe ib_uverbs`, and pass /dev/infiniband into any container."
        yield Finding(check, "warning", f"the kernel has {', '.join(adapters)}, but {problem}", advice)


def _may_pin_anything() -> bool:
    with contextlib.suppress(OSError):
        held = re.search(
            r"^CapEff:\s*(\w+)", Path("/proc/self/status").read_text(errors="replace"), re.MULTILINE
        )
        # A capability held in a user namespace does not lift the limit.
        outermost = Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]
        return bool(held and outermost and int(held[1], 16) >> _CAP_IPC_LOCK & 1)
    return False


def _memlock(host: Host) -> Finding:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        return Finding("memlock", "ok", "unlimited")
    summary = f"RLIMIT_MEMLOCK is {_size(limit)}"
    if not host.rdma["devices"]:
        return Finding("memlock", "ok", f"{summary}, and only RDMA needs more")
    if _may_pin_anything():
        return Finding("memlock", "ok", f"{summary}, but CAP_IPC_LOCK lifts it for this user")
    advice = (
        "Raise it: `ulimit -l unlimited`, `memlock` in /etc/security/limits.conf, "
        "`LimitMEMLOCK=infinity` in a systemd unit, or `--ulimit memlock=-1` for a container."
    )
    return Finding("memlock", "warning", f"{summary}, which bounds the memory that RDMA can use", advice)
