//! Congestion control. A loss behind a queue is congestion, and is met as TCP meets it. A loss on an
//! empty path is more likely noise, and costs only twice its own size.

use super::rtt::Rtt;
use crate::sys::time::MICROSECOND;

const INITIAL_CWND: u64 = 32 << 10;
const MAX_CWND: u64 = 1 << 31;
/// On shorter paths the acks pace the sender better than a timer can.
const PACED_ABOVE: u64 = 500 * MICROSECOND;
/// A late timer may catch up on this much time in one burst.
const PACING_SLACK: u64 = 300 * MICROSECOND;

pub struct Congestion {
    cwnd: u64,
    slow_start: bool,
    /// Losses among the packets below this number belong to a cut already made.
    recovered_at: u64,
    pub next_send: u64,
    pub mtu: u64,
}

impl Congestion {
    pub fn new() -> Self {
        Self { cwnd: INITIAL_CWND, slow_start: true, recovered_at: 0, next_send: 0, mtu: 1024 }
    }

    pub fn cwnd(&self) -> u64 {
        self.cwnd.max(2 * self.mtu)
    }

    /// `in_flight` is from before the ack: a window that was not in use has earned nothing.
    pub fn on_acked(&mut self, bytes: u64, in_flight: u64, rtt: &Rtt) {
        let cwnd = self.cwnd();
        if in_flight < cwnd / 2 {
            return;
        }
        let per_round_trip = match (self.slow_start, rtt.shows_queue()) {
            (true, _) => cwnd,
            (false, true) => self.mtu,
            (false, false) => 4 * self.mtu + cwnd / 32,
        };
        self.cwnd = (cwnd + (per_round_trip * bytes.min(cwnd)).div_ceil(cwnd)).min(MAX_CWND);
    }

    pub fn on_lost(&mut self, bytes: u64, number: u64, next_number: u64, rtt: &Rtt) {
        self.slow_start = false;
        if !rtt.shows_queue() {
            self.cwnd = self.cwnd().saturating_sub(2 * bytes);
        } else if number >= self.recovered_at {
            (self.cwnd, self.recovered_at) = (self.cwnd() * 7 / 10, next_number);
        }
    }

    pub fn on_sent(&mut self, bytes: u64, now: u64, rtt: &Rtt) {
        if rtt.least > PACED_ABOVE {
            let per_round_trip = if self.slow_start { 2 * self.cwnd() } else { self.cwnd() * 5 / 4 };
            let from = self.next_send.max(now.saturating_sub(PACING_SLACK));
            self.next_send = from + bytes.saturating_mul(rtt.smoothed) / per_round_trip;
        }
    }
}
