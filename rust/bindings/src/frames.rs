//! Messages of frames: packing buffers into one, and handing a received one over as `memoryview`s.
#![allow(unsafe_code)]

use std::ffi::c_int;

use burstwire_core::aligned::{Aligned, Share};
use burstwire_core::buffer::SendBuffer;
use burstwire_core::frames::{self, Content, MOST_FRAMES, padding};
use burstwire_core::sys::copy::{copy, spread};
use burstwire_core::{Framed, PART, connection as core};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMemoryView};

use crate::batches::is_inert;
use crate::blocking::give_way;
use crate::buffers::{Blank, Message, Parts};
use crate::errors::to_exception;
use crate::objects::{exception, items, iterate, list};
use crate::parts::BATCH;
use crate::{dlpack, pickling};

/// A pickle this short is copied to a `bytes`, which costs less than to share its memory.
const MOST_COPIED: usize = 4096;

/// A message of frames that has yet to be sent. Its first frame may lie in several pieces.
pub struct Packed<'py> {
    table: Vec<u8>,
    pieces: Vec<Message<'py>>,
    first_pieces: usize,
}

/// Adds the buffers that an iterable gives, which may be endless.
pub fn collect<'py>(
    pieces: &mut Vec<Message<'py>>,
    bufs: &Bound<'py, PyAny>,
    export: impl Fn(&Bound<'py, PyAny>) -> PyResult<Message<'py>>,
) -> PyResult<()> {
    let py = bufs.py();
    for (index, buf) in items(iterate(bufs)?).enumerate() {
        if index == MOST_FRAMES {
            return Err(exception::<PyValueError>(
                py,
                &format!("a message has at most {MOST_FRAMES} frames"),
            ));
        }
        if index % BATCH == BATCH - 1 {
            give_way(py)?;
        }
        pieces.try_reserve(1).map_err(|_| Parts::no_memory(py))?;
        pieces.push(export(&buf?)?);
    }
    Ok(())
}

impl<'py> Packed<'py> {
    pub fn frames(bufs: &Bound<'py, PyAny>) -> PyResult<Self> {
        // SAFETY: the thread is attached and the object is alive.
        let is_buffer = unsafe { ffi::PyObject_CheckBuffer(bufs.as_ptr()) } != 0;
        let is_list = is_inert(bufs);
        if !is_list && (is_buffer || bufs.is_instance_of::<PyDict>() || dlpack::is_offered(bufs)?) {
            let message = format!("frames are a list of buffers, not one {}", bufs.get_type().name()?);
            return Err(exception::<PyTypeError>(bufs.py(), &message));
        }
        let mut pieces = Vec::new();
        collect(&mut pieces, bufs, Message::new)?;
        Self::new(bufs.py(), Content::Frames, pieces.len().min(1), pieces)
    }

    pub fn new(
        py: Python<'_>,
        content: Content,
        first_pieces: usize,
        pieces: Vec<Message<'py>>,
    ) -> PyResult<Self> {
        let mut packed = Self { table: Vec::new(), pieces, first_pieces };
        let count = packed.pieces.len() - first_pieces + first_pieces.min(1);
        let lens = (0..count).map(|index| packed.frame(index).iter().map(|piece| piece.bytes().len()).sum());
        packed.table = frames::table(content, lens).map_err(|_| Parts::no_memory(py))?;
        Ok(packed)
    }

    fn frame(&self, index: usize) -> &[Message<'py>] {
        let end = self.first_pieces + index;
        &self.pieces[if index == 0 { 0 } else { end - 1 }..end]
    }

