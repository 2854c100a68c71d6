//! The core's errors as the exceptions of `burstwire.errors`.

use std::sync::Mutex;
use std::thread::{self, ThreadId};

use burstwire_core::Error;
use burstwire_core::sys::fork::Local;
use burstwire_core::sys::lock;
use pyo3::exceptions::{PyKeyboardInterrupt, PyMemoryError, PySystemExit};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use crate::objects::{call, exception, int, text};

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
pub fn is_exiting() -> bool {
    lock(&EXITING).as_ref().is_some_and(|id| id.get().is_ok_and(|id| *id != thread::current().id()))
}

/// Ends the calling thread quietly if `is_exiting`. An event loop would log the `SystemExit` of a task, so a
/// thread that runs one stands still instead, as every daemon thread does a moment later.
#[pyfunction]
pub fn end_if_exiting(py: Python<'_>) -> PyResult<()> {
    if !is_exiting() {
        return Ok(());
    }
    let running_loop =
        || py.import("sys")?.getattr("modules")?.get_item("asyncio")?.call_method0("get_running_loop");
    if running_loop().is_ok() {
        py.detach(|| {
            loop {
                thread::park();
            }
        })
    }
    Err(PySystemExit::new_err(()))
}

/// Whether a `with` block has failed, given the first two arguments of `__exit__`. `sys.exit(0)` is no failure.
#[pyfunction]
pub fn has_failed(kind: &Bound<'_, PyAny>, value: &Bound<'_, PyAny>) -> PyResult<bool> {
    if !value.is_instance_of::<PySystemExit>() {
        return Ok(!kind.is_none());
    }
    let code = value.getattr(text(value.py(), "code")?)?;
    Ok(is_exiting() || !(code.is_none() || code.eq(0)?))
}

/// Keeps the classes of `burstwire.errors`, because a `__del__` at exit can no longer import them.
pub fn load_classes(py: Python<'_>) -> PyResult<&Bound<'_, PyDict>> {
    static CLASSES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let load = || py.import("burstwire.errors")?.dict().copy().map(Bound::unbind);
    Ok(CLASSES.get_or_try_init(py, load)?.bind(py))
}

/// One of `burstwire.errors`.
pub fn class<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    load_classes(py)?.as_any().get_item(text(py, name)?)
}

/// The operating system has refused a thread or a descriptor. `action` follows "cannot".
pub fn refused(py: Python<'_>, action: &str, error: std::io::Error) -> PyErr {
    let text = error.to_string();
    let message = format!("cannot {action}: {}", text.split(" (os error").next().unwrap_or_default());
    let build = || class(py, "BindError")?.call1((error.raw_os_error(), message));
    build().map_or_else(|error| error, PyErr::from_value)
}

pub fn named(py: Python<'_>, class: &str, message: String, attribute: Option<(&str, u64)>) -> PyErr {
    let build = || {
        let exception = call(&self::class(py, class)?, text(py, &message)?.as_any())?;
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
    if let Err(exit) = end_if_exiting(py) {
        return exit;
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
        Error::Unexpected(_) => "UnexpectedMessage",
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
