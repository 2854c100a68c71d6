//! An endpoint's ready set: a bit per connection that peers set, and one doorbell.

use std::io;
use std::sync::atomic::Ordering::SeqCst;

use super::region::{Header, Region};
use crate::sys::futex;
use crate::sys::memory::Mapping;
use crate::sys::sync::{AtomicU32, AtomicU64};
use crate::sys::word::Word;
use crate::wake::signal::count_wake_up;

const ARMED: u32 = 1;
/// Of 4096 slots each. A model pays for every word.
const GROUPS: usize = if cfg!(all(test, feature = "loom")) { 1 } else { 16 };

#[repr(C)]
pub(super) struct Layout {
    bell: AtomicU32,
    padding: [AtomicU32; 31],
    /// A bit for each word of `bits` that may have any set, so that a scan costs what is ready.
    summary: [AtomicU64; GROUPS],
    bits: [AtomicU64; 64 * GROUPS],
}

// SAFETY: it is all atomics.
unsafe impl Header for Layout {}

#[cfg(all(test, feature = "loom"))]
impl Default for Layout {
    fn default() -> Self {
        let (bell, padding, summary) = Default::default();
        Self { bell, padding, summary, bits: std::array::from_fn(|_| Default::default()) }
    }
}

pub struct ReadySet(pub(super) Region<Layout>);

fn ones(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros() as usize);
        word &= word.wrapping_sub(1);
        bit
    })
}

impl ReadySet {
    pub const SIZE: usize = size_of::<Layout>();

    pub fn new(mapping: Mapping) -> io::Result<Self> {
        let region = Region::new(mapping, Self::SIZE);
        region.map(Self).ok_or_else(|| io::Error::other("the peer's ready set has the wrong size"))
    }

    fn layout(&self) -> &Layout {
        self.0.header()
    }

    pub fn mark(&self, slot: u16) {
        let (layout, word) = (self.layout(), usize::from(slot) / 64);
        layout.bits[word].fetch_or(1 << (slot % 64), SeqCst);
        layout.summary[word / 64].fetch_or(1 << (word % 64), SeqCst);
        if layout.bell.load(SeqCst) & ARMED != 0 {
            self.wake();
        }
    }

    pub fn wake(&self) {
        let bell = &self.layout().bell;
        count_wake_up(bell, ARMED);
        futex::wake_all(bell);
    }

    /// Clears the set, calling `found` with each slot that was in it.
    pub fn drain(&self, mut found: impl FnMut(u16)) {
        let layout = self.layout();
        for (group, summary) in
            layout.summary.iter().enumerate().filter(|(_, summary)| summary.load(SeqCst) != 0)
        {
            for word in ones(summary.swap(0, SeqCst)).map(|bit| group * 64 + bit) {
                ones(layout.bits[word].swap(0, SeqCst)).for_each(|bit| found((word * 64 + bit) as u16));
            }
        }
    }

    pub fn ticket(&self) -> u32 {
        self.layout().bell.load(SeqCst)
    }

    /// Makes the next `mark` ring the bell, and returns a ticket.
    pub fn arm(&self) -> u32 {
        self.layout().bell.fetch_or(ARMED, SeqCst) | ARMED
    }

    /// Until the bell rings, or one of the `others` is woken.
    pub fn sleep(&self, ticket: u32, others: Vec<Word>, timeout_ns: u64) {
        if others.is_empty() {
            futex::wait(&self.layout().bell, ticket, timeout_ns);
        } else {
            futex::wait_any(&self.layout().bell, ticket, others, timeout_ns);
        }
    }
}
