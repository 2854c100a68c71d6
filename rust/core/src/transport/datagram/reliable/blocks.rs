//! The blocks in which all of an endpoint's streams keep their bytes.
//!
//! They are cut from mapped slabs, and not from the heap, so that running out of them is an error and so that a
//! burst's memory can go back to the system.
#![allow(unsafe_code)]

use std::alloc::{Layout, handle_alloc_error};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use crate::sys::memory::Mapping;
use crate::sys::reserve;

pub const BLOCK: usize = 8192;
const PER_SLAB: usize = 32;
const SLAB: usize = PER_SLAB * BLOCK;
/// Spare blocks that an endpoint keeps: enough for a default window each way.
const SPARE: usize = 1200;

/// The sole right to one block of a slab.
pub struct Block {
    bytes: *mut [u8; BLOCK],
    slab: Arc<Mapping>,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for Block {}

impl Deref for Block {
    type Target = [u8; BLOCK];

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        // SAFETY: the bytes lie in the slab, which starts zeroed, and no other block covers them.
        unsafe { &*self.bytes }
    }
}

impl DerefMut for Block {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.bytes }
    }
}

#[derive(Default)]
pub struct BlockPool {
    /// A stack with room for all the blocks, so that giving one back allocates nothing.
    free: Vec<Block>,
    slabs: usize,
    /// The fewest blocks that have been free since the last `trim`.
    unused: usize,
}

impl BlockPool {
    /// Makes sure of the blocks for `len` bytes, wherever they start. Returns `false` without the memory.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> bool {
        let needed = len / BLOCK + 2;
        self.free.len() >= needed || self.grow_to(needed)
    }

    #[cold]
    fn grow_to(&mut self, needed: usize) -> bool {
        let slabs = (needed - self.free.len()).div_ceil(PER_SLAB);
        reserve::has_headroom(slabs * SLAB) && (0..slabs).all(|_| self.add_slab())
    }

    fn add_slab(&mut self) -> bool {
        let has_room = self.free.try_reserve((self.slabs + 1) * PER_SLAB - self.free.len()).is_ok();
        let Some(slab) = Mapping::private(SLAB).ok().filter(|_| has_room).map(Arc::new) else { return false };
        let block =
            |index| Block { bytes: slab.base().wrapping_add(index * BLOCK).cast(), slab: slab.clone() };
        self.free.extend((0..PER_SLAB).rev().map(block));
        self.slabs += 1;
        true
    }

    /// Only the records that end a stream or a message come here without `reserve`. They may use the headroom.
    #[inline]
    pub(super) fn take(&mut self) -> Block {
        loop {
            if let Some(block) = self.free.pop() {
                self.unused = self.unused.min(self.free.len());
                return block;
            }
            if !self.add_slab() && !reserve::release() {
                handle_alloc_error(Layout::new::<[u8; SLAB]>());
            }
        }
    }

    #[inline]
    pub(super) fn give(&mut self, block: Option<Block>) {
        self.free.extend(block);
    }

    pub fn has_surplus(&self) -> bool {
        self.free.len() >= SPARE + PER_SLAB
    }

    /// Unmaps the slabs that have not been needed since the last call, but for the spare ones.
    pub fn trim(&mut self) {
        let mut surplus = self.unused.saturating_sub(SPARE) / PER_SLAB;
        if surplus > 0 {
            self.free.sort_unstable_by_key(|block| std::cmp::Reverse(block.bytes));
            let mut end = self.free.len();
            while surplus > 0 && end >= PER_SLAB {
                let run = end - PER_SLAB..end;
                end -= 1;
                if Arc::ptr_eq(&self.free[run.start].slab, &self.free[end].slab) {
                    (end, surplus, self.slabs) = (run.start, surplus - 1, self.slabs - 1);
                    self.free.drain(run);
                }
            }
        }
        self.unused = self.free.len();
    }

    /// The bytes that are mapped.
    pub fn size(&self) -> usize {
        self.slabs * SLAB
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trim_unmaps_only_whole_slabs_that_went_unused() {
        let mut pool = BlockPool::default();
        let mut taken: Vec<_> = (0..100 * PER_SLAB).map(|_| Some(pool.take())).collect();
        let mut kept: Vec<_> = taken.iter_mut().step_by(2 * PER_SLAB).filter_map(Option::take).collect();
        kept.iter_mut().for_each(|block| block.fill(7));
        taken.into_iter().for_each(|block| pool.give(block));
        pool.trim();
        assert_eq!(pool.size(), 100 * SLAB);
        pool.trim();
        assert_eq!(pool.size(), 50 * SLAB);
        assert!(kept.iter().all(|block| **block == [7; BLOCK]));
        kept.into_iter().for_each(|block| pool.give(Some(block)));
        (0..2).for_each(|_| pool.trim());
        assert!(!pool.has_surplus() && pool.size() >= SPARE * BLOCK);
    }
}
