"""Both ends of a connection in this process."""

import contextlib

import burstwire as bw


@contextlib.contextmanager
def pair(**options):
    with (
        bw.Endpoint(**options) as endpoint,
        endpoint.listen() as listener,
        endpoint.connect(listener.address) as near,
        listener.accept() as far,
    ):
        yield near, far


def cross(pair, obj):
    """The object as it arrives."""
    transfer = pair[0].isend_object(obj)
    received = pair[1].recv_object(timeout=60)
    transfer.wait()
    return received
