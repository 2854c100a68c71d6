//! Telling the threads of this process that something has changed.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::sys::futex;
use crate::sys::sync::{AtomicBool, AtomicU32, Mutex, lock};

const SLEEPER: u32 = 1;

/// Clears the `waiters` bits of a word, adds one to the count above them, and returns what it held.
///
/// It must be one atomic step. A slow store of an older count could let the word come back to the ticket of
/// a thread that is about to sleep, which would then miss its wake-up.
#[inline]
pub(crate) fn count_wake_up(word: &AtomicU32, waiters: u32) -> u32 {
    let (Ok(before) | Err(before)) =
        word.fetch_update(SeqCst, SeqCst, |word| Some((word | waiters).wrapping_add(1)));
    before
}

/// Hears of every change without sleeping on it. It must not block.
pub trait Observer: Send + Sync {
    fn changed(&self);
}

/// An event count. A sleeper takes a ticket with `arm`, checks its condition again, and then calls `sleep`.
#[derive(Default)]
pub struct Signal {
    /// A count of changes, above the `SLEEPER` bit.
    word: AtomicU32,
    observed: AtomicBool,
    observers: Mutex<Vec<Arc<dyn Observer>>>,
}

impl Signal {
    pub fn notify(&self) {
        if count_wake_up(&self.word, SLEEPER) & SLEEPER != 0 {
            futex::wake_all(&self.word);
        }
        if self.observed.load(SeqCst) {
            lock(&self.observers).iter().for_each(|observer| observer.changed());
        }
    }

    /// Changes with every `notify`.
    pub fn count(&self) -> u32 {
        self.word.load(SeqCst) & !SLEEPER
    }

    pub fn has_changed_since(&self, ticket: u32) -> bool {
        self.count() != ticket & !SLEEPER
    }

    pub fn arm(&self) -> u32 {
        self.word.fetch_or(SLEEPER, SeqCst) | SLEEPER
    }

    /// Returns whether a signal of the operating system ended the sleep. The ticket may be a mere `count`, which
    /// spares `notify` its system call if it never comes to this.
    pub fn sleep(&self, ticket: u32, timeout_ns: u64) -> bool {
        let is_armed = ticket & SLEEPER != 0 || self.arm() == ticket | SLEEPER;
        is_armed && futex::wait(&self.word, ticket | SLEEPER, timeout_ns)
    }

    pub fn observe(&self, observer: Arc<dyn Observer>) {
        let mut observers = lock(&self.observers);
        observers.push(observer);
        self.observed.store(true, SeqCst);
    }

    pub fn forget(&self, observer: &Arc<dyn Observer>) {
        let mut observers = lock(&self.observers);
        observers.retain(|other| !Arc::ptr_eq(other, observer));
        self.observed.store(!observers.is_empty(), SeqCst);
    }
}
