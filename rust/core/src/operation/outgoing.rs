//! The sending side of a connection: its queue of sends, and the steps of the one at the head.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::queue::{Entry, Queue, Slot};
use super::{Driver, Outcome};
use crate::buffer::{Held, SendBuffer};
use crate::progress::Next;
use crate::record::{Sending, Writer};
use crate::sys::time::NEVER;
use crate::transport::{Link, Sender};
use crate::wake::wait::Step;
use crate::{Error, Result};

pub struct Send {
    /// `None` between the messages of a send that keeps its turn.
    message: Option<(Held<dyn SendBuffer>, Sending)>,
    keeps_turn: bool,
}

impl Send {
    fn has_begun(&self) -> bool {
        self.message.as_ref().is_some_and(|(_, state)| state.has_begun())
    }
}

fn message(buffer: Held<dyn SendBuffer>) -> (Held<dyn SendBuffer>, Sending) {
    let state = Sending::new(&*buffer);
    (buffer, state)
}

/// Each overrides those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ending {
    Shutdown,
    Close,
    /// As `Close`, but the peer gets no clean end: the process is dying of an error.
    Crash,
    Abort,
}

impl Ending {
    fn error(self) -> Error {
        if self == Self::Shutdown { Error::BrokenPipe("sending has been shut down") } else { Error::CLOSED }
    }
}

/// The transfers that were not sent, and whose end the program has not learnt of. `flush` and `close` report them.
#[derive(Default)]
struct Unseen {
    count: u64,
    bytes: u64,
    cause: Option<Error>,
}

pub struct Outgoing {
    /// An adapter may be reading the head's buffer, so this is dropped before the queue.
    sender: Sender,
    pub writer: Writer,
    pub queue: Queue<Send>,
    ending: Option<Ending>,
    /// The ending has yet to reach the link, which it does once the queue is empty.
    is_ending_due: bool,
    /// The link is closed.
    is_over: bool,
    /// The program knows whether all was delivered: a close has told it, or it has aborted.
    pub has_given_verdict: bool,
    unseen: Unseen,
    unsent_at_abort: Option<(u64, Error)>,
    /// The error of a call that could not send because the peer was lost.
    pub refused: Option<Error>,
    /// Since when the progress thread has seen a call stand still.
    stalled_since: Option<u64>,
}

impl Outgoing {
    pub fn new(sender: Sender, writer: Writer) -> Self {
        let (queue, ending, is_ending_due, is_over, unseen, unsent_at_abort, refused, stalled_since) =
            Default::default();
        Self {
            sender,
            writer,
            queue,
            ending,
            is_ending_due,
            is_over,
            has_given_verdict: false,
            unseen,
            unsent_at_abort,
            refused,
            stalled_since,
        }
    }

    #[inline(always)]
    pub fn try_send(&mut self, parts: &[&[u8]]) -> bool {
        self.queue.is_empty() && self.sender.try_write(&mut self.writer, parts)
    }

    /// For a caller that needs no turn because the queue is empty, or that keeps the turn in `slot`.
    pub fn try_send_each(
        &mut self,
        slot: Option<&Arc<Slot>>,
        messages: impl Iterator<Item: AsRef<[u8]>>,
    ) -> usize {
        let has_turn = slot.map_or(self.queue.is_empty(), |slot| self.queue.is_head(slot) && slot.is_done());
        if has_turn { self.sender.try_write_each(&mut self.writer, messages) } else { 0 }
    }

    /// Without a buffer, the operation only waits for its turn, and then keeps it.
    pub fn start(
        &mut self,
        driver: Driver,
        slot: &Arc<Slot>,
        buffer: Option<Held<dyn SendBuffer>>,
    ) -> Result<()> {
        let send = Send { keeps_turn: buffer.is_none(), message: buffer.map(message) };
        if let Some((_, state)) = send.message.as_ref().filter(|_| driver == Driver::Progress) {
            self.writer.check_size(state)?;
        }
        self.queue.push(driver, slot, send, Send::has_begun)?;
        if let Some(ending) = self.ending {
            self.cancel(slot, ending.error());
        }
        Ok(())
    }

    /// Gives the next message to an operation that keeps its turn. It fails if the stream has ended meanwhile.
    pub fn load(&mut self, slot: &Arc<Slot>, buffer: Held<dyn SendBuffer>) {
        slot.reopen();
        match self.queue.work_mut(slot) {
            Some(send) => send.message = send.message.take().or(Some(message(buffer))),
            None => slot.finish(Err(self.ending.map_or(Error::CLOSED, Ending::error))),
        }
    }

    /// One bounded step of the head. It is done when the head has its result.
    pub fn step(&mut self) -> Step<()> {
        let Some(head) = self.queue.head() else { return Step::Blocked };
        let step = match &mut head.work.message {
            // SAFETY: the queue owns the buffer, and a message that is not done leaves it only after `revoke`.
            Some((buffer, state)) => unsafe { self.sender.step(&mut self.writer, state, &**buffer) },
            None => Ok(Step::Done(())),
        };
        if step != Ok(Step::Blocked) {
            self.stalled_since = None;
        }
        match step {
            Ok(Step::Done(())) if head.work.keeps_turn => {
                head.work.message = None;
                head.slot.finish(Ok(Outcome::Nothing));
            }
            Ok(Step::Done(())) => self.queue.retire(0, Ok(Outcome::Nothing)),
            Ok(step) => return step,
            Err(error) => {
                if matches!(error, Error::Lost(_)) && !head.is_transfer() {
                    self.refused = Some(error.clone());
                }
                self.withdraw(0, error);
            }
        }
        Step::Done(())
    }

