//! A call in progress. It owns its buffers, and moves in steps that never wait.
//!
//! A blocking call, a task of an event loop and the progress thread all take the same steps.

pub(crate) mod incoming;
pub(crate) mod outgoing;
pub(crate) mod queue;
pub(crate) mod read_ahead;

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use self::queue::Slot;
use crate::aligned::Aligned;
use crate::buffer::{Held, ReceiveBuffer, SendBuffer};
use crate::connection::Connection;
use crate::frames::Content;
use crate::record::{PART, Stash, Supply, Target};
use crate::sys::lock;
use crate::wake::task::{Awaitable, Pending, Reactor, Task};
use crate::wake::wait::{self, Interest, Step, Wait, Waitable};
use crate::wake::watch::Watchable;
use crate::{Error, Result};

/// Who takes an operation's steps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Driver {
    /// The thread that started it, which is blocked until it is done.
    Thread,
    /// A task, in its own turns only, so that a cancellation never comes after the operation has taken effect.
    Task,
    /// The progress thread, and any caller that waits for it. Such an operation is a transfer.
    Progress,
}

/// What a call returns.
#[derive(Default)]
pub enum Outcome {
    #[default]
    Nothing,
    Size(usize),
    Message(Stash),
    Frames(Content, Aligned),
}

pub(crate) enum Kind {
    Send,
    /// A send that keeps its turn from one message to the next.
    Turn,
    Receive,
    /// It waits for the sends with numbers `before` this, and then for a `position` in the stream.
    Flush {
        before: u64,
        position: Mutex<Option<u64>>,
    },
    Close,
}

/// Dropping it gives the operation up, unless that is a transfer.
pub struct Operation {
    connection: Arc<Connection>,
    kind: Kind,
    slot: Arc<Slot>,
}

impl Operation {
    pub(crate) fn new(connection: &Arc<Connection>, kind: Kind, slot: Arc<Slot>) -> Self {
        Self { connection: connection.clone(), kind, slot }
    }

    pub fn connection(&self) -> &Arc<Connection> {
        &self.connection
    }

    /// Runs it on this thread. If the wait ends first, the operation is given up.
    pub fn run(&self, wait: &mut Wait) -> Result<Supply<Outcome>> {
        let waiting = Waiting::new(self);
        match wait.until(&waiting, || Ok(waiting.attempt())) {
            Ok(Supply::Needs(len)) => return Ok(Supply::Needs(len)),
            Ok(Supply::Ready(())) => {}
            Err(cause) => self.give_up(cause),
        }
        self.take().map(Supply::Ready)
    }

    /// Waits for a transfer, and takes its steps meanwhile. If the wait ends first, the transfer goes on.
    pub fn attend(&self, wait: &mut Wait) -> Result<Supply<()>> {
        let (waiting, transfer) = (Waiting::new(self), self.slot.transfer.as_ref());
        transfer.map(|transfer| transfer.waiters.fetch_add(1, Relaxed));
        let waited = wait.until(&waiting, || Ok(waiting.attempt()));
        transfer.map(|transfer| transfer.waiters.fetch_sub(1, Relaxed));
        waited.inspect_err(|_| {
            transfer.inspect(|transfer| transfer.is_attended.store(false, Relaxed));
            self.connection.post();
        })
    }

    /// Stops a transfer if it can. Returns whether it has ended without taking effect.
    pub fn cancel(&self) -> bool {
        let Self { connection, kind, slot } = self;
        match kind {
            _ if slot.is_done() => {}
            Kind::Send => connection.sending(|side| {
                if !side.is_committed(slot) {
                    side.cancel(slot, Error::CANCELLED);
                }
            }),
            _ => self.give_up(Error::CANCELLED),
        }
        slot.has_failed() && self.take().is_err()
    }

    pub fn is_done(&self) -> bool {
        self.slot.is_done()
    }

    /// Its signal is notified when the operation is done.
    pub fn watchable(&self) -> Arc<dyn Watchable> {
        self.slot.clone()
    }

