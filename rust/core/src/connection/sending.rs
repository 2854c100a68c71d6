//! Sending.

use super::{Connection, Outgoing, with_sink};
use crate::record::{Sending, Writer};
use crate::sys::lock;
use crate::transport::shm::Interest;
use crate::wake::wait::{Step, Wait};
use crate::{Error, Result};

impl Connection {
    /// Sends a short message if that takes no waiting. If not, `send` waits or says why.
    #[inline(always)]
    pub fn try_send(&self, message: &[u8]) -> bool {
        self.try_send_parts(&[message])
    }

    #[inline(always)]
    pub fn try_send_parts(&self, parts: &[&[u8]]) -> bool {
        let Ok(mut outgoing) = self.outgoing.try_lock() else { return false };
        let Outgoing { writer, ring, .. } = &mut *outgoing;
        match (ring, parts) {
            (Some(ring), _) => ring.writing(
                #[inline(always)]
                |ring| writer.try_write(ring, parts),
            ),
            (None, [message]) => self.try_send_datagram(writer, message),
            (None, _) => {
                matches!(self.endpoint.hub.write(self.id, |sink| writer.try_write(sink, parts)), Ok(true))
            }
        }
    }

    /// Out of line, so that the path over shared memory stays short.
    #[inline(never)]
    fn try_send_datagram(&self, writer: &mut Writer, message: &[u8]) -> bool {
        self.endpoint.hub.write(self.id, |sink| writer.try_write(sink, &[message])).unwrap_or(false)
    }

    /// `try_send` for each message until one does not go. Returns how many went.
    ///
    /// The iterator runs under the connection's locks.
    pub fn try_send_each(&self, messages: impl Iterator<Item = impl AsRef<[u8]>>) -> usize {
        let Ok(mut outgoing) = self.outgoing.try_lock() else { return 0 };
        with_sink!(self, &mut *outgoing, |writer, sink| messages
            .take_while(|one| writer.try_write(sink, &[one.as_ref()]))
            .count())
        .unwrap_or(0)
    }

    /// Sends the buffers as one message. After an error none of it is delivered.
    pub fn send(&self, buffers: &[&[u8]], wait: &mut Wait) -> Result<()> {
        let mut message = Sending::new(buffers);
        let result = wait.until(&self.waiting_for(Interest::Room), || self.send_step(&mut message, buffers));
        if result.is_err() {
            self.cancel_send(&mut message);
        }
        result
    }

    /// One bounded step of `send`, which never waits. The buffers are the same in every step.
    pub fn send_step(&self, message: &mut Sending, buffers: &[&[u8]]) -> Result<Step<()>> {
        self.writing(|outgoing| match &self.rdma {
            // Only these may wait for the reader's code, which an offer does.
            Some(rdma) if message.total() as u64 > self.window => self.lend(rdma, outgoing, message, buffers),
            _ => with_sink!(self, outgoing, |writer, sink| writer.step(sink, message, buffers))?,
        })
    }

    /// Withdraws a message whose last step failed, blocked or moved. One that is committed must be finished.
    pub fn cancel_send(&self, message: &mut Sending) {
        self.writing(|outgoing| {
            if message.has_begun() {
                outgoing.loan = None;
            }
            with_sink!(self, outgoing, |writer, sink| writer.cancel(sink, message)).ok();
        });
    }

    /// Locks the sending side for `action`, and then passes the turn on if it has come free.
    fn writing<R>(&self, action: impl FnOnce(&mut Outgoing) -> R) -> R {
        let mut outgoing = lock(&self.outgoing);
        let result = action(&mut outgoing);
        if outgoing.writer.is_idle() && std::mem::take(&mut outgoing.writer.turn_wanted) {
            self.wake();
        }
        result
    }

    /// Waits until the peer's library holds every message sent before the call.
    pub fn flush(&self, wait: &mut Wait) -> Result<()> {
        let mut target = None;
        wait.until(&self.waiting_for(Interest::Room), || self.flush_step(&mut target))
            .map_err(|error| self.flush_error(error))
    }

    /// One step of `flush`, which never waits. `target` starts as `None`.
    pub fn flush_step(&self, target: &mut Option<u64>) -> Result<Step<()>> {
        self.endpoint.hub.inspect(|engine, _| {
            let entry = engine.entry(self.id).filter(|_| !self.is_closed()).ok_or(Error::CLOSED)?;
            let target = *target.get_or_insert(entry.channel.sender.written);
            if entry.is_confirmed() || entry.channel.sender.delivered >= target {
                return Ok(Step::Done(()));
            }
            entry.send_error().map_or(Ok(Step::Blocked), Err)
        })
    }

    /// What a flush raises when its wait has ended in `error`.
    pub fn flush_error(&self, error: Error) -> Error {
        match self.endpoint.hub.inspect(|engine, _| engine.entry(self.id)?.unconfirmed()) {
            Some(bytes) if !matches!(error, Error::Interrupted | Error::Invalid(_)) => {
                Error::Unconfirmed(error.into(), bytes)
            }
            _ => error,
        }
    }

    /// Ends the outgoing stream. A message that another thread is half-way through is withdrawn.
    pub fn shutdown(&self) -> Result<()> {
        let mut outgoing = lock(&self.outgoing);
        if self.is_closed() {
            return Err(Error::CLOSED);
        }
        let reason = Error::BrokenPipe("sending has been shut down");
        with_sink!(self, &mut *outgoing, |writer, sink| writer.end(sink, reason))?;
        self.wake();
        Ok(())
    }
}
