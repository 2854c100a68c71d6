//! Large memory that nothing uses at present. Reusing it saves the page faults, which cost more than the copy.
//!
//! The process has one cache. The progress thread of an open endpoint gives back what has lain there for a while,
//! and without such a thread nothing is kept.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::sys::fork::Local;
use crate::sys::lock;
use crate::sys::memory::discard_pages;
use crate::sys::time::{NEVER, SECOND, now};
use crate::wake::watch::Inbox;

/// Below this size, `malloc` reuses memory by itself.
pub const LEAST: usize = 128 << 10;
const MOST_BYTES: usize = 256 << 20;
const MOST_ENTRIES: usize = 256;
const KEEP_TIME: u64 = 2 * SECOND;
/// No connection has this id, so posting it only makes a progress thread take a round.
const WAKE_UP: u64 = 0;

/// When the keepers are to call `trim`.
static DUE: AtomicU64 = AtomicU64::new(NEVER);

/// The unused memory of one vector: all of it, or the addresses of some ranges while others are in use.
struct Entry {
    addresses: Range<usize>,
    whole: Option<Vec<u8>>,
    ranges: Vec<Range<usize>>,
    size: usize,
    since: u64,
}

impl Entry {
    /// `free` alone may keep the pages in the process.
    fn give_back(mut self) {
        self.ranges.sort_unstable_by_key(|range| range.start);
        self.ranges.dedup_by(|next, run| (run.end == next.start).then(|| run.end = next.end).is_some());
        let all = self.whole.as_ref().map(|_| self.addresses.clone());
        for range in all.into_iter().chain(self.ranges) {
            // SAFETY: nothing uses the range. Its vector is ours, or takes the entry out in `put` before it is freed.
            unsafe { discard_pages(range.start..range.end.min(self.addresses.end)) };
        }
    }
}

#[derive(Default)]
struct Cache {
    /// Oldest first.
    entries: VecDeque<Entry>,
    size: usize,
    keepers: Vec<Arc<Inbox>>,
}

/// A forked child gets a new one, since the parent's may have been locked.
fn cache() -> MutexGuard<'static, Cache> {
    static CURRENT: AtomicPtr<Local<Mutex<Cache>>> = AtomicPtr::new(std::ptr::null_mut());
    loop {
        let current = CURRENT.load(Acquire);
        // SAFETY: it is null, or was leaked below.
        if let Some(Ok(cache)) = unsafe { current.as_ref() }.map(Local::get) {
            return lock(cache);
        }
        let new = Box::leak(Box::new(Local::new(Mutex::default())));
        if CURRENT.compare_exchange(current, new, AcqRel, Acquire).is_ok() {
            DUE.store(NEVER, Relaxed);
        }
    }
}

fn addresses(vector: &Vec<u8>) -> Range<usize> {
    vector.as_ptr() as usize..vector.as_ptr() as usize + vector.capacity()
}

impl Cache {
    /// Takes out the newest entry that is `wanted`.
    fn remove(&mut self, wanted: impl Fn(&Entry) -> bool) -> Option<Entry> {
        let entry = self.entries.remove(self.entries.iter().rposition(wanted)?)?;
        self.size -= entry.size;
        Some(entry)
    }

    fn give_back_while(&mut self, must_go: impl Fn(&Self, &Entry) -> bool) {
        while self.entries.front().is_some_and(|oldest| must_go(self, oldest))
            && let Some(oldest) = self.entries.pop_front()
        {
            self.size -= oldest.size;
            oldest.give_back();
        }
    }

    fn add(&mut self, entry: Entry) {
        if self.keepers.is_empty() || entry.size > MOST_BYTES {
            return entry.give_back();
        }
        self.size += entry.size;
        self.entries.push_back(entry);
        self.give_back_while(|cache, _| cache.size > MOST_BYTES || cache.entries.len() > MOST_ENTRIES);
        if DUE.load(Relaxed) == NEVER {
            DUE.store(now() + KEEP_TIME, Relaxed);
            self.keepers[0].post(WAKE_UP);
        }
    }
}

/// An empty vector of about that capacity. If there is none, the cache makes room for the caller's new one.
pub(super) fn take(capacity: usize) -> Option<Vec<u8>> {
    let (mut cache, sizes) = (cache(), capacity..=capacity.saturating_add(capacity / 2));
    let found = cache.remove(|entry| entry.whole.is_some() && sizes.contains(&entry.size));
    if found.is_none() {
        cache.give_back_while(|cache, _| cache.size.saturating_add(capacity) > MOST_BYTES);
    }
    found?.whole
}

pub(super) fn put(mut vector: Vec<u8>) {
    vector.clear();
    let (mut cache, addresses, size) = (cache(), addresses(&vector), vector.capacity());
    cache.remove(|entry| entry.addresses == addresses);
    let entry = Entry { addresses, whole: Some(vector), ranges: Vec::new(), size, since: now() };
    if size > MOST_BYTES {
        drop(cache);
        return entry.give_back();
    }
    cache.add(entry);
}

/// # Safety
/// Nothing uses these addresses in `vector` any more, and that goes to `put` in the end.
pub(super) unsafe fn put_range(vector: &Vec<u8>, range: Range<usize>) {
    let (mut cache, addresses) = (cache(), addresses(vector));
    let new = Entry { addresses, whole: None, ranges: Vec::new(), size: 0, since: 0 };
    let mut entry = cache.remove(|entry| entry.addresses == new.addresses).unwrap_or(new);
    if entry.ranges.try_reserve(1).is_ok() {
        (entry.size, entry.since) = (entry.size + range.len(), now());
        entry.ranges.push(range);
    }
    cache.add(entry);
}

pub(super) fn clear() {
    cache().give_back_while(|_, _| true);
}

/// A thread's promise to call `trim` when that is due, and after each post to its inbox.
pub struct Keeper(Arc<Inbox>);

impl Keeper {
    pub fn new(inbox: &Arc<Inbox>) -> Self {
        cache().keepers.push(inbox.clone());
        Self(inbox.clone())
    }

    /// Gives back what has not been used for a while. Returns the time until the next call is due.
    pub fn trim(&self) -> u64 {
        let (due, now) = (DUE.load(Relaxed), now());
        if now < due {
            return due - now;
        }
        let mut cache = cache();
        cache.give_back_while(|_, oldest| oldest.since + KEEP_TIME <= now);
        let due = cache.entries.front().map_or(NEVER, |oldest| oldest.since + KEEP_TIME);
        DUE.store(due, Relaxed);
        due - now
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let mut cache = cache();
        cache.keepers.retain(|inbox| !Arc::ptr_eq(inbox, &self.0));
        match cache.keepers.first() {
            Some(next) => next.post(WAKE_UP),
            None => cache.give_back_while(|_, _| true),
        }
    }
}
