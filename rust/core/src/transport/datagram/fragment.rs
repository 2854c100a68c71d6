//! Pooled buffers, after Open MPI's UD transport. All peers of an endpoint share them.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;

use crate::sys::memory::Mapping;

/// A UD queue pair writes the routing header in front of what it receives. Every device leaves this room.
pub const GRH: usize = 40;
const HEADER_ONLY: usize = 256;
const EAGER: usize = 2048;

/// Where a fragment's bytes lie, for a device to hand to the kernel or the adapter.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub address: *mut u8,
    pub len: usize,
    /// What the device returned when the slab was registered.
    pub key: u32,
}

// SAFETY: a span is an address and no more; whoever follows it answers for that.
unsafe impl Send for Span {}

/// The sole right to one buffer of a slab.
pub struct Fragment {
    slab: Arc<Mapping>,
    start: usize,
    capacity: usize,
    key: u32,
    class: u8,
}

impl Fragment {
    #[inline]
    pub fn span(&self) -> Span {
        Span { address: self.slab.base().wrapping_add(self.start), len: self.capacity, key: self.key }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the range lies in the slab, which starts zeroed, and no other fragment covers it. A device
        // writes to it only while it owns the fragment.
        unsafe { std::slice::from_raw_parts(self.span().address, self.capacity) }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`. A device reads it only while the send ring owns the fragment.
        unsafe { std::slice::from_raw_parts_mut(self.span().address, self.capacity) }
    }
}

/// Makes a slab known to the device, and returns its key.
pub type Register<'a> = &'a mut dyn FnMut(&Arc<Mapping>) -> io::Result<u32>;

fn carve(count: usize, capacity: usize, class: u8, register: Register) -> io::Result<Vec<Fragment>> {
    let stride = capacity.next_multiple_of(64);
    let slab = Arc::new(Mapping::private(count * stride)?);
    let key = register(&slab)?;
    let fragment = |index| Fragment { slab: slab.clone(), start: index * stride, capacity, key, class };
    Ok((0..count).rev().map(fragment).collect())
}

/// Receive buffers. Any datagram can land in any of them, so all have the largest size.
pub fn receive_fragments(count: usize, size: usize, register: Register) -> io::Result<Vec<Fragment>> {
    carve(count, GRH + size, 0, register)
}

struct Pool {
    /// A stack, so that the few buffers in use stay in the cache and the rest are never touched.
    free: Vec<Fragment>,
    capacity: usize,
    low: usize,
}

/// Send buffers in three classes: header-only, eager and max.
pub struct SendPools([Pool; 3]);

impl SendPools {
    pub fn new(
        small_count: usize,
        max_count: usize,
        max_size: usize,
        register: Register,
    ) -> io::Result<Self> {
        let mut pool = |class, count: usize, capacity: usize| -> io::Result<Pool> {
            let capacity = capacity.min(max_size);
            Ok(Pool { free: carve(count, capacity, class, register)?, capacity, low: count / 8 })
        };
        Ok(Self([
            pool(0, small_count, HEADER_ONLY)?,
            pool(1, small_count, EAGER)?,
            pool(2, max_count, max_size)?,
        ]))
    }

    /// A fragment of the smallest class that holds `len` bytes.
    #[inline]
    pub fn take(&mut self, len: usize) -> Option<Fragment> {
        self.0.iter_mut().find(|pool| pool.capacity >= len)?.free.pop()
    }

    /// Whether the class of this fragment is running out, so that its post must be signalled.
    #[inline]
    pub fn runs_low(&self, fragment: &Fragment) -> bool {
        let pool = &self.0[usize::from(fragment.class)];
        pool.free.len() == pool.low || pool.free.is_empty()
    }

    #[inline]
    pub fn give(&mut self, fragment: Fragment) {
        self.0[usize::from(fragment.class)].free.push(fragment);
    }
}
