//! The way to `burstwire._objects`, and a shortcut past its pickler for small objects of built-in types.

use burstwire_core::PART;
use burstwire_core::frames::Content;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

use crate::buffers::Message;
use crate::frames::{Packed, collect};
use crate::objects::{call, call_with_two, imported, int};

/// The most objects that are looked at for the shortcut.
const MOST_PLAIN: usize = 128;

struct Functions {
    dumps: Py<PyAny>,
    protocol: Py<PyAny>,
    loads: Py<PyAny>,
    dump_with_buffers: Py<PyAny>,
    load_with_buffers: Py<PyAny>,
}

static FUNCTIONS: PyOnceLock<Functions> = PyOnceLock::new();

pub fn prepare(py: Python<'_>) -> PyResult<()> {
    let find = |module, name| imported(py, module, name).map(Bound::unbind);
    let find_all = || {
        Ok(Functions {
            dumps: find("pickle", "dumps")?,
            protocol: int(py, 5)?.unbind(),
            loads: find("pickle", "loads")?,
            dump_with_buffers: find("burstwire._objects", "dump")?,
            load_with_buffers: find("burstwire._objects", "load")?,
        })
    };
    FUNCTIONS.get_or_try_init(py, find_all).map(drop)
}

fn functions(py: Python<'_>) -> &Functions {
    FUNCTIONS.get(py).expect("the module has been prepared")
}

/// Whether it is certain to hold no array and no long `bytes`. It runs no Python code.
fn is_plain(object: &Bound<'_, PyAny>, left: &mut usize) -> bool {
    let Some(rest) = left.checked_sub(1) else { return false };
    *left = rest;
    if let Ok(dict) = object.cast_exact::<PyDict>() {
        dict.iter().all(|(key, value)| is_plain(&key, left) && is_plain(&value, left))
    } else if let Ok(list) = object.cast_exact::<PyList>() {
        list.iter().all(|item| is_plain(&item, left))
    } else if let Ok(tuple) = object.cast_exact::<PyTuple>() {
        tuple.iter().all(|item| is_plain(&item, left))
    } else {
        object.is_exact_instance_of::<PyString>()
            || object.is_exact_instance_of::<PyInt>()
            || object.is_exact_instance_of::<PyFloat>()
            || object.is_exact_instance_of::<PyBool>()
            || object.is_none()
            || object.cast_exact::<PyBytes>().is_ok_and(|bytes| bytes.as_bytes().len() < PART)
    }
}

pub fn dump<'py>(object: &Bound<'py, PyAny>) -> PyResult<Packed<'py>> {
    let (py, functions) = (object.py(), functions(object.py()));
    if is_plain(object, &mut { MOST_PLAIN }) {
        let pickle = call_with_two(functions.dumps.bind(py), object, functions.protocol.bind(py))?;
        return Packed::new(py, Content::Object, 1, vec![Message::new(&pickle)?]);
    }
    let (pickle, buffers) = call(functions.dump_with_buffers.bind(py), object)?.extract()?;
    let mut pieces = Vec::new();
    collect(&mut pieces, &pickle)?;
    let first_pieces = pieces.len();
    collect(&mut pieces, &buffers)?;
    Packed::new(py, Content::Object, first_pieces, pieces)
}

pub fn load<'py>(
    pickle: &Bound<'py, PyAny>,
    buffers: Option<Bound<'py, PyList>>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, functions) = (pickle.py(), functions(pickle.py()));
    match buffers {
        None => call(functions.loads.bind(py), pickle),
        Some(buffers) => call_with_two(functions.load_with_buffers.bind(py), pickle, &buffers),
    }
}
