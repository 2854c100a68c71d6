"""The controls of `libibverbs.c`, for a process that finds it under the name of the real library."""

import ctypes
import functools
import ipaddress
import subprocess
from pathlib import Path

import burstwire as bw

NAME = "libibverbs.so.1"
PORT_ACTIVE, PORT_ERR, PKEY_CHANGE = 9, 10, 12
RELAXED_ORDERING = 1 << 20

_TRAITS = ("lid", "mac", "down", "max_inline", "cannot_reset", "sr_iov", "behind_router", "fail_next_send")
_COUNTS = ("opened", "with_grh", "without_grh", "send_levels", "read_levels")


def build(folder):
    source = Path(__file__).with_name("libibverbs.c")
    subprocess.check_call(["cc", "-shared", "-fPIC", "-pthread", "-o", folder / NAME, source])


class Port(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in _TRAITS),
        ("pkeys", ctypes.c_int * 4),
        *((name, ctypes.c_int) for name in _COUNTS),
    )

    def announce(self, event):
        _library().stand_in_announce(ctypes.byref(self), event)

    def endpoint(self, address="127.0.0.1:0", **options):
        return bw.Endpoint(address, **{"transport": "verbs", "secret": "s", "ib_device": self.name} | options)


@functools.cache
def _library():
    library = ctypes.CDLL(NAME)
    library.stand_in_add.restype = ctypes.POINTER(Port)
    return library


def add(name, gid, node="/dev/null", **traits):
    """A device with one port. Its node, by default, is one that anybody may open."""
    port = _library().stand_in_add(name.encode(), node.encode(), ipaddress.IPv6Address(gid).packed).contents
    port.name = name
    for trait, value in traits.items():
        setattr(port, trait, value)
    return port


def roce_pair(**traits):
    return add("a", "fd00::1", mac=1, **traits), add("b", "fd00::2", mac=2, **traits)


def infiniband_pair(**traits):
    return add("a", "fe80::1", lid=1, **traits), add("b", "fe80::2", lid=2, **traits)


def variable(name):
    return ctypes.c_int.in_dll(_library(), f"stand_in_{name}")


def regions():
    """The address, length and access flags of every registration so far."""
    table = (ctypes.c_uint64 * 3 * variable("region_count").value).in_dll(_library(), "stand_in_regions")
    return [tuple(region) for region in table]
