//! A connection as `burstwire.aio` uses it: calls that finish at once or do nothing, and operations for the rest.

use std::sync::Arc;

use burstwire_core::buffer::{ReceiveBuffer, SendBuffer};
use burstwire_core::connection as core;
use burstwire_core::frames::Content;
use burstwire_core::operation::Driver;
use burstwire_core::wake::task;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PySequence};

use crate::arguments::Limit;
use crate::batches::{self, BATCH};
use crate::buffers::{Blank, Export, Fresh, Given, Message, View};
use crate::connection::Connection;
use crate::frames::{self, Packed};
use crate::objects::{int, list};
use crate::operation::Operation;
use crate::parts::Gathering;
use crate::pickling;
use crate::returns::Spare;

#[pyfunction]
pub fn begin_slice() {
    task::begin_slice();
}

#[pyfunction]
pub fn slice_is_spent() -> bool {
    task::slice_is_spent()
}

/// The `try_` methods also decline when the slice is spent. Why they did is for an operation to say.
#[pyclass(frozen, module = "burstwire._core")]
pub struct Stepper {
    connection: Py<Connection>,
}

impl Stepper {
    #[inline]
    fn ready(&self) -> Option<&Arc<core::Connection>> {
        self.connection.get().core.get().ok().filter(|_| !slice_is_spent())
    }

    fn sending_packed(&self, py: Python<'_>, packed: Packed) -> PyResult<Option<Operation>> {
        if self.ready().is_some_and(|core| packed.try_send(core)) {
            return Ok(None);
        }
        let (size, buffer) = (packed.size(), packed.into_buffer(py)?);
        Operation::start(py, &self.connection, size, |core| core.send(Driver::Task, buffer)).map(Some)
    }
}

fn content(is_object: bool) -> Content {
    if is_object { Content::Object } else { Content::Frames }
}

#[pymethods]
impl Stepper {
    #[new]
    fn new(connection: Py<Connection>) -> Self {
        Self { connection }
    }

    #[pyo3(signature = (buf, /))]
    fn try_send(&self, buf: &Bound<'_, PyAny>) -> PyResult<bool> {
        let Some(core) = self.ready() else { return Ok(false) };
        Ok(match buf.cast_exact::<PyBytes>() {
            Ok(bytes) => core.try_send(&[bytes.as_bytes()]),
            Err(_) => Message::plain(buf)?.is_some_and(|message| core.try_send(&[message.bytes()])),
        })
    }

    /// Sends some of the messages from `start` on, and returns how many. `turn` is from `taking_turn`.
    #[pyo3(signature = (bufs, start, turn, /))]
    fn try_send_many(
        &self,
        bufs: &Bound<'_, PySequence>,
        start: usize,
        turn: Option<&Operation>,
    ) -> PyResult<usize> {
        let Some(core) = self.ready() else { return Ok(0) };
        let items = (start..bufs.len()?).take(BATCH).map(|index| Message::plain(&bufs.get_item(index)?));
        let batch = items.map_while(Result::transpose).collect::<PyResult<Vec<_>>>()?;
        let messages = batch.iter().map(Message::bytes);
        Ok(match turn {
            Some(turn) => turn.core(bufs.py())?.try_send_each(messages),
            None => core.try_send_each(messages),
        })
    }

    fn try_recv<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyAny>> {
        let mut target = Fresh(py, None);
        self.ready()?.try_receive(&mut target, 1, false);
        target.1.map(Blank::filled)
    }

