"""Retries, sharing and caching of path queries. Callers do the work in turns: there is no thread."""

import itertools
import math
import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Self

from burstwire.backoff import Backoff, draw_jitter
from burstwire.errors import ConfigError, InvalidState, Timeout, Unreachable
from burstwire.sa import _records, _umad
from burstwire.sa._records import Address, PathRecord, Reply

#: The longest wait inside libibumad, which sees neither `close` nor, off the main thread, Ctrl-C.
_SLICE_S = 0.1
#: A query that is overdue by this much has lost its callers, and the next one starts afresh.
_ABANDONED_S = 30.0
_LONGEST_WAIT_MS = 3_600_000


class NoAnswer(Unreachable):
    """The subnet administrator was silent or busy through every retry. The path may well exist."""


class _Query:
    def __init__(self, destination: Address, waits_ms: Iterator[int], now: float) -> None:
        self.destination, self.waits_ms = destination, waits_ms
        self.started = self.due = now
        self.transactions: list[int] = []
        self.busy = False
        self.record: PathRecord | None = None
        self.failure: tuple[type[Unreachable], str] | None = None

    @property
    def done(self) -> bool:
        return self.record is not None or self.failure is not None


class Resolver:
    """Asks an InfiniBand fabric's subnet administrator for paths. Threads may share it.

    It asks from the given `device` and `port`, by default the first active one. A query is sent up to `1 +
    retries` times, and each time waits as `Backoff(start_ms, cap_ms, jitter=jitter)` says. A record is kept
    for `max_age` seconds. With `pkey`, only paths in that partition are asked for. Raises `Unreachable` if
    the port cannot be opened.
    """

    def __init__(
        self,
        device: str | None = None,
        port: int | None = None,
        *,
        start_ms: int = 250,
        cap_ms: int = 4000,
        retries: int = 6,
        jitter: int | None = None,
        max_age: float = 300.0,
        pkey: int | None = None,
    ) -> None:
        if device is not None and not (isinstance(device, str) and device.isprintable() and device):
            raise ConfigError(f"device={device!r} is not valid: expected a name such as mlx5_0")
        if port is not None:
            _check_range("port", port, 1, 255)
        if pkey is not None:
            _check_range("pkey", pkey, 1, 0xFFFF)
        self._pkey = pkey
        _check_range("cap_ms", cap_ms, 1, _LONGEST_WAIT_MS)
        _check_range("retries", retries, 0, 1000)
        self._max_age = _seconds("max_age", max_age)
        self._start_ms, self._cap_ms, self._retries = start_ms, cap_ms, retries
        self._jitter = draw_jitter() if jitter is None else jitter
        self._schedule()  # refuses a bad one now, not at the first query

        self._port = _umad.Port(device, port)
        self._close_port = weakref.finalize(self, self._port.close)
        self._close_port.atexit = False  # a daemon thread may still be reading
        self._process = os.getpid()
        # `_changed` guards what follows it. `_reading` is held, without it, by the caller whose turn it is.
        self._reading = threading.Lock()
        self._changed = threading.Condition()
        self._closed = False
        self._counter = itertools.count(draw_jitter())
        self._queries: dict[Address, _Query] = {}
        self._by_transaction: dict[int, _Query] = {}
        self._cache: dict[Address, tuple[PathRecord, float]] = {}

    @property
    def closed(self) -> bool:
        """Whether `close` has been called, or the resolver was inherited through `fork`."""
        return self._closed or os.getpid() != self._process

    def path(self, destination: Address | str, *, timeout: float | None = None) -> PathRecord:
        """The path to a LID or GID.

        Callers for one destination share one query. It outlasts a `Timeout`, so the next call carries on
        with it, and `timeout=0` polls. Raises `NoAnswer` after the last retry, and `Unreachable` if the
        administrator knows no path.
        """
        destination = _records.parse_destination(destination)
        deadline = time.monotonic() + (math.inf if timeout is None else _seconds("timeout", timeout))
        self._check_open()
        with self._changed:
            record, expiry = self._cache.get(destination, (None, 0.0))
            if record is not None and time.monotonic() < expiry:
                return record
            query = self._join(destination)
        while True:
            self._wait(query, deadline)
            with self._changed:
                self._check_open()
                now = time.monotonic()
                if not query.done and now >= query.due:
                    self._try_again(query, now)
                if query.failure is not None:
                    self._retire(query)
                    raise query.failure[0](query.failure[1])
                if query.record is not None:
                    return query.record
                if now >= deadline:
                    raise Timeout(f"{self._silence(query)} within {timeout:g} s")

    def forget(self, destination: Address | str | None = None) -> None:
        """Drop the cached path to `destination`, a LID or a GID, or with None every cached path."""
        name = None if destination is None else _records.parse_destination(destination)
        self._check_open()
        with self._changed:
            self._cache = {
                key: (record, expiry)
                for key, (record, expiry) in self._cache.items()
                if name not in (None, key, record.dlid, record.dgid)
            }

    def close(self) -> None:
        """Give the port back. Calls that are under way in other threads raise `ValueError`."""
        if os.getpid() != self._process:
            return  # the locks may have been held at the fork
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        with self._reading:
            self._close_port()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if os.getpid() != self._process:
            raise InvalidState("this Resolver was inherited through fork: make a new one")
        if self._closed:
            raise InvalidState("this Resolver is closed")

    def _schedule(self) -> Iterator[int]:
        return itertools.islice(Backoff(self._start_ms, self._cap_ms, jitter=self._jitter), 1 + self._retries)

    def _join(self, destination: Address) -> _Query:
        now = time.monotonic()
        query = self._queries.get(destination)
        if query is not None and now > query.due + _ABANDONED_S:
            self._retire(query)
        return self._queries.setdefault(destination, _Query(destination, self._schedule(), now))

    def _retire(self, query: _Query) -> None:
        if self._queries.get(query.destination) is query:
            del self._queries[query.destination]
        for transaction in query.transactions:
            self._by_transaction.pop(transaction, None)

    def _try_again(self, query: _Query, now: float) -> None:
        wait_ms = next(query.waits_ms, None)
        if wait_ms is None:
            tries = f"{len(query.transactions)} tries in {now - query.started:.1f} s"
            query.failure = NoAnswer, f"{self._silence(query)} after {tries}: check it with `sminfo`"
        else:
            # A new id each time, since the kernel refuses one that it has not yet timed out.
            transaction = next(self._counter) & 0xFFFFFFFF
            query.transactions.append(transaction)
            self._by_transaction[transaction] = query
            try:
                status = self._port.status()
                mad = _records.request(transaction, status.lid, status.gid, query.destination, self._pkey)
                self._port.send(status, mad, wait_ms)
                query.due = time.monotonic() + wait_ms / 1000
                return
            except Unreachable as error:
                query.failure = Unreachable, str(error)
        self._changed.notify_all()

    def _wait(self, query: _Query, deadline: float) -> None:
        """Read the replies for every caller, or wait for the caller that does."""
        reading = False
        try:
            with self._changed:
                self._check_open()
                if query.done:
                    return
                seconds = min(max(0.0, min(query.due, deadline) - time.monotonic()), _SLICE_S)
                reading = self._reading.acquire(blocking=False)
                if not reading:
                    self._changed.wait(seconds)
                    return
            mad = self._port.receive(math.ceil(seconds * 1000))
            while mad is not None:
                with self._changed:
                    self._take(Reply.parse(mad))
                mad = self._port.receive(0)
        finally:
            if reading:
                self._reading.release()
                with self._changed:
                    self._changed.notify_all()

    def _take(self, reply: Reply | None) -> None:
        query = self._by_transaction.pop(reply.transaction, None) if reply else None
        if reply is None or query is None or query.done:
            return
        if reply.record is not None:
            query.record = reply.record
            self._cache[query.destination] = reply.record, time.monotonic() + self._max_age
            self._retire(query)
        elif reply.refusal is not None:
            # It stays listed until a caller has seen it, since that caller may be between two polls.
            query.failure = (
                Unreachable,
                f"the subnet administrator gave {self._no_path(query)}: {reply.refusal}",
            )
        else:
            # Asking again before the wait is over would only add to its load.
            query.busy = True

    def _no_path(self, query: _Query) -> str:
        return f"no path from {self._port.name} to {_records.describe(query.destination)}"

    def _silence(self, query: _Query) -> str:
        state = "busy" if query.busy else "silent"
        return f"the subnet administrator was {state}, and gave {self._no_path(query)}"


def _check_range(name: str, value: int, least: int, most: int) -> None:
    if not isinstance(value, int) or not least <= value <= most:
        raise ConfigError(f"{name}={value!r} is not valid: expected a whole number from {least} to {most}")


def _seconds(name: str, value: float) -> float:
    if not isinstance(value, int | float) or not value >= 0:
        raise ConfigError(f"{name}={value!r} is not valid: expected 0 or more seconds")
    return value
