"""The blocking call that joins a group."""

import errno
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from burstwire import _core, _threads, address
from burstwire._node import lookup, pool
from burstwire._node.dial import dial
from burstwire._node.runtime import Options, Runtime
from burstwire._transports.shm import SharedMemory
from burstwire._waiting import Deadline, wait_for
from burstwire.address import Address
from burstwire.errors import BindError, Closed, ConfigError, Error, PeerLost, Timeout, Unreachable
from burstwire.group._launcher import Seat
from burstwire.group._mesh import Mesh
from burstwire.group._rendezvous import WHO_IS_MISSING, Hello, Rendezvous, Roster, read_answer
from burstwire.listener import Listener
from burstwire.params._units import KIB, TIB
from burstwire.selector import Selector

#: After a failure, rank 0 stays this many seconds for the ranks that have yet to hear of it.
_LINGER = 5.0
#: Seconds to wait for rank 0's word on who is missing, and between tries while it is in its last group.
_LAST_WORD, _PAUSE = 1.0, 0.02
#: Short messages must fit the window whole.
_LEAST_WINDOW = 128 * KIB

_process = secrets.token_hex(8)


def read_options(given: dict[str, Any]) -> Options:
    named = [
        given.pop(*option)
        for option in (("secret", None), ("allow_anonymous", False), ("transport", "auto"), ("encrypt", None))
    ]
    options = Options.read(named[0], named[1], named[2], named[3], given)
    # A group's long messages go only to buffers that are waiting for them.
    window = max(options.registry.limits.window, _LEAST_WINDOW)
    for name, value in (
        ("window", window),
        ("max_message_size", TIB),
        ("read_ahead", 0),
        ("backlog", 2 * _core.Mesh.MAX_MEMBERS),
    ):
        options.registry.set_param(name, value)
    return options


def hello_of(runtime: Runtime, rank: int, size: int) -> Hello:
    shared = runtime.local.transports.get(SharedMemory.name)
    host = shared.host.hex() if isinstance(shared, SharedMemory) else ""
    return Hello(rank, size, host, secrets.randbits(64), f"{_process} {os.getpid()} {_threads.get_ident()}")


def _own_address(seat: Seat) -> Address:
    """A group that meets on loopback stays there. A name may be loopback at rank 0 alone, so it means `*`."""
    host, port, _ = seat.address
    if host == "localhost":
        host = "127.0.0.1"
    elif lookup.is_name(seat.address) or (seat.rank and not address.is_loopback(host)):
        host = "*"
    return Address(host, 0 if seat.rank else port)


@contextmanager
def _endpoint(own: Address, seat: Seat, options: Options) -> Iterator[tuple[Runtime, Listener]]:
    with pool.open_unshared(own, options) as runtime:
        try:
            yield runtime, Listener(runtime, 0 if seat.rank else seat.address.service, None, lambda: None)
        except Error:
            runtime.close(_LAST_WORD)
            raise
        except BaseException:
            runtime.abort()
            raise


def join(
    seat: Seat,
    options: Options,
    deadline: Deadline,
    own: Address | None = None,
    announce: Callable[[int], None] = lambda port: None,
) -> tuple[Mesh, _core.Membership]:
    """`own` overrides the address to bind. Rank 0 calls `announce` with its port once it listens."""
    try:
        with _endpoint(own or _own_address(seat), seat, options) as (runtime, listener):
            hello = hello_of(runtime, seat.rank, seat.size)
            if seat.rank:
                return Mesh.start(
                    runtime, listener, _attend(runtime, seat.address, hello, deadline), seat.rank
                )
            announce(runtime.route.socket_address[1])
            rendezvous = Rendezvous(hello, listener.address, runtime.local.counters)
            _gather(rendezvous, listener, seat.size, deadline)
            mesh, membership = Mesh.start(runtime, listener, rendezvous.form(), 0)
            mesh.rendezvous = rendezvous
            return mesh, membership
    except BindError as error:
        if error.errno == errno.EADDRINUSE and not seat.rank:
            _claim_rank_0(seat, options)
            error.add_note(
                "An open group keeps its address. For a second group of the same ranks, use `split`."
            )
        raise


def _claim_rank_0(seat: Seat, options: Options) -> None:
    """If the port is another rank 0's, both learn of that."""
    try:
        with pool.for_connect(options) as runtime:
            conn = dial(
                runtime.hold, str(seat.address), hello_of(runtime, 0, seat.size).pack(), _LAST_WORD, True
            )
            read_answer(conn.recv(timeout=_LAST_WORD), seat.size)
    except ConfigError as error:
        raise error from None
    except Error:
        pass


def _gather(rendezvous: Rendezvous, listener: Listener, size: int, deadline: Deadline) -> None:
    with Selector() as selector:
        selector.register(listener)
        has_failed = False
        while not rendezvous.is_complete and rendezvous.told < size - 1:
            if rendezvous.failure and not has_failed:
                has_failed, deadline = True, Deadline(min(_LINGER, deadline.left()))
            if not (ready := selector.select(timeout=deadline.left())):
                rendezvous.fail(rendezvous.timeout())
                break
            for member in ready:
                if rendezvous.is_complete:
                    break  # A rank that has just asked who is missing still takes the roster.
                if member is listener:
                    selector.register(conn := listener.accept())
                    rendezvous.admit(conn)
                    continue
                selector.unregister(member)
                if member in rendezvous.waiting:
                    rendezvous.hear(member)
    if rendezvous.failure:
        raise rendezvous.failure


def _attend(runtime: Runtime, where: Address, hello: Hello, deadline: Deadline) -> Roster:
    subject = f"rank {hello.rank} of {hello.size}"
    while True:
        try:
            conn = dial(runtime.hold, str(where), hello.pack(), deadline.left(), True)
        except Timeout as error:
            raise Timeout(f"{subject}: rank 0 had not joined: {error}") from None
        try:
            roster = read_answer(_hear(conn, deadline), hello.size)
        except Closed:
            roster = None  # Its last group was closing.
        except PeerLost as error:
            if conn.private_data:
                raise Unreachable(f"{subject}: whatever listens at {where} is not a group") from None
            lost = PeerLost(f"{subject}: lost rank 0 while the group was forming: {error}")
            lost.ranks = [0]
            raise lost from None
        finally:
            conn._close_quietly()
        if roster:
            roster.addresses[0] = str(address.parse(conn.peer)._replace(service=where.service))
            return roster._replace(is_trusted=roster.is_trusted and conn._is_trusted)
        wait_for(runtime.closing, min(_PAUSE, deadline.left()))


def _hear(conn: _core.Connection, deadline: Deadline) -> bytes:
    try:
        return conn.recv(timeout=deadline.left())
    except Timeout:
        conn.isend(WHO_IS_MISSING)
    try:
        return conn.recv(timeout=_LAST_WORD)
    except Timeout:
        raise Timeout(f"the group timed out while forming: rank 0, at {conn.peer}, does not answer") from None
