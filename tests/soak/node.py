"""One process of the soak test: an echo server, clients and ranks of groups, which all check every byte."""

import contextlib
import gc
import itertools
import random
import struct
import sys
import threading
import time
import traceback
from collections import Counter
from pathlib import Path

import numpy as np

import burstwire as bw
from burstwire._node import runtime
from tests.soak.rank import rounds
from tests.soak.styles import PATIENCE, STYLES, Objects, check, messages
from tests.support import usage
from tests.support.traffic import MiB

#: Small, so that senders often wait for credit and long messages outgrow it.
WINDOW = MiB
#: The share of a core that one client's own thread may take. The echo and the library's threads come on top.
CLIENT_SHARE = 0.008

#: What a client passes to its endpoint for each path. With a secret, UDP and TCP are encrypted by default.
PATHS = {
    "shm": {},
    "udp": {},
    "udp in clear": {"encrypt": False},
    "tcp": {"transport": "tcp"},
    "tcp in clear": {"transport": "tcp", "encrypt": False},
}

#: A connection's private data: the seed of its messages, its style, and whether its client may vanish.
_HELLO = struct.Struct("<QB?")


class Node:
    """`mortal` says that the test will kill this process."""

    def __init__(self, address, seed, mortal):
        self._endpoint = bw.Endpoint(address, window=WINDOW)
        self._listener = self._endpoint.listen()
        self._diallers = {
            path: bw.Endpoint("*:0", window=WINDOW, **options) if options else self._endpoint
            for path, options in PATHS.items()
        }
        # An endpoint makes its descriptors for TCP when it first needs them. Listening does that now.
        self._unused = [endpoint.listen(1) for endpoint in set(self._diallers.values())]
        self._draw, self._mortal = random.Random(seed), mortal
        self._stopping, self._lock = threading.Event(), threading.Lock()
        self._counts, self._failures, self._clients = Counter(), [], []
        self._start(self._serve)

    def talk(self, address, path, *, lasting, mortal):
        """Start a client, with one connection for as long as that lasts, or with one after another."""
        draw = random.Random(self._draw.getrandbits(64))
        self._clients.append(self._start(self._call, address, path, draw.randrange(3), lasting, mortal, draw))

    def join(self, address, rank, size, victim):
        """Returns once the group stands. Only the rank `victim` may die."""
        group = bw.Group(address, rank=rank, size=size, timeout=PATIENCE)
        self._clients = [thread for thread in self._clients if thread.is_alive()]
        self._clients.append(self._start(self._work, group, victim))

    def count_blocks(self):
        gc.collect()
        return sys.getallocatedblocks()

    def count_endpoints(self):
        """Beyond the node's own: one for each group, which goes a little after that has closed."""
        return len(runtime.started()) - len(set(self._diallers.values()))

    def stop_talking(self):
        self._stopping.set()
        for client in self._clients:
            client.join()

    def sample(self):
        with self._lock:
            assert not self._failures, "\n".join(self._failures)
            counts = dict(self._counts)
        stats = Counter()
        for endpoint in set(self._diallers.values()):
            stats.update(endpoint.stats())
        return {
            "counts": counts,
            "stats": dict(stats),
            "cpu": time.process_time(),
            "memory": usage.resident(),
            "descriptors": usage.descriptors(),
            "mappings": Path("/proc/self/maps").read_text().count("memfd:burstwire"),
        }

    def _start(self, function, *args):
        def run():
            try:
                function(*args)
            except BaseException:
                self._failures.append(f"{function.__name__}{args[:4]}: {traceback.format_exc()}")

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread

    def _count(self, name, amount=1):
        with self._lock:
            self._counts[name] += amount

    def _serve(self):
        clients = {}
        with bw.Selector() as selector:
            selector.register(self._listener)
            while True:
                self._serve_ready(selector, clients)

    def _serve_ready(self, selector, clients):
        for ready in selector.select():
            if ready is self._listener:
                conn = ready.accept()
                seed, style, may_vanish = _HELLO.unpack(conn.private_data)
                clients[conn] = messages(seed), STYLES[style], may_vanish
                selector.register(conn)
            elif not self._echo(ready, *clients[ready]):
                selector.unregister(ready)
                del clients[ready]

    def _echo(self, conn, expected, style, may_vanish):
        """Returns whether the connection goes on."""
        try:
            try:
                style.echo(conn, expected)
            except bw.Closed:
                conn.close()
                return False
        except bw.PeerLost:
            if not may_vanish:
                raise
            conn.abort()
            return False
        return True

    def _call(self, address, path, style, lasting, mortal, draw):
        allowed = (bw.PeerLost, bw.Unreachable) if mortal else ()
        started = time.monotonic()
        while not self._stopping.is_set():
            seed, aborts = draw.getrandbits(64), not lasting and draw.random() < 0.2
            hello = _HELLO.pack(seed, style := (style + 1) % len(STYLES), aborts or self._mortal)
            try:
                with self._diallers[path].connect(address, private_data=hello) as conn:
                    if (conn.transport, conn.encrypted) != (path[:3], path in ("udp", "tcp")):
                        # Memory cannot be shared with a listener that has died since its reply. And a
                        # handshake that loses several datagrams in a row falls back to TCP.
                        assert mortal or (path[:3], conn.transport) == ("udp", "tcp"), conn.stats()
                        self._count("fallbacks")
                    self._count(f"connections to {address}")
                    source = messages(seed)
                    for _ in itertools.count() if lasting else range(draw.randrange(3)):
                        STYLES[style].exchange(conn, batch := _batch(source, draw), draw)
                        self._count(f"{path} messages", len(batch))
                        self._count(f"{path} bytes", sum(map(len, batch)))
                        self._count(f"{STYLES[style].__name__} messages", len(batch))
                        if self._rest(started):
                            break
                    _finish(conn, next(source), aborts, STYLES[style] is Objects)
            except allowed as error:
                self._count(f"{path} {type(error).__name__}")
                time.sleep(0.1)
            self._rest(started)

    def _rest(self, started):
        """Returns whether it is time to stop."""
        return self._stopping.wait(started + time.thread_time() / CLIENT_SHARE - time.monotonic())

    def _work(self, group, victim):
        with group:
            try:
                for _ in rounds(group, self._stopping.is_set):
                    self._count("group rounds")
            except bw.PeerLost as lost:
                if lost.ranks != [victim]:
                    raise
                with group.shrink(timeout=PATIENCE) as survivors:
                    assert (survivors.rank, survivors.size) == (group.rank, group.size - 1)
                    list(rounds(survivors, lambda: True))
                self._count("shrinks")


def _batch(source, draw):
    """Only the last message of a batch may overfill the window, or both ends could wait to send."""
    batch, size = [], 0
    for message in itertools.islice(source, draw.choice([1, 1, 10, 200])):
        batch.append(message)
        if (size := size + len(message)) > WINDOW // 2:
            break
    return batch


def _finish(conn, last, aborts, as_object):
    if as_object:
        conn.send_object([np.frombuffer(last, np.uint8)], timeout=PATIENCE)
    else:
        conn.send(last, timeout=PATIENCE)
    if aborts:
        return conn.abort()
    conn.shutdown()
    check(conn.recv_object(timeout=PATIENCE)[0].tobytes() if as_object else conn.recv(timeout=PATIENCE), last)
    with contextlib.suppress(bw.Closed):
        raise AssertionError(f"{len(conn.recv(timeout=PATIENCE))} bytes came after the last message")
