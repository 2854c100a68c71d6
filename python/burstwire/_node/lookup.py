"""Looking names up. The system's resolver has no timeout and ignores signals, so it gets its own thread."""

import copy
import importlib
import math
import os
import sys
from collections.abc import Callable
from typing import TypeVar

from burstwire import _core, _threads, address
from burstwire._transports import TRY_NEXT_ADDRESS
from burstwire._waiting import wait_for
from burstwire.address import Address
from burstwire.errors import BindError, Timeout

T = TypeVar("T")

#: As from `address.resolve`.
Candidates = list[tuple[str, int, int]]

#: Calls for one address share a look-up, so that a resolver that hangs does not pile threads up.
_running: dict[tuple[Address, bool], "Lookup"] = {}
os.register_at_fork(after_in_child=_running.clear)


class Lookup:
    def __init__(self, where: Address, bind: bool) -> None:
        self.done = _core.Flag()
        self._where, self._bind = where, bind
        self._outcome: Candidates | BaseException | None = None

    def run(self) -> None:
        try:
            # gevent's own resolver would start a pool of threads for this one, and not always clear it away.
            if "gevent.socket" in sys.modules:
                blocking = importlib.import_module("gevent.resolver.blocking")
                sys.modules["gevent"].get_hub().resolver = blocking.Resolver()
            self._outcome = address.resolve(self._where, bind=self._bind)
        except BaseException as error:
            self._outcome = copy.copy(error)
        finally:
            _running.pop((self._where, self._bind), None)
            self.done.set(True)

    def result(self) -> Candidates:
        """Raises `Timeout` unless it is done."""
        if self._outcome is None:
            raise Timeout(f"cannot connect to {self._where}: timed out looking up {self._where.host!r}")
        if isinstance(self._outcome, BaseException):
            raise copy.copy(self._outcome)
        return self._outcome


def is_name(where: Address) -> bool:
    # `parse` has refused numbers that are not an IPv4 address.
    host = where.host
    return host not in ("", "*") and ":" not in host and not host.replace(".", "").isdigit()


def begin(where: Address, *, bind: bool) -> Lookup:
    pending = _running.get((where, bind))
    if pending is None or wait_for(pending.done, 0):
        pending = Lookup(where, bind)
        # Only one that has a thread is shared. If that has already ended, the next call replaces the entry.
        _threads.start(pending.run)
        _running[where, bind] = pending
    return pending


def find(where: Address, timeout: float, *, bind: bool) -> Candidates | None:
    """What a name stands for, or None for any other address."""
    if not is_name(where):
        return None
    pending = begin(where, bind=bind)
    wait_for(pending.done, timeout)
    return pending.result()


def bind(where: Address, open_on: Callable[[Address], T]) -> T:
    """Calls `open_on` with no name in the address."""
    found = find(where, math.inf, bind=True)
    return bind_first(where, found, open_on) if found else open_on(where)


def bind_first(where: Address, found: Candidates, open_on: Callable[[Address], T]) -> T:
    """Opens on the first of a name's addresses that this host has."""
    *preferred, last = [where._replace(host=f"{ip}%{scope}" if scope else ip) for ip, _, scope in found]
    for candidate in preferred:
        try:
            return open_on(candidate)
        except BindError as error:
            if error.errno not in TRY_NEXT_ADDRESS:
                raise
    return open_on(last)
