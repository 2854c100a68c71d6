//! Handing the next message over: into a caller's buffer, or as a buffer of its own.

use std::mem::MaybeUninit;

use super::{Partial, Reader};
use crate::buffer::{Held, ReceiveBuffer};
use crate::record::{HEADER, Record, STEP, Source, Stash};
use crate::sys::copy::copy;
use crate::wake::wait::{Step, done};
use crate::{Error, Result};

/// How far a receive has got with a message in parts. Dropping it half-way needs `Reader::cancel`.
#[derive(Default)]
pub struct Receiving {
    /// The buffer holds the message from the end of the stash up to here.
    pub(super) filled: usize,
    /// How much of the stash has been copied to the buffer. All but its first piece comes after the rest of the
    /// message, so that the sender goes on meanwhile.
    copied: usize,
    pub(super) has_begun: bool,
}

impl Receiving {
    pub fn has_begun(&self) -> bool {
        self.has_begun
    }
}

/// What a step that is done has come to.
#[derive(PartialEq)]
pub enum Supply<T> {
    Ready(T),
    /// It wants a buffer of this size from the caller, who alone can make one.
    Needs(usize),
}

impl<T> Supply<T> {
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Supply<U> {
        match self {
            Self::Ready(value) => Supply::Ready(change(value)),
            Self::Needs(len) => Supply::Needs(len),
        }
    }
}

impl Reader {
    /// Receives into `to`, which stays the same from step to step. Gives the message's length.
    pub fn step(
        &mut self,
        source: &mut dyn Source,
        state: &mut Receiving,
        to: &mut [MaybeUninit<u8>],
    ) -> Result<Step<usize>> {
        if state.has_begun {
            return self.fill(source, state, to);
        }
        let len = done!(self.next_size(source)?);
        let offered = to.len();
        self.begin(source, state, to.get_mut(..len).ok_or(Error::TooSmall { needed: len, offered })?)
    }

    /// The first step of a receive into a buffer that is as long as the next message.
    fn begin(
        &mut self,
        source: &mut dyn Source,
        state: &mut Receiving,
        to: &mut [MaybeUninit<u8>],
    ) -> Result<Step<usize>> {
        match &self.partial {
            _ if self.taken.is_some() => {
                self.read_taken(to);
                self.pop_taken();
                Ok(Step::Done(to.len()))
            }
            None => {
                source.read(to);
                source.advance(Record::Whole(to.len()));
                self.count(to.len());
                Ok(Step::Done(to.len()))
            }
            Some(partial) if partial.stays_in_stash && partial.missing() > 0 => self.absorb(source),
            Some(partial) => {
                *state = Receiving { filled: partial.stash.filled(), copied: 0, has_begun: true };
                self.copy_stash(state, to);
                self.fill(source, state, to)
            }
        }
    }

    /// Copies the next piece of the stash to the buffer, and returns whether that was the last.
    fn copy_stash(&mut self, state: &mut Receiving, to: &mut [MaybeUninit<u8>]) -> bool {
        let stashed = self.partial().stash.bytes();
        let piece = state.copied..stashed.len().min(state.copied + 4 * STEP);
        state.copied = piece.end;
        copy(&stashed[piece.clone()], &mut to[piece]);
        state.copied == stashed.len()
    }

    fn fill(
        &mut self,
        source: &mut dyn Source,
        state: &mut Receiving,
        to: &mut [MaybeUninit<u8>],
    ) -> Result<Step<usize>> {
        self.ended.clone().map_or(Ok(()), Err)?;
        let (total, before) = (self.partial().total, state.filled);
        while state.filled < total.min(before + STEP)
            && let Some(record) = self.next_part(source, total - state.filled)?
        {
            let Record::Part(len) = record else {
                source.advance(record);
                let moved = state.filled - before + HEADER as usize;
                (self.partial, *state) = (None, Receiving::default());
                return Ok(Step::Moved(moved));
            };
            source.read(&mut to[state.filled..state.filled + len]);
            source.advance(record);
            state.filled += len;
        }
        if state.filled < total {
            return Ok(if state.filled == before {
                Step::Blocked
            } else {
                Step::Moved(state.filled - before)
            });
        }
        if !self.copy_stash(state, to) {
            // No deadline applies, or a short one could keep a message that has arrived from ever being read.
            return Ok(Step::Moved(0));
        }
        (self.partial, *state) = (None, Receiving::default());
        self.count(total);
        Ok(Step::Done(total))
    }

