//! How to write a long record: through the cache, or past it.
//!
//! Between cores that share a cache, the first is twice as fast. Between cores that do not, every line must be
//! taken from the reader, and the second is four times as fast. Threads move, so the writer keeps timing both.
//!
//! A write's cost depends on how its lines were written on the lap before. So each way has a stretch of the
//! ring to itself, and is timed only there.

use crate::sys::time::now;

/// Shorter copies go through the cache.
pub const LONG_COPY: usize = 16 << 10;
const STRETCH: usize = 16 << 10;

#[derive(Default)]
pub struct Strategy {
    /// Nanoseconds for a `STRETCH`, through the cache and past it. 0 until measured.
    costs: [u64; 2],
}

impl Strategy {
    /// Calls `copy` with the place in the ring of each piece, its bytes, and whether to bypass the cache.
    pub fn write(&mut self, mut place: usize, mut bytes: &[u8], mut copy: impl FnMut(usize, &[u8], bool)) {
        while place < 2 * STRETCH && !bytes.is_empty() {
            let (piece, rest) = bytes.split_at(bytes.len().min(STRETCH - place % STRETCH));
            let (bypass, started) = (place >= STRETCH, now());
            copy(place, piece, bypass);
            if piece.len() >= STRETCH / 2 {
                self.record(bypass, (now() - started) * STRETCH as u64 / piece.len() as u64);
            }
            (place, bytes) = (place + piece.len(), rest);
        }
        if !bytes.is_empty() {
            copy(place, bytes, self.bypasses());
        }
    }

    /// Bypassing must win clearly, because the reader then has to fetch from memory.
    fn bypasses(&self) -> bool {
        self.costs[1] > 0 && 4 * self.costs[1] < 3 * self.costs[0]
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
        for (costs, bypasses) in [([600, 900], false), ([4000, 1000], true), ([600, 900], false)] {
            for lap in 0..200 {
                let interruption = if lap % 37 == 30 { 1_000_000 } else { 0 };
                strategy.record(false, costs[0] + interruption);
                strategy.record(true, costs[1]);
                assert!(lap < 20 || strategy.bypasses() == bypasses, "lap {lap} with costs {costs:?}");
            }
        }
    }

    #[test]
    fn each_way_keeps_its_stretch_and_the_pieces_make_the_whole() {
        let bytes: Vec<u8> = (0..=250).cycle().take(3 * STRETCH).collect();
        for costs in [[1, 1 << 40], [1 << 40, 1]] {
            for start in [0, 8, STRETCH - 8, STRETCH, 2 * STRETCH - 8, 2 * STRETCH] {
                let mut written = Vec::new();
                Strategy { costs }.write(start, &bytes, |place, piece, bypass| {
                    assert_eq!(place, start + written.len());
                    if place < 2 * STRETCH {
                        assert_eq!(
                            [place, place + piece.len() - 1].map(|at| at / STRETCH),
                            [bypass.into(); 2]
                        );
                    }
                    written.extend_from_slice(piece);
                });
                assert_eq!(written, bytes);
            }
        }
    }
}
