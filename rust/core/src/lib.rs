//! The data path of burstwire. It knows nothing of Python.
//!
//! From the bottom up: [`device`] moves datagrams, [`ring`] and [`completion`] feed it, `reliable` makes
//! byte streams of them, and [`engine`] runs all the streams of an endpoint. [`shm`] is the other way to
//! move bytes. `framing` cuts messages into records on either, and [`connection`] adds the waiting.

mod checksum;
pub mod completion;
pub mod connection;
mod counters;
pub mod device;
pub mod endpoint;
pub mod engine;
pub mod error;
pub mod fragment;
mod framing;
pub mod poller;
mod progress;
mod reliable;
pub mod ring;
pub mod shm;
pub mod signal;
pub mod sys;
pub mod wait;
pub mod wire;

pub use error::{Error, Result};
pub use framing::{PART, Receiving, Sending, Target};

/// Chooses the copy and the checksum now. At first use, a `fork` could leave the child waiting for that choice.
pub fn detect_processor() {
    checksum::detect_processor();
    sys::copy::detect_processor();
}
