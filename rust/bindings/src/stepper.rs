//! A connection as `burstwire.aio` uses it: calls that finish at once or do nothing, and operations for the rest.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use burstwire_core::sys::time::{MICROSECOND, now};
use burstwire_core::{Target, connection as core};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PySequence};

use crate::buffers::{Blank, Export, Fresh, Given, Message, View};
use crate::connection::Connection;
use crate::operation::{Operation, Work};

/// A task whose calls are all ready still lets the loop run after one or two of these.
const SLICE: u64 = 250 * MICROSECOND;
/// How many messages `try_send_many` writes.
const BATCH: usize = 128;
/// About how much `recv_ready` copies, with a charge for making each object.
const HELPING: usize = 4 << 20;
const CHARGE: usize = 128;

thread_local! {
    pub static SLICE_END: Cell<u64> = const { Cell::new(0) };
}

#[pyfunction]
pub fn begin_slice() {
    SLICE_END.set(now() + SLICE);
}

#[pyfunction]
pub fn slice_is_spent() -> bool {
    now() >= SLICE_END.get()
}

/// Spinning stalls the loop, so a connection on which it fails tries it ever more rarely.
#[derive(Default)]
pub struct SpinRecord {
    penalty: AtomicU8,
    waits_to_skip: AtomicU8,
}

impl SpinRecord {
    pub fn is_promising(&self) -> bool {
        self.waits_to_skip.load(Relaxed) == 0
    }

    pub fn skipped(&self) {
        self.waits_to_skip.store(self.waits_to_skip.load(Relaxed).saturating_sub(1), Relaxed);
    }

    pub fn spun(&self, paid: bool) {
        let penalty = self.penalty.load(Relaxed);
        self.penalty.store(if paid { penalty / 2 } else { (2 * penalty + 1).min(63) }, Relaxed);
        self.waits_to_skip.store(if paid { 0 } else { penalty }, Relaxed);
    }
}

struct Rationed<T>(T, usize);

impl<T: Target> Target for Rationed<T> {
    fn reserve(&mut self, len: usize) -> Option<&mut [MaybeUninit<u8>]> {
        self.1 = self.1.checked_sub(len + CHARGE)?;
        self.0.reserve(len)
    }
}

/// The `try_` methods also decline when the slice is spent. Why they did is for an operation to say.
#[pyclass(frozen, module = "burstwire._core")]
pub struct Stepper {
    pub connection: Py<Connection>,
    pub spins: SpinRecord,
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
        Self { connection, spins: SpinRecord::default() }
    }

    #[pyo3(signature = (buf, /))]
    fn try_send(&self, buf: &Bound<'_, PyAny>) -> bool {
        self.ready().is_some_and(|core| match buf.cast_exact::<PyBytes>() {
            Ok(bytes) => core.try_send(bytes.as_bytes()),
            Err(_) => Message::in_place(buf).is_some_and(|message| core.try_send(message.bytes())),
        })
    }

    #[pyo3(signature = (bufs, /))]
    fn try_send_parts(&self, bufs: &Bound<'_, PyList>) -> bool {
        let parts: Option<Vec<_>> = bufs.iter().map(|part| Message::in_place(&part)).collect();
        let (Some(core), Some(parts)) = (self.ready(), parts) else { return false };
        core.try_send_parts(&parts.iter().map(Message::bytes).collect::<Vec<_>>())
    }

    /// Sends some of the messages from `start` on, and returns how many.
    #[pyo3(signature = (bufs, start, /))]
    fn try_send_many(&self, bufs: &Bound<'_, PySequence>, start: usize) -> usize {
        let Some(core) = self.ready() else { return 0 };
        let batch: Vec<_> =
            (start..).take(BATCH).map_while(|index| Message::in_place(&bufs.get_item(index).ok()?)).collect();
        core.try_send_each(batch.iter().map(Message::bytes))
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
        let mut target = Rationed(Fresh(py, Vec::with_capacity(limit.min(1024))), HELPING);
        self.connection.get().core(py)?.try_receive(&mut target, limit, false);
        PyList::new(py, target.0.1)
    }

    fn try_next_size(&self) -> Option<usize> {
        self.ready()?.try_next_size()
    }

    /// Whether a receive would raise at once. Not for use while one is under way.
    fn has_ended(&self) -> bool {
        self.connection.get().core.get().and_then(|core| core.next_size_step()).is_err()
    }

    fn sending(this: Py<Self>, parts: &Bound<'_, PyList>) -> PyResult<Operation> {
        let parts = parts.iter().map(|part| Export::readable(&part)).collect::<PyResult<_>>()?;
        Ok(Operation::new(this, Work::send(parts)))
    }

    fn receiving(this: Py<Self>) -> Operation {
        Operation::new(this, Work::Receive(None))
    }

    fn receiving_into(this: Py<Self>, buf: &Bound<'_, PyAny>) -> PyResult<Operation> {
        Ok(Operation::new(this, Work::ReceiveInto(Export::writable(buf)?, Default::default())))
    }

    fn measuring(this: Py<Self>) -> Operation {
        Operation::new(this, Work::Measure)
    }

    fn flushing(this: Py<Self>) -> Operation {
        Operation::new(this, Work::Flush(None))
    }

    /// Begins the close. Returns `None` if there is nothing to close.
    fn closing(this: Py<Self>) -> Option<Operation> {
        let begun = this.get().connection.get().core.get().is_ok_and(|core| core.begin_close());
        begun.then(|| Operation::new(this, Work::Close))
    }
}
