"""What a client has lately learnt of each route."""

from typing import Generic, TypeVar

from burstwire import _core

T = TypeVar("T")

_MOST = 4096


class Recent(Generic[T]):
    """A note holds for `life` seconds. Some routes serve one handshake, so stale notes must make way."""

    def __init__(self, life: float) -> None:
        self._life = life
        #: With the time at which each ends. The oldest is first.
        self._notes: dict[_core.Route, tuple[T, float]] = {}

    def __len__(self) -> int:
        return len(self._notes)

    def note(self, route: _core.Route, value: T, now: float) -> None:
        self.forget(route)
        self._notes[route] = value, now + self._life
        while len(self._notes) > _MOST or now > self._notes[next(iter(self._notes))][1]:
            self.forget(next(iter(self._notes)))

    def get(self, route: _core.Route, now: float) -> T | None:
        value, end = self._notes.get(route, (None, now))
        return value if now < end else None

    def forget(self, route: _core.Route) -> None:
        self._notes.pop(route, None)
