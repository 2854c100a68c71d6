//! Finding the buffers whose items refer to other memory. A peer cannot follow an address, and one that a
//! receive has overwritten crashes the program.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyMemoryView;

use crate::objects::{call, imported, text};

/// Whether a format has an object (`O`), a pointer (`P`, `&`), a C string (`z`, `Z`) or a function (`X`).
#[inline]
pub fn are_in_format(format: &[u8]) -> bool {
    // Field names stand between colons.
    format.split(|&byte| byte == b':').step_by(2).any(|codes| {
        codes.iter().enumerate().any(|(index, code)| match code {
            // Before a float, it makes a complex number.
            b'Z' => !matches!(codes.get(index + 1), Some(b'e' | b'f' | b'd' | b'g')),
            _ => matches!(code, b'O' | b'P' | b'&' | b'z' | b'X'),
        })
    })
}

/// Whether the format of items of several bytes may leave some of them out. NumPy shows the fields that a view
/// omits as padding. ctypes omits inherited fields, and shows a union or a packed structure as plain bytes.
#[inline]
pub fn may_be_hidden(format: &[u8]) -> bool {
    matches!(format.first(), None | Some(b'B' | b'T'))
}

/// Asks an exporter whose format is missing or cannot be relied on.
pub fn are_in(exporter: &Bound<'_, PyAny>) -> PyResult<bool> {
    static ASK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = exporter.py();
    if exporter.is_exact_instance_of::<PyMemoryView>() {
        return are_in(&exporter.getattr(text(py, "obj")?)?);
    }
    let ask =
        ASK.get_or_try_init(py, || imported(py, "burstwire._pointers", "holds_pointers").map(Bound::unbind))?;
    call(ask.bind(py), exporter)?.is_truthy()
}
