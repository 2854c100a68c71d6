"""Test data, and the small programs that peers run most. Imports nothing heavy, so peers start fast."""

import contextlib
import ctypes
import itertools
import os
import random
import time
import zlib

import burstwire as bw

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

#: Messages are cut into parts of this size.
PART = 64 * KiB

# A prime period, so that data shifted by whole packets, parts or laps of a ring never matches.
_PERIOD = 1_048_573


def payload(size, seed=0):
    block = random.Random(f"{size} {seed}").randbytes(min(size, _PERIOD))
    whole, rest = divmod(size, _PERIOD)
    return b"".join([block] * whole + [block[:rest]])


def fingerprint(data):
    """Compare these in place of large messages, whose differences take pytest minutes to print."""
    return memoryview(data).nbytes, zlib.crc32(data)


def numbered(number, size=8):
    return number.to_bytes(8, "little") * (size // 8)


def mixed_sizes(count, largest, seed=0):
    """Spread evenly over the orders of magnitude, from 0 up."""
    draw = random.Random(seed)
    return [int((largest + 1) ** draw.random()) - 1 for _ in range(count)]


def send_sizes(conn, sizes):
    for seed, size in enumerate(sizes):
        conn.send(payload(size, seed))


def expect_sizes(conn, sizes):
    """Receive what `send_sizes` sent, and check it."""
    for seed, size in enumerate(sizes):
        assert fingerprint(conn.recv()) == fingerprint(payload(size, seed)), f"message {seed}"


def send_numbered(conn, count, size=8):
    for number in range(count):
        conn.send(numbered(number, size))


def expect_numbered(conn, count, size=8):
    for number in range(count):
        assert fingerprint(conn.recv()) == fingerprint(numbered(number, size)), f"message {number}"


def echo(conn):
    """Send back every message, then end the stream. Returns how many there were."""
    count = 0
    for message in conn:
        conn.send(message)
        count += 1
    conn.shutdown()
    return count


def round_trips(conn, count, size=64):
    """Talk to `echo`."""
    for number in range(count):
        conn.send(numbered(number, size))
        assert fingerprint(conn.recv()) == fingerprint(numbered(number, size))


def serve_echo(listener, total):
    """Echo on any number of connections from one thread, until `total` messages have passed."""
    accepted = []
    with bw.Selector() as selector:
        selector.register(listener)
        while total > 0:
            for ready in selector.select():
                if ready is listener:
                    accepted.append(listener.accept())
                    selector.register(accepted[-1])
                    continue
                try:
                    ready.send(ready.recv())
                    total -= 1
                except bw.Closed:
                    selector.unregister(ready)
    return accepted


def exchange(one, other):
    """Show that a connection works both ways and has nothing else queued."""
    one.send(b"there")
    assert other.recv() == b"there"
    other.send(b"back")
    assert one.recv() == b"back"


def fill(conn, size, timeout):
    """Send numbered messages to a peer that does not read, until one times out. Returns how many went.

    A slow peer can cause that timeout too, so do not count on the next send to block.
    """
    for number in itertools.count():
        assert number * size < 256 * MiB, "the sender was never held back"
        try:
            conn.send(numbered(number, size), timeout=timeout)
        except bw.Timeout:
            return number


def recv_in_slices(conn, timeout):
    """One message, by as many short calls as it takes."""
    while True:
        with contextlib.suppress(bw.Timeout):
            return conn.recv(timeout=timeout)


def hold_gil(seconds):
    """Sleep in C without releasing the GIL, so that no Python code runs in this process."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        ctypes.PyDLL(None).usleep(int(left * 1e6))


def hold_gil_until_opened(fifo):
    """Likewise, until another process opens `fifo` for writing."""
    os.close(ctypes.PyDLL(None).open(os.fsencode(fifo), os.O_RDONLY))