    /// Receives a message as a buffer of its own. That is `blank` if the caller has supplied one of the right
    /// size. If not, it asks for one where it `may_ask`, and otherwise uses memory of its own.
    pub fn take(
        &mut self,
        source: &mut dyn Source,
        state: &mut Receiving,
        blank: &mut Option<Held<dyn ReceiveBuffer>>,
        may_ask: bool,
    ) -> Result<Step<Supply<Stash>>> {
        let step = if let Some(buffer) = blank.as_mut().filter(|_| state.has_begun) {
            self.fill(source, state, buffer.space())?
        } else {
            let len = done!(self.next_size(source)?);
            blank.take_if(|buffer| buffer.space().len() != len);
            self.supply(blank);
            let stays = |partial: &Partial| match &partial.stash {
                Stash::Supplied(..) => true,
                stash if may_ask || blank.is_some() => {
                    partial.stays_in_stash && !stash.is_unused() && partial.missing() > 0
                }
                Stash::Own(_) => true,
            };
            if self.taken.is_none() && self.partial.as_ref().is_some_and(stays) {
                return self.take_stash(source, may_ask);
            }
            match blank {
                Some(buffer) => self.begin(source, state, buffer.space())?,
                None if may_ask => return Ok(Step::Done(Supply::Needs(len))),
                None => {
                    let mut message = Stash::default();
                    done!(self.begin(source, state, message.spare(len, len)?)?);
                    // SAFETY: a receive that is done has written the whole message.
                    unsafe { message.extend(len) };
                    return Ok(Step::Done(Supply::Ready(message)));
                }
            }
        };
        Ok(step.map(|len| Supply::Ready(Stash::Supplied(blank.take().expect("it was filled"), len))))
    }

    /// Finishes the message in its stash, and gives that, unless a caller who `may_ask` should copy it.
    fn take_stash(&mut self, source: &mut dyn Source, may_ask: bool) -> Result<Step<Supply<Stash>>> {
        let step = self.absorb(source)?;
        let wanted = |stash: &Stash| !may_ask || matches!(stash, Stash::Supplied(..));
        let Some(whole) = self.partial.take_if(|partial| partial.missing() == 0 && wanted(&partial.stash))
        else {
            return Ok(step);
        };
        self.count(whole.total);
        Ok(Step::Done(Supply::Ready(whole.stash)))
    }

    /// Makes `blank` the stash of the message that has begun, if it is of that size and comes in time.
    pub fn supply(&mut self, blank: &mut Option<Held<dyn ReceiveBuffer>>) {
        if let Some(partial) =
            self.partial.as_mut().filter(|partial| partial.stash.is_unused() && self.taken.is_none())
            && let Some(buffer) = blank.take_if(|buffer| buffer.space().len() == partial.total)
        {
            partial.stash = Stash::Supplied(buffer, 0);
        }
    }

    /// Gives up a receive, keeping what `to` holds for the next one.
    pub fn cancel(&mut self, state: &mut Receiving, to: &[MaybeUninit<u8>]) {
        self.stop_fetching(state);
        let Receiving { filled, has_begun: true, .. } = std::mem::take(state) else { return };
        let Some(partial) = &mut self.partial else { return };
        let kept = &to[partial.stash.filled()..filled];
        let Ok(place) = partial.stash.spare(kept.len(), partial.total) else {
            return self
                .end(Error::lost(format!("no memory to keep {filled} bytes of an interrupted receive")));
        };
        place.copy_from_slice(kept);
        // SAFETY: `fill` wrote these bytes of `to`, and they have just been copied.
        unsafe { partial.stash.extend(kept.len()) };
        partial.stays_in_stash |= filled > 0;
    }
}
