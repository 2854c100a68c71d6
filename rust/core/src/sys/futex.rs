//! Sleeping on a word, which may lie in shared memory.

use super::sync::AtomicU32;
use super::time::timespec;

/// Sleeps while `word` holds `expected`, for at most `timeout_ns`. Returns whether a signal ended the sleep.
pub fn wait(word: &AtomicU32, expected: u32, timeout_ns: u64) -> bool {
    let timeout = timespec(timeout_ns);
    // SAFETY: the kernel only reads the word and the timeout, and both outlive the call.
    let result =
        unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, expected, &timeout) };
    result < 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::EINTR)
}

pub fn wake_all(word: &AtomicU32) {
    // SAFETY: the kernel uses only the word's address.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}
