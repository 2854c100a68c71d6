"""A group's errors, as exceptions that a program written for torch catches too."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.distributed import DistBackendError

from burstwire import errors


class PeerLost(errors.PeerLost, DistBackendError):
    pass


class Timeout(errors.Timeout, DistBackendError):
    pass


class Refused(ValueError, DistBackendError):
    """Bad arguments, or calls that do not match."""


def as_torch_error(error: Exception, timeout: float) -> Exception:
    if isinstance(error, errors.PeerLost):
        lost = PeerLost(str(error))
        lost.ranks = error.ranks
        return lost
    if isinstance(error, errors.Timeout):
        return Timeout(f"{error} (the timeout is {timeout:g} s)")
    return Refused(str(error)) if isinstance(error, ValueError) else error


@contextmanager
def as_torch_errors(timeout: float) -> Iterator[None]:
    try:
        yield
    except (errors.PeerLost, errors.Timeout, ValueError) as error:
        raise as_torch_error(error, timeout) from None
