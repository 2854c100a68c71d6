//! What the core hands back to Python: results, buffers and warnings.

use burstwire_core::Stash;
use burstwire_core::buffer::{ReceiveBuffer, Returns};
use burstwire_core::operation::Outcome;
use burstwire_core::sys::copy::copy;
use pyo3::prelude::*;

use crate::buffers::Unfilled;
use crate::frames;
use crate::objects::{call, imported, int, text, try_int};

/// A copy longer than this releases the interpreter.
pub const LARGE: usize = 4 * burstwire_core::PART;

/// Memory that is set aside for the `int` that `recv_into` returns, since by then its message has been taken.
pub struct Spare(#[expect(dead_code, reason = "dropping it frees the memory")] Py<PyAny>);

impl Spare {
    pub fn new(py: Python<'_>) -> PyResult<Self> {
        Ok(Self(int(py, u32::MAX.into())?.unbind()))
    }
}

/// If it fails, `outcome` is as it was, unless it is frames. Only a transfer has a message that is not a `bytes` already.
pub fn to_object<'py>(
    py: Python<'py>,
    outcome: &mut Outcome,
    spare: Option<Spare>,
) -> PyResult<Bound<'py, PyAny>> {
    match outcome {
        Outcome::Nothing => Ok(py.None().into_bound(py)),
        Outcome::Size(size) => {
            let made = try_int(py, *size as u64);
            drop(spare);
            made.map_or_else(|| int(py, *size as u64), Ok)
        }
        Outcome::Frames(content, message) => frames::unpack(py, *content, std::mem::take(message)),
        Outcome::Message(Stash::Own(bytes)) => {
            let mut object = Unfilled::new(py, bytes.len())?;
            let mut fill = || copy(bytes, object.space());
            if bytes.len() > LARGE {
                py.detach(fill)
            } else {
                fill()
            }
            Ok(object.filled().into_bound(py))
        }
        Outcome::Message(stash) => {
            let Stash::Supplied(buffer, _) = std::mem::take(stash) else { unreachable!("it is not its own") };
            let object = buffer.into_inner().downcast::<Unfilled>().expect("nothing else is supplied");
            Ok(object.filled().into_bound(py))
        }
    }
}

/// Drops the buffers that the core has finished with. The thread is attached, and holds no lock.
#[inline]
pub fn release(returns: &Returns) {
    in_turn(|| while returns.pop().is_some() {});
}

#[cfg(not(Py_GIL_DISABLED))]
#[inline]
fn in_turn(drop_all: impl FnOnce()) {
    drop_all();
}

/// A call must not return while another thread is still dropping its buffer, or resizing that would fail. As the
/// GIL does, a critical section keeps them apart and yet lets others pass a destructor that waits.
#[cfg(Py_GIL_DISABLED)]
fn in_turn(drop_all: impl FnOnce()) {
    use std::sync::{Arc, Mutex};

    use burstwire_core::sys::{fork::Local, lock};
    use pyo3::sync::PyMutex;
    use pyo3::sync::critical_section::with_critical_section_mutex;

    // Python hands a mutex straight to a waiting thread, which a fork or the exit may then take away. So a child
    // makes its own, and the exit does without.
    static TURN: Mutex<Option<Local<Arc<PyMutex<()>>>>> = Mutex::new(None);
    // SAFETY: the call has no preconditions.
    #[expect(unsafe_code, reason = "PyO3 has no safe way to ask")]
    if unsafe { pyo3::ffi::Py_IsFinalizing() } != 0 {
        return drop_all();
    }
    let turn = {
        let mut turn = lock(&TURN);
        let own = turn
            .as_ref()
            .and_then(|turn| turn.get().ok())
            .cloned()
            .unwrap_or_else(|| PyMutex::new(()).into());
        *turn = Some(Local::new(own.clone()));
        own
    };
    Python::attach(|py| with_critical_section_mutex(py, &*turn, |_| drop_all()));
}

/// It may run in a destructor, so it raises nothing, and leaves an exception that is on its way alone.
pub fn log_warnings(py: Python<'_>, returns: &Returns) {
    for warning in returns.take_warnings() {
        let raised = PyErr::take(py);
        imported(py, "burstwire._log", "warning")
            .and_then(|log| call(&log, text(py, &warning)?.as_any()))
            .ok();
        raised.into_iter().for_each(|error| error.restore(py));
    }
}
