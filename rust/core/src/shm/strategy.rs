//! How to write a long record: through the cache, or past it.
//!
//! Between cores that share a cache, the first is twice as fast. Between cores that do not, every line must be
//! taken from the reader, and the second is four times as fast. Threads move, so the writer keeps timing both.

use crate::sys::time::now;

/// Shorter copies are not worth timing.
pub const LONG_COPY: usize = 16 << 10;
const TRY_OTHER_EVERY: u32 = 64;

#[derive(Default)]
pub struct Strategy {
    /// Nanoseconds for `LONG_COPY` bytes, through the cache and past it. 0 until measured.
    costs: [u64; 2],
    copies: u32,
}

impl Strategy {
    /// Calls `copy` with whether to bypass the cache.
    pub fn run(&mut self, len: usize, copy: impl FnOnce(bool)) {
        let (bypass, started) = (self.choose(), now());
        copy(bypass);
        self.record(bypass, (now() - started) * LONG_COPY as u64 / len as u64);
    }

    fn choose(&mut self) -> bool {
        self.copies = self.copies.wrapping_add(1);
        // Bypassing must win clearly, because the reader then has to fetch from memory.
        let bypass = self.costs[1] * 3 / 2 < self.costs[0];
        bypass != self.copies.is_multiple_of(TRY_OTHER_EVERY)
    }

    fn record(&mut self, bypass: bool, cost: u64) {
        // One copy that was interrupted must not count for much.
        let known = &mut self.costs[usize::from(bypass)];
        *known =
            if *known == 0 || cost < *known / 2 { cost } else { (3 * *known + cost.min(2 * *known)) / 4 }
                .max(8);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_the_faster_way_as_that_changes() {
        let mut strategy = Strategy::default();
        for (costs, expected) in [([600, 900], 0..=16), ([4000, 1000], 984..=1000), ([600, 900], 0..=16)] {
            let mut bypassed = 0;
            for copy in 0..1200 {
                let bypass = strategy.choose();
                let interruption = if copy % 97 == 50 { 1_000_000 } else { 0 };
                strategy.record(bypass, costs[usize::from(bypass)] + interruption);
                bypassed += usize::from(bypass && copy >= 200);
            }
            assert!(expected.contains(&bypassed), "{bypassed} of 1000 with costs {costs:?}");
        }
    }
}
