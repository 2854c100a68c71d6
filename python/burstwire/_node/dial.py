"""One call of `connect`, from checking its arguments to its result."""

import copy
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from burstwire import _core, address
from burstwire._node.retry import Retry
from burstwire._node.runtime import Runtime
from burstwire._waiting import Deadline, closed_error
from burstwire.cm.server import check_private_data
from burstwire.errors import ConfigError, InvalidState, Timeout, Unreachable

#: Gives the endpoint to dial from, and keeps it open for the block if it is one of the shared pool.
Borrow = Callable[[], AbstractContextManager[Runtime]]


class Target(NamedTuple):
    name: str
    routes: list[_core.Route]
    service: int
    private_data: bytes

    @classmethod
    def resolve(cls, text: str, private_data: object) -> "Target":
        where, data = address.parse(text), check_private_data(private_data, "private_data")
        if where.is_ib:
            gid, lid = where.gid_and_lid
            # Queue pairs 0 and 1 manage the subnet.
            if gid == "*" or where.port < 2:
                raise ConfigError(
                    f"cannot connect to {where}: that is for listening; use the listener's address"
                )
            routes = [_core.Route.ib(gid, where.port, lid, 0)]
        else:
            routes = [_core.Route.ip(*found) for found in address.resolve(where, bind=False)]
        return cls(str(where), routes, where.service, data)


class Attempt:
    """Its result goes either to the caller or, once that has given up, nowhere."""

    def __init__(self, runtime: Runtime, target: Target, on_done: Callable[[], None]) -> None:
        self._runtime, self._target, self._on_done = runtime, target, on_done
        self._lock = threading.Lock()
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
                self._id = runtime.manager.connect(name, usable, service, private_data, self, now)

        with runtime.lock:
            runtime.check_open()
            runtime.driver.submit(begin)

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
        result, self.result = self.result, None
        if isinstance(result, _core.Connection):
            return result
        if _core.is_exiting():
            raise closed_error("the endpoint")
        if result:
            # Raising the error that this frame holds would make a cycle that keeps every caller's frame.
            raise copy.copy(result)
        raise Timeout(f"cannot connect to {self._target.name}: timed out")


def dial(
    borrow: Borrow, text: str, private_data: bytes, timeout: float | None, wait: bool
) -> _core.Connection:
    deadline, retry = Deadline(timeout), Retry(wait, timeout)
    while True:
        try:
            target = Target.resolve(text, private_data)
            with borrow() as runtime:
                return _try_once(runtime, target, deadline)
        except (Unreachable, Timeout) as error:
            if not retry.absorbs(error):
                raise
        closed = threading.Event()
        with borrow() as runtime, runtime.notifying_close(closed.set):
            pause = Deadline(retry.next_pause(runtime.limits))
            while (seconds := pause.next_wait()) and not closed.wait(seconds):
                pass
        retry.begin_try()


def _try_once(runtime: Runtime, target: Target, deadline: Deadline) -> _core.Connection:
    done = threading.Lock()
    done.acquire()
    attempt = Attempt(runtime, target, done.release)
    try:
        attempt.start()
        while (wait := deadline.next_wait()) and not done.acquire(timeout=wait):
            pass
        return attempt.take()
    except BaseException:
        if not runtime.core.inherited:
            attempt.withdraw()
        raise
