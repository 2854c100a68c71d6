"""One call of `connect`, from checking its arguments to its result."""

import copy
from collections.abc import Callable
from typing import NamedTuple

from burstwire import _core, address
from burstwire._node import lookup
from burstwire._node.retry import Retry
from burstwire._node.runtime import Hold, Runtime
from burstwire._threads import RLock
from burstwire._waiting import Deadline, wait_for
from burstwire.cm.server import check_private_data
from burstwire.cm.session import Outcome
from burstwire.errors import ConfigError, InvalidState, Timeout, Unreachable

#: Gives the endpoint to dial from.
Borrow = Callable[[], Hold]


class Target(NamedTuple):
    name: str
    routes: list[_core.Route]
    service: int
    private_data: bytes

    @classmethod
    def at(cls, where: address.Address, found: lookup.Candidates | None, private_data: bytes) -> "Target":
        """`found` is what a name stands for, and None for any other address."""
        if where.is_ib:
            gid, lid = where.gid_and_lid
            # Queue pairs 0 and 1 manage the subnet.
            if gid == "*" or where.port < 2:
                raise ConfigError(
                    f"cannot connect to {where}: that is for listening; use the listener's address"
                )
            routes = [_core.Route.ib(gid, where.port, lid, 0)]
        else:
            routes = [_core.Route.ip(*each) for each in found or address.resolve(where, bind=False)]
        return cls(str(where), routes, where.service, private_data)


class Attempt(Outcome):
    """Its result goes either to the caller or, once that has given up, nowhere."""

    def __init__(self, runtime: Runtime, target: Target, on_done: Callable[[], None]) -> None:
        self._runtime, self._target, self._on_done = runtime, target, on_done
        self._lock = RLock()
        self._id = 0
        self._wanted = True
        self.result: _core.Connection | Exception | None = None

    def start(self) -> None:
        runtime, (name, routes, service, private_data) = self._runtime, self._target
        runtime.check_open()
        if runtime.driver.is_current():
            raise InvalidState("on_request cannot connect through its own endpoint, which is waiting for it")
        usable = [route for route in routes if runtime.core.reaches(route)]
        choice = runtime.local.choice()
        if routes[0].is_ib and "verbs" not in choice.usable:
            raise Unreachable(f"cannot connect to {name}: it needs verbs ({choice.explain()})")
        if not usable:
            raise Unreachable(
                f"cannot connect to {name}: the endpoint {runtime.route} is of another address family"
            )
        if not choice.usable:
            raise Unreachable(f"cannot connect to {name}: no transport works ({choice.explain()})")

        def begin(now: float) -> None:
            if runtime.closed:
                self.failed(InvalidState(f"the endpoint {runtime.route} is closed"))
            elif self._wanted:
                try:
                    self._id = runtime.manager.connect(name, usable, service, private_data, self, now)
                except Exception as error:
                    self.failed(copy.copy(error))
                    raise

        with runtime.lock:
            if not runtime.closed:
                return runtime.driver.submit(begin)
        runtime.check_open()

    def established(self, connection: _core.Connection) -> None:
        if not self._finish(connection):
            connection.abort()

    def failed(self, error: Exception) -> None:
        self._finish(error)

    def _finish(self, result: _core.Connection | Exception) -> bool:
        with self._lock:
            if self._wanted:
                self.result = result
                self._on_done()
            return self._wanted

    def withdraw(self) -> None:
        with self._lock:
            self._wanted, result, self.result = False, self.result, None
        if isinstance(result, _core.Connection):
            result.abort()
        self._runtime.driver.submit(lambda now: self._runtime.manager.cancel(self._id, Timeout(), now))

    def take(self) -> _core.Connection:
        """If this raises, the caller must `withdraw`, which aborts a connection that has just come."""
        if isinstance(result := self.result, _core.Connection):
            self._runtime.driver.disown(result)
            self.result = None
            return result
        _core.end_if_exiting()
        if result:
            # Raising the error that this frame holds would make a cycle that keeps every caller's frame.
            raise copy.copy(result)
        hint = self._runtime.manager.fallback.silence_hint(self._target.routes[0])
        raise Timeout(f"cannot connect to {self._target.name}: timed out; is the host up, and {hint}?")


def dial(
    borrow: Borrow, text: str, private_data: bytes, timeout: float | None, wait: bool
) -> _core.Connection:
    deadline, retry = Deadline(timeout), Retry(wait, timeout)
    where, private_data = address.parse(text), check_private_data(private_data, "private_data")
    while True:
        try:
            target = Target.at(where, lookup.find(where, deadline.left(), bind=False), private_data)
            with borrow() as runtime:
                return _try_once(runtime, target, deadline)
        except (Unreachable, Timeout) as error:
            if not retry.absorbs(error):
                raise
        with borrow() as runtime:
            runtime.check_open()
            wait_for(runtime.closing, retry.next_pause(runtime.limits))
            runtime.check_open()
        retry.begin_try()


def _try_once(runtime: Runtime, target: Target, deadline: Deadline) -> _core.Connection:
    done = _core.Flag()
    attempt = Attempt(runtime, target, lambda: done.set(True))
    try:
        attempt.start()
        wait_for(done, deadline.left())
        return attempt.take()
    except BaseException:
        if not runtime.core.inherited:
            attempt.withdraw()
        raise
