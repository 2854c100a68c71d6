//! What all the streams to one peer share, so that together they are one flow: the round-trip time, the
//! congestion window, the receiver's budget, and the right to probe.

use super::congestion::Congestion;
use super::rate_limit::RateLimit;
use super::rtt::Rtt;
use crate::sys::time::MILLISECOND;

/// Probes, and packets to a receiver that is short of room, are cut to this even where the MTU is larger.
pub(super) const SMALL_PACKET: usize = 1472;
/// A short packet takes about this much of the receiver's socket buffer.
pub(super) const LEAST_CHARGE: u64 = 512;
/// Until the receiver has named its budget.
const INITIAL_BUDGET: u64 = 32 << 10;
const MAX_PTO: u64 = 250 * MILLISECOND;
/// This many small packets, each from a stream with nothing else in flight, may pass a window that is full.
const MAX_EXPRESS: u32 = 8;

pub struct Path {
    pub rtt: Rtt,
    pub congestion: Congestion,
    pub(super) budget: u64,
    /// The bytes in flight within the window, and the express packets in flight beside it.
    pub(super) in_flight: u64,
    pub(super) express: u32,
    /// Probes since any stream last had a packet acknowledged, and the earliest time for the next.
    pto_count: u32,
    pub(super) next_probe: u64,
    /// When the newest packet that has been acknowledged was sent.
    newest_acked: u64,
    pub last_acked_at: u64,
}

impl Default for Path {
    fn default() -> Self {
        Self {
            rtt: Rtt::default(),
            congestion: Congestion::new(),
            budget: INITIAL_BUDGET,
            in_flight: 0,
            express: 0,
            pto_count: 0,
            next_probe: 0,
            newest_acked: 0,
            last_acked_at: 0,
        }
    }
}

impl Path {
    pub fn window(&self) -> u64 {
        self.congestion.cwnd().min(self.budget)
    }

    pub fn has_room(&self) -> bool {
        self.in_flight == 0 || self.in_flight + self.congestion.mtu <= self.window()
    }

    pub fn may_send(&self, now: u64) -> bool {
        self.has_room() && now >= self.congestion.next_send
    }

    /// The peer has a new address. What was lost on the way to the old one says nothing of the rate.
    pub fn on_moved(&mut self, is_same_host: bool) {
        if !is_same_host {
            (self.rtt, self.congestion) = (Rtt::default(), Congestion::new());
        }
        self.congestion.limit = RateLimit::default();
    }

    pub(super) fn has_express_room(&self) -> bool {
        self.express < MAX_EXPRESS
    }

    /// The most bytes that one train may have now.
    pub(super) fn room(&self, now: u64) -> u64 {
        self.window().saturating_sub(self.in_flight).min(self.congestion.longest_burst(now))
    }

    /// The probe timeout after `count` probes in vain.
    pub(super) fn pto(&self, count: u32) -> u64 {
        let base = self.rtt.pto();
        (base << (count * 2 / 3).min(16)).min(MAX_PTO.max(base))
    }

    /// Whether a stream that has had no answer since `sent_at` may probe. If a later packet of another stream has
    /// been answered, this one's is lost. If not, the peer is behind or away, and one probe asks for all streams.
    pub(super) fn grants_probe(&mut self, sent_at: u64, now: u64) -> bool {
        if sent_at < self.newest_acked {
            return true;
        }
        let is_due = now >= self.next_probe;
        if is_due {
            self.pto_count += 1;
            // A little early, so that a stream that was refused comes before the one that probes now.
            self.next_probe = now + self.pto(self.pto_count) * 7 / 8;
        }
        is_due
    }

    /// Packets that were sent up to `sent_at` have been acknowledged. `in_flight` is from before that.
    pub(super) fn on_acked(&mut self, in_flight: u64, sent_at: u64, now: u64) {
        self.newest_acked = self.newest_acked.max(sent_at);
        (self.pto_count, self.last_acked_at) = (0, now);
        self.next_probe = now + self.rtt.pto() * 7 / 8;
        self.congestion.on_acked(in_flight - self.in_flight, in_flight, now, &self.rtt);
    }
}
