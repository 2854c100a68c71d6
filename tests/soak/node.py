"""One process of the soak test: an echo server and some clients, which all check every byte."""

import contextlib
import itertools
import random
import struct
import threading
import time
import traceback
from collections import Counter
from pathlib import Path

import burstwire as bw
from tests.support import usage
from tests.support.traffic import KiB, MiB, fingerprint, payload

#: Small, so that senders often wait for credit and long messages outgrow it.
WINDOW = MiB
#: Seconds after which a wait counts as a hang.
PATIENCE = 60
#: The share of a core that one client's own thread may take. The echo and the library's threads come on top.
CLIENT_SHARE = 0.011

#: A connection's private data: the seed of its messages, and whether its client may vanish.
_HELLO = struct.Struct("<Q?")
_DATA = payload(4 * MiB)


def messages(seed):
    """An endless sequence, in which a message that is lost, repeated or moved shows at once."""
    draw = random.Random(seed)
    while True:
        largest = draw.choices([256, 16 * KiB, 256 * KiB, 3 * MiB], [900, 90, 9, 1])[0]
        start = draw.randrange(MiB)
        yield _DATA[start : start + draw.randrange(largest)]


def check(received, expected):
    if received != expected:
        raise AssertionError(f"expected size and sum {fingerprint(expected)}, not {fingerprint(received)}")


class Node:
    """`mortal` says that the test will kill this process."""

    def __init__(self, address, seed, mortal):
        self._endpoint = bw.Endpoint(address, window=WINDOW)
        self._listener = self._endpoint.listen()
        self._draw, self._mortal = random.Random(seed), mortal
        self._stopping, self._lock = threading.Event(), threading.Lock()
        self._counts, self._failures, self._clients = Counter(), [], []
        self._start(self._serve)

    def talk(self, address, transport, *, lasting, mortal):
        """Start a client, with one connection for as long as that lasts, or with one after another."""
        draw = random.Random(self._draw.getrandbits(64))
        self._clients.append(self._start(self._call, address, transport, lasting, mortal, draw))

    def stop_talking(self):
        self._stopping.set()
        for client in self._clients:
            client.join()

    def sample(self):
        with self._lock:
            assert not self._failures, "\n".join(self._failures)
            counts = dict(self._counts)
        return {
            "counts": counts,
            "stats": dict(self._endpoint.stats()),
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
                seed, may_vanish = _HELLO.unpack(conn.private_data)
                clients[conn] = messages(seed), may_vanish
                selector.register(conn)
            elif not self._echo(ready, *clients[ready]):
                selector.unregister(ready)
                del clients[ready]

    def _echo(self, conn, expected, may_vanish):
        """Returns whether the connection goes on."""
        try:
            try:
                batch = conn.recv_many(64, timeout=PATIENCE)
            except bw.Closed:
                conn.close()
                return False
            for message in batch:
                check(message, next(expected))
            conn.send_many(batch, timeout=PATIENCE)
        except bw.PeerLost:
            if not may_vanish:
                raise
            conn.abort()
            return False
        return True

    def _call(self, address, transport, lasting, mortal, draw):
        allowed = (bw.PeerLost, bw.Unreachable) if mortal else ()
        started = time.monotonic()
        while not self._stopping.is_set():
            seed, aborts = draw.getrandbits(64), not lasting and draw.random() < 0.2
            hello = _HELLO.pack(seed, aborts or self._mortal)
            try:
                with self._endpoint.connect(address, private_data=hello) as conn:
                    if conn.transport != transport:
                        # Memory cannot be shared with a listener that has died since its reply.
                        assert mortal, f"{conn.transport} was chosen: {conn.stats()}"
                    self._count(f"connections to {address}")
                    source = messages(seed)
                    for _ in itertools.count() if lasting else range(draw.randrange(3)):
                        self._exchange(conn, source, draw)
                        if self._rest(started):
                            break
                    self._finish(conn, next(source), aborts)
            except allowed as error:
                self._count(f"{transport} {type(error).__name__}")
                time.sleep(0.1)
            self._rest(started)

    def _rest(self, started):
        """Returns whether it is time to stop."""
        return self._stopping.wait(started + time.thread_time() / CLIENT_SHARE - time.monotonic())

    def _exchange(self, conn, source, draw):
        """Only the last message of a batch may overfill the window, or both ends could wait to send."""
        batch, size = [], 0
        for message in itertools.islice(source, draw.choice([1, 1, 10, 200])):
            batch.append(message)
            if (size := size + len(message)) > WINDOW // 2:
                break
        if draw.random() < 0.5:
            conn.send_many(batch, timeout=PATIENCE)
        else:
            for message in batch:
                try:
                    conn.send(message, timeout=0)
                except bw.Timeout:
                    self._count("sends timed out")
                    conn.send_parts([message[:100], memoryview(message)[100:]], timeout=PATIENCE)
        for message in batch:
            check(self._receive(conn, len(message), draw), message)
        self._count(f"{conn.transport} messages", len(batch))
        self._count(f"{conn.transport} bytes", size)

    def _receive(self, conn, size, draw):
        with contextlib.suppress(bw.Timeout):
            return conn.recv(timeout=draw.choice([0, 0.001, PATIENCE]))
        buffer = bytearray(size + 1)
        return buffer[: conn.recv_into(buffer, timeout=PATIENCE)]

    def _finish(self, conn, last, aborts):
        conn.send(last, timeout=PATIENCE)
        if aborts:
            return conn.abort()
        conn.shutdown()
        check(conn.recv(timeout=PATIENCE), last)
        with contextlib.suppress(bw.Closed):
            raise AssertionError(f"{len(conn.recv(timeout=PATIENCE))} bytes came after the last message")
