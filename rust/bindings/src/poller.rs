//! What `burstwire.Selector` stands on.

use std::sync::Arc;

use burstwire_core::poller::{self as core, Subject};
use burstwire_core::sys::fork::Local;
use pyo3::prelude::*;

use crate::blocking::{block, deadline};
use crate::connection::Connection;
use crate::errors::{own, to_exception};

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
pub struct Poller(Local<core::Poller>);

#[pymethods]
impl Poller {
    #[new]
    fn new() -> Self {
        Self(Local::new(core::Poller::default()))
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