    #[pyo3(signature = (buf, /))]
    fn try_recv_into<'py>(&self, buf: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let mut view = View::writable(buf)?;
        let mut target = Given::new(buf.py(), &mut view);
        self.ready().map(|core| core.try_receive(&mut target, 1, false));
        Ok(target.len)
    }

    /// Adds to `messages` whatever the slice: it follows a receive, after which the task must not suspend.
    #[pyo3(signature = (messages, limit, /))]
    fn recv_ready(&self, messages: &Bound<'_, PyList>, limit: Limit) -> PyResult<()> {
        self.connection.get().core(messages.py()).map(|core| batches::receive_ready(core, messages, limit))
    }

    fn try_next_size<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.ready().and_then(|core| core.try_next_size()).map(|size| int(py, size as u64)).transpose()
    }

    #[pyo3(signature = (buf, /))]
    fn sending(&self, buf: &Bound<'_, PyAny>) -> PyResult<Operation> {
        let buffer = Export::readable(buf)?;
        let size = buffer.part(0).map_or(0, <[u8]>::len);
        Operation::start(buf.py(), &self.connection, size, |core| core.send(Driver::Task, buffer))
    }

    /// Returns `None` if the message has gone at once.
    #[pyo3(signature = (bufs, /))]
    fn sending_parts(&self, bufs: &Bound<'_, PyAny>) -> PyResult<Option<Operation>> {
        let try_send = |parts: &[&[u8]]| self.ready().is_some_and(|core| core.try_send(parts));
        let Some(gathering) = Gathering::unless_sent(bufs, try_send)? else { return Ok(None) };
        let mut operation = self.taking_turn(bufs.py())?;
        operation.gather(gathering);
        Ok(Some(operation))
    }

    /// As `sending_parts`.
    #[pyo3(signature = (bufs, /))]
    fn sending_frames(&self, bufs: &Bound<'_, PyAny>) -> PyResult<Option<Operation>> {
        self.sending_packed(bufs.py(), Packed::frames(bufs)?)
    }

    /// As `sending_parts`.
    #[pyo3(signature = (obj, /))]
    fn sending_object(&self, obj: &Bound<'_, PyAny>) -> PyResult<Option<Operation>> {
        self.sending_packed(obj.py(), pickling::dump(obj)?)
    }

    /// The result comes alone in a list, since an object may be `None`.
    #[pyo3(signature = (is_object, /))]
    fn try_recv_frames<'py>(&self, py: Python<'py>, is_object: bool) -> PyResult<Option<Bound<'py, PyList>>> {
        let content = content(is_object);
        self.connection.get().core_for(py, content)?;
        let message = self.ready().and_then(|core| frames::try_receive(core, content, false));
        message.map(|message| list(py, [frames::unpack(py, content, message)])).transpose()
    }

    #[pyo3(signature = (is_object, /))]
    fn receiving_frames(&self, py: Python<'_>, is_object: bool) -> PyResult<Operation> {
        self.connection.get().core_for(py, content(is_object))?;
        Operation::start(py, &self.connection, 0, |core| {
            core.receive_frames(Driver::Task, content(is_object))
        })
    }

    /// An operation that keeps the turn to send until it is cancelled. Each `load` gives it a message.
    fn taking_turn(&self, py: Python<'_>) -> PyResult<Operation> {
        Operation::start(py, &self.connection, 0, |core| core.take_turn(Driver::Task))
    }

    fn receiving(&self, py: Python<'_>) -> PyResult<Operation> {
        Operation::start(py, &self.connection, 0, |core| core.receive(Driver::Task))
    }

    #[pyo3(signature = (buf, /))]
    fn receiving_into(&self, buf: &Bound<'_, PyAny>) -> PyResult<Operation> {
        let mut buffer = Box::new(Export::new(View::writable(buf)?));
        let (size, spare) = (buffer.space().len(), Spare::new(buf.py())?);
        let mut operation = Operation::start(buf.py(), &self.connection, size, |core| {
            core.receive_into(Driver::Task, buffer)
        })?;
        operation.spare = Some(spare);
        Ok(operation)
    }

    fn measuring(&self, py: Python<'_>) -> PyResult<Operation> {
        Operation::start(py, &self.connection, 0, |core| core.next_size(Driver::Task))
    }

    fn flushing(&self, py: Python<'_>) -> PyResult<Operation> {
        Operation::start(py, &self.connection, 0, |core| Ok(core.flush()))
    }

    /// Begins the close. Returns `None` if there is nothing to close.
    fn closing(&self, py: Python<'_>) -> PyResult<Option<Operation>> {
        let closing = self.connection.get().core.get().ok().and_then(core::Connection::close);
        closing.map(|closing| Operation::start(py, &self.connection, 0, |_| Ok(closing))).transpose()
    }
}
