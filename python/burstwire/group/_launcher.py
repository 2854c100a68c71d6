"""What a group's arguments are, where torchrun, mpirun or srun has started the process."""

import os
import re
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from burstwire import _core
from burstwire.address import Address, parse
from burstwire.errors import ConfigError


class _Launcher(NamedTuple):
    """The names of its variables."""

    rank: str
    size: str
    #: How many ranks this host has.
    local_size: str = ""
    job: tuple[str, ...] = ()


#: The first whose rank is set counts, since one launcher is often started by the next.
_LAUNCHERS = (
    _Launcher("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    _Launcher(
        "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", ("PMIX_NAMESPACE",)
    ),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    _Launcher("SLURM_PROCID", "SLURM_NTASKS", job=("SLURM_JOB_ID", "SLURM_STEP_ID")),
)
#: Without MASTER_PORT, a job takes one of these by its name. They lie below the ports that Linux hands out.
_PORTS = range(20000, 30000)


class Seat(NamedTuple):
    address: Address
    rank: int
    size: int


def _number(name: str, value: object) -> int:
    if isinstance(value, str) and value.strip().isdecimal():
        return int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ConfigError(f"{name}={value!r} is not valid: use a whole number")
    return int(value.__index__())


def _first_node(nodes: str) -> str:
    """Of a list of Slurm's, such as "node[07-09,12],login1"."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes).split(",")[0]


def _address(launcher: _Launcher, size: int, environ: Mapping[str, str]) -> Address:
    nodes = environ.get("SLURM_STEP_NODELIST", "") if launcher.rank == "SLURM_PROCID" else ""
    is_one_host = environ.get(launcher.local_size) == str(size) or (nodes and _first_node(nodes) == nodes)
    host = "127.0.0.1" if is_one_host else environ.get("MASTER_ADDR", "").strip() or _first_node(nodes)
    if port := environ.get("MASTER_PORT"):
        # torch's own store has that port.
        number = _number("MASTER_PORT", port) + 1
    elif host and launcher.job:
        number = _PORTS[zlib.crc32(repr([*map(environ.get, launcher.job)]).encode()) % len(_PORTS)]
    else:
        host = ""
    if not host:
        raise ConfigError("a group needs the address of rank 0: pass it, or set MASTER_ADDR and MASTER_PORT")
    return parse(str(Address(host.strip("[]"), number)))


def is_launched() -> bool:
    return any(os.environ.get(launcher.rank) for launcher in _LAUNCHERS)


def find_seat(
    address: str | None, rank: object, size: object, environ: Mapping[str, str] = os.environ
) -> Seat:
    launcher = next((each for each in _LAUNCHERS if environ.get(each.rank)), _LAUNCHERS[0])
    numbers = []
    for name, given, variable in (("rank", rank, launcher.rank), ("size", size, launcher.size)):
        if given is None and not environ.get(variable):
            raise ConfigError(
                f"a group needs its {name}: give it, set {variable}, or start with torchrun, mpirun or srun"
            )
        numbers.append(_number(variable, environ[variable]) if given is None else _number(name, given))
    rank, size = numbers
    if not 1 <= size <= _core.Mesh.MAX_MEMBERS:
        raise ConfigError(f"size={size} is out of range: use 1 to {_core.Mesh.MAX_MEMBERS}")
    if not 0 <= rank < size:
        raise ConfigError(f"rank={rank} is out of range: a group of {size} has the ranks 0 to {size - 1}")
    if address is None and size == 1:
        return Seat(Address("127.0.0.1", 0), 0, 1)
    where = _address(launcher, size, environ) if address is None else parse(address)
    if where.is_ib:
        raise ConfigError(
            f"a group cannot meet at {where}: give rank 0's IP address or name, and verbs is still used"
        )
    if not where.port and size > 1:
        raise ConfigError(f"a group cannot meet at {where}: the other ranks must know rank 0's port")
    return Seat(where, rank, size)
