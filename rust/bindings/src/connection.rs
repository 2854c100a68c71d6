//! `burstwire.Connection`. A call that is ready keeps the interpreter; one that must wait or copy much releases it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};

use burstwire_core::buffer::SendBuffer;
use burstwire_core::frames::Content;
use burstwire_core::operation::{Driver, Operation};
use burstwire_core::selector::Selectable;
use burstwire_core::sys::fork::Local;
use burstwire_core::sys::time::{MILLISECOND, NEVER};
use burstwire_core::wake::wait::Deadline;
use burstwire_core::{Error, Supply, connection as core};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString};

use crate::arguments::{Limit, Seconds};
use crate::blocking::{block, deadline, give_way};
use crate::buffers::{Blank, Export, Fresh, Given, Message, Unfilled, View};
use crate::descriptor::Fileno;
use crate::errors::{class, has_failed, is_exiting, named, own, to_exception};
use crate::frames::{self, Packed};
use crate::green::{self, Hub};
use crate::objects::{call, int, list, text};
use crate::returns::{Spare, release, to_object};
use crate::transfer::Transfer;
use crate::{batches, parts, pickling};

/// A loop in C, such as `list(connection)`, runs no bytecode. So one in this many of its receives gives way.
const GIVE_WAY_EVERY: u8 = 16;
/// A close stops waiting for the peer's last word after a while, which no event announces.
const CLOSE_RECHECK: u64 = 50 * MILLISECOND;

/// What the connection manager knows about a connection.
pub struct Details {
    pub peer: Py<PyString>,
    local_address: Py<PyString>,
    pub transport: Py<PyString>,
    encrypted: bool,
    has_proved_secret: bool,
    private_data: Py<PyBytes>,
    pub limits: Py<PyAny>,
    passed_over: Py<PyAny>,
}

impl FromPyObject<'_, '_> for Details {
    type Error = PyErr;

    fn extract(details: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (peer, local_address, transport, encrypted, has_proved_secret, private_data, limits, passed_over) =
            details.extract()?;
        Ok(Self {
            peer,
            local_address,
            transport,
            encrypted,
            has_proved_secret,
            private_data,
            limits,
            passed_over,
        })
    }
}

/// Reliable, ordered messages to and from one peer. It comes from `connect` or `Listener.accept`.
///
/// Each message arrives once, whole and in order. `for message in connection` receives until the peer ends
/// its stream. Leaving a `with` block closes the connection, or aborts it after an exception.
///
/// A `timeout` is in seconds: None waits for ever, and 0 never waits. Threads may share a connection, and
/// calls in one direction take effect in the order in which they began. Once it is closed, or in a forked
/// child, sending and receiving raise `ValueError`.
#[pyclass(frozen, weakref, module = "burstwire")]
pub struct Connection {
    pub core: Local<Arc<core::Connection>>,
    details: Details,
    pub subject: Arc<str>,
    fileno: Fileno,
    /// Counts towards `GIVE_WAY_EVERY`.
    receives: AtomicU8,
    /// A mesh has taken it over.
    is_given_away: AtomicBool,
}

impl Connection {
    pub fn new(core: Arc<core::Connection>, details: Details) -> Self {
        let (subject, fileno, receives) = (core.name.clone(), Fileno::new(), 0.into());
        Self { core: Local::new(core), details, subject, fileno, receives, is_given_away: false.into() }
    }

    #[inline]
    pub fn core(&self, py: Python<'_>) -> PyResult<&Arc<core::Connection>> {
        own(py, &self.core, &self.subject)
    }

    /// From now on, dropping this object closes nothing.
    pub fn give_away(&self, py: Python<'_>) -> PyResult<&Arc<core::Connection>> {
        self.is_given_away.store(true, Relaxed);
        self.core(py)
    }

    pub fn error(&self, py: Python<'_>, error: &Error) -> PyErr {
        to_exception(py, error, &self.subject)
    }

    /// One of `limits` that is a number of bytes.
    pub fn limit(&self, py: Python<'_>, name: &str) -> PyResult<u64> {
        self.details.limits.bind(py).getattr(text(py, name)?)?.extract()
    }

