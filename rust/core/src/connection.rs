//! A connection: one link, and a queue of operations in each direction.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::buffer::{Held, ReceiveBuffer, Returns, SendBuffer};
use crate::endpoint::Endpoint;
use crate::operation::incoming::{Goal, Incoming};
use crate::operation::outgoing::Outgoing;
use crate::operation::{Driver, Kind, Operation};
use crate::record::{Supply, Target};
use crate::selector::{Allocate, Selectable};
use crate::sys::fair::FairMutex;
use crate::transport::Link;
use crate::wake::signal::Signal;
use crate::wake::spin::History;
use crate::wake::wait::{Interest, Step};
use crate::wake::watch::{Poller, Watchable};
use crate::{Error, Result};

/// What the two ends agreed on.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub window: u64,
    pub max_message_size: u64,
}

/// Its locks are held for one step at a time, never across a wait: `outgoing`, then `incoming`, then the engine's.
pub struct Connection {
    outgoing: FairMutex<Outgoing>,
    incoming: FairMutex<Incoming>,
    pub(crate) link: Link,
    pub(crate) terms: Terms,
    endpoint: Arc<Endpoint>,
    closed: AtomicBool,
    /// The last MTU that was seen, for after the engine has forgotten the peer. 0 if the link has none.
    mtu: AtomicUsize,
    /// How spinning has gone for the tasks that use the connection.
    pub spins: History,
}

impl Connection {
    pub(crate) fn new(endpoint: Arc<Endpoint>, link: Link, terms: Terms) -> Self {
        let ((sender, writer), (receiver, reader)) = link.halves(terms.window, terms.max_message_size);
        Self {
            outgoing: FairMutex::new(Outgoing::new(sender, writer)),
            incoming: FairMutex::new(Incoming::new(receiver, reader)),
            mtu: link.mtu().unwrap_or(0).into(),
            link,
            terms,
            endpoint,
            closed: false.into(),
            spins: History::new(),
        }
    }

    /// Where its buffers go once it has finished with them.
    #[inline]
    pub fn returns(&self) -> &Arc<Returns> {
        &self.endpoint.returns
    }

    /// Sends a short message if that takes no waiting. If not, `send` waits or says why.
    #[inline(always)]
    pub fn try_send(&self, parts: &[&[u8]]) -> bool {
        let Some(mut outgoing) = self.outgoing.try_lock() else { return false };
        outgoing.try_send(parts)
    }

    /// `try_send` for each message until one does not go. Returns how many went. The iterator runs under locks.
    pub fn try_send_each(&self, messages: impl Iterator<Item: AsRef<[u8]>>) -> usize {
        self.outgoing.try_lock().map_or(0, |mut outgoing| outgoing.try_send_each(None, messages))
    }

    /// Moves short messages that are ready to `target`, up to `limit`, and returns how many. With `glance`, it
    /// may spin very briefly for the first. It never fails: the operations say what is wrong.
    #[inline(always)]
    pub fn try_receive(&self, target: &mut impl Target, limit: usize, glance: bool) -> usize {
        let Some(mut incoming) = self.incoming.try_lock() else { return 0 };
        incoming.try_receive(target, limit, glance)
    }

    /// The size of the next message, if that is a short one and ready.
    pub fn try_next_size(&self) -> Option<usize> {
        struct Measure(Option<usize>);
        impl Target for Measure {
            fn reserve(&mut self, len: usize) -> Option<&mut [MaybeUninit<u8>]> {
                self.0 = Some(len);
                None
            }
        }
        let mut measure = Measure(None);
        self.try_receive(&mut measure, 1, false);
        measure.0
    }

    pub fn send(self: &Arc<Self>, driver: Driver, buffer: Box<dyn SendBuffer>) -> Result<Operation> {
        let buffer = Held::new(buffer, self.returns());
        Ok(Operation::new(self, Kind::Send, self.sending(|side| side.start(driver, Some(buffer)))?))
    }

    /// An operation that waits for the turn to send, and keeps it for any number of messages until it is dropped.
    pub fn take_turn(self: &Arc<Self>, driver: Driver) -> Result<Operation> {
        Ok(Operation::new(self, Kind::Turn, self.sending(|side| side.start(driver, None))?))
    }

    pub fn receive(self: &Arc<Self>, driver: Driver) -> Result<Operation> {
        self.start_receive(driver, Goal::Message, None)
    }

    pub fn receive_into(
        self: &Arc<Self>,
        driver: Driver,
        buffer: Box<dyn ReceiveBuffer>,
    ) -> Result<Operation> {
        self.start_receive(driver, Goal::Into, Some(Held::new(buffer, self.returns())))
    }

    pub fn next_size(self: &Arc<Self>, driver: Driver) -> Result<Operation> {
        self.start_receive(driver, Goal::Size, None)
    }

    fn start_receive(
        self: &Arc<Self>,
        driver: Driver,
        goal: Goal,
        buffer: Option<Held<dyn ReceiveBuffer>>,
    ) -> Result<Operation> {
        Ok(Operation::new(self, Kind::Receive, self.receiving(|side| side.start(driver, goal, buffer))?))
    }

