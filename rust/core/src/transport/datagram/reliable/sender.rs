//! The sending half of a stream: what to send next, what was lost, and when to probe.

use std::collections::VecDeque;
use std::ops::Range;

use super::blocks::BlockPool;
use super::congestion::Congestion;
use super::queue::ByteQueue;
use super::ranges::Ranges;
use super::rtt::Rtt;
use super::{ChannelStats, Malformed, Shape};
use crate::sys::time::{MICROSECOND, MILLISECOND, NEVER};
use crate::transport::datagram::wire::{Ack, DATA_HEADER, Data};

/// A packet is lost once one this much newer has been acknowledged.
const REORDERING: u64 = 3;
/// A short packet takes about this much of the receiver's socket buffer.
const LEAST_CHARGE: u64 = 512;
/// Until the receiver has named its budget.
const INITIAL_BUDGET: u64 = 32 << 10;
/// Probes, and packets to a receiver that is short of room, are cut to this even where the MTU is larger.
const SMALL_PACKET: usize = 1472;
const MAX_PTO: u64 = 250 * MILLISECOND;
/// A path that drops large packets is a black hole. A loss scores 1 as evidence of that, and a probe timeout
/// (PTO) scores more. At the threshold, the MTU is checked.
const BLACK_HOLE_SCORE_PER_PTO: u32 = 4;
const BLACK_HOLE_THRESHOLD: u32 = 8;

struct Sent {
    offset: u64,
    at: u64,
    len: u32,
    notice: bool,
    /// Acknowledged or lost.
    settled: bool,
}

impl Sent {
    fn charge(&self) -> u64 {
        LEAST_CHARGE.max(self.len.into())
    }
}

pub struct Sender {
    pub queue: ByteQueue,
    pub written: u64,
    /// The first byte that has never been sent.
    fresh: u64,
    /// As the peer last reported them.
    pub delivered: u64,
    pub consumed: u64,
    budget: u64,
    resend: Ranges,
    /// Every packet from `first_number` on.
    flight: VecDeque<Sent>,
    first_number: u64,
    /// One past the newest packet acknowledged.
    acked_next: u64,
    in_flight: u64,
    /// Bytes sent since the last request for an ack at once.
    unrequested: u64,
    last_sent_at: u64,
    /// Probe timeouts since the last ack that told us anything new.
    pub pto_count: u32,
    probe_due: bool,
    black_hole_score: u32,
    /// The longest payload that has gone missing. Only the arrival of one as long clears the score.
    longest_lost: u32,
    /// Time spent in timeouts since the stream last advanced. It counts only while we run.
    pub stalled_for: u64,
    /// A notice is a packet whose ack block must get through: it carries credit, or says that we stop reading.
    notice_due: bool,
    stop_from: Option<u64>,
    pub stop_confirmed: bool,
    /// The peer reads no more, so our data is dropped and only notices still go.
    pub abandoned: bool,
    pub rtt: Rtt,
    congestion: Congestion,
}

impl Sender {
    pub fn new() -> Self {
        Self {
            queue: ByteQueue::default(),
            written: 0,
            fresh: 0,
            delivered: 0,
            consumed: 0,
            budget: INITIAL_BUDGET,
            resend: Ranges::default(),
            flight: VecDeque::new(),
            first_number: 0,
            acked_next: 0,
            in_flight: 0,
            unrequested: 0,
            last_sent_at: 0,
            pto_count: 0,
            probe_due: false,
            black_hole_score: 0,
            longest_lost: 0,
            stalled_for: 0,
            notice_due: false,
            stop_from: None,
            stop_confirmed: false,
            abandoned: false,
            rtt: Rtt::default(),
            congestion: Congestion::new(),
        }
    }

    fn next_number(&self) -> u64 {
        self.first_number + self.flight.len() as u64
    }

    pub fn window(&self) -> u64 {
        self.congestion.cwnd().min(self.budget)
    }

    pub fn send_notice(&mut self) {
        self.notice_due = true;
    }

    pub(super) fn notice_due(&self) -> bool {
        self.notice_due
    }

    /// Starts telling the peer that we read no more.
    pub fn stop(&mut self) {
        self.stop_from = Some(self.next_number());
        self.send_notice();
    }

