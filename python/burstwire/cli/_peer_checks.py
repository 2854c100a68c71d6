"""The checks of `burstwire doctor` that connect to a listener. They send it no message."""

import contextlib
import socket
import time
from collections.abc import Iterator
from typing import Any

import burstwire as bw
from burstwire._transports import NAMES
from burstwire.address import parse
from burstwire.cli import _common
from burstwire.cli._findings import Finding
from burstwire.cli._host import Host
from burstwire.cm import auth

_PERF = "`burstwire perf --listen`"
#: The search for the MTU takes some tens of round trips when large packets vanish.
_PROBE_TIME, _PROBE_STEP = 1.5, 0.02
#: By a phrase in the error. The first that fits is used.
_REMEDIES = {
    "not burstwire": "Another program has that TCP port: check the address, and that the listener runs.",
    "nothing listens": f"Start the listener, or {_PERF}, if none runs there. If one does, see that it is "
    "bound to this address and port, and that every firewall passes UDP or TCP to it.",
    "no listener for service": "The host answers: correct the /service at the end of the address.",
    "no transport works": "Leave out --transport and BURSTWIRE_TRANSPORT, at both ends.",
    "wire version": "Install the same version of burstwire at both ends.",
    "resolve": "Correct the name, or use the host's IP address.",
    "": "Check the address and the route, and that every firewall passes UDP or TCP to this port.",
}


def findings(host: Host, address: str, options: dict[str, Any], timeout: float) -> Iterator[Finding]:
    with bw.Endpoint("*:0", **options) as endpoint:
        started = time.perf_counter()
        try:
            connection = endpoint.connect(address, private_data=_common.DOCTOR, timeout=timeout)
        except bw.AuthError as error:
            yield Finding("reachability", "ok", f"{address} answers")
            if "encrypt=True" in str(error):
                advice = "Give both ends a secret, and let neither have encrypt=False or BURSTWIRE_ENCRYPT=0."
                yield Finding("encryption", "error", str(error), advice)
            else:
                advice = "Give both ends the same secret, by --secret-file or BURSTWIRE_SECRET."
                yield Finding("authentication", "error", str(error), advice)
        except bw.Rejected as error:
            # A listener looks at the secret before it refuses for any other reason.
            yield Finding("reachability", "ok", f"{address} answers")
            yield _authentication(options)
            advice = f"To check the transport and the MTU, run {_PERF} there, on another port."
            yield Finding("transport", "warning", str(error), advice)
        except (bw.Unreachable, bw.Timeout, bw.PeerLost) as error:
            advice = next(remedy for phrase, remedy in _REMEDIES.items() if phrase in str(error))
            yield Finding("reachability", "error", str(error), advice)
        else:
            try:
                took = (time.perf_counter() - started) * 1000
                yield Finding("reachability", "ok", f"connected to {connection.peer} in {took:.1f} ms")
                yield _authentication(options)
                yield _encryption(connection, options)
                yield _transport(host, connection, timeout)
                yield _path_mtu(connection)
            finally:
                with contextlib.suppress(bw.Error):  # the listener may have hung up on a silent client
                    connection.close(timeout=timeout)


def _authentication(options: dict[str, Any]) -> Finding:
    if auth.read_secret(options.get("secret")):
        return Finding("authentication", "ok", "both ends have the same secret")
    summary = "neither end has a secret, so whoever can reach the listener can connect"
    return Finding(
        "authentication", "note", summary, "To keep others out, set BURSTWIRE_SECRET at both ends."
    )


def _encryption(connection: "bw.Connection", options: dict[str, Any]) -> Finding:
    if connection.encrypted:
        return Finding("encryption", "ok", "the connection is encrypted")
    if connection.transport == "shm":
        return Finding("encryption", "ok", "shared memory needs none")
    if not auth.read_secret(options.get("secret")):
        return Finding("encryption", "note", "the connection is in clear, since there is no secret")
    advice = "Set BURSTWIRE_ENCRYPT=1 at both ends."
    if connection.transport == "verbs":
        return Finding("encryption", "note", "verbs stays in clear by default, to keep RDMA", advice)
    summary = "the connection is in clear: one end has encrypt=False, or is of a release that cannot encrypt"
    return Finding("encryption", "warning", summary, advice)


def _transport(host: Host, connection: "bw.Connection", timeout: float) -> Finding:
    chosen, reasons = connection.transport, connection.stats()["passed_over"]
    better = {name: reasons.get(name) or host.obstacles[name] for name in NAMES[: NAMES.index(chosen)]}
    summary = "; ".join([f"{chosen} was chosen", *(f"not {name}: {why}" for name, why in better.items())])
    if "verbs" in better and host.obstacles["verbs"] is None:
        advice = "This host has RDMA: run `burstwire doctor` at the other end, and check the fabric between."
        return Finding("transport", "warning", summary, advice)
    if chosen == "tcp" and "was asked for" not in str(better["udp"]):
        advice = (
            "It works, but UDP connects sooner and recovers faster from loss: let every firewall pass it."
        )
        return Finding("transport", "warning", summary, advice)
    if "tcp" in reasons and "was asked for" not in reasons["tcp"] and chosen == "udp":
        advice = (
            "Clients that UDP does not reach cannot connect: free that TCP port, or update burstwire there."
        )
        return Finding("transport", "note", f"{summary}; not tcp either: {reasons['tcp']}", advice)
    if "tcp" not in reasons and chosen == "udp":
        peer = parse(connection.peer)
        try:
            socket.create_connection((peer.host, peer.port), timeout).close()
        except OSError as error:
            advice = "It works, but long messages can be faster over TCP: let every firewall pass that too."
            return Finding(
                "transport", "warning", f"{summary}; its TCP port cannot be reached: {error}", advice
            )
    return Finding("transport", "ok", summary)


def _path_mtu(connection: "bw.Connection") -> Finding:
    if connection.mtu is None:
        return Finding(
            "path_mtu",
            "ok",
            "the kernel finds it for TCP" if connection.transport == "tcp" else "shared memory has none",
        )
    limit, deadline = connection.limits.mtu, time.monotonic() + _PROBE_TIME
    while connection.mtu < limit and time.monotonic() < deadline:
        time.sleep(_PROBE_STEP)
    size = connection.mtu
    if size >= limit or connection.transport != "udp":
        return Finding("path_mtu", "ok", f"datagrams of {size} bytes cross, the most that both ends allow")
    if _has_ended(connection):
        summary = "the listener hung up before the probe was over"
        return Finding("path_mtu", "note", summary, f"Run {_PERF} there, on another port, and try that.")
    advice = (
        "A link or a tunnel on the way has a smaller MTU than the two ends: find it with `tracepath`, "
        f"and raise it. Until then, BURSTWIRE_MTU={size} saves the search."
    )
    summary = f"both ends allow datagrams of {limit} bytes, but the largest that crossed had {size}"
    return Finding("path_mtu", "warning", summary, advice)


def _has_ended(connection: "bw.Connection") -> bool:
    try:
        connection.next_size(timeout=0)
    except bw.Error as error:
        return not isinstance(error, bw.Timeout)
    return False
