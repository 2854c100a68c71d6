"""Real tensors, as objects and as buffers."""

import asyncio
import copyreg
import warnings
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.aio.support import local_pair
from tests.support import local
from tests.support.local import cross
from tests.support.traffic import exchange

DTYPES = [
    *(torch.bool, torch.uint8, torch.int16, torch.uint32, torch.int64, torch.float16, torch.bfloat16),
    *(torch.float32, torch.float64, torch.complex64, torch.float8_e4m3fn, torch.float8_e5m2),
]


def bits(tensor):
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return bytes(dense.reshape(-1).view(torch.uint8).tolist())


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    tensor = torch.arange(torch.Size(shape).numel()).reshape(shape).to(draw(st.sampled_from(DTYPES)))
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    tensor = tensor[tuple(slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in shape)]
    if draw(st.integers(0, 5)) == 0:
        tensor = tensor.expand(2, *tensor.shape)
    if tensor.is_complex() and draw(st.booleans()):
        tensor = (tensor + 1j).conj()
    return tensor.requires_grad_(tensor.is_floating_point() and draw(st.booleans()))


@settings(deadline=None, max_examples=500)
@given(tensors())
def test_any_tensor_as_an_object_and_as_a_buffer(pair, tensor):
    received = cross(pair, {"tensor": tensor})["tensor"]
    assert (type(received), received.dtype, received.shape) == (torch.Tensor, tensor.dtype, tensor.shape)
    assert (bits(received), received.requires_grad) == (bits(tensor), tensor.requires_grad)
    assert received.data_ptr() % 64 == 0
    assert received.untyped_storage().nbytes() == tensor.numel() * tensor.itemsize
    pair[0].send(tensor)
    assert pair[1].recv_into(out := torch.empty(tensor.shape, dtype=tensor.dtype)) == out.nbytes
    assert bits(out) == bits(tensor)


def test_a_model_with_tied_weights_trains_on_after_the_crossing(pair):
    model = torch.nn.Sequential(
        torch.nn.Linear(300, 300), torch.nn.BatchNorm1d(300), torch.nn.Linear(300, 300)
    )
    model[2].weight = model[0].weight
    received, state = cross(pair, [model, model.state_dict()])
    assert type(received[0].weight) is torch.nn.Parameter
    assert received[2].weight is received[0].weight
    torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=0)
    assert state._metadata == model.state_dict()._metadata
    batch = torch.randn(4, 300)
    for each in (model, received):
        each(batch).square().sum().backward()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    torch.testing.assert_close(received.state_dict(), model.state_dict())


def test_a_dtype_that_dlpack_cannot_name(pair):
    raw = torch.arange(8, dtype=torch.uint8)
    received = cross(pair, raw.view(torch.bits16))
    assert received.dtype == torch.bits16
    assert torch.equal(received.view(torch.uint8), raw)


def test_channels_last_is_kept(pair):
    images = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert cross(pair, images).is_contiguous(memory_format=torch.channels_last)


class Tagged(torch.Tensor):
    pass


def test_a_view_with_attributes_or_of_a_subclass_sends_only_its_own_elements(pair):
    whole, before = torch.randn(1000, 1000), pair[0].stats()["bytes_sent"]
    views = [whole[3], whole[:, 3], whole[4].as_subclass(Tagged), whole[5:5], torch.nn.Parameter(whole[6])]
    views[1].note = "mine"
    received = cross(pair, views)
    assert pair[0].stats()["bytes_sent"] - before < 20_000
    assert [*map(type, received)] == [*map(type, views)]
    assert all(map(torch.equal, received, views))
    assert received[1].note == "mine"


def test_tensors_that_are_not_one_run_of_bytes(pair):
    dense = torch.eye(5)
    with warnings.catch_warnings(action="ignore"):
        others = [
            dense.to_sparse(),
            dense.to_sparse_csr(),
            torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8),
        ]
        for tensor in others:
            torch.testing.assert_close(cross(pair, tensor), tensor)
            with pytest.raises(TypeError, match="use send_object"):
                pair[0].send(tensor)
    assert cross(pair, dense.to("meta")).is_meta
    exchange(*pair)


def test_a_tensor_on_another_device_is_refused_with_the_cure(pair):
    for call in (pair[0].send, pair[0].recv_into):
        with pytest.raises(TypeError, match=r"on meta.*tensor\.cpu\(\)"):
            call(torch.empty(3, device="meta"))


def test_a_receive_needs_a_contiguous_tensor_and_fills_a_parameter(pair):
    pair[0].send(torch.ones(2, 2))
    with pytest.raises(TypeError, match="contiguous"):
        pair[1].recv_into(torch.zeros(2, 2).T)
    assert pair[1].recv_into(parameter := torch.nn.Parameter(torch.zeros(2, 2))) == 16
    assert parameter.all()


def test_asyncio_takes_tensors_too():
    async def main():
        tensor, out = torch.randn(3_000_000).bfloat16(), torch.empty(3_000_000, dtype=torch.bfloat16)
        async with local_pair("udp", secret="sesame") as (near, far):
            await asyncio.gather(near.send(tensor), far.recv_into(out))
            _, received = await asyncio.gather(near.send_object([tensor]), far.recv_object())
        assert torch.equal(out, tensor)
        assert torch.equal(received[0], tensor)

    asyncio.run(main())


def test_a_sparse_tensor_that_is_dropped_is_freed(pair):
    received = weakref.ref(cross(pair, torch.eye(5).to_sparse()))
    assert received() is None


@pytest.mark.parametrize("call", ["isend", "isend_object", "irecv_into"])
def test_a_transfer_keeps_the_storage_of_a_tensor_that_is_given_another(call):
    tensor, ones = torch.ones(10_000_000), torch.ones(10_000_000)
    with local.pair(read_ahead=0) as (near, far):
        transfer, alias = getattr(near, call)(tensor), weakref.ref(tensor.untyped_storage())
        tensor.data = torch.zeros(1)
        assert alias() is not None
        if call == "irecv_into":
            far.send(ones)
        elif call == "isend":
            assert far.recv() == ones.numpy().tobytes()
        else:
            assert torch.equal(far.recv_object(), ones)
        transfer.wait()


def test_a_view_of_a_freed_storage_is_refused(pair):
    view = torch.ones(1000)[500:]
    view.untyped_storage().resize_(0)
    for call in (pair[0].send, pair[0].send_object, pair[0].recv_into):
        with pytest.raises(TypeError, match="freed"):
            call(view)


def test_autograd_notices_a_receive_into_what_it_has_saved(pair):
    weight, saved = torch.ones(1, requires_grad=True), torch.ones(1)
    loss = weight * saved
    pair[0].send(torch.zeros(1))
    pair[1].recv_into(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_that_pickle_in_odd_ways(pair, monkeypatch):
    monkeypatch.setitem(copyreg.dispatch_table, Tagged, lambda tensor: (str, ("reduced",)))
    with torch.inference_mode():
        inferred = torch.ones(2, requires_grad=True)
    inferred.note = "mine"
    received = cross(pair, [torch.ones(1).as_subclass(Tagged), torch.ones([1] * 64), inferred])
    assert (received[0], received[1].dim(), received[2].note) == ("reduced", 64, "mine")
