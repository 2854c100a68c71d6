//! Sleeping on a word, which may lie in shared memory.

use super::sync::AtomicU32;
use super::time::{now, timespec};
use super::word::Word;

/// Sleeps while `word` holds `expected`, for at most `timeout_ns`. Returns whether a signal ended the sleep.
pub fn wait(word: &AtomicU32, expected: u32, timeout_ns: u64) -> bool {
    let timeout = timespec(timeout_ns);
    // SAFETY: the kernel only reads the word and the timeout, and both outlive the call.
    let result =
        unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, expected, &timeout) };
    result < 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::EINTR)
}

/// As `wait`, but any of the `others` can end the sleep too. Before Linux 5.16 they cannot.
pub fn wait_any(word: &AtomicU32, expected: u32, mut others: Vec<Word>, timeout_ns: u64) {
    others.truncate(Word::MOST - 1);
    others.push(Word::new(word, expected));
    let end = timespec(now().saturating_add(timeout_ns));
    // SAFETY: the kernel only reads, and checks every address. The list and the time outlive the call.
    let result = unsafe {
        libc::syscall(libc::SYS_futex_waitv, others.as_ptr(), others.len(), 0, &end, libc::CLOCK_MONOTONIC)
    };
    let code = std::io::Error::last_os_error().raw_os_error();
    if result < 0 && !matches!(code, Some(libc::EAGAIN | libc::ETIMEDOUT | libc::EINTR)) {
        wait(word, expected, timeout_ns);
    }
}

pub fn wake_all(word: &AtomicU32) {
    // SAFETY: the kernel uses only the word's address.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}
