//! Shared memory for loom. Payload is copied by plain accesses to the same words that serve as headers on
//! another lap, so loom reports any copy that is not ordered against the other side's use of them.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::Arc;

use crate::sys::memory::Mapping;
use crate::sys::sync::AtomicU64;
use crate::transport::shm::segment::HEADER;

/// # Safety
/// As for the real one.
pub unsafe trait Header: Default {}

struct Word(UnsafeCell<AtomicU64>);

// SAFETY: loom runs one thread at a time, and the atomic is only a handle to state that loom keeps.
unsafe impl Sync for Word {}

pub struct Region<H>(Arc<H>, Arc<[Word]>);

impl<H: Header> Region<H> {
    pub fn new(mapping: Mapping, size: usize) -> Option<Self> {
        (mapping.size() == size).then(|| Self::pair(size)).map(|[one, _]| one)
    }

    /// One region, as each of two processes maps it.
    pub fn pair(size: usize) -> [Self; 2] {
        let words: Arc<[Word]> =
            (0..size.saturating_sub(HEADER) / 8).map(|_| Word(Default::default())).collect();
        let header = Arc::<H>::default();
        [Self(header.clone(), words.clone()), Self(header, words)]
    }

    pub fn header(&self) -> &H {
        &self.0
    }

    pub fn size(&self) -> usize {
        HEADER + 8 * self.1.len()
    }

    pub fn bytes_from(&self, offset: usize) -> Bytes {
        Bytes(self.1.clone(), offset - HEADER)
    }

    /// There is no address to give, so this is empty.
    pub fn raw(&self) -> *mut [u8] {
        &mut []
    }

    pub fn detach(&self) {}
}

pub struct Bytes(Arc<[Word]>, usize);

impl Bytes {
    fn cell(&self, at: usize) -> *mut AtomicU64 {
        self.0[(self.1 + at) / 8].0.get()
    }

    pub unsafe fn word(&self, at: usize) -> &AtomicU64 {
        // SAFETY: `write` makes the only exclusive reference, and no other thread runs while that exists.
        unsafe { &*self.cell(at) }
    }

    /// There is no address to give.
    pub fn address(&self, _at: usize) -> *const u8 {
        std::ptr::null()
    }

    pub fn prefetch(&self, _at: usize) {}

    pub fn populate(&self, _at: usize, _len: usize) {}

    pub unsafe fn write(&self, at: usize, bytes: &[u8], _past_cache: bool) {
        for (at, &byte) in (at..).zip(bytes) {
            let shift = at % 8 * 8;
            // SAFETY: as in `word`.
            unsafe { &mut *self.cell(at) }
                .0
                .with_mut(|word| *word = *word & !(0xff << shift) | u64::from(byte) << shift);
        }
    }

    pub unsafe fn read(&self, at: usize, to: &mut [MaybeUninit<u8>], _past_cache: bool) {
        for (at, byte) in (at..).zip(to) {
            // SAFETY: loom checks that no write races with this.
            byte.write(unsafe { self.word(at).unsync_load() }.to_le_bytes()[at % 8]);
        }
    }
}
