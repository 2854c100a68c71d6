"""Every call reads a timeout, a limit and a buffer by one rule, and does nothing if it refuses one."""

import array
import ctypes
import math
import pickle
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

import burstwire as bw
from tests.support.traffic import exchange


class Index:
    def __index__(self):
        return 60


class Broken:
    def __float__(self):
        raise ZeroDivisionError

    __index__ = __float__


GOOD_TIMEOUTS = [
    *(None, 60, 60.0, True, math.inf, 1e300, 10**400),
    *(Decimal(60), Fraction(121, 2), np.float32(60), np.int8(60), Index()),
]
BAD_TIMEOUTS = [
    *((value, bw.ConfigError) for value in (-1, -1e-9, -math.inf, math.nan, -(10**400), Decimal(-1))),
    *((value, TypeError) for value in ("1", b"1", [1], 1j, object())),
    (Broken(), ZeroDivisionError),
]

#: Each call with a timeout: how to make it, whether it needs a message, and whether it sends one.
TIMED = {
    "send": (lambda conn, _, **options: conn.send(b"x", **options), False, True),
    "send_parts": (lambda conn, _, **options: conn.send_parts([b"x"], **options), False, True),
    "send_many": (lambda conn, _, **options: conn.send_many([b"x"], **options), False, True),
    "flush": (lambda conn, _, **options: conn.flush(**options), False, False),
    "recv": (lambda conn, _, **options: conn.recv(**options), True, False),
    "recv_into": (lambda conn, _, **options: conn.recv_into(bytearray(1), **options), True, False),
    "recv_many": (lambda conn, _, **options: conn.recv_many(1, **options), True, False),
    "next_size": (lambda conn, _, **options: (conn.next_size(**options), conn.recv()), True, False),
    "select": (lambda conn, selector, **options: selector.select(**options)[0].recv(), True, False),
    "wait": (lambda conn, _, **options: conn.isend(b"x").wait(**options), False, True),
}


def test_every_call_takes_the_same_timeouts(world, pair):
    (near, far), selector = pair, world.near.selector()
    selector.register(near)
    for name, (call, receives, sends) in TIMED.items():
        if receives:
            far.send_many([b"x"] * len(GOOD_TIMEOUTS))
        for timeout in GOOD_TIMEOUTS:
            call(near, selector, timeout=timeout)
        if sends:
            received = world.far.run(lambda: [far.recv() for _ in range(len(GOOD_TIMEOUTS))])
            assert received == [b"x"] * len(GOOD_TIMEOUTS), name
    exchange(near, far)


def test_every_call_refuses_the_same_timeouts(world, pair):
    (near, far), selector, transfer = pair, world.near.selector(), pair[0].irecv()
    selector.register(near)
    far.send_many([b"first", b"ready"])
    assert transfer.wait() == b"first"
    calls = {name: call for name, (call, _, _) in TIMED.items()}
    calls["wait"] = lambda *_, **options: transfer.wait(**options)
    calls["close"] = lambda conn, _, **options: conn.close(**options)
    for timeout, error in BAD_TIMEOUTS:
        texts = set()
        for call in calls.values():
            with pytest.raises(error) as caught:
                call(near, selector, timeout=timeout)
            texts.add(str(caught.value))
        assert len(texts) == 1
        assert error is ZeroDivisionError or "timeout" in texts.pop()
    assert near.recv() == b"ready"
    exchange(near, far)


def test_a_limit_is_any_integer_from_one_up(pair):
    near, far = pair
    far.send(b"ready")
    for limit, error in [
        *((value, bw.ConfigError) for value in (0, -1, False, -(10**30))),
        *((value, TypeError) for value in (None, 1.0, "1", Decimal(1))),
    ]:
        with pytest.raises(error, match="limit"):
            near.recv_many(limit)
    assert near.recv() == b"ready"
    for limit in (1, True, np.uint8(3), Index(), 2**63, 10**400):
        far.send(b"x")
        assert near.recv_many(limit) == [b"x"]


def structure(*fields, base=ctypes.Structure, **attributes):
    named = [(f"field{id(base)}_{index}", field) for index, field in enumerate(fields)]
    return type("Record", (base,), {**attributes, "_fields_": named})


