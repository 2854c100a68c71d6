//! Waiting with the interpreter released, and with Ctrl-C still working.

use burstwire_core::wake::wait::{Deadline, Wait};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use crate::arguments::Seconds;
use crate::errors::to_exception;
use crate::green::Hub;

/// A Python function that does nothing.
static NOTHING: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

/// Seconds as nanoseconds. The cast saturates, so infinity means for ever.
pub fn nanoseconds(seconds: f64) -> u64 {
    (seconds * 1e9).ceil() as u64
}

#[inline]
pub fn deadline(timeout: Option<Seconds>) -> Deadline {
    timeout.map_or_else(Deadline::never, |seconds| Deadline::after(nanoseconds(seconds.0)))
}

pub fn prepare(py: Python<'_>) -> PyResult<()> {
    let make = || py.eval(c"lambda: None", Some(&PyDict::new(py)), None).map(Bound::unbind);
    NOTHING.get_or_try_init(py, make).map(drop)
}

/// For a call that goes on without waiting: lets signal handlers, other threads and other greenlets run.
///
/// The interpreter does the first two as it enters a function. Releasing it for a moment would not do: that
/// restarts the timer after which a waiting thread asks for its turn.
pub fn give_way(py: Python<'_>) -> PyResult<()> {
    NOTHING.get(py).expect("the module has been prepared").call0(py)?;
    Hub::current(py)?.map_or(Ok(()), |hub| hub.share())
}

pub fn block<T: Send>(
    py: Python<'_>,
    deadline: &mut Deadline,
    subject: &str,
    operation: impl FnOnce(&mut Wait) -> burstwire_core::Result<T> + Send,
) -> PyResult<T> {
    let mut raised = None;
    let result = py.detach(|| {
        let interrupted = &mut || {
            raised = Python::try_attach(|py| py.check_signals().err()).flatten();
            raised.is_some()
        };
        operation(&mut Wait::new(deadline, Some(interrupted)))
    });
    result.map_err(|error| raised.unwrap_or_else(|| to_exception(py, &error, subject)))
}
