"""What `_core.rdma_survey` finds on this host. Limits have the names that `ibv_devinfo -v` gives them."""

from typing import TypedDict


class Gid(TypedDict):
    index: int
    gid: str
    kind: str
    #: Of the network interface behind it, or 0.
    interface_index: int


class Port(TypedDict):
    number: int
    state: str
    link_layer: str
    active_mtu: int
    max_mtu: int
    max_msg_sz: int
    lid: int
    sm_lid: int
    gids: list[Gid]


class Device(TypedDict):
    name: str
    #: Why it cannot be used. If there is a reason, the fields below are empty.
    problem: str | None
    guid: str
    firmware: str
    max_qp: int
    max_qp_wr: int
    max_cqe: int
    max_mr_size: int
    ports: list[Port]


class Chosen(TypedDict):
    device: str
    port: int
    gid_index: int


class Survey(TypedDict):
    library_loaded: bool
    devices: list[Device]
    chosen: Chosen | None
    #: Why nothing was chosen.
    problem: str | None
