"""How a soak client has a batch of messages echoed: by plain calls, by transfers or as objects."""

import contextlib
import random

import numpy as np

import burstwire as bw
from tests.support.traffic import KiB, MiB, fingerprint, payload

#: Seconds after which a wait counts as a hang.
PATIENCE = 60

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


class Plain:
    """Blocking calls, some of which time out and are made again."""

    @staticmethod
    def exchange(conn, batch, draw):
        if draw.random() < 0.5:
            conn.send_many(batch, timeout=PATIENCE)
        else:
            for message in batch:
                try:
                    conn.send(message, timeout=0)
                except bw.Timeout:
                    conn.send_parts([message[:100], memoryview(message)[100:]], timeout=PATIENCE)
        for message in batch:
            check(Plain._receive(conn, len(message), draw), message)

    @staticmethod
    def _receive(conn, size, draw):
        with contextlib.suppress(bw.Timeout):
            return conn.recv(timeout=draw.choice([0, 0.001, PATIENCE]))
        buffer = bytearray(size + 1)
        return buffer[: conn.recv_into(buffer, timeout=PATIENCE)]

    @staticmethod
    def echo(conn, expected):
        batch = conn.recv_many(64, timeout=PATIENCE)
        for message in batch:
            check(message, next(expected))
        conn.send_many(batch, timeout=PATIENCE)


class Transfers:
    """The whole batch is under way at once, behind a cancelled receive. Nobody keeps the sends' transfers."""

    @staticmethod
    def exchange(conn, batch, draw):
        # With nothing sent, only the peer's death can end this before it is cancelled.
        if not (unwanted := conn.irecv()).cancel():
            raise AssertionError(f"{len(unwanted.wait())} bytes came unasked")
        buffers = [bytearray(len(message)) if draw.random() < 0.5 else None for message in batch]
        receives = [conn.irecv() if buffer is None else conn.irecv_into(buffer) for buffer in buffers]
        for message in batch:
            conn.isend(message)
        for message, buffer, receive in zip(batch, buffers, receives, strict=True):
            result = receive.wait(timeout=PATIENCE)
            check(result if buffer is None else buffer[:result], message)

    @staticmethod
    def echo(conn, expected):
        check(message := conn.recv(timeout=PATIENCE), next(expected))
        conn.isend(message)


class Objects:
    """A batch is one list of NumPy arrays."""

    @staticmethod
    def exchange(conn, batch, draw):
        conn.send_object([np.frombuffer(message, np.uint8) for message in batch], timeout=PATIENCE)
        for array, message in zip(conn.recv_object(timeout=PATIENCE), batch, strict=True):
            check(array.tobytes(), message)

    @staticmethod
    def echo(conn, expected):
        arrays = conn.recv_object(timeout=PATIENCE)
        for array in arrays:
            check(array.tobytes(), next(expected))
        conn.isend_object(arrays)


STYLES = [Plain, Transfers, Objects]
