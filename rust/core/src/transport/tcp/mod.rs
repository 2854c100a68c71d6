//! Connections over TCP, with a socket each. The kernel resends, checks and paces; this adds acks, credit and
//! keepalives, because the promises are about the peer's library and not its kernel.
//!
//! From the bottom up: `frame` is the format, `inbound` and `outbound` are the two directions of a socket, `socket`
//! joins them, `link` is what a connection calls, `sockets` has all those of an endpoint, and `schedule` decides
//! which thread serves them. The library keeps reading whatever the program does, since credit bounds what can
//! arrive, so no ack or keepalive is ever stuck behind data.
//!
//! A `lane` is a socket that carries only the long messages of a connection over UDP.

mod frame;
mod inbound;
mod lane;
mod link;
mod outbound;
mod queue;
mod schedule;
mod socket;
mod sockets;

pub(crate) use self::lane::Pusher;
pub use self::lane::{Lane, LaneStats, Role};
pub(crate) use self::socket::Socket;
pub(crate) use self::sockets::Sockets;
pub use self::sockets::TcpStats;
