//! `burstwire.Transfer`: a send or a receive that goes on by itself.

use std::sync::{Arc, Mutex};

use burstwire_core::buffer::ReceiveBuffer;
use burstwire_core::operation::{Operation, Outcome};
use burstwire_core::sys::copy::copy;
use burstwire_core::sys::fork::Local;
use burstwire_core::wake::watch::Watchable;
use burstwire_core::{Stash, Supply};
use pyo3::prelude::*;
use pyo3::sync::MutexExt;

use crate::blocking::{block, deadline};
use crate::buffers::Unfilled;
use crate::connection::Connection;
use crate::errors::own;
use crate::returns::{LARGE, log_warnings, release, to_object};

/// What has been taken from the operation.
enum Taken {
    Nothing,
    /// A message that the progress thread received into memory of its own, and that is yet to become a `bytes`.
    Raw(Vec<u8>),
    Value(Py<PyAny>),
}

/// A send or a receive that has been started. It moves with no further call, and dropping it cancels nothing.
#[pyclass(frozen, weakref, generic, module = "burstwire")]
pub struct Transfer {
    /// `None` if the call that started it has also finished it.
    operation: Local<Option<Operation>>,
    connection: Py<Connection>,
    taken: Mutex<Taken>,
}

impl Transfer {
    pub fn running(connection: &Bound<'_, Connection>, operation: Operation) -> Self {
        Self {
            operation: Local::new(Some(operation)),
            connection: connection.clone().unbind(),
            taken: Taken::Nothing.into(),
        }
    }

    pub fn finished(connection: &Bound<'_, Connection>, value: Py<PyAny>) -> Self {
        Self {
            operation: Local::new(None),
            connection: connection.clone().unbind(),
            taken: Taken::Value(value).into(),
        }
    }

    fn operation(&self, py: Python<'_>) -> PyResult<Option<&Operation>> {
        own(py, &self.operation, &self.connection.get().subject).map(Option::as_ref)
    }

    /// What is notified when it is done. `None` if it was done from the start.
    pub fn watchable(&self, py: Python<'_>) -> PyResult<Option<Arc<dyn Watchable>>> {
        Ok(self.operation(py)?.map(Operation::watchable))
    }

    fn result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let operation = self.operation(py)?;
        let mut taken = self.taken.lock_py_attached(py).unwrap_or_else(|poisoned| poisoned.into_inner());
        loop {
            *taken = match (&*taken, operation) {
                (Taken::Value(value), _) => return Ok(value.clone_ref(py)),
                (Taken::Raw(bytes), _) => {
                    let mut object = Unfilled::new(py, bytes.len())?;
                    py.detach(|| copy(bytes, object.space()));
                    Taken::Value(object.filled())
                }
                (Taken::Nothing, operation) => match operation.expect("it has no value").take() {
                    Ok(Outcome::Message(Stash::Own(bytes))) if bytes.len() > LARGE => Taken::Raw(bytes),
                    Ok(outcome) => Taken::Value(to_object(py, outcome)?.unbind()),
                    Err(error) => {
                        drop(taken);
                        return Err(self.connection.get().error(py, &error));
                    }
                },
            };
        }
    }
}

#[pymethods]
impl Transfer {
    /// Return or raise what the blocking call would. A `Timeout` leaves the transfer running.
    #[pyo3(signature = (*, timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let deadline = &mut deadline(py, timeout)?;
        while !self.done(py)? {
            let operation = self.operation(py)?.expect("it is not done");
            let subject = &self.connection.get().subject;
            if let Supply::Needs(len) = block(py, deadline, subject, |wait| operation.attend(wait))? {
                operation.supply(Unfilled::new(py, len)?);
            }
        }
        self.result(py)
    }

    /// Whether `wait` would return or raise at once.
    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        let Some(operation) = self.operation(py)? else { return Ok(true) };
        let is_done = operation.is_done();
        release(operation.connection().returns());
        Ok(is_done)
    }

    /// Stop it if that is still possible. Returns True if it never happened: nothing was sent, or nothing received.
    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        let Some(operation) = self.operation(py)? else { return Ok(false) };
        let never_happened = py.detach(|| operation.cancel());
        release(operation.connection().returns());
        Ok(never_happened)
    }

    fn __await__<'py>(this: Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.py()
            .import("burstwire.aio._reactor")?
            .call_method1("result_of", (&this,))?
            .call_method0("__await__")
    }

    fn __repr__(&self) -> String {
        let is_running =
            self.operation.get().is_ok_and(|operation| operation.as_ref().is_some_and(|it| !it.is_done()));
        format!(
            "<burstwire.Transfer on the {}, {}>",
            self.connection.get().subject,
            if is_running { "running" } else { "done" }
        )
    }
}

/// A failure that nobody has learnt of is logged now, in case the endpoint's manager has stopped.
impl Drop for Transfer {
    fn drop(&mut self) {
        if let Ok(Some(operation)) = self.operation.get() {
            let returns = operation.connection().returns().clone();
            self.operation = Local::new(None);
            Python::attach(|py| log_warnings(py, &returns));
        }
    }
}
