"""Pickling with arrays and tensors beside the pickle. Neither NumPy nor torch is imported to send."""

import copyreg
import functools
import operator
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

from burstwire._dlpack import capsule_of

_Reduced = tuple[Callable[..., Any], tuple[Any, ...]]

#: One less than the frames that a message may have. Further arrays lie in the pickle.
_MOST_BUFFERS = (1 << 20) - 1
#: Takes an array's place in the pickle. A `PickleBuffer` of the array itself would keep it read-only.
_PLACE = pickle.PickleBuffer(bytearray())
#: NumPy's flags for items that refer to other memory.
_NOT_PLAIN = 0x07
#: A subclass of `Tensor` that replaces one of these pickles itself.
_HOOKS = ("__reduce_ex__", "__torch_dispatch__")


class _Output:
    """The pickler writes a long `bytes` as a piece of its own, so that too is sent from where it lies."""

    __slots__ = ("buffers", "placed", "write")

    def __init__(self, pieces: list[object]) -> None:
        self.write = pieces.append
        self.buffers: list[object] = []
        #: What the next `_PLACE`s stand for, the last one first.
        self.placed: list[object] = []

    def take_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        """Returns whether it must go into the pickle."""
        if buffer is not _PLACE and self.is_full():
            return True
        self.buffers.append(self.placed.pop() if buffer is _PLACE else buffer.raw())
        return False

    def is_full(self) -> bool:
        return len(self.buffers) + len(self.placed) >= _MOST_BUFFERS

    def place(self, memory: object) -> pickle.PickleBuffer:
        self.placed.append(memory)
        return _PLACE


class _Pickler(pickle.Pickler):
    __slots__ = ("array_class", "output", "tensor_classes")
    array_class: type | None
    output: _Output
    tensor_classes: type | tuple[()]

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is self.array_class:
            return _reduce_array(obj, self.output) or NotImplemented
        if issubclass(kind, self.tensor_classes):
            return _reduce_tensor(obj, self.output) or NotImplemented
        return NotImplemented


def dump(obj: object) -> tuple[list[object], list[object]]:
    """The pieces of the pickle, and its buffers, which may be DLPack capsules."""
    pieces: list[object] = []
    output = _Output(pieces)
    pickler = _Pickler(output, 5, buffer_callback=output.take_buffer)
    pickler.output, pickler.array_class = output, getattr(sys.modules.get("numpy"), "ndarray", None)
    pickler.tensor_classes = getattr(sys.modules.get("torch"), "Tensor", ())
    pickler.dump(obj)
    return pieces, output.buffers


def load(data: memoryview, buffers: list[memoryview]) -> Any:
    return pickle.loads(data, buffers=buffers)


def _outermost_first(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=strides.__getitem__, reverse=True)


def _reduce_array(array: Any, output: _Output) -> _Reduced | None:
    """An array whose items lie side by side, in any order of its axes, keeps its strides."""
    if array.dtype.flags & _NOT_PLAIN or output.is_full():
        return None
    if not array.nbytes:
        return type(array), (array.shape, array.dtype)
    if array.flags.c_contiguous:
        return type(array), (array.shape, array.dtype, output.place(array))
    if (dense := array.transpose(_outermost_first(array.strides))).flags.c_contiguous:
        return type(array), (array.shape, array.dtype, output.place(dense), 0, array.strides)
    return type(array), (array.shape, array.dtype, output.place(array.copy()))


def _reduce_tensor(tensor: Any, output: _Output) -> _Reduced | None:
    """As `_reduce_array`. torch reduces a parameter to a plain tensor, which then comes here."""
    torch, kind = sys.modules["torch"], type(tensor)
    has_hook = kind is not torch.Tensor and any(
        getattr(kind, name) != getattr(torch.Tensor, name) for name in _HOOKS
    )
    if has_hook or kind in copyreg.dispatch_table or output.is_full():
        return None
    if not tensor.is_cpu or tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn:
        return None
    is_strided = tensor.layout is torch.strided
    if kind is not torch.Tensor or vars(tensor):
        if not is_strided or tensor.is_inference():
            return None
        # torch's own form for these, which would otherwise take the whole storage.
        plain = tensor.detach().as_subclass(torch.Tensor).requires_grad_(tensor.requires_grad)
        rebuild, (*_, state) = tensor.__reduce_ex__(5)
        return rebuild, (operator.getitem, kind, ((plain,), 0), state)
    if not is_strided:
        return _reduce_sparse(torch, tensor)
    dense = same = tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor
    if not same.is_contiguous():
        dense = same.permute(_outermost_first(same.stride()))
        if not dense.is_contiguous():
            dense = same = same.contiguous()
    layout = tensor.dtype, tuple(same.shape), same.stride()
    return rebuild_tensor, (output.place(capsule_of(torch, dense)), *layout, tensor.requires_grad)


def _reduce_sparse(torch: Any, tensor: Any) -> _Reduced:
    """torch's own form keeps each tensor that arrives in a list, until the next `torch.load`."""
    options = {"requires_grad": tensor.requires_grad, "check_invariants": False, "device": "cpu"}
    _, (layout, parts) = tensor.detach().__reduce_ex__(5)
    if layout is torch.sparse_coo:
        return functools.partial(torch.sparse_coo_tensor, is_coalesced=parts[3], **options), parts[:3]
    return functools.partial(torch.sparse_compressed_tensor, layout=layout, **options), parts


def rebuild_tensor(
    memory: memoryview, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...], requires_grad: bool
) -> Any:
    """Peers name this function in their pickles, so its name and its arguments are part of the protocol."""
    torch = sys.modules["torch"]
    if memory:
        tensor = torch.frombuffer(memory, dtype=dtype).as_strided_(shape, strides)
    else:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
    return tensor.requires_grad_() if requires_grad else tensor
