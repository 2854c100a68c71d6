//! `sys::futex` for loom. A sleep never times out, so a lost wake-up shows as a deadlock.
//!
//! Each call begins with an addition of zero. That reads the newest value, as the kernel does, and tells
//! loom that the order of calls on one word matters. No other thread runs from there to the call's end.

use std::cell::RefCell;
use std::sync::atomic::Ordering::SeqCst;

use loom::thread::{self, Thread};

use super::sync::AtomicU32;
use super::word::Word;

thread_local! {
    /// All the threads of a model run on one real thread.
    static SLEEPERS: RefCell<Vec<(*const AtomicU32, Thread)>> = const { RefCell::new(Vec::new()) };
}

pub fn wait(word: &AtomicU32, expected: u32, _timeout_ns: u64) -> bool {
    if word.fetch_add(0, SeqCst) == expected {
        SLEEPERS.with_borrow_mut(|sleepers| sleepers.push((word, thread::current())));
        thread::park();
    }
    false
}

pub fn wait_any(word: &AtomicU32, expected: u32, _others: Vec<Word>, timeout_ns: u64) {
    wait(word, expected, timeout_ns);
}

pub fn wake_all(word: &AtomicU32) {
    word.fetch_add(0, SeqCst);
    SLEEPERS.with_borrow_mut(|sleepers| {
        sleepers
            .extract_if(.., |(other, _)| std::ptr::eq(*other, word))
            .for_each(|(_, thread)| thread.unpark());
    });
}
