//! A connection as `burstwire.aio` uses it: calls that finish at once or do nothing, and operations for the rest.

use std::mem::MaybeUninit;
use std::sync::Arc;

use burstwire_core::buffer::ReceiveBuffer;
use burstwire_core::operation::Driver;
use burstwire_core::wake::task;
use burstwire_core::{Target, connection as core};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PySequence};

use crate::buffers::{Blank, Export, Fresh, Given, Message, Parts, View};
use crate::connection::Connection;
use crate::operation::Operation;

/// How many messages `try_send_many` writes.
const BATCH: usize = 128;
/// About how much `recv_ready` copies, with a charge for making each object.
const MOST_READY: usize = 4 << 20;
const CHARGE: usize = 128;

#[pyfunction]
pub fn begin_slice() {
    task::begin_slice();
}

#[pyfunction]
pub fn slice_is_spent() -> bool {
    task::slice_is_spent()
}

/// A target that takes no more than so many bytes.
struct Capped<T>(T, usize);

impl<T: Target> Target for Capped<T> {
    fn reserve(&mut self, len: usize) -> Option<&mut [MaybeUninit<u8>]> {
        self.1 = self.1.checked_sub(len + CHARGE)?;
        self.0.reserve(len)
    }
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
}

#[pymethods]
impl Stepper {
    #[new]
    fn new(connection: Py<Connection>) -> Self {
        Self { connection }
    }

    #[pyo3(signature = (buf, /))]
    fn try_send(&self, buf: &Bound<'_, PyAny>) -> bool {
        self.ready().is_some_and(|core| match buf.cast_exact::<PyBytes>() {
            Ok(bytes) => core.try_send(&[bytes.as_bytes()]),
            Err(_) => Message::in_place(buf).is_some_and(|message| core.try_send(&[message.bytes()])),
        })
    }

    #[pyo3(signature = (bufs, /))]
    fn try_send_parts(&self, bufs: &Bound<'_, PyList>) -> bool {
        let parts: Option<Vec<_>> = bufs.iter().map(|part| Message::in_place(&part)).collect();
        let (Some(core), Some(parts)) = (self.ready(), parts) else { return false };
        core.try_send(&parts.iter().map(Message::bytes).collect::<Vec<_>>())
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
        let batch: Vec<_> =
            (start..).take(BATCH).map_while(|index| Message::in_place(&bufs.get_item(index).ok()?)).collect();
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
    fn try_recv_into(&self, buf: &Bound<'_, PyAny>) -> PyResult<Option<usize>> {
        let mut view = View::writable(buf)?;
        let mut target = Given(view.space(), 0);
        Ok(self.ready().is_some_and(|core| core.try_receive(&mut target, 1, false) == 1).then_some(target.1))
    }

    /// Whatever the slice: it follows a receive, after which the task must not suspend.
    #[pyo3(signature = (limit, /))]
    fn recv_ready<'py>(&self, py: Python<'py>, limit: usize) -> PyResult<Bound<'py, PyList>> {
        let mut target = Capped(Fresh(py, Vec::with_capacity(limit.min(1024))), MOST_READY);
        self.connection.get().core(py)?.try_receive(&mut target, limit, false);
        PyList::new(py, target.0.1)
    }

    fn try_next_size(&self) -> Option<usize> {
        self.ready()?.try_next_size()
    }

    /// Whether a receive would raise at once. One that is under way will find out by itself.
    fn has_ended(&self) -> bool {
        self.connection.get().core.get().map_or(true, |core| core.has_ended())
    }

    #[pyo3(signature = (parts, /))]
    fn sending(&self, parts: &Bound<'_, PyList>) -> PyResult<Operation> {
        let messages = parts.iter().map(|part| Message::new(&part)).collect::<PyResult<Vec<_>>>()?;
        let size = messages.iter().map(|part| part.bytes().len()).fold(0, usize::saturating_add);
        let buffer = Parts::new(messages)?;
        Operation::start(parts.py(), &self.connection, size, |core| core.send(Driver::Task, buffer))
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
        let size = buffer.space().len();
        Operation::start(buf.py(), &self.connection, size, |core| core.receive_into(Driver::Task, buffer))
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
