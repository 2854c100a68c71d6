//! The round-trip time, and the timers that follow from it.

use crate::sys::time::{MICROSECOND, MILLISECOND};

const BEFORE_ANY_SAMPLE: u64 = 5 * MILLISECOND;
/// The longest that a running peer sits on an ack: its own delay, or a caller's lease on its device.
const ACK_ALLOWANCE: u64 = 350 * MICROSECOND;
/// Less delay than this above the base is scheduling noise rather than a queue.
const QUEUE_FLOOR: u64 = 500 * MICROSECOND;
/// A longer round trip shows a stopped process, not the path. Believed, it would put off the next probe for
/// three times as long as the stop lasted.
const LONGEST_SAMPLE: u64 = 500 * MILLISECOND;

#[derive(Default)]
pub struct Rtt {
    /// 0 until the first sample.
    pub smoothed: u64,
    pub least: u64,
    variation: u64,
    latest: u64,
}

impl Rtt {
    pub fn sample(&mut self, elapsed: u64, ack_delay: u64) {
        let elapsed = elapsed.min(LONGEST_SAMPLE);
        // The peer's figure can only explain the part above the least that we have measured ourselves.
        self.least = if self.smoothed == 0 { elapsed } else { self.least.min(elapsed) }.max(1);
        self.latest = elapsed.saturating_sub(ack_delay).max(self.least);
        if self.smoothed == 0 {
            (self.smoothed, self.variation) = (self.latest, self.latest / 2);
        } else {
            self.variation = (3 * self.variation + self.smoothed.abs_diff(self.latest)) / 4;
            self.smoothed = (7 * self.smoothed + self.latest) / 8;
        }
    }

    pub fn pto(&self) -> u64 {
        if self.smoothed == 0 {
            BEFORE_ANY_SAMPLE
        } else {
            self.smoothed + 4 * self.variation + ACK_ALLOWANCE
        }
    }

    /// A packet that a later one has overtaken is lost once it is this old.
    pub fn reordering_window(&self) -> u64 {
        self.smoothed.max(self.latest) * 9 / 8 + 20 * MICROSECOND
    }

    pub fn shows_queue(&self) -> bool {
        self.smoothed > self.least + self.least / 4 + QUEUE_FLOOR
    }
}
