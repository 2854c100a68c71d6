//! The one order of turns: the operations of one direction, oldest first. Only the head moves bytes.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

use super::{Driver, Outcome};
use crate::buffer::Returns;
use crate::progress::Next;
use crate::sys::reserve::has_headroom;
use crate::sys::time::MILLISECOND;
use crate::sys::{lock, thread_id};
use crate::wake::signal::Signal;
use crate::wake::watch::Watchable;
use crate::{Error, Result};

/// The progress thread leaves a transfer to a caller for this long after it has seen that caller take a step.
const STAND_BACK: u64 = 2 * MILLISECOND;

/// A queue asks for memory for this many more operations at a time.
const GROWTH: usize = 256;

/// Where an operation's result meets whoever started it.
#[derive(Default)]
pub struct Slot {
    result: Mutex<Option<Result<Outcome>>>,
    is_done: AtomicBool,
    /// Notified when the operation gets its turn, and when it is done.
    pub signal: Signal,
    pub transfer: Option<Box<Transfer>>,
}

/// What only the slot of a transfer has.
pub struct Transfer {
    /// A caller has taken a step since the progress thread last looked.
    pub is_attended: AtomicBool,
    /// How many threads are blocked in a wait for it.
    pub waiters: AtomicUsize,
    /// The program has learnt how the transfer ended. A failure that it has not learnt of is logged.
    pub is_seen: AtomicBool,
    /// The length of the message, for a send.
    pub len: Option<u64>,
    pub connection: Arc<str>,
    pub returns: Arc<Returns>,
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some(transfer) = self.transfer.as_ref().filter(|transfer| !transfer.is_seen.load(Relaxed))
            && let Some(Err(error)) = &*lock(&self.result)
        {
            let what = transfer.len.map_or("a receive".into(), |len| format!("a send of {len} bytes"));
            transfer
                .returns
                .warn(format!("{}: {what} failed, and nobody waited for it: {error}", transfer.connection));
        }
    }
}

impl Slot {
    pub fn new(transfer: Option<Transfer>) -> Arc<Self> {
        let (result, is_done, signal) = Default::default();
        Arc::new(Self { result, is_done, signal, transfer: transfer.map(Box::new) })
    }

    pub fn has_failed(&self) -> bool {
        matches!(*lock(&self.result), Some(Err(_)))
    }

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
    /// Counts the operations of the direction as they start.
    number: u64,
    pub work: W,
}

impl<W> Entry<W> {
    pub fn is_transfer(&self) -> bool {
        self.slot.transfer.is_some()
    }

    /// Whether the program is waiting for it.
    pub fn has_caller(&self) -> bool {
        self.slot.transfer.as_ref().is_none_or(|transfer| transfer.waiters.load(Relaxed) > 0)
    }
}

/// Whom the changes to a queue concern.
#[derive(Default)]
pub struct News {
    /// A transfer has got its turn, so the progress thread has work.
    pub has_work: bool,
    /// A transfer has ended, for which a caller or the progress thread may be waiting on the link.
    pub has_ended: bool,
    /// The last operation has left.
    pub has_emptied: bool,
}

pub struct Queue<W> {
    entries: VecDeque<Entry<W>>,
    /// The entries' threads again, because there may be far more entries than threads.
    threads: Vec<usize>,
    next_number: u64,
    pub news: News,
}

impl<W> Default for Queue<W> {
    fn default() -> Self {
        Self { entries: VecDeque::new(), threads: Vec::new(), next_number: 0, news: News::default() }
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
    pub fn push(
        &mut self,
        driver: Driver,
        slot: &Arc<Slot>,
        work: W,
        has_begun: fn(&W) -> bool,
    ) -> Result<()> {
        let (thread, place) = (thread_id(), self.place_for(thread_id()));
        if self.entries.get(place).is_some_and(|blocked| has_begun(&blocked.work)) {
            return Err(Error::Invalid(
                "this thread is already half-way through a message on the connection",
            ));
        }
        // Each operation also makes small allocations that cannot fail, so they must stop short of the reserve.
        if self.entries.len() % GROWTH == GROWTH - 1
            && !(self.entries.try_reserve(GROWTH).is_ok() && has_headroom(0))
        {
            return Err(Error::NoMemory(GROWTH * size_of::<Entry<W>>()));
        }
        let thread = (driver == Driver::Thread).then_some(thread);
        self.threads.extend(thread);
        self.entries.insert(place, Entry { slot: slot.clone(), thread, number: self.next_number, work });
        self.next_number += 1;
        self.news.has_work |= place == 0 && driver == Driver::Progress;
        Ok(())
    }

    /// The place of the operation that the thread is blocked in, or else the back.
    fn place_for(&self, thread: usize) -> usize {
        let blocked = || self.entries.iter().position(|entry| entry.thread == Some(thread));
        self.threads.contains(&thread).then(blocked).flatten().unwrap_or(self.entries.len())
    }

    pub fn next_number(&self) -> u64 {
        self.next_number
    }

    pub fn entries(&self) -> impl DoubleEndedIterator<Item = &Entry<W>> + ExactSizeIterator {
        self.entries.iter()
    }

    /// The last of the operations that were started before the one of that number. A signal handler's call goes
    /// ahead of its thread's blocked one, as in `push`, so it sees only those in front of that.
    pub fn last_before(&self, before: u64) -> Option<Arc<Slot>> {
        let ahead = self.entries.range(..self.place_for(thread_id()));
        ahead.rev().find(|entry| entry.number < before).map(|entry| entry.slot.clone())
    }

    /// `None` if the progress thread should take the head's next step, and otherwise when it is needed.
    pub fn stand_back(&self, now: u64) -> Option<Next> {
        match self.entries.front().and_then(|head| head.slot.transfer.as_ref()) {
            Some(transfer) => transfer.is_attended.swap(false, Relaxed).then_some(Next::At(now + STAND_BACK)),
            None => Some(Next::Idle),
        }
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
        let Some(Entry { slot, thread, work, .. }) = self.entries.remove(index) else { return };
        drop(work);
        if let Some(place) = self.threads.iter().position(|&other| Some(other) == thread) {
            self.threads.swap_remove(place);
        }
        // One that keeps its turn is done between its messages, while a flush may be waiting for it to leave.
        if slot.is_done() {
            slot.signal.notify()
        } else {
            slot.finish(result)
        }
        self.news.has_emptied |= self.entries.is_empty();
        self.news.has_ended |= index == 0 && slot.transfer.is_some();
        if let Some(head) = self.entries.front().filter(|_| index == 0) {
            head.slot.signal.notify();
            self.news.has_work |= head.is_transfer();
        }
    }

    pub fn fail_all(&mut self, error: &Error) {
        (0..self.entries.len()).rev().for_each(|index| self.retire(index, Err(error.clone())));
    }
}
