"""Making a process group. The default one meets through torch's store, and the others share its links."""

import json
import os
import secrets
import socket
import weakref
from collections import Counter
from contextlib import suppress
from typing import Any

from burstwire._transports.shm import host_identity
from burstwire._waiting import Deadline
from burstwire.address import Address, is_loopback
from burstwire.cm.auth import read_secret
from burstwire.group import Group
from burstwire.group._join import join, read_options
from burstwire.group._launcher import Seat
from burstwire.torch._backend import Backend
from burstwire.torch._errors import as_torch_errors

_default: "weakref.ref[Group] | None" = None
#: How many subgroups each list of ranks has had. Their members make them in the same order.
_subgroups: Counter[tuple[int, ...]] = Counter()


def create(given: Any, _options: object) -> Backend:
    global _default
    ranks, default, timeout = (
        tuple(given.global_ranks_in_group),
        _default and _default(),
        given.timeout.total_seconds(),
    )
    if ranks and default and not default.closed:
        _subgroups[ranks] += 1
        return Backend(default._subgroup(f"torch {ranks} {_subgroups[ranks]}", ranks), timeout)
    with as_torch_errors(timeout):
        group = _meet(given.store, given.group_rank, given.group_size, Deadline(timeout))
    if not ranks:
        _default = weakref.ref(group)
        _subgroups.clear()
    return Backend(group, timeout)


def _store_host(store: Any) -> str:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return str(getattr(store, "host", "") or os.environ.get("MASTER_ADDR", ""))


def _facing(host: str) -> str:
    """This host's address on its route to that one, found without sending. With no route, its name."""
    with suppress(OSError):
        family, kind, _, _, where = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(where)
            return str(probe.getsockname()[0])
    return socket.gethostname()


def _meet(store: Any, rank: int, size: int, deadline: Deadline) -> Group:
    # A store can outlive a group, and then still has that one's address.
    life = f"burstwire/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    key = f"{life}/address {store.add(f'{life}/joins of {rank}', 1)}"
    is_one_host = os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE") or size == 1
    here, store_host = host_identity().hex(), _store_host(store)
    if rank:
        told = json.loads(store.get(key))
        host = store_host if is_loopback(told["ip"]) and store_host else told["ip"]
        where = Address("127.0.0.1" if is_one_host or (here and told["host"] == here) else host, told["port"])
    else:
        ip = "127.0.0.1" if is_one_host else _facing(store_host)
        told, where = (
            {"ip": ip, "host": here, "secret": None if read_secret(None) else secrets.token_hex()},
            Address(ip, 0),
        )

    def announce(port: int) -> None:
        store.set(key, json.dumps(told | {"port": port}))

    own, options = Address("127.0.0.1" if is_one_host else "*", 0), read_options({"secret": told["secret"]})
    return Group._formed(*join(Seat(where, rank, size), options, deadline, own, announce), deadline)
