//! `burstwire.Transfer`: a send or a receive that goes on by itself.

use std::sync::{Arc, Mutex, OnceLock};

use burstwire_core::operation::{Operation, Outcome};
use burstwire_core::sys::fork::Local;
use burstwire_core::sys::lock;
use burstwire_core::wake::watch::Watchable;
use burstwire_core::{Error, Supply, connection as core};
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use pyo3::types::PyString;

use crate::arguments::Seconds;
use crate::blocking::{block, deadline};
use crate::buffers::Unfilled;
use crate::connection::Connection;
use crate::errors::own;
use crate::green::{self, Hub};
use crate::objects::{call, imported, text};
use crate::returns::{log_warnings, release, to_object};

/// What has been taken from the operation.
enum Taken {
    Nothing,
    /// It is kept until there is memory for its object.
    Raw(Outcome),
    Value(Py<PyAny>),
}

/// A send or a receive that has been started. It moves with no further call, and dropping it cancels nothing.
#[pyclass(frozen, weakref, generic, module = "burstwire")]
pub struct Transfer {
    /// Empty if the call that started it has also finished it.
    operation: Local<OnceLock<Operation>>,
    connection: Py<Connection>,
    taken: Mutex<Taken>,
}

impl Transfer {
    /// The object comes first, so that a call that has no memory for it has done nothing.
    pub fn new<'py>(connection: &Bound<'py, Connection>) -> PyResult<Bound<'py, Self>> {
        let (operation, taken) = (Local::new(OnceLock::new()), Taken::Nothing.into());
        Bound::new(connection.py(), Self { operation, connection: connection.clone().unbind(), taken })
    }

    pub fn started<'py>(
        this: Bound<'py, Self>,
        start: impl FnOnce(&Arc<core::Connection>) -> burstwire_core::Result<Operation>,
    ) -> PyResult<Bound<'py, Self>> {
        let (py, connection) = (this.py(), this.get().connection.get());
        let operation = connection.start(py, start)?;
        own(py, &this.get().operation, &connection.subject)?.get_or_init(|| operation);
        Ok(this)
    }

    pub fn finished(this: Bound<'_, Self>, value: Py<PyAny>) -> Bound<'_, Self> {
        *lock(&this.get().taken) = Taken::Value(value);
        this
    }

    fn operation(&self, py: Python<'_>) -> PyResult<Option<&Operation>> {
        own(py, &self.operation, &self.connection.get().subject).map(OnceLock::get)
    }

    /// What is notified when it is done. `None` if it was done from the start.
    pub fn watchable(&self, py: Python<'_>) -> PyResult<Option<Arc<dyn Watchable>>> {
        Ok(self.operation(py)?.map(Operation::watchable))
    }

    fn result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let operation = self.operation(py)?;
        let mut taken = self.taken.lock_py_attached(py).unwrap_or_else(|poisoned| poisoned.into_inner());
        loop {
            *taken = match (&mut *taken, operation) {
                (Taken::Value(value), _) => return Ok(value.clone_ref(py)),
                (Taken::Raw(outcome), _) => Taken::Value(to_object(py, outcome, None)?.unbind()),
                (Taken::Nothing, operation) => match operation.expect("it has no value").take() {
                    Ok(outcome) => Taken::Raw(outcome),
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
    fn wait(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Py<PyAny>> {
        let (deadline, subject) = (&mut deadline(timeout), &self.connection.get().subject);
        if let Some(hub) = Hub::for_wait(py, deadline)?
            && let Some(slot) = self.watchable(py)?
            && !green::until(&hub, Some(slot), deadline, subject, || self.done(py))?
        {
            return Err(self.connection.get().error(py, &Error::Timeout));
        }
        while !self.done(py)? {
            let operation = self.operation(py)?.expect("it is not done");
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
        let py = this.py();
        call(&imported(py, "burstwire.aio._reactor", "result_of")?, &this)?
            .call_method0(text(py, "__await__")?)
    }

    fn __repr__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyString>> {
        let is_running =
            self.operation.get().is_ok_and(|operation| operation.get().is_some_and(|it| !it.is_done()));
        let state = if is_running { "running" } else { "done" };
        text(py, &format!("<burstwire.Transfer on the {}, {state}>", self.connection.get().subject))
    }
}

/// A failure that nobody has learnt of is logged now, in case the endpoint's manager has stopped.
impl Drop for Transfer {
    fn drop(&mut self) {
        if let Ok(Some(operation)) = self.operation.get().map(OnceLock::get) {
            let returns = operation.connection().returns().clone();
            self.operation = Local::new(OnceLock::new());
            Python::attach(|py| log_warnings(py, &returns));
        }
    }
}
