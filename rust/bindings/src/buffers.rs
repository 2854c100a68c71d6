//! Python's buffers as slices, and new `bytes` objects to receive into.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::hint::black_box;
use std::marker::PhantomData;
use std::mem::{ManuallyDrop, MaybeUninit, transmute};

use burstwire_core::Target;
use burstwire_core::aligned::cache;
use burstwire_core::buffer::{ReceiveBuffer, SendBuffer};
use burstwire_core::sys::copy::copy;
use burstwire_core::sys::memory::prefer_huge_pages;
use pyo3::exceptions::{PyBufferError, PyMemoryError, PyTypeError, PyValueError};
use pyo3::ffi;
#[cfg(not(feature = "abi3"))]
use pyo3::ffi::PyBytes_AS_STRING as bytes_start;
#[cfg(feature = "abi3")]
use pyo3::ffi::PyBytes_AsString as bytes_start;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};

use crate::objects::{exception, surviving_exit, try_int};
use crate::{dlpack, pointers};

/// An export. While it lasts, the object cannot move or free the memory. Those that leave this module are
/// contiguous and hold no pointers.
pub struct View<'py> {
    buffer: ffi::Py_buffer,
    /// Where `buffer` lay when its `shape` and `strides` were set. Many exporters point those at its own fields.
    origin: usize,
    attached: PhantomData<Python<'py>>,
}

/// Whether an exporter has declined a request, as opposed to being interrupted or out of memory.
fn is_refusal(py: Python<'_>, error: &PyErr) -> bool {
    error.is_instance_of::<PyBufferError>(py)
        || error.is_instance_of::<PyValueError>(py)
        || error.is_instance_of::<PyTypeError>(py)
}

impl<'py> View<'py> {
    #[inline]
    fn get(object: &Bound<'py, PyAny>, flags: i32) -> PyResult<Self> {
        let mut buffer = MaybeUninit::uninit();
        let origin = buffer.as_ptr() as usize;
        // SAFETY: the thread is attached, and on success the call has filled the buffer in. It may be moved,
        // because Python only sees it again through `raw`.
        unsafe {
            match ffi::PyObject_GetBuffer(object.as_ptr(), buffer.as_mut_ptr(), flags) {
                0 => Ok(Self { buffer: buffer.assume_init(), origin, attached: PhantomData }),
                _ => Err(PyErr::fetch(object.py())),
            }
        }
    }

    /// The buffer for a call of Python's, with its pointers into itself aimed at where it lies now.
    #[inline]
    fn raw(&mut self) -> *mut ffi::Py_buffer {
        let buffer = &raw mut self.buffer;
        let origin = std::mem::replace(&mut self.origin, buffer as usize);
        for pointer in [&mut self.buffer.shape, &mut self.buffer.strides] {
            let offset = (*pointer as usize).wrapping_sub(origin);
            if offset < size_of::<ffi::Py_buffer>() {
                *pointer = buffer.wrapping_byte_add(offset).cast();
            }
        }
        buffer
    }

