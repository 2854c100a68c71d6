//! Things that move datagrams, all shaped like a UD queue pair.

pub mod scripted;
pub mod sim;
pub mod ud;
pub mod udp;

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::Arc;

use crate::sys::memory::Mapping;
use crate::transport::datagram::fragment::{Fragment, GRH, Span};
use crate::transport::datagram::send_ring::{Completion, Request};

/// All that a device needs to reach a peer endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    /// `local` is the address that the peer dialled, on a socket that has several.
    Ip {
        remote: SocketAddr,
        local: Option<IpAddr>,
    },
    Ib(IbAddress),
    /// One TCP socket, which no device reaches. `socket` tells those to one `remote` apart.
    Tcp {
        remote: SocketAddr,
        socket: u64,
    },
}

/// A UD queue pair. On RoCE the LID is 0. Within an InfiniBand subnet the GID may be `::`, for unknown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct IbAddress {
    pub gid: Ipv6Addr,
    pub lid: u16,
    pub queue_pair: u32,
    pub service_level: u8,
    /// On InfiniBand, packets to it carry a routing header even within the subnet.
    pub needs_grh: bool,
}

impl Address {
    #[inline]
    pub fn host(&self) -> Option<IpAddr> {
        self.socket().map(|(host, _)| host)
    }

    #[inline]
    pub fn socket(&self) -> Option<(IpAddr, u16)> {
        if let Self::Ip { remote, .. } = self { Some((remote.ip(), remote.port())) } else { None }
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            // An interface's number means nothing on another host, where its name may.
            Self::Ip { remote: SocketAddr::V6(remote), .. } if remote.scope_id() != 0 => {
                match crate::sys::interface_name(remote.scope_id()) {
                    Some(name) => write!(f, "[{}%{name}]:{}", remote.ip(), remote.port()),
                    None => remote.fmt(f),
                }
            }
            Self::Ip { remote, .. } => remote.fmt(f),
            Self::Tcp { remote, .. } => Self::Ip { remote, local: None }.fmt(f),
            Self::Ib(IbAddress { gid, lid, queue_pair, .. }) => {
                let lid = if lid == 0 { String::new() } else { format!("{lid}@") };
                match gid.to_canonical() {
                    IpAddr::V4(gid) => write!(f, "ib://{lid}{gid}:{queue_pair}"),
                    IpAddr::V6(gid) => write!(f, "ib://{lid}[{gid}]:{queue_pair}"),
                }
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct DeviceLimits {
    /// The deepest send queue that it can have.
    pub max_requests: u32,
    pub max_inline: usize,
    pub max_datagram: usize,
    /// One post may carry this many bytes, in this many datagrams.
    pub max_train: usize,
    pub max_segments: usize,
    /// How many posts of `max_train` bytes are worth having under way.
    pub send_trains: usize,
    pub receive_buffers: usize,
    pub max_receive: usize,
    /// The bytes that can wait to be polled before any is dropped.
    pub receive_capacity: usize,
    /// Whether packets need our CRC32C.
    pub needs_checksum: bool,
}

/// Datagrams to send, `segment` bytes each but for the last.
#[derive(Clone, Copy)]
pub struct Transmit {
    /// Stays valid and unchanged until a completion covers the request.
    pub data: Span,
    pub segment: usize,
    pub to: Address,
}

/// Datagrams from one sender, `segment` bytes each but for the last. They start at offset `GRH`.
pub struct Received {
    pub fragment: Fragment,
    pub len: usize,
    pub segment: usize,
    pub from: Address,
}

impl Received {
    pub fn datagrams(&mut self) -> impl Iterator<Item = &mut [u8]> {
        self.fragment.bytes_mut()[GRH..GRH + self.len].chunks_mut(self.segment.max(1))
    }
}

#[derive(Debug)]
pub enum Fault {
    /// A packet failed here or came back from the network. `quoted` is its start.
    Undelivered { to: Address, errno: i32, quoted: Vec<u8>, owner: u64 },
    /// The device carries nothing any more.
    Down(String),
}

/// A datagram that a device kept back while it looked for the way, and that can now be posted again.
pub struct Postponed {
    pub to: Address,
    pub datagram: Vec<u8>,
}

pub trait Device: Send {
    fn name(&self) -> &'static str;
    fn limits(&self) -> DeviceLimits;
    fn local_address(&self) -> Address;
    fn reaches(&self, address: &Address) -> bool;

    /// Prepares a slab of fragments for use, and returns the key that their spans will carry.
    fn register(&mut self, _slab: &Arc<Mapping>) -> io::Result<u32> {
        Ok(0)
    }

    /// Queues a send. `None` sends nothing, but completes like any other request.
    fn post_send(&mut self, request: Request, transmit: Option<Transmit>) -> io::Result<()>;
    fn post_recv(&mut self, fragment: Fragment);
    /// Starts what the posts have queued.
    fn doorbell(&mut self);
    /// Whether `doorbell` had to leave something for a later call.
    fn backlogged(&self) -> bool {
        false
    }

    /// How much of `send_capacity` is taken. It may cost a system call.
    fn unsent_bytes(&self) -> usize {
        0
    }
    /// The most that the system holds of datagrams that have not left, for all destinations together.
    fn send_capacity(&self) -> usize {
        usize::MAX
    }

    fn poll_send(&mut self) -> Option<Completion>;
    /// Adds a bounded batch of arrivals. News from the network comes after all that arrived before it.
    fn poll_recv(&mut self, arrivals: &mut Vec<Received>, faults: &mut Vec<Fault>);

    /// A handshake with `to` is under way, so what the device remembers of the way there may be out of date.
    fn renew_route(&mut self, _to: &Address) {}

    fn take_postponed(&mut self) -> Option<Postponed> {
        None
    }

    /// Readable when there is something to poll, once `arm` has been called.
    fn descriptor(&self) -> Option<RawFd>;
    /// Comes before a sleep on the descriptor, and is followed by one more poll.
    fn arm(&mut self) {}
    /// Whether an arrival can leave the descriptor unreadable, unless `arm` comes before every sleep.
    fn needs_arming(&self) -> bool {
        false
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }
}
