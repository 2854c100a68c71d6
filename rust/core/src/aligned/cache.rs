//! Large memory that nothing uses at present. Reusing it saves the page faults, which cost more than the copy.
//!
//! The process has one cache. The progress thread of an open endpoint gives back what has lain there for a while,
//! and without such a thread nothing is kept.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::sys::memory::discard_pages;
use crate::sys::time::{NEVER, SECOND, now};
use crate::sys::{fork, lock};
use crate::wake::watch::Inbox;

/// Below this size, `malloc` reuses memory by itself.
pub const LEAST: usize = 128 << 10;
const MOST_BYTES: usize = 256 << 20;
const MOST_ENTRIES: usize = 256;
/// Each hollow vector takes addresses and two of the process's 65530 mappings.
const MOST_HOLLOW: usize = 512;
const KEEP_TIME: u64 = 2 * SECOND;
/// No connection has this id, so posting it only makes a progress thread take a round.
const WAKE_UP: u64 = 0;

/// When the keepers are to call `trim`.
static DUE: AtomicU64 = AtomicU64::new(NEVER);
static HAS_MOST_HOLLOW: AtomicBool = AtomicBool::new(false);

/// The unused memory of one vector: all of it, or the addresses of some ranges while others are in use.
struct Entry {
    addresses: Range<usize>,
    whole: Option<Vec<u8>>,
    ranges: Vec<Range<usize>>,
    size: usize,
    since: u64,
}

impl Entry {
    /// `free` alone may keep the pages in the process. This allocates nothing.
    fn discard_pages(&mut self) {
        self.ranges.sort_unstable_by_key(|range| range.start);
        self.ranges.dedup_by(|next, run| (run.end == next.start).then(|| run.end = next.end).is_some());
        for range in self.whole.iter().map(|_| &self.addresses).chain(&self.ranges) {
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
    /// The addresses of the vectors that are in use although most of their pages have gone back.
    hollow: BTreeSet<usize>,
}

/// With the `fork::generation` that it belongs to.
static CURRENT: AtomicPtr<(u32, Mutex<Cache>)> = AtomicPtr::new(std::ptr::null_mut());

fn current() -> Option<&'static (u32, Mutex<Cache>)> {
    // SAFETY: it is null, or was leaked in `cache`.
    unsafe { CURRENT.load(Acquire).as_ref() }
}

/// A forked child gets a new one, since the parent's may have been locked.
fn cache() -> MutexGuard<'static, Cache> {
    loop {
        let (old, generation) = (current(), fork::generation());
        if let Some((_, cache)) = old.filter(|old| old.0 == generation) {
            return lock(cache);
        }
        let (expected, new) =
            (old.map_or(std::ptr::null(), std::ptr::from_ref), (generation, Mutex::default()));
        if CURRENT.compare_exchange(expected.cast_mut(), Box::leak(Box::new(new)), AcqRel, Acquire).is_ok() {
            DUE.store(NEVER, Relaxed);
            if old.is_none() {
                // SAFETY: the handler neither waits nor allocates.
                unsafe { libc::pthread_atfork(None, None, Some(discard_in_child)) };
            }
        }
    }
}

/// The child would hold the pages alone once the parent had given them back.
extern "C" fn discard_in_child() {
    if let Some(Ok(mut cache)) = current().map(|(_, cache)| cache.try_lock()) {
        cache.entries.iter_mut().for_each(Entry::discard_pages);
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
            self.give_back(oldest);
        }
    }

    fn give_back(&mut self, mut entry: Entry) {
        entry.discard_pages();
        if entry.whole.is_none() && entry.size > entry.addresses.len() / 2 {
            self.hollow.insert(entry.addresses.start);
            HAS_MOST_HOLLOW.store(self.hollow.len() >= MOST_HOLLOW, Relaxed);
        }
    }

    fn add(&mut self, entry: Entry) {
        if self.keepers.is_empty() || entry.size > MOST_BYTES {
            return self.give_back(entry);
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
    cache.hollow.remove(&addresses.start);
    HAS_MOST_HOLLOW.store(cache.hollow.len() >= MOST_HOLLOW, Relaxed);
    let mut entry = Entry { addresses, whole: Some(vector), ranges: Vec::new(), size, since: now() };
    if size > MOST_BYTES {
        drop(cache);
        return entry.discard_pages();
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

/// Whether the program keeps little of so many vectors that no more should go that way.
pub(super) fn has_most_hollow() -> bool {
    HAS_MOST_HOLLOW.load(Relaxed)
}

/// For when an allocation has failed.
pub fn clear() {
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
