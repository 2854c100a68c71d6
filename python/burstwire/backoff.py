"""Retry timers that double to a cap, with jitter so that many hosts do not retry in step."""

import operator
import os
from typing import Self

from burstwire._interrupts import let_through
from burstwire.errors import ConfigError

__all__ = ["Backoff"]

_PACKED_CAP_MS = 0x7FFF
_INT32_MAX = 2**31 - 1


class Backoff:
    """An endless iterator of waits in milliseconds.

    Each wait is `base + (jitter % base) // 2`, where `base` starts at `start_ms` and doubles up to `cap_ms`.
    `delay_ms` is added to the first wait only. A `jitter` of None is drawn from the operating system.
    """

    __slots__ = ("_base_ms", "_cap_ms", "_delay_ms", "_jitter")

    def __init__(self, start_ms: int, cap_ms: int, *, jitter: int | None = None, delay_ms: int = 0) -> None:
        self._base_ms = _at_least(1, start_ms, "start_ms")
        self._cap_ms = _at_least(1, cap_ms, "cap_ms")
        if self._base_ms > self._cap_ms:
            raise ConfigError(f"the backoff starts at {start_ms} ms, above its cap of {cap_ms} ms")
        self._jitter = draw_jitter() if jitter is None else _at_least(0, jitter, "jitter")
        self._delay_ms = _at_least(0, delay_ms, "delay_ms")

    @classmethod
    def from_packed(cls, timeout: int, *, jitter: int | None = None, delay_ms: int = 0) -> Self:
        """Return the `Backoff` for a signed 32-bit `timeout` in the format of IBAL, an InfiniBand library.

        A positive one is a wait in milliseconds that never doubles. A negative one is `-((cap_ms << 16) |
        start_ms)`, where a cap of 0 means 32767. One out of range raises `ConfigError`.
        """
        timeout = _whole(timeout, "timeout")
        if timeout > _INT32_MAX:
            raise ConfigError(f"the timeout {timeout} ms does not fit 32 bits: use at most {_INT32_MAX}")
        if timeout > 0:
            return cls(timeout, timeout, jitter=jitter, delay_ms=delay_ms)
        cap_ms, start_ms = divmod(-timeout, 1 << 16)
        if cap_ms > _PACKED_CAP_MS:
            raise ConfigError(
                f"the timeout {timeout} packs a cap of {cap_ms} ms: use at most {_PACKED_CAP_MS}"
            )
        if start_ms == 0:
            raise ConfigError(f"the timeout {timeout} gives a start of 0 ms: use at least 1")
        return cls(start_ms, cap_ms or _PACKED_CAP_MS, jitter=jitter, delay_ms=delay_ms)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> int:
        wait_ms = self._base_ms + (self._jitter % self._base_ms) // 2 + self._delay_ms
        self._base_ms, self._delay_ms = min(2 * self._base_ms, self._cap_ms), 0
        return wait_ms

    def __repr__(self) -> str:
        return f"Backoff({self._base_ms}, {self._cap_ms}, jitter={self._jitter}, delay_ms={self._delay_ms})"


def draw_jitter() -> int:
    """A jitter for one endpoint. It avoids `random`, which every rank of a job may have seeded alike."""
    return int.from_bytes(os.urandom(4))


def packet_lifetime_ms(code: int) -> int:
    """A path record's packet lifetime, 4.096 us * 2**code, in whole milliseconds as IBAL rounds it."""
    if code not in range(64):
        raise ConfigError(f"{code!r} is not a packet lifetime: expected 0 to 63, without the selector bits")
    return max(1, min((67 << code) >> 14, _INT32_MAX))


def _whole(value: int, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError as error:
        let_through(error)
        raise ConfigError(f"{name}={value!r} is not valid: expected a whole number") from None


def _at_least(minimum: int, value: int, name: str) -> int:
    value = _whole(value, name)
    if value < minimum:
        raise ConfigError(f"{name}={value} is not valid: use at least {minimum}")
    return value
