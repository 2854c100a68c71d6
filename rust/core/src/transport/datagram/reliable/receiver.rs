//! The receiving half of a stream: reassembly, and what and when to acknowledge.

use super::Malformed;
use super::blocks::BlockPool;
use super::queue::ByteQueue;
use super::ranges::Ranges;
use crate::sys::time::{MICROSECOND, NEVER};
use crate::transport::datagram::wire::{Ack, Data, MAX_RANGES};

/// How long an ack waits for a reply to ride on.
const ACK_DELAY: u64 = 100 * MICROSECOND;
/// A stream's first packets are acknowledged before the program sees them, as in TCP's quick-ack mode. A short-lived
/// process may take one message and end without another word.
const QUICK_ACKS: u64 = 4;
/// Packets that would open more gaps than this are dropped unacknowledged, as if lost.
const MAX_GAPS: usize = 4096;

pub struct Receiver {
    pub queue: ByteQueue,
    /// Everything below this has arrived.
    pub delivered: u64,
    pub consumed: u64,
    /// The last value of `consumed` that was sent reliably.
    announced: u64,
    /// What has arrived beyond `delivered`.
    out_of_order: Ranges,
    numbers: Ranges,
    next_number: u64,
    newest_at: u64,
    ack_at: u64,
    capacity: u64,
    lag: u64,
}

impl Receiver {
    pub fn new(capacity: u64, lag: u64) -> Self {
        Self {
            queue: ByteQueue::default(),
            delivered: 0,
            consumed: 0,
            announced: 0,
            out_of_order: Ranges::default(),
            numbers: Ranges::default(),
            next_number: 0,
            newest_at: 0,
            ack_at: NEVER,
            capacity,
            lag,
        }
    }

    /// Returns `false` if all of the payload had been delivered before.
    #[inline]
    pub fn on_data(
        &mut self,
        data: Data,
        payload: &[u8],
        now: u64,
        pool: &mut BlockPool,
    ) -> Result<bool, Malformed> {
        let end = data.offset.checked_add(payload.len() as u64).ok_or(Malformed)?;
        if end > self.consumed + self.capacity || data.number == u64::MAX {
            return Err(Malformed);
        }
        let start = data.offset.max(self.delivered);
        if start < end {
            if start > self.delivered && self.out_of_order.runs().len() >= MAX_GAPS {
                return Ok(true);
            }
            self.queue.write(start, &payload[(start - data.offset) as usize..], pool);
            self.extend(start, end);
        }
        let urgent = data.ack_now || data.number != self.next_number || data.number < QUICK_ACKS;
        self.ack_at = if urgent { 0 } else { self.ack_at.min(now + ACK_DELAY) };
        self.note_number(data, now);
        Ok(start < end || payload.is_empty())
    }

    #[inline]
    fn extend(&mut self, start: u64, end: u64) {
        if start > self.delivered {
            return self.out_of_order.insert(start..end);
        }
        self.delivered = end;
        while let Some(run) = self.out_of_order.pop_reaching(self.delivered) {
            self.delivered = self.delivered.max(run.end);
        }
    }

    #[inline]
    fn note_number(&mut self, data: Data, now: u64) {
        self.numbers.insert(data.number..data.number + 1);
        if data.number >= self.next_number {
            (self.next_number, self.newest_at) = (data.number + 1, now);
        }
        if self.numbers.runs().len() > 1 && data.behind != u16::MAX {
            self.numbers.trim(data.number.saturating_sub(data.behind.into()));
        }
        if self.numbers.runs().len() > MAX_RANGES {
            self.numbers.pop_reaching(u64::MAX);
        }
    }

    #[inline]
    pub(super) fn consume(&mut self, len: u64, pool: &mut BlockPool) -> bool {
        self.consumed += len;
        let drained = self.consumed == self.delivered && self.out_of_order.first().is_none();
        self.queue.release(self.consumed, drained, pool);
        let due = self.consumed - self.announced >= self.lag;
        if due {
            self.announced = self.consumed;
        }
        due
    }

    pub fn ack(&self, budget: u32, stop: bool, now: u64) -> Ack {
        let (delivered, consumed, next) = (self.delivered, self.consumed, self.next_number);
        let delay_us = (now.saturating_sub(self.newest_at) / MICROSECOND).try_into().unwrap_or(u16::MAX);
        let mut ack = Ack { delivered, consumed, budget, delay_us, stop, next, ..Ack::default() };
        for (run, slot) in self.numbers.runs().rev().zip(&mut ack.runs) {
            let Ok(below) = u32::try_from(next - run.end) else { break };
            *slot = (below, u32::try_from(run.end - run.start).unwrap_or(u32::MAX));
            ack.run_count += 1;
        }
        ack
    }

    pub fn acked(&mut self) {
        self.ack_at = NEVER;
    }

    /// Makes an ack that is owed due at once.
    pub fn hurry(&mut self) {
        if self.owes_ack() {
            self.ack_at = 0;
        }
    }

    pub fn owes_ack(&self) -> bool {
        self.ack_at != NEVER
    }

    pub fn ack_at(&self) -> u64 {
        self.ack_at
    }

    pub(super) fn release(&mut self, pool: &mut BlockPool) {
        self.queue.release(self.delivered, true, pool);
    }
}
