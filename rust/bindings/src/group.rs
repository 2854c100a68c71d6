//! The calls of `burstwire.Group`. Its Python subclass adds the ways to make one.
#![allow(unsafe_code)]

use std::sync::Arc;

use burstwire_core::sys::fork::Local;
use burstwire_core::sys::time::NEVER;
use burstwire_core::wake::wait::{Deadline, Wait};
use burstwire_group::{self as core, Arguments, Buffer, Call, Error, Kept, Kind, Op, Span, Task};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::arguments::{Seconds, Tried};
use crate::blocking::{block, deadline, nanoseconds};
use crate::buffers::{Export, Message, View};
use crate::errors::{named, own, to_exception};
use crate::green::{self, Hub};
use crate::mesh::Membership;
use crate::objects::{exception, int, list, text};
use crate::returns::release;
use crate::transfer::Transfer;

type Returned<'py> = PyResult<Bound<'py, PyAny>>;
/// A collective counts as called even if it raises for its timeout or its root.
type Timeout = Option<Tried<Seconds>>;
type Given<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// A subgroup has rank numbers of its own, so a loss also gives those by which the user knows the processes.
#[cold]
pub fn error_in(py: Python<'_>, group: &core::Group, mut error: Error) -> PyErr {
    let members = group.members();
    if let Error::Lost { ranks, text } = &mut error
        && ranks.iter().any(|&rank| usize::from(members[rank]) != rank)
    {
        let first: Vec<_> = ranks.iter().map(|&rank| members[rank].to_string()).collect();
        *text += &format!(" (numbered {} in the first group)", first.join(", "));
    }
    group_error(py, &format!("rank {} of {}", group.rank(), members.len()), &error)
}

#[cold]
pub fn group_error(py: Python<'_>, subject: &str, error: &Error) -> PyErr {
    match error {
        Error::Core(error) => to_exception(py, error, subject),
        Error::Value(why) => exception::<PyValueError>(py, &format!("{subject}: {why}")),
        Error::Timeout(why) => named(py, "Timeout", format!("{subject}: {why}"), None),
        Error::Lost { ranks, text: why } => {
            let lost = to_exception(py, &burstwire_core::Error::lost(why), subject);
            let ranks = list(py, ranks.iter().map(|&rank| int(py, rank as u64)));
            ranks.and_then(|ranks| lost.value(py).setattr(text(py, "ranks")?, ranks)).err().unwrap_or(lost)
        }
    }
}

/// What a task that is done returns or raises.
pub fn result_of<'py>(py: Python<'py>, task: &Task) -> Returned<'py> {
    release(&task.group().mesh().returns);
    match task.result().map_err(|error| error_in(py, task.group(), error))? {
        core::Outcome::Nothing => Ok(py.None().into_bound(py)),
        core::Outcome::Received { len, rank } => {
            Ok((int(py, len as u64)?, int(py, rank as u64)?).into_pyobject(py)?.into_any())
        }
        core::Outcome::Shrunk(group) => Ok(Bound::new(py, Membership::new(group))?.into_any()),
    }
}

/// Waits for a task, which goes on if the wait ends first. The inner error is then the deadline's.
pub fn wait_for(
    py: Python<'_>,
    task: &Local<Task>,
    deadline: &mut Deadline,
) -> PyResult<burstwire_core::Result<()>> {
    let own_task = own(py, task, "group")?;
    if own_task.is_done() {
        return Ok(Ok(()));
    }
    if let Some(hub) = Hub::for_wait(py, deadline)? {
        own_task.group().mesh().leave_to_thread();
        let is_done = || own(py, task, "group").map(Task::is_done);
        let is_done = green::until(&hub, Some(own_task.watchable()), deadline, "group", is_done)?;
        return Ok(is_done.then_some(()).ok_or(burstwire_core::Error::Timeout));
    }
    block(py, deadline, "group", |wait| until_interrupted(own_task.wait(wait)))
}

/// Passes only an interrupt on to `block`, which has its exception.
fn until_interrupted<T>(
    result: burstwire_core::Result<T>,
) -> burstwire_core::Result<burstwire_core::Result<T>> {
    match result {
        Err(burstwire_core::Error::Interrupted) => Err(burstwire_core::Error::Interrupted),
        result => Ok(result),
    }
}

