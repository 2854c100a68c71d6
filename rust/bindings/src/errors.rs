//! The core's errors as the exceptions of `burstwire.errors`.

use std::sync::Mutex;
use std::thread::{self, ThreadId};

use burstwire_core::Error;
use burstwire_core::sys::fork::Local;
use burstwire_core::sys::lock;
use pyo3::exceptions::{PyKeyboardInterrupt, PyMemoryError, PySystemExit};
use pyo3::prelude::*;

use crate::objects::{call, exception, imported, int, text};

static EXITING: Mutex<Option<Local<ThreadId>>> = Mutex::new(None);

/// From now on, a call that fails in any other thread ends that thread quietly.
#[pyfunction]
pub fn begin_exit() {
    *lock(&EXITING) = Some(Local::new(thread::current().id()));
}

pub fn has_exit_begun() -> bool {
    lock(&EXITING).as_ref().is_some_and(|id| id.get().is_ok())
}

/// Whether another thread is closing everything because the process is ending.
#[pyfunction]
pub fn is_exiting() -> bool {
    lock(&EXITING).as_ref().is_some_and(|id| id.get().is_ok_and(|id| *id != thread::current().id()))
}

fn named(py: Python<'_>, class: &str, message: String, attribute: Option<(&str, u64)>) -> PyErr {
    let build = || {
        let exception = call(&imported(py, "burstwire.errors", class)?, text(py, &message)?.as_any())?;
        attribute.map_or(Ok(()), |(name, value)| exception.setattr(text(py, name)?, int(py, value)?))?;
        Ok(PyErr::from_value(exception))
    };
    build().unwrap_or_else(|error: PyErr| error)
}

pub fn config_error(py: Python<'_>, message: String) -> PyErr {
    named(py, "ConfigError", message, None)
}

/// `subject` says what the call was about, such as "connection to host:port".
#[cold]
pub fn to_exception(py: Python<'_>, error: &Error, subject: &str) -> PyErr {
    if is_exiting() {
        return PySystemExit::new_err(());
    }
    let message = format!("{subject}: {error}");
    let (cause, mut attribute) = match error {
        Error::Unconfirmed(cause, bytes) => (&**cause, Some(("unconfirmed", *bytes))),
        _ => (error, None),
    };
    let class = match cause {
        Error::Ended => "Closed",
        Error::Lost(_) | Error::Unconfirmed(..) => "PeerLost",
        Error::BrokenPipe(_) => "BrokenPipe",
        Error::Timeout => "Timeout",
        Error::TooLarge { .. } => "MessageTooLarge",
        Error::TooSmall { needed, .. } => {
            attribute = Some(("needed", *needed as u64));
            "BufferTooSmall"
        }
        Error::Invalid(_) => "InvalidState",
        Error::Interrupted => return PyKeyboardInterrupt::new_err(()),
        Error::NoMemory(_) => return exception::<PyMemoryError>(py, &message),
    };
    named(py, class, message, attribute)
}

/// The value, unless this is a forked child.
#[inline]
pub fn own<'a, T>(py: Python<'_>, local: &'a Local<T>, subject: &str) -> PyResult<&'a T> {
    local.get().map_err(|error| to_exception(py, &error, subject))
}
