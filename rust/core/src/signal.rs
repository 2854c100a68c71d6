//! Telling the threads of this process that something has changed.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};

use crate::sys::{futex, lock};

const SLEEPER: u32 = 1;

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
        let (Ok(before) | Err(before)) =
            self.word.fetch_update(SeqCst, SeqCst, |word| Some((word | SLEEPER).wrapping_add(1)));
        if before & SLEEPER != 0 {
            futex::wake_all(&self.word);
        }
        if self.observed.load(SeqCst) {
            lock(&self.observers).iter().for_each(|observer| observer.changed());
        }
    }

    pub fn arm(&self) -> u32 {
        self.word.fetch_or(SLEEPER, SeqCst) | SLEEPER
    }

    /// Returns whether a signal of the operating system ended the sleep.
    pub fn sleep(&self, ticket: u32, timeout_ns: u64) -> bool {
        futex::wait(&self.word, ticket, timeout_ns)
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
