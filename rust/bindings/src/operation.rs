//! One call of `burstwire.aio` that could not finish at once. It moves only while its own task advances it.

use std::sync::Arc;

use burstwire_core::connection::{Connection, Halt, Stint};
use burstwire_core::poller::{self, Awaited};
use burstwire_core::sys::time::MICROSECOND;
use burstwire_core::transport::shm::Interest;
use burstwire_core::wake::wait::Step;
use burstwire_core::{Error, PART, Receiving, Result, Sending};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::buffers::{Blank, Export, Unfilled};
use crate::errors::to_exception;
use crate::poller::Reactor;
use crate::stepper::{SLICE_END, SpinRecord, Stepper};

/// The longest that one spin keeps the loop from its descriptors and timers.
const SPIN: u64 = 50 * MICROSECOND;
/// Longer copies release the interpreter.
const LARGE: usize = 4 * PART;

pub enum Work {
    Send(Vec<Export>, Sending),
    /// Has its object once the size is known.
    Receive(Option<(Unfilled, Receiving)>),
    ReceiveInto(Export, Receiving),
    Measure,
    Flush(Option<u64>),
    Close,
    Over,
}

impl Work {
    pub fn send(parts: Vec<Export>) -> Self {
        let sending = Sending::new(&parts.iter().map(Export::bytes).collect::<Vec<_>>());
        Self::Send(parts, sending)
    }

    fn interest(&self) -> Interest {
        match self {
            Self::Receive(_) | Self::ReceiveInto(..) | Self::Measure => Interest::Data,
            _ => Interest::Room,
        }
    }
}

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
    /// Likewise, but no deadline applies yet.
    #[pyo3(name = "PAUSED_IN_GRACE")]
    PausedInGrace,
}

struct Runner<'a> {
    py: Python<'a>,
    core: &'a Connection,
    spins: &'a SpinRecord,
    interest: Interest,
    drive: bool,
    idle: Option<&'a poller::Reactor>,
    moved: &'a mut usize,
}

impl Runner<'_> {
    /// `size` bounds what the steps copy.
    fn run<T: Send>(
        &mut self,
        size: usize,
        mut step: impl FnMut() -> Result<Step<T>> + Send,
    ) -> Result<Halt<T>> {
        let Self { py, core, spins, interest, drive, .. } = *self;
        let mut stint =
            Stint { until: SLICE_END.get(), drive, spin: None, moved: self.moved, spin_paid: None };
        let spin = self.idle.filter(|_| spins.is_promising()).map(|reactor| (SPIN, reactor));
        let mut halt = Halt::Blocked;
        if size <= LARGE {
            halt = core.run_steps(interest, &mut stint, &mut step)?;
        }
        if matches!(halt, Halt::Blocked) && (size > LARGE || spin.is_some()) {
            stint.spin = spin;
            halt = py.detach(|| core.run_steps(interest, &mut stint, &mut step))?;
        }
        match stint.spin_paid {
            Some(paid) => spins.spun(paid),
            None if self.idle.is_some() && matches!(halt, Halt::Blocked) => spins.skipped(),
            None => {}
        }
        Ok(halt)
    }
}

/// The value of a run that is done. Any other run ends the function.
macro_rules! done {
    ($halt:expr) => {
        match $halt {
            Halt::Done(value) => value,
            Halt::Blocked => return Ok(Err(Progress::Blocked)),
            Halt::Paused { may_expire: true } => return Ok(Err(Progress::Paused)),
            Halt::Paused { may_expire: false } => return Ok(Err(Progress::PausedInGrace)),
        }
    };
}

enum Value {
    Nothing,
    Size(usize),
    Message(Py<PyAny>),
}