    /// Runs it for one turn of a task. Once it is ready, `take` has the result.
    pub fn poll(&self, mut task: Task) -> std::result::Result<Supply<()>, Pending> {
        let waiting = Waiting::new(self);
        wait::run(&mut task, &waiting, || Ok(waiting.attempt()))
    }

    /// One step, for a caller that may not wait at all.
    pub fn step(&self) -> Step<Supply<()>> {
        self.step_in_turn().unwrap_or(Step::Blocked)
    }

    /// As `step`, for the head of its queue. If it is blocked, the connection's signal will tell of a change.
    pub fn step_watched(&self) -> Step<Supply<()>> {
        self.connection.armed(self.interest(), Step::Blocked, || self.step())
    }

    fn interest(&self) -> Interest {
        if matches!(self.kind, Kind::Receive) { Interest::Data } else { Interest::Room }
    }

    /// `Err` is the slot to wait on while other operations have the turn.
    fn step_in_turn(&self) -> std::result::Result<Step<Supply<()>>, Arc<Slot>> {
        let Self { connection, kind, slot } = self;
        slot.transfer.iter().for_each(|transfer| transfer.is_attended.store(true, Relaxed));
        let step = match kind {
            _ if slot.is_done() => None,
            Kind::Send | Kind::Turn => {
                connection.sending(|side| side.queue.is_head(slot).then(|| side.step().map(Supply::Ready)))
            }
            Kind::Receive => connection.receiving(|side| side.queue.is_head(slot).then(|| side.step(true))),
            Kind::Flush { before, position } => {
                connection.last_send(*before).filter(|_| !connection.is_closed()).map_or(Ok(()), Err)?;
                Some(self.conclude(connection.confirm(&mut lock(position))))
            }
            Kind::Close => {
                connection.last_send(u64::MAX).map_or(Ok(()), Err)?;
                Some(self.conclude(Ok(Step::from_option(connection.link.entry().is_settled().then_some(())))))
            }
        };
        step.or_else(|| slot.is_done().then_some(Step::Done(Supply::Ready(())))).ok_or_else(|| slot.clone())
    }

    /// Finishes a flush or a close, unless `step` says that it goes on.
    fn conclude(&self, step: Result<Step<()>>) -> Step<Supply<()>> {
        let waited = match step.map(Step::value) {
            Ok(Err(step)) => return step,
            step => step.map(drop),
        };
        let result = match self.kind {
            Kind::Close => self.connection.finish_close(waited),
            _ => waited.map_err(|error| self.connection.with_unconfirmed(error)),
        };
        self.slot.finish(result.map(|()| Outcome::Nothing));
        Step::Done(Supply::Ready(()))
    }

    /// The quickest answer to `Supply::Needs`: moves the message to `target` if it is a short one. If so, the
    /// operation is done, and has nothing for `take`.
    #[inline]
    pub fn try_receive(&self, target: &mut impl Target) {
        self.connection.receiving(|side| side.try_finish(&self.slot, target));
    }

    /// Answers `Supply::Needs`. Returns whether that has finished the receive, as it does for a short message.
    pub fn supply(&self, mut buffer: Box<dyn ReceiveBuffer>) -> bool {
        let is_short = buffer.space().len() <= PART;
        let buffer = Held::new(buffer, self.connection.returns());
        self.connection.receiving(|side| {
            side.supply(&self.slot, buffer);
            if is_short && side.queue.is_head(&self.slot) {
                side.step(true);
            }
        });
        self.slot.is_done()
    }

    /// For an operation from `Connection::take_turn` that is done: starts its next message.
    pub fn load(&self, buffer: Box<dyn SendBuffer>) {
        let buffer = Held::new(buffer, self.connection.returns());
        self.connection.sending(|side| side.load(&self.slot, buffer));
    }

    /// For an operation from `Connection::take_turn` that is done: as `Connection::try_send_each`.
    pub fn try_send_each(&self, messages: impl Iterator<Item: AsRef<[u8]>>) -> usize {
        self.connection.sending(|side| side.try_send_each(Some(&self.slot), messages))
    }

