//! The records that have left the kernel and that the program has not read, in the buffers in which they arrived.

use std::collections::VecDeque;
use std::mem::MaybeUninit;

use super::frame::{MAX_RECORDS, PREFIX};
use crate::sys::copy::{copy, spread};
use crate::sys::reserve;
use crate::transport::protection::TAG;

/// Short frames are copied into buffers of this size, so that the memory follows the bytes and not the frames.
pub const SMALL: usize = 4096;
/// A buffer that any frame fits. A few of these are kept for the next frames.
const FULL: usize = PREFIX + MAX_RECORDS + TAG;
const SPARE: usize = 8;

struct Chunk {
    /// The place in the stream of `bytes[skip]`.
    start: u64,
    skip: usize,
    bytes: Vec<u8>,
}

impl Chunk {
    #[inline]
    fn end(&self) -> u64 {
        self.start + (self.bytes.len() - self.skip) as u64
    }

    #[inline]
    fn from(&self, position: u64) -> &[u8] {
        &self.bytes[self.skip + position.saturating_sub(self.start) as usize..]
    }
}

#[derive(Default)]
pub struct Queue {
    /// Each holds a multiple of 8 bytes, so that no record's header lies in two.
    chunks: VecDeque<Chunk>,
    spare: Vec<Vec<u8>>,
    /// The places in the stream of the first byte and of the one after the last.
    pub start: u64,
    pub end: u64,
}

impl Queue {
    #[inline]
    pub fn len(&self) -> u64 {
        self.end - self.start
    }

    /// An empty buffer with room for `len` bytes, or `None` without the memory.
    pub fn buffer(&mut self, len: usize) -> Option<Vec<u8>> {
        let len = if len > FULL / 2 { FULL } else { len.max(SMALL) };
        self.chunks.try_reserve(2).ok()?;
        if let Some(index) = self.spare.iter().rposition(|spare| spare.capacity() == len) {
            return Some(self.spare.swap_remove(index));
        }
        // The check costs two system calls, which a queue that is not growing does without.
        let has_memory = self.chunks.len() % 8 != 7 || reserve::has_headroom(8 * FULL);
        let mut buffer = Vec::new();
        (has_memory && buffer.try_reserve_exact(len).is_ok()).then_some(buffer)
    }

    /// Makes sure that `extend` can take `len` bytes. Returns `false` without the memory.
    #[inline]
    pub fn reserve(&mut self, len: usize) -> bool {
        len == 0
            || self.chunks.back().is_some_and(|last| last.bytes.capacity() - last.bytes.len() >= len)
            || self.buffer(len).map(|bytes| self.push(bytes, 0)).is_some()
    }

    #[inline]
    pub fn extend(&mut self, records: &[u8]) {
        self.chunks.back_mut().into_iter().for_each(|last| last.bytes.extend_from_slice(records));
        self.end += records.len() as u64;
    }

    /// Takes a buffer whose records begin at `skip`.
    pub fn push(&mut self, bytes: Vec<u8>, skip: usize) {
        let chunk = Chunk { start: self.end, skip, bytes };
        self.end = chunk.end();
        self.chunks.push_back(chunk);
    }

    /// The index of the chunk that has the byte at `position`.
    #[inline]
    fn find(&self, position: u64) -> usize {
        if position < self.chunks[0].end() { 0 } else { self.chunks.partition_point(|c| c.end() <= position) }
    }

    /// The 8 bytes that lie `skip` ahead, if they have arrived.
    #[inline]
    pub fn word(&self, skip: u64) -> Option<u64> {
        let position = (skip < self.len()).then_some(self.start + skip)?;
        self.chunks[self.find(position)].from(position).first_chunk().copied().map(u64::from_le_bytes)
    }

    /// Copies out bytes that have arrived, from `skip` ahead.
    #[inline]
    pub fn read(&self, skip: u64, to: &mut [MaybeUninit<u8>]) {
        let (position, mut left) = (self.start + skip, to.len());
        if let Some(bytes) = self.chunks[0].from(position).get(..left) {
            return copy(bytes, to);
        }
        let pieces = self.chunks.iter().map_while(|chunk| {
            let bytes = chunk.from(position);
            let piece = (left > 0).then(|| &bytes[..bytes.len().min(left)])?;
            left -= piece.len();
            Some(piece)
        });
        spread(pieces, to, copy);
    }

    #[inline]
    pub fn advance(&mut self, len: u64) {
        self.start += len;
        while self.chunks.front().is_some_and(|first| first.end() <= self.start) {
            self.chunks.pop_front().into_iter().for_each(|chunk| self.recycle(chunk.bytes));
        }
    }

    pub fn recycle(&mut self, mut buffer: Vec<u8>) {
        if self.spare.len() < SPARE && matches!(buffer.capacity(), SMALL | FULL) {
            buffer.clear();
            self.spare.push(buffer);
        }
    }

    /// Gives back the memory that holds nothing.
    pub fn trim(&mut self) {
        self.spare = Vec::new();
        self.chunks.shrink_to(4);
    }
}
