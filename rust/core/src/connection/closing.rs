//! Flushing, and the ways out: shutdown, close and abort.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::Connection;
use crate::operation::incoming::Incoming;
use crate::operation::outgoing::{Ending, Outgoing};
use crate::operation::queue::Slot;
use crate::operation::{Kind, Operation};
use crate::wake::wait::Step;
use crate::{Error, Result};

impl Connection {
    /// An operation that is done when the peer's library holds every message sent or started before it.
    pub fn flush(self: &Arc<Self>) -> Operation {
        let before = self.sending(|side| side.queue.next_number());
        Operation::new(self, Kind::Flush { before, position: None.into() }, Arc::default())
    }

    /// The last of the sends that were started before the operation of that number.
    pub(crate) fn last_send(&self, before: u64) -> Option<Arc<Slot>> {
        self.sending(|side| side.queue.last_before(before))
    }

    /// One step of a flush that has no send left to wait for.
    pub(crate) fn confirm(&self, position: &mut Option<u64>) -> Result<Step<()>> {
        if self.is_closed() {
            return Err(Error::CLOSED);
        }
        // A flush does not succeed behind a send that found the peer lost, nor a close behind such a flush.
        // That send has raised, so it adds no bytes to those that are unconfirmed.
        if let Some(cause) = self.sending(|side| side.refused.clone()) {
            self.link.entry().report_unsent(0, cause.clone());
            return Err(cause);
        }
        self.sending(|side| side.unseen_failure()).map_or_else(|| self.link.confirm(position), Err)
    }

    /// What a flush or a close raises when its wait has ended in `error`.
    pub(crate) fn with_unconfirmed(&self, error: Error) -> Error {
        let unconfirmed = self.sending(|side| [side.unsent(), self.link.entry().unconfirmed()]);
        match unconfirmed.into_iter().flatten().reduce(|sum, bytes| sum + bytes) {
            Some(bytes) if !matches!(error, Error::Interrupted | Error::Invalid(_)) => {
                Error::Unconfirmed(error.into(), bytes)
            }
            _ => error,
        }
    }

    /// Ends the outgoing stream behind its transfers. Any other send that is under way is withdrawn.
    pub fn shutdown(&self) -> Result<()> {
        self.sending(|side| (!self.is_closed()).then(|| side.end(Ending::Shutdown))).ok_or(Error::CLOSED)?;
        self.link.wake();
        Ok(())
    }

    /// Stops all use of the connection, and gives the operation that is done when the peer's library holds what
    /// was sent or started. If that is dropped, delivery goes on in the background. `None` if the
    /// program knows how the connection ended: it has aborted it, or an earlier close has returned.
    pub fn close(self: &Arc<Self>) -> Option<Operation> {
        self.close_as(Ending::Close)
    }

    /// Closes in the background, for a protocol in which the peer may well have gone before our last words.
    pub fn close_quietly(self: &Arc<Self>) {
        let link = self.link.entry();
        link.hub.inspect(|engine, _| engine.entry(link.id).map(|entry| entry.is_loss_expected = true));
        self.close();
    }

    pub(crate) fn close_as(self: &Arc<Self>, ending: Ending) -> Option<Operation> {
        self.stop(ending).then(|| Operation::new(self, Kind::Close, Arc::default()))
    }

    /// Also ends a close that is still waiting for its transfers.
    pub fn abort(&self) {
        self.sending(|side| side.has_given_verdict = true);
        self.cut_short();
    }

    /// An abort that the program has not asked for, so that its `close` still reports what is lost.
    pub(crate) fn cut_short(&self) {
        self.stop(Ending::Abort);
    }

    /// Returns whether the program has yet to learn how the connection ends.
    fn stop(&self, ending: Ending) -> bool {
        let owes_verdict = self.sending(|side| {
            let was_open = !self.closed.swap(true, SeqCst);
            if was_open {
                self.mtu();
                self.receiving(Incoming::close);
            }
            if was_open || ending == Ending::Abort {
                side.end(ending);
            }
            if was_open && !side.queue.is_empty() {
                // Two ends that close with transfers under way must not wait for each other to read.
                self.link.stop_reading();
                self.link.wake();
            }
            !side.has_given_verdict
        });
        self.returns().announce();
        owes_verdict
    }

    /// Carries out the ending that was waiting for the queue to empty.
    pub(super) fn finish_ending(&self, side: &mut Outgoing) {
        if side.finish_ending(&self.link) {
            self.progress.remove(self.link.entry().id);
            self.link.release();
        }
    }

    /// Says what a close comes to, given how the wait for it ended.
    pub(crate) fn finish_close(&self, waited: Result<()>) -> Result<()> {
        let mut unsent = None;
        if waited != Err(Error::Interrupted) {
            self.sending(|side| side.has_given_verdict = true);
        }
        if waited == Err(Error::Timeout) {
            self.sending(|side| {
                unsent = side
                    .unsent()
                    .filter(|_| !side.queue.is_empty())
                    .map(|bytes| bytes + self.link.entry().unconfirmed().unwrap_or(0));
                unsent.inspect(|_| side.end(Ending::Abort));
            });
        }
        match unsent {
            Some(bytes) => Err(Error::Unconfirmed(Error::Timeout.into(), bytes)),
            None => self.link.entry().finish_close(waited),
        }
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }
}
