"""A barrier in which rank 0 names the late. It uses tagged messages, so a failure leaves the group usable."""

from torch.distributed import DistBackendError

from burstwire._waiting import Deadline
from burstwire.errors import Error
from burstwire.group import Group

#: torch's own tags have 32 bits.
_FIRST_TAG = 1 << 32


def monitored_barrier(group: Group, number: int, timeout: float, wait_all_ranks: bool) -> None:
    """The errors have Gloo's words, which programs look for."""
    tag, verdict, deadline = _FIRST_TAG + number, bytearray(1), Deadline(timeout)
    if group.rank:
        try:
            group.send(b"", 0, tag, timeout=timeout)
            # Rank 0's time started at another moment, and it says when that is up.
            group.recv_into(verdict, 0, tag, timeout=2 * timeout + 1)
            cause = "another rank was late"
        except Error as error:
            cause = str(error)
        if not verdict[0]:
            raise DistBackendError(
                f"Rank {group.rank} successfully reached monitoredBarrier, but received errors while "
                f"waiting for send/recv from rank 0: {cause}"
            )
        return
    late, present = [], []
    for rank in range(1, group.size):
        try:
            group.recv_into(verdict, rank, tag, timeout=deadline.left())
            present.append(rank)
        except Error:
            late.append(rank)
    for rank in present:
        group.isend(bytes([bool(timeout) and not late]), rank, tag)
    if not timeout and group.size > 1:
        raise DistBackendError("Rank 0 timed out in monitoredBarrier after 0 ms")
    if late:
        ranks = f"Ranks {', '.join(map(str, late))}" if wait_all_ranks else f"Rank {late[0]}"
        raise DistBackendError(
            f"[Rank 0]: {ranks} failed to pass monitoredBarrier in {timeout * 1000:.0f} ms"
        )
