//! One connection's handle on its entry in the engine.

use std::sync::Arc;

use super::device::Address;
use super::engine::{Entry, Loss, Stream};
use super::hub::Hub;
use crate::record::{Reader, Target, Writer};
use crate::wake::signal::{Observer, Signal};
use crate::wake::wait::Step;
use crate::wake::watch::Poller;
use crate::{Error, Result};

#[derive(Clone)]
pub struct Link {
    pub hub: Arc<Hub>,
    pub id: u64,
    /// Notified of every change to the connection.
    pub signal: Arc<Signal>,
    pub loss: Loss,
}

impl Link {
    #[inline(always)]
    pub fn write<R>(&self, action: impl FnOnce(&mut Stream) -> R) -> Result<R> {
        self.hub.write(self.id, action)
    }

    #[inline(always)]
    pub fn read<R>(&self, action: impl FnOnce(&mut Stream) -> R) -> Result<R> {
        self.hub.read(self.id, action)
    }

    /// This and `try_read` are out of line, so that the callers' path over shared memory stays short.
    #[inline(never)]
    pub fn try_write(&self, writer: &mut Writer, message: &[u8]) -> bool {
        self.write(|sink| writer.try_write(sink, &[message])).unwrap_or(false)
    }

    #[inline(never)]
    pub fn try_read(&self, reader: &mut Reader, target: &mut impl Target, limit: usize) -> usize {
        self.read(|source| reader.try_read(source, target, limit)).unwrap_or(0)
    }

    /// Returns whether a signal of the operating system ended the sleep.
    pub fn sleep(&self, ticket: u32, timeout_ns: u64) -> bool {
        self.hub.sleep(&self.signal, ticket, timeout_ns)
    }

    /// `None` once the engine has forgotten the connection.
    fn inspect<R>(&self, action: impl FnOnce(&mut Entry, u64) -> R) -> Option<R> {
        self.hub.inspect(|engine, now| Some(action(engine.entry(self.id)?, now)))
    }

    /// Done once the peer holds the stream up to `position`. If that is `None`, it becomes the present end.
    pub fn confirm(&self, position: &mut Option<u64>) -> Result<Step<()>> {
        self.inspect(|entry, _| {
            let position = *position.get_or_insert(entry.channel.sender.written);
            if entry.is_confirmed() || entry.channel.sender.delivered >= position {
                return Ok(Step::Done(()));
            }
            entry.send_error().map_or(Ok(Step::Blocked), Err)
        })
        .unwrap_or(Err(Error::CLOSED))
    }

    /// The bytes in messages that the peer has not confirmed, if there are such messages.
    pub fn unconfirmed(&self) -> Option<u64> {
        self.inspect(|entry, _| entry.unconfirmed()).flatten()
    }

    /// The connection has chosen its route. Returns whether its packets are sealed from now on.
    pub fn settle_protection(&self, route: &Address) -> bool {
        self.inspect(|entry, _| {
            entry.protection.take_if(|protection| !protection.covers(route));
            entry.protection.as_mut().map(|protection| protection.is_clear_on_fabric = false).is_some()
        })
        .unwrap_or(false)
    }

    pub fn set_knock(&self, knock: Arc<dyn Observer>) {
        self.inspect(|entry, _| {
            entry.knock = Some(knock);
            entry.knock_if_backlogged();
        });
    }

    pub fn is_backlogged(&self) -> bool {
        self.inspect(|entry, _| entry.is_backlogged()).unwrap_or(false)
    }

    /// Makes the close, or the endpoint's, report these bytes as unconfirmed.
    pub fn report_unsent(&self, bytes: u64, cause: Error) {
        self.inspect(|entry, _| entry.unsent = Some((bytes, cause)));
    }

    pub fn stop_reading(&self) {
        self.hub.change(|engine, _| {
            engine.entry(self.id).map(Entry::stop_reading);
            engine.touch(self.id);
        });
    }

    pub fn fail(&self, reason: Error) {
        self.hub.change(|engine, _| engine.fail(self.id, reason));
    }

    /// Begins the exchange that ends the connection. `end` writes the last records, which leave with it.
    pub fn close(&self, end: impl FnOnce(&mut Stream)) {
        self.hub.change(|engine, now| {
            let Some(mut stream) = engine.stream(self.id) else { return };
            end(&mut stream);
            stream.entry.begin_close(now);
            engine.touch(self.id);
        });
    }

    /// As `close`, but once the peer holds the stream it gets a reset, and no clean end.
    pub fn reset_when_delivered(&self) {
        self.inspect(|entry, _| entry.ends_in_reset = true);
        self.close(|_| {});
    }

    pub fn abort(&self) {
        self.hub.change(|engine, now| engine.abort(self.id, now));
    }

    /// Whether a caller may stop waiting for the close.
    pub fn is_settled(&self) -> bool {
        self.inspect(Entry::is_settled).unwrap_or(true)
    }

    /// Says what a close comes to, given how the wait for it ended. Unless that is a failure, which aborts the
    /// connection, the engine finishes the close by itself.
    pub fn finish_close(&self, waited: Result<()>) -> Result<()> {
        self.hub.change(|engine, now| {
            let Some(entry) = engine.entry(self.id) else {
                let loss = self.loss.get().cloned();
                return loss.map_or(Ok(()), |(bytes, cause)| Err(Error::Unconfirmed(cause.into(), bytes)));
            };
            match (entry.unconfirmed(), waited) {
                (Some(bytes), Ok(()) | Err(Error::Timeout)) => {
                    let cause = entry.why_unconfirmed();
                    engine.abort(self.id, now);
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

    pub fn mtu(&self) -> Option<usize> {
        self.hub.inspect(|engine, _| engine.mtu(self.id))
    }

    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        let (round_trip, window) = self.hub.inspect(|engine, _| engine.path_figures(self.id));
        let list = self.inspect(|entry, _| {
            let unconfirmed = vec![("unconfirmed_bytes", entry.unconfirmed().unwrap_or(0))];
            let path = vec![("round_trip_ns", round_trip), ("send_window", window)];
            [unconfirmed, entry.channel.stats.list(), path].concat()
        });
        list.unwrap_or_default()
    }
}
