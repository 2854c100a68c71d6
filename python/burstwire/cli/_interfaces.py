"""The network interfaces that are up. It asks by ioctl, since /sys may show another network namespace."""

import array
import contextlib
import fcntl
import socket
import struct
from typing import NamedTuple

_SIOCGIFFLAGS, _SIOCGIFMTU, _SIOCETHTOOL = 0x8913, 0x8921, 0x8946
_IFF_UP, _IFF_LOOPBACK = 0x1, 0x8
_ETHTOOL_GTXCSUM, _ETHTOOL_GGRO = 0x16, 0x2B
_IFREQ_SIZE = 40


class Interface(NamedTuple):
    name: str
    mtu: int
    loopback: bool
    #: Each is None if the driver does not say.
    tx_checksum: bool | None
    gro: bool | None


def active() -> list[Interface]:
    found = []
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has just been removed
                (flags,) = struct.unpack_from("H", _ask(probe, name, _SIOCGIFFLAGS))
                (mtu,) = struct.unpack_from("i", _ask(probe, name, _SIOCGIFMTU))
                if flags & _IFF_UP:
                    offloads = (_feature(probe, name, code) for code in (_ETHTOOL_GTXCSUM, _ETHTOOL_GGRO))
                    found.append(Interface(name, mtu, bool(flags & _IFF_LOOPBACK), *offloads))
    return found


def _ask(probe: socket.socket, name: str, request: int, pointer: int = 0) -> bytes:
    ifreq = struct.pack("16sP", name.encode(errors="surrogateescape"), pointer).ljust(_IFREQ_SIZE, b"\0")
    return fcntl.ioctl(probe, request, ifreq)[16:]


def _feature(probe: socket.socket, name: str, code: int) -> bool | None:
    value = array.array("I", [code, 0])
    try:
        _ask(probe, name, _SIOCETHTOOL, value.buffer_info()[0])
    except OSError:
        return None
    return bool(value[1])
