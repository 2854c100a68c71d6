//! Sustained loss is congestion, even with no queue to show for it, as behind a policer or a shallow buffer.
//!
//! On a short path the smallest window is still faster than such a bottleneck, so the answer is a limit on the
//! rate: a part of what was delivered, which then rises with time. Loss that stays when the rate falls is noise.

use super::rtt::Rtt;
use crate::sys::time::{MILLISECOND, SECOND};

/// Loss is judged over at least this time and these bytes, and for as much longer as it takes to be sure.
const LEAST_TIME: u64 = 10 * MILLISECOND;
const LEAST_BYTES: u64 = 64 << 10;
/// The share of bytes that may be lost, beyond one and a half times the noise.
const TOLERANCE: f64 = 0.02;
const MAX_NOISE: f64 = 0.4;
/// After this many cuts in a row that did not end the loss, it counts as noise.
const VAIN_CUTS: u32 = 3;
/// A cut leaves this share of the delivered rate, but no less than `LEAST_RATE` bytes a second.
const BETA: f64 = 0.7;
const LEAST_RATE: f64 = 250e3;
/// The limit rises with the fourth power of its age. It has doubled after the first time, and ends at the second.
const DOUBLES_AFTER: u64 = SECOND;
const ENDS_AFTER: u64 = 5 * DOUBLES_AFTER;

#[derive(Clone, Copy, Default)]
struct Tally {
    acked: u64,
    lost: u64,
}

impl Tally {
    fn loss(self) -> f64 {
        self.lost as f64 / (self.acked + self.lost).max(1) as f64
    }
}

#[derive(Default)]
struct Sample {
    bytes: Tally,
    /// How often loss was found. A train is lost as a whole, so this is what chance acts on.
    losses: u32,
    /// The time in which there was something to send or to acknowledge.
    busy: u64,
    /// Whether the window or the pace held data back. If not, the delivered rate is only the program's.
    was_held: bool,
}

#[derive(Default)]
pub struct RateLimit {
    sample: Sample,
    counted_until: u64,
    /// The time of the last cut, and the bytes a second that it left.
    cut: Option<(u64, f64)>,
    since_cut: Tally,
    vain_cuts: u32,
    /// The share of bytes that is lost at any rate.
    noise: f64,
}

impl RateLimit {
    /// In bytes a second, while there is a limit.
    #[inline]
    pub fn rate(&self, now: u64) -> Option<u64> {
        let (at, rate) = self.cut.filter(|&(at, _)| now < at + ENDS_AFTER)?;
        let age = now.saturating_sub(at) as f64 / DOUBLES_AFTER as f64;
        Some((rate * (1.0 + age * age * age * age)) as u64)
    }

    /// Data is waiting for the window or the pace.
    pub fn on_held(&mut self) {
        self.sample.was_held = true;
    }

    /// The path has had nothing to do between `from` and `now`.
    pub fn on_idle(&mut self, from: u64, now: u64) {
        self.sample.busy += from.min(now).saturating_sub(self.counted_until);
        self.counted_until = now;
    }

    pub fn on_lost(&mut self, bytes: u64) {
        self.sample.bytes.lost += bytes;
        self.sample.losses += 1;
        self.since_cut.lost += bytes;
    }

    /// Returns whether the rate has been cut.
    pub fn on_acked(&mut self, bytes: u64, now: u64, rtt: &Rtt) -> bool {
        let sample = &mut self.sample;
        sample.busy += now.saturating_sub(std::mem::replace(&mut self.counted_until, now));
        sample.bytes.acked += bytes;
        self.since_cut.acked += bytes;
        if sample.busy < LEAST_TIME.max(2 * rtt.smoothed) || sample.bytes.acked < LEAST_BYTES {
            return false;
        }
        let (loss, tolerance) = (sample.bytes.loss(), TOLERANCE + 1.5 * self.noise);
        if loss <= tolerance || !sample.was_held {
            self.noise = self.noise.min(self.noise + (loss - self.noise) / 64.0);
            self.sample = Sample::default();
            return false;
        }
        // Two standard deviations.
        let is_sure = loss * (1.0 - 2.0 / f64::from(sample.losses).sqrt()) > tolerance;
        if is_sure {
            self.cut(tolerance, now);
        }
        is_sure
    }

    fn cut(&mut self, tolerance: f64, now: u64) {
        let (sample, lasting) =
            (std::mem::take(&mut self.sample), std::mem::take(&mut self.since_cut).loss());
        let was_in_vain = self.rate(now).is_some() && lasting > tolerance * 0.75;
        self.vain_cuts = if was_in_vain { self.vain_cuts + 1 } else { 0 };
        if self.vain_cuts >= VAIN_CUTS {
            (self.noise, self.cut) = (lasting.min(MAX_NOISE), None);
        } else {
            let delivered = sample.bytes.acked as f64 * SECOND as f64 / sample.busy as f64;
            self.cut = Some((now, (BETA * delivered).max(LEAST_RATE)));
        }
    }
}
