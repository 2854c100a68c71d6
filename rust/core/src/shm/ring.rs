//! The two ends of a ring of records.
//!
//! A record's header is its ready mark. The writer zeroes the next header before it sets this one, so the
//! reader never takes old payload for a mark, and needs no shared head.

use std::mem::MaybeUninit;
use std::ptr::copy_nonoverlapping;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::link::{Interest, Link, State};
use crate::framing::{HEADER, Record, Sink, Source};
use crate::{Error, Result};

struct Cursor {
    link: Arc<Link>,
    ring: *mut u8,
    capacity: usize,
    /// The next record's place in the ring, a multiple of 8, and its place in the stream.
    at: usize,
    position: u64,
}

// SAFETY: `ring` points into the mapping that `link` keeps alive.
unsafe impl Send for Cursor {}

impl Cursor {
    fn new(link: Arc<Link>, outgoing: bool) -> Self {
        Self {
            ring: link.ring(outgoing),
            capacity: link.geometry.capacity as usize,
            link,
            at: 0,
            position: 0,
        }
    }

    /// The place in the ring `skip` bytes on.
    #[inline]
    fn ahead(&self, skip: usize) -> usize {
        assert!(skip <= self.capacity);
        let at = self.at + skip;
        if at >= self.capacity { at - self.capacity } else { at }
    }

    #[inline]
    fn header(&self, skip: u64) -> &AtomicU64 {
        // SAFETY: `ahead` is inside the ring, whose start and length are multiples of 8, as the mask makes this.
        unsafe { AtomicU64::from_ptr(self.ring.add(self.ahead(skip as usize) & !7).cast()) }
    }

    /// Where `len` bytes of payload from `offset` on lie: at the pointer as many as the count says, and the
    /// rest at the start of the ring.
    #[inline]
    fn payload(&self, offset: usize, len: usize) -> (*mut u8, usize) {
        assert!(len <= self.capacity);
        let at = self.ahead(HEADER as usize + offset);
        (self.ring.wrapping_add(at), len.min(self.capacity - at))
    }

    #[inline]
    fn advance(&mut self, record: Record) {
        self.at = self.ahead(record.size() as usize);
        self.position += record.size();
    }
}

pub struct Producer {
    cursor: Cursor,
    consumed: u64,
}

impl Producer {
    pub fn new(link: Arc<Link>) -> Self {
        Self { cursor: Cursor::new(link, true), consumed: 0 }
    }

    /// Runs `action`, and wakes the reader if it wrote anything.
    #[inline]
    pub fn writing<R>(&mut self, action: impl FnOnce(&mut Self) -> R) -> R {
        let before = self.cursor.position;
        let result = action(self);
        if self.cursor.position != before {
            self.cursor.link.wake_peer(Interest::Data);
        }
        result
    }
}

impl Sink for Producer {
    #[inline]
    fn check(&self) -> Result<()> {
        // The failure is read first: a peer that closed before it went away has not been lost.
        let failure = self.cursor.link.failure();
        if self.cursor.link.peer_state() == State::Closed {
            Err(Error::PEER_CLOSED)
        } else {
            failure.map_or(Ok(()), Err)
        }
    }

    #[inline]
    fn written(&self) -> u64 {
        self.cursor.position
    }

    #[inline]
    fn consumed(&mut self, afresh: bool) -> Result<u64> {
        if afresh {
            let consumed = self.cursor.link.peer_consumed();
            if !(self.consumed..=self.cursor.position).contains(&consumed) {
                return Err(Error::protocol("its position in the shared ring is impossible"));
            }
            self.consumed = consumed;
        }
        Ok(self.consumed)
    }

    #[inline]
    fn write(&mut self, at: usize, bytes: &[u8]) {
        let (place, first) = self.cursor.payload(at, bytes.len());
        // SAFETY: `payload` keeps both pieces inside the ring, and no reference to the ring's bytes exists.
        unsafe {
            copy_nonoverlapping(bytes.as_ptr(), place, first);
            if first < bytes.len() {
                copy_nonoverlapping(bytes.as_ptr().add(first), self.cursor.ring, bytes.len() - first);
            }
        }
    }

    #[inline]
    fn commit(&mut self, record: Record) {
        self.cursor.header(record.size()).store(0, Relaxed);
        self.cursor.header(0).store(record.encode(), Release);
        self.cursor.advance(record);
    }
}

pub struct Consumer {
    cursor: Cursor,
    /// The position at which the writer is next told.
    publish_at: u64,
}

impl Consumer {
    pub fn new(link: Arc<Link>) -> Self {
        Self { publish_at: link.geometry.lag, cursor: Cursor::new(link, false) }
    }
}

impl Source for Consumer {
    #[inline]
    fn peek(&self, skip: u64) -> Result<Option<Record>> {
        match self.cursor.header(skip).load(Acquire) {
            0 => Ok(None),
            header => Record::decode(header).map(Some),
        }
    }

    fn failure(&self) -> Option<Error> {
        self.cursor.link.failure()
    }

    #[inline]
    fn read(&self, to: &mut [MaybeUninit<u8>]) {
        let (place, first) = self.cursor.payload(0, to.len());
        let start = to.as_mut_ptr().cast::<u8>();
        // SAFETY: `payload` keeps both pieces inside the ring. A peer that writes meanwhile spoils only the
        // content of its own message.
        unsafe {
            copy_nonoverlapping(place, start, first);
            if first < to.len() {
                copy_nonoverlapping(self.cursor.ring, start.add(first), to.len() - first);
            }
        }
    }

    #[inline]
    fn advance(&mut self, record: Record) {
        self.cursor.advance(record);
        if self.cursor.position >= self.publish_at {
            self.publish_at = self.cursor.position + self.cursor.link.geometry.lag;
            self.cursor.link.publish(self.cursor.position);
        }
    }
}
