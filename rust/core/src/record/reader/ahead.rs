//! Reading ahead: taking a long message off the stream before the program asks, so that its sender can go on.
//!
//! The stream is read in order, so short messages that stand before the long one are taken too.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::mem::MaybeUninit;

use super::Reader;
use crate::budget::Claim;
use crate::record::{HEADER, PART, Record, STEP, Source, Stash, Target};
use crate::sys::copy::copy;
use crate::wake::wait::{Step, done};
use crate::{Error, Result};

/// The most records that one step looks over.
const SCAN: usize = 4096;

/// Whole messages that have been taken off the stream, and that come before all that is still there.
#[derive(Default)]
pub(super) struct Taken {
    lens: VecDeque<u32>,
    bytes: VecDeque<u8>,
}

/// A message that is longer than the window, and not yet whole in the stash.
#[derive(Clone, Copy)]
pub struct Long {
    pub total: u64,
    /// The place of its `Begin` in the stream.
    start: u64,
    /// Whether the connection has room for it: it holds no other long message, and few enough short ones.
    pub has_room: bool,
    pub is_claimed: bool,
}

impl Reader {
    /// The length of the first of the messages that were taken, if any is left.
    pub(super) fn taken_len(&self) -> Option<usize> {
        Some(*self.taken.as_ref()?.lens.front()? as usize)
    }

    /// Copies the first message that was taken to `to`, which has its length.
    pub(super) fn read_taken(&self, to: &mut [MaybeUninit<u8>]) {
        let Some((front, back)) = self.taken.as_ref().map(|taken| taken.bytes.as_slices()) else { return };
        let (first, second) = to.split_at_mut(to.len().min(front.len()));
        copy(&front[..first.len()], first);
        copy(&back[..second.len()], second);
    }

    pub(super) fn pop_taken(&mut self) {
        let Some((len, taken)) = self.taken_len().zip(self.taken.as_mut()) else { return };
        taken.bytes.drain(..len);
        taken.lens.pop_front();
        self.taken.take_if(|taken| taken.lens.is_empty());
        self.count(len);
    }

    #[cold]
    pub(super) fn try_read_taken(&mut self, target: &mut impl Target, limit: usize) -> usize {
        let mut count = 0;
        while count < limit
            && let Some(len @ ..=PART) = self.taken_len()
            && let Some(place) = target.reserve(len)
        {
            self.read_taken(place);
            // SAFETY: `read_taken` has filled the place.
            if !unsafe { target.accepts() } {
                break;
            }
            self.pop_taken();
            count += 1;
        }
        count
    }

    fn push_taken(&mut self, message: &[u8]) -> Result<()> {
        let mut taken = self.taken.take().unwrap_or_default();
        let has_room = taken.bytes.try_reserve(message.len()).is_ok() && taken.lens.try_reserve(1).is_ok();
        if has_room {
            taken.bytes.extend(message);
            taken.lens.push_back(message.len() as u32);
        }
        self.taken = Some(taken).filter(|taken| !taken.lens.is_empty());
        if has_room { Ok(()) } else { Err(Error::NoMemory(message.len())) }
    }

    pub(super) fn push_taken_first(&mut self, message: &[u8]) -> Result<()> {
        self.push_taken(message)?;
        if let Some(taken) = &mut self.taken {
            taken.bytes.rotate_right(message.len());
            taken.lens.rotate_right(1);
        }
        Ok(())
    }

    /// Looks for the first long message whose sender may be waiting for us.
    pub fn find_long(&mut self, source: &mut dyn Source) -> Result<Step<Option<Long>>> {
        match self.next_size_in_stream(source)? {
            Step::Blocked => return Ok(Step::Done(None)),
            step => done!(step),
        };
        let held = self.partial.as_ref().filter(|partial| partial.total as u64 > self.geometry.window);
        if let Some(partial) = held.filter(|partial| partial.missing() > 0) {
            let (total, is_claimed) = (partial.total as u64, partial.claim.is_some());
            return Ok(Step::Done(Some(Long { total, start: 0, has_room: true, is_claimed })));
        }
        let (holds_one, head) = (held.is_some(), source.position());
        self.scanned = self.scanned.max(head);
        for _ in 0..SCAN {
            let skip = self.scanned - head;
            let Some(record) =
                (skip < self.geometry.capacity).then(|| source.peek(skip).ok()).flatten().flatten()
            else {
                return Ok(Step::Done(None));
            };
            if let Record::Begin(total) = record
                && total > self.geometry.window
                && self.look_ahead(source, skip + HEADER, total as usize).1 != Some(false)
            {
                let taken = self.taken.as_ref().map_or(0, |taken| taken.bytes.len() + 4 * taken.lens.len());
                let has_room = !holds_one && taken as u64 + skip <= self.geometry.capacity;
                let is_claimed = self.claim.as_ref().is_some_and(|(start, _)| *start == self.scanned);
                return Ok(Step::Done(Some(Long { total, start: self.scanned, has_room, is_claimed })));
            }
            self.scanned += record.size();
        }
        Ok(Step::Moved(SCAN * HEADER as usize))
    }

    /// Ties a claim to the message that `find_long` has just given, until that is received or withdrawn.
    pub fn attach_claim(&mut self, long: Long, claim: Claim) {
        match self.partial.as_mut().filter(|partial| partial.total as u64 > self.geometry.window) {
            Some(partial) => partial.claim = Some(claim),
            None => self.claim = Some((long.start, claim)),
        }
    }

    /// One step towards having the message that `find_long` has just given whole in the stash.
    pub fn read_ahead(&mut self, source: &mut dyn Source, long: Long) -> Result<Step<()>> {
        let (before, held_short) = (source.position(), self.holds_short());
        while source.position() < long.start.min(before + STEP as u64) || self.holds_short() {
            let len = done!(self.next_size_in_stream(source)?);
            if self.partial.is_none() {
                let mut message = Stash::default();
                source.read(message.spare(len, len)?);
                // SAFETY: `read` has just written these bytes.
                unsafe { message.extend(len) };
                self.push_taken(message.bytes())?;
                source.advance(Record::Whole(len));
            } else if let Some(mut whole) =
                self.partial.take_if(|partial| partial.missing() == 0 && len as u64 <= self.geometry.window)
            {
                self.push_taken(whole.stash.bytes()).inspect_err(|_| self.partial = Some(whole))?;
            } else {
                return self.absorb(source);
            }
        }
        match source.position() - before {
            // A short message that was whole in the stash has been taken with no move in the stream.
            0 if !held_short => self.absorb(source),
            moved => Ok(Step::Moved(moved as usize)),
        }
    }

    /// Whether the message that has begun fits the window.
    fn holds_short(&self) -> bool {
        self.partial.as_ref().is_some_and(|partial| partial.total as u64 <= self.geometry.window)
    }
}
