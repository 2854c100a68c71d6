//! Time, in nanoseconds.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub const MICROSECOND: u64 = 1_000;
pub const MILLISECOND: u64 = 1_000_000;
pub const SECOND: u64 = 1_000_000_000;
pub const NEVER: u64 = u64::MAX;

#[inline]
pub fn now() -> u64 {
    let mut time = timespec(0);
    // SAFETY: `time` is a valid place for the result.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * SECOND + time.tv_nsec as u64
}

pub(super) fn timespec(ns: u64) -> libc::timespec {
    libc::timespec { tv_sec: (ns / SECOND) as _, tv_nsec: (ns % SECOND) as _ }
}

#[derive(Clone, Default)]
pub enum Clock {
    #[default]
    Real,
    /// Virtual time, which a simulation moves.
    Manual(Arc<AtomicU64>),
}

impl Clock {
    #[inline]
    pub fn now(&self) -> u64 {
        match self {
            Self::Real => now(),
            Self::Manual(time) => time.load(Ordering::Relaxed),
        }
    }
}
