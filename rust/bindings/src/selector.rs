//! What `burstwire.Selector` and the waits of `burstwire.aio` stand on.

use std::sync::{Arc, Mutex};

use burstwire_core::selector::{self as core, Selectable};
use burstwire_core::sys::fork::Local;
use burstwire_core::sys::lock;
use burstwire_core::wake::task;
use burstwire_core::wake::wait::Deadline;
use burstwire_core::wake::watch::Watchable;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::arguments::Seconds;
use crate::blocking::{block, deadline};
use crate::buffers::Unfilled;
use crate::connection::Connection;
use crate::descriptor::Fileno;
use crate::errors::{own, refused, to_exception};
use crate::green::{self, Hub};
use crate::objects::{int, list};
use crate::transfer::Transfer;

const SUBJECT: &str = "selector";

/// Raising a flag or adding a member makes a selector's descriptor readable first, and tells the selector next.
/// With no GIL a `select` could come in between and find nothing, so it waits for this lock. Only attached threads
/// take it, and they run no Python code meanwhile, so no fork finds it held.
static ANNOUNCING: Mutex<()> = Mutex::new(());

fn announce<T>(change: impl FnOnce() -> T) -> T {
    let _announcing = lock(&ANNOUNCING);
    change()
}

fn token_list(py: Python<'_>, tokens: Vec<u64>) -> PyResult<Bound<'_, PyList>> {
    list(py, tokens.into_iter().map(|token| int(py, token)))
}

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
        own(py, &self.0, "listener").map(|flag| announce(|| flag.set(raised)))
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
        let selector = own(py, &self.0, SUBJECT)?;
        announce(|| selector.add(token, &member)).map_err(|error| to_exception(py, &error, SUBJECT))
    }

    fn remove(&self, py: Python<'_>, token: u64) -> PyResult<()> {
        own(py, &self.0, SUBJECT).map(|selector| selector.remove(token))
    }

    fn select<'py>(&self, py: Python<'py>, timeout: Option<Seconds>) -> PyResult<Bound<'py, PyList>> {
        drop(lock(&ANNOUNCING));
        let (deadline, mut tokens) = (&mut deadline(timeout), Vec::new());
        let mut select = |deadline: &mut Deadline| {
            let selector = own(py, &self.0, SUBJECT)?;
            let allocate = &mut |len| Python::try_attach(|py| Some(Unfilled::new(py, len).ok()? as _))?;
            tokens = block(py, deadline, SUBJECT, |wait| selector.select(wait, allocate))?;
            Ok(!tokens.is_empty())
        };
        if let Some(hub) = Hub::for_wait(py, deadline)? {
            let selector = own(py, &self.0, SUBJECT)?.clone();
            green::until(&hub, Some(selector), deadline, SUBJECT, || select(&mut Deadline::after(0)))?;
        } else {
            select(deadline)?;
        }
        token_list(py, tokens)
    }

    fn fileno<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let selector = own(py, &self.0, SUBJECT)?;
        let check_open = || selector.check_open().map_err(|error| to_exception(py, &error, SUBJECT));
        check_open()?;
        let descriptor = self.1.get(py, SUBJECT, |descriptor| selector.show(descriptor))?;
        // A close that has come in between has not made the descriptor readable.
        check_open()?;
        int(py, descriptor as u64)
    }

    /// Raises in a forked child.
    fn check(&self, py: Python<'_>) -> PyResult<()> {
        own(py, &self.0, SUBJECT).map(drop)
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
    fn watch<'py>(&self, awaited: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = awaited.py();
        let awaited: Arc<dyn Watchable> = if let Ok(flag) = awaited.cast::<Flag>() {
            own(py, &flag.get().0, "listener")?.clone()
        } else if let Ok(transfer) = awaited.cast::<Transfer>() {
            transfer.get().watchable(py)?.unwrap_or_else(|| Arc::new(core::Flag::default()))
        } else {
            own(py, &awaited.cast::<Selector>()?.get().0, SUBJECT)?.clone()
        };
        let token = self.core(py)?.watch(awaited);
        int(py, token).inspect_err(|_| self.forget(token))
    }

    #[pyo3(signature = (token, /))]
    fn forget(&self, token: u64) {
        if let Ok(reactor) = self.0.get() {
            reactor.forget(token);
        }
    }

    #[pyo3(signature = (idle, /))]
    fn poll<'py>(&self, py: Python<'py>, idle: bool) -> PyResult<Option<Bound<'py, PyList>>> {
        self.core(py)?.poll(idle).map(|tokens| token_list(py, tokens)).transpose()
    }

    fn sweep(&self, py: Python<'_>) -> PyResult<()> {
        self.core(py).map(task::Reactor::sweep)
    }
}
