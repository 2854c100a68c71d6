//! Long messages by RDMA reads, over an RC queue pair beside the connection's datagram stream.
#![allow(unsafe_code)]

mod lane;
mod link;
mod offers;
mod pinned;

pub use burstwire_verbs::{Mtu, RcOffer, RcTimers};

pub(crate) use self::link::Lender;
pub use self::offers::Rdma;
