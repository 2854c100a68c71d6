//! `burstwire.Connection`. A call that is ready keeps the interpreter; one that must wait or copy much releases it.

use std::collections::VecDeque;
use std::sync::Arc;

use burstwire_core::operation::{Driver, Operation};
use burstwire_core::sys::fork::Local;
use burstwire_core::wake::wait::Deadline;
use burstwire_core::{Error, Supply, connection as core};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple};

use crate::blocking::{block, deadline};
use crate::buffers::{Blank, Export, Fresh, Given, Message, Parts, Plain, Unfilled, View};
use crate::descriptor::Fileno;
use crate::errors::{config_error, own, to_exception};
use crate::returns::{release, to_object};
use crate::transfer::Transfer;
use burstwire_core::selector::Selectable;
use pyo3::IntoPyObjectExt;

/// How many messages `send_many` writes under one lock.
const BATCH: usize = 128;

/// What the connection manager knows about a connection.
pub struct Details {
    pub peer: Py<PyString>,
    local_address: Py<PyString>,
    pub transport: Py<PyString>,
    private_data: Py<PyBytes>,
    pub limits: Py<PyAny>,
    passed_over: Py<PyAny>,
}

impl FromPyObject<'_, '_> for Details {
    type Error = PyErr;

    fn extract(details: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (peer, local_address, transport, private_data, limits, passed_over) = details.extract()?;
        Ok(Self { peer, local_address, transport, private_data, limits, passed_over })
    }
}

/// Reliable, ordered messages to and from one peer. Threads may share it.
#[pyclass(frozen, weakref, module = "burstwire")]
pub struct Connection {
    pub core: Local<Arc<core::Connection>>,
    details: Details,
    pub subject: Arc<str>,
    fileno: Fileno,
}

impl Connection {
    pub fn new(core: Arc<core::Connection>, details: Details) -> Self {
        Self { subject: core.name.clone(), core: Local::new(core), details, fileno: Fileno::new() }
    }

    #[inline]
    pub fn core(&self, py: Python<'_>) -> PyResult<&Arc<core::Connection>> {
        own(py, &self.core, &self.subject)
    }

    pub fn error(&self, py: Python<'_>, error: &Error) -> PyErr {
        to_exception(py, error, &self.subject)
    }

