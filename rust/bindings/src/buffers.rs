//! Python's buffers as slices, and new `bytes` objects to receive into.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::marker::PhantomData;
use std::mem::{ManuallyDrop, MaybeUninit};

use burstwire_core::Target;
use burstwire_core::buffer::{ReceiveBuffer, SendBuffer};
use burstwire_core::sys::memory::prefer_huge_pages;
use pyo3::exceptions::{PyMemoryError, PyTypeError};
use pyo3::ffi;
#[cfg(not(feature = "abi3"))]
use pyo3::ffi::PyBytes_AS_STRING as bytes_start;
#[cfg(feature = "abi3")]
use pyo3::ffi::PyBytes_AsString as bytes_start;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView};

/// A contiguous export. While it lasts, the object cannot move or free the memory.
pub struct View<'py>(ffi::Py_buffer, PhantomData<Python<'py>>);

impl<'py> View<'py> {
    #[inline]
    fn get(object: &Bound<'py, PyAny>, flags: i32) -> PyResult<Self> {
        let mut view = MaybeUninit::uninit();
        // SAFETY: the thread is attached, and on success the call has filled the view in. Moving it is
        // harmless, since its shape and strides, which may point into it, are never read.
        unsafe {
            match ffi::PyObject_GetBuffer(object.as_ptr(), view.as_mut_ptr(), flags) {
                0 => Ok(Self(view.assume_init(), PhantomData)),
                _ => Err(PyErr::fetch(object.py())),
            }
        }
    }

    #[inline]
    pub fn writable(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let refuse = |why: String| {
            PyTypeError::new_err(format!("recv_into needs a writable, contiguous buffer: {why}"))
        };
        let view = Self::get(object, ffi::PyBUF_WRITABLE | ffi::PyBUF_ND | ffi::PyBUF_FORMAT)
            .map_err(|error| refuse(error.value(object.py()).to_string()))?;
        if view.holds_objects() { Err(refuse("this one holds Python objects".into())) } else { Ok(view) }
    }

    /// `None` if it has no contiguous bytes to show.
    #[inline]
    fn readable(object: &Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        let described = Self::get(object, ffi::PyBUF_ND | ffi::PyBUF_FORMAT);
        let holds_objects = match &described {
            Ok(view) => view.holds_objects(),
            Err(_) => Self::get(object, ffi::PyBUF_FULL_RO).is_ok_and(|view| view.holds_objects()),
        };
        if holds_objects {
            return Err(PyTypeError::new_err(
                "this buffer holds Python objects, whose addresses mean nothing to a peer",
            ));
        }
        // NumPy's dates have bytes but no format.
        Ok(described.or_else(|_| Self::get(object, ffi::PyBUF_SIMPLE)).ok())
    }

    fn holds_objects(&self) -> bool {
        // SAFETY: a format that is not null is a C string that lives as long as the view.
        let format = (!self.0.format.is_null()).then(|| unsafe { CStr::from_ptr(self.0.format) }.to_bytes());
        // Field names stand between colons.
        format.is_some_and(|format| {
            format.split(|&byte| byte == b':').step_by(2).any(|codes| codes.contains(&b'O'))
        })
    }

    #[inline]
    fn start(&self) -> *mut u8 {
        if self.0.len == 0 { std::ptr::dangling_mut() } else { self.0.buf.cast() }
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        // SAFETY: the export is this long. It is only ever copied from, so a thread that changes it
        // meanwhile changes the message's content and no more, as with a socket.
        unsafe { std::slice::from_raw_parts(self.start(), self.0.len as usize) }
    }

    #[inline]
    pub fn space(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: the export is writable and this long. It is only ever copied into, so a thread that uses
        // the buffer meanwhile sees mixed content and no worse, as with a socket.
        unsafe { std::slice::from_raw_parts_mut(self.start().cast(), self.0.len as usize) }
    }
}

impl Drop for View<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the view came from `PyObject_GetBuffer`, and `'py` shows that the thread is attached.
        unsafe { ffi::PyBuffer_Release(&mut self.0) }
    }
}

