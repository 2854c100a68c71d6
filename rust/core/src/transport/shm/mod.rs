//! Connections between processes of one host: a ring each way in a sealed, nameless file.
//!
//! The peer can write anything there at any time. So nothing read from shared memory is trusted or read twice.
#![allow(unsafe_code)]

pub mod board;
mod host;
mod life;
mod mailbox;
#[cfg(all(test, feature = "loom"))]
mod models;
mod peer;
mod ready;
#[cfg_attr(all(test, feature = "loom"), path = "models/region.rs")]
mod region;
mod ring;
mod segment;
mod setup;
mod strategy;

pub use self::host::Host;
pub(crate) use self::ring::{Consumer, Producer};
pub(crate) use self::segment::{Segment, State};
