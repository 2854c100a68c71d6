//! Small wrappers over libibverbs, which is loaded at run time: nothing of it is needed to build.
//!
//! Every object keeps alive what it was made from, so they may be dropped in any order. In a forked
//! child, dropping does nothing, because the kernel's objects are still the parent's. Only the calls
//! that lend memory to the device are `unsafe`.
//!
//! ```no_run
//! use burstwire_verbs::*;
//!
//! let context = Context::open(&choose(&Wanted::default())?)?;
//! let domain = ProtectionDomain::new(&context)?;
//! let channel = CompletionChannel::new(&context)?;
//! let sent = CompletionQueue::new(&context, 500, Some(&channel))?;
//! let received = CompletionQueue::new(&context, 500, Some(&channel))?;
//! let config = UdConfig { send_depth: 500, recv_depth: 500, max_inline: 128, qkey: 7 };
//! let pair = UdQueuePair::new(&domain, &sent, &received, &config)?;
//! println!("queue pair {} at {}", pair.number(), context.address());
//! # Ok::<(), Error>(())
//! ```

#![allow(unsafe_code, reason = "the whole crate is a foreign interface")]

mod address;
mod completion;
mod context;
mod error;
mod events;
#[cfg(test)]
mod headers;
mod library;
mod memory;
mod partition;
mod queue_pair;
mod rc;
mod select;
mod survey;
mod sys;
mod ud;

pub use address::{AddressHandle, GRH_LEN, PortAddress, Route};
pub use completion::{Completion, CompletionChannel, CompletionQueue, Failure};
pub use context::Context;
pub use error::{Error, ErrorKind, PostError, Result};
pub use events::{Event, Pending, Wakeup};
pub use library::{ForkProtection, fork_protection};
pub use memory::{Access, Buffer, MemoryRegion, ProtectionDomain, RemoteBuffer, memlock_limit, page_size};
pub use partition::Partition;
pub use rc::{RcConfig, RcOffer, RcQueuePair, RcTimers};
pub use select::{Choice, Wanted, select};
pub use survey::{
    DeviceInfo, DeviceLimits, GidEntry, GidKind, LinkLayer, Mtu, PortInfo, PortState, choose, devices,
};
pub use ud::{Datagram, Destination, SendRequest, UdConfig, UdLimits, UdQueuePair};
