//! Memory that a call works on, by its address.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use burstwire_core::aligned::Aligned;
use burstwire_core::buffer::{ReceiveBuffer, SendBuffer};
use burstwire_core::sys::copy;

use crate::fault::Cause;

/// A copy this long will not stay in the cache.
pub const VAST: usize = 8 << 20;

/// It owns nothing. Every use of it ends before its call is over, since a call that fails first takes back what it has posted.
#[derive(Clone, Copy)]
pub struct Span {
    start: *mut u8,
    len: usize,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for Span {}

impl Span {
    pub const EMPTY: Self = Self { start: std::ptr::dangling_mut(), len: 0 };

    /// # Safety
    /// The memory stays in place until the call that is given it is over, and is writable if the call fills it.
    #[inline]
    pub unsafe fn new(memory: *mut [u8]) -> Self {
        Self { start: memory.cast(), len: memory.len() }
    }

    #[inline]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn address(self) -> *mut u8 {
        self.start
    }

    /// Up to `len` bytes from `at` on, as far as the span reaches.
    #[inline]
    pub(crate) fn part(self, at: usize, len: usize) -> Self {
        let at = at.min(self.len);
        Self { start: self.start.wrapping_add(at), len: len.min(self.len - at) }
    }

    /// The part of that number, if it is cut into parts of `len` bytes.
    #[inline]
    pub(crate) fn block(self, index: usize, len: usize) -> Self {
        self.part(index * len, len)
    }

    /// At least one, which may be empty.
    pub(crate) fn blocks(self, len: usize) -> impl Iterator<Item = Self> {
        (0..self.len.div_ceil(len).max(1)).map(move |index| self.block(index, len))
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.start.max(other.start)
            < self.start.wrapping_add(self.len).min(other.start.wrapping_add(other.len))
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: see `new`. It is only copied from, so a program that changes it meanwhile spoils only its own data.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// Copies a span of the same length, which is this one or lies apart from it.
    #[inline]
    pub(crate) fn fill(self, from: Self, past_cache: bool) {
        assert!(self.len == from.len && (self.start == from.start || !self.overlaps(from)));
        let copy = if past_cache { copy::past_cache } else { copy::through_cache };
        if self.start != from.start {
            // SAFETY: see `new`, and the two do not overlap.
            unsafe { copy(from.start, self.start, self.len) };
        }
    }
}

// SAFETY: see `Span::new`.
unsafe impl SendBuffer for Span {
    fn part(&self, index: usize) -> Option<&[u8]> {
        (index == 0).then(|| self.bytes())
    }
}

// SAFETY: as above.
unsafe impl ReceiveBuffer for Span {
    #[inline]
    fn space(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: see `new`. It is only copied into.
        unsafe { std::slice::from_raw_parts_mut(self.start.cast(), self.len) }
    }
}

/// Memory of the library's own. It is declared before whatever uses its span, and so is dropped after that.
pub struct Scratch {
    _memory: Aligned,
    pub span: Span,
}

impl Scratch {
    pub fn new(len: usize) -> Result<Self, Cause> {
        let mut memory = Aligned::default();
        memory.reserve(len).map_err(|error| Cause::Failed(error.to_string()))?;
        Ok(Self { span: Span { start: memory.spare().as_mut_ptr().cast(), len }, _memory: memory })
    }
}
