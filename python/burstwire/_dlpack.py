"""Asking an array or a tensor for its DLPack capsule. Neither NumPy nor torch is imported."""

import sys
from typing import Any

#: DLPack's numbers for the CPU, and for pinned memory of CUDA and ROCm.
_HOST_DEVICES = (1, 3, 11)
_MOST_DIMENSIONS = 64


def export(array: Any, is_written: bool) -> object:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return capsule_of(torch, _plain_tensor(torch, array, is_written))
    if array.__dlpack_device__()[0] not in _HOST_DEVICES:
        raise TypeError(
            f"this {type(array).__name__} is on a GPU or another device; "
            "burstwire moves only the CPU's memory, so use a copy there"
        )
    try:
        return array.__dlpack__(max_version=(1, 0), copy=False if is_written else None)
    except TypeError:
        # The standard's way to find a producer from before version 1.
        return array.__dlpack__()


def _plain_tensor(torch: Any, tensor: Any, is_written: bool) -> Any:
    """torch's own `__dlpack__` refuses `requires_grad`, and takes several microseconds."""
    if not tensor.is_cpu:
        raise TypeError(
            f"this tensor is on {tensor.device}; burstwire moves only the CPU's memory, so use tensor.cpu()"
        )
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError("a sparse, quantized or nested tensor is not one run of bytes; use send_object")
    if tensor.is_conj() or tensor.is_neg():
        if is_written:
            raise TypeError("this tensor is a conjugated or negated view")
        tensor = tensor.resolve_conj().resolve_neg()
    if not is_written:
        return tensor.contiguous()
    if not tensor.is_contiguous():
        raise TypeError("this one is not C-contiguous")
    # Autograd then notices if it has saved the old values.
    torch.autograd.graph.increment_version(tensor)
    return tensor


def capsule_of(torch: Any, dense: Any) -> object:
    """For a contiguous tensor. It holds the storage, even if the program gives that tensor another."""
    size = dense.nbytes
    if size and dense.storage_offset() * dense.itemsize + size > dense.untyped_storage().nbytes():
        raise TypeError("this tensor's storage has been freed or shrunk")
    own = dense.detach() if dense.dim() < _MOST_DIMENSIONS else dense.view(-1)
    try:
        return torch.utils.dlpack.to_dlpack(own)
    except BufferError:
        # DLPack has no name for this dtype.
        return torch.utils.dlpack.to_dlpack(own.as_strided((own.numel(),), (1,)).view(torch.uint8))
