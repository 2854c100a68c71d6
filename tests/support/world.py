"""Two sides and a transport between them: the setting of the conformance suite and the scenarios.

The near side is the test's own process. The far side is a long-lived peer process, except on `sim`,
whose network exists in one process only.
"""

import contextlib
import ipaddress
import secrets
import time
import zlib

import pytest

import burstwire as bw
from tests.support import objects, peer

#: The transports that join separate processes.
REAL = ("shm", "udp", "tcp", "verbs")

_DEFAULT = ("shm", "udp", "sim")
#: Without --transport, TCP runs these modules, and the tests that are for it alone.
_DEFAULT_ON_TCP = ("test_closing", "test_descriptors", "test_messages", "test_selector")
_SIM_FAULTS = {"loss": 0.05, "duplicate": 0.05, "reorder": 0.1, "corrupt": 0.01}

# Verbs usually runs in an emulated guest: waits are this much longer there, and counts this much lower.
_SLOWDOWN = {"verbs": 8}


def parametrize(metafunc, supported):
    """Run a test once for each transport that it, its suite and the command line all allow."""
    if "transport" not in metafunc.fixturenames:
        return
    marker = metafunc.definition.get_closest_marker("transports")
    allowed = [name for name in supported if marker is None or name in marker.args]
    takes_tcp = allowed == ["tcp"] or metafunc.definition.path.stem in _DEFAULT_ON_TCP
    chosen = metafunc.config.getoption("--transport") or (*_DEFAULT, *["tcp"] * takes_tcp)
    cases = [
        pytest.param(name, marks=[pytest.mark.timeout(600)] if name in _SLOWDOWN else [])
        for name in allowed
        if name in chosen
    ]
    # An empty list would show as a skip.
    metafunc.parametrize("transport", cases or [pytest.param(allowed[0], marks=pytest.mark.no_transport)])


class Side:
    """Makes burstwire objects on one side, with the world's options, and releases them afterwards.

    `face` names a module that has `Endpoint`, `listen`, `connect` and `Selector`, with blocking calls.
    """

    def __init__(self, world, runner, face="burstwire"):
        self._world, self._face = world, face
        self._owned = []
        self.process = runner
        self.run, self.start = runner.run, runner.start
        if world.has_lanes:
            self.run(objects.pose_as_another_host)

    def endpoint(self, address=None, **options):
        return self._make("Endpoint", address or self._world.address, **self._world.options | options)

    def listen(self, address=None, **options):
        return self._make("listen", address or self._world.address, **self._world.options | options)

    def connect(self, address, **options):
        return self._make("connect", address, **self._world.options | options)

    def selector(self):
        return self._make("Selector")

    def accept(self, listener):
        return self.own(listener.accept())

    def own(self, thing):
        self._owned.append(thing)
        return thing

    def release(self):
        self.run(objects.release, self._owned[::-1])

    def _make(self, name, *args, **options):
        return self.own(self.run(objects.construct, self._face, name, args, options))


class World:
    def __init__(
        self, transport, host, seed, shared_peer, face="burstwire", encrypt=False, lanes=False, slowdown=1
    ):
        self.transport, self.has_lanes = transport, lanes and transport == "udp"
        self.slowdown = _SLOWDOWN.get(transport, slowdown)
        #: After this many seconds a wait counts as a hang.
        self.patience = peer.PATIENCE * self.slowdown
        #: Long enough for anything that is going to happen at once.
        self.moment = 0.1 * self.slowdown**0.5
        #: For tests that wait for `peer_timeout` to pass.
        self.peer_timeout = self.slowdown**0.5

        self.options = {"transport": "auto" if self.has_lanes else transport}
        if transport == "sim":
            host = "127.0.0.1"
            self.options["transport"] = bw._core.SimNetwork(seed, **_SIM_FAULTS)
        if encrypt or not ipaddress.ip_address(host).is_loopback:
            self.options["secret"] = secrets.token_hex()
        if encrypt and transport == "verbs":
            self.options["encrypt"] = True
        self.address = f"[{host}]:0" if ":" in host else f"{host}:0"

        self._shared_peer, self._spawned = shared_peer, []
        self.near = Side(self, peer.Local(self.patience), face)
        far = peer.Local(self.patience) if transport == "sim" else shared_peer.get(self.patience)
        self.far = Side(self, far)

    @classmethod
    def for_test(cls, request, transport, host, face="burstwire"):
        seed = zlib.crc32(request.node.name.encode())
        shared_peer, option = request.getfixturevalue("shared_peer"), request.config.getoption
        chosen = option("--encrypt"), option("--lanes"), option("--slowdown")
        return contextlib.closing(cls(transport, host, seed, shared_peer, face, *chosen))

    def scaled(self, amount):
        """A count or size that takes about as long here as `amount` does on a native transport."""
        return max(1, amount // _SLOWDOWN.get(self.transport, 1))

    def spawn(self, prefix=(), **options):
        """A further side, in a process that the test may kill or spoil."""
        self._spawned.append(peer.Process(prefix, patience=self.patience, **options))
        return Side(self, self._spawned[-1])

    def pair(self, client=None, server=None, **options):
        """Both ends of a new connection between new endpoints; by default near dials and far accepts."""
        client, server = client or self.near, server or self.far
        listener = server.endpoint(**options).listen()
        dialled = client.own(client.endpoint(**options).connect(listener.address))
        return dialled, server.accept(listener)

    def pause(self):
        time.sleep(self.moment)

    def close(self):
        for process in self._spawned:
            process.close()
        with contextlib.ExitStack() as stack:
            stack.callback(self.near.release)
            if self.transport == "sim":
                self.far.release()
                return
            try:
                self.far.process.resume()
                self.far.release()
                self.far.run(peer.forget)
            except BaseException:
                self._shared_peer.close()
                raise


def heavy(*values, seconds=900):
    """A test case that runs only with --soak."""
    return pytest.param(*values, marks=[pytest.mark.soak, pytest.mark.timeout(seconds)])
