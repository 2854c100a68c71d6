//! Receiving a message of frames. It stays in the library's own memory, and one that is not as wanted stays queued.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use super::{Partial, Reader, Receiving, Supply};
use crate::aligned::Aligned;
use crate::frames::{self, Content};
use crate::record::{Source, Stash, Target};
use crate::wake::wait::{Step, done};
use crate::{Error, Result};

/// Takes one short message, if it has the right content.
pub struct Framed {
    content: Content,
    message: Aligned,
    len: usize,
}

impl Framed {
    #[inline]
    pub fn new(content: Content) -> Self {
        Self { content, message: Aligned::default(), len: 0 }
    }

    /// For after the target has taken a message.
    #[inline]
    pub fn into_message(self) -> Aligned {
        self.message
    }
}

impl Target for Framed {
    #[inline]
    fn reserve(&mut self, len: usize) -> Option<&mut [MaybeUninit<u8>]> {
        self.message.reserve(len).ok()?;
        self.len = len;
        Some(&mut self.message.spare()[..len])
    }

    #[inline]
    unsafe fn accepts(&mut self) -> bool {
        // SAFETY: the caller has written what `reserve` gave.
        unsafe { self.message.extend(self.len) };
        frames::check(&self.message, self.content).is_ok()
    }
}

impl Reader {
    /// `copy` stays the same from step to step. It is used only if the message has begun in a buffer of the program's.
    pub fn take_frames(
        &mut self,
        source: &mut dyn Source,
        state: &mut Receiving,
        copy: &mut Aligned,
        content: Content,
    ) -> Result<Step<Aligned>> {
        let mut is_copied = state.has_begun;
        if !is_copied {
            let len = done!(self.next_size(source)?);
            match self.partial.as_mut().filter(|_| self.taken.is_none()).map(|partial| &mut partial.stash) {
                Some(Stash::Own(bytes)) if bytes.is_unused() => bytes.reserve(len)?,
                Some(Stash::Supplied(..)) => is_copied = copy.reserve(len).map(|()| true)?,
                _ => {}
            }
        }
        let message = if is_copied {
            let len = match self.step(source, state, copy.spare()) {
                // The message has just been withdrawn, and the next is longer.
                Err(Error::TooSmall { .. }) => return Ok(Step::Moved(0)),
                step => done!(step?),
            };
            // SAFETY: a receive that is done has written the whole message.
            unsafe { copy.extend(len) };
            std::mem::take(copy)
        } else {
            let Supply::Ready(Stash::Own(message)) = done!(self.take(source, state, &mut None, false)?)
            else {
                unreachable!("nothing is supplied or asked for")
            };
            message
        };
        match frames::check(&message, content) {
            Ok(()) => Ok(Step::Done(message)),
            Err(unexpected) => self.put_back(message).and(Err(unexpected)),
        }
    }

    /// Undoes the receive that has just been done.
    fn put_back(&mut self, message: Aligned) -> Result<()> {
        let total = message.len();
        (self.messages, self.bytes) = (self.messages - 1, self.bytes - total as u64);
        if total as u64 > self.geometry.window {
            self.partial =
                Some(Partial { total, stash: Stash::Own(message), stays_in_stash: true, claim: None });
        } else if self.push_taken_first(&message).is_err() {
            self.taken = None;
            return self.fail(Error::lost(format!("no memory to keep a message of {total} bytes")));
        }
        Ok(())
    }
}
