"""Run your own code over a network that loses, delays and partitions, with no root and no socket."""

from collections.abc import Iterator
from contextlib import contextmanager

from burstwire import _core, address
from burstwire._threads import RLock
from burstwire.errors import ConfigError

__all__ = ["Network"]


class Network:
    """A simulated network within this process, which runs in real time.

    Give `transport=network.transport` to `listen`, `connect` or `Endpoint` to use it. `loss`, `duplicate` and
    `reorder` are probabilities for each datagram, drawn from `seed`. `delay` is one way, in seconds. A value
    out of range raises `ConfigError`.
    """

    def __init__(
        self,
        seed: int = 0,
        *,
        loss: float = 0.0,
        duplicate: float = 0.0,
        reorder: float = 0.0,
        delay: float = 0.0,
    ) -> None:
        if isinstance(seed, bool) or not isinstance(seed, int) or not 0 <= seed < 2**64:
            raise ConfigError(f"seed={seed!r} is not valid: use a whole number from 0 to 2**64 - 1")
        self._network, self._lock = _core.SimNetwork(seed), RLock()
        self.configure(loss=loss, duplicate=duplicate, reorder=reorder, delay=delay)

    @property
    def transport(self) -> _core.SimNetwork:
        """An opaque value for the `transport` option of `Endpoint`, `listen` and `connect`."""
        return self._network

    def configure(
        self,
        *,
        loss: float | None = None,
        duplicate: float | None = None,
        reorder: float | None = None,
        delay: float | None = None,
    ) -> None:
        """Change the conditions that are given, as for `Network`, for the datagrams sent from now on."""
        for name, value in {"loss": loss, "duplicate": duplicate, "reorder": reorder, "delay": delay}.items():
            if not isinstance(value, int | float | None):
                raise ConfigError(f"{name}={value!r} is not valid: use a number")
        with self._lock:
            self._network.configure(loss=loss, duplicate=duplicate, reorder=reorder, delay=delay)

    @contextmanager
    def partition(self, *addresses: str) -> Iterator[None]:
        """Cut the network in two for the length of a `with` block.

        The endpoints at `addresses`, such as `listener.address`, reach each other but nobody else. A cut that
        lasts longer than `peer_timeout` ends the connections across it with `PeerLost`.
        """
        ports = {address.parse(text).port for text in addresses}
        if not ports or 0 in ports:
            raise ConfigError(
                f"cannot partition {list(addresses)}: give bound addresses, such as `listener.address`"
            )
        self._network.set_partition(ports, True)
        try:
            yield
        finally:
            self._network.set_partition(ports, False)
