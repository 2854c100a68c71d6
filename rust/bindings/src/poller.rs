//! What `burstwire.Selector` and the waits of `burstwire.aio` stand on.

use std::sync::Arc;

use burstwire_core::poller::{self as core, Awaited, Subject};
use burstwire_core::sys::fork::Local;
use pyo3::prelude::*;

use crate::blocking::{block, deadline};
use crate::connection::Connection;
use crate::device::os_error;
use crate::errors::{own, to_exception};
use crate::operation::Operation;

const SUBJECT: &str = "selector";

/// A listener's readiness.
#[pyclass(frozen, module = "burstwire._core")]
pub struct Flag(Local<Arc<core::Flag>>);

#[pymethods]
impl Flag {
    #[new]
    fn new() -> Self {
        Self(Local::new(Arc::default()))
    }

    fn set(&self, py: Python<'_>, raised: bool) -> PyResult<()> {
        own(py, &self.0, "listener").map(|flag| flag.set(raised))
    }
}

#[derive(FromPyObject)]
enum Watched<'py> {
    Connection(Bound<'py, Connection>),
    Flag(Bound<'py, Flag>),
}

#[pyclass(frozen, module = "burstwire._core")]
pub struct Poller(Local<Arc<core::Poller>>);

#[pymethods]
impl Poller {
    #[new]
    fn new() -> Self {
        Self(Local::new(Arc::default()))
    }

    fn add(&self, py: Python<'_>, token: u64, watched: Watched<'_>) -> PyResult<()> {
        let subject = match watched {
            Watched::Connection(connection) => Subject::Connection(connection.get().core(py)?.clone()),
            Watched::Flag(flag) => Subject::Flag(own(py, &flag.get().0, "listener")?.clone()),
        };
        own(py, &self.0, SUBJECT)?.add(token, subject).map_err(|error| to_exception(py, &error, SUBJECT))
    }

    fn remove(&self, py: Python<'_>, token: u64) -> PyResult<()> {
        own(py, &self.0, SUBJECT).map(|poller| poller.remove(token))
    }

    fn select(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<u64>> {
        let poller = own(py, &self.0, SUBJECT)?;
        block(py, &mut deadline(py, timeout)?, SUBJECT, |wait| poller.select(wait))
    }

    fn close(&self) {
        if let Ok(poller) = self.0.get() {
            poller.close();
        }
    }
}

/// The one descriptor of an event loop, and the watches of its waiting tasks.
#[pyclass(frozen, module = "burstwire._core")]
pub struct Reactor(Local<core::Reactor>);

impl Reactor {
    pub fn core(&self, py: Python<'_>) -> PyResult<&core::Reactor> {
        own(py, &self.0, "event loop")
    }
}

#[pymethods]
impl Reactor {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self(Local::new(core::Reactor::new().map_err(os_error)?)))
    }

    fn fileno(&self, py: Python<'_>) -> PyResult<i32> {
        Ok(self.core(py)?.descriptor())
    }

    fn acknowledge(&self, py: Python<'_>) -> PyResult<()> {
        self.core(py).map(core::Reactor::acknowledge)
    }

    #[pyo3(signature = (awaited, /))]
    fn watch(&self, awaited: &Bound<'_, PyAny>) -> PyResult<u64> {
        let py = awaited.py();
        let awaited = if let Ok(operation) = awaited.cast::<Operation>() {
            operation.try_borrow()?.awaited(py)?
        } else if let Ok(flag) = awaited.cast::<Flag>() {
            Awaited::Flag(own(py, &flag.get().0, "listener")?.clone())
        } else {
            Awaited::Poller(own(py, &awaited.cast::<Poller>()?.get().0, SUBJECT)?.clone())
        };
        Ok(self.core(py)?.watch(awaited))
    }

    #[pyo3(signature = (token, /))]
    fn forget(&self, token: u64) {
        if let Ok(reactor) = self.0.get() {
            reactor.forget(token);
        }
    }

    #[pyo3(signature = (idle, /))]
    fn poll(&self, py: Python<'_>, idle: bool) -> PyResult<Option<Vec<u64>>> {
        Ok(self.core(py)?.poll(idle))
    }

    fn sweep(&self, py: Python<'_>) -> PyResult<()> {
        self.core(py).map(core::Reactor::sweep)
    }
}