    pub fn stopping(&self) -> bool {
        self.stop_from.is_some()
    }

    pub fn abandon(&mut self, pool: &mut BlockPool) {
        self.abandoned = true;
        self.queue.release(self.written, true, pool);
    }

    fn waiting(&self) -> Range<u64> {
        if self.abandoned {
            self.fresh..self.fresh
        } else {
            self.resend.first().unwrap_or(self.fresh..self.written)
        }
    }

    fn has_room(&self) -> bool {
        self.in_flight == 0 || self.in_flight + self.congestion.mtu <= self.window()
    }

    /// The packet size to use now.
    pub(super) fn packet_size(&self, mtu: usize) -> usize {
        mtu.min(if self.probe_due { 0 } else { self.budget as usize / 2 }.max(SMALL_PACKET))
    }

    /// The bytes to send next and the most packets to spend on them. An empty range is a bare notice.
    pub(super) fn next(&mut self, shape: Shape, now: u64) -> Option<(Range<u64>, usize)> {
        self.congestion.mtu = shape.mtu as u64;
        let waiting = self.waiting();
        if !waiting.is_empty() && (self.probe_due || (self.has_room() && now >= self.congestion.next_send)) {
            let room = self.window().saturating_sub(self.in_flight) as usize;
            return Some((
                waiting,
                (room / shape.mtu.max(LEAST_CHARGE as usize)).clamp(1, shape.max_packets),
            ));
        }
        self.notice_due.then_some((self.fresh..self.fresh, 1))
    }

    /// Notes one packet as sent, and returns its header.
    #[inline]
    pub(super) fn record(
        &mut self,
        offset: u64,
        len: usize,
        last: bool,
        now: u64,
        stats: &mut ChannelStats,
    ) -> Data {
        let (number, behind) = (self.next_number(), self.flight.len().try_into().unwrap_or(u16::MAX));
        let sent = Sent {
            offset,
            at: now,
            len: len as u32,
            notice: std::mem::take(&mut self.notice_due),
            settled: false,
        };
        let is_resend = offset < self.fresh;
        stats.resends += u64::from(is_resend);
        self.unrequested = if self.in_flight == 0 { 0 } else { self.unrequested } + sent.charge();
        self.in_flight += sent.charge();
        self.flight.push_back(sent);
        let pressed = || self.unrequested >= self.window() / 4 || !self.has_room();
        let ack_now = last && (is_resend || self.probe_due || pressed());
        if ack_now {
            self.unrequested = 0;
        }
        Data { number, behind, offset, ack_now }
    }

    pub(super) fn sent(&mut self, range: Range<u64>, wire_len: usize, now: u64) {
        if !range.is_empty() {
            self.resend.trim(range.end);
            self.fresh = self.fresh.max(range.end);
            self.congestion.on_sent(wire_len as u64, now, &self.rtt);
        }
        // Notices alone must not put off the probe for data that has gone unanswered.
        if !range.is_empty() || self.probe_due || self.flight.len() == 1 {
            self.last_sent_at = now;
        }
        self.probe_due = false;
    }

    pub(super) fn on_ack(
        &mut self,
        ack: &Ack,
        now: u64,
        pool: &mut BlockPool,
        stats: &mut ChannelStats,
    ) -> Result<(), Malformed> {
        if ack.next > self.next_number() || ack.delivered > self.fresh || ack.consumed > ack.delivered {
            return Err(Malformed);
        }
        self.consumed = self.consumed.max(ack.consumed);
        self.budget = ack.budget.into();
        let advanced = ack.delivered > self.delivered;
        if advanced {
            self.delivered = ack.delivered;
            self.resend.trim(self.delivered);
            if !self.abandoned {
                self.queue.release(self.delivered, self.delivered == self.written, pool);
            }
        }
        if advanced || self.delivered == self.fresh {
            self.stalled_for = 0;
        }
        if ack.stop && !self.abandoned {
            self.abandon(pool);
        }
        self.settle_acked(ack, now);
        self.settle_lost(now, stats);
        Ok(())
    }