    /// Ends it with `cause`, unless it is over. A send then delivers nothing, and a receive loses nothing.
    pub fn give_up(&self, cause: Error) {
        let Self { connection, kind, slot } = self;
        match kind {
            _ if slot.is_done() && !matches!(kind, Kind::Turn) => {}
            Kind::Send | Kind::Turn => connection.sending(|side| side.cancel(slot, cause)),
            Kind::Receive => connection.receiving(|side| side.cancel(slot, cause)),
            Kind::Flush { .. } | Kind::Close => drop(self.conclude(Err(cause))),
        }
    }

    /// The result of an operation that is done. A message is given only once.
    pub fn take(&self) -> Result<Outcome> {
        self.slot.take().inspect_err(|_| {
            let unseen = self.slot.transfer.as_ref().filter(|transfer| !transfer.is_seen.swap(true, Relaxed));
            if let Some(len) = unseen.and_then(|transfer| transfer.len) {
                self.connection.sending(|side| side.seen(len));
            }
        })
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        if self.slot.transfer.is_none() {
            self.give_up(Error::Interrupted);
        }
    }
}

/// One caller's wait for an operation.
struct Waiting<'a> {
    operation: &'a Operation,
    /// Set while it waits for other operations, and not for the link.
    behind: RefCell<Option<Arc<Slot>>>,
    /// The link's count of changes before the last attempt, and whether the loop has only driven it since.
    changes: Cell<Option<u32>>,
    is_spinning: Cell<bool>,
}

impl<'a> Waiting<'a> {
    fn new(operation: &'a Operation) -> Self {
        Self { operation, behind: RefCell::default(), changes: Cell::default(), is_spinning: Cell::default() }
    }

    #[inline]
    fn attempt(&self) -> Step<Supply<()>> {
        // A spin that takes no locks in vain notices a datagram sooner.
        let changes = self.operation.connection.link.changes();
        let is_unchanged = self.changes.replace(changes) == changes && changes.is_some();
        if self.is_spinning.take() && is_unchanged { Step::Blocked } else { self.step() }
    }

    fn step(&self) -> Step<Supply<()>> {
        let (step, behind) = match self.operation.step_in_turn() {
            Ok(step) => (step, None),
            Err(slot) => (Step::Blocked, Some(slot)),
        };
        let target = behind.as_ref().map(Arc::as_ptr);
        let has_changed = self.behind.replace(behind).as_ref().map(Arc::as_ptr) != target;
        // The loop must not sleep on a ticket for what the operation no longer waits for.
        if has_changed && matches!(step, Step::Blocked) { Step::Committed } else { step }
    }
}

impl Waitable for Waiting<'_> {
    fn drive(&self) {
        if self.behind.borrow().is_none() {
            self.operation.connection.link.drive();
            self.is_spinning.set(true);
        }
    }

    fn spin_time(&self) -> u64 {
        if self.behind.borrow().is_none() { self.operation.connection.link.entry().hub.spin_time } else { 0 }
    }

    fn grace(&self) -> usize {
        self.operation.connection.terms.window as usize + 8 * PART
    }

    fn arm(&self) -> u32 {
        match &*self.behind.borrow() {
            Some(slot) => slot.signal.arm(),
            None => self.operation.connection.link.arm(self.operation.interest()),
        }
    }

    fn sleep(&self, ticket: u32, timeout_ns: u64) -> bool {
        match &*self.behind.borrow() {
            Some(slot) => slot.signal.sleep(ticket, timeout_ns),
            None => self.operation.connection.link.sleep(self.operation.interest(), ticket, timeout_ns),
        }
    }
}

impl Awaitable for Waiting<'_> {
    fn watch(&self, reactor: &Reactor) -> u64 {
        if let Some(slot) = &*self.behind.borrow() {
            return reactor.watch(slot.clone());
        }
        let token = reactor.watch(self.operation.connection.clone());
        self.operation.connection.link.arm_watch(self.operation.interest());
        token
    }
}
