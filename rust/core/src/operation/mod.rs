//! A call in progress. It owns its buffers, and moves in steps that never wait.
//!
//! A blocking call and a task of an event loop run the same steps, in the same loop.

pub(crate) mod incoming;
pub(crate) mod outgoing;
pub(crate) mod queue;

use std::cell::RefCell;
use std::sync::{Arc, Mutex};

use self::queue::Slot;
use crate::buffer::{Held, ReceiveBuffer, SendBuffer};
use crate::connection::Connection;
use crate::record::{PART, Stash, Supply};
use crate::sys::lock;
use crate::wake::task::{Awaitable, Pending, Reactor, Task};
use crate::wake::wait::{self, Interest, Step, Wait, Waitable};
use crate::{Error, Result};

/// Who takes an operation's steps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Driver {
    /// The thread that started it, which is blocked until it is done.
    Thread,
    /// A task, in its own turns only, so that a cancellation never comes after the operation has taken effect.
    Task,
}

/// What a call returns.
#[derive(Default)]
pub enum Outcome {
    #[default]
    Nothing,
    Size(usize),
    Message(Stash),
}

pub(crate) enum Kind {
    Send,
    /// A send that keeps its turn from one message to the next.
    Turn,
    Receive,
    /// The position in the stream that must be confirmed, once that is known.
    Flush(Mutex<Option<u64>>),
    Close,
}

/// Dropping it gives the operation up.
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

    /// Runs it for one turn of a task. Once it is ready, `take` has the result.
    pub fn poll(&self, mut task: Task) -> std::result::Result<Supply<()>, Pending> {
        let waiting = Waiting::new(self);
        wait::run(&mut task, &waiting, || Ok(waiting.attempt()))
    }

    /// One step, for a caller that may not wait at all.
    pub fn step(&self) -> Step<Supply<()>> {
        self.step_in_turn().unwrap_or(Step::Blocked)
    }

    /// `Err` is the slot to wait on while other operations have the turn.
    fn step_in_turn(&self) -> std::result::Result<Step<Supply<()>>, Arc<Slot>> {
        let Self { connection, kind, slot } = self;
        let step = match kind {
            _ if slot.is_done() => None,
            Kind::Send | Kind::Turn => {
                connection.sending(|side| side.queue.is_head(slot).then(|| side.step().map(Supply::Ready)))
            }
            Kind::Receive => connection.receiving(|side| side.queue.is_head(slot).then(|| side.step(true))),
            Kind::Flush(position) => Some(self.conclude(connection.confirm(&mut lock(position)))),
            Kind::Close => Some(self.conclude(Ok(Step::from_option(connection.is_settled().then_some(()))))),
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
            _ => waited.map_err(|error| self.connection.flush_error(error)),
        };
        self.slot.finish(result.map(|()| Outcome::Nothing));
        Step::Done(Supply::Ready(()))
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
            Kind::Flush(_) | Kind::Close => drop(self.conclude(Err(cause))),
        }
    }

    /// The result of an operation that is done. A message is given only once.
    pub fn take(&self) -> Result<Outcome> {
        self.slot.take()
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        self.give_up(Error::Interrupted);
    }
}

/// One caller's wait for an operation.
struct Waiting<'a> {
    operation: &'a Operation,
    /// Set while it waits for other operations, and not for the link.
    behind: RefCell<Option<Arc<Slot>>>,
}

impl<'a> Waiting<'a> {
    fn new(operation: &'a Operation) -> Self {
        Self { operation, behind: RefCell::default() }
    }

    fn attempt(&self) -> Step<Supply<()>> {
        let (step, behind) = match self.operation.step_in_turn() {
            Ok(step) => (step, None),
            Err(slot) => (Step::Blocked, Some(slot)),
        };
        let target = behind.as_ref().map(Arc::as_ptr);
        let has_changed = self.behind.replace(behind).as_ref().map(Arc::as_ptr) != target;
        // The loop must not sleep on a ticket for what the operation no longer waits for.
        if has_changed && matches!(step, Step::Blocked) { Step::Committed } else { step }
    }

    fn interest(&self) -> Interest {
        if matches!(self.operation.kind, Kind::Receive) { Interest::Data } else { Interest::Room }
    }
}

impl Waitable for Waiting<'_> {
    fn drive(&self) {
        if self.behind.borrow().is_none() {
            self.operation.connection.link.drive();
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
            None => self.operation.connection.link.arm(self.interest()),
        }
    }

    fn sleep(&self, ticket: u32, timeout_ns: u64) -> bool {
        match &*self.behind.borrow() {
            Some(slot) => slot.signal.sleep(ticket, timeout_ns),
            None => self.operation.connection.link.sleep(self.interest(), ticket, timeout_ns),
        }
    }
}

impl Awaitable for Waiting<'_> {
    fn watch(&self, reactor: &Reactor) -> u64 {
        if let Some(slot) = &*self.behind.borrow() {
            return reactor.watch(slot.clone());
        }
        let token = reactor.watch(self.operation.connection.clone());
        self.operation.connection.link.arm_watch(self.interest());
        token
    }
}
