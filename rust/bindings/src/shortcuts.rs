//! Entry points for the plainest form of the hottest calls, which skip PyO3's handling of arguments.
//!
//! Each tries a call that is ready and has no options. Any other goes to the method that it stands in front of.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::OnceLock;

use pyo3::exceptions::PySystemError;
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyType};

use crate::connection::Connection;

type Method = ffi::PyCFunctionFastWithKeywords;
const CONVENTION: i32 = ffi::METH_FASTCALL | ffi::METH_KEYWORDS;

trait Shortcut {
    const NAME: &CStr;
    const ARGUMENTS: usize;

    /// PyO3's own entry point.
    fn general() -> &'static OnceLock<Method>;

    /// `None` has done nothing. It must not use a `Py`, because PyO3 does not know that the thread is attached.
    fn attempt<'py>(
        py: Python<'py>,
        connection: &Connection,
        argument: Borrowed<'_, 'py, PyAny>,
    ) -> Option<Bound<'py, PyAny>>;
}

struct Send;

impl Shortcut for Send {
    const NAME: &CStr = c"send";
    const ARGUMENTS: usize = 1;

    fn general() -> &'static OnceLock<Method> {
        static GENERAL: OnceLock<Method> = OnceLock::new();
        &GENERAL
    }

    #[inline(always)]
    fn attempt<'py>(
        py: Python<'py>,
        connection: &Connection,
        argument: Borrowed<'_, 'py, PyAny>,
    ) -> Option<Bound<'py, PyAny>> {
        let message = argument.cast_exact::<PyBytes>().ok()?;
        connection.core.get().ok()?.try_send(&[message.as_bytes()]).then(|| py.None().into_bound(py))
    }
}

struct Receive;

impl Shortcut for Receive {
    const NAME: &CStr = c"recv";
    const ARGUMENTS: usize = 0;

    fn general() -> &'static OnceLock<Method> {
        static GENERAL: OnceLock<Method> = OnceLock::new();
        &GENERAL
    }

    #[inline(always)]
    fn attempt<'py>(
        py: Python<'py>,
        connection: &Connection,
        _: Borrowed<'_, 'py, PyAny>,
    ) -> Option<Bound<'py, PyAny>> {
        Connection::try_receive(py, connection.core.get().ok()?, true)
    }
}

/// # Safety
/// Only the interpreter calls it, as a method of `Connection`.
unsafe extern "C" fn enter<S: Shortcut>(
    this: *mut PyObject,
    arguments: *const *mut PyObject,
    count: ffi::Py_ssize_t,
    keywords: *mut PyObject,
) -> *mut PyObject {
    // SAFETY: the thread is attached, the descriptor has checked the type of `this`, and the caller holds
    // `count` arguments. `general` was set before this function was installed, and takes the same arguments.
    unsafe {
        if count as usize == S::ARGUMENTS && keywords.is_null() {
            let py = Python::assume_attached();
            let argument = Borrowed::from_ptr(py, if S::ARGUMENTS == 0 { this } else { *arguments });
            let this = Borrowed::from_ptr(py, this).cast_unchecked::<Connection>();
            match catch_unwind(AssertUnwindSafe(|| S::attempt(py, this.get(), argument))) {
                Ok(Some(result)) => return result.into_ptr(),
                Ok(None) => {}
                Err(_) => {
                    ffi::PyErr_SetString(ffi::PyExc_SystemError, c"burstwire panicked".as_ptr());
                    return null_mut();
                }
            }
        }
        S::general().get().unwrap_unchecked()(this, arguments, count, keywords)
    }
}

fn install_one<S: Shortcut>(class: &Bound<'_, PyType>) -> PyResult<()> {
    // SAFETY: the slot is an array that ends in a null name, and lasts as long as the class. The flags say
    // which kind of function an entry holds. The new entry is leaked, as its descriptor requires.
    let descriptor = unsafe {
        let mut entry =
            ffi::PyType_GetSlot(class.as_type_ptr(), ffi::Py_tp_methods).cast::<ffi::PyMethodDef>();
        while !(*entry).ml_name.is_null() && CStr::from_ptr((*entry).ml_name) != S::NAME {
            entry = entry.add(1);
        }
        if (*entry).ml_flags != CONVENTION {
            return Err(PySystemError::new_err(format!("Connection has no fast method {:?}", S::NAME)));
        }
        S::general().get_or_init(|| (*entry).ml_meth.PyCFunctionFastWithKeywords);
        let ml_meth = ffi::PyMethodDefPointer { PyCFunctionFastWithKeywords: enter::<S> };
        let ours = Box::leak(Box::new(ffi::PyMethodDef { ml_meth, ..*entry }));
        Bound::from_owned_ptr_or_err(class.py(), ffi::PyDescr_NewMethod(class.as_type_ptr(), ours))?
    };
    class.setattr(S::NAME.to_string_lossy(), descriptor)
}

pub fn install(py: Python<'_>) -> PyResult<()> {
    let class = py.get_type::<Connection>();
    install_one::<Send>(&class)?;
    install_one::<Receive>(&class)
}
