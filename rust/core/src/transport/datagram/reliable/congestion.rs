//! Congestion control. A loss behind a queue is congestion, and is met as TCP meets it, but never below what the
//! path has been seen to hold. A loss on an empty path is more likely noise, and costs only twice its own size,
//! unless the losses go on: then `rate_limit` takes over.

use super::rate_limit::RateLimit;
use super::rtt::Rtt;
use crate::sys::time::{MICROSECOND, MILLISECOND, SECOND};

const INITIAL_CWND: u64 = 32 << 10;
const MAX_CWND: u64 = 1 << 31;
/// Losses are rare below one byte in this many.
const RARE_LOSS: u64 = 100;
/// While they are not, a long path has its window cut once in this many round trips, queue or no queue.
const DRAIN_EVERY: u64 = 8;
/// On shorter paths the acks pace the sender better than a timer can.
const PACED_ABOVE: u64 = 500 * MICROSECOND;
/// A late timer may catch up on this much time in one burst, or on a long path an eighth of its round trip.
const PACING_SLACK: u64 = 300 * MICROSECOND;
/// Slow start ends at a queue of this length, as TCP's does, so that it does not take a deep buffer from others.
const LONG_QUEUE: u64 = 4 * MILLISECOND;
/// Under a rate limit, one train takes no more than the rate allows in this time.
const BURST_TIME: u64 = MILLISECOND;

pub struct Congestion {
    cwnd: u64,
    slow_start: bool,
    /// Losses among the packets sent before this time belong to a cut already made.
    recovered_at: u64,
    /// The bandwidth-delay product: the most that has lately been delivered in the least round-trip time.
    bdp: u64,
    /// When the present round trip began, and the bytes acknowledged since.
    round: (u64, u64),
    lost_in_round: u64,
    /// The bytes acknowledged and lost in about the last 16 round trips.
    recent: (u64, u64),
    pub limit: RateLimit,
    pub next_send: u64,
    pub mtu: u64,
}

impl Congestion {
    pub fn new() -> Self {
        Self {
            cwnd: INITIAL_CWND,
            slow_start: true,
            recovered_at: 0,
            bdp: 0,
            round: (0, 0),
            lost_in_round: 0,
            recent: (0, 0),
            limit: RateLimit::default(),
            next_send: 0,
            mtu: 1024,
        }
    }

    pub fn cwnd(&self) -> u64 {
        self.cwnd.max(2 * self.mtu)
    }

    /// Enough to keep the path full through some jitter, while losses are rare. A flow that started behind a standing
    /// queue takes that for a part of the path, and frequent losses are all that tells it so.
    fn floor(&self) -> u64 {
        if self.is_loss_rare() { self.bdp * 3 / 2 } else { 0 }
    }

    fn is_loss_rare(&self) -> bool {
        self.recent.1 * RARE_LOSS < self.recent.0
    }

    pub fn longest_burst(&self, now: u64) -> u64 {
        self.limit.rate(now).map_or(u64::MAX, |rate| rate / (SECOND / BURST_TIME))
    }

    /// `in_flight` is from before the ack: a window that was not in use has earned nothing.
    pub fn on_acked(&mut self, bytes: u64, in_flight: u64, now: u64, rtt: &Rtt) {
        self.measure(bytes, now, rtt);
        let is_queue_long = rtt.smoothed > rtt.least + rtt.least.max(LONG_QUEUE);
        if self.limit.on_acked(bytes, now, rtt) || (is_queue_long && self.cwnd > 3 * self.bdp) {
            self.slow_start = false;
        }
        let cwnd = self.cwnd();
        if in_flight < cwnd / 2 {
            return;
        }
        let per_round_trip = match (self.slow_start, rtt.shows_queue() && cwnd >= self.floor()) {
            (true, _) => cwnd,
            (false, true) => self.mtu,
            (false, false) => 4 * self.mtu + cwnd / 32,
        };
        self.cwnd = (cwnd + (per_round_trip * bytes.min(cwnd)).div_ceil(cwnd)).min(MAX_CWND);
    }

    fn measure(&mut self, bytes: u64, now: u64, rtt: &Rtt) {
        let (elapsed, delivered) = (now.saturating_sub(self.round.0), self.round.1 + bytes);
        self.round.1 = delivered;
        if elapsed > rtt.smoothed {
            self.bdp = (delivered.saturating_mul(rtt.least) / elapsed).max(self.bdp - self.bdp / 32);
            (self.round, self.lost_in_round) = ((now, 0), 0);
            self.recent = (self.recent.0 * 15 / 16 + delivered, self.recent.1 * 15 / 16);
        }
    }

    /// `bytes` were found lost at once, of which the last left at `sent_at`.
    pub fn on_lost(&mut self, bytes: u64, sent_at: u64, now: u64, rtt: &Rtt) {
        let cwnd = self.cwnd();
        // On a long path, a burst counts for little: loss is frequent only if it comes in most round trips.
        let most = if rtt.least > PACED_ABOVE { (cwnd / 20).max(4 * self.mtu) } else { u64::MAX };
        let counted = bytes.min(most.saturating_sub(self.lost_in_round));
        (self.lost_in_round, self.recent.1) = (self.lost_in_round + counted, self.recent.1 + counted);
        self.limit.on_lost(counted, now, rtt);
        // A flow that started behind a standing queue sees it only once that has drained a little.
        let may_hide_queue = rtt.least > PACED_ABOVE
            && !self.is_loss_rare()
            && now > self.recovered_at + DRAIN_EVERY * rtt.smoothed;
        if !rtt.shows_queue() && !may_hide_queue {
            // On a long path, a start that one stray loss had ended would take seconds to make up for.
            self.slow_start &= rtt.least > PACED_ABOVE && bytes <= 2 * self.mtu;
            self.cwnd = self.floor().clamp(cwnd.saturating_sub(2 * bytes), cwnd);
        } else if sent_at >= self.recovered_at {
            self.cwnd = self.floor().clamp(cwnd * 7 / 10, cwnd);
            (self.slow_start, self.recovered_at) = (false, now);
        }
    }

    pub fn on_sent(&mut self, bytes: u64, now: u64, rtt: &Rtt) {
        let mut gap = self.limit.rate(now).map_or(0, |rate| bytes * SECOND / rate);
        if rtt.least > PACED_ABOVE {
            let cwnd = self.cwnd();
            // A little over what has been delivered, which a shallow queue can take. That figure is too low
            // after the program has sent little, and half the window bounds the harm.
            let delivered = self.bdp.saturating_mul(rtt.smoothed) / rtt.least;
            let per_round_trip = if self.slow_start {
                2 * cwnd
            } else {
                (delivered + delivered / 8).clamp(cwnd / 2, cwnd * 5 / 4)
            };
            gap = gap.max(bytes.saturating_mul(rtt.smoothed) / per_round_trip);
        }
        if gap > 0 {
            let slack = PACING_SLACK.max(rtt.least / 8);
            self.next_send = self.next_send.max(now.saturating_sub(slack)) + gap;
        }
    }
}
