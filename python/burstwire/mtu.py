"""How large a datagram may be. Sizes are payload bytes, unless the name says `link_mtu`."""

from burstwire.errors import ConfigError

__all__ = ["select"]

IB_MTUS = (256, 512, 1024, 2048, 4096)
MINIMUM = IB_MTUS[0]
UDP_MAXIMUM = 65507

_SAFE = 1024
_IPV4_HEADERS, _IPV6_HEADERS = 20 + 8, 40 + 8
# Jumbo frames, Ethernet and IPv6's minimum, each less the larger headers so that it serves both families;
# then the size that a connection starts at, and one that fits the 576 bytes that any IPv4 host takes.
_UDP_RUNGS = (9000 - _IPV6_HEADERS, 1500 - _IPV6_HEADERS, 1280 - _IPV6_HEADERS, _SAFE, 512)


def select(configured: int, active: int) -> int:
    """Return the InfiniBand MTU to use: the smaller of `configured` and the port's `active` one, in bytes.

    As in DAPL, a `configured` value other than 256, 512, 1024, 2048 or 4096 means 1024. Such a value for
    `active` raises `ConfigError`.
    """
    to_enum(active)
    return min(configured if configured in IB_MTUS else _SAFE, active)


def to_enum(size: int) -> int:
    """The `ibv_mtu` value for a size in bytes."""
    if size not in IB_MTUS:
        raise ConfigError(f"{size!r} is not an InfiniBand MTU: expected 256, 512, 1024, 2048 or 4096 bytes")
    return IB_MTUS.index(size) + 1


def from_enum(code: int) -> int:
    """The size in bytes of an `ibv_mtu` value."""
    if code not in range(1, len(IB_MTUS) + 1):
        raise ConfigError(f"{code!r} is not an InfiniBand MTU code: expected 1 to 5")
    return 128 << code


def round_down(size: int) -> int:
    """The largest InfiniBand MTU that is no larger than `size`."""
    return min(1 << (_usable(size).bit_length() - 1), IB_MTUS[-1])


def negotiate(ours: int, theirs: int) -> int:
    """The limit that both ends arrive at."""
    return _usable(min(ours, theirs))


def udp_limit(configured: int, link_mtu: int, ipv6: bool) -> int:
    """The largest UDP payload that the link carries unfragmented and the `mtu` parameter allows."""
    payload = link_mtu - (_IPV6_HEADERS if ipv6 else _IPV4_HEADERS)
    if payload < MINIMUM:
        needed = MINIMUM + link_mtu - payload
        raise ConfigError(f"the link's MTU of {link_mtu} bytes is too small: raise it to at least {needed}")
    return min(_usable(configured), payload, UDP_MAXIMUM)


def initial(limit: int) -> int:
    """The size to use until a probe has crossed."""
    return min(_SAFE, _usable(limit))


def probe_sizes(limit: int, verbs: bool) -> list[int]:
    """The sizes to probe, and to fall back along when large packets vanish: `limit`, then ever smaller."""
    rungs = reversed(IB_MTUS) if verbs else _UDP_RUNGS
    return [_usable(limit), *(rung for rung in rungs if rung < limit)]


def ack_timer(configured: int, local_ca_ack_delay: int) -> int:
    """The RC ack timeout code. One below the device's own delay would expire before an ack could come."""
    return max(configured, local_ca_ack_delay)


def _usable(size: int) -> int:
    if size < MINIMUM:
        raise ConfigError(f"an MTU of {size} bytes is below the minimum of {MINIMUM}")
    return size
