//! The sending half of a stream: what to send next, what was lost, and when to probe.

use std::collections::VecDeque;
use std::ops::Range;

use super::blocks::BlockPool;
use super::path::{LEAST_CHARGE, Path, SMALL_PACKET};
use super::queue::ByteQueue;
use super::ranges::Ranges;
use super::{ChannelStats, Malformed, Shape};
use crate::sys::time::{MICROSECOND, MILLISECOND, NEVER};
use crate::transport::datagram::wire::{Ack, DATA_HEADER, Data, MIN_MTU};

/// A packet is lost once one this much newer has been acknowledged.
const REORDERING: u64 = 3;
/// A lone packet's probe waits for four round trips, up to this time. Requests and replies on a crowded core would
/// otherwise set the timer for each message, and each delay in scheduling would cost a probe.
const LONE_PTO: u64 = 4 * MILLISECOND;
/// A path that drops large packets is a black hole. A loss scores 1 as evidence of that, and a probe timeout
/// (PTO) scores more. At the threshold, the MTU is checked.
const BLACK_HOLE_SCORE_PER_PTO: u32 = 4;
const BLACK_HOLE_THRESHOLD: u32 = 8;

struct Sent {
    offset: u64,
    at: u64,
    len: u32,
    notice: bool,
    /// It went beside the window.
    express: bool,
    /// Acknowledged or lost.
    settled: bool,
}

impl Sent {
    fn charge(&self) -> u64 {
        LEAST_CHARGE.max(self.len.into())
    }

    /// Takes the packet out of flight. Returns `false` if that was done before.
    #[inline]
    fn settle(&mut self, path: &mut Path) -> bool {
        match (std::mem::replace(&mut self.settled, true), self.express) {
            (true, _) => return false,
            (false, true) => path.express -= 1,
            (false, false) => path.in_flight -= self.charge(),
        }
        true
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
    resend: Ranges,
    /// Every packet from `first_number` on.
    flight: VecDeque<Sent>,
    first_number: u64,
    /// One past the newest packet acknowledged.
    acked_next: u64,
    /// Bytes sent since the last request for an ack at once.
    unrequested: u64,
    last_sent_at: u64,
    /// Probe timeouts since the last ack that told us anything new.
    pub pto_count: u32,
    probe_due: bool,
    /// The span for which the path has put this stream's probe off.
    probe_deferred: Range<u64>,
    express_due: bool,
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
}

impl Sender {
    pub fn new() -> Self {
        Self {
            queue: ByteQueue::default(),
            written: 0,
            fresh: 0,
            delivered: 0,
            consumed: 0,
            resend: Ranges::default(),
            flight: VecDeque::new(),
            first_number: 0,
            acked_next: 0,
            unrequested: 0,
            last_sent_at: 0,
            pto_count: 0,
            probe_due: false,
            probe_deferred: 0..0,
            express_due: false,
            black_hole_score: 0,
            longest_lost: 0,
            stalled_for: 0,
            notice_due: false,
            stop_from: None,
            stop_confirmed: false,
            abandoned: false,
        }
    }

    fn next_number(&self) -> u64 {
        self.first_number + self.flight.len() as u64
    }