    /// `None` unless it is contiguous, has a format and holds no pointers.
    #[inline]
    fn plain(object: &Bound<'py, PyAny>, flags: i32) -> PyResult<Option<Self>> {
        match Self::get(object, flags | ffi::PyBUF_ND | ffi::PyBUF_FORMAT) {
            Ok(view) => Ok((!view.holds_pointers(object)?).then_some(view)),
            Err(error) if is_refusal(object.py(), &error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// An export of any layout, with or without a format, or else through DLPack.
    fn of_any_layout(object: &Bound<'py, PyAny>, flags: i32) -> PyResult<Self> {
        let is_refused =
            |view: &PyResult<Self>| view.as_ref().is_err_and(|error| is_refusal(object.py(), error));
        let mut view = Self::get(object, flags | ffi::PyBUF_FULL_RO);
        if is_refused(&view) {
            view = Self::get(object, flags | ffi::PyBUF_INDIRECT);
        }
        if is_refused(&view) && dlpack::is_offered(object)? {
            let tensor = dlpack::Tensor::of(object, flags & ffi::PyBUF_WRITABLE != 0)?;
            view = Self::get(tensor.as_any(), flags | ffi::PyBUF_FULL_RO);
        }
        view
    }

    #[inline]
    pub fn writable(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        Self::plain(object, ffi::PyBUF_WRITABLE)?.map_or_else(|| Self::unusual_writable(object), Ok)
    }

    #[cold]
    fn unusual_writable(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let py = object.py();
        let why = match Self::of_any_layout(object, ffi::PyBUF_WRITABLE) {
            Ok(mut view) => match (view.holds_pointers(object)?, view.is_contiguous()) {
                (true, _) => "this one holds Python objects or other pointers".into(),
                (_, false) => "this one is not C-contiguous".into(),
                _ => return Ok(view),
            },
            Err(error) if is_refusal(py, &error) => error.value(py).str()?.to_cow()?.into_owned(),
            Err(error) => return Err(error),
        };
        Err(exception::<PyTypeError>(py, &format!("this call needs a writable, contiguous buffer: {why}")))
    }

    /// For something to send. Unlike any other that leaves this module, it may not be contiguous.
    #[inline]
    pub fn readable(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        Self::plain(object, ffi::PyBUF_SIMPLE)?.map_or_else(|| Self::unusual_readable(object), Ok)
    }

    #[cold]
    fn unusual_readable(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let py = object.py();
        // SAFETY: the thread is attached and the object is alive.
        if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } == 0 && !dlpack::is_offered(object)? {
            let kind = object.get_type().name()?;
            let cure = if kind == "str" { "encode it first" } else { "make it an array" };
            let message = format!(
                "a message must be a bytes-like object, not {kind}; {cure}, or on a connection use send_object"
            );
            return Err(exception::<PyTypeError>(py, &message));
        }
        let view = Self::of_any_layout(object, ffi::PyBUF_SIMPLE)?;
        if view.holds_pointers(object)? {
            let message = "this buffer holds Python objects or other pointers, which mean nothing to a peer";
            return Err(exception::<PyTypeError>(py, message));
        }
        Ok(view)
    }

    /// The length of its first axis, and the size of an item.
    #[inline]
    pub fn layout(&self) -> (usize, usize) {
        let ffi::Py_buffer { ndim, shape, len, itemsize, .. } = self.buffer;
        // SAFETY: a shape of several axes cannot lie in the buffer's own fields, so it has not moved.
        let rows = if ndim > 1 && !shape.is_null() { unsafe { *shape } } else { len / itemsize.max(1) };
        (rows as usize, itemsize as usize)
    }

    #[inline]
    pub fn memory(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.start(), self.buffer.len as usize)
    }

    /// Empty if the exporter gave none.
    #[inline]
    pub fn format(&self) -> &[u8] {
        let format = self.buffer.format;
        // SAFETY: a format that is not null is a C string that lives as long as the view.
        if format.is_null() { &[] } else { unsafe { CStr::from_ptr(format) }.to_bytes() }
    }

    /// The object that owns the memory, for which `object` may stand in.
    pub fn exporter(&self, object: &Bound<'py, PyAny>) -> Bound<'py, PyAny> {
        // SAFETY: the view holds a reference to its `obj`, if it has one.
        unsafe { Bound::from_borrowed_ptr_or_opt(object.py(), self.buffer.obj) }
            .unwrap_or_else(|| object.clone())
    }

    #[inline]
    fn holds_pointers(&self, object: &Bound<'py, PyAny>) -> PyResult<bool> {
        let format = self.format();
        if self.buffer.itemsize > 1
            && pointers::may_be_hidden(format)
            && pointers::are_in(&self.exporter(object))?
        {
            return Ok(true);
        }
        Ok(pointers::are_in_format(format))
    }

    fn is_contiguous(&mut self) -> bool {
        // SAFETY: the buffer is a live export.
        unsafe { ffi::PyBuffer_IsContiguous(self.raw(), b'C' as _) != 0 }
    }

    /// Its items in C order.
    fn gather(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let (len, mut blank) = (self.buffer.len, Blank::new(py, self.buffer.len as usize)?);
        // SAFETY: the buffer is a live export, and the space has its length.
        match unsafe {
            ffi::PyBuffer_ToContiguous(blank.space().as_mut_ptr().cast(), self.raw(), len, b'C' as _)
        } {
            0 => Ok(blank.filled().cast_into()?),
            _ => Err(PyErr::fetch(py)),
        }
    }

    #[inline]
    fn start(&self) -> *mut u8 {
        if self.buffer.len == 0 { std::ptr::dangling_mut() } else { self.buffer.buf.cast() }
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        // SAFETY: the export is this long. It is only ever copied from, so a thread that changes it
        // meanwhile changes the message's content and no more, as with a socket.
        unsafe { std::slice::from_raw_parts(self.start(), self.buffer.len as usize) }
    }

    #[inline]
    pub fn space(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: the export is writable and this long. It is only ever copied into, so a thread that uses
        // the buffer meanwhile sees mixed content and no worse, as with a socket.
        unsafe { std::slice::from_raw_parts_mut(self.start().cast(), self.buffer.len as usize) }
    }
}

impl Drop for View<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the view came from `PyObject_GetBuffer`, and `'py` shows that the thread is attached.
        unsafe { ffi::PyBuffer_Release(self.raw()) }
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
        let view = ManuallyDrop::new(view);
        // SAFETY: the original is never dropped, so the export has one owner.
        let buffer = unsafe { std::ptr::read(&view.buffer) };
        Self(ManuallyDrop::new(View { buffer, origin: view.origin, attached: PhantomData }))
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
        assert_eq!(self.0.buffer.readonly, 0);
        self.0.space()
    }
}

/// Several buffers that make one message.
#[derive(Default)]
pub struct Parts(Vec<Part>);

enum Part {
    Lent(Export),
    /// A run of buffers that are each smaller than an export of them would be.
    Copied(Vec<u8>),
}

