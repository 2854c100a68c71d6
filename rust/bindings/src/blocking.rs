//! Waiting with the interpreter released, and with Ctrl-C still working.

use burstwire_core::wake::wait::{Deadline, Wait};
use pyo3::prelude::*;

use crate::errors::{config_error, to_exception};

/// Seconds as nanoseconds. The cast saturates, so infinity means for ever.
pub fn nanoseconds(seconds: f64) -> u64 {
    (seconds * 1e9).ceil() as u64
}

#[inline]
pub fn deadline(py: Python<'_>, timeout: Option<f64>) -> PyResult<Deadline> {
    match timeout {
        None => Ok(Deadline::never()),
        Some(seconds) if seconds >= 0.0 => Ok(Deadline::after(nanoseconds(seconds))),
        Some(seconds) => {
            Err(config_error(py, format!("timeout={seconds} is not valid: use None, or 0 or more seconds")))
        }
    }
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
