//! The send ring: DAPL's slots, head, tail and burst signalling, behind a lock.
//!
//! The head moves before use, so the first slot is 1 and a ring of `size` holds `size - 1`. Only a
//! signalled post completes, and its completion frees every slot up to its own.

use std::io;
use std::sync::{Mutex, PoisonError};

use crate::counters::counters;
use crate::sys::lock;

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub slot: u32,
    pub signalled: bool,
    pub inline: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Completion {
    pub slot: u32,
    /// The `errno` of a request that failed. Those complete even when unsignalled.
    pub error: Option<i32>,
}

/// The device's side of the ring. It completes requests in the order of posting.
pub trait SendQueue {
    type Item;

    fn size_of(item: &Self::Item) -> usize;
    fn post(&mut self, request: Request, item: &Self::Item) -> io::Result<()>;
    fn poll(&mut self) -> Option<Completion>;
    /// Takes back an item that the device is done with, or that it refused.
    fn release(&mut self, item: Self::Item, error: Option<i32>);
}

#[derive(Debug)]
pub enum PostError<T> {
    /// Still full after a poll. The caller waits, with the lock released, and tries again.
    Full(T),
    /// The device refused the post, and the head has not moved.
    Failed(io::Error),
}

counters! {
    RingStats {
        posts,
        signalled,
        inlined,
        completions,
        failed_posts,
        failed_completions,
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Position {
    pub head: u32,
    pub tail: u32,
    pub len: u32,
}

pub struct SendRing<Q: SendQueue> {
    state: Mutex<State<Q>>,
    size: u32,
    burst: u32,
    max_inline: usize,
}

struct State<Q: SendQueue> {
    queue: Q,
    slots: Box<[Option<Q::Item>]>,
    head: u32,
    tail: u32,
    head_signalled: bool,
    stats: RingStats,
}

impl<Q: SendQueue> SendRing<Q> {
    pub const MAX_SIZE: i64 = 1 << 20;

    pub fn new(queue: Q, size: i64, burst: i64, max_inline: usize) -> Result<Self, String> {
        // With `burst < size`, slots 0 and `burst` are both signalled, and a full ring holds one of them.
        if burst < 1 || burst >= size || size > Self::MAX_SIZE {
            let most = Self::MAX_SIZE;
            return Err(format!(
                "a ring needs 1 <= burst < size <= {most}, but burst is {burst} and size is {size}"
            ));
        }
        let slots = (0..size).map(|_| None).collect();
        let state =
            State { queue, slots, head: 0, tail: 0, head_signalled: true, stats: RingStats::default() };
        Ok(Self { state: Mutex::new(state), size: size as u32, burst: burst as u32, max_inline })
    }

    /// Posts to the next slot and returns it with whether it was signalled.
    pub fn post(&self, item: Q::Item, signal: bool) -> Result<Request, PostError<Q::Item>> {
        self.post_locked(&mut lock(&self.state), item, signal)
    }

    fn post_locked(
        &self,
        state: &mut State<Q>,
        item: Q::Item,
        signal: bool,
    ) -> Result<Request, PostError<Q::Item>> {
        if !state.make_room() {
            return Err(PostError::Full(item));
        }
        let slot = state.after(state.head);
        let signalled = signal || slot.is_multiple_of(self.burst);
        let inline = self.max_inline > 0 && Q::size_of(&item) <= self.max_inline;
        let request = Request { slot, signalled, inline };
        if let Err(error) = state.queue.post(request, &item) {
            state.stats.failed_posts += 1;
            state.queue.release(item, Some(error.raw_os_error().unwrap_or(libc::EIO)));
            return Err(PostError::Failed(error));
        }
        state.slots[slot as usize] = Some(item);
        (state.head, state.head_signalled) = (slot, signalled);
        state.stats.posts += 1;
        state.stats.signalled += u64::from(signalled);
        state.stats.inlined += u64::from(inline);
        Ok(request)
    }

    /// Takes the completions that are ready, and returns how many there were.
    pub fn poll(&self) -> usize {
        lock(&self.state).poll()
    }

    /// Whether a post would find a slot. A full ring polls first.
    pub fn has_room(&self) -> bool {
        lock(&self.state).make_room()
    }

    /// One round of a flush: makes sure that a signal covers every post, by posting `filler` if none
    /// does, and polls. Returns whether the ring is empty.
    pub fn flush(&self, filler: impl FnOnce() -> Q::Item) -> io::Result<bool> {
        let mut state = lock(&self.state);
        if state.len() > 0 && !state.head_signalled {
            match self.post_locked(&mut state, filler(), true) {
                Ok(_) => {}
                Err(PostError::Full(item)) => state.queue.release(item, None),
                Err(PostError::Failed(error)) => return Err(error),
            }
        }
        state.poll();
        Ok(state.len() == 0)
    }

    pub fn position(&self) -> Position {
        let state = lock(&self.state);
        Position { head: state.head, tail: state.tail, len: state.len() }
    }

    pub fn stats(&self) -> RingStats {
        lock(&self.state).stats
    }

    pub fn size(&self) -> u32 {
        self.size
    }

    pub fn burst(&self) -> u32 {
        self.burst
    }

    pub fn with_queue<R>(&self, action: impl FnOnce(&mut Q) -> R) -> R {
        action(&mut lock(&self.state).queue)
    }

    #[inline]
    pub fn queue_mut(&mut self) -> &mut Q {
        &mut self.state.get_mut().unwrap_or_else(PoisonError::into_inner).queue
    }
}

impl<Q: SendQueue> State<Q> {
    fn after(&self, slot: u32) -> u32 {
        if slot as usize + 1 == self.slots.len() { 0 } else { slot + 1 }
    }

    /// How far `slot` lies ahead of the tail.
    fn distance(&self, slot: u32) -> u32 {
        if slot >= self.tail { slot - self.tail } else { slot + self.slots.len() as u32 - self.tail }
    }

    fn len(&self) -> u32 {
        self.distance(self.head)
    }

    fn make_room(&mut self) -> bool {
        if self.after(self.head) == self.tail {
            self.poll();
        }
        self.after(self.head) != self.tail
    }

    fn poll(&mut self) -> usize {
        let mut taken = 0;
        while let Some(Completion { slot, error }) = self.queue.poll() {
            taken += 1;
            let outstanding = self.slots.get(slot as usize).is_some_and(Option::is_some);
            self.stats.completions += 1;
            self.stats.failed_completions += u64::from(error.is_some() || !outstanding);
            while outstanding && self.tail != slot {
                self.tail = self.after(self.tail);
                if let Some(item) = self.slots[self.tail as usize].take() {
                    self.queue.release(item, error.filter(|_| self.tail == slot));
                }
            }
        }
        taken
    }
}
