//! Finding the largest datagram that a path carries, along a ladder of sizes that the caller supplies.
//!
//! Large pings go out beside small ones. A size is given up only after many small ones have come back
//! without it, so random loss, which takes both alike, does not shrink the MTU.

use crate::sys::time::{MILLISECOND, NEVER, SECOND};
use crate::transport::datagram::wire::{MIN_MTU, PING_LEN};
use crate::transport::protection::TAG;

/// At 30% loss each way, the odds that a good size fails this often are about one in ten billion.
const EVIDENCE: u32 = 24;
const FIRST_WAIT: u64 = 10 * MILLISECOND;
const ROUND: u64 = 2 * MILLISECOND;
const RETRY_LARGER: u64 = 30 * SECOND;
/// The sizes of a small ping on its own, and of one that follows large ones. Only the latter is evidence,
/// so it is longer than the former even when that is sealed.
const KNOCK: usize = PING_LEN;
const COMPANION: usize = PING_LEN + TAG + 1;

struct Search {
    ceiling: usize,
    best: usize,
    small_pongs: u32,
    /// `None` before the first round, which tries the ceiling alone because that nearly always works.
    unanswered_rounds: Option<u32>,
}

pub struct PathMtu {
    /// Descending, and never empty.
    ladder: Box<[usize]>,
    pub current: usize,
    search: Option<Search>,
    pub due: u64,
}

impl PathMtu {
    pub fn new(initial: usize, ladder: &[usize]) -> Self {
        let mut ladder: Vec<_> = ladder.iter().chain([&initial]).map(|&size| size.max(MIN_MTU)).collect();
        ladder.sort_unstable_by(|a, b| b.cmp(a));
        ladder.dedup();
        Self { ladder: ladder.into(), current: initial.max(MIN_MTU), search: None, due: NEVER }
    }

    fn start(&mut self, ceiling: usize, now: u64) {
        if self.search.is_none() {
            self.search = Some(Search { ceiling, best: 0, small_pongs: 0, unanswered_rounds: None });
            self.due = now;
        }
    }

    pub fn try_largest(&mut self, now: u64) {
        self.start(self.ladder[0], now);
    }

    /// Checks that the size in use still gets through.
    pub fn verify(&mut self, now: u64) {
        self.start(self.current, now);
    }

    /// The sizes of the pings to send, now that `due` has come.
    pub fn round(&mut self, now: u64) -> Vec<usize> {
        self.try_largest(now);
        let Some(search) = &mut self.search else { return Vec::new() };
        let Some(unanswered) = search.unanswered_rounds else {
            (search.unanswered_rounds, self.due) = (Some(1), now + FIRST_WAIT);
            return vec![search.ceiling];
        };
        (search.unanswered_rounds, self.due) = (Some(unanswered + 1), now + (ROUND << unanswered.min(8)));
        // A peer that is not answering may be swamped, so it gets nothing large until it does.
        if unanswered > 0 {
            return vec![KNOCK];
        }
        let untried =
            self.ladder.iter().copied().filter(|&size| size > search.best && size <= search.ceiling);
        untried.chain([COMPANION]).collect()
    }

    pub fn on_pong(&mut self, size: usize, now: u64) {
        let Some(search) = &mut self.search else { return };
        if size <= COMPANION {
            search.small_pongs += u32::from(size == COMPANION);
            if search.unanswered_rounds.is_some() {
                (search.unanswered_rounds, self.due) = (Some(0), self.due.min(now + ROUND));
            }
        } else if size <= search.ceiling && self.ladder.contains(&size) {
            search.best = search.best.max(size);
            self.current = self.current.max(size);
        }
        if search.best == search.ceiling || search.small_pongs >= EVIDENCE {
            self.current = search.best.max(self.ladder[self.ladder.len() - 1]);
            self.due = if self.current < self.ladder[0] { now + RETRY_LARGER } else { NEVER };
            self.search = None;
        }
    }
}