/// A `View` that outlasts one call from Python.
pub struct Export(ManuallyDrop<View<'static>>);

// SAFETY: the memory belongs to no thread, and the view touches Python only in `drop`, which attaches.
unsafe impl Send for Export {}
// SAFETY: as above.
unsafe impl Sync for Export {}

impl Export {
    pub fn new(view: View<'_>) -> Self {
        // SAFETY: the original is never dropped, so the export has one owner.
        let buffer = unsafe { std::ptr::read(&ManuallyDrop::new(view).0) };
        Self(ManuallyDrop::new(View(buffer, PhantomData)))
    }

    pub fn readable(object: &Bound<'_, PyAny>) -> PyResult<Box<Self>> {
        Message::new(object)?.export().map(Box::new)
    }
}

// SAFETY: while the export lasts, the object cannot move or free the memory.
unsafe impl SendBuffer for Export {
    fn part(&self, index: usize) -> Option<&[u8]> {
        (index == 0).then(|| self.0.bytes())
    }
}

// SAFETY: as above.
unsafe impl ReceiveBuffer for Export {
    fn space(&mut self) -> &mut [MaybeUninit<u8>] {
        assert_eq!(self.0.0.readonly, 0);
        self.0.space()
    }
}

/// Several buffers that make one message.
pub struct Parts(Vec<Export>);

impl Parts {
    pub fn new(parts: Vec<Message<'_>>) -> PyResult<Box<Self>> {
        Ok(Box::new(Self(parts.into_iter().map(Message::export).collect::<PyResult<_>>()?)))
    }
}

// SAFETY: each part is an export.
unsafe impl SendBuffer for Parts {
    fn part(&self, index: usize) -> Option<&[u8]> {
        self.0.get(index)?.part(0)
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        // SAFETY: this is the only place that drops the view.
        Python::attach(|_| unsafe { ManuallyDrop::drop(&mut self.0) });
    }
}

/// The bytes of something to send.
pub enum Message<'py> {
    Bytes(Bound<'py, PyBytes>),
    View(View<'py>),
}

impl<'py> Message<'py> {
    #[inline]
    pub fn new(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        Self::in_place(object).map_or_else(|| Self::gathered(object).map(Self::Bytes), Ok)
    }

    /// `None` unless the object is one contiguous buffer.
    #[inline]
    pub fn in_place(object: &Bound<'py, PyAny>) -> Option<Self> {
        if let Ok(bytes) = object.cast_exact::<PyBytes>() {
            return Some(Self::Bytes(bytes.clone()));
        }
        View::readable(object).ok().flatten().map(Self::View)
    }

    #[cold]
    fn gathered(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
        View::readable(object)?;
        // SAFETY: the thread is attached and the object is alive.
        if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } == 0 {
            let kind = object.get_type().name()?;
            let hint = if kind == "str" { "; encode it first" } else { "" };
            return Err(PyTypeError::new_err(format!(
                "a message must be a bytes-like object, not {kind}{hint}"
            )));
        }
        Ok(PyMemoryView::from(object)?.call_method0("tobytes")?.cast_into()?)
    }

    pub fn export(self) -> PyResult<Export> {
        match self {
            Self::Bytes(bytes) => View::get(bytes.as_any(), ffi::PyBUF_SIMPLE).map(Export::new),
            Self::View(view) => Ok(Export::new(view)),
        }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Bytes(bytes) => bytes.as_bytes(),
            Self::View(view) => view.bytes(),
        }
    }
}

/// A `bytes` object. Looking at one runs no Python code, so that may be done under a lock.
pub struct Plain<'py>(Bound<'py, PyBytes>);

impl<'py> Plain<'py> {
    #[inline]
    pub fn new(object: Bound<'py, PyAny>) -> Option<Self> {
        object.cast_into_exact().ok().map(Self)
    }
}

impl AsRef<[u8]> for Plain<'_> {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

/// A `bytes` object that nobody else has seen, and whose content is yet to be written.
pub struct Blank<'py>(Bound<'py, PyAny>, usize);

impl<'py> Blank<'py> {
    /// `None` without the memory for it. It runs no Python code, so it may be called under a lock.
    #[inline(always)]
    fn try_new(py: Python<'py>, len: usize) -> Option<Self> {
        // SAFETY: the thread is attached, and a null source asks for uninitialised content.
        unsafe {
            let object = ffi::PyBytes_FromStringAndSize(std::ptr::null(), len as _);
            if object.is_null() {
                ffi::PyErr_Clear();
            }
            Bound::from_owned_ptr_or_opt(py, object).map(|object| Self(object, len))
        }
    }

    #[inline]
    pub fn space(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: the object is a `bytes` of this length. It is ours alone, unless it is the shared empty one.
        unsafe { std::slice::from_raw_parts_mut(bytes_start(self.0.as_ptr()) as *mut _, self.1) }
    }

    /// For after all of `space` has been written.
    #[inline]
    pub fn filled(self) -> Bound<'py, PyAny> {
        self.0
    }
}

/// A `Blank` that outlasts one call from Python.
pub struct Unfilled {
    object: Py<PyAny>,
    space: *mut [MaybeUninit<u8>],
}

// SAFETY: the memory belongs to no thread, and nothing but this value leads to it.
unsafe impl Send for Unfilled {}

impl Unfilled {
    pub fn new(py: Python<'_>, len: usize) -> PyResult<Box<Self>> {
        let mut blank = Blank::try_new(py, len)
            .ok_or_else(|| PyMemoryError::new_err(format!("no memory for a message of {len} bytes")))?;
        prefer_huge_pages(blank.space());
        Ok(Box::new(Self { space: blank.space(), object: blank.0.unbind() }))
    }

    /// For after all of `space` has been written.
    pub fn filled(self) -> Py<PyAny> {
        self.object
    }
}

// SAFETY: a `bytes` object never moves, and `object` keeps it alive.
unsafe impl ReceiveBuffer for Unfilled {
    fn space(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: as in `Blank::space`.
        unsafe { &mut *self.space }
    }
}

/// Receives each message into a new `bytes` object, and keeps them in `C`.
pub struct Fresh<'py, C>(pub Python<'py>, pub C);

impl<'py> Target for Fresh<'py, Option<Blank<'py>>> {
    #[inline(always)]
    fn reserve(&mut self, len: usize) -> Option<&mut [MaybeUninit<u8>]> {
        Some(self.1.insert(Blank::try_new(self.0, len)?).space())
    }
}

impl<'py> Target for Fresh<'py, Vec<Bound<'py, PyAny>>> {
    #[inline(always)]
    fn reserve(&mut self, len: usize) -> Option<&mut [MaybeUninit<u8>]> {
        let mut blank = Blank::try_new(self.0, len)?;
        let space: *mut _ = blank.space();
        self.1.push(blank.filled());
        // SAFETY: the object stays in the vector, and is filled before this borrow of it ends.
        Some(unsafe { &mut *space })
    }
}

/// Receives one message into the caller's buffer, and keeps its length.
pub struct Given<'a>(pub &'a mut [MaybeUninit<u8>], pub usize);

impl Target for Given<'_> {
    #[inline]
    fn reserve(&mut self, len: usize) -> Option<&mut [MaybeUninit<u8>]> {
        self.1 = len;
        self.0.get_mut(..len)
    }
}