    /// What goes in front of the piece at `index`.
    fn padding(&self, index: usize) -> &'static [u8] {
        match index.checked_sub(self.first_pieces) {
            _ if index == 0 => padding(self.table.len()),
            Some(before) => padding(self.frame(before).iter().map(|piece| piece.bytes().len()).sum()),
            None => &[],
        }
    }

    /// Without the padding.
    pub fn size(&self) -> usize {
        self.pieces.iter().fold(self.table.len(), |size, piece| size.saturating_add(piece.bytes().len()))
    }

    #[inline]
    pub fn try_send(&self, core: &core::Connection) -> bool {
        if let [only] = &self.pieces[..] {
            return core.try_send(&[&self.table, self.padding(0), only.bytes()]);
        }
        let rest =
            self.pieces.iter().enumerate().flat_map(|(index, piece)| [self.padding(index), piece.bytes()]);
        self.size() <= PART && core.try_send(&[&self.table[..]].into_iter().chain(rest).collect::<Vec<_>>())
    }

    pub fn into_buffer(self, py: Python<'_>) -> PyResult<Box<Parts>> {
        let (mut parts, mut paddings) = (Box::<Parts>::default(), Vec::new());
        paddings.try_reserve_exact(self.pieces.len()).map_err(|_| Parts::no_memory(py))?;
        paddings.extend((0..self.pieces.len()).map(|index| self.padding(index)));
        parts.push_copy(py, &self.table)?;
        for (piece, padding) in self.pieces.into_iter().zip(paddings) {
            if !padding.is_empty() {
                parts.push_copy(py, padding)?;
            }
            parts.push(py, piece)?;
        }
        Ok(parts)
    }
}

/// The owner of one received frame's memory.
#[pyclass(frozen, module = "burstwire._core")]
pub struct Frame(Share);

#[pymethods]
impl Frame {
    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let memory = this.get().0.memory();
        // SAFETY: the interpreter gives a view to fill in. That holds `this`, and so the memory.
        match unsafe {
            ffi::PyBuffer_FillInfo(view, this.as_ptr(), memory.cast(), memory.len() as _, 0, flags)
        } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

/// Makes the classes now, since PyO3 panics if it has no memory for that at first use.
pub fn prepare(py: Python<'_>) {
    py.get_type::<Frame>();
    py.get_type::<dlpack::Tensor>();
}

/// A short message that is ready and has this content.
#[inline]
pub fn try_receive(core: &core::Connection, content: Content, patient: bool) -> Option<Aligned> {
    let mut target = Framed::new(content);
    (core.try_receive(&mut target, 1, patient) == 1).then(|| target.into_message())
}

/// An object as the bytes of its message, for a group.
#[pyfunction]
#[pyo3(signature = (obj, /))]
pub fn pack_object<'py>(obj: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let parts = pickling::dump(obj)?.into_buffer(obj.py())?;
    let pieces = || (0..).map_while(|index| parts.part(index));
    let mut blank = Blank::new(obj.py(), pieces().map(<[u8]>::len).sum())?;
    spread(pieces(), blank.space(), copy);
    Ok(blank.filled())
}

/// The caller answers for trusting the bytes.
#[pyfunction]
#[pyo3(signature = (buf, /))]
pub fn unpack_object<'py>(buf: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let (py, given, mut message) = (buf.py(), Message::new(buf)?, Aligned::default());
    let filled = message.append(given.bytes()).and_then(|()| frames::check(&message, Content::Object));
    filled.map_err(|error| to_exception(py, &error, "group"))?;
    unpack(py, Content::Object, message)
}

/// The list of frames, or the object.
pub fn unpack(py: Python<'_>, content: Content, message: Aligned) -> PyResult<Bound<'_, PyAny>> {
    if content == Content::Object
        && let Some(pickle) = frames::only(&message).filter(|pickle| pickle.len() <= MOST_COPIED)
    {
        return pickling::load(&Blank::copy_of(py, pickle)?, None);
    }
    let mut shares = frames::split(message).map_err(|_| Parts::no_memory(py))?.peekable();
    let view = |share: Share| {
        PyMemoryView::from(Bound::new(py, Frame(share.for_keeping()))?.as_any()).map(Bound::into_any)
    };
    match shares.next_if(|_| content == Content::Object) {
        None => list(py, shares.map(view)).map(Bound::into_any),
        Some(pickle) => {
            let buffers = shares.peek().is_some().then(|| list(py, shares.map(view))).transpose()?;
            pickling::load(Bound::new(py, Frame(pickle))?.as_any(), buffers)
        }
    }
}