    /// Runs an operation until it is done, and lets go of its buffers. It looks at least every `recheck`.
    fn finish<'py>(
        &self,
        py: Python<'py>,
        operation: &Local<Operation>,
        deadline: &mut Deadline,
        recheck: u64,
        spare: Option<Spare>,
    ) -> PyResult<Bound<'py, PyAny>> {
        loop {
            let result = if let Some(hub) = Hub::for_wait(py, deadline)? {
                green::run(&hub, operation, deadline, recheck, &self.subject)
            } else {
                let operation = own(py, operation, &self.subject)?;
                block(py, deadline, &self.subject, |wait| operation.run(wait))
            };
            let operation = own(py, operation, &self.subject)?;
            release(operation.connection().returns());
            let len = match result? {
                Supply::Ready(mut outcome) => return to_object(py, &mut outcome, spare),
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

    /// Starts the operation of a blocking call. A greenlet that waits lives on in a forked child, hence `Local`.
    fn begin(
        &self,
        py: Python<'_>,
        start: impl FnOnce(&Arc<core::Connection>, Driver) -> burstwire_core::Result<Operation>,
    ) -> PyResult<Local<Operation>> {
        // A wait looks for signals only once it has lasted a while, which none in a loop of short ones does.
        py.check_signals()?;
        let driver = if Hub::current(py)?.is_some() { Driver::Task } else { Driver::Thread };
        self.start(py, |core| start(core, driver)).map(Local::new)
    }

    #[inline(never)]
    pub fn call<'py>(
        &self,
        py: Python<'py>,
        deadline: &mut Deadline,
        start: impl FnOnce(&Arc<core::Connection>, Driver) -> burstwire_core::Result<Operation>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.finish(py, &self.begin(py, start)?, deadline, NEVER, None)
    }

    /// A place in the order of sends, which is kept until it is dropped.
    pub fn take_turn(&self, py: Python<'_>) -> PyResult<Local<Operation>> {
        self.begin(py, core::Connection::take_turn)
    }

    pub fn send_in_turn(
        &self,
        py: Python<'_>,
        turn: &Local<Operation>,
        buffer: Box<dyn SendBuffer>,
        deadline: &mut Deadline,
    ) -> PyResult<()> {
        own(py, turn, &self.subject)?.load(buffer);
        self.finish(py, turn, deadline, NEVER, None).map(drop)
    }

    #[inline]
    pub fn send_one(&self, py: Python<'_>, message: Message, deadline: &mut Deadline) -> PyResult<()> {
        if self.core(py)?.try_send(&[message.bytes()]) {
            return Ok(());
        }
        let buffer = Box::new(message.export()?);
        self.call(py, deadline, |core, driver| core.send(driver, buffer)).map(drop)
    }

    fn send_packed(&self, py: Python<'_>, packed: Packed, deadline: &mut Deadline) -> PyResult<()> {
        if packed.try_send(self.core(py)?) {
            return Ok(());
        }
        let buffer = packed.into_buffer(py)?;
        self.call(py, deadline, |core, driver| core.send(driver, buffer)).map(drop)
    }

    fn isend_packed<'py>(this: &Bound<'py, Self>, packed: Packed) -> PyResult<Bound<'py, Transfer>> {
        let (py, transfer) = (this.py(), Transfer::new(this)?);
        if packed.try_send(this.get().core(py)?) {
            return Ok(Transfer::finished(transfer, py.None()));
        }
        let buffer = packed.into_buffer(py)?;
        Transfer::started(transfer, |core| core.send(Driver::Progress, buffer))
    }

    /// Unpickling runs whatever the peer wants, so an object is taken only from one that is trusted.
    #[inline]
    pub fn core_for(&self, py: Python<'_>, content: Content) -> PyResult<&Arc<core::Connection>> {
        let core = self.core(py)?;
        if content == Content::Frames || self._is_trusted() {
            return Ok(core);
        }
        let message = format!(
            "{}: recv_object unpickles only from a peer that has proved a secret, or that is the same user on shared \
             memory; give both ends the same `secret` or BURSTWIRE_SECRET",
            self.subject
        );
        Err(named(py, "AuthError", message, None))
    }

    fn receive_frames<'py>(
        &self,
        py: Python<'py>,
        content: Content,
        mut deadline: Deadline,
    ) -> PyResult<Bound<'py, PyAny>> {
        match frames::try_receive(self.core_for(py, content)?, content, deadline.may_block()) {
            Some(message) => frames::unpack(py, content, message),
            None => self.call(py, &mut deadline, |core, driver| core.receive_frames(driver, content)),
        }
    }

    #[inline]
    fn give_way_at_times(&self, py: Python<'_>) -> PyResult<()> {
        let count = self.receives.load(Relaxed).wrapping_add(1);
        self.receives.store(count, Relaxed);
        if count.is_multiple_of(GIVE_WAY_EVERY) { give_way(py) } else { Ok(()) }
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
            None => self.call(py, &mut deadline, core::Connection::receive),
        }
    }
}

