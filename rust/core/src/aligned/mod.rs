//! The library's own memory for a message, which the program may take over in frames and keep.
#![allow(unsafe_code)]

pub mod cache;

use std::mem::MaybeUninit;
use std::ops::{Deref, Range};
use std::sync::Arc;

use crate::sys::memory::prefer_huge_pages;
use crate::{Error, Result};

/// A cache line, and the widest vector.
pub const ALIGNMENT: usize = 64;

/// A growing run of bytes whose start is aligned. If it is large, its memory comes from the cache and goes back there.
#[derive(Default)]
pub struct Aligned {
    bytes: Vec<u8>,
    /// The padding in front.
    skip: usize,
}

impl Aligned {
    pub fn is_unused(&self) -> bool {
        self.bytes.capacity() == 0
    }

    /// Makes room for `more` bytes, and touches none of it.
    pub fn reserve(&mut self, more: usize) -> Result<()> {
        if !self.is_unused() && self.spare().len() >= more {
            return Ok(());
        }
        let (len, size) = (self.len(), self.len().saturating_add(more));
        let capacity = size.saturating_add(ALIGNMENT - 1);
        match (self.is_unused() && capacity >= cache::LEAST).then(|| cache::take(capacity)).flatten() {
            Some(reused) => self.bytes = reused,
            None => {
                // The slack lets it be reused for a message that is a little longer.
                let slack = if capacity >= cache::LEAST { capacity / 16 } else { 0 };
                let mut grow = |to: usize| self.bytes.try_reserve_exact(to - self.bytes.len());
                grow(capacity.saturating_add(slack))
                    .or_else(|_| (cache::clear(), grow(capacity)).1)
                    .map_err(|_| Error::NoMemory(size))?;
                prefer_huge_pages(self.bytes.spare_capacity_mut());
            }
        }
        let skip = self.bytes.as_ptr().align_offset(ALIGNMENT);
        if skip != self.skip {
            self.bytes.resize(skip.max(self.skip) + len, 0);
            self.bytes.copy_within(self.skip..self.skip + len, skip);
            self.bytes.truncate(skip + len);
            self.skip = skip;
        }
        Ok(())
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.reserve(bytes.len()).map(|()| self.bytes.extend_from_slice(bytes))
    }

    pub fn spare(&mut self) -> &mut [MaybeUninit<u8>] {
        self.bytes.spare_capacity_mut()
    }

    /// # Safety
    /// The first `len` bytes of `spare` have been written.
    pub unsafe fn extend(&mut self, len: usize) {
        // SAFETY: the caller vouches for the bytes.
        unsafe { self.bytes.set_len(self.bytes.len() + len) };
    }
}

impl Deref for Aligned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.skip..]
    }
}

impl Drop for Aligned {
    #[inline]
    fn drop(&mut self) {
        if self.bytes.capacity() >= cache::LEAST {
            cache::put(std::mem::take(&mut self.bytes));
        }
    }
}

/// A range of an `Aligned` that belongs to this value alone. Its pages can go back while other ranges live on.
pub struct Share {
    whole: Arc<Aligned>,
    start: *mut u8,
    len: usize,
}

// SAFETY: the memory belongs to no thread, and a share hands out only a raw pointer to it.
unsafe impl Send for Share {}
// SAFETY: as above.
unsafe impl Sync for Share {}

impl Share {
    const SMALL: usize = 16 << 10;

    /// The ranges are in rising order, and do not overlap.
    pub fn split(
        mut whole: Aligned,
        ranges: impl Iterator<Item = Range<usize>>,
    ) -> impl Iterator<Item = Self> {
        let (start, len, mut end) = (whole.bytes.as_mut_ptr().wrapping_add(whole.skip), whole.len(), 0);
        if whole.bytes.capacity() >= cache::LEAST {
            let spare = whole.spare().as_ptr_range();
            let tail = (spare.start as usize).next_multiple_of(ALIGNMENT)..spare.end as usize;
            // SAFETY: nothing can extend the whole any more, and its vector goes to `put`.
            unsafe { cache::put_range(&whole.bytes, tail) };
        }
        let whole = Arc::new(whole);
        ranges.map(move |range| {
            assert!(end <= range.start && range.start <= range.end && range.end <= len);
            end = range.end;
            Self { whole: whole.clone(), start: start.wrapping_add(range.start), len: range.len() }
        })
    }

    /// For a share that the program may keep. A small part of the whole is copied out: programs keep labels and drop
    /// the images beside them, and the whole can be reused only once all its shares are gone.
    pub fn for_keeping(self) -> Self {
        let mut own = Aligned::default();
        let is_small = self.len <= Self::SMALL && self.whole.len() > 8 * self.len.max(128);
        let would_be_hollow = self.is_of_large() && self.len < self.whole.len() / 2;
        // SAFETY: the range is written, and nobody else has a pointer to it yet.
        let bytes = unsafe { &*self.memory() };
        if !(is_small || (would_be_hollow && cache::has_most_hollow())) || own.append(bytes).is_err() {
            return self;
        }
        Self { start: own.bytes.as_mut_ptr().wrapping_add(own.skip), len: self.len, whole: own.into() }
    }

    /// It may be read and written for as long as the share lives.
    pub fn memory(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.start, self.len)
    }

    fn is_of_large(&self) -> bool {
        self.whole.bytes.capacity() >= cache::LEAST
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if self.is_of_large() && Arc::strong_count(&self.whole) > 1 {
            let start = self.start as usize;
            let end = (start + self.len).next_multiple_of(ALIGNMENT);
            // SAFETY: up to the next aligned place nothing else is used, and the whole's vector goes to `put`.
            unsafe { cache::put_range(&self.whole.bytes, start..end) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_stays_aligned_and_keeps_its_bytes_as_it_grows() {
        let (mut aligned, mut expected, mut others) = (Aligned::default(), Vec::new(), Vec::new());
        for more in (0..400).map(|step| step * 7) {
            aligned.reserve(more).unwrap();
            aligned.spare()[..more].fill(MaybeUninit::new(more as u8));
            // SAFETY: they have just been written.
            unsafe { aligned.extend(more) };
            expected.resize(expected.len() + more, more as u8);
            others.push(vec![0u8; more]);
            assert!(aligned.as_ptr().align_offset(ALIGNMENT) == 0 && *aligned == expected);
        }
        assert_eq!(aligned.reserve(usize::MAX), Err(Error::NoMemory(usize::MAX)));
    }
}