    pub fn cancel(&mut self, slot: &Arc<Slot>, cause: Error) {
        if let Some(index) = self.queue.position(slot) {
            self.withdraw(index, cause);
        }
    }

    /// Whether the operation is writing a message that fits the window, which is never withdrawn.
    pub fn is_committed(&mut self, slot: &Arc<Slot>) -> bool {
        let message = self.queue.work_mut(slot).and_then(|send| send.message.as_ref());
        message.is_some_and(|(_, state)| state.has_begun() && !self.writer.is_long(state))
    }

    /// Ends an operation so that none of its message is delivered.
    fn withdraw(&mut self, index: usize, cause: Error) {
        if index == 0 && self.writer.is_half_way() {
            self.sender.revoke();
            self.sender.with_sink(|sink| self.writer.withdraw(sink)).ok();
        }
        if let Some(len) = self.queue.entries().nth(index).and_then(|entry| entry.slot.transfer.as_ref()?.len)
        {
            self.unseen = Unseen {
                count: self.unseen.count + 1,
                bytes: self.unseen.bytes + len,
                cause: self.unseen.cause.take(),
            };
            if cause != Error::CANCELLED {
                self.unseen.cause = Some(cause.clone());
            }
        }
        self.queue.retire(index, Err(cause));
    }

    /// The program has learnt that a transfer of `len` bytes was not sent.
    pub fn seen(&mut self, len: u64) {
        self.unseen.count = self.unseen.count.saturating_sub(1);
        self.unseen.bytes = self.unseen.bytes.saturating_sub(len);
    }

    /// Why a transfer has failed, if the program has yet to learn of one.
    pub fn unseen_failure(&self) -> Option<Error> {
        self.unseen.cause.clone().filter(|_| self.unseen.count > 0)
    }

    /// The bytes of the transfers that are unfinished or have failed unseen, if there are such transfers.
    pub fn unsent(&self) -> Option<u64> {
        let queued = self.queue.entries().filter_map(|entry| entry.slot.transfer.as_ref()?.len);
        queued.chain(self.unseen_failure().map(|_| self.unseen.bytes)).reduce(|sum, len| sum + len)
    }

    /// The progress thread's step.
    pub fn advance(&mut self, now: u64) -> Next {
        self.queue.stand_back(now).unwrap_or_else(|| Next::after(&self.step()))
    }

    /// Says, once, that a call has stood still for `patience` while this end was holding up its peer.
    pub fn is_deadlocked(&mut self, holds_up_peer: bool, now: u64, patience: u64) -> bool {
        if !(holds_up_peer && self.queue.entries().any(Entry::has_caller)) {
            self.stalled_since = None;
            return false;
        }
        let since = self.stalled_since.get_or_insert(now);
        let is_deadlocked = now.saturating_sub(*since) >= patience;
        if is_deadlocked {
            *since = NEVER;
        }
        is_deadlocked
    }

    /// Fails the sends of callers, and any later ones. The stream ends behind the transfers, or at once for an abort.
    pub fn end(&mut self, ending: Ending) {
        if self.ending >= Some(ending) || self.is_over {
            return;
        }
        (self.ending, self.is_ending_due) = (Some(ending), true);
        if ending == Ending::Abort {
            self.unsent_at_abort =
                self.unsent().map(|bytes| (bytes, self.unseen_failure().unwrap_or(Error::Timeout)));
            self.sender.revoke();
            self.writer.discard();
            return self.queue.fail_all(&Error::CLOSED);
        }
        let callers: Vec<_> = self
            .queue
            .entries()
            .enumerate()
            .filter(|(_, entry)| !entry.is_transfer())
            .map(|(index, _)| index)
            .collect();
        callers.into_iter().rev().for_each(|index| self.withdraw(index, ending.error()));
        // A flush may be waiting for one of them.
        self.queue.entries().for_each(|entry| entry.slot.signal.notify());
    }

    #[inline]
    pub fn is_ending_due(&self) -> bool {
        self.is_ending_due && self.queue.is_empty()
    }

    /// Ends the stream as `end` was asked to. Returns whether that is the end of the link.
    pub fn finish_ending(&mut self, link: &Link) -> bool {
        self.is_ending_due = false;
        if self.ending == Some(Ending::Shutdown) {
            self.sender.with_sink(|sink| self.writer.end(sink, Ending::Shutdown.error())).ok();
            return false;
        }
        if let Some((bytes, cause)) =
            self.unsent_at_abort.take().or_else(|| self.unsent().zip(self.unseen_failure()))
        {
            link.entry().report_unsent(bytes, cause);
        }
        match self.ending {
            Some(Ending::Abort) => link.abort(),
            Some(Ending::Crash) => {
                self.writer.discard();
                link.crash();
            }
            _ => link.close(&mut self.sender, &mut self.writer),
        }
        self.is_over = true;
        true
    }
}