impl Work {
    fn advance(&mut self, runner: &mut Runner) -> Result<std::result::Result<Value, Progress>> {
        let (py, core) = (runner.py, runner.core);
        Ok(Ok(match self {
            Self::Send(parts, state) => {
                let parts: Vec<_> = parts.iter().map(Export::bytes).collect();
                let size = parts.iter().map(|part| part.len()).fold(0, usize::saturating_add);
                done!(runner.run(size, || core.send_step(state, &parts))?);
                Value::Nothing
            }
            Self::Receive(slot) => loop {
                let Some((object, state)) = slot else {
                    let len = done!(runner.run(0, || core.next_size_step())?);
                    let blank = Blank::large(py, len).map_err(|_| Error::NoMemory(len))?;
                    *slot = Some((blank.unbind(), Receiving::default()));
                    continue;
                };
                let space = object.space(py);
                let received = done!(runner.run(space.len(), || core.receive_step(state, space, true))?);
                // Without a length, the message was withdrawn and the next one has another size.
                if let (Some((object, _)), Some(_)) = (slot.take(), received) {
                    break Value::Message(object.filled());
                }
            },
            Self::ReceiveInto(buffer, state) => {
                let space = buffer.space();
                let len = done!(runner.run(space.len(), || core.receive_step(state, space, false))?);
                Value::Size(len.expect("only an exact receive gives up on a message"))
            }
            Self::Measure => Value::Size(done!(runner.run(0, || core.next_size_step())?)),
            Self::Flush(target) => {
                done!(runner.run(0, || core.flush_step(target)).map_err(|error| core.flush_error(error))?);
                Value::Nothing
            }
            Self::Close => {
                done!(runner.run(0, || core.close_step())?);
                *self = Self::Over;
                core.finish_close(Ok(())).map(|()| Value::Nothing)?
            }
            Self::Over => return Err(Error::Invalid("the operation is over")),
        }))
    }

    /// Undoes what is half-done, and says what the call comes to.
    fn give_up(self, py: Python<'_>, core: &Connection, cause: Error) -> Result<()> {
        match self {
            Self::Send(_parts, mut state) => core.cancel_send(&mut state),
            Self::Receive(Some((mut object, mut state))) => core.cancel_receive(&mut state, object.space(py)),
            Self::ReceiveInto(mut buffer, mut state) => core.cancel_receive(&mut state, buffer.space()),
            Self::Flush(_) => return Err(core.flush_error(cause)),
            Self::Close => return core.finish_close(Err(cause)),
            Self::Receive(None) | Self::Measure | Self::Over => {}
        }
        Err(cause)
    }
}

#[pyclass(module = "burstwire._core")]
pub struct Operation {
    stepper: Py<Stepper>,
    work: Work,
    moved: usize,
    /// What the call returns, once it is done.
    #[pyo3(get)]
    result: Option<Py<PyAny>>,
}

impl Operation {
    pub fn new(stepper: Py<Stepper>, work: Work) -> Self {
        Self { stepper, work, moved: 0, result: None }
    }

    fn core(&self, py: Python<'_>) -> PyResult<&Arc<Connection>> {
        self.stepper.get().connection.get().core(py)
    }

    pub fn awaited(&self, py: Python<'_>) -> PyResult<Awaited> {
        Ok(Awaited::Connection(self.core(py)?.clone(), self.work.interest()))
    }

    fn give_up(&mut self, py: Python<'_>, cause: Error) -> Result<()> {
        let work = std::mem::replace(&mut self.work, Work::Over);
        work.give_up(py, self.stepper.get().connection.get().core.get()?, cause)
    }
}

#[pymethods]
impl Operation {
    /// Goes on as far as it can without sleeping. Given the reactor of an `idle` loop, it may spin a little.
    #[pyo3(signature = (drive, idle, /))]
    fn advance(&mut self, py: Python<'_>, drive: bool, idle: Option<&Reactor>) -> PyResult<Progress> {
        let Stepper { connection, spins } = self.stepper.get();
        let (core, idle) = (connection.get().core(py)?, idle.map(|idle| idle.core(py)).transpose()?);
        let (interest, moved) = (self.work.interest(), &mut self.moved);
        let outcome = self.work.advance(&mut Runner { py, core, spins, interest, drive, idle, moved });
        self.result = match outcome.map_err(|error| to_exception(py, &error, &connection.get().subject))? {
            Ok(Value::Nothing) => None,
            Ok(Value::Size(size)) => Some(size.into_py_any(py)?),
            Ok(Value::Message(message)) => Some(message),
            Err(progress) => return Ok(progress),
        };
        self.work = Work::Over;
        Ok(Progress::Done)
    }

    /// Gives up because the time has run out. It raises, unless this is a close with nothing unconfirmed.
    fn expire(&mut self, py: Python<'_>) -> PyResult<()> {
        let result = self.give_up(py, Error::Timeout);
        result.map_err(|error| to_exception(py, &error, &self.stepper.get().connection.get().subject))
    }

    /// Gives up, if it is not over, and lets go of the buffers.
    fn cancel(&mut self, py: Python<'_>) {
        self.give_up(py, Error::Interrupted).ok();
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        if !matches!(self.work, Work::Over) {
            Python::attach(|py| self.cancel(py));
        }
    }
}
