//! Blocking calls in a process that gevent has patched. They wait as tasks do, and suspend their
//! greenlet on a reactor's descriptor.
//!
//! A greenlet is suspended only while its thread is attached and holds no lock. It lives on in a forked child, so
//! what it keeps meanwhile is `Local`.

use std::cell::Cell;
use std::sync::Arc;

use burstwire_core::operation::{Operation, Outcome};
use burstwire_core::sys::fork::Local;
use burstwire_core::sys::time::{MILLISECOND, SECOND, now};
use burstwire_core::wake::task::{self, Pending, Reactor, Task};
use burstwire_core::wake::wait::Deadline;
use burstwire_core::wake::watch::{SWEEP, Watchable};
use burstwire_core::{Error, Supply};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCFunction, PyDict, PyString};

use crate::errors::{has_exit_begun, own, to_exception};
use crate::objects::{call, float, int, text};

/// The time between looks at a condition that nothing announces.
const POLL_EVERY: u64 = 2 * MILLISECOND;

/// The namespace of `time`, and the name `sleep`, which gevent replaces.
static SLEEP: PyOnceLock<(Py<PyDict>, Py<PyString>)> = PyOnceLock::new();

thread_local! {
    /// The reactor of the last call to finish, for the next one.
    static IDLE: Cell<Option<Local<Reactor>>> = const { Cell::new(None) };
}

pub fn prepare(py: Python<'_>) -> PyResult<()> {
    let find = || Ok((py.import("time")?.dict().unbind(), PyString::intern(py, "sleep").unbind()));
    SLEEP.get_or_try_init(py, find).map(drop)
}

/// The way to the other greenlets of this thread, which is the module `burstwire._green`.
pub struct Hub<'py>(Bound<'py, PyAny>);

fn seconds(py: Python<'_>, nanoseconds: u64) -> PyResult<Bound<'_, PyAny>> {
    float(py, nanoseconds as f64 / SECOND as f64)
}

impl<'py> Hub<'py> {
    /// Each call that must wait asks anew, because a process may be patched after it has imported the library.
    #[inline]
    pub fn current(py: Python<'py>) -> PyResult<Option<Self>> {
        let (time, name) = SLEEP.get(py).expect("the module has been prepared");
        match time.bind(py).get_item(name)? {
            Some(sleep) if !sleep.is_exact_instance_of::<PyCFunction>() => Self::find(py),
            _ => Ok(None),
        }
    }

    /// The hub for a wait with this deadline. One that never blocks needs none.
    #[inline]
    pub fn for_wait(py: Python<'py>, deadline: &Deadline) -> PyResult<Option<Self>> {
        if deadline.may_block() { Self::current(py) } else { Ok(None) }
    }

    #[cold]
    fn find(py: Python<'py>) -> PyResult<Option<Self>> {
        static MODULE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        // At exit, the other greenlets would wake only to find their connections closed.
        if has_exit_begun() {
            return Ok(None);
        }
        let import = || py.import(text(py, "burstwire._green")?).map(|module| module.into_any().unbind());
        let hub = Self(MODULE.get_or_try_init(py, import)?.bind(py).clone());
        Ok(hub.function("can_suspend")?.call0()?.is_truthy()?.then_some(hub))
    }

    fn function(&self, name: &str) -> PyResult<Bound<'py, PyAny>> {
        self.0.getattr(text(self.0.py(), name)?)
    }

    fn sleep(&self, nanoseconds: u64) -> PyResult<()> {
        call(&self.function("sleep")?, &seconds(self.0.py(), nanoseconds)?)?;
        task::begin_slice();
        Ok(())
    }

    /// Lets the other greenlets run, if this one's slice is spent.
    pub fn share(&self) -> PyResult<()> {
        if task::slice_is_spent() { self.sleep(0) } else { Ok(()) }
    }
}

/// One call's use of a reactor. No two greenlets share one, so each wakes only for its own watch.
struct Waiter<'a, 'py> {
    hub: &'a Hub<'py>,
    subject: &'a str,
    /// `None` only on the way out.
    reactor: Option<Local<Reactor>>,
}

impl<'a, 'py> Waiter<'a, 'py> {
    /// `None` if the process has no descriptor to spare. The call then polls.
    fn new(hub: &'a Hub<'py>, subject: &'a str) -> Option<Self> {
        let reactor = match IDLE.take().filter(|idle| idle.get().is_ok()) {
            Some(idle) => idle,
            None => Local::new(Reactor::outlasting_fork().ok()?),
        };
        Some(Self { hub, subject, reactor: Some(reactor) })
    }

    fn reactor(&self) -> PyResult<&Reactor> {
        own(self.hub.0.py(), self.reactor.as_ref().expect("it is in use"), self.subject)
    }

