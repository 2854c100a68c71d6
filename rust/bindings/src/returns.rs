//! What the core hands back to Python: results, buffers and warnings.

use burstwire_core::Stash;
use burstwire_core::buffer::Returns;
use burstwire_core::operation::Outcome;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::buffers::Unfilled;

/// A copy longer than this releases the interpreter.
pub const LARGE: usize = 4 * burstwire_core::PART;

pub fn to_object(py: Python<'_>, outcome: Outcome) -> PyResult<Bound<'_, PyAny>> {
    match outcome {
        Outcome::Nothing => Ok(py.None().into_bound(py)),
        Outcome::Size(size) => size.into_bound_py_any(py),
        Outcome::Message(Stash::Supplied(buffer, _)) => {
            let object = buffer.into_inner().downcast::<Unfilled>().expect("nothing else is supplied");
            Ok(object.filled().into_bound(py))
        }
        Outcome::Message(Stash::Own(bytes)) => Ok(PyBytes::new(py, &bytes).into_any()),
    }
}

/// Drops the buffers that the core has finished with. The thread is attached, and holds no lock.
#[inline]
pub fn release(returns: &Returns) {
    while returns.pop().is_some() {}
}

/// It may run in a destructor, so it raises nothing, and leaves an exception that is on its way alone.
pub fn log_warnings(py: Python<'_>, returns: &Returns) {
    for text in returns.take_warnings() {
        let raised = PyErr::take(py);
        py.import("burstwire._log").and_then(|log| log.call_method1("warning", ("%s", text))).ok();
        raised.into_iter().for_each(|error| error.restore(py));
    }
}
