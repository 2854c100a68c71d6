//! The operations of `burstwire.aio`.

use std::sync::{Arc, Mutex};

use burstwire_core::buffer::SendBuffer;
use burstwire_core::operation::{self as core};
use burstwire_core::sys::fork::Local;
use burstwire_core::sys::lock;
use burstwire_core::wake::task::{self, Pending, Task};
use burstwire_core::wake::watch::Watchable;
use burstwire_core::{Error, Supply, connection};
use pyo3::prelude::*;

use crate::batches::Overtime;
use crate::buffers::{Export, Unfilled};
use crate::connection::Connection;
use crate::errors::own;
use crate::objects::int;
use crate::parts::Gathering;
use crate::returns::{LARGE, Spare, release, to_object};
use crate::selector::Reactor;

/// What `advance` came to.
#[pyclass(frozen, eq, module = "burstwire._core")]
#[derive(Clone, Copy, PartialEq)]
pub enum Progress {
    #[pyo3(name = "DONE")]
    Done,
    #[pyo3(name = "BLOCKED")]
    Blocked,
    /// The slice is spent.
    #[pyo3(name = "PAUSED")]
    Paused,
    /// The slice is spent, and no deadline applies yet.
    #[pyo3(name = "PAUSED_IN_GRACE")]
    PausedInGrace,
}

/// One call of `burstwire.aio` that could not finish at once. It moves only while its own task advances it.
///
/// Once its loop has stopped, the next loop may `abandon` it while the collector of another thread cancels it. So
/// those two take a shared borrow.
#[pyclass(module = "burstwire._core")]
pub struct Operation {
    core: Local<core::Operation>,
    connection: Py<Connection>,
    /// The most that it copies, as far as that is known.
    size: usize,
    moved: usize,
    token: u64,
    /// The parts of its message, until it has them all.
    gathering: Mutex<Option<Gathering>>,
    overtime: Overtime,
    pub spare: Option<Spare>,
}

impl Operation {
    pub fn start(
        py: Python<'_>,
        connection: &Py<Connection>,
        size: usize,
        start: impl FnOnce(&Arc<connection::Connection>) -> burstwire_core::Result<core::Operation>,
    ) -> PyResult<Self> {
        let core = Local::new(connection.get().start(py, start)?);
        let (moved, token, gathering, overtime, spare) = Default::default();
        Ok(Self {
            core,
            connection: connection.clone_ref(py),
            size,
            moved,
            token,
            gathering,
            overtime,
            spare,
        })
    }

    /// Gives an operation that keeps the turn a message whose parts `advance` is to collect.
    pub fn gather(&mut self, gathering: Gathering) {
        self.gathering = Some(gathering).into();
    }

    /// Collects parts, and loads the message once it has them all. `Some` if the slice is spent first.
    fn collect(&mut self, py: Python<'_>) -> PyResult<Option<Progress>> {
        let (connection, gathering) =
            (self.connection.get(), self.gathering.get_mut().expect("nothing panics under it"));
        while let Some(gathering) = gathering.as_mut().filter(|gathering| !gathering.is_complete()) {
            gathering.take_more(py, connection)?;
            if !gathering.is_complete() && task::slice_is_spent() {
                let may_expire = gathering.may_expire(py, connection)?;
                return Ok(Some(if may_expire { Progress::Paused } else { Progress::PausedInGrace }));
            }
        }
        if let Some(gathering) = gathering.take() {
            self.size = gathering.size() as usize;
            self.core(py)?.load(gathering.into_buffer());
        }
        Ok(None)
    }

    /// Dropping them can run Python code, so it comes after the unlocking.
    fn drop_parts(&self) {
        let _gathering = lock(&self.gathering).take();
    }

    pub fn core(&self, py: Python<'_>) -> PyResult<&core::Operation> {
        own(py, &self.core, &self.connection.get().subject)
    }

