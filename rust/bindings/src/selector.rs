//! What `burstwire.Selector` and the waits of `burstwire.aio` stand on.

use std::sync::Arc;

use burstwire_core::selector::{self as core, Selectable};
use burstwire_core::sys::fork::Local;
use burstwire_core::wake::task;
use burstwire_core::wake::watch::Watchable;
use pyo3::prelude::*;

use crate::blocking::{block, deadline};
use crate::buffers::Unfilled;
use crate::connection::Connection;
use crate::descriptor::Fileno;
use crate::errors::{own, refused, to_exception};
use crate::transfer::Transfer;

const SUBJECT: &str = "selector";

/// What Python code waits for, such as a listener's readiness or the end of a handshake.
#[pyclass(frozen, module = "burstwire._core")]
pub struct Flag(Local<Arc<core::Flag>>, Fileno);

#[pymethods]
impl Flag {
    #[new]
    fn new() -> Self {
        Self(Local::new(Arc::default()), Fileno::new())
    }

    fn set(&self, py: Python<'_>, raised: bool) -> PyResult<()> {
        own(py, &self.0, "listener").map(|flag| flag.set(raised))
    }

    fn fileno(&self, py: Python<'_>) -> PyResult<i32> {
        let flag = own(py, &self.0, "listener")?;
        self.1.get(py, "listener", |descriptor| flag.show(descriptor, true))
    }
}

#[derive(FromPyObject)]
enum Member<'py> {
    Connection(Bound<'py, Connection>),
    Flag(Bound<'py, Flag>),
}

#[pyclass(frozen, module = "burstwire._core")]
pub struct Selector(Local<Arc<core::Selector>>, Fileno);

#[pymethods]
impl Selector {
    #[new]
    fn new() -> Self {
        Self(Local::new(Arc::default()), Fileno::new())
    }

    fn add(&self, py: Python<'_>, token: u64, member: Member<'_>) -> PyResult<()> {
        let member: Arc<dyn Selectable> = match member {
            Member::Connection(connection) => connection.get().core(py)?.clone(),
            Member::Flag(flag) => own(py, &flag.get().0, "listener")?.clone(),
        };
        own(py, &self.0, SUBJECT)?.add(token, &member).map_err(|error| to_exception(py, &error, SUBJECT))
    }

    fn remove(&self, py: Python<'_>, token: u64) -> PyResult<()> {
        own(py, &self.0, SUBJECT).map(|selector| selector.remove(token))
    }

    fn select(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<u64>> {
        let selector = own(py, &self.0, SUBJECT)?;
        let allocate = &mut |len| Python::try_attach(|py| Some(Unfilled::new(py, len).ok()? as _))?;
        block(py, &mut deadline(py, timeout)?, SUBJECT, |wait| selector.select(wait, allocate))
    }

    fn fileno(&self, py: Python<'_>) -> PyResult<i32> {
        let selector = own(py, &self.0, SUBJECT)?;
        selector.check_open().map_err(|error| to_exception(py, &error, SUBJECT))?;
        self.1.get(py, SUBJECT, |descriptor| selector.show(descriptor))
    }

    #[getter]
    fn closed(&self) -> bool {
        self.0.get().and_then(|selector| selector.check_open()).is_err()
    }

    fn close(&self) {
        if let Ok(selector) = self.0.get() {
            selector.close();
        }
    }
}

/// The one descriptor of an event loop, and the watches of its waiting tasks.
#[pyclass(frozen, module = "burstwire._core")]
pub struct Reactor(Local<task::Reactor>);

impl Reactor {
    pub fn core(&self, py: Python<'_>) -> PyResult<&task::Reactor> {
        own(py, &self.0, "event loop")
    }
}

#[pymethods]
impl Reactor {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        let reactor = task::Reactor::new()
            .map_err(|error| refused(py, "make a descriptor for the event loop", error))?;
        Ok(Self(Local::new(reactor)))
    }

    fn fileno(&self, py: Python<'_>) -> PyResult<i32> {
        Ok(self.core(py)?.descriptor())
    }

    fn acknowledge(&self, py: Python<'_>) -> PyResult<()> {
        self.core(py).map(task::Reactor::acknowledge)
    }

    #[pyo3(signature = (awaited, /))]
    fn watch(&self, awaited: &Bound<'_, PyAny>) -> PyResult<u64> {
        let py = awaited.py();
        let awaited: Arc<dyn Watchable> = if let Ok(flag) = awaited.cast::<Flag>() {
            own(py, &flag.get().0, "listener")?.clone()
        } else if let Ok(transfer) = awaited.cast::<Transfer>() {
            transfer.get().watchable(py)?.unwrap_or_else(|| Arc::new(core::Flag::default()))
        } else {
            own(py, &awaited.cast::<Selector>()?.get().0, SUBJECT)?.clone()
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
        self.core(py).map(task::Reactor::sweep)
    }
}
