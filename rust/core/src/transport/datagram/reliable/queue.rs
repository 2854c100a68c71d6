//! The bytes of a stream that are still needed, in pooled blocks. An empty queue holds none.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::mem::MaybeUninit;

use super::blocks::{BLOCK, Block, BlockPool};
use crate::sys::copy::{as_target, copy, spread};

#[inline(always)]
fn fill(place: &mut [u8], bytes: &[u8]) {
    // SAFETY: `copy` writes only initialised bytes.
    copy(bytes, unsafe { as_target(place) });
}

#[derive(Default)]
pub struct ByteQueue {
    /// A hole, where nothing has been written yet, costs no block.
    blocks: VecDeque<Option<Block>>,
    /// The number of the first block in the stream.
    first: u64,
}

impl ByteQueue {
    #[inline]
    fn locate(&self, offset: u64) -> (usize, usize) {
        ((offset / BLOCK as u64 - self.first) as usize, offset as usize % BLOCK)
    }

    /// `offset` is at or above what was last released.
    #[inline(always)]
    pub fn write(&mut self, offset: u64, bytes: &[u8], pool: &mut BlockPool) {
        match self.run_mut(offset).get_mut(..bytes.len()) {
            Some(place) => fill(place, bytes),
            None => self.write_across(offset, bytes, pool),
        }
    }

    fn write_across(&mut self, offset: u64, mut bytes: &[u8], pool: &mut BlockPool) {
        let (mut index, mut at) = self.locate(offset);
        while !bytes.is_empty() {
            if index >= self.blocks.len() {
                self.blocks.resize_with(index + 1, || None);
            }
            let (piece, rest) = bytes.split_at(bytes.len().min(BLOCK - at));
            fill(&mut self.blocks[index].get_or_insert_with(|| pool.take())[at..at + piece.len()], piece);
            (bytes, index, at) = (rest, index + 1, 0);
        }
    }

    /// The rest of the block from `offset` on, which is enough for most short records.
    #[inline]
    pub fn run_mut(&mut self, offset: u64) -> &mut [u8] {
        let (index, at) = self.locate(offset);
        self.blocks.get_mut(index).and_then(Option::as_mut).map_or(&mut [], |block| &mut block[at..])
    }

    #[inline]
    fn run(&self, offset: u64) -> &[u8] {
        let (index, at) = self.locate(offset);
        self.blocks.get(index).and_then(Option::as_ref).map_or(&[], |block| &block[at..])
    }

    /// Copies out bytes that have been written.
    #[inline(always)]
    pub fn read(&self, offset: u64, to: &mut [MaybeUninit<u8>]) {
        // A bare notice reads nothing, at an offset that may have been released.
        if to.is_empty() {
            return;
        }
        match self.run(offset).get(..to.len()) {
            Some(bytes) => copy(bytes, to),
            None => self.read_across(offset, to),
        }
    }

    fn read_across(&self, offset: u64, to: &mut [MaybeUninit<u8>]) {
        spread(self.pieces(offset, to.len()), to, copy);
    }

    /// Bytes that have been written, as they lie in the blocks.
    #[inline]
    pub fn pieces(&self, mut offset: u64, len: usize) -> impl Iterator<Item = &[u8]> {
        let end = offset + len as u64;
        std::iter::from_fn(move || {
            let run = (offset < end).then(|| self.run(offset))?;
            assert!(!run.is_empty(), "only written bytes are read");
            let piece = &run[..run.len().min((end - offset) as usize)];
            offset += piece.len() as u64;
            Some(piece)
        })
    }

    #[inline(always)]
    pub fn read_to_slice(&self, offset: u64, to: &mut [u8]) {
        // SAFETY: `read` writes only initialised bytes.
        self.read(offset, unsafe { as_target(to) });
    }

    /// Lets go of the bytes below `offset`. If that is `everything`, the last block goes too.
    #[inline]
    pub fn release(&mut self, offset: u64, everything: bool, pool: &mut BlockPool) {
        let whole = if everything { self.blocks.len() } else { self.locate(offset).0.min(self.blocks.len()) };
        for _ in 0..whole {
            pool.give(self.blocks.pop_front().flatten());
        }
        self.first = offset / BLOCK as u64;
    }

    pub fn shrink(&mut self) {
        if self.blocks.is_empty() {
            self.blocks.shrink_to(4);
        }
    }
}
