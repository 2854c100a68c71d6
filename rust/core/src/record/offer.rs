//! Bytes of a long message that the reader fetches over a lane: by RDMA from the writer's memory, or from a TCP socket.
//!
//! The writer adds an `Offer` and a `Mark`, and waits. The reader answers with its position in the stream,
//! which travels reliably anyway: past the mark if it has the bytes, and before the mark if it declines, so
//! that they follow as parts. An offer never holds a message's last byte, so the commit point stays a `Part`,
//! and bytes fetched from a withdrawn message are dropped like any others.
#![allow(unsafe_code)]

/// Below this, a round trip and two registrations cost more than a copy.
pub const LEAST_OFFER: usize = super::PART;
/// Bounds the memory that one step pins, and what a declined offer wastes.
pub const MOST_OFFER: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    pub len: usize,
    /// In the writer's memory, or in the socket's stream.
    pub address: u64,
    /// That of the memory, or the low bits of the number of the first sealed chunk.
    pub key: u32,
    /// Names the writer's queue pair, or the socket.
    pub lane: u32,
}

impl Offer {
    pub(super) const PAYLOAD: usize = 16;

    pub(super) fn payload(&self) -> [u8; Self::PAYLOAD] {
        (u128::from(self.address) | u128::from(self.key) << 64 | u128::from(self.lane) << 96).to_le_bytes()
    }

    pub(super) fn parse(len: usize, payload: [u8; Self::PAYLOAD]) -> Self {
        let bits = u128::from_le_bytes(payload);
        Self { len, address: bits as u64, key: (bits >> 64) as u32, lane: (bits >> 96) as u32 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fetched {
    /// The connection's signal will tell of a change.
    Waiting,
    /// It got on, and has more to do at once.
    Some,
    All,
    Failed,
}

/// The transfer of one offer. Once it is dropped, nothing writes to its destination.
///
/// # Safety
/// After `Fetched::All`, every byte of the destination has been written.
pub unsafe trait Fetch: Send {
    /// Never waits.
    ///
    /// # Safety
    /// `to` has room for the offer, is the same in every step, and is left alone until `self` is dropped.
    unsafe fn step(&mut self, to: *mut u8) -> Fetched;
}
