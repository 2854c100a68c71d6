//! Every touch of shared memory. The loom models put their own memory in its place.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use crate::sys::copy;
use crate::sys::memory::{self, Mapping};
use crate::sys::sync::AtomicU64;

/// What lies at the start of a region.
///
/// # Safety
/// It is all atomics, because the peer may write any of it at any time.
pub unsafe trait Header {}

pub struct Region<H>(Mapping, PhantomData<H>);

impl<H: Header> Region<H> {
    /// `None` unless the mapping has exactly `size` bytes.
    pub fn new(mapping: Mapping, size: usize) -> Option<Self> {
        assert!(size >= size_of::<H>());
        (mapping.size() == size).then_some(Self(mapping, PhantomData))
    }

    #[inline]
    pub fn header(&self) -> &H {
        // SAFETY: the mapping is page-aligned and long enough, and any bytes are a valid header.
        unsafe { &*self.0.base().cast() }
    }

    pub fn size(&self) -> usize {
        self.0.size()
    }

    pub fn bytes_from(&self, offset: usize) -> Bytes {
        Bytes(self.0.base().wrapping_add(offset))
    }

    pub fn raw(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.0.base(), self.0.size())
    }

    pub fn detach(&self) {
        self.0.detach();
    }
}

/// Part of a region. For every call, the region must be alive, and the place inside it and past its header.
pub struct Bytes(*mut u8);

// SAFETY: it is an address and no more; whoever follows it answers for that.
unsafe impl Send for Bytes {}

impl Bytes {
    /// The place must also be a multiple of 8.
    #[inline]
    pub unsafe fn word(&self, at: usize) -> &AtomicU64 {
        // SAFETY: the caller vouches for the place.
        unsafe { AtomicU64::from_ptr(self.0.add(at).cast()) }
    }

    #[inline(always)]
    pub unsafe fn write(&self, at: usize, bytes: &[u8], past_cache: bool) {
        // SAFETY: the caller vouches for the place, and no reference to a region's bytes exists.
        unsafe { copier(past_cache)(bytes.as_ptr(), self.0.add(at), bytes.len()) }
    }

    #[inline(always)]
    pub unsafe fn read(&self, at: usize, to: &mut [MaybeUninit<u8>], past_cache: bool) {
        // SAFETY: as above. A peer that writes meanwhile spoils only the content of its own message.
        unsafe { copier(past_cache)(self.0.add(at), to.as_mut_ptr().cast(), to.len()) }
    }

    #[inline]
    pub fn address(&self, at: usize) -> *const u8 {
        self.0.wrapping_add(at)
    }

    #[inline]
    pub fn prefetch(&self, at: usize) {
        copy::prefetch(self.0.wrapping_add(at));
    }

    pub fn populate(&self, at: usize, len: usize) {
        memory::populate(self.0.wrapping_add(at), len);
    }
}

#[inline(always)]
fn copier(past_cache: bool) -> unsafe fn(*const u8, *mut u8, usize) {
    if past_cache { copy::past_cache } else { copy::through_cache }
}