/// The rest of a blocking call. Nothing uses its buffers once this has returned.
fn finish<'py>(py: Python<'py>, task: Task, mut deadline: Deadline) -> Returned<'py> {
    let task = Local::new(task);
    let waited = wait_for(py, &task, &mut deadline);
    let task = own(py, &task, "group")?;
    if !matches!(waited, Ok(Ok(()))) {
        let cause =
            if waited.is_ok() { burstwire_core::Error::Timeout } else { burstwire_core::Error::Interrupted };
        py.detach(|| task.give_up(cause));
    }
    waited.and_then(|_| result_of(py, task))
}

/// The buffers of one call.
#[derive(Default)]
struct Views<'py>([Option<View<'py>>; 2]);

impl<'py> Views<'py> {
    #[inline]
    fn add(&mut self, index: usize, object: &Bound<'py, PyAny>, is_written: bool) -> PyResult<Buffer> {
        let (view, dtype, counts) = crate::dtypes::describe(object, is_written)?;
        // SAFETY: a blocking call keeps the view until it is over, and a transfer is given it to keep.
        let span = unsafe { Span::new(self.0[index].insert(view).memory()) };
        Ok(Buffer { span, dtype, counts })
    }

    fn into_kept(self) -> Kept {
        Box::new(self.0.map(|view| view.map(Export::new)))
    }
}

/// The arguments of a collective, as Python gives them.
#[derive(Default)]
struct Request<'a, 'py> {
    out: Given<'a, 'py>,
    buf: Given<'a, 'py>,
    root: Option<Tried<i64>>,
    op: Given<'a, 'py>,
    splits: [Given<'a, 'py>; 2],
}

#[inline]
fn operation(py: Python<'_>, op: Given) -> PyResult<Op> {
    let Some(op) = op else { return Ok(Op::Sum) };
    let name = op.cast::<PyString>().ok().map(|name| name.to_str()).transpose()?;
    name.and_then(|name| Op::named(name).or_else(|| Op::named(&name.trim().to_lowercase()))).ok_or_else(
        || {
            exception::<PyValueError>(
                py,
                &format!("op={op:?} is not valid: use one of {}", Op::NAMES.join(", ")),
            )
        },
    )
}

#[pyclass(frozen, subclass, module = "burstwire._core")]
pub struct Group {
    core: Local<Arc<core::Group>>,
    /// Closes the group when it is dropped.
    _membership: Py<Membership>,
    /// This process's number in the group, from 0.
    #[pyo3(get)]
    rank: usize,
    /// The number of ranks.
    #[pyo3(get)]
    size: usize,
}

impl Group {
    #[inline]
    fn core(&self, py: Python<'_>) -> PyResult<&Arc<core::Group>> {
        own(py, &self.core, "group")
    }

    #[inline]
    fn prepare<'py>(
        &self,
        py: Python<'py>,
        kind: Kind,
        request: Request<'_, 'py>,
        views: &mut Views<'py>,
    ) -> PyResult<Call> {
        let Request { out, buf, root, op, splits } = request;
        let root = root.map_or(Ok(0), |root| root.0)?;
        let is_root = root == self.rank as i64;
        let (out, buf) = (
            out.filter(|_| is_root || kind != Kind::Gather),
            buf.filter(|_| is_root || kind != Kind::Scatter),
        );
        let is_in_place =
            kind == Kind::AllReduce || kind == if is_root { Kind::Reduce } else { Kind::Broadcast };
        let [out_splits, in_splits] = splits.map(|splits| splits.map(|splits| splits.extract()).transpose());
        let arguments = Arguments {
            out: out.map(|out| views.add(0, out, true)).transpose()?,
            buf: buf.map(|buf| views.add(1, buf, is_in_place)).transpose()?,
            root,
            op: operation(py, op)?,
            out_splits: out_splits?,
            in_splits: in_splits?,
        };
        Call::new(kind, arguments, self.rank, self.size).map_err(|why| {
            exception::<PyValueError>(
                py,
                &format!("rank {} of {}: {}: {why}", self.rank, self.size, kind.name()),
            )
        })
    }

    #[inline]
    fn collective<'py>(
        &self,
        py: Python<'py>,
        kind: Kind,
        request: Request<'_, 'py>,
        async_op: bool,
        timeout: Timeout,
    ) -> Returned<'py> {
        let (group, mut views) = (self.core(py)?, Views::default());
        let timeout = timeout.map(|timeout| timeout.0).transpose().inspect_err(|_| group.refuse())?;
        let call = self.prepare(py, kind, request, &mut views).inspect_err(|_| group.refuse())?;
        let (timeout, failed) =
            (timeout.map_or(NEVER, |seconds| nanoseconds(seconds.0)), |error| error_in(py, group, error));
        if async_op {
            return Transfer::of_group(py, || {
                group.start(call, timeout, Some(views.into_kept())).map_err(failed)
            });
        }
        if Hub::current(py)?.is_some() {
            return finish(py, group.start(call, timeout, None).map_err(failed)?, Deadline::never());
        }
        let run = |wait: &mut Wait| match group.run(call, timeout, wait) {
            Err(Error::Core(interrupt @ burstwire_core::Error::Interrupted)) => Err(interrupt),
            result => Ok(result),
        };
        block(py, &mut Deadline::never(), "group", run)?.map_err(failed).map(|()| py.None().into_bound(py))
    }

    /// Without a deadline, it gives the `Transfer`.
    fn tagged<'py>(
        &self,
        view: View<'py>,
        py: Python<'py>,
        deadline: Option<Deadline>,
        start: impl FnOnce(&Arc<core::Group>, Span, Option<Kept>) -> core::Result<Task>,
    ) -> Returned<'py> {
        // SAFETY: as in `Views::add`.
        let (group, span) = (self.core(py)?, unsafe { Span::new(view.memory()) });
        let failed = |error| error_in(py, group, error);
        match deadline {
            Some(deadline) => finish(py, start(group, span, None).map_err(failed)?, deadline),
            None => Transfer::of_group(py, || {
                let task = start(group, span, Some(Box::new(Export::new(view)))).map_err(failed)?;
                group.mesh().leave_to_thread();
                Ok(task)
            }),
        }
    }
}

