"""What Python hands to the core. The core's type stub imports these."""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

from burstwire.params import Limits


class Tensor(Protocol):
    """An array or a tensor that offers DLPack. Those on the CPU serve wherever a buffer does."""

    def __dlpack_device__(self) -> tuple[int, int]: ...


class Path(NamedTuple):
    """Where an established connection's packets go. On shared memory those are only its keepalives."""

    #: A `_core.Route`. Naming that type here would make an import cycle.
    route: Hashable
    endpoint_id: int
    initial_mtu: int
    mtu_ladder: tuple[int, ...]
    #: The feature bits in the peer's terms.
    features: int
    #: The transports that both ends have. One that was not chosen may still carry long messages.
    usable: tuple[str, ...]
    is_client: bool


class Details(NamedTuple):
    """What a `Connection` shows of its handshake."""

    peer: str
    local_address: str
    #: The name of the transport that the client chose.
    transport: str
    encrypted: bool
    has_proved_secret: bool
    private_data: bytes
    limits: Limits
    passed_over: tuple[tuple[str, str], ...]
