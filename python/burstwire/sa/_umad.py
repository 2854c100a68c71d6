"""Management datagrams through libibumad, which is loaded on first use."""

import contextlib
import ctypes
import fcntl
import functools
import os
from ctypes import POINTER, c_char, c_char_p, c_int, c_size_t, c_uint, c_uint8, c_uint16, c_uint32, c_void_p
from ipaddress import IPv6Address
from typing import NamedTuple

from burstwire.errors import Unreachable
from burstwire.sa._records import MAD_SIZE, SA_CLASS, SA_VERSION

LIBRARY = "libibumad.so.3"

_SA_QUEUE_PAIR, _SA_QKEY = 1, 0x80010000
_ACTIVE = 4
_DEFAULT_PKEYS = (0xFFFF, 0x7FFF)  # full membership, then limited


class UmadPort(ctypes.Structure):
    """`umad_port_t`."""

    _fields_ = (
        ("ca_name", c_char * 20),
        ("portnum", c_int),
        ("base_lid", c_uint),
        ("lmc", c_uint),
        ("sm_lid", c_uint),
        ("sm_sl", c_uint),
        ("state", c_uint),
        ("phys_state", c_uint),
        ("rate", c_uint),
        ("capmask", c_uint32),
        ("gid_prefix", ctypes.c_uint64.__ctype_be__),
        ("port_guid", ctypes.c_uint64.__ctype_be__),
        ("pkeys_size", c_uint),
        ("pkeys", POINTER(c_uint16)),
        ("link_layer", c_char * 20),
    )


_FUNCTIONS = {
    "umad_init": (c_int,),
    "umad_get_port": (c_int, c_char_p, c_int, POINTER(UmadPort)),
    "umad_release_port": (c_int, POINTER(UmadPort)),
    "umad_open_port": (c_int, c_char_p, c_int),
    "umad_close_port": (c_int, c_int),
    "umad_register": (c_int, c_int, c_int, c_int, c_uint8, c_void_p),
    "umad_size": (c_size_t,),
    "umad_get_mad": (c_void_p, c_void_p),
    "umad_status": (c_int, c_void_p),
    "umad_set_addr": (c_int, c_void_p, c_int, c_int, c_int, c_uint),
    "umad_set_pkey": (c_int, c_void_p, c_int),
    "umad_send": (c_int, c_int, c_int, c_void_p, c_int, c_int, c_int),
    "umad_poll": (c_int, c_int, c_int),
    "umad_recv": (c_int, c_int, c_void_p, POINTER(c_int), c_int),
}


@functools.cache
def _load(name: str) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(name, use_errno=True)
    except OSError as error:
        raise Unreachable(
            f"cannot load libibumad ({error}): install rdma-core (on Debian, libibumad3)"
        ) from None
    for function, (result, *arguments) in _FUNCTIONS.items():
        getattr(library, function).restype = result
        getattr(library, function).argtypes = arguments
    if library.umad_init() < 0:
        raise Unreachable("the kernel offers no InfiniBand management datagrams: load the ib_umad module")
    return library


class Status(NamedTuple):
    """What the subnet manager has told a port."""

    lid: int
    gid: IPv6Address
    sm_lid: int
    sm_service_level: int
    pkey_index: int


class Port:
    """One thread may `receive` while another sends."""

    def __init__(self, device: str | None, number: int | None) -> None:
        self._library = library = _load(LIBRARY)
        self._device, self._number = device and device.encode(), number or 0
        self.name = f"{device or 'this host'}{f' port {number}' if number else ''}"
        self.status()
        self._fd: int = library.umad_open_port(self._device, self._number)
        if self._fd < 0:
            raise Unreachable(
                f"cannot open {self.name} for management datagrams: that takes the ib_umad module, "
                "and access to /dev/infiniband/umad*, which often only root has"
            )
        # libibumad leaves it open across exec. A simulator's descriptor is not the kernel's.
        with contextlib.suppress(OSError):
            fcntl.fcntl(self._fd, fcntl.F_SETFD, fcntl.FD_CLOEXEC)
        self._agent: int = library.umad_register(self._fd, SA_CLASS, SA_VERSION, 0, None)
        if self._agent < 0:
            with contextlib.closing(self):
                raise self._failure("register for path queries")

    def status(self) -> Status:
        """Read afresh, since another subnet manager may have taken over. The first call fixes the port."""
        port = UmadPort()
        if self._library.umad_get_port(self._device, self._number, port) < 0:
            raise Unreachable(f"found no InfiniBand port for {self.name}: `ibstat` lists them")
        try:
            pkeys = port.pkeys[: port.pkeys_size]
        finally:
            self._library.umad_release_port(port)
        self._device, self._number = port.ca_name, port.portnum
        self.name = f"{port.ca_name.decode(errors='replace')} port {port.portnum}"
        if port.link_layer == b"Ethernet":
            raise Unreachable(f"{self.name} is RoCE, which has no subnet administrator and needs none")
        if port.state != _ACTIVE or not port.sm_lid:
            raise Unreachable(f"{self.name} is not active: check its cable, and that a subnet manager runs")
        gid = IPv6Address(port.gid_prefix << 64 | port.port_guid)
        pkey_index = next((pkeys.index(pkey) for pkey in _DEFAULT_PKEYS if pkey in pkeys), 0)
        return Status(port.base_lid, gid, port.sm_lid, port.sm_sl, pkey_index)

    def send(self, status: Status, mad: bytes, timeout_ms: int) -> None:
        """The kernel lets a reply through for `timeout_ms`, which must be positive."""
        library, buffer = self._library, self._buffer()
        ctypes.memmove(library.umad_get_mad(buffer), mad, MAD_SIZE)
        library.umad_set_addr(buffer, status.sm_lid, _SA_QUEUE_PAIR, status.sm_service_level, _SA_QKEY)
        library.umad_set_pkey(buffer, status.pkey_index)
        if library.umad_send(self._fd, self._agent, buffer, MAD_SIZE, timeout_ms, 0) < 0:
            raise self._failure("send a path query")

    def receive(self, timeout_ms: int) -> bytes | None:
        """The next datagram, or None once the time has passed or a signal has come."""
        library, buffer, length = self._library, self._buffer(), c_int(MAD_SIZE)
        if library.umad_poll(self._fd, timeout_ms) < 0:
            return None
        if library.umad_recv(self._fd, buffer, length, 0) < 0:
            raise self._failure("receive a path record")
        if library.umad_status(buffer):  # our own request, returned because it timed out
            return b""
        return ctypes.string_at(library.umad_get_mad(buffer), min(length.value, MAD_SIZE))

    def close(self) -> None:
        self._library.umad_close_port(self._fd)

    def _buffer(self) -> "ctypes.Array[c_char]":
        # The header's size is known only once a port is open.
        return ctypes.create_string_buffer(self._library.umad_size() + MAD_SIZE)

    def _failure(self, action: str) -> Unreachable:
        return Unreachable(f"cannot {action} on {self.name}: {os.strerror(ctypes.get_errno())}")
