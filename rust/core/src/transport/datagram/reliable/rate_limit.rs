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
    /// The round trips in which loss was found. Packets are lost in bursts, so this is what chance acts on.
    losses: u32,
    /// When the last of those ends, and what was lost in it.
    round: (u64, u64),
    /// The most that was lost in one of them. It is forgiven, as a single burst is not sustained.
    worst: u64,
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

    pub fn on_lost(&mut self, bytes: u64, now: u64, rtt: &Rtt) {
        let sample = &mut self.sample;
        if now >= sample.round.0 {
            (sample.round, sample.losses) = ((now + rtt.least * 3 / 2, 0), sample.losses + 1);
        }
        sample.round.1 += bytes;
        sample.worst = sample.worst.max(sample.round.1);
        sample.bytes.lost += bytes;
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
        let sustained = Tally { lost: sample.bytes.lost - sample.worst, ..sample.bytes }.loss();
        if loss <= tolerance || !sample.was_held {
            self.noise = self.noise.min(self.noise + (loss - self.noise) / 64.0);
            self.sample = Sample::default();
            return false;
        }
        // Two standard deviations.
        let is_sure = sustained * (1.0 - 2.0 / f64::from(sample.losses).sqrt()) > tolerance;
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

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: u64 = MILLISECOND;
    /// What the sender offers in a step if nothing limits it.
    const OFFER: u64 = 100_000;

    /// Sends for 20 s over a path that `carries` so much of a step's bytes. Returns the second half's tally.
    fn run(mut carries: impl FnMut(u64, u64) -> u64) -> Tally {
        let (mut limit, mut rtt, mut tally) = (RateLimit::default(), Rtt::default(), Tally::default());
        rtt.sample(STEP / 2, 0);
        for now in (0..20 * SECOND).step_by(STEP as usize) {
            let sent = limit.rate(now).map_or(OFFER, |rate| OFFER.min(rate * STEP / SECOND));
            let acked = carries(sent, now);
            limit.on_held();
            if acked < sent {
                limit.on_lost(sent - acked, now, &rtt);
            }
            limit.on_acked(acked, now, &rtt);
            if now >= 10 * SECOND {
                tally = Tally { acked: tally.acked + acked, lost: tally.lost + sent - acked };
            }
        }
        tally
    }

    const STEPS: u64 = 10 * SECOND / STEP;

    #[test]
    fn behind_a_policer_little_is_lost_and_most_of_its_rate_is_used() {
        let tally = run(|sent, _| sent.min(OFFER / 10));
        assert!(tally.loss() < TOLERANCE, "{}", tally.loss());
        assert!(tally.acked > STEPS * OFFER / 10 * 3 / 4);
    }

    #[test]
    fn loss_that_no_rate_avoids_sets_no_lasting_limit() {
        for percent in [1, 5, 20] {
            let tally = run(|sent, _| sent - sent * percent / 100);
            assert_eq!(tally.acked + tally.lost, STEPS * OFFER, "at {percent}%");
        }
    }

    #[test]
    fn a_single_burst_sets_no_limit() {
        let tally = run(|sent, now| if now % SECOND == 0 { 0 } else { sent - sent / 1000 });
        assert_eq!(tally.acked + tally.lost, STEPS * OFFER);
    }
}