    /// Suspends the greenlet until the watch fires, or for at most `nanoseconds`, and then forgets the watch.
    fn wait(&self, token: u64, nanoseconds: u64) -> PyResult<()> {
        let (py, reactor) = (self.hub.0.py(), self.reactor()?);
        reactor.park();
        let wait = || {
            let arguments = (int(py, reactor.descriptor() as u64)?, seconds(py, nanoseconds.min(SWEEP))?);
            self.hub.function("wait_readable")?.call1(arguments)?.is_truthy()
        };
        let was_readable = wait();
        let reactor = self.reactor()?;
        if matches!(was_readable, Ok(false)) {
            reactor.sweep();
        }
        reactor.unpark();
        reactor.forget(token);
        reactor.acknowledge();
        task::begin_slice();
        was_readable.map(drop)
    }
}

impl Drop for Waiter<'_, '_> {
    fn drop(&mut self) {
        if let Some(reactor) = self.reactor.take() {
            reactor.get().map(Reactor::unpark).ok();
            IDLE.set(Some(reactor));
        }
    }
}

/// As `Operation::run`. It looks at the operation at least every `recheck`.
pub fn run(
    hub: &Hub<'_>,
    operation: &Local<Operation>,
    deadline: &mut Deadline,
    recheck: u64,
    subject: &str,
) -> PyResult<Supply<Outcome>> {
    let py = hub.0.py();
    let stopped = match advance(hub, operation, deadline, recheck, subject) {
        Ok(Ok(Supply::Needs(len))) => return Ok(Supply::Needs(len)),
        stopped => stopped,
    };
    let operation = own(py, operation, subject)?;
    if let Err(cause) = stopped.inspect_err(|_| operation.give_up(Error::Interrupted))? {
        operation.give_up(cause);
    }
    operation.take().map(Supply::Ready).map_err(|error| to_exception(py, &error, subject))
}

/// The outer error is an exception from the hub, such as `gevent.Timeout`.
fn advance(
    hub: &Hub<'_>,
    operation: &Local<Operation>,
    deadline: &mut Deadline,
    recheck: u64,
    subject: &str,
) -> PyResult<burstwire_core::Result<Supply<()>>> {
    let py = hub.0.py();
    // A call never suspends after it has taken effect, or an exception from the hub would lose its message.
    if own(py, operation, subject)?.is_done() {
        return Ok(Ok(Supply::Ready(())));
    }
    hub.share()?;
    let (waiter, mut moved) = (Waiter::new(hub, subject), 0);
    loop {
        let (operation, left) = (own(py, operation, subject)?, deadline.left(now()));
        let reactor = waiter.as_ref().map(Waiter::reactor).transpose()?.filter(|_| left > 0);
        let task = Task::new(reactor, Some(&operation.connection().spins), &mut moved);
        match (py.detach(|| operation.poll(task)), &waiter) {
            (Ok(supply), _) => return Ok(Ok(supply)),
            (Err(Pending::Failed(error)), _) => return Ok(Err(error)),
            (Err(Pending::Blocked(Some(token))), Some(waiter)) => {
                waiter.wait(token, deadline.left(now()).min(recheck))?
            }
            (Err(Pending::Blocked(_)), None) if left > 0 => hub.sleep(left.min(POLL_EVERY))?,
            (Err(Pending::Paused { may_expire }), _) if left > 0 || !may_expire => hub.sleep(0)?,
            (Err(_), _) => return Ok(Err(Error::Timeout)),
        }
    }
}

/// Whether `attempt` has succeeded in time. It is made whenever `awaited` changes, or often if that is `None`.
pub fn until(
    hub: &Hub<'_>,
    awaited: Option<Arc<dyn Watchable>>,
    deadline: &mut Deadline,
    subject: &str,
    mut attempt: impl FnMut() -> PyResult<bool>,
) -> PyResult<bool> {
    let (py, awaited) = (hub.0.py(), Local::new(awaited));
    hub.share()?;
    while !attempt()? {
        let left = deadline.left(now());
        let awaited = own(py, &awaited, subject)?.as_ref();
        if left == 0 {
            return Ok(false);
        }
        match awaited.and_then(|awaited| Some((awaited, Waiter::new(hub, subject)?))) {
            None => hub.sleep(left.min(POLL_EVERY))?,
            Some((awaited, waiter)) => {
                let token = waiter.reactor()?.watch(awaited.clone());
                match attempt() {
                    Ok(false) => waiter.wait(token, left)?,
                    result => {
                        waiter.reactor()?.forget(token);
                        return result;
                    }
                }
            }
        }
    }
    Ok(true)
}
