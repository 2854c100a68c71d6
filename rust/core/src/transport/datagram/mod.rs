//! Reliable streams over datagrams.
//!
//! From the bottom up: a [`device`] moves datagrams, [`send_ring`] and [`completion`] feed it, `reliable` makes
//! byte streams of them, [`engine`] runs all the streams of an endpoint, and `hub` decides which thread runs that.

pub(crate) mod checksum;
pub mod completion;
pub mod device;
pub mod engine;
pub mod fragment;
pub(crate) mod hub;
pub(crate) mod link;
mod reliable;
pub mod sealing;
pub mod send_ring;
pub mod wire;

pub(crate) use self::link::Link;