    /// Runs an operation until it is done, and lets go of its buffers.
    fn finish<'py>(
        &self,
        py: Python<'py>,
        operation: &Operation,
        deadline: &mut Deadline,
    ) -> PyResult<Bound<'py, PyAny>> {
        loop {
            let result = block(py, deadline, &self.subject, |wait| operation.run(wait));
            release(operation.connection().returns());
            let len = match result? {
                Supply::Ready(outcome) => return to_object(py, outcome),
                Supply::Needs(len) => len,
            };
            let mut target = Fresh(py, None);
            operation.try_receive(&mut target);
            match target.1 {
                Some(message) => return Ok(message.filled()),
                None => operation.supply(Unfilled::new(py, len)?),
            };
        }
    }

    /// Starts an operation. One that cannot start has given its buffer back.
    pub fn start(
        &self,
        py: Python<'_>,
        start: impl FnOnce(&Arc<core::Connection>) -> burstwire_core::Result<Operation>,
    ) -> PyResult<Operation> {
        let core = self.core(py)?;
        start(core).inspect_err(|_| release(core.returns())).map_err(|error| self.error(py, &error))
    }

    #[inline(never)]
    fn call<'py>(
        &self,
        py: Python<'py>,
        deadline: &mut Deadline,
        start: impl FnOnce(&Arc<core::Connection>) -> burstwire_core::Result<Operation>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.finish(py, &self.start(py, start)?, deadline)
    }

    #[inline]
    fn send_one(&self, py: Python<'_>, message: Message, deadline: &mut Deadline) -> PyResult<()> {
        if self.core(py)?.try_send(&[message.bytes()]) {
            return Ok(());
        }
        let buffer = Box::new(message.export()?);
        self.call(py, deadline, |core| core.send(Driver::Thread, buffer)).map(drop)
    }

    /// Sends the short `bytes` that a list begins with, while that takes no waiting. Returns whether that was all.
    fn send_plain(core: &core::Connection, list: &Bound<'_, PyList>, sent: &mut usize) -> PyResult<bool> {
        loop {
            let count = core.try_send_each(list.iter().skip(*sent).take(BATCH).map_while(Plain::new));
            *sent += count;
            if count < BATCH || *sent == list.len() {
                return Ok(*sent == list.len());
            }
            list.py().check_signals()?;
        }
    }

    fn send_each(&self, bufs: &Bound<'_, PyAny>, timeout: Option<f64>, sent: &mut usize) -> PyResult<()> {
        let py = bufs.py();
        let (core, deadline) = (self.core(py)?, &mut deadline(py, timeout)?);
        let list = bufs.cast_exact::<PyList>().ok();
        if let Some(list) = list
            && Self::send_plain(core, list, sent)?
        {
            return Ok(());
        }
        let mut items = bufs.try_iter()?.skip(*sent);
        // Any other iterable may pause, or reuse its buffer, between one item and the next.
        if list.is_none() && !bufs.is_exact_instance_of::<PyTuple>() {
            return items.try_for_each(|item| {
                self.send_one(py, Message::new(&item?)?, deadline).map(|()| *sent += 1)?;
                py.check_signals()
            });
        }
        // Once a message has had to wait, the call keeps its turn, so that later calls come after all of it.
        let (mut turn, mut messages) = (None::<Operation>, VecDeque::with_capacity(BATCH));
        loop {
            let gathered = items
                .by_ref()
                .take(BATCH)
                .try_for_each(|item| Message::new(&item?).map(|one| messages.push_back(one)));
            let is_last = gathered.is_err() || messages.len() < BATCH;
            loop {
                let ready = messages.iter().map(Message::bytes);
                let count = match &turn {
                    Some(turn) => turn.try_send_each(ready),
                    None => core.try_send_each(ready),
                };
                *sent += messages.drain(..count).len();
                let Some(message) = messages.pop_front() else { break };
                let turn = match &mut turn {
                    Some(turn) => turn,
                    None => turn.insert(self.start(py, |core| core.take_turn(Driver::Thread))?),
                };
                turn.load(Box::new(message.export()?));
                self.finish(py, turn, deadline)?;
                *sent += 1;
            }
            if is_last {
                return gathered;
            }
            py.check_signals()?;
        }
    }

    #[inline(always)]
    pub fn try_receive<'py>(
        py: Python<'py>,
        core: &core::Connection,
        patient: bool,
    ) -> Option<Bound<'py, PyAny>> {
        let mut target = Fresh(py, None);
        core.try_receive(&mut target, 1, patient);
        target.1.map(Blank::filled)
    }

    #[inline]
    fn receive<'py>(&self, py: Python<'py>, mut deadline: Deadline) -> PyResult<Bound<'py, PyAny>> {
        match Self::try_receive(py, self.core(py)?, deadline.may_block()) {
            Some(message) => Ok(message),
            None => self.call(py, &mut deadline, |core| core.receive(Driver::Thread)),
        }
    }
}

/// A connection that nobody can use any more closes in the background.
impl Drop for Connection {
    fn drop(&mut self) {
        if let Ok(core) = self.core.get() {
            core.close();
            self.fileno.made().inspect(|descriptor| core.show(descriptor, false));
        }
    }
}

