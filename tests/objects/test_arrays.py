"""Whatever pickles arrives equal, and arrays arrive writable, aligned and with only their own elements."""

import copyreg
import dataclasses
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from tests.support.local import cross
from tests.support.traffic import MiB


@st.composite
def arrays(draw):
    """Of any plain dtype and any strides, with any bits."""
    dtype = draw(npst.nested_dtypes(max_leaves=4) | npst.scalar_dtypes())
    shape = draw(npst.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5))
    data = np.random.default_rng(draw(st.integers(0, 9))).bytes(int(np.prod(shape)) * dtype.itemsize)
    array = np.ndarray(shape, dtype, draw(st.sampled_from([data, bytearray(data)])))
    array = array.transpose(draw(st.permutations(range(array.ndim))))
    if draw(st.booleans()):
        array = array[(*(draw(st.slices(side)) for side in array.shape), ...)]
    return np.broadcast_to(array, (2, *array.shape)) if draw(st.integers(0, 9)) == 0 else array


@dataclasses.dataclass
class Holder:
    item: object


LEAVES = st.none() | st.integers() | st.text() | st.binary() | st.floats(allow_nan=False) | arrays()
OBJECTS = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(), inner)
        | st.builds(Holder, inner)
    ),
    max_leaves=12,
)


def assert_same(received, sent):
    assert type(received) is type(sent)
    if isinstance(sent, np.ndarray):
        assert (received.dtype, received.shape, received.tobytes()) == (
            sent.dtype,
            sent.shape,
            sent.tobytes(),
        )
        assert received.flags.writeable
        assert not sent.size or received.ctypes.data % 64 == 0
    elif isinstance(sent, Holder):
        assert_same(received.item, sent.item)
    elif isinstance(sent, dict):
        assert_same([*received.items()], [*sent.items()])
    elif isinstance(sent, list | tuple):
        for pair in zip(received, sent, strict=True):
            assert_same(*pair)
    else:
        assert received == sent


@settings(deadline=None, max_examples=300)
@given(OBJECTS)
def test_nested_objects_and_arrays(pair, obj):
    assert_same(cross(pair, obj), obj)


@pytest.mark.parametrize(
    "array",
    [
        np.array([{"a": 1}, None, np.arange(3).tolist()], object),
        np.array(["short", "long" * 100], np.dtypes.StringDType()),
        np.array([(1, "x")], [("number", "i4"), ("thing", "O")]),
        np.ma.masked_array([1, 2, 3], [0, 1, 0]),
        np.rec.array([(1, 2.0)], [("a", "i2"), ("b", "f8")]),
        np.zeros(3, "V0"),
        np.float32(3),
    ],
    ids=["objects", "strings", "record with object", "masked", "recarray", "no bytes", "scalar"],
)
def test_arrays_that_numpy_pickles_itself(pair, array):
    received = cross(pair, array)
    assert (type(received), received.dtype, received.tolist()) == (type(array), array.dtype, array.tolist())


PLAIN = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.binary()
    | st.text(st.characters(exclude_categories=()))
)


@settings(deadline=None, max_examples=1000)
@given(
    st.recursive(
        PLAIN
        | st.sampled_from([255, 256, -1, 2**31 - 1, 2**31, -(2**31), -(2**63), 2**63, "x" * 256, bytes(256)]),
        lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(PLAIN, inner),
        max_leaves=8,
    )
)
def test_small_objects_of_built_in_types_arrive_as_pickle_would_have_them(pair, obj):
    assert repr(cross(pair, obj)) == repr(obj)


def test_a_small_container_that_occurs_twice_arrives_as_one(pair):
    for shared in ([], {"a": 1}, ([],)):
        one, (other,) = cross(pair, [shared, (shared,)])
        assert one is other


def test_a_dense_layout_is_kept(pair):
    for array in (np.ones((3, 4), order="F"), np.arange(24).reshape(2, 3, 4).transpose(1, 2, 0)):
        assert cross(pair, array).strides == array.strides


def test_a_view_sends_only_its_own_elements(pair):
    whole, before = np.zeros((1024, 1024)), pair[0].stats()["bytes_sent"]
    cross(pair, [whole[3], whole[:, 3], whole[::512, ::512]])
    assert pair[0].stats()["bytes_sent"] - before < 2 * 8192 + 1000


def test_the_same_array_twice_is_one_array_and_no_other_shares_its_memory(pair):
    array = np.arange(MiB)
    one, same, other = cross(pair, [array, array, array[:]])
    one[:] = 0
    assert same is one
    assert np.array_equal(other, array)


def test_a_cycle_and_a_registered_reducer(pair, monkeypatch):
    monkeypatch.setitem(copyreg.dispatch_table, Holder, lambda holder: (tuple, ([holder.item],)))
    cycle = [Holder(7)]
    cycle.append(cycle)
    received = cross(pair, cycle)
    assert received[0] == (7,)
    assert received[1] is received
    plain = []
    plain.append(plain)
    assert (received := cross(pair, plain))[0] is received


def test_pandas_and_arrow_tables(pair):
    times = pd.date_range("2020-01-01", periods=50_000, freq="s", tz="UTC")
    frame = pd.DataFrame({"x": np.arange(5e4), "text": "a", "kind": pd.Categorical([1, 2] * 25_000)}, times)
    table = pa.Table.from_pandas(frame)
    received_frame, received_table = cross(pair, [frame, table])
    pd.testing.assert_frame_equal(received_frame, frame)
    received_frame.iloc[0, 0] = -1
    assert received_table.equals(table)


def test_neither_numpy_nor_torch_is_imported():
    program = (
        "import sys; from tests.support import local\n"
        "with local.pair() as pair: local.cross(pair, {'x': bytearray(3), 'y': range(3)})\n"
        "assert not {'numpy', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
