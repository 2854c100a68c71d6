//! The sending side of a connection: its queue of sends, and the steps of the one at the head.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::queue::{Queue, Slot};
use super::{Driver, Outcome};
use crate::buffer::{Held, SendBuffer};
use crate::record::{Sending, Writer};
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

pub struct Outgoing {
    /// An adapter may be reading the head's buffer, so this is dropped before the queue.
    sender: Sender,
    pub writer: Writer,
    pub queue: Queue<Send>,
}

impl Outgoing {
    pub fn new(sender: Sender, writer: Writer) -> Self {
        Self { sender, writer, queue: Queue::default() }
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
    pub fn start(&mut self, driver: Driver, buffer: Option<Held<dyn SendBuffer>>) -> Result<Arc<Slot>> {
        let send = Send { keeps_turn: buffer.is_none(), message: buffer.map(message) };
        self.queue.push(driver, send, Send::has_begun)
    }

    /// Gives the next message to an operation that keeps its turn. It fails if the stream has ended meanwhile.
    pub fn load(&mut self, slot: &Arc<Slot>, buffer: Held<dyn SendBuffer>) {
        slot.reopen();
        match self.queue.work_mut(slot) {
            Some(send) => send.message = send.message.take().or(Some(message(buffer))),
            None => slot.finish(Err(self.writer.ended().unwrap_or(Error::CLOSED))),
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
        match step {
            Ok(Step::Done(())) if head.work.keeps_turn => {
                head.work.message = None;
                head.slot.finish(Ok(Outcome::Nothing));
            }
            Ok(Step::Done(())) => self.queue.retire(0, Ok(Outcome::Nothing)),
            Ok(step) => return step,
            Err(error) => self.withdraw(0, error),
        }
        Step::Done(())
    }

    pub fn cancel(&mut self, slot: &Arc<Slot>, cause: Error) {
        if let Some(index) = self.queue.position(slot) {
            self.withdraw(index, cause);
        }
    }

    /// Ends an operation so that none of its message is delivered.
    fn withdraw(&mut self, index: usize, cause: Error) {
        if index == 0 && self.writer.is_half_way() {
            self.sender.revoke();
            self.sender.with_sink(|sink| self.writer.withdraw(sink)).ok();
        }
        self.queue.retire(index, Err(cause));
    }

    /// Ends the stream. A message that a call is half-way through is withdrawn.
    pub fn shutdown(&mut self) -> Result<()> {
        let reason = Error::BrokenPipe("sending has been shut down");
        self.sender.revoke();
        self.sender.with_sink(|sink| self.writer.end(sink, reason.clone()))?;
        self.queue.fail_all(&reason);
        Ok(())
    }

    pub fn close(&mut self, link: &Link, graceful: bool) {
        if graceful {
            link.close(&mut self.sender, &mut self.writer)
        } else {
            link.abort(&mut self.sender, &mut self.writer)
        }
        self.queue.fail_all(&Error::CLOSED);
    }
}
