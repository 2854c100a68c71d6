//! `burstwire.Transfer`: a call that goes on by itself.

use std::sync::{Arc, Mutex, OnceLock};

use burstwire_core::operation::{Operation, Outcome};
use burstwire_core::sys::fork::Local;
use burstwire_core::sys::lock;
use burstwire_core::wake::watch::Watchable;
use burstwire_core::{Error, Supply, connection as core};
use burstwire_group::Task;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use pyo3::types::PyString;

use crate::arguments::Seconds;
use crate::blocking::{block, deadline};
use crate::buffers::Unfilled;
use crate::connection::Connection;
use crate::errors::own;
use crate::green::{self, Hub};
use crate::group;
use crate::objects::{call, imported, text};
use crate::returns::{log_warnings, release, to_object};

/// What has been taken from the operation.
enum Taken {
    Nothing,
    /// It is kept until there is memory for its object.
    Raw(Outcome),
    Value(Py<PyAny>),
}

/// A send, a receive or a collective that is running in the background.
///
/// It comes from calls such as `isend` and `irecv`, or from a collective with `async_op=True`. Get its result
/// with `wait`, or in asyncio with `await transfer`. It moves with no further call, and dropping it cancels
/// nothing. Leave its buffers alone until it is done.
#[pyclass(frozen, weakref, generic, module = "burstwire")]
pub struct Transfer(Source);

enum Source {
    Connection(OnConnection),
    /// It is empty only until the call that makes it returns.
    Group(OnceLock<Local<Task>>),
}

struct OnConnection {
    /// Empty if the call that started it has also finished it.
    operation: Local<OnceLock<Operation>>,
    connection: Py<Connection>,
    taken: Mutex<Taken>,
}

impl Transfer {
    /// The object comes first, so that a call that has no memory for it has done nothing.
    pub fn new<'py>(connection: &Bound<'py, Connection>) -> PyResult<Bound<'py, Self>> {
        let (operation, taken) = (Local::new(OnceLock::new()), Taken::Nothing.into());
        let source = OnConnection { operation, connection: connection.clone().unbind(), taken };
        Bound::new(connection.py(), Self(Source::Connection(source)))
    }

    pub fn of_group(py: Python<'_>, start: impl FnOnce() -> PyResult<Task>) -> PyResult<Bound<'_, PyAny>> {
        let this = Bound::new(py, Self(Source::Group(OnceLock::new())))?;
        if let Source::Group(task) = &this.get().0 {
            task.set(Local::new(start()?)).ok();
        }
        Ok(this.into_any())
    }

    fn on_connection(&self) -> &OnConnection {
        let Source::Connection(source) = &self.0 else { unreachable!("it is a group's") };
        source
    }

    fn task(&self) -> Option<&Local<Task>> {
        if let Source::Group(task) = &self.0 { task.get() } else { None }
    }

    pub fn started<'py>(
        this: Bound<'py, Self>,
        start: impl FnOnce(&Arc<core::Connection>) -> burstwire_core::Result<Operation>,
    ) -> PyResult<Bound<'py, Self>> {
        let (py, source) = (this.py(), this.get().on_connection());
        let operation = source.connection.get().start(py, start)?;
        own(py, &source.operation, &source.connection.get().subject)?.get_or_init(|| operation);
        Ok(this)
    }

    pub fn finished(this: Bound<'_, Self>, value: Py<PyAny>) -> Bound<'_, Self> {
        *lock(&this.get().on_connection().taken) = Taken::Value(value);
        this
    }

    /// What is notified when it is done. `None` if it was done from the start.
    pub fn watchable(&self, py: Python<'_>) -> PyResult<Option<Arc<dyn Watchable>>> {
        match self.task() {
            Some(task) => Ok(Some(own(py, task, "group")?.watchable())),
            None => Ok(self.on_connection().operation(py)?.map(Operation::watchable)),
        }
    }
}

impl OnConnection {
    fn operation(&self, py: Python<'_>) -> PyResult<Option<&Operation>> {
        own(py, &self.operation, &self.connection.get().subject).map(OnceLock::get)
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

    fn wait(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Py<PyAny>> {
        let (deadline, subject) = (&mut deadline(timeout), &self.connection.get().subject);
        if let Some(hub) = Hub::for_wait(py, deadline)?
            && let Some(slot) = self.operation(py)?.map(Operation::watchable)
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

    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        let Some(operation) = self.operation(py)? else { return Ok(true) };
        let is_done = operation.is_done();
        release(operation.connection().returns());
        Ok(is_done)
    }

    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        let Some(operation) = self.operation(py)? else { return Ok(false) };
        let never_happened = py.detach(|| operation.cancel());
        release(operation.connection().returns());
        Ok(never_happened)
    }
}

#[pymethods]
impl Transfer {
    /// Wait until it is done, and return or raise what the blocking call would.
    ///
    /// Raises `Timeout` after `timeout` seconds, and the transfer then goes on. It may be called any number
    /// of times, from any thread.
    #[pyo3(signature = (*, timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Py<PyAny>> {
        let Some(task) = self.task() else { return self.on_connection().wait(py, timeout) };
        let waited = group::wait_for(py, task, &mut deadline(timeout))?;
        let task = own(py, task, "group")?;
        waited.map_err(|cause| group::error_in(py, task.group(), py.detach(|| task.explain(cause))))?;
        group::result_of(py, task).map(Bound::unbind)
    }

    /// Return whether `wait` would return or raise at once.
    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        let Some(task) = self.task() else { return self.on_connection().done(py) };
        let task = own(py, task, "group")?;
        let is_done = task.is_done();
        release(&task.group().mesh().returns);
        Ok(is_done)
    }

    /// Stop the transfer if that is still possible, and return True if it has had no effect.
    ///
    /// After True, a send has delivered nothing and a receive has taken no message. After False, `wait` gives
    /// the outcome. A collective cannot be stopped.
    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        let Some(task) = self.task() else { return self.on_connection().cancel(py) };
        let task = own(py, task, "group")?;
        let never_happened = py.detach(|| task.cancel());
        release(&task.group().mesh().returns);
        Ok(never_happened)
    }

    fn __await__<'py>(this: Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let py = this.py();
        call(&imported(py, "burstwire.aio._reactor", "result_of")?, &this)?
            .call_method0(text(py, "__await__")?)
    }

    fn __repr__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyString>> {
        let state = if self.done(py).unwrap_or(true) { "done" } else { "running" };
        let subject =
            if self.task().is_some() { "group" } else { &self.on_connection().connection.get().subject };
        text(py, &format!("<burstwire.Transfer on the {subject}, {state}>"))
    }
}

/// A failure that nobody has learnt of is logged now, in case the endpoint's manager has stopped.
impl Drop for OnConnection {
    fn drop(&mut self) {
        if let Ok(Some(operation)) = self.operation.get().map(OnceLock::get) {
            let returns = operation.connection().returns().clone();
            self.operation = Local::new(OnceLock::new());
            Python::attach(|py| log_warnings(py, &returns));
        }
    }
}