    /// A turn of the task, which releases the interpreter for a long copy or a spin.
    fn poll(
        &mut self,
        py: Python<'_>,
        reactor: Option<&task::Reactor>,
        idle: bool,
    ) -> Result<Supply<()>, Pending> {
        let (core, moved) = (self.core.get()?, &mut self.moved);
        let spins = idle.then_some(&core.connection().spins);
        let would_spin = reactor.is_some() && spins.is_some_and(|spins| spins.is_promising());
        if self.size.max(*moved) <= LARGE {
            let polled = core.poll(Task::new(reactor.filter(|_| !would_spin), spins, moved));
            if !(would_spin && matches!(polled, Err(Pending::Blocked(_)))) {
                return polled;
            }
        }
        py.detach(|| core.poll(Task::new(reactor, spins, moved)))
    }
}

#[pymethods]
impl Operation {
    /// Goes on as far as it can without sleeping. Given a reactor it may wait, and if the loop is `idle`, spin.
    #[pyo3(signature = (reactor, idle, /))]
    fn advance(&mut self, py: Python<'_>, reactor: Option<&Reactor>, idle: bool) -> PyResult<Progress> {
        let reactor = reactor.map(|reactor| reactor.core(py)).transpose()?;
        if let Some(paused) = self.collect(py)? {
            return Ok(paused);
        }
        loop {
            return Ok(match self.poll(py, reactor, idle) {
                Ok(Supply::Needs(len)) => {
                    self.size = len;
                    if !self.core(py)?.supply(Unfilled::new(py, len)?) {
                        continue;
                    }
                    Progress::Done
                }
                Ok(Supply::Ready(())) => Progress::Done,
                Err(Pending::Blocked(token)) => {
                    self.token = token.unwrap_or(0);
                    Progress::Blocked
                }
                Err(Pending::Paused { may_expire: true }) => Progress::Paused,
                Err(Pending::Paused { may_expire: false }) => Progress::PausedInGrace,
                Err(Pending::Failed(error)) => return Err(self.connection.get().error(py, &error)),
            });
        }
    }

    /// After `BLOCKED`, the reactor's token to wait for.
    #[getter]
    fn token<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        int(py, self.token)
    }

    /// What the call returns or raises. If it is not done, its time has run out.
    fn result<'py>(&mut self, py: Python<'py>, done: bool) -> PyResult<Bound<'py, PyAny>> {
        let core = self.core(py)?;
        if !done {
            core.give_up(Error::Timeout);
        }
        release(core.connection().returns());
        let mut outcome = core.take().map_err(|error| self.connection.get().error(py, &error))?;
        to_object(py, &mut outcome, self.spare.take())
    }

    /// Starts the next message of an operation from `taking_turn`.
    #[pyo3(signature = (buf, /))]
    fn load(&mut self, buf: &Bound<'_, PyAny>) -> PyResult<()> {
        let buffer = Export::readable(buf)?;
        (self.size, self.moved) = (buffer.part(0).map_or(0, <[u8]>::len), 0);
        self.core(buf.py()).map(|core| core.load(buffer))
    }

    /// For a `send_many` whose time is up: raises `Timeout` once it has gone on for long enough.
    fn check_overtime(&mut self, py: Python<'_>) -> PyResult<()> {
        self.overtime.check(py, self.connection.get())
    }

    /// Makes way for the calls of another event loop. Its task raises, if that ever runs again.
    fn abandon(&self) {
        self.drop_parts();
        if let Ok(core) = self.core.get() {
            core.give_up(Error::Invalid(
                "another event loop took the connection over while this call's was stopped",
            ));
            core.connection().signal().notify();
            release(core.connection().returns());
        }
    }

    /// Gives up, if it is not over, and lets go of the buffers.
    fn cancel(&self) {
        self.drop_parts();
        if let Ok(core) = self.core.get() {
            core.give_up(Error::Interrupted);
            release(core.connection().returns());
        }
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        self.cancel();
    }
}
