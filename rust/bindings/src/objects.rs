//! New Python objects, or `MemoryError`.
//!
//! PyO3's own conversions panic when memory runs out, and its lazily built exceptions then abort the process.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::mem::transmute;

use pyo3::prelude::*;
use pyo3::types::{PyIterator, PyList, PyString};
use pyo3::{PyTypeInfo, ffi};

pub fn int(py: Python<'_>, value: u64) -> PyResult<Bound<'_, PyAny>> {
    // SAFETY: the thread is attached, and the call gives a new reference or sets an exception.
    unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyLong_FromUnsignedLongLong(value)) }
}

/// `None` without the memory for it. It runs no Python code, so it may be called under a lock.
#[inline]
pub fn try_int(py: Python<'_>, value: u64) -> Option<Bound<'_, PyAny>> {
    // SAFETY: as in `int`.
    unsafe {
        let object = Bound::from_owned_ptr_or_opt(py, ffi::PyLong_FromUnsignedLongLong(value));
        if object.is_none() {
            ffi::PyErr_Clear();
        }
        object
    }
}

pub fn float(py: Python<'_>, value: f64) -> PyResult<Bound<'_, PyAny>> {
    // SAFETY: as in `int`.
    unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyFloat_FromDouble(value)) }
}

pub fn text<'py>(py: Python<'py>, value: &str) -> PyResult<Bound<'py, PyString>> {
    PyString::from_bytes(py, value.as_bytes())
}

#[inline]
pub fn list<'py>(
    py: Python<'py>,
    items: impl IntoIterator<Item = PyResult<Bound<'py, PyAny>>>,
) -> PyResult<Bound<'py, PyList>> {
    // SAFETY: as in `int`, and the object is a list.
    let list: Bound<PyList> =
        unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyList_New(0))?.cast_into_unchecked() };
    items.into_iter().try_for_each(|item| list.append(item?))?;
    Ok(list)
}

pub fn call<'py>(function: &Bound<'py, PyAny>, argument: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    call_with(function, argument, None)
}

pub fn call_with_two<'py>(
    function: &Bound<'py, PyAny>,
    first: &Bound<'py, PyAny>,
    second: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    call_with(function, first, Some(second))
}

fn call_with<'py>(
    function: &Bound<'py, PyAny>,
    first: &Bound<'py, PyAny>,
    second: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    unsafe extern "C-unwind" {
        fn PyObject_CallFunctionObjArgs(function: *mut ffi::PyObject, ...) -> *mut ffi::PyObject;
    }
    let end = std::ptr::null_mut::<ffi::PyObject>();
    let second = second.map_or(end, Bound::as_ptr);
    // SAFETY: as in `int`. The objects are alive, and a null ends the arguments.
    unsafe {
        let result =
            surviving_exit(|| PyObject_CallFunctionObjArgs(function.as_ptr(), first.as_ptr(), second, end));
        Bound::from_owned_ptr_or_err(function.py(), result)
    }
}

/// Python's `iter`, which runs the program's code, as `items` does.
#[inline]
pub fn iterate<'py>(iterable: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyIterator>> {
    // SAFETY: the thread is attached, and the call gives a new reference to an iterator, or null.
    unsafe {
        let iterator = call_program(ffi::PyObject_GetIter, iterable.as_ptr());
        Bound::from_owned_ptr_or_err(iterable.py(), iterator).map(|iterator| iterator.cast_into_unchecked())
    }
}

/// The items of one of the program's iterators, in which a daemon thread may be waiting at the exit.
#[inline]
pub fn items(iterator: Bound<'_, PyIterator>) -> impl Iterator<Item = PyResult<Bound<'_, PyAny>>> {
    std::iter::from_fn(move || {
        let py = iterator.py();
        // SAFETY: the thread is attached, and the call gives a new reference or null.
        let item =
            unsafe { Bound::from_owned_ptr_or_opt(py, call_program(ffi::PyIter_Next, iterator.as_ptr())) };
        item.map(Ok).or_else(|| PyErr::take(py).map(Err))
    })
}

/// # Safety
/// As for `function(object)`.
#[inline(always)]
unsafe fn call_program(
    function: unsafe extern "C" fn(*mut ffi::PyObject) -> *mut ffi::PyObject,
    object: *mut ffi::PyObject,
) -> *mut ffi::PyObject {
    type Unwinding = unsafe extern "C-unwind" fn(*mut ffi::PyObject) -> *mut ffi::PyObject;
    // SAFETY: it is a C function with that signature, and the caller vouches for the argument.
    surviving_exit(|| unsafe { transmute::<*const (), Unwinding>(black_box(function as _))(object) })
}

/// Makes a "C-unwind" call that can run the program's code.
///
/// At its end, Python before 3.14 unwinds a daemon thread that asks for the GIL, and that aborts the process when it
/// reaches PyO3. So the thread stands still here, as it does in later versions. A function that PyO3 has declared as
/// never unwinding must pass through `black_box`, or the optimiser would remove the guard.
#[inline(always)]
pub fn surviving_exit<T>(call: impl FnOnce() -> T) -> T {
    struct StandStill;
    impl Drop for StandStill {
        fn drop(&mut self) {
            loop {
                std::thread::park();
            }
        }
    }
    let guard = StandStill;
    let result = call();
    std::mem::forget(guard);
    result
}

pub fn imported<'py>(py: Python<'py>, module: &str, name: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import(text(py, module)?)?.getattr(text(py, name)?)
}

#[cold]
pub fn exception<T: PyTypeInfo>(py: Python<'_>, message: &str) -> PyErr {
    let made = text(py, message).and_then(|message| call(&T::type_object(py), &message));
    made.map_or_else(|error| error, PyErr::from_value)
}