    fn settle_acked(&mut self, ack: &Ack, now: u64) {
        let in_flight = self.in_flight;
        for run in ack.packets() {
            for number in run.start.max(self.first_number)..run.end {
                let sent = &mut self.flight[(number - self.first_number) as usize];
                if std::mem::replace(&mut sent.settled, true) {
                    continue;
                }
                self.in_flight -= sent.charge();
                if sent.len >= self.longest_lost {
                    (self.black_hole_score, self.longest_lost) = (0, 0);
                }
                self.stop_confirmed |= sent.notice && self.stop_from.is_some_and(|from| number >= from);
                if number + 1 == ack.next && ack.delay_us != u16::MAX {
                    self.rtt.sample(now.saturating_sub(sent.at), u64::from(ack.delay_us) * MICROSECOND);
                }
            }
        }
        self.acked_next = self.acked_next.max(ack.next);
        if self.in_flight < in_flight {
            self.pto_count = 0;
            self.congestion.on_acked(in_flight - self.in_flight, in_flight, &self.rtt);
        }
    }

    /// When the oldest packet counts as lost, if a newer one has been acknowledged.
    fn loss_deadline(&self) -> Option<u64> {
        let oldest = self.flight.front().filter(|_| self.first_number < self.acked_next)?;
        Some(if self.first_number + REORDERING < self.acked_next {
            0
        } else {
            oldest.at + self.rtt.reordering_window()
        })
    }

    fn settle_lost(&mut self, now: u64, stats: &mut ChannelStats) {
        let mut any = false;
        while let Some(sent) = self.flight.front() {
            if !sent.settled {
                if self.loss_deadline().is_none_or(|deadline| now < deadline) {
                    break;
                }
                any = true;
                stats.lost_packets += 1;
                self.in_flight -= sent.charge();
                self.notice_due |= sent.notice;
                self.longest_lost = self.longest_lost.max(sent.len);
                let missing = sent.offset.max(self.delivered)..sent.offset + u64::from(sent.len);
                if !missing.is_empty() {
                    self.resend.insert(missing);
                    self.congestion.on_lost(sent.charge(), self.first_number, self.next_number(), &self.rtt);
                }
            }
            self.flight.pop_front();
            self.first_number += 1;
        }
        self.black_hole_score += u32::from(any);
    }

    fn pto(&self) -> u64 {
        let base = self.rtt.pto();
        (base << (self.pto_count * 2 / 3).min(16)).min(MAX_PTO.max(base))
    }

    fn pto_deadline(&self) -> u64 {
        let owed = !self.flight.is_empty() || (self.delivered < self.fresh && !self.abandoned);
        if owed && !self.probe_due { self.last_sent_at + self.pto() } else { NEVER }
    }

    pub fn deadline(&self) -> u64 {
        let paced = !self.waiting().is_empty() && self.has_room() && self.congestion.next_send > 0;
        let send_at = if paced { self.congestion.next_send } else { NEVER };
        self.loss_deadline().unwrap_or_else(|| self.pto_deadline()).min(send_at)
    }

    pub fn on_timer(&mut self, now: u64, stats: &mut ChannelStats) {
        self.settle_lost(now, stats);
        if now >= self.pto_deadline() {
            stats.tail_probes += 1;
            self.longest_lost = self.longest_lost.max(self.flight.front().map_or(0, |oldest| oldest.len));
            self.stalled_for += self.pto();
            (self.pto_count, self.black_hole_score, self.probe_due) =
                (self.pto_count + 1, self.black_hole_score + BLACK_HOLE_SCORE_PER_PTO, true);
            // The probe carries the bytes that the reader is waiting for. Its ack shows what else is missing.
            let gap = self.delivered
                ..self
                    .fresh
                    .min(self.delivered + self.congestion.mtu.min(SMALL_PACKET as u64) - DATA_HEADER as u64);
            if gap.is_empty() || self.abandoned {
                self.send_notice();
            } else {
                self.resend.insert(gap);
            }
        }
        if self.flight.is_empty() {
            self.flight.shrink_to(4);
            self.queue.shrink();
        }
    }

    /// Whether the stream has stood still for long enough that the path should be checked. Asking resets it.
    pub fn suspects_black_hole(&mut self) -> bool {
        let suspects = self.black_hole_score >= BLACK_HOLE_THRESHOLD;
        if suspects {
            (self.black_hole_score, self.longest_lost) = (0, 0);
        }
        suspects
    }
}
