//! What an endpoint's life cycle needs and Python lacks: steps that no signal handler can split, and a check
//! of the interpreter.
#![allow(unsafe_code)]

use std::sync::Mutex;

use burstwire_core::sys::fork::Local;
use burstwire_core::sys::lock;
use pyo3::exceptions::PyImportError;
use pyo3::ffi;
use pyo3::prelude::*;

/// Makes its calls once: at `release`, at the end of a `with` block, or when it is dropped.
///
/// The calls must be native. No bytecode then runs between them, so no signal handler does. The collector cannot
/// see through a guard, so neither the calls nor the value may refer to its owner.
#[pyclass(frozen, generic, module = "burstwire._core")]
pub struct Guard {
    #[pyo3(get)]
    value: Py<PyAny>,
    calls: Local<Mutex<Vec<Py<PyAny>>>>,
}

#[pymethods]
impl Guard {
    #[new]
    #[pyo3(signature = (value, calls, /))]
    fn new(value: Py<PyAny>, calls: Vec<Py<PyAny>>) -> Self {
        Self { value, calls: Local::new(calls.into()) }
    }

    /// Does nothing in a forked child.
    fn release(&self, py: Python<'_>) {
        let calls = self.calls.get().map(|calls| std::mem::take(&mut *lock(calls))).unwrap_or_default();
        // A guard may be dropped while an exception is on its way.
        let raised = PyErr::take(py);
        for call in calls {
            if let Err(error) = call.call0(py) {
                error.write_unraisable(py, Some(call.bind(py)));
            }
        }
        raised.into_iter().for_each(|error| error.restore(py));
    }

    fn __enter__(&self) -> &Py<PyAny> {
        &self.value
    }

    #[pyo3(signature = (_kind, _value, _traceback, /))]
    fn __exit__(&self, py: Python<'_>, _kind: Py<PyAny>, _value: Py<PyAny>, _traceback: Py<PyAny>) {
        self.release(py);
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        // SAFETY: only its Python object owns a guard, and objects are freed by an attached thread.
        self.release(unsafe { Python::assume_attached() });
    }
}

/// Threads and signal checks attach to the main interpreter, whichever one they were started from.
pub fn refuse_subinterpreter(_py: Python<'_>) -> PyResult<()> {
    // SAFETY: the thread is attached, so it has an interpreter.
    if unsafe { ffi::PyInterpreterState_GetID(ffi::PyInterpreterState_Get()) } == 0 {
        return Ok(());
    }
    Err(PyImportError::new_err(
        "burstwire does not work in a subinterpreter; import it in the main interpreter \
         (under mod_wsgi, set `WSGIApplicationGroup %{GLOBAL}`)",
    ))
}
