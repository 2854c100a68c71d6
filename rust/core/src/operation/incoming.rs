//! The receiving side of a connection: its queue of receives, and the steps of the one at the head.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::sync::Arc;

use super::queue::{Queue, Slot};
use super::read_ahead::ReadAhead;
use super::{Driver, Outcome};
use crate::aligned::Aligned;
use crate::buffer::{Held, ReceiveBuffer};
use crate::frames::Content;
use crate::progress::Next;
use crate::record::{Reader, Receiving, Supply, Target};
use crate::transport::Receiver;
use crate::wake::descriptor::Readiness;
use crate::wake::wait::Step;
use crate::{Error, Result};

/// What a receive is to give.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    /// The next message's length. The message stays.
    Size,
    /// The message in the caller's buffer, and its length.
    Into,
    /// The message as a buffer of its own.
    Message,
    /// The message in aligned memory, if it is frames with this content.
    Frames(Content),
}

pub struct Receive {
    goal: Goal,
    buffer: Option<Held<dyn ReceiveBuffer>>,
    /// Takes the place of `buffer` for frames.
    own: Aligned,
    state: Receiving,
}

fn space<'a>(
    buffer: &'a mut Option<Held<dyn ReceiveBuffer>>,
    own: &'a mut Aligned,
) -> &'a mut [MaybeUninit<u8>] {
    buffer.as_mut().map_or(own.spare(), |buffer| buffer.space())
}

pub struct Incoming {
    receiver: Receiver,
    /// An adapter may be writing to the head's buffer, so this is dropped before the queue.
    pub reader: Reader,
    pub queue: Queue<Receive>,
    /// A selector has found the queue in its way, and must be told when that is empty.
    pub is_awaited: bool,
    read_ahead: ReadAhead,
    /// The progress thread is to look at the connection again once the queue is empty.
    pub wants_look: bool,
    /// Counts the steps of selectors that will come back for the next one.
    pub selects: u64,
    pub readiness: Readiness,
    /// The link has been told that the reader found the peer lost.
    pub has_failed_link: bool,
    /// Whether the latest receive was one that could return a selector's buffer without a copy.
    takes_supplied: bool,
}

impl Incoming {
    pub fn new(receiver: Receiver, reader: Reader, read_ahead: ReadAhead) -> Self {
        let (queue, is_awaited, wants_look, selects, readiness, has_failed_link) = Default::default();
        Self {
            receiver,
            reader,
            queue,
            is_awaited,
            read_ahead,
            wants_look,
            selects,
            readiness,
            has_failed_link,
            takes_supplied: true,
        }
    }

    #[inline(always)]
    pub fn try_receive(&mut self, target: &mut impl Target, limit: usize, glance: bool) -> usize {
        if self.queue.is_empty() {
            self.receiver.try_read(&mut self.reader, target, limit, glance)
        } else {
            0
        }
    }

    pub fn start(
        &mut self,
        driver: Driver,
        slot: &Arc<Slot>,
        goal: Goal,
        buffer: Option<Held<dyn ReceiveBuffer>>,
    ) -> Result<()> {
        if goal != Goal::Size {
            self.takes_supplied = goal == Goal::Message;
        }
        let receive = Receive { goal, buffer, own: Aligned::default(), state: Receiving::default() };
        self.queue.push(driver, slot, receive, |receive| receive.state.has_begun())
    }

    #[inline]
    pub fn try_finish(&mut self, slot: &Arc<Slot>, target: &mut impl Target) {
        if self.queue.is_head(slot) && self.receiver.try_read(&mut self.reader, target, 1, false) == 1 {
            self.queue.retire(0, Ok(Outcome::Nothing));
        }
    }

    /// Answers `Supply::Needs`.
    pub fn supply(&mut self, slot: &Arc<Slot>, buffer: Held<dyn ReceiveBuffer>) {
        if let Some(receive) = self.queue.work_mut(slot).filter(|receive| receive.buffer.is_none()) {
            receive.buffer = Some(buffer);
        }
    }