#[pymethods]
impl Group {
    #[new]
    fn new(py: Python<'_>, membership: Py<Membership>) -> PyResult<Self> {
        let group = membership.get().core(py)?.clone();
        Ok(Self {
            rank: group.rank(),
            size: group.members().len(),
            core: Local::new(group),
            _membership: membership,
        })
    }

    /// Wait until every rank has called `barrier`. `Group` describes `async_op`, `timeout` and the errors.
    #[pyo3(signature = (*, async_op = false, timeout = None))]
    fn barrier<'py>(&self, py: Python<'py>, async_op: bool, timeout: Timeout) -> Returned<'py> {
        self.collective(py, Kind::Barrier, Request::default(), async_op, timeout)
    }

    /// Copy the `buf` of rank `src` into the `buf` of every other rank.
    ///
    /// All the buffers have the same length and dtype. `Group` describes `async_op`, `timeout` and the
    /// errors.
    #[pyo3(signature = (buf, src = Tried(Ok(0)), *, async_op = false, timeout = None))]
    #[pyo3(text_signature = "($self, buf, src=0, *, async_op=False, timeout=None)")]
    fn broadcast<'py>(
        &self,
        buf: &Bound<'py, PyAny>,
        src: Tried<i64>,
        async_op: bool,
        timeout: Timeout,
    ) -> Returned<'py> {
        let request = Request { buf: Some(buf), root: Some(src), ..Request::default() };
        self.collective(buf.py(), Kind::Broadcast, request, async_op, timeout)
    }

    /// Combine the ranks' buffers item by item, into the `buf` of rank `dst`.
    ///
    /// The other ranks' buffers stay as they are. `op` is as for `all_reduce`.
    #[pyo3(signature = (buf, dst = Tried(Ok(0)), op = None, *, async_op = false, timeout = None))]
    #[pyo3(text_signature = "($self, buf, dst=0, op='sum', *, async_op=False, timeout=None)")]
    fn reduce<'py>(
        &self,
        buf: &Bound<'py, PyAny>,
        dst: Tried<i64>,
        op: Given<'_, 'py>,
        async_op: bool,
        timeout: Timeout,
    ) -> Returned<'py> {
        let request = Request { buf: Some(buf), root: Some(dst), op, ..Request::default() };
        self.collective(buf.py(), Kind::Reduce, request, async_op, timeout)
    }

    /// Combine the ranks' buffers item by item, and write the result into every rank's `buf`.
    ///
    /// `op` is "sum", "avg", "prod", "min", "max", "band", "bor" or "bxor". One that makes no sense for the
    /// dtype, such as "avg" for integers, raises `ValueError`. Every rank gets the same bits. `Group`
    /// describes `async_op`, `timeout` and the other errors.
    #[pyo3(signature = (buf, op = None, *, async_op = false, timeout = None))]
    #[pyo3(text_signature = "($self, buf, op='sum', *, async_op=False, timeout=None)")]
    fn all_reduce<'py>(
        &self,
        buf: &Bound<'py, PyAny>,
        op: Given<'_, 'py>,
        async_op: bool,
        timeout: Timeout,
    ) -> Returned<'py> {
        self.collective(
            buf.py(),
            Kind::AllReduce,
            Request { buf: Some(buf), op, ..Request::default() },
            async_op,
            timeout,
        )
    }

    /// Fill every rank's `out` with the `buf` of each rank, in the order of the ranks.
    ///
    /// `out` is `size` times as long as `buf`, which may be this rank's own part of it.
    #[pyo3(signature = (out, buf, *, async_op = false, timeout = None))]
    fn all_gather<'py>(
        &self,
        out: &Bound<'py, PyAny>,
        buf: &Bound<'py, PyAny>,
        async_op: bool,
        timeout: Timeout,
    ) -> Returned<'py> {
        let request = Request { out: Some(out), buf: Some(buf), ..Request::default() };
        self.collective(buf.py(), Kind::AllGather, request, async_op, timeout)
    }

    /// Fill the `out` of rank `dst` with the `buf` of each rank, in the order of the ranks.
    ///
    /// `out` is `size` times as long as `buf`. The other ranks may pass None for it.
    #[pyo3(signature = (out, buf, dst = Tried(Ok(0)), *, async_op = false, timeout = None))]
    #[pyo3(text_signature = "($self, out, buf, dst=0, *, async_op=False, timeout=None)")]
    fn gather<'py>(
        &self,
        out: Given<'_, 'py>,
        buf: &Bound<'py, PyAny>,
        dst: Tried<i64>,
        async_op: bool,
        timeout: Timeout,
    ) -> Returned<'py> {
        let request = Request { out, buf: Some(buf), root: Some(dst), ..Request::default() };
        self.collective(buf.py(), Kind::Gather, request, async_op, timeout)
    }

    /// Cut the `buf` of rank `src` into `size` equal parts, and copy part `i` into the `out` of rank `i`.
    ///
    /// The other ranks may pass None for `buf`.
    #[pyo3(signature = (out, buf, src = Tried(Ok(0)), *, async_op = false, timeout = None))]
    #[pyo3(text_signature = "($self, out, buf, src=0, *, async_op=False, timeout=None)")]
    fn scatter<'py>(
        &self,
        out: &Bound<'py, PyAny>,
        buf: Given<'_, 'py>,
        src: Tried<i64>,
        async_op: bool,
        timeout: Timeout,
    ) -> Returned<'py> {
        let request = Request { out: Some(out), buf, root: Some(src), ..Request::default() };
        self.collective(out.py(), Kind::Scatter, request, async_op, timeout)
    }

    /// Combine the ranks' `buf` item by item, and copy part `i` of the result into the `out` of rank `i`.
    ///
    /// `buf` is `size` times as long as `out`. `op` is as for `all_reduce`.
    #[pyo3(signature = (out, buf, op = None, *, async_op = false, timeout = None))]
    #[pyo3(text_signature = "($self, out, buf, op='sum', *, async_op=False, timeout=None)")]
    fn reduce_scatter<'py>(
        &self,
        out: &Bound<'py, PyAny>,
        buf: &Bound<'py, PyAny>,
        op: Given<'_, 'py>,
        async_op: bool,
        timeout: Timeout,
    ) -> Returned<'py> {
        let request = Request { out: Some(out), buf: Some(buf), op, ..Request::default() };
        self.collective(buf.py(), Kind::ReduceScatter, request, async_op, timeout)
    }

    /// Send part `i` of `buf` to rank `i`, and fill part `i` of `out` with what rank `i` sends.
    ///
    /// The parts are equal by default. Otherwise `in_splits` lists the number of rows in each part of `buf`,
    /// and `out_splits` does so for `out`. The two buffers may not overlap.
    #[pyo3(signature = (out, buf, out_splits = None, in_splits = None, *, async_op = false, timeout = None))]
    fn all_to_all<'py>(
        &self,
        out: &Bound<'py, PyAny>,
        buf: &Bound<'py, PyAny>,
        out_splits: Given<'_, 'py>,
        in_splits: Given<'_, 'py>,
        async_op: bool,
        timeout: Timeout,
    ) -> Returned<'py> {
        let request =
            Request { out: Some(out), buf: Some(buf), splits: [out_splits, in_splits], ..Request::default() };
        self.collective(buf.py(), Kind::AllToAll, request, async_op, timeout)
    }

    /// Send the bytes of `buf` to rank `dst`, which takes them with `recv_into` and the same `tag`.
    ///
    /// A message of over 63 KiB waits for its receive, so use `isend` if both ranks send first. Raises
    /// `PeerLost` if `dst` has left, or any rank has died. Raises `Timeout` after `timeout` seconds, and then
    /// nothing is delivered.
    #[pyo3(signature = (buf, dst, tag = 0, *, timeout = None))]
    fn send<'py>(
        &self,
        buf: &Bound<'py, PyAny>,
        dst: i64,
        tag: i64,
        timeout: Option<Seconds>,
    ) -> Returned<'py> {
        let view = Message::new(buf)?.into_view()?;
        self.tagged(view, buf.py(), Some(deadline(timeout)), |group, span, kept| {
            group.send(span, dst, tag, kept)
        })
    }

    /// Start `send`, and return its `Transfer` at once. Do not change `buf` until the transfer is done.
    #[pyo3(signature = (buf, dst, tag = 0))]
    fn isend<'py>(&self, buf: &Bound<'py, PyAny>, dst: i64, tag: i64) -> Returned<'py> {
        self.tagged(Message::new(buf)?.into_view()?, buf.py(), None, |group, span, kept| {
            group.send(span, dst, tag, kept)
        })
    }

    /// Receive the oldest message with this `tag` into the start of `buf`, and return `(length, sender)`.
    ///
    /// It takes one from rank `src`, or from any rank if that is None. The length is in bytes. Raises
    /// `BufferTooSmall` if the message does not fit, `PeerLost` if `src` has left or any rank has died,
    /// and `Timeout` after `timeout` seconds.
    #[pyo3(signature = (buf, src = None, tag = 0, *, timeout = None))]
    fn recv_into<'py>(
        &self,
        buf: &Bound<'py, PyAny>,
        src: Option<i64>,
        tag: i64,
        timeout: Option<Seconds>,
    ) -> Returned<'py> {
        self.tagged(View::writable(buf)?, buf.py(), Some(deadline(timeout)), |group, span, kept| {
            group.receive(span, src, tag, kept)
        })
    }

    /// Start `recv_into`, and return its `Transfer` at once. Do not use `buf` until the transfer is done.
    #[pyo3(signature = (buf, src = None, tag = 0))]
    fn irecv_into<'py>(&self, buf: &Bound<'py, PyAny>, src: Option<i64>, tag: i64) -> Returned<'py> {
        self.tagged(View::writable(buf)?, buf.py(), None, |group, span, kept| {
            group.receive(span, src, tag, kept)
        })
    }

    /// Whether this rank has closed, aborted or shrunk the group, or has inherited it through `fork`.
    #[getter]
    fn closed(&self) -> bool {
        self.core.get().map_or(true, |group| group.is_closed())
    }

    /// Counts a call that has raised before it could begin, so that the ranks which wait for it raise too.
    fn _refuse(&self, py: Python<'_>) -> PyResult<()> {
        self.core(py).map(|group| group.refuse())
    }

    /// Gives the next group's `Membership`, or with `async_op` a `Transfer` of that.
    #[pyo3(signature = (timeout, async_op = false))]
    fn _shrink<'py>(&self, py: Python<'py>, timeout: Option<Seconds>, async_op: bool) -> Returned<'py> {
        let group = self.core(py)?;
        let start = || group.shrink().map_err(|error| error_in(py, group, error));
        if async_op { Transfer::of_group(py, start) } else { finish(py, start()?, deadline(timeout)) }
    }

    fn _close<'py>(&self, py: Python<'py>, timeout: Option<Seconds>) -> Returned<'py> {
        let Ok(group) = self.core.get() else { return Ok(py.None().into_bound(py)) };
        finish(py, py.detach(|| group.close()), deadline(timeout))
    }

    fn _abort(&self, py: Python<'_>) {
        self.core.get().map(|group| py.detach(|| group.abort())).ok();
    }

    /// Its context, and the ranks that its members have in the group that they joined.
    fn _identity(&self, py: Python<'_>) -> PyResult<(u64, Vec<core::Id>)> {
        self.core(py).map(|group| (group.context(), group.members().into()))
    }

    fn _counters<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        pyo3::types::IntoPyDict::into_py_dict(self.core(py)?.counters(), py)
    }
}