/// A connection that nobody can use any more closes in the background.
impl Drop for Connection {
    fn drop(&mut self) {
        if let Some(core) = self.core.get().ok().filter(|_| !self.is_given_away.load(Relaxed)) {
            core.close();
            self.fileno.made().inspect(|descriptor| core.show(descriptor, false));
        }
    }
}

#[pymethods]
impl Connection {
    /// Send `buf` as one message.
    ///
    /// `buf` is anything with the buffer protocol, or an array or tensor on the CPU. Only its bytes travel:
    /// to keep a dtype and a shape, use `send_object`. The call waits while the peer has too much unread, and
    /// `buf` may be reused once it returns.
    ///
    /// Raises `Timeout` after `timeout` seconds, `BrokenPipe` if the peer has closed, `PeerLost` if it has
    /// died, and `MessageTooLarge` above `max_message_size`. If it raises, nothing is delivered.
    #[pyo3(signature = (buf, *, timeout = None))]
    fn send(&self, buf: &Bound<'_, PyAny>, timeout: Option<Seconds>) -> PyResult<()> {
        let deadline = &mut deadline(timeout);
        self.send_one(buf.py(), Message::new(buf)?, deadline)
    }

    /// Send the buffers of `bufs` as one message, without joining them first.
    ///
    /// The peer receives their bytes end to end. It waits and raises as `send` does.
    #[pyo3(signature = (bufs, *, timeout = None))]
    fn send_parts(&self, bufs: &Bound<'_, PyAny>, timeout: Option<Seconds>) -> PyResult<()> {
        parts::send(self, bufs, &mut deadline(timeout))
    }

    /// Send each buffer of `bufs` as a message of its own, faster than a loop of `send` would.
    ///
    /// `timeout` is for the whole call. It raises as `send` does, and the exception's `sent` attribute is the
    /// number of messages that went. No other call's message comes between those of a list or a tuple.
    #[pyo3(signature = (bufs, *, timeout = None))]
    fn send_many(&self, bufs: &Bound<'_, PyAny>, timeout: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let (py, mut sent) = (bufs.py(), 0);
        let timeout = timeout.map(|timeout| timeout.extract()).transpose();
        timeout.and_then(|timeout| batches::send(self, bufs, deadline(timeout), &mut sent)).inspect_err(
            |error| {
                // An exception that takes no attributes is still the one to raise.
                text(py, "sent").and_then(|name| error.value(py).setattr(name, int(py, sent as u64)?)).ok();
            },
        )
    }

    /// Send the buffers of `bufs` as one message that keeps their bounds.
    ///
    /// The peer gets them as a list from `recv_frames`. It waits and raises as `send` does.
    #[pyo3(signature = (bufs, *, timeout = None))]
    fn send_frames(&self, bufs: &Bound<'_, PyAny>, timeout: Option<Seconds>) -> PyResult<()> {
        self.send_packed(bufs.py(), Packed::frames(bufs)?, &mut deadline(timeout))
    }

    /// Pickle `obj` and send it as one message, which the peer takes with `recv_object`.
    ///
    /// NumPy arrays and torch tensors within it travel beside the pickle, and are not copied into it. It
    /// waits and raises as `send` does, and also raises whatever pickling does.
    #[pyo3(signature = (obj, *, timeout = None))]
    fn send_object(&self, obj: &Bound<'_, PyAny>, timeout: Option<Seconds>) -> PyResult<()> {
        self.send_packed(obj.py(), pickling::dump(obj)?, &mut deadline(timeout))
    }

