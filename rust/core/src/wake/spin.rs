//! The one policy for spinning: when it is worth trying, and how to do it without starving the peer.

use std::cell::Cell;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use crate::sys::time::{MICROSECOND, MILLISECOND, now};

/// Spinning starts to offer the core to others after this long.
const HOT_SPIN: u64 = 10 * MICROSECOND;
/// A yield that takes longer than this has let another thread run.
const LONELY_YIELD: u64 = 1500;
/// A yield that takes this long has met a thread that keeps the core, and sleeping gets the core back sooner.
const COSTLY_YIELD: u64 = MILLISECOND;
/// After a yield that takes this long, the thread counts as queueing for its core for `QUEUE_MEMORY`.
const QUEUED_YIELD: u64 = 100 * MICROSECOND;
const QUEUE_MEMORY: u64 = 20 * MILLISECOND;
/// The most waits in a row that go straight to sleep.
const MAX_SKIPS: u8 = 15;

thread_local! {
    /// Whether this thread shares its core, maybe with the very peer that it waits for.
    static CROWDED: Cell<bool> = const { Cell::new(false) };
    static QUEUES_UNTIL: Cell<u64> = const { Cell::new(0) };
    static NO_YIELD_UNTIL: Cell<u64> = const { Cell::new(0) };
}

/// How spinning has gone for one waiter. Each spin that ends in a sleep doubles the number of waits that skip it.
#[derive(Default)]
pub struct History {
    penalty: AtomicU8,
    skips: AtomicU8,
}

impl History {
    pub const fn new() -> Self {
        Self { penalty: AtomicU8::new(0), skips: AtomicU8::new(0) }
    }

    pub fn is_promising(&self) -> bool {
        self.skips.load(Relaxed) == 0
    }

    /// A wait has ended while it was spinning.
    pub fn paid(&self) {
        self.penalty.store(0, Relaxed);
        self.skips.store(0, Relaxed);
    }

    /// A wait has come to a sleep, with or without spinning first.
    pub fn slept(&self) {
        let penalty = self.penalty.load(Relaxed);
        let skips = self.skips.load(Relaxed).checked_sub(1).unwrap_or_else(|| {
            self.penalty.store((2 * penalty + 1).min(2 * MAX_SKIPS), Relaxed);
            penalty / 2
        });
        self.skips.store(skips, Relaxed);
    }
}

/// Whether spinning without a system call can pay: it cannot while the peer needs this core.
#[inline]
pub fn has_own_core() -> bool {
    !CROWDED.get()
}

/// Whether this thread has lately had to wait long for its core.
#[inline]
pub fn queues_for_core(now: u64) -> bool {
    now < QUEUES_UNTIL.get()
}

/// One round of spinning, at the time `started`, for a wait that has lasted `waited`. Returns `false` when
/// sleeping is the better way to wait.
pub fn once(started: u64, waited: u64) -> bool {
    if waited < HOT_SPIN && has_own_core() {
        std::hint::spin_loop();
        return true;
    }
    if started < NO_YIELD_UNTIL.get() {
        return false;
    }
    std::thread::yield_now();
    let took = now() - started;
    CROWDED.set((LONELY_YIELD..COSTLY_YIELD).contains(&took));
    if took >= QUEUED_YIELD {
        QUEUES_UNTIL.set(started + took + QUEUE_MEMORY);
    }
    if took >= COSTLY_YIELD {
        NO_YIELD_UNTIL.set(started + 20 * took.min(10 * MILLISECOND));
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn futile_spins_grow_rare_and_one_that_pays_brings_them_back() {
        let history = History::new();
        let spins = (0..64).filter(|_| {
            let promising = history.is_promising();
            history.slept();
            promising
        });
        assert_eq!(spins.collect::<Vec<_>>(), [0, 1, 2, 4, 8, 16, 32, 48]);
        history.paid();
        history.slept();
        assert!(history.is_promising());
    }
}
