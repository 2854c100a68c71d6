//! Congestion control. A loss behind a queue is congestion, and is met as TCP meets it. A loss on an
//! empty path is more likely noise, and costs only twice its own size.

use super::rtt::Rtt;
use crate::sys::time::MICROSECOND;

const INITIAL_WINDOW: u64 = 32 << 10;
const MAX_WINDOW: u64 = 1 << 31;
/// On shorter paths the acks pace the sender better than a timer can.
const PACED_ABOVE: u64 = 500 * MICROSECOND;
/// A late timer may catch up on this much time in one burst.
const PACING_SLACK: u64 = 300 * MICROSECOND;

pub struct Congestion {
    window: u64,
    slow_start: bool,
    /// Losses among the packets below this number belong to a cut already made.
    recovered_at: u64,
    pub next_send: u64,
    pub mtu: u64,
}

impl Congestion {
    pub fn new() -> Self {
        Self { window: INITIAL_WINDOW, slow_start: true, recovered_at: 0, next_send: 0, mtu: 1024 }
    }

    pub fn window(&self) -> u64 {
        self.window.max(2 * self.mtu)
    }

    /// `in_flight` is from before the ack: a window that was not in use has earned nothing.
    pub fn on_acked(&mut self, bytes: u64, in_flight: u64, rtt: &Rtt) {
        let window = self.window();
        if in_flight < window / 2 {
            return;
        }
        let per_round_trip = match (self.slow_start, rtt.shows_queue()) {
            (true, _) => window,
            (false, true) => self.mtu,
            (false, false) => 4 * self.mtu + window / 32,
        };
        self.window = (window + (per_round_trip * bytes.min(window)).div_ceil(window)).min(MAX_WINDOW);
    }

    pub fn on_lost(&mut self, bytes: u64, number: u64, next_number: u64, rtt: &Rtt) {
        self.slow_start = false;
        if !rtt.shows_queue() {
            self.window = self.window().saturating_sub(2 * bytes);
        } else if number >= self.recovered_at {
            (self.window, self.recovered_at) = (self.window() * 7 / 10, next_number);
        }
    }

    pub fn on_sent(&mut self, bytes: u64, now: u64, rtt: &Rtt) {
        if rtt.least > PACED_ABOVE {
            let per_round_trip = if self.slow_start { 2 * self.window() } else { self.window() * 5 / 4 };
            let from = self.next_send.max(now.saturating_sub(PACING_SLACK));
            self.next_send = from + bytes.saturating_mul(rtt.smoothed) / per_round_trip;
        }
    }
}
