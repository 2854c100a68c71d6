//! The one order of turns: the operations of one direction, oldest first. Only the head moves bytes.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use super::{Driver, Outcome};
use crate::sys::{lock, thread_id};
use crate::wake::signal::Signal;
use crate::wake::watch::Watchable;
use crate::{Error, Result};

/// Where an operation's result meets whoever started it.
#[derive(Default)]
pub struct Slot {
    result: Mutex<Option<Result<Outcome>>>,
    is_done: AtomicBool,
    /// Notified when the operation gets its turn, and when it is done.
    pub signal: Signal,
}

impl Slot {
    pub fn is_done(&self) -> bool {
        self.is_done.load(Acquire)
    }

    /// A result that is there already stands.
    pub fn finish(&self, result: Result<Outcome>) {
        if self.is_done() {
            return;
        }
        *lock(&self.result) = Some(result);
        self.is_done.store(true, Release);
        self.signal.notify();
    }

    /// Makes room for the result of the next message, in an operation that keeps its turn.
    pub fn reopen(&self) {
        self.is_done.store(false, Release);
    }

    /// The outcome, which is given once, or the error, which is given every time.
    pub fn take(&self) -> Result<Outcome> {
        let mut result = lock(&self.result);
        result
            .as_mut()
            .expect("the operation is done")
            .as_mut()
            .map(std::mem::take)
            .map_err(|error| error.clone())
    }
}

impl Watchable for Slot {
    fn signal(&self) -> &Signal {
        &self.signal
    }
}

pub struct Entry<W> {
    pub slot: Arc<Slot>,
    /// The thread that is blocked in it, if one is.
    thread: Option<usize>,
    pub work: W,
}

pub struct Queue<W> {
    entries: VecDeque<Entry<W>>,
    /// The entries' threads again, because there may be far more entries than threads.
    threads: Vec<usize>,
}

impl<W> Default for Queue<W> {
    fn default() -> Self {
        Self { entries: VecDeque::new(), threads: Vec::new() }
    }
}

impl<W> Queue<W> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn head(&mut self) -> Option<&mut Entry<W>> {
        self.entries.front_mut()
    }

    pub fn is_head(&self, slot: &Arc<Slot>) -> bool {
        self.entries.front().is_some_and(|head| Arc::ptr_eq(&head.slot, slot))
    }

    /// Adds an operation at the back. But a signal handler runs inside its thread's blocked call, which cannot
    /// move until the handler returns. So the handler's calls go ahead of that one, or fail if it is half-way.
    pub fn push(&mut self, driver: Driver, work: W, has_begun: fn(&W) -> bool) -> Result<Arc<Slot>> {
        let (thread, mut place) = (thread_id(), self.entries.len());
        if self.threads.contains(&thread) {
            place = self.entries.iter().position(|entry| entry.thread == Some(thread)).unwrap_or(place);
            if has_begun(&self.entries[place].work) {
                return Err(Error::Invalid(
                    "this thread is already half-way through a message on the connection",
                ));
            }
        }
        let (slot, thread) = (Arc::<Slot>::default(), (driver == Driver::Thread).then_some(thread));
        self.threads.extend(thread);
        self.entries.insert(place, Entry { slot: slot.clone(), thread, work });
        Ok(slot)
    }

    pub fn position(&self, slot: &Arc<Slot>) -> Option<usize> {
        let is_it = |entry: &Entry<W>| Arc::ptr_eq(&entry.slot, slot);
        if self.is_head(slot) { Some(0) } else { self.entries.iter().rposition(is_it) }
    }

    pub fn work_mut(&mut self, slot: &Arc<Slot>) -> Option<&mut W> {
        self.position(slot).map(|index| &mut self.entries[index].work)
    }

    /// Takes an operation out, and gives the turn to the next. Its buffers go back before its result shows.
    pub fn retire(&mut self, index: usize, result: Result<Outcome>) {
        let Some(Entry { slot, thread, work }) = self.entries.remove(index) else { return };
        drop(work);
        if let Some(place) = self.threads.iter().position(|&other| Some(other) == thread) {
            self.threads.swap_remove(place);
        }
        slot.finish(result);
        if let Some(head) = self.entries.front().filter(|_| index == 0) {
            head.slot.signal.notify();
        }
    }

    pub fn fail_all(&mut self, error: &Error) {
        (0..self.entries.len()).rev().for_each(|index| self.retire(index, Err(error.clone())));
    }
}
