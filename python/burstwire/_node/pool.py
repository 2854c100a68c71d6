"""The endpoints that the library owns, for `listen` and `connect`. Each closes once nothing uses it."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from burstwire import address
from burstwire._node.runtime import Options, Runtime
from burstwire.cm.table import State
from burstwire.errors import Error

#: An endpoint for `connect` stays this long, in case another call follows.
_LINGER = 1.0

_lock = threading.RLock()
_owned: dict[object, "Owned"] = {}


class Owned:
    def __init__(self, runtime: Runtime, key: object, linger: float) -> None:
        self.runtime = runtime
        self.options_key: object = None
        self._key, self._linger = key, linger
        self._holds = 0
        self._idle_since: float | None = None
        _owned[key] = self

    @contextmanager
    def held(self) -> Iterator[Runtime]:
        """Entered with the lock held; the body runs without it."""
        self._holds, self._idle_since = self._holds + 1, None
        self.runtime.driver.after_round = self._after_round
        _lock.release()
        try:
            yield self.runtime
        finally:
            _lock.acquire()
            self._holds -= 1
            self.runtime.driver.submit(lambda now: None)

    def _is_unused(self) -> bool:
        return not self._holds and not self.runtime.manager.services

    def _retire(self) -> None:
        if _owned.get(self._key) is self:
            del _owned[self._key]
        with suppress(Error):  # The manager has warned of whatever was unconfirmed.
            self.runtime.close()

    def retire_if_idle(self) -> None:
        """Frees the port now, instead of a moment later on the manager's thread."""
        with _lock:
            if self._is_unused() and not self.runtime.stats()["connections"]:
                self._retire()

    def _after_round(self, now: float) -> float | None:
        manager = self.runtime.manager
        if self.runtime.closed or manager.connections or manager.handshakes or not self._is_unused():
            self._idle_since = None
            return None
        self._idle_since = self._idle_since or now
        until = self._idle_since + (_LINGER if manager.population[State.DREQ_SENT] else self._linger)
        if now < until:
            return until
        # Whoever has the lock may be waiting for this thread to end.
        if not _lock.acquire(blocking=False):
            return now + 0.001
        try:
            if self._is_unused():
                self._retire()
        finally:
            _lock.release()
        return None


@contextmanager
def for_connect(options: Options) -> Iterator[Runtime]:
    key = options.key()
    with _lock:
        owned = _owned.get(key)
        if owned is None or owned.runtime.closed:
            owned = Owned(Runtime(address.Address("*", 0), options), key, _LINGER)
        with owned.held() as runtime:
            yield runtime


def free_port(port: int) -> None:
    """Closes any endpoint of ours that is only about to give this port up."""
    with _lock:
        for key, owned in list(_owned.items()):
            if port and isinstance(key, address.Address) and key.port == port:
                owned.retire_if_idle()


@contextmanager
def for_listen(where: address.Address, options: Options) -> Iterator[Owned]:
    """An address that we still hold for other services, or for accepted connections, is used again."""
    options_key = options.key()
    with _lock:
        free_port(where.port)
        owned = _owned.get(address.Address(where.host, where.port))
        if owned is None or owned.runtime.closed or owned.options_key != options_key:
            runtime = Runtime(where, options)
            host = address.parse(str(runtime.route)).host if where.is_ib else where.host
            owned = Owned(runtime, address.Address(host, runtime.route.socket_address[1]), 0)
            owned.options_key = options_key
        try:
            with owned.held():
                yield owned
        except BaseException:
            owned.retire_if_idle()
            raise


def _forget() -> None:
    global _lock
    _lock = threading.RLock()
    _owned.clear()


os.register_at_fork(after_in_child=_forget)