    /// Gives the path back what this stream has in flight. The stream sends nothing more.
    pub fn leave(&mut self, path: &mut Path) {
        for sent in &mut self.flight {
            sent.settle(path);
        }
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

    pub fn has_data(&self) -> bool {
        !self.waiting().is_empty()
    }

    /// The packet size to use now.
    pub(super) fn packet_size(&self, mtu: usize, path: &Path) -> usize {
        mtu.min(if self.probe_due { 0 } else { path.budget as usize / 2 }.max(SMALL_PACKET))
    }

    /// The bytes to send next and the most packets to spend on them. An empty range is a bare notice.
    pub(super) fn next(&mut self, shape: Shape, path: &mut Path, now: u64) -> Option<(Range<u64>, usize)> {
        (path.congestion.mtu, self.express_due) = (shape.mtu as u64, false);
        let waiting = self.waiting();
        if !waiting.is_empty() {
            if self.probe_due || (shape.has_turn && path.may_send(now)) {
                let packets = path.room(now) / LEAST_CHARGE.max(shape.mtu as u64);
                return Some((waiting, (packets as usize).clamp(1, shape.max_packets)));
            }
            path.congestion.limit.on_held();
            let is_small = (waiting.end - waiting.start) as usize + MIN_MTU <= shape.mtu.min(SMALL_PACKET);
            self.express_due = is_small && self.flight.is_empty() && path.has_express_room();
            if self.express_due {
                return Some((waiting, 1));
            }
        }
        self.notice_due.then_some((self.fresh..self.fresh, 1))
    }

    /// Notes one packet as sent, and returns its header.
    #[inline]
    pub(super) fn record(
        &mut self,
        Range { start: offset, end }: Range<u64>,
        last: bool,
        path: &mut Path,
        now: u64,
        stats: &mut ChannelStats,
    ) -> Data {
        let (number, behind) = (self.next_number(), self.flight.len().try_into().unwrap_or(u16::MAX));
        let sent = Sent {
            offset,
            at: now,
            len: (end - offset) as u32,
            notice: std::mem::take(&mut self.notice_due),
            express: std::mem::take(&mut self.express_due),
            settled: false,
        };
        let is_resend = offset < self.fresh;
        stats.resends += u64::from(is_resend);
        self.unrequested = if self.flight.is_empty() { 0 } else { self.unrequested } + sent.charge();
        if path.in_flight == 0 {
            path.congestion.limit.on_idle(path.congestion.next_send, now);
        }
        if sent.express {
            path.express += 1;
        } else {
            path.in_flight += sent.charge();
        }
        self.flight.push_back(sent);
        // A lone short packet does not press: its ack can wait to ride on a reply.
        let pressed =
            || self.unrequested > LEAST_CHARGE && (self.unrequested >= path.window() / 4 || !path.has_room());
        let ack_now = last && (is_resend || self.probe_due || pressed());
        if ack_now {
            self.unrequested = 0;
        }
        Data { number, behind, offset, ack_now }
    }

    pub(super) fn sent(&mut self, range: Range<u64>, wire_len: usize, path: &mut Path, now: u64) {
        if !range.is_empty() {
            self.resend.trim(range.end);
            self.fresh = self.fresh.max(range.end);
            path.congestion.on_sent(wire_len as u64, now, &path.rtt);
        }
        // Notices alone must not put off the probe for data that has gone unanswered.
        if !range.is_empty() || self.probe_due || self.flight.len() == 1 {
            (self.last_sent_at, self.probe_deferred) = (now, 0..0);
        }
        self.probe_due = false;
    }

    pub(super) fn on_ack(
        &mut self,
        ack: &Ack,
        path: &mut Path,
        now: u64,
        pool: &mut BlockPool,
        stats: &mut ChannelStats,
    ) -> Result<(), Malformed> {
        if ack.next > self.next_number() || ack.delivered > self.fresh || ack.consumed > ack.delivered {
            return Err(Malformed);
        }
        self.consumed = self.consumed.max(ack.consumed);
        path.budget = ack.budget.into();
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
        self.settle_acked(ack, path, now);
        self.settle_lost(path, now, stats);
        Ok(())
    }

    fn settle_acked(&mut self, ack: &Ack, path: &mut Path, now: u64) {
        let (in_flight, mut newest) = (path.in_flight, None);
        for run in ack.packets() {
            for number in run.start.max(self.first_number)..run.end {
                let sent = &mut self.flight[(number - self.first_number) as usize];
                if !sent.settle(path) {
                    continue;
                }
                newest = newest.max(Some(sent.at));
                if sent.len >= self.longest_lost {
                    (self.black_hole_score, self.longest_lost) = (0, 0);
                }
                self.stop_confirmed |= sent.notice && self.stop_from.is_some_and(|from| number >= from);
                if number + 1 == ack.next && ack.delay_us != u16::MAX {
                    path.rtt.sample(now.saturating_sub(sent.at), u64::from(ack.delay_us) * MICROSECOND);
                }
            }
        }
        self.acked_next = self.acked_next.max(ack.next);
        if let Some(sent_at) = newest {
            (self.pto_count, self.probe_deferred) = (0, 0..0);
            path.on_acked(in_flight, sent_at, now);
        }
    }

    /// When the oldest packet counts as lost, if a newer one has been acknowledged.
    fn loss_deadline(&self, path: &Path) -> Option<u64> {
        let oldest = self.flight.front().filter(|_| self.first_number < self.acked_next)?;
        Some(if self.first_number + REORDERING < self.acked_next {
            0
        } else {
            oldest.at + path.rtt.reordering_window()
        })
    }

    fn settle_lost(&mut self, path: &mut Path, now: u64, stats: &mut ChannelStats) {
        let (mut any, mut bytes, mut sent_at) = (false, 0, 0);
        while self.flight.front().is_some_and(|sent| sent.settled)
            || self.loss_deadline(path).is_some_and(|deadline| now >= deadline)
        {
            let Some(mut sent) = self.flight.pop_front() else { break };
            self.first_number += 1;
            if sent.settle(path) {
                any = true;
                stats.lost_packets += 1;
                self.notice_due |= sent.notice;
                self.longest_lost = self.longest_lost.max(sent.len);
                let missing = sent.offset.max(self.delivered)..sent.offset + u64::from(sent.len);
                if !missing.is_empty() {
                    self.resend.insert(missing);
                    (bytes, sent_at) = (bytes + sent.charge(), sent.at);
                }
            }
        }
        if bytes > 0 {
            path.congestion.on_lost(bytes, sent_at, now, &path.rtt);
        }
        self.black_hole_score += u32::from(any);
    }

    fn pto_deadline(&self, path: &Path) -> u64 {
        // Bytes that are known to be lost need no probe. They wait for their turn.
        let owed = !self.flight.is_empty()
            || (self.delivered < self.fresh && !self.abandoned && self.resend.first().is_none());
        if owed && !self.probe_due {
            let least = if self.flight.len() == 1 { (4 * path.rtt.smoothed).min(LONE_PTO) } else { 0 };
            (self.last_sent_at + path.pto(self.pto_count).max(least)).max(self.probe_deferred.end)
        } else {
            NEVER
        }
    }

    pub fn deadline(&self, path: &Path) -> u64 {
        self.loss_deadline(path).unwrap_or_else(|| self.pto_deadline(path))
    }

    pub fn on_timer(&mut self, path: &mut Path, now: u64, stats: &mut ChannelStats) {
        self.settle_lost(path, now, stats);
        if now >= self.pto_deadline(path) {
            let Range { start, end } = self.probe_deferred;
            self.stalled_for += if start < end { end - start } else { path.pto(self.pto_count) };
            if !path.grants_probe(self.last_sent_at, now) {
                self.probe_deferred = now..path.next_probe;
                return;
            }
            stats.tail_probes += 1;
            self.longest_lost = self.longest_lost.max(self.flight.front().map_or(0, |oldest| oldest.len));
            (self.pto_count, self.black_hole_score, self.probe_due) =
                (self.pto_count + 1, self.black_hole_score + BLACK_HOLE_SCORE_PER_PTO, true);
            // The probe carries the bytes that the reader is waiting for. Its ack shows what else is missing.
            let gap = self.delivered
                ..self
                    .fresh
                    .min(self.delivered + path.congestion.mtu.min(SMALL_PACKET as u64) - DATA_HEADER as u64);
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
