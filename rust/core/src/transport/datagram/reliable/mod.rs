//! A reliable byte stream in each direction, over datagrams. No I/O and no clock: time is passed in.
//!
//! Acks name packet numbers, which never repeat, and data carries stream offsets. So a resend can be cut
//! again for a smaller MTU, and every ack measures a round trip.

pub mod blocks;
mod congestion;
pub mod mtu;
mod path;
mod queue;
mod ranges;
mod rate_limit;
mod receiver;
mod rtt;
mod sender;
#[cfg(test)]
mod tests;

use self::blocks::BlockPool;
pub use self::path::Path;
pub use self::receiver::Receiver;
pub use self::sender::Sender;
use crate::counters::counters;
use crate::transport::datagram::sealing::Protection;
use crate::transport::datagram::wire::{self, Ack, DATA_HEADER, Data};
use crate::transport::protection::TAG;

counters! {
    ChannelStats {
        resends,
        lost_packets,
        tail_probes,
        duplicates,
        /// Packets that were dropped, to be sent again, because there was no memory to hold them.
        no_memory,
    }
}

/// A packet that no correct peer sends. It is counted and dropped.
#[derive(Debug)]
pub struct Malformed;

/// What the path and the device allow in one train.
#[derive(Clone, Copy)]
pub struct Shape {
    pub mtu: usize,
    pub max_packets: usize,
    /// Whether no other stream is ahead of this one in the line for the window.
    pub has_turn: bool,
    /// The bytes that follow the payload of each packet.
    pub trailer: usize,
}

/// How a packet is made proof against damage.
pub enum Integrity<'a> {
    /// The device sees to it.
    Device,
    Checksum,
    Sealed(&'a mut Protection),
}

impl Integrity<'_> {
    #[inline]
    pub fn trailer(&self) -> usize {
        if matches!(self, Self::Sealed(_)) { TAG } else { 0 }
    }

    /// For a packet that is complete but for that.
    #[inline]
    pub fn finish(&mut self, packet: &mut [u8]) {
        match self {
            Self::Device => {}
            Self::Checksum => wire::seal(packet),
            Self::Sealed(protection) => protection.seal(packet),
        }
    }
}

/// The next train, sized but not yet written.
pub struct Plan {
    offset: u64,
    payload: usize,
    ack: Option<Ack>,
    /// On the wire, headers included.
    pub len: usize,
    /// Of each packet but the last.
    pub segment: usize,
}

pub struct Channel {
    pub sender: Sender,
    pub receiver: Receiver,
    pub stats: ChannelStats,
}

impl Channel {
    /// The peer may be `capacity` bytes ahead of our reader, and is told of every `lag` bytes read.
    pub fn new(capacity: u64, lag: u64) -> Self {
        Self { sender: Sender::new(), receiver: Receiver::new(capacity, lag), stats: ChannelStats::default() }
    }

    pub fn on_data(
        &mut self,
        data: Data,
        payload: &[u8],
        now: u64,
        pool: &mut BlockPool,
    ) -> Result<(), Malformed> {
        if !payload.is_empty() && !pool.reserve(payload.len()) {
            self.stats.no_memory += 1;
            return Ok(());
        }
        let is_new = self.receiver.on_data(data, payload, now, pool)?;
        self.stats.duplicates += u64::from(!is_new);
        Ok(())
    }

    pub fn on_ack(
        &mut self,
        ack: &Ack,
        path: &mut Path,
        now: u64,
        pool: &mut BlockPool,
    ) -> Result<(), Malformed> {
        self.sender.on_ack(ack, path, now, pool, &mut self.stats)?;
        if ack.stop {
            self.receiver.hurry();
        }
        Ok(())
    }

    /// Marks `len` bytes as read. Returns whether the peer must now be told, which is done reliably because
    /// it may be waiting for just this credit.
    #[inline]
    pub fn consume(&mut self, len: u64, pool: &mut BlockPool) -> bool {
        let due = self.receiver.consume(len, pool);
        if due {
            self.sender.send_notice();
        }
        due
    }

    pub fn plan(&mut self, shape: Shape, budget: u32, path: &mut Path, now: u64) -> Option<Plan> {
        let shape = Shape { mtu: self.sender.packet_size(shape.mtu, path), ..shape };
        let (range, packets) = self.sender.next(shape, path, now)?;
        let with_ack = self.sender.notice_due() || self.receiver.owes_ack();
        let ack = with_ack.then(|| self.receiver.ack(budget, self.sender.stopping(), now));
        let overhead = DATA_HEADER + shape.trailer;
        let (ack_len, per_packet) = (ack.as_ref().map_or(0, Ack::size), shape.mtu - overhead);
        let payload = ((range.end - range.start) as usize).min(packets * per_packet - ack_len);
        let len = payload + ack_len + (payload + ack_len).div_ceil(per_packet).max(1) * overhead;
        Some(Plan { offset: range.start, payload, ack, len, segment: shape.mtu })
    }

    /// Writes the planned train to `buffer`, which has its length.
    pub fn write(
        &mut self,
        plan: Plan,
        buffer: &mut [u8],
        id: u64,
        integrity: &mut Integrity,
        path: &mut Path,
        now: u64,
    ) {
        let (mut offset, mut ack) = (plan.offset, plan.ack.as_ref());
        let end = offset + plan.payload as u64;
        if ack.is_some() {
            self.receiver.acked();
        }
        for packet in buffer.chunks_mut(plan.segment) {
            let len = packet.len() - DATA_HEADER - integrity.trailer() - ack.map_or(0, Ack::size);
            let next = offset + len as u64;
            let data = self.sender.record(offset..next, next == end, path, now, &mut self.stats);
            let start = wire::write_data(packet, id, data, ack.take());
            if let Integrity::Checksum = integrity {
                wire::seal_with(packet, start, self.sender.queue.pieces(offset, len));
            } else {
                self.sender.queue.read_to_slice(offset, &mut packet[start..start + len]);
                integrity.finish(packet);
            }
            offset = next;
        }
        self.sender.sent(plan.offset..end, plan.len, path, now);
    }

    pub fn deadline(&self, path: &Path) -> u64 {
        self.sender.deadline(path).min(self.receiver.ack_at())
    }

    pub fn release(&mut self, pool: &mut BlockPool) {
        self.sender.abandon(pool);
        self.receiver.release(pool);
    }
}