#[pymethods]
impl Connection {
    /// Send one message: any object with the buffer protocol. If this raises, nothing is delivered.
    #[pyo3(signature = (buf, *, timeout = None))]
    fn send(&self, buf: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<()> {
        let deadline = &mut deadline(buf.py(), timeout)?;
        self.send_one(buf.py(), Message::new(buf)?, deadline)
    }

    /// Send several buffers as one message.
    #[pyo3(signature = (bufs, *, timeout = None))]
    fn send_parts(&self, bufs: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<()> {
        let py = bufs.py();
        let (core, deadline) = (self.core(py)?, &mut deadline(py, timeout)?);
        let parts = bufs.try_iter()?.map(|part| Message::new(&part?)).collect::<PyResult<Vec<_>>>()?;
        let slices: Vec<_> = parts.iter().map(Message::bytes).collect();
        if core.try_send(&slices) {
            return Ok(());
        }
        let buffer = Parts::new(parts)?;
        self.call(py, deadline, |core| core.send(Driver::Thread, buffer)).map(drop)
    }

    /// Send each buffer as a message. Any exception's `sent` says how many went.
    #[pyo3(signature = (bufs, *, timeout = None))]
    fn send_many(&self, bufs: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<()> {
        let mut sent = 0;
        self.send_each(bufs, timeout, &mut sent).inspect_err(|error| {
            // An exception that takes no attributes is still the one to raise.
            error.value(bufs.py()).setattr("sent", sent).ok();
        })
    }

    /// Start to send one message, and return its `Transfer` at once. The buffer belongs to that until it is done.
    fn isend(this: &Bound<'_, Self>, buf: &Bound<'_, PyAny>) -> PyResult<Transfer> {
        let (py, message) = (this.py(), Message::new(buf)?);
        if this.get().core(py)?.try_send(&[message.bytes()]) {
            return Ok(Transfer::finished(this, py.None()));
        }
        let buffer = Box::new(message.export()?);
        Ok(Transfer::running(this, this.get().start(py, |core| core.send(Driver::Progress, buffer))?))
    }

    /// Start to receive the next message, and return its `Transfer` at once.
    fn irecv(this: &Bound<'_, Self>) -> PyResult<Transfer> {
        let py = this.py();
        Ok(match Self::try_receive(py, this.get().core(py)?, false) {
            Some(message) => Transfer::finished(this, message.unbind()),
            None => Transfer::running(this, this.get().start(py, |core| core.receive(Driver::Progress))?),
        })
    }

    /// Start to receive the next message into a writable buffer, and return its `Transfer` at once.
    fn irecv_into(this: &Bound<'_, Self>, buf: &Bound<'_, PyAny>) -> PyResult<Transfer> {
        let (py, mut view) = (this.py(), View::writable(buf)?);
        let mut target = Given(view.space(), 0);
        if this.get().core(py)?.try_receive(&mut target, 1, false) == 1 {
            return Ok(Transfer::finished(this, target.1.into_py_any(py)?));
        }
        let buffer = Box::new(Export::new(view));
        Ok(Transfer::running(this, this.get().start(py, |core| core.receive_into(Driver::Progress, buffer))?))
    }

    /// Wait until the peer's library holds everything sent or started so far.
    #[pyo3(signature = (*, timeout = None))]
    fn flush(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        self.call(py, &mut deadline(py, timeout)?, |core| Ok(core.flush())).map(drop)
    }

    /// Receive the next message. If this raises, nothing is lost.
    #[pyo3(signature = (*, timeout = None))]
    fn recv<'py>(&self, py: Python<'py>, timeout: Option<f64>) -> PyResult<Bound<'py, PyAny>> {
        self.receive(py, deadline(py, timeout)?)
    }

    /// Receive the next message into the start of a writable buffer, and return its length.
    #[pyo3(signature = (buf, *, timeout = None))]
    fn recv_into(&self, buf: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<usize> {
        let py = buf.py();
        let (core, deadline) = (self.core(py)?, &mut deadline(py, timeout)?);
        let mut view = View::writable(buf)?;
        let mut target = Given(view.space(), 0);
        if core.try_receive(&mut target, 1, deadline.may_block()) == 1 {
            return Ok(target.1);
        }
        self.call(py, deadline, |core| core.receive_into(Driver::Thread, Box::new(Export::new(view))))?
            .extract()
    }

    /// Wait for one message, and return it with those that are ready after it, up to `limit` in all.
    #[pyo3(signature = (limit, *, timeout = None))]
    fn recv_many<'py>(
        &self,
        py: Python<'py>,
        limit: isize,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyList>> {
        if limit < 1 {
            return Err(config_error(py, format!("limit={limit} is not valid: use at least 1")));
        }
        let first = self.receive(py, deadline(py, timeout)?)?;
        let mut all = Fresh(py, Vec::with_capacity((limit as usize).min(1024)));
        all.1.push(first);
        self.core(py)?.try_receive(&mut all, limit as usize - 1, false);
        PyList::new(py, all.1)
    }

    /// Wait for the next message to begin, and return its length. The message stays queued.
    #[pyo3(signature = (*, timeout = None))]
    fn next_size(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<usize> {
        let (core, deadline) = (self.core(py)?, &mut deadline(py, timeout)?);
        core.try_next_size()
            .map_or_else(|| self.call(py, deadline, |core| core.next_size(Driver::Thread))?.extract(), Ok)
    }

    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        match self.receive(py, Deadline::never()) {
            Err(error) if error.matches(py, py.import("burstwire.errors")?.getattr("Closed")?)? => Ok(None),
            result => result.map(Some),
        }
    }

    /// End sending. The peer reads what was sent and then gets `Closed`; receiving goes on.
    fn shutdown(&self, py: Python<'_>) -> PyResult<()> {
        let core = self.core(py)?;
        py.detach(|| core.shutdown()).map_err(|error| self.error(py, &error))
    }

    /// Close, waiting until the peer's library holds what was sent or started. An exception's `unconfirmed` says how
    /// many bytes it may lack.
    #[pyo3(signature = (*, timeout = None))]
    fn close(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let deadline = &mut deadline(py, timeout)?;
        let closing = self.core.get().ok().and_then(|core| py.detach(|| core.close()));
        closing.map_or(Ok(()), |closing| self.finish(py, &closing, deadline).map(drop))
    }

    /// Close at once, discarding what has not left yet. The peer gets `PeerLost`.
    fn abort(&self, py: Python<'_>) {
        if let Ok(core) = self.core.get() {
            py.detach(|| core.abort());
            release(core.returns());
        }
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (kind, _value, _traceback, /))]
    fn __exit__(
        &self,
        kind: &Bound<'_, PyAny>,
        _value: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        if !kind.is_none() {
            self.abort(kind.py());
        }
        self.close(kind.py(), None)
    }

    /// A descriptor that is readable for as long as `recv` would return or raise at once.
    fn fileno(&self, py: Python<'_>) -> PyResult<i32> {
        let core = self.core(py)?;
        if core.is_closed() {
            return Err(self.error(py, &Error::CLOSED));
        }
        self.fileno.get(py, &self.subject, |descriptor| core.show(descriptor, true))
    }

    /// Whether this end has been closed or aborted, or was inherited through `fork`.
    #[getter]
    fn closed(&self) -> bool {
        self.core.get().map_or(true, |core| core.is_closed())
    }

    /// "shm", "udp" or "verbs".
    #[getter]
    fn transport(&self) -> &Py<PyString> {
        &self.details.transport
    }

    /// The size of the datagrams in use, or None on shared memory.
    #[getter]
    fn mtu(&self, py: Python<'_>) -> PyResult<Option<usize>> {
        Ok(self.core(py)?.mtu())
    }

    /// The address of the peer's endpoint.
    #[getter]
    fn peer(&self) -> &Py<PyString> {
        &self.details.peer
    }

    /// The address of this end's endpoint.
    #[getter]
    fn local_address(&self) -> &Py<PyString> {
        &self.details.local_address
    }

    /// What the peer sent with its half of the handshake.
    #[getter]
    fn private_data(&self) -> &Py<PyBytes> {
        &self.details.private_data
    }

    /// Each parameter in force on this connection, as an attribute.
    #[getter]
    fn limits(&self) -> &Py<PyAny> {
        &self.details.limits
    }

    /// Counters by name, and under "passed_over" why each better transport was not taken.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let stats = PyDict::new(py);
        self.core(py)?.counters().into_iter().try_for_each(|(name, value)| stats.set_item(name, value))?;
        stats.set_item("passed_over", PyDict::from_sequence(self.details.passed_over.bind(py))?)?;
        Ok(stats)
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        let state = if self.closed() { ", closed" } else { "" };
        format!(
            "<burstwire.Connection to {} over {}{state}>",
            self.details.peer.bind(py),
            self.details.transport.bind(py)
        )
    }
}
