//! What a forked child must not keep: our descriptors, and any state whose threads and locks stayed behind.

use std::mem::ManuallyDrop;
use std::os::fd::RawFd;
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use crate::{Error, Result};

static GENERATION: AtomicU32 = AtomicU32::new(0);
/// One bit per open descriptor. Atomics, because a child can trust no lock.
static OURS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    for (index, word) in OURS.iter().enumerate().take(WORDS_USED.load(Relaxed)) {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: the descriptor's owner lies inside a `Local` of the parent's, which is never used again.
            unsafe { libc::close((index * 64 + bit) as RawFd) };
        }
    }
}

fn watch() {
    static REGISTER: Once = Once::new();
    // SAFETY: the handler makes only async-signal-safe calls.
    REGISTER.call_once(|| unsafe {
        libc::pthread_atfork(None, None, Some(in_child));
    });
}

pub(super) fn adopt(fd: RawFd) {
    watch();
    if let Some(word) = OURS.get(fd as usize / 64) {
        WORDS_USED.fetch_max(fd as usize / 64 + 1, Relaxed);
        word.fetch_or(1 << (fd % 64), Relaxed);
    }
}

pub(super) fn disown(fd: RawFd) {
    if let Some(word) = OURS.get(fd as usize / 64) {
        word.fetch_and(!(1 << (fd % 64)), Relaxed);
    }
}

/// Descriptors that a library owns, and that a child closes too. This is dropped before they are closed.
pub(crate) struct Foreign(Vec<RawFd>);

impl Foreign {
    pub fn new(descriptors: &[RawFd]) -> Self {
        descriptors.iter().copied().for_each(adopt);
        Self(descriptors.into())
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        self.0.iter().copied().for_each(disown);
    }
}

/// A value that only the process that made it can use. A child abandons it without running its destructor.
pub struct Local<T> {
    value: ManuallyDrop<T>,
    generation: u32,
}

impl<T> Local<T> {
    pub fn new(value: T) -> Self {
        watch();
        Self { value: ManuallyDrop::new(value), generation: GENERATION.load(Relaxed) }
    }

    #[inline]
    pub fn get(&self) -> Result<&T> {
        if self.generation == GENERATION.load(Relaxed) {
            Ok(&self.value)
        } else {
            Err(Error::Invalid("this object was inherited through fork; make a new one in the child"))
        }
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if self.get().is_ok() {
            // SAFETY: this is the only place that drops the value.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

/// Changes in the child of each `fork`.
pub(crate) fn generation() -> u32 {
    watch();
    GENERATION.load(Relaxed)
}