    /// Start `send_frames`, and return its `Transfer` at once.
    ///
    /// Do not change the buffers until the transfer is done.
    fn isend_frames<'py>(
        this: &Bound<'py, Self>,
        bufs: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, Transfer>> {
        Self::isend_packed(this, Packed::frames(bufs)?)
    }

    /// Pickle `obj`, start to send it as `send_object` does, and return the `Transfer` at once.
    ///
    /// Do not change the object's arrays and tensors until the transfer is done.
    fn isend_object<'py>(this: &Bound<'py, Self>, obj: &Bound<'py, PyAny>) -> PyResult<Bound<'py, Transfer>> {
        Self::isend_packed(this, pickling::dump(obj)?)
    }

    /// Start `send`, and return its `Transfer` at once.
    ///
    /// The message moves in the background, whether or not anything waits for it. Do not change `buf` until
    /// the transfer is done.
    fn isend<'py>(this: &Bound<'py, Self>, buf: &Bound<'py, PyAny>) -> PyResult<Bound<'py, Transfer>> {
        let (py, message, transfer) = (this.py(), Message::new(buf)?, Transfer::new(this)?);
        if this.get().core(py)?.try_send(&[message.bytes()]) {
            return Ok(Transfer::finished(transfer, py.None()));
        }
        let buffer = Box::new(message.export()?);
        Transfer::started(transfer, |core| core.send(Driver::Progress, buffer))
    }

    /// Start `recv`, and return its `Transfer` at once. The transfer's result is the message, as `bytes`.
    fn irecv<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, Transfer>> {
        let (py, transfer) = (this.py(), Transfer::new(this)?);
        match Self::try_receive(py, this.get().core(py)?, false) {
            Some(message) => Ok(Transfer::finished(transfer, message.unbind())),
            None => Transfer::started(transfer, |core| core.receive(Driver::Progress)),
        }
    }

    /// Start `recv_into`, and return its `Transfer` at once.
    ///
    /// The transfer's result is the length of the message. Do not use `buf` until the transfer is done.
    fn irecv_into<'py>(this: &Bound<'py, Self>, buf: &Bound<'py, PyAny>) -> PyResult<Bound<'py, Transfer>> {
        let (py, mut view, transfer) = (this.py(), View::writable(buf)?, Transfer::new(this)?);
        let mut target = Given::new(py, &mut view);
        this.get().core(py)?.try_receive(&mut target, 1, false);
        if let Some(len) = target.len {
            return Ok(Transfer::finished(transfer, len.unbind()));
        }
        let buffer = Box::new(Export::new(view));
        Transfer::started(transfer, |core| core.receive_into(Driver::Progress, buffer))
    }

