"""Which endpoint a call gets. `listen` and `connect` share those that they open."""

import functools
import os
import time
import weakref
from collections.abc import Callable
from typing import ParamSpec

from burstwire import _core, address
from burstwire._interrupts import clear_frames
from burstwire._node.runtime import Hold, Options, Runtime, open_endpoint, started
from burstwire._threads import RLock
from burstwire.address import Address

P = ParamSpec("P")

#: An endpoint for `connect` stays for this many seconds, in case another call follows.
_LINGER = 0.1

#: Failing calls of `connect` use one port for this many seconds.
_PORT_LIFE = 1.0

_ANY = Address("*", 0)

#: Makes racing calls open one endpoint. Nobody waits while holding it.
_lock = RLock()
#: By the address that is listened on, or None for `connect`, and by the key of the options.
_shared: dict[tuple[Address | None, object], "weakref.ref[Runtime]"] = {}


def _opener(function: Callable[P, Hold]) -> Callable[P, Hold]:
    """Keeps the traceback of a failure from holding a half-opened endpoint."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Hold:
        _core.end_if_exiting()
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            clear_frames(error)
            raise

    return call


@_opener
def for_connect(options: Options) -> Hold:
    key = None, options.key()
    with _lock:
        if (ref := _shared.get(key)) and (runtime := ref()) and _has_only_failed(runtime):
            del _shared[key]
        return _borrow(key) or _share(key, open_endpoint(_ANY, options, _LINGER, may_listen=False))


def _has_only_failed(runtime: Runtime) -> bool:
    """A NAT keeps its verdict on a source port while packets come from it, so retries need a new one."""
    return bool(
        runtime.local.counters["handshakes_abandoned"]
        and not (runtime.manager.connections or runtime.manager.handshakes)
        and time.monotonic() > runtime.opened_at + _PORT_LIFE
    )


@_opener
def for_listen(where: Address, options: Options) -> Hold:
    """An address that we still hold for other services, or for accepted connections, is used again."""
    options_key = options.key()
    key = Address(where.host, where.port), options_key
    if hold := _borrow(key):
        return hold
    _free_port(where.port)
    with _lock:
        if hold := _borrow(key):
            return hold
        hold = open_endpoint(where, options)
        route = hold.value.route
        host = address.parse(str(route)).host if where.is_ib else where.host
        return _share((Address(host, route.socket_address[1]), options_key), hold)


@_opener
def open_unshared(where: Address, options: Options) -> Hold:
    _free_port(where.port)
    return open_endpoint(where, options)


def _borrow(key: tuple[Address | None, object]) -> Hold | None:
    if (ref := _shared.get(key)) and (runtime := ref()):
        hold = runtime.hold()
        if not runtime.closed:
            return hold
    return None


def _share(key: tuple[Address | None, object], hold: Hold) -> Hold:
    for other, ref in list(_shared.items()):
        if ref() is None:
            _shared.pop(other, None)
    _shared[key] = weakref.ref(hold.value)
    return hold


def _free_port(port: int) -> None:
    """Closes any endpoint of ours that is only about to give this port up."""
    for runtime in started() if port else ():
        if runtime.route.socket_address[1] == port:
            runtime.close_if_unused()


def _forget() -> None:
    global _lock
    _lock = RLock()
    _shared.clear()


os.register_at_fork(after_in_child=_forget)
