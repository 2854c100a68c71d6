//! Thin, safe faces of the Linux calls that the rest of the crate needs.
#![allow(unsafe_code)]

pub mod copy;
pub mod event;
pub mod fair;
pub mod fd;
pub mod fork;
#[cfg_attr(all(test, feature = "loom"), path = "../models/futex.rs")]
pub mod futex;
pub mod memory;
pub mod reserve;
#[cfg_attr(all(test, feature = "loom"), path = "../models/sync.rs")]
pub(crate) mod sync;
pub mod tcp;
pub mod time;
pub mod word;

use std::cell::Cell;
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{Builder, JoinHandle};

/// Locks without poisoning. The standard mutex is used throughout because it has no global state
/// that a `fork` could catch half-changed.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn checked<T: PartialOrd + Default>(result: T) -> io::Result<T> {
    if result < T::default() { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Starts a thread that takes no signals, so that they reach the thread that can act on them.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    // SAFETY: both sets are plain data on this stack, and the mask is put back before returning.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let thread = Builder::new().name(name.into()).stack_size(512 << 10).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        thread
    }
}

/// The name of a network interface in the calling thread's namespace.
pub(crate) fn interface_name(index: u32) -> Option<String> {
    let mut name = [0u8; libc::IF_NAMESIZE];
    // SAFETY: the buffer has the size that the call requires.
    let found = !unsafe { libc::if_indextoname(index, name.as_mut_ptr().cast()) }.is_null();
    Some(std::ffi::CStr::from_bytes_until_nul(&name).ok().filter(|_| found)?.to_str().ok()?.into())
}

pub(crate) fn is_main_thread() -> bool {
    thread_local! {
        /// The answer, and the generation for which it holds: a `fork` makes its caller the main thread.
        static KNOWN: Cell<Option<(u32, bool)>> = const { Cell::new(None) };
    }
    let generation = fork::generation();
    let known = KNOWN.get().filter(|known| known.0 == generation).unwrap_or_else(|| {
        // SAFETY: neither call takes an argument or can fail.
        (generation, unsafe { libc::syscall(libc::SYS_gettid) == libc::getpid().into() })
    });
    KNOWN.set(Some(known));
    known.1
}

/// Tells live threads apart.
#[inline]
pub fn thread_id() -> usize {
    // SAFETY: it takes no argument and cannot fail.
    unsafe { libc::pthread_self() as usize }
}
