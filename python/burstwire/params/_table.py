"""The table of parameters. The parser, the registry and the documentation's test all read it."""

from typing import Literal, NamedTuple

from burstwire.params._units import GIB, MIB, TIB, Unit


class OlderName(NamedTuple):
    """An environment variable of DAPL or Portals."""

    variable: str
    #: The unit of a bare number there, if it is not the parameter's own.
    unit: Unit | None = None


class Parameter(NamedTuple):
    name: str
    minimum: int | float
    default: int | float | str
    maximum: int | float
    unit: Unit | Literal["text"]
    help: str
    older_names: tuple[OlderName, ...] = ()

    @property
    def variable(self) -> str:
        return f"BURSTWIRE_{self.name.upper()}"


# fmt: off
TABLE = (
    Parameter("max_message_size", 1, 16 * GIB, TIB, "bytes",
              "The longest message. A connection uses the smaller of its two ends' values."),
    Parameter("window", 4096, 4 * MIB, GIB, "bytes",
              "Unread bytes that a connection holds before `send` waits for the reader."),
    Parameter("peer_timeout", 0.01, 10.0, 86400.0, "seconds",
              "Silence after which a peer counts as dead."),
    Parameter("spin_time", 0.0, 100e-6, 1.0, "seconds",
              "How long a waiting call polls before it sleeps."),
    Parameter("mtu", 256, 65507, 65507, "bytes",
              "Upper bound on the probed datagram size."),
    Parameter("socket_buffer", 4096, 8 * MIB, GIB, "bytes",
              "Send and receive buffer to ask of the kernel for the UDP socket."),
    Parameter("backlog", 1, 4096, 1 << 20, "count",
              "Connections that may wait for `accept`."),
    Parameter("max_handshakes", 1, 16384, 1 << 20, "count",
              "Handshakes in progress on one endpoint."),
    Parameter("max_connections", 1, 32768, 65536, "count",
              "Open connections on one endpoint."),
    Parameter("reply_time", 0.001, 0.02, 60.0, "seconds",
              "First wait for the reply to a connection request.",
              (OlderName("DAPL_UCM_REP_TIME", "milliseconds"),)),
    Parameter("rtu_time", 0.001, 0.02, 60.0, "seconds",
              "First wait for the ready-to-use message that follows a reply.",
              (OlderName("DAPL_UCM_RTU_TIME", "milliseconds"),)),
    Parameter("retries", 0, 20, 1000, "count",
              "How often a handshake message is sent again.",
              (OlderName("DAPL_UCM_RETRY"),)),
    Parameter("backoff_cap", 0.001, 1.0, 60.0, "seconds",
              "The wait between retries doubles up to this, before jitter."),
    Parameter("tx_burst", 1, 50, 65535, "count",
              "Sends for each signalled completion.",
              (OlderName("DAPL_UCM_TX_BURST"),)),
    Parameter("qp_size", 2, 500, 65536, "count",
              "Slots in the send ring, which holds one send fewer.",
              (OlderName("DAPL_UCM_QP_SIZE"),)),
    Parameter("cq_size", 1, 500, 1 << 20, "count",
              "Entries in the completion queue.",
              (OlderName("DAPL_UCM_CQ_SIZE"),)),
    Parameter("ib_device", 0, "", 0, "text",
              "The RDMA device, such as `mlx5_0`. Empty chooses one."),
    Parameter("ib_port", 0, 0, 255, "count",
              "The device's port. 0 chooses one."),
    Parameter("gid_index", -1, -1, 255, "count",
              "The entry of the port's GID table. -1 chooses one."),
    Parameter("ib_mtu", 256, 4096, 4096, "bytes",
              "Upper bound on the MTU of verbs only: 256, 512, 1024, 2048 or 4096.",
              (OlderName("DAPL_IB_MTU"),)),
    Parameter("max_inline", 0, 128, 4096, "bytes",
              "The longest send that is copied into its work request.",
              (OlderName("DAPL_MAX_INLINE"),)),
    Parameter("max_transfer_size", 4096, 4 * GIB, 4 * GIB, "bytes",
              "The longest RDMA operation. Longer messages are split.",
              (OlderName("PTL_LIM_MAX_MSG_SIZE"),)),
    Parameter("max_rc_pairs", 0, 64, 4096, "count",
              "RC queue pairs on one endpoint."),
    Parameter("ack_timer", 0, 16, 31, "count",
              "RC ack timeout, as n in 4.096 us * 2^n. The device's own ack delay is a floor.",
              (OlderName("DAPL_ACK_TIMER"),)),
    Parameter("ack_retry", 0, 7, 7, "count",
              "RC resends after an ack timeout.",
              (OlderName("DAPL_ACK_RETRY"),)),
    Parameter("rnr_timer", 0, 12, 31, "count",
              "RC receiver-not-ready delay, as InfiniBand's code: 12 is 0.64 ms.",
              (OlderName("DAPL_RNR_TIMER"),)),
    Parameter("rnr_retry", 0, 7, 7, "count",
              "RC resends after receiver-not-ready. 7 is endless.",
              (OlderName("DAPL_RNR_RETRY"),)),
    Parameter("hop_limit", 0, 64, 255, "count",
              "Hop limit in the global routing header.",
              (OlderName("DAPL_HOP_LIMIT"),)),
    Parameter("tclass", 0, 0, 255, "count",
              "Traffic class in the global routing header.",
              (OlderName("DAPL_TCLASS"),)),
    Parameter("read_ahead", 0, GIB, TIB, "bytes",
              "Bytes of messages longer than `window` that an endpoint takes in unasked. 0 turns that off."),
    Parameter("pkey", 0, 0, 0xFFFF, "count",
              "The partition key, such as `0x8001`. Its top bit is ignored. 0 chooses one."),
    Parameter("service_level", -1, -1, 15, "count",
              "The service level, which on RoCE is the VLAN priority. -1 takes the path's, or else 0."),
)
# fmt: on

PARAMETERS = {parameter.name: parameter for parameter in TABLE}


class Limits(NamedTuple):
    """A value for each parameter, as in `connection.limits`. Times are in seconds and sizes in bytes.

    To set one, give it as a keyword to `listen`, `connect` or `Endpoint`, or set `BURSTWIRE_<NAME>`.
    """

    max_message_size: int
    window: int
    peer_timeout: float
    spin_time: float
    mtu: int
    socket_buffer: int
    backlog: int
    max_handshakes: int
    max_connections: int
    reply_time: float
    rtu_time: float
    retries: int
    backoff_cap: float
    tx_burst: int
    qp_size: int
    cq_size: int
    ib_device: str
    ib_port: int
    gid_index: int
    ib_mtu: int
    max_inline: int
    max_transfer_size: int
    max_rc_pairs: int
    ack_timer: int
    ack_retry: int
    rnr_timer: int
    rnr_retry: int
    hop_limit: int
    tclass: int
    # Later parameters come last and have defaults, so that code which builds the tuple keeps working.
    read_ahead: int = GIB
    pkey: int = 0
    service_level: int = -1


# A pickle names the class by its module, so this must be the public one, which never moves.
Limits.__module__ = "burstwire.params"
for _parameter in TABLE:
    getattr(Limits, _parameter.name).__doc__ = _parameter.help
