//! The way to `burstwire._objects`.

use burstwire_core::frames::Content;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyList};

use crate::buffers::{Blank, Message};
use crate::dlpack::Tensor;
use crate::frames::{Packed, collect};
use crate::objects::{call, call_with_two, imported};
use crate::small_pickle::SmallPickle;

struct Functions {
    loads: Py<PyAny>,
    dump_with_buffers: Py<PyAny>,
    load_with_buffers: Py<PyAny>,
}

static FUNCTIONS: PyOnceLock<Functions> = PyOnceLock::new();

pub fn prepare(py: Python<'_>) -> PyResult<()> {
    let find = |module, name| imported(py, module, name).map(Bound::unbind);
    let find_all = || {
        Ok(Functions {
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

pub fn dump<'py>(object: &Bound<'py, PyAny>) -> PyResult<Packed<'py>> {
    let (py, functions) = (object.py(), functions(object.py()));
    if let Some(pickle) = SmallPickle::new().write(object) {
        return Packed::new(py, Content::Object, 1, vec![Message::new(&Blank::copy_of(py, pickle)?)?]);
    }
    let (pickle, buffers) = call(functions.dump_with_buffers.bind(py), object)?.extract()?;
    let mut pieces = Vec::new();
    collect(&mut pieces, &pickle, Message::new)?;
    let first_pieces = pieces.len();
    collect(&mut pieces, &buffers, |buffer| match buffer.is_exact_instance_of::<PyCapsule>() {
        true => Message::new(Tensor::from_capsule(buffer.clone())?.as_any()),
        false => Message::new(buffer),
    })?;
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
