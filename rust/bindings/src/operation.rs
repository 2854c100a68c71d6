//! The operations of `burstwire.aio`.

use std::sync::Arc;

use burstwire_core::buffer::SendBuffer;
use burstwire_core::operation::{self as core};
use burstwire_core::sys::fork::Local;
use burstwire_core::wake::task::{self, Pending, Task};
use burstwire_core::{Error, Supply, connection};
use pyo3::prelude::*;

use crate::buffers::{Export, Unfilled};
use crate::connection::Connection;
use crate::errors::own;
use crate::returns::{LARGE, release, to_object};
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
#[pyclass(module = "burstwire._core")]
pub struct Operation {
    core: Local<core::Operation>,
    connection: Py<Connection>,
    /// The most that it copies.
    size: usize,
    moved: usize,
    /// After `BLOCKED`, the reactor's token to wait for.
    #[pyo3(get)]
    token: u64,
}

impl Operation {
    pub fn start(
        py: Python<'_>,
        connection: &Py<Connection>,
        size: usize,
        start: impl FnOnce(&Arc<connection::Connection>) -> burstwire_core::Result<core::Operation>,
    ) -> PyResult<Self> {
        let core = Local::new(connection.get().start(py, start)?);
        Ok(Self { core, connection: connection.clone_ref(py), size, moved: 0, token: 0 })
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
        if self.size <= LARGE {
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

    /// What the call returns or raises. If it is not done, its time has run out.
    fn result<'py>(&self, py: Python<'py>, done: bool) -> PyResult<Bound<'py, PyAny>> {
        let core = self.core(py)?;
        if !done {
            core.give_up(Error::Timeout);
        }
        release(core.connection().returns());
        to_object(py, core.take().map_err(|error| self.connection.get().error(py, &error))?)
    }

    /// Starts the next message of an operation from `taking_turn`.
    #[pyo3(signature = (buf, /))]
    fn load(&mut self, buf: &Bound<'_, PyAny>) -> PyResult<()> {
        let buffer = Export::readable(buf)?;
        (self.size, self.moved) = (buffer.part(0).map_or(0, <[u8]>::len), 0);
        self.core(buf.py()).map(|core| core.load(buffer))
    }

    /// Gives up, if it is not over, and lets go of the buffers.
    fn cancel(&self) {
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
