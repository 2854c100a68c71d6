//! The data path of burstwire. It knows nothing of Python.
//!
//! From the bottom up: [`sys`] makes the Linux calls, [`wake`] waits, `record` cuts messages into records,
//! [`transport`] carries those, and a [`connection`] joins one link to a queue of
//! [`operation`]s in each direction. `progress` is the thread that moves what no caller does.

pub mod aligned;
mod budget;
pub mod buffer;
pub mod connection;
mod counters;
pub mod endpoint;
pub mod error;
pub mod frames;
pub mod operation;
mod progress;
mod record;
pub mod selector;
pub mod sys;
pub mod transport;
pub mod wake;

pub use error::{Error, Result};
pub use record::{Framed, PART, Stash, Supply, Target};

/// Chooses the copy and the checksum now. At first use, a `fork` could leave the child waiting for that choice.
pub fn detect_processor() {
    transport::datagram::checksum::detect_processor();
    sys::copy::detect_processor();
}
