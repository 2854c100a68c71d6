"""`.closed` on endpoints and listeners, and iterating over a listener."""

import os

import pytest

import burstwire as bw
from burstwire.errors import InvalidState
from tests.support.traffic import exchange
from tests.support.world import REAL


def test_closed_follows_close(world):
    endpoint = world.near.endpoint()
    first, second = endpoint.listen(1), endpoint.listen(2)
    assert (endpoint.closed, first.closed, second.closed) == (False, False, False)
    first.close()
    assert (endpoint.closed, first.closed, second.closed) == (False, True, False)
    endpoint.close()
    assert (endpoint.closed, first.closed, second.closed) == (True, True, True)


def test_leaving_a_block_closes_even_by_an_exception(world):
    with world.near.listen() as listener:
        assert listener.closed is False
    assert listener.closed is True
    with pytest.raises(KeyError), world.near.endpoint() as endpoint:
        raise KeyError
    assert endpoint.closed is True


@pytest.mark.parametrize("closing", ["listener", "endpoint"])
def test_a_listener_gives_its_connections_until_it_is_closed(world, closing):
    endpoint = world.near.endpoint()
    listener = endpoint.listen()
    for number in range(3):
        far = world.far.connect(listener.address, private_data=b"%d" % number)
        near = world.near.own(next(iter(listener)))
        assert near.private_data == b"%d" % number
        exchange(near, far)
    rest = world.near.start(list, listener)
    world.pause()
    (listener if closing == "listener" else endpoint).close()
    assert rest.result() == list(listener) == []


@pytest.mark.transports(*REAL)
def test_a_forked_child_finds_them_closed_and_cannot_iterate(world):
    def check(address, options):
        with bw.Endpoint(address, **options) as endpoint:
            listener = endpoint.listen()
            if pid := os.fork():
                return os.waitpid(pid, 0)[1], endpoint.closed, listener.closed
            try:
                list(listener)
            except InvalidState:
                os._exit(0 if endpoint.closed and listener.closed else 1)
            finally:
                os._exit(2)

    assert world.far.run(check, world.address, world.options) == (0, False, False)
