//! `burstwire.SendRing`: the ring of the real send path, over a scripted device.

use std::collections::HashMap;

use burstwire_core::Error;
use burstwire_core::sys::fork::Local;
use burstwire_core::transport::datagram::device::scripted::Scripted;
use burstwire_core::transport::datagram::send_ring::{self as core, PostError};
use burstwire_core::wake::signal::Signal;
use burstwire_core::wake::wait::Step;
use pyo3::prelude::*;

use crate::arguments::Seconds;
use crate::blocking::{block, deadline};
use crate::buffers::Message;
use crate::device::os_error;
use crate::errors::{config_error, own, to_exception};

const SUBJECT: &str = "send ring";

/// The send ring of the datagram transports, over a device that you script. It is for study and tests.
///
/// The ring has `size` slots and holds `size - 1` requests. Only each `burst`th slot is signalled, which
/// means that the device reports its completion, and that frees the slots before it too. Data of up to
/// `max_inline` bytes is marked as inline.
///
/// With `auto_complete` the device finishes each request at once, and otherwise when you call `complete`.
/// With `record` it keeps a log for `take_log`. Raises `ConfigError` if `burst` does not fit `size`. Threads
/// may share a ring.
#[pyclass(frozen, module = "burstwire")]
pub struct SendRing {
    ring: Local<core::SendRing<Scripted>>,
    /// The device has finished something.
    progress: Signal,
}

impl SendRing {
    fn ring(&self, py: Python<'_>) -> PyResult<&core::SendRing<Scripted>> {
        own(py, &self.ring, SUBJECT)
    }

    /// Repeats `attempt`, with no lock held in between, until it gives a result.
    fn retry<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<Seconds>,
        mut attempt: impl FnMut() -> Option<std::io::Result<T>> + Send,
    ) -> PyResult<T> {
        let deadline = &mut deadline(timeout);
        let result = match attempt() {
            Some(result) => Some(result),
            None => block(py, deadline, SUBJECT, |wait| {
                match wait.until(&self.progress, || Ok(Step::from_option(attempt()))) {
                    Err(Error::Timeout) => Ok(None),
                    result => result.map(Some),
                }
            })?,
        };
        let Some(result) = result else {
            let at = self.ring(py)?.position();
            return Err(to_exception(
                py,
                &Error::Timeout,
                &format!("{SUBJECT} at head {} and tail {}", at.head, at.tail),
            ));
        };
        result.map_err(os_error)
    }
}

#[pymethods]
impl SendRing {
    #[new]
    #[pyo3(signature = (size, burst, *, max_inline = 0, auto_complete = true, record = false))]
    fn new(
        py: Python<'_>,
        size: i64,
        burst: i64,
        max_inline: usize,
        auto_complete: bool,
        record: bool,
    ) -> PyResult<Self> {
        let ring = core::SendRing::new(Scripted::new(auto_complete, record), size, burst, max_inline);
        Ok(Self {
            ring: Local::new(ring.map_err(|reason| config_error(py, reason))?),
            progress: Signal::default(),
        })
    }

    /// Post a request with the bytes of `data`, and return the number of its slot.
    ///
    /// `signal` asks for a completion even within a burst. If the ring is full, this polls and then waits for
    /// room. Raises `Timeout` after `timeout` seconds, and `OSError` if the device refuses the request.
    #[pyo3(signature = (data = None, *, signal = false, timeout = None))]
    fn post(
        &self,
        py: Python<'_>,
        data: Option<&Bound<'_, PyAny>>,
        signal: bool,
        timeout: Option<Seconds>,
    ) -> PyResult<u32> {
        let ring = self.ring(py)?;
        let mut item =
            data.map(Message::new).transpose()?.map_or_else(Vec::new, |message| message.bytes().to_vec());
        self.retry(py, timeout, || match ring.post(std::mem::take(&mut item), signal) {
            Ok(request) => Some(Ok(request.slot)),
            Err(PostError::Failed(error)) => Some(Err(error)),
            Err(PostError::Full(unposted)) => {
                item = unposted;
                None
            }
        })
    }

    /// Take the completions that are ready, free their slots, and return how many completions there were.
    fn poll(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.ring(py)?.poll())
    }

    /// Wait until the ring is empty, or raise `Timeout` after `timeout` seconds.
    ///
    /// If the last request was not signalled, this first posts an empty one that is.
    #[pyo3(signature = (*, timeout = None))]
    fn flush(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<()> {
        let ring = self.ring(py)?;
        self.retry(py, timeout, || ring.flush(Vec::new).map(|empty| empty.then_some(())).transpose())
    }

    /// Make the device finish up to `count` of its oldest requests, and return how many it finished.
    ///
    /// With `error`, they fail. It is for a ring without `auto_complete`.
    #[pyo3(signature = (count, *, error = false))]
    fn complete(&self, py: Python<'_>, count: usize, error: bool) -> PyResult<usize> {
        let finished = self.ring(py)?.with_queue(|device| device.complete(count, error));
        self.progress.notify();
        Ok(finished)
    }

    /// Make the device refuse the next `count` posts, which then raise `OSError`.
    fn fail_posts(&self, py: Python<'_>, count: u64) -> PyResult<()> {
        self.ring(py).map(|ring| ring.with_queue(|device| device.failing_posts = count))
    }

    /// Return what the device was given since the last call, as a list of `(slot, signalled, inline, data)`.
    ///
    /// The list is empty unless the ring was made with `record`.
    #[expect(clippy::type_complexity, reason = "it is a Python tuple")]
    fn take_log(&self, py: Python<'_>) -> PyResult<Vec<(u32, bool, bool, Vec<u8>)>> {
        let log = self.ring(py)?.with_queue(Scripted::take_log).into_iter();
        Ok(log.map(|(request, data)| (request.slot, request.signalled, request.inline, data)).collect())
    }

    /// Return a dict of counters by name, such as "posts", "signalled" and "completions".
    fn stats(&self, py: Python<'_>) -> PyResult<HashMap<&'static str, u64>> {
        Ok(self.ring(py)?.stats().list().into_iter().collect())
    }

    /// The number of slots. One of them always stays empty.
    #[getter]
    fn size(&self, py: Python<'_>) -> PyResult<u32> {
        Ok(self.ring(py)?.size())
    }

    /// A slot is signalled if its number is a multiple of this.
    #[getter]
    fn burst(&self, py: Python<'_>) -> PyResult<u32> {
        Ok(self.ring(py)?.burst())
    }

    /// The slot of the latest request that was posted.
    #[getter]
    fn head(&self, py: Python<'_>) -> PyResult<u32> {
        Ok(self.ring(py)?.position().head)
    }

    /// The latest slot that a completion has freed. The ring is empty when this equals `head`.
    #[getter]
    fn tail(&self, py: Python<'_>) -> PyResult<u32> {
        Ok(self.ring(py)?.position().tail)
    }

    fn __len__(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.ring(py)?.position().len as usize)
    }
}
