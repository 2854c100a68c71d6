"""Arrays that offer only DLPack. NumPy's capsules stand for those of any library."""

import gc
import weakref

import numpy as np
import pytest

from tests.support.traffic import MiB, exchange


class Offered:
    def __init__(self, array, device=1):
        self.array, self.device = array, device

    def __dlpack_device__(self):
        return self.device, 0

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OfferedAsOfOld(Offered):
    def __dlpack__(self):
        return self.array.__dlpack__()


GRID = np.arange(24, dtype="f4").reshape(2, 3, 4)
ARRAYS = [GRID, GRID.T, GRID[:, 1:, ::-2], GRID[:0], np.array(1j), np.array([True, False])]


@pytest.mark.parametrize("offer", [Offered, OfferedAsOfOld])
def test_every_call_that_takes_a_buffer(pair, offer):
    near, far = pair
    offered, expected = [*map(offer, ARRAYS)], [array.tobytes() for array in ARRAYS]
    for send in (
        near.send,
        near.isend,
        lambda buf: near.send_many([buf]),
        lambda buf: near.send_parts([buf]),
    ):
        assert [(send(each) and None) or far.recv() for each in offered] == expected
    near.send_frames(offered)
    assert far.recv_frames() == expected
    for receive in (far.recv_into, lambda buf: far.irecv_into(buf).wait()):
        near.send(GRID)
        assert receive(offer(out := np.zeros_like(GRID))) == GRID.nbytes
        assert np.array_equal(out, GRID)


def test_what_cannot_be_received_into_loses_nothing(pair):
    near, far = pair
    near.send(b"kept")
    for array, why in ((GRID.T, "contiguous"), (np.frombuffer(bytes(8)), "writable")):
        with pytest.raises(TypeError, match=why):
            far.recv_into(Offered(array))
    assert far.recv() == b"kept"


def test_memory_on_a_gpu_is_refused_with_the_cure(pair):
    for call in (pair[0].send, pair[0].recv_into):
        with pytest.raises(TypeError, match=r"on a GPU.*use a copy there"):
            call(Offered(GRID, device=2))
    exchange(*pair)


def test_something_that_is_no_capsule_is_refused(pair):
    offered = Offered(GRID)
    offered.__dlpack__ = lambda **options: 7
    with pytest.raises(TypeError, match="capsule"):
        pair[0].send(offered)


def test_a_transfer_keeps_the_array_alive_and_then_lets_go(pair):
    near, far = pair
    array = np.zeros(MiB)
    alive, transfer = weakref.ref(array), far.irecv_into(Offered(array))
    del array
    gc.collect()
    assert alive() is not None
    near.send(b"x")
    assert transfer.wait() == 1
    assert alive() is None