    /// One bounded step of the head. It is ready when the head has its result.
    pub fn step(&mut self, may_ask: bool) -> Step<Supply<()>> {
        match self.step_head(may_ask).map(Step::value) {
            Ok(Ok(Supply::Ready(outcome))) => self.queue.retire(0, Ok(outcome)),
            Ok(Ok(Supply::Needs(len))) => return Step::Done(Supply::Needs(len)),
            Ok(Err(step)) => return step,
            Err(error) => {
                // A message that was put back has become ready with no change to the link.
                self.is_awaited |= matches!(error, Error::Unexpected(_));
                self.withdraw(0, error);
            }
        }
        Step::Done(Supply::Ready(()))
    }

    fn step_head(&mut self, may_ask: bool) -> Result<Step<Supply<Outcome>>> {
        let Self { receiver, reader, queue, .. } = self;
        let Some(Receive { goal, buffer, own, state }) = queue.head().map(|head| &mut head.work) else {
            return Ok(Step::Blocked);
        };
        let sized = |len| Supply::Ready(Outcome::Size(len));
        let step = receiver.with_source(|source| match goal {
            Goal::Size => Ok(reader.next_size(source)?.map(sized)),
            Goal::Into => Ok(reader.step(source, state, space(buffer, own))?.map(sized)),
            Goal::Message => {
                Ok(reader.take(source, state, buffer, may_ask)?.map(|taken| taken.map(Outcome::Message)))
            }
            Goal::Frames(content) => Ok(reader
                .take_frames(source, state, own, *content)?
                .map(|message| Supply::Ready(Outcome::Frames(*content, message)))),
        })?;
        // SAFETY: the queue owns the buffer, and a receive that is not done leaves it only after `Reader::cancel`.
        unsafe { receiver.or_fetch(step, reader, state, space(buffer, own)) }
    }

    pub fn cancel(&mut self, slot: &Arc<Slot>, cause: Error) {
        if let Some(index) = self.queue.position(slot) {
            self.withdraw(index, cause);
        }
    }

    /// Ends an operation so that nothing is lost.
    fn withdraw(&mut self, index: usize, cause: Error) {
        if let Some(head) = self.queue.head().filter(|_| index == 0) {
            self.reader.cancel(&mut head.work.state, space(&mut head.work.buffer, &mut head.work.own));
        }
        self.queue.retire(index, Err(cause));
    }

    /// The progress thread's step. While this end `is_sending`, its program is not about to receive.
    pub fn advance(&mut self, now: u64, is_sending: bool) -> Next {
        self.wants_look = self.read_ahead.is_due();
        if !self.queue.is_empty() {
            return self.queue.stand_back(now).unwrap_or_else(|| Next::after(&self.step(false)));
        }
        if !self.wants_look {
            return Next::Idle;
        }
        if let Some(until) =
            self.read_ahead.pause(self.reader.messages + self.selects, now).filter(|_| !is_sending)
        {
            self.wants_look = false;
            return Next::At(until);
        }
        let next = self.read_ahead.step(&mut self.receiver, &mut self.reader, now);
        self.wants_look = self.read_ahead.is_due();
        next
    }

    pub fn has_knock(&self) -> bool {
        self.read_ahead.is_due()
    }

    /// Whether the peer waits for this end to read, and nothing here is reading.
    pub fn holds_up_peer(&self) -> bool {
        self.read_ahead.holds_up_peer && self.queue.is_empty()
    }

    /// One step towards a receive that would return or raise at once. It takes the next message in if it must.
    pub fn make_ready(&mut self, may_ask: bool) -> Step<Supply<()>> {
        if !self.queue.is_empty() {
            self.is_awaited = true;
            return Step::Blocked;
        }
        let Self { receiver, reader, takes_supplied, .. } = self;
        let step = receiver.with_source(|source| reader.make_ready(source, may_ask && *takes_supplied));
        // SAFETY: a receive that has not begun gives no buffer to write to.
        step.and_then(|step| unsafe { receiver.or_fetch(step, reader, &mut Receiving::default(), &mut []) })
            .unwrap_or(Step::Done(Supply::Ready(())))
    }

    /// Whether a receive would raise at once. One that is under way will find out by itself.
    pub fn has_ended(&mut self) -> bool {
        self.queue.is_empty() && self.receiver.with_source(|source| self.reader.next_size(source)).is_err()
    }

    pub fn close(&mut self) {
        self.reader.close();
        self.queue.fail_all(&Error::CLOSED);
    }
}
