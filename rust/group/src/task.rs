//! A call that goes on by itself, and the place where its result meets whoever waits for it.

use std::any::Any;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use burstwire_core::buffer::Returns;
use burstwire_core::sys::lock;
use burstwire_core::wake::signal::Signal;
use burstwire_core::wake::wait::{Step, Wait};
use burstwire_core::wake::watch::Watchable;

use crate::{Error, Group, Result};

/// What keeps a transfer's memory in place. It goes to `Mesh::returns` once the transfer is over.
pub type Kept = Box<dyn Any + Send>;

#[derive(Clone)]
pub enum Outcome {
    Nothing,
    Received { len: usize, rank: usize },
    Shrunk(Arc<Group>),
}

#[derive(Default)]
pub struct Slot {
    result: Mutex<Option<Result<Outcome>>>,
    is_done: AtomicBool,
    /// The program has said that it no longer wants the call, which may have failed before that.
    is_cancelled: AtomicBool,
    signal: Signal,
    kept: Mutex<Option<(Kept, Arc<Returns>)>>,
}

impl Slot {
    pub fn new(kept: Option<Kept>, returns: &Arc<Returns>) -> Arc<Self> {
        let (result, is_done, is_cancelled, signal) = Default::default();
        let kept = kept.map(|kept| (kept, returns.clone())).into();
        Arc::new(Self { result, is_done, is_cancelled, signal, kept })
    }

    /// Whether it was started with `Kept`, and is not over.
    pub fn is_transfer(&self) -> bool {
        lock(&self.kept).is_some()
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        self.is_done.load(Acquire)
    }

    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Acquire)
    }

    /// Its result, if it is done. Unlike `Task::result`, this does not count as telling the program of a loss.
    pub fn peek(&self) -> Option<Result<Outcome>> {
        lock(&self.result).clone()
    }

    /// A result that is there already stands.
    pub fn finish(&self, result: Result<Outcome>) {
        lock(&self.result).get_or_insert(result);
        self.give_back();
        self.is_done.store(true, Release);
        self.signal.notify();
    }

    fn give_back(&self) {
        if let Some((kept, returns)) = lock(&self.kept).take() {
            returns.push(kept);
            returns.announce();
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.give_back();
    }
}

impl Watchable for Slot {
    fn signal(&self) -> &Signal {
        &self.signal
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Work {
    Collective,
    /// With the number of its request.
    Tagged(u64),
    Shrink,
    Close,
}

/// Dropping it cancels nothing.
pub struct Task {
    pub(crate) group: Arc<Group>,
    pub(crate) slot: Arc<Slot>,
    pub(crate) work: Work,
}

impl Task {
    pub fn group(&self) -> &Arc<Group> {
        &self.group
    }

    pub fn is_done(&self) -> bool {
        self.slot.is_done()
    }

    /// Its signal is notified when it is done.
    pub fn watchable(&self) -> Arc<dyn Watchable> {
        self.slot.clone()
    }

    /// For a task that is done.
    pub fn result(&self) -> Result<Outcome> {
        self.slot.peek().expect("the task is done").inspect_err(|error| self.group.has_raised(error))
    }

    /// If the wait ends first, the task goes on.
    pub fn wait(&self, wait: &mut Wait) -> burstwire_core::Result<()> {
        let (is_done, mesh) = (|| Step::from_option(self.is_done().then_some(())), &self.group.mesh);
        match self.work {
            Work::Collective => wait.until(&self.slot.signal, || Ok(is_done())),
            _ => wait.until(&**mesh, || {
                let has_moved = !self.is_done() && mesh.attend();
                Ok(if has_moved && !self.is_done() { Step::Moved(1) } else { is_done() })
            }),
        }
    }

    /// The error of a wait that has ended in `cause`, while the task goes on.
    pub fn explain(&self, cause: burstwire_core::Error) -> Error {
        let Work::Tagged(request) = self.work else { return cause.into() };
        self.group.mesh.change(|state| state.mail.explain(request, cause))
    }

    /// Stops a tagged send or receive if it can. Returns whether it has ended without taking effect.
    pub fn cancel(&self) -> bool {
        let Work::Tagged(request) = self.work else { return false };
        self.slot.is_cancelled.store(true, Release);
        self.group.mesh.change(|state| state.cancel(request, burstwire_core::Error::CANCELLED.into()));
        matches!(self.slot.peek(), Some(Err(_)))
    }

    /// For a blocking call whose wait has ended in `cause`: returns once nothing uses its memory.
    pub fn give_up(&self, cause: burstwire_core::Error) {
        let Self { group, slot, work } = self;
        match work {
            Work::Collective if !slot.is_done() => {
                group.give_up();
                Wait::new(&mut burstwire_core::wake::wait::Deadline::never(), None)
                    .until(&slot.signal, || Ok(Step::from_option(slot.is_done().then_some(()))))
                    .ok();
            }
            Work::Collective => {}
            Work::Tagged(request) => {
                group.mesh.change(|state| state.mail.cancel(*request, state.mail.explain(*request, cause)))
            }
            Work::Shrink => {
                let is_interrupted = cause == burstwire_core::Error::Interrupted;
                group.mesh.change(|state| state.abandon_shrink(group.context, cause));
                // The agreement may have come about while a signal handler ran. Nobody is given that group.
                if let (true, Ok(Outcome::Shrunk(next))) = (is_interrupted, self.result()) {
                    next.abort();
                }
            }
            Work::Close => {
                slot.finish(Err(Error::Core(cause)));
                group.abort();
            }
        }
    }
}
