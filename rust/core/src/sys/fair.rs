//! A mutex that a thread may take in a tight loop without starving the others.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, TryLockError};

pub struct FairMutex<T> {
    value: Mutex<T>,
    /// Threads that wait for the lock.
    contenders: AtomicUsize,
}

impl<T> FairMutex<T> {
    pub fn new(value: T) -> Self {
        Self { value: value.into(), contenders: 0.into() }
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.value.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.try_lock().unwrap_or_else(|| {
            self.contenders.fetch_add(1, Relaxed);
            let guard = super::lock(&self.value);
            self.contenders.fetch_sub(1, Relaxed);
            guard
        })
    }

    /// For a thread that locks in a loop: it first stands back for those that wait.
    #[inline]
    pub fn lock_last(&self) -> MutexGuard<'_, T> {
        for _ in (0..64).take_while(|_| self.contenders.load(Relaxed) > 0) {
            std::thread::yield_now();
        }
        self.lock()
    }
}
