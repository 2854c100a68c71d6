//! A connection: one link, and a queue of operations in each direction.

mod background;
mod closing;

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::buffer::{Held, ReceiveBuffer, Returns, SendBuffer};
use crate::frames::Content;
use crate::operation::incoming::{Goal, Incoming};
use crate::operation::outgoing::Outgoing;
use crate::operation::queue::{News, Slot, Transfer};
use crate::operation::read_ahead::ReadAhead;
use crate::operation::{Driver, Kind, Operation};
use crate::progress::Progress;
use crate::record::{Sending, Target};
use crate::sys::fair::FairMutex;
use crate::transport::Link;
use crate::wake::spin::History;
use crate::wake::watch::{Watch, Watchable};
use crate::{Error, Result};

/// What the two ends agreed on.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub window: u64,
    pub max_message_size: u64,
}

/// It stays open until `close` or `abort`, whoever lets go of it.
///
/// Its locks are held for one step at a time, never across a wait: `outgoing`, then `incoming`, then the engine's.
pub struct Connection {
    outgoing: FairMutex<Outgoing>,
    incoming: FairMutex<Incoming>,
    pub(crate) link: Link,
    pub(crate) terms: Terms,
    /// What errors and warnings call it.
    pub name: Arc<str>,
    progress: Arc<Progress>,
    closed: AtomicBool,
    /// The last MTU that was seen, for after the engine has forgotten the peer. 0 if the link has none.
    mtu: AtomicUsize,
    /// How spinning has gone for the tasks that use the connection.
    pub spins: History,
    may_spin: bool,
}

impl Connection {
    pub(crate) fn new(
        name: &str,
        link: Link,
        terms: Terms,
        progress: Arc<Progress>,
        knock: Arc<Watch>,
    ) -> Self {
        let read_ahead = ReadAhead::new(link.entry().id, progress.budget.clone(), knock);
        let ((sender, writer), (receiver, reader)) =
            link.halves(terms.window, terms.max_message_size, progress.budget.limit);
        Self {
            outgoing: FairMutex::new(Outgoing::new(sender, writer)),
            incoming: FairMutex::new(Incoming::new(receiver, reader, read_ahead)),
            may_spin: link.entry().hub.spin_time > 0,
            mtu: link.mtu().unwrap_or(0).into(),
            link,
            terms,
            name: name.into(),
            progress,
            closed: false.into(),
            spins: History::new(),
        }
    }

    /// Where its buffers go once it has finished with them.
    #[inline]
    pub fn returns(&self) -> &Arc<Returns> {
        &self.progress.returns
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
    /// may spin very briefly for the first, unless `spin_time` is 0. It never fails: the operations say what
    /// is wrong.
    #[inline(always)]
    pub fn try_receive(&self, target: &mut impl Target, limit: usize, glance: bool) -> usize {
        let Some(mut incoming) = self.incoming.try_lock() else { return 0 };
        let count = incoming.try_receive(target, limit, glance && self.may_spin);
        if incoming.readiness.is_shown() && count > 0 {
            self.show_readiness(&mut incoming);
        }
        count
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
        let slot = self.slot(driver, || Some(Sending::new(&*buffer).total()))?;
        self.sending(|side| side.start(driver, &slot, Some(buffer)))?;
        Ok(Operation::new(self, Kind::Send, slot))
    }

    /// An operation that waits for the turn to send, and keeps it for any number of messages until it is dropped.
    pub fn take_turn(self: &Arc<Self>, driver: Driver) -> Result<Operation> {
        let slot = self.slot(driver, || None)?;
        self.sending(|side| side.start(driver, &slot, None))?;
        Ok(Operation::new(self, Kind::Turn, slot))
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

    pub fn receive_frames(self: &Arc<Self>, driver: Driver, content: Content) -> Result<Operation> {
        self.start_receive(driver, Goal::Frames(content), None)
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
        let slot = self.slot(driver, || None)?;
        self.receiving(|side| {
            if self.is_closed() { Err(Error::CLOSED) } else { side.start(driver, &slot, goal, buffer) }
        })?;
        Ok(Operation::new(self, Kind::Receive, slot))
    }

    /// The slot for a new operation. `len` gives the length of a send.
    fn slot(&self, driver: Driver, len: impl FnOnce() -> Option<u64>) -> Result<Arc<Slot>> {
        if self.is_closed() {
            return Err(Error::CLOSED);
        }
        Ok(Slot::new((driver == Driver::Progress).then(|| Transfer {
            is_attended: false.into(),
            waiters: 0.into(),
            is_seen: false.into(),
            len: len(),
            connection: self.name.clone(),
            returns: self.returns().clone(),
        })))
    }

    /// Makes the progress thread look at the connection.
    pub(crate) fn post(&self) {
        self.progress.post(self.link.entry().id);
    }

    fn pass_on(&self, news: &News) {
        if news.has_work {
            self.post();
        }
        if news.has_ended {
            self.link.wake();
        }
    }

    /// Locks the sending side for `action`, and then tells whoever must know of what it has done.
    pub(crate) fn sending<R>(&self, action: impl FnOnce(&mut Outgoing) -> R) -> R {
        let mut side = self.outgoing.lock_last();
        let result = action(&mut side);
        if side.is_ending_due() {
            self.finish_ending(&mut side);
        }
        self.pass_on(&std::mem::take(&mut side.queue.news));
        result
    }

    /// Locks the receiving side for `action`, and then tells whoever must know of what it has done.
    pub(crate) fn receiving<R>(&self, action: impl FnOnce(&mut Incoming) -> R) -> R {
        let mut side = self.incoming.lock_last();
        let result = action(&mut side);
        let mut news = std::mem::take(&mut side.queue.news);
        if news.has_emptied {
            news.has_work |= std::mem::take(&mut side.wants_look);
            if std::mem::take(&mut side.is_awaited) {
                self.signal().notify();
            }
        }
        self.pass_on(&news);
        if side.readiness.is_shown() {
            self.show_readiness(&mut side);
        }
        // A stream that broke the protocol fails the whole connection, so that the peer is told.
        if let Some(reason @ Error::Lost(_)) = side.reader.ended().filter(|_| !side.has_failed_link) {
            self.link.entry().fail(reason.clone());
            side.has_failed_link = true;
        }
        result
    }

    /// Whether a receive would raise at once. One that is under way will find out by itself.
    pub fn has_ended(&self) -> bool {
        self.receiving(Incoming::has_ended)
    }

    /// Whether the link is memory that only this user's processes were given.
    pub fn is_with_same_user(&self) -> bool {
        self.link.is_with_same_user()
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