    /// Wait until burstwire in the peer's process holds everything that was sent or started.
    ///
    /// The peer's program may not have read it yet. Raises `Timeout`, `BrokenPipe` or `PeerLost`, whose
    /// `unconfirmed` attribute is the number of bytes that the peer may lack. With no `timeout`, it gives up
    /// once the peer has confirmed nothing for `peer_timeout`.
    #[pyo3(signature = (*, timeout = None))]
    fn flush(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<()> {
        self.call(py, &mut deadline(timeout), |core, _| Ok(core.flush())).map(drop)
    }

    /// Wait for the next message, and return it as `bytes`.
    ///
    /// Raises `Timeout` after `timeout` seconds, and then no message is lost. Once all that arrived has been
    /// read, it raises `Closed` if the peer has ended its stream, and `PeerLost` if the peer has died or
    /// aborted.
    #[pyo3(signature = (*, timeout = None))]
    fn recv<'py>(&self, py: Python<'py>, timeout: Option<Seconds>) -> PyResult<Bound<'py, PyAny>> {
        self.receive(py, deadline(timeout))
    }

    /// Receive the next message into the start of `buf`, and return its length in bytes.
    ///
    /// `buf` is a writable, C-contiguous buffer, array or CPU tensor. If the message does not fit, it stays
    /// queued, and `BufferTooSmall` gives its length as `needed`. Otherwise it waits and raises as `recv`
    /// does.
    #[pyo3(signature = (buf, *, timeout = None))]
    fn recv_into<'py>(
        &self,
        buf: &Bound<'py, PyAny>,
        timeout: Option<Seconds>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, deadline, mut view) = (buf.py(), &mut deadline(timeout), View::writable(buf)?);
        let mut target = Given::new(py, &mut view);
        self.core(py)?.try_receive(&mut target, 1, deadline.may_block());
        if let Some(len) = target.len {
            return Ok(len);
        }
        let (buffer, spare) = (Box::new(Export::new(view)), Spare::new(py)?);
        let operation = self.begin(py, |core, driver| core.receive_into(driver, buffer))?;
        self.finish(py, &operation, deadline, NEVER, Some(spare))
    }

    /// Receive what `send_frames` sent, as a list of writable `memoryview`s that are aligned to 64 bytes.
    ///
    /// A message of another kind raises `ValueError`, and stays queued. Otherwise it waits and raises as
    /// `recv` does.
    #[pyo3(signature = (*, timeout = None))]
    fn recv_frames<'py>(&self, py: Python<'py>, timeout: Option<Seconds>) -> PyResult<Bound<'py, PyAny>> {
        self.receive_frames(py, Content::Frames, deadline(timeout))
    }

    /// Receive what `send_object` sent, and return the unpickled object.
    ///
    /// Unpickling can run any code. So this raises `AuthError` unless the peer has proved the `secret`, or is
    /// the same user on shared memory. A message of another kind raises `ValueError`. In both cases the
    /// message stays queued. Otherwise it waits and raises as `recv` does.
    #[pyo3(signature = (*, timeout = None))]
    fn recv_object<'py>(&self, py: Python<'py>, timeout: Option<Seconds>) -> PyResult<Bound<'py, PyAny>> {
        self.receive_frames(py, Content::Object, deadline(timeout))
    }

    /// Wait for one message, and return a list of it and the short ones that are ready behind it.
    ///
    /// The list has from 1 to `limit` `bytes` objects. It waits and raises as `recv` does. If the connection
    /// fails after some messages were collected, this call returns them and the next one raises.
    #[pyo3(signature = (limit, *, timeout = None))]
    fn recv_many<'py>(
        &self,
        py: Python<'py>,
        limit: Limit,
        timeout: Option<Seconds>,
    ) -> PyResult<Bound<'py, PyList>> {
        self.give_way_at_times(py)?;
        // The list has a place for the first message before that is taken.
        let messages = list(py, [Ok(py.None().into_bound(py))])?;
        messages.set_item(0, self.receive(py, deadline(timeout))?)?;
        batches::receive_ready(self.core(py)?, &messages, limit);
        Ok(messages)
    }

    /// Wait for the next message, and return its length in bytes. The message stays queued.
    ///
    /// It raises as `recv` does. The sender can still withdraw a message longer than `window`, so trust the
    /// length that the receive returns.
    #[pyo3(signature = (*, timeout = None))]
    fn next_size<'py>(&self, py: Python<'py>, timeout: Option<Seconds>) -> PyResult<Bound<'py, PyAny>> {
        match self.core(py)?.try_next_size() {
            Some(size) => int(py, size as u64),
            None => self.call(py, &mut deadline(timeout), core::Connection::next_size),
        }
    }

    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.give_way_at_times(py)?;
        match self.receive(py, Deadline::never()) {
            Err(error) if error.matches(py, class(py, "Closed")?)? => Ok(None),
            result => result.map(Some),
        }
    }

    /// End sending, and go on receiving.
    ///
    /// The peer reads what was sent or started, and then gets `Closed`. Later sends raise `BrokenPipe`.
    fn shutdown(&self, py: Python<'_>) -> PyResult<()> {
        let core = self.core(py)?;
        py.detach(|| core.shutdown()).map_err(|error| self.error(py, &error))
    }

    /// Close the connection, and wait until the peer's process holds what was sent or started.
    ///
    /// The peer reads that, and then gets `Closed`. If the delivery is not confirmed, this raises as `flush`
    /// does, and the connection is closed all the same. Closing again does nothing.
    #[pyo3(signature = (*, timeout = None))]
    fn close(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<()> {
        let closing = self.core.get().ok().and_then(|core| py.detach(|| core.close()));
        let Some(closing) = closing.map(Local::new) else { return Ok(()) };
        self.finish(py, &closing, &mut deadline(timeout), CLOSE_RECHECK, None).map(drop)
    }

    /// Close without waiting. What was sent or started is delivered in the background, and a loss is only
    /// logged.
    fn close_nowait(&self, py: Python<'_>) {
        if let Ok(core) = self.core.get() {
            py.detach(|| drop(core.close()));
            release(core.returns());
        }
    }

    /// As `close_nowait`, with no warning if the peer has gone first.
    fn _close_quietly(&self, py: Python<'_>) {
        if let Ok(core) = self.core.get() {
            py.detach(|| core.close_quietly());
            release(core.returns());
        }
    }

    /// Return whether every message has been read and no more can come. It is False during a receive.
    fn at_eof(&self) -> bool {
        self.core.get().map_or(true, |core| core.has_ended())
    }

    /// Close at once, and discard what has not left yet. The peer gets `PeerLost`.
    fn abort(&self, py: Python<'_>) {
        // The exit is delivering, and a thread that it has ended must not undo that on its way out.
        if let Some(core) = self.core.get().ok().filter(|_| !is_exiting()) {
            py.detach(|| core.abort());
            release(core.returns());
        }
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (kind, value, _traceback, /))]
    fn __exit__(
        &self,
        kind: &Bound<'_, PyAny>,
        value: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        if has_failed(kind, value)? {
            self.abort(kind.py());
            return Ok(());
        }
        self.close(kind.py(), None)
    }

    /// Return a descriptor that is readable for as long as `recv` would return or raise at once.
    ///
    /// It is for `select`, `poll` and event loops. Do not read or close it.
    fn fileno<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let core = self.core(py)?;
        if core.is_closed() {
            return Err(self.error(py, &Error::CLOSED));
        }
        int(py, self.fileno.get(py, &self.subject, |descriptor| core.show(descriptor, true))? as u64)
    }

    /// Whether this end has been closed or aborted, or was inherited through `fork`.
    #[getter]
    fn closed(&self) -> bool {
        self.core.get().map_or(true, |core| core.is_closed())
    }

    /// What carries the messages: "shm" (shared memory), "udp", "tcp" or "verbs" (RDMA).
    #[getter]
    fn transport(&self) -> &Py<PyString> {
        &self.details.transport
    }

    /// Whether its objects are unpickled.
    #[getter(_is_trusted)]
    fn _is_trusted(&self) -> bool {
        self.details.has_proved_secret || self.core.get().is_ok_and(|core| core.is_with_same_user())
    }

    /// Whether the messages are encrypted. On shared memory they never are.
    #[getter]
    fn encrypted(&self) -> bool {
        self.details.encrypted
    }

    /// The size in bytes of the datagrams in use, or None on shared memory and TCP.
    #[getter]
    fn mtu<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.core(py)?.mtu().map(|mtu| int(py, mtu as u64)).transpose()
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

    /// The `bytes` that the peer sent in the handshake: a client's `private_data`, or `on_request`'s result.
    #[getter]
    fn private_data(&self) -> &Py<PyBytes> {
        &self.details.private_data
    }

    /// The parameters in force, as agreed with the peer: a `burstwire.params.Limits`.
    #[getter]
    fn limits(&self) -> &Py<PyAny> {
        &self.details.limits
    }

    /// Return a dict of counters by name, such as "messages_sent" and "bytes_received".
    ///
    /// Its entry "passed_over" says why each better transport was not taken.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let dict = py.get_type::<PyDict>();
        let stats = dict.call0()?.cast_into::<PyDict>()?;
        for (name, value) in self.core(py)?.counters() {
            stats.set_item(text(py, name)?, int(py, value)?)?;
        }
        stats.set_item(text(py, "passed_over")?, call(&dict, self.details.passed_over.bind(py))?)?;
        Ok(stats)
    }

    fn __repr__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyString>> {
        let state = if self.closed() { ", closed" } else { "" };
        let (peer, transport) = (self.details.peer.bind(py), self.details.transport.bind(py));
        text(py, &format!("<burstwire.Connection to {peer} over {transport}{state}>"))
    }
}
