"""torch's calls as those of a group. A tensor that is not contiguous goes through a copy."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Backend as _Base

from burstwire import errors
from burstwire._dlpack import capsule_of
from burstwire.group import Group
from burstwire.torch._errors import Refused, as_torch_error, as_torch_errors
from burstwire.torch._monitored_barrier import monitored_barrier
from burstwire.torch._work import Completer, Work

_OPS = {
    getattr(dist.ReduceOp, name.upper().replace("PROD", "PRODUCT")): name
    for name in ("sum", "avg", "prod", "min", "max", "band", "bor", "bxor")
}

#: A method of the group, and its arguments.
_Call = tuple[Any, ...]
#: Where a result is to go, and where the group has put it.
_Copy = tuple[Tensor, Tensor]


def _op(opts: Any) -> str:
    if name := _OPS.get(opts.reduceOp.op):
        return name
    raise Refused(f"burstwire has no {opts.reduceOp.op}")


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise Refused(f"burstwire takes one tensor from each rank, not {len(items)}")
    return items[0]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _written(tensor: Tensor, copies: list[_Copy]) -> Tensor:
    """As with Gloo, autograd does not count the write."""
    if _is_dense(tensor):
        return tensor.data
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    copies.append((tensor, dense))
    return dense


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _room_for(tensors: Sequence[Tensor], copies: list[_Copy]) -> Tensor:
    """One flat tensor, whose parts go to these."""
    counts = [tensor.numel() for tensor in tensors]
    if len({tensor.dtype for tensor in tensors}) != 1:
        raise Refused(f"the tensors of one call need one dtype, not {[tensor.dtype for tensor in tensors]}")
    flat = torch.empty(sum(counts), dtype=tensors[0].dtype, device="cpu")
    copies += [
        (tensor, part.view(tensor.shape)) for tensor, part in zip(tensors, flat.split(counts), strict=True)
    ]
    return flat


def _copy_back(copies: list[_Copy]) -> Callable[[], None]:
    def copy() -> None:
        for tensor, result in copies:
            tensor.data.copy_(result)

    return copy


class Backend(_Base):
    # In torch 2.14, reading one of these, or `options`, from the base class is a segmentation fault.
    supports_coalescing = supports_splitting = supports_shrinking = False
    supports_reconfigure = supports_time_estimate = supports_window = False

    def __init__(self, group: Group, timeout: float) -> None:
        super().__init__(group.rank, group.size)
        self._group, self._timeout, self._completer = group, timeout, Completer()
        self._monitored_barriers = 0

    @property
    def options(self) -> NoReturn:
        raise RuntimeError("burstwire's backend has no options")

    def getBackendName(self) -> str:
        return "burstwire"

    def _run(
        self, opts: Any, calls: Sequence[_Call], copies: list[_Copy], tensors: list[Tensor]
    ) -> Work | None:
        timeout = seconds if (seconds := opts.timeout.total_seconds()) > 0 else self._timeout
        finish = _copy_back(copies) if copies else None
        try:
            if opts.asyncOp:
                transfers = [method(*args, async_op=True, timeout=timeout) for method, *args in calls]
                return Work(transfers, finish, tensors, timeout, self._completer)
            for method, *args in calls:
                method(*args, timeout=timeout)
        except (errors.Error, ValueError) as error:
            raise as_torch_error(error, timeout) from None
        if finish:
            finish()
        return None

    def barrier(self, opts: Any) -> Work | None:
        return self._run(opts, [(self._group.barrier,)], [], [])

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work | None:
        copies: list[_Copy] = []
        tensor = _only(tensors)
        buf = tensor if opts.rootRank == self._group.rank else _written(tensor, copies)
        return self._run(opts, [(self._group.broadcast, buf, opts.rootRank)], copies, tensors)

    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work | None:
        if (tensor := _only(tensors)).is_sparse:
            return self.allreduce_sparse(tensors, opts)
        copies: list[_Copy] = []
        is_plain = _is_dense(tensor) and not tensor.is_quantized
        buf = capsule_of(torch, tensor) if is_plain else _written(tensor, copies)
        return self._run(opts, [(self._group.all_reduce, buf, _op(opts))], copies, tensors)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Work | None:
        copies: list[_Copy] = []
        flat = _room_for(tensors, copies)
        for tensor, part in copies:
            part.copy_(tensor.detach())
        return self._run(opts, [(self._group.all_reduce, flat, _op(opts))], copies, tensors)

    def allreduce_sparse(self, tensors: list[Tensor], opts: Any) -> Work | None:
        """It blocks, since the second exchange depends on the first."""
        tensor, op, group = _only(tensors), _op(opts), self._group
        if op not in ("sum", "avg"):
            raise Refused(f"sparse tensors can be summed or averaged, and not reduced by {op}")
        own = tensor.detach().coalesce()
        with as_torch_errors(self._timeout):
            parts = group.all_gather_object((own.shape, own.indices(), own.values()), timeout=self._timeout)
        shapes, indices, values = zip(*parts, strict=True)
        if len({(shape, each.shape[1:], each.dtype) for shape, each in zip(shapes, values, strict=True)}) > 1:
            raise Refused(
                f"the ranks' sparse tensors differ in shape or dtype; by rank, the shapes are {shapes}"
            )
        total = torch.sparse_coo_tensor(
            torch.cat(indices, 1), torch.cat(values), own.shape, check_invariants=True
        )
        with torch.no_grad():
            tensor.copy_(total.coalesce() / group.size if op == "avg" else total.coalesce())
        return self._run(opts, [], [], tensors)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work | None:
        copies: list[_Copy] = []
        tensor = _only(tensors)
        buf = _written(tensor, copies) if opts.rootRank == self._group.rank else tensor
        return self._run(opts, [(self._group.reduce, buf, opts.rootRank, _op(opts))], copies, tensors)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work | None:
        copies: list[_Copy] = []
        outs, tensor, group = _only(outputs), _only(inputs), self._group
        if len(outs) == group.size and len({out.numel() for out in outs}) > 1:
            calls = [
                (group.broadcast, tensor if src == group.rank else _written(out, copies), src)
                for src, out in enumerate(outs)
            ]
            return self._run(opts, calls, [*copies, (outs[group.rank], tensor.detach())], outs)
        return self._run(opts, [(group.all_gather, _room_for(outs, copies), tensor)], copies, outs)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
    ) -> Work | None:
        copies: list[_Copy] = []
        outs = [out for each in outputs for out in each]
        return self._run(
            opts, [(self._group.all_gather, _room_for(outs, copies), _joined(inputs))], copies, outs
        )

    def all_gather_single(self, out: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        return self.all_gather_single_coalesced([out], [tensor], opts)

    def all_gather_single_coalesced(self, outs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work | None:
        copies: list[_Copy] = []
        calls = [
            (self._group.all_gather, _written(out, copies), tensor)
            for out, tensor in zip(outs, inputs, strict=True)
        ]
        return self._run(opts, calls, copies, outs)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work | None:
        copies: list[_Copy] = []
        outs = _only(outputs) if opts.rootRank == self._group.rank else []
        out = _room_for(outs, copies) if outs else None
        return self._run(opts, [(self._group.gather, out, _only(inputs), opts.rootRank)], copies, outs)

    def gather_single(self, out: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        copies: list[_Copy] = []
        room = _written(out, copies) if opts.rootRank == self._group.rank else None
        return self._run(opts, [(self._group.gather, room, tensor, opts.rootRank)], copies, [out])

    def scatter(self, outs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work | None:
        copies: list[_Copy] = []
        buf = _joined(_only(inputs)) if opts.rootRank == self._group.rank else None
        return self._run(
            opts, [(self._group.scatter, _written(_only(outs), copies), buf, opts.rootRank)], copies, outs
        )

    def reduce_scatter(self, outs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work | None:
        out, parts, group = _only(outs), _only(inputs), self._group
        if len(parts) != group.size or len({part.numel() for part in parts}) == 1:
            return self.reduce_scatter_single(out, _joined(parts), opts)
        own, op = _joined([parts[group.rank]]), _op(opts)
        if (out.numel(), out.dtype) != (own.numel(), own.dtype):
            raise Refused(f"the output needs this rank's {own.numel()} elements of {own.dtype}")
        calls = [
            (group.reduce, own if dst == group.rank else part, dst, op) for dst, part in enumerate(parts)
        ]
        return self._run(opts, calls, [(out, own.view(out.shape))], outs)

    def reduce_scatter_single(self, out: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        return self.reduce_scatter_single_coalesced([out], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work | None:
        copies: list[_Copy] = []
        pairs, op = zip(outs, inputs, strict=True), _op(opts)
        calls = [(self._group.reduce_scatter, _written(out, copies), tensor, op) for out, tensor in pairs]
        return self._run(opts, calls, copies, outs)

    def all_to_all_single(
        self, out: Tensor, tensor: Tensor, out_splits: list[int], in_splits: list[int], opts: Any
    ) -> Work | None:
        copies: list[_Copy] = []
        call = self._group.all_to_all, _written(out, copies), tensor, out_splits or None, in_splits or None
        return self._run(opts, [call], copies, [out])

    def alltoall(self, outs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work | None:
        copies: list[_Copy] = []
        splits = ([tensor.numel() for tensor in tensors] for tensors in (outs, inputs))
        return self._run(
            opts, [(self._group.all_to_all, _room_for(outs, copies), _joined(inputs), *splits)], copies, outs
        )

    def send(self, tensors: list[Tensor], dst: int, tag: int) -> Work:
        with as_torch_errors(self._timeout):
            return Work([self._group.isend(_only(tensors), dst, tag)], None, tensors, self._timeout, None)

    def recv(self, tensors: list[Tensor], src: int | None, tag: int) -> Work:
        copies: list[_Copy] = []
        with as_torch_errors(self._timeout):
            transfer = self._group.irecv_into(_written(_only(tensors), copies), src, tag)
        return Work([transfer], _copy_back(copies) if copies else None, tensors, self._timeout, None)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        self._monitored_barriers += 1
        timeout = seconds if (seconds := opts.timeout.total_seconds()) >= 0 else self._timeout
        monitored_barrier(self._group, self._monitored_barriers, timeout, wait_all_ranks)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def _set_sequence_number_for_group(self) -> None:
        """Every group counts from 0."""

    def _get_sequence_number_for_group(self) -> int:
        return self._group._counters()["collectives"]

    def abort(self) -> None:
        self._group.abort()
        self._completer.stop()

    def shutdown(self) -> None:
        # A program that has seen a rank die still destroys its groups.
        with suppress(errors.PeerLost, errors.Timeout):
            self._group.close(timeout=self._timeout)
        self._completer.stop()