impl Parts {
    pub fn push(&mut self, py: Python<'_>, part: Message<'_>) -> PyResult<()> {
        if part.bytes().len() <= size_of::<Part>() {
            return self.push_copy(py, part.bytes());
        }
        self.0.try_reserve(1).map_err(|_| Self::no_memory(py))?;
        self.0.push(Part::Lent(part.export()?));
        Ok(())
    }

    pub fn push_copy(&mut self, py: Python<'_>, bytes: &[u8]) -> PyResult<()> {
        match self.0.last_mut() {
            Some(Part::Copied(run)) if run.len() < burstwire_core::PART => {
                run.try_reserve(bytes.len()).map_err(|_| Self::no_memory(py))?;
                run.extend_from_slice(bytes);
                Ok(())
            }
            _ => {
                self.0.try_reserve(1).map_err(|_| Self::no_memory(py))?;
                self.0.push(Part::Copied(Vec::new()));
                self.push_copy(py, bytes)
            }
        }
    }

    pub fn no_memory(py: Python<'_>) -> PyErr {
        exception::<PyMemoryError>(py, "no memory for the parts of a message")
    }
}

// SAFETY: each part is an export, or a vector that nothing changes once the library owns it.
unsafe impl SendBuffer for Parts {
    fn part(&self, index: usize) -> Option<&[u8]> {
        match self.0.get(index)? {
            Part::Lent(export) => export.part(0),
            Part::Copied(run) => Some(run),
        }
    }
}

/// An export may hold the last reference to its object, and then this runs the object's destructor.
impl Drop for Export {
    fn drop(&mut self) {
        type Release = unsafe extern "C-unwind" fn(*mut ffi::Py_buffer);
        // SAFETY: it is a C function with that signature.
        let release = unsafe { transmute::<*const (), Release>(black_box(ffi::PyBuffer_Release as _)) };
        // SAFETY: this is the only place that releases the view.
        Python::attach(|_| surviving_exit(|| unsafe { release(self.0.raw()) }));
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
        Self::plain(object)?
            .map_or_else(|| Self::contiguous(object.py(), View::unusual_readable(object)?), Ok)
    }

    /// `None` unless the object is one contiguous buffer that has a format and holds no pointers.
    #[inline]
    pub fn plain(object: &Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        if let Ok(bytes) = object.cast_exact::<PyBytes>() {
            return Ok(Some(Self::Bytes(bytes.clone())));
        }
        Ok(View::plain(object, ffi::PyBUF_SIMPLE)?.map(Self::View))
    }

    /// Copies the items if it must.
    #[inline]
    pub fn contiguous(py: Python<'py>, mut view: View<'py>) -> PyResult<Self> {
        if view.is_contiguous() { Ok(Self::View(view)) } else { view.gather(py).map(Self::Bytes) }
    }

    #[inline]
    pub fn into_view(self) -> PyResult<View<'py>> {
        match self {
            Self::Bytes(bytes) => View::get(bytes.as_any(), ffi::PyBUF_SIMPLE),
            Self::View(view) => Ok(view),
        }
    }

    pub fn export(self) -> PyResult<Export> {
        self.into_view().map(Export::new)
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

    pub fn new(py: Python<'py>, len: usize) -> PyResult<Self> {
        Self::try_new(py, len)
            .or_else(|| (cache::clear(), Self::try_new(py, len)).1)
            .ok_or_else(|| exception::<PyMemoryError>(py, &format!("no memory for a message of {len} bytes")))
    }

    #[inline]
    pub fn copy_of(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
        let mut blank = Self::new(py, bytes.len())?;
        copy(bytes, blank.space());
        Ok(blank.filled())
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
        let mut blank = Blank::new(py, len)?;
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

impl<'py> Target for Fresh<'py, &Bound<'py, PyList>> {
    #[inline(always)]
    fn reserve(&mut self, len: usize) -> Option<&mut [MaybeUninit<u8>]> {
        let mut blank = Blank::try_new(self.0, len)?;
        let space: *mut _ = blank.space();
        // SAFETY: the thread is attached, and appending runs no Python code. So the object stays in the list,
        // unseen, until it is filled, which is before this borrow of it ends.
        unsafe {
            if ffi::PyList_Append(self.1.as_ptr(), blank.0.as_ptr()) != 0 {
                ffi::PyErr_Clear();
                return None;
            }
            Some(&mut *space)
        }
    }
}

/// Receives one message into the caller's buffer. Its length is made first, so that a lack of memory loses nothing.
pub struct Given<'a, 'py> {
    py: Python<'py>,
    space: &'a mut [MaybeUninit<u8>],
    pub len: Option<Bound<'py, PyAny>>,
}

impl<'a, 'py> Given<'a, 'py> {
    #[inline]
    pub fn new(py: Python<'py>, view: &'a mut View<'_>) -> Self {
        Self { py, space: view.space(), len: None }
    }
}

impl Target for Given<'_, '_> {
    #[inline]
    fn reserve(&mut self, len: usize) -> Option<&mut [MaybeUninit<u8>]> {
        let space = self.space.get_mut(..len)?;
        self.len = Some(try_int(self.py, len as u64)?);
        Some(space)
    }
}
