//! The three ways out: close, abort, and being dropped.

use std::sync::atomic::Ordering::SeqCst;

use super::Connection;
use crate::sys::lock;
use crate::transport::shm::{Interest, State};
use crate::wake::wait::{Step, Wait};
use crate::{Error, Result};

impl Connection {
    /// Stops all use of the connection. Returns `false` if that had been done before.
    fn stop(&self, graceful: bool) -> bool {
        let mut outgoing = lock(&self.outgoing);
        if self.closed.swap(true, SeqCst) {
            return false;
        }
        self.mtu();
        lock(&self.incoming).reader.end(Error::CLOSED);
        let super::Outgoing { writer, ring, loan } = &mut *outgoing;
        *loan = None;
        if let Some(rdma) = &self.rdma {
            rdma.close();
        }
        if let (Some(link), Some(ring)) = (&self.link, ring) {
            // The state goes first, so that a peer that has read the end cannot then send unawares.
            link.set_state(if graceful { State::Closed } else { State::Aborted });
            if graceful {
                ring.writing(|ring| writer.end(ring, Error::CLOSED));
            }
        }
        self.endpoint.hub.change(|engine, now| {
            let Some(mut stream) = engine.stream(self.id).filter(|_| graceful) else {
                return engine.abort(self.id);
            };
            if self.link.is_none() {
                writer.end(&mut stream, Error::CLOSED);
            }
            stream.entry.begin_close(now);
            engine.touch(self.id);
        });
        writer.discard();
        if let Some(link) = &self.link {
            link.detach();
        }
        self.endpoint.forget(self.id, self.link.as_deref());
        self.signal.notify();
        true
    }

    /// Waits until the peer's library holds what was sent.
    pub fn close(&self, wait: &mut Wait) -> Result<()> {
        if !self.begin_close() {
            return Ok(());
        }
        self.finish_close(wait.until(&self.waiting_for(Interest::Room), || self.close_step()))
    }

    /// Returns `false` if it was closed before. Otherwise `finish_close` must follow.
    pub fn begin_close(&self) -> bool {
        self.stop(true)
    }

    /// One step of `close`, which never waits.
    pub fn close_step(&self) -> Result<Step<()>> {
        self.endpoint.hub.inspect(|engine, now| {
            let Some(entry) = engine.entry(self.id) else { return Ok(Step::Done(())) };
            Ok(Step::from_option(entry.is_settled(now).then_some(())))
        })
    }

    /// Says what a close comes to, given how the wait for its steps ended.
    pub fn finish_close(&self, waited: Result<()>) -> Result<()> {
        self.endpoint.hub.change(|engine, _| {
            // If the endpoint was closed meanwhile, that close has reported on this connection too.
            let Some(entry) = engine.entry(self.id) else { return Ok(()) };
            match (entry.unconfirmed(), waited) {
                (Some(bytes), Ok(()) | Err(Error::Timeout)) => {
                    let cause = entry.send_error().unwrap_or(Error::Timeout);
                    engine.abort(self.id);
                    Err(Error::Unconfirmed(cause.into(), bytes))
                }
                (_, waited) => {
                    entry.orphaned = true;
                    engine.touch(self.id);
                    if waited == Err(Error::Timeout) { Ok(()) } else { waited }
                }
            }
        })
    }

    /// Closes, and leaves the rest to the progress thread.
    pub fn close_in_background(&self) {
        if self.stop(true) {
            self.endpoint.hub.change(|engine, _| {
                if let Some(entry) = engine.entry(self.id) {
                    entry.orphaned = true;
                    engine.touch(self.id);
                }
            });
        }
    }

    pub fn abort(&self) {
        self.stop(false);
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close_in_background();
    }
}