def with_pointers():
    records = np.zeros(2, [("n", "i8"), ("name", "O")])
    yield from (records, records[["n"]], np.array(["text"], object), np.array(["a", "b", "c"], object)[::2])
    yield np.zeros(2, [("when", "M8[s]"), ("name", "O")])
    yield np.zeros(2, [("outer", [("inner", "O", 2)])])
    if hasattr(np.dtypes, "StringDType"):
        yield np.array(["a text that is too long to lie in the item"], np.dtypes.StringDType())
    yield from (memoryview(records), pickle.PickleBuffer(records[["n"]]), memoryview(bytearray(8)).cast("P"))
    for kind in (ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_wchar_p):
        yield (kind * 2)()
    yield from (ctypes.pointer(ctypes.c_int()), ctypes.CFUNCTYPE(None)())
    yield structure(ctypes.c_int, ctypes.c_char_p)()
    yield structure(ctypes.c_int, ctypes.py_object, base=ctypes.Union)()
    yield structure(ctypes.c_char, ctypes.c_void_p, _pack_=1, _layout_="ms")()
    yield memoryview(structure(ctypes.c_int, base=structure(ctypes.py_object))())


def plain_data():
    yield from (np.arange(6).astype(kind) for kind in ("M8[ns]", "m8[s]", "c16", "G", "U3", "S3", "f2", "?"))
    yield np.ones(2, [("when", "M8[s]"), ("n", "i4")])
    yield np.ones(2, [("Open", "f8"), ("Price&zX", "c8")])
    yield from (np.arange(6).reshape(2, 3), np.array(7), np.zeros((0, 3)), array.array("d", [1.5]))
    yield from (bytearray(b"text"), memoryview(bytearray(b"12345678")).cast("I"), (ctypes.c_int * 2)(1, 2))
    yield structure(ctypes.c_int, ctypes.c_double, base=ctypes.Union)(3)
    yield structure(ctypes.c_char, ctypes.c_long, _pack_=1, _layout_="ms")(b"a", 2)


def content(buffer):
    return buffer.tobytes() if isinstance(buffer, np.ndarray) else bytes(buffer)


SENDS = [
    lambda conn, buffer: conn.send(buffer),
    lambda conn, buffer: conn.send_parts([b"", buffer]),
    lambda conn, buffer: conn.send_parts([b""] * 3000 + [buffer]),
    lambda conn, buffer: conn.send_many([buffer]),
    lambda conn, buffer: conn.send_many(iter([buffer])),
    lambda conn, buffer: conn.isend(buffer).wait(),
]
RECEIVES = [lambda conn, buffer: conn.recv_into(buffer), lambda conn, buffer: conn.irecv_into(buffer).wait()]


def test_no_call_takes_a_buffer_with_pointers(pair):
    near, far = pair
    far.send(b"ready")
    for buffer in with_pointers():
        for call in SENDS + RECEIVES:
            with pytest.raises(TypeError, match="pointers"):
                call(near, buffer)
    assert near.recv() == b"ready"
    exchange(near, far)


def test_no_call_takes_what_is_not_a_buffer(pair):
    near, far = pair
    for thing in (None, "text", 5, [1, 2]):
        for call in SENDS + RECEIVES:
            with pytest.raises(TypeError, match="bytes-like"):
                call(near, thing)
    exchange(near, far)


@pytest.mark.transports("shm", "udp", "tcp")
def test_what_send_takes_recv_into_takes(pair):
    near, far = pair
    for buffer in plain_data():
        sent = content(buffer)
        for send in SENDS:
            send(near, buffer)
            assert far.recv() == sent
        for fill, receive in enumerate(RECEIVES):
            far.send(bytes([fill]) * len(sent))
            assert receive(near, buffer) == len(sent)
            assert content(buffer) == bytes([fill]) * len(sent)


def test_a_strided_buffer_is_gathered_but_not_received_into(pair):
    near, far = pair
    dates = np.arange(12).astype("M8[ns]")
    for buffer in (dates[::2], dates[::-1], dates.reshape(3, 4).T, memoryview(bytearray(b"abcdef"))[::2]):
        for send in SENDS:
            send(near, buffer)
            assert far.recv() == content(buffer)
        for receive in RECEIVES:
            with pytest.raises(TypeError, match="not C-contiguous"):
                receive(near, buffer)