    /// An operation that is done when the peer's library holds every message sent before it.
    pub fn flush(self: &Arc<Self>) -> Operation {
        Operation::new(self, Kind::Flush(None.into()), Arc::default())
    }

    pub(crate) fn sending<R>(&self, action: impl FnOnce(&mut Outgoing) -> R) -> R {
        action(&mut self.outgoing.lock_last())
    }

    /// Locks the receiving side for `action`, and then tells whoever must know of what it has done.
    pub(crate) fn receiving<R>(&self, action: impl FnOnce(&mut Incoming) -> R) -> R {
        let mut incoming = self.incoming.lock_last();
        let had_ended = incoming.reader.ended().is_some();
        let result = action(&mut incoming);
        if incoming.queue.is_empty() && std::mem::take(&mut incoming.is_awaited) {
            self.signal().notify();
        }
        // A stream that broke the protocol fails the whole connection, so that the peer is told.
        if let Some(reason @ Error::Lost(_)) = incoming.reader.ended().filter(|_| !had_ended) {
            self.link.entry().fail(reason.clone());
        }
        result
    }

    /// If this is blocked, the connection's signal will tell of a change.
    fn make_ready(&self, may_ask: bool) -> Step<Supply<()>> {
        match self.receiving(|side| side.make_ready(may_ask)) {
            Step::Blocked if self.link.arm_watch(Interest::Data) => {
                self.receiving(|side| side.make_ready(may_ask))
            }
            step => step,
        }
    }

    pub(crate) fn confirm(&self, position: &mut Option<u64>) -> Result<Step<()>> {
        if self.is_closed() { Err(Error::CLOSED) } else { self.link.entry().confirm(position) }
    }

    /// What a flush raises when its wait has ended in `error`.
    pub(crate) fn flush_error(&self, error: Error) -> Error {
        match self.link.entry().unconfirmed() {
            Some(bytes) if !matches!(error, Error::Interrupted | Error::Invalid(_)) => {
                Error::Unconfirmed(error.into(), bytes)
            }
            _ => error,
        }
    }

    /// Whether a receive would raise at once. One that is under way will find out by itself.
    pub fn has_ended(&self) -> bool {
        self.receiving(Incoming::has_ended)
    }

    /// Ends the outgoing stream. A message that another call is half-way through is withdrawn.
    pub fn shutdown(&self) -> Result<()> {
        self.sending(|side| if self.is_closed() { Err(Error::CLOSED) } else { side.shutdown() })?;
        self.link.wake();
        Ok(())
    }

    /// Stops all use of the connection. Returns `false` if that had been done before.
    fn stop(&self, graceful: bool) -> bool {
        let mut outgoing = self.outgoing.lock();
        if self.closed.swap(true, SeqCst) {
            return false;
        }
        self.mtu();
        self.incoming.lock().close();
        outgoing.close(&self.link, graceful);
        self.link.release();
        self.endpoint.forget(self.link.entry().id);
        self.returns().announce();
        true
    }

    /// Closes at once, and gives the operation that is done when the peer's library holds what was sent. If
    /// that is dropped, delivery goes on in the background. `None` if the connection was closed before.
    pub fn close(self: &Arc<Self>) -> Option<Operation> {
        self.stop(true).then(|| Operation::new(self, Kind::Close, Arc::default()))
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.link.entry().is_settled()
    }

    pub(crate) fn finish_close(&self, waited: Result<()>) -> Result<()> {
        self.link.entry().finish_close(waited)
    }

    pub fn abort(&self) {
        self.stop(false);
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    /// The size of the datagrams in use, if any are.
    pub fn mtu(&self) -> Option<usize> {
        self.link.mtu().inspect(|&mtu| self.mtu.store(mtu, Relaxed));
        Some(self.mtu.load(Relaxed)).filter(|&mtu| mtu > 0)
    }

    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        let (writer, reader) = (&self.outgoing.lock().writer, &self.incoming.lock().reader);
        let sent = [("messages_sent", writer.messages), ("bytes_sent", writer.bytes)];
        let received = [("messages_received", reader.messages), ("bytes_received", reader.bytes)];
        [&sent[..], &received, &self.link.counters()].concat()
    }
}

impl Watchable for Connection {
    fn signal(&self) -> &Signal {
        &self.link.entry().signal
    }

    fn pollers(&self) -> Vec<Arc<dyn Poller>> {
        vec![self.link.poller()]
    }

    fn has_fired(&self) -> bool {
        self.link.has_fired()
    }
}

impl Selectable for Connection {
    fn readiness(&self, allocate: &mut Allocate) -> Step<()> {
        let mut step = self.make_ready(true);
        if let Step::Done(Supply::Needs(len)) = step {
            let mut blank = allocate(len).map(|buffer| Held::new(buffer, self.returns()));
            self.receiving(|side| side.queue.is_empty().then(|| side.reader.supply(&mut blank)));
            step = self.make_ready(false);
        }
        self.returns().announce();
        step.map(drop)
    }
}
