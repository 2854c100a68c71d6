//! The two ends of a ring of records.
//!
//! A record's header is its ready mark. The writer zeroes the next header before it sets this one, so the
//! reader never takes old payload for a mark, and needs no shared head.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::region::Bytes;
use super::segment::{Segment, State};
use super::strategy::{LONG_COPY, Strategy};
use crate::record::{HEADER, Record, Sink, Source};
use crate::sys::sync::AtomicU64;
use crate::wake::spin::has_own_core;
use crate::wake::wait::Interest;
use crate::{Error, Result};

/// A message this long will not stay in the cache, so fetching its destination first would be wasted.
const VAST: u64 = 8 << 20;
/// Once this much has been written, pages are committed ahead, in steps that double up to the second figure.
const FIRST_STEP: u64 = 16 << 10;
const LARGEST_STEP: u64 = 256 << 10;

const CACHE_LINE: u64 = 64;
/// How much of the ring `claim_ahead` claims at a time.
const CLAIM: u64 = 1 << 10;
/// A record this long takes enough cache lines at once by itself.
const CLAIMS_ITS_OWN: u64 = 256;

/// How often `glance` looks at an empty ring: about two microseconds' worth.
const GLANCES: usize = 64;
/// How much of the ring it fetches each time, at most.
const MOST_GLANCED: u64 = 6 * CACHE_LINE;

struct Cursor {
    segment: Arc<Segment>,
    /// Lies in the memory that `segment` keeps alive.
    ring: Bytes,
    capacity: usize,
    /// The next record's place in the ring, a multiple of 8, and its place in the stream.
    at: usize,
    position: u64,
}

impl Cursor {
    fn new(segment: Arc<Segment>, outgoing: bool) -> Self {
        Self {
            ring: segment.ring(outgoing),
            capacity: segment.geometry.capacity as usize,
            segment,
            at: 0,
            position: 0,
        }
    }

    /// The place in the ring `skip` bytes on.
    #[inline(always)]
    fn ahead(&self, skip: usize) -> usize {
        assert!(skip <= self.capacity);
        let at = self.at + skip;
        if at >= self.capacity { at - self.capacity } else { at }
    }

    #[inline(always)]
    fn header(&self, skip: u64) -> &AtomicU64 {
        // SAFETY: `ahead` is inside the ring, whose start and length are multiples of 8, as the mask makes this.
        unsafe { self.ring.word(self.ahead(skip as usize) & !7) }
    }

    /// Where `len` bytes of payload from `offset` on lie: at the place as many as the count says, and the
    /// rest at the start of the ring.
    #[inline(always)]
    fn payload(&self, offset: usize, len: usize) -> (usize, usize) {
        assert!(len <= self.capacity);
        let at = self.ahead(HEADER as usize + offset);
        (at, len.min(self.capacity - at))
    }

    #[inline(always)]
    fn write(&self, offset: usize, bytes: &[u8]) {
        let (place, first) = self.payload(offset, bytes.len());
        // SAFETY: `payload` keeps both pieces inside the ring.
        unsafe {
            self.ring.write(place, &bytes[..first], false);
            if first < bytes.len() {
                self.ring.write(0, &bytes[first..], false);
            }
        }
    }

    #[inline(always)]
    fn read(&self, to: &mut [MaybeUninit<u8>], past_cache: bool) {
        let (place, first) = self.payload(0, to.len());
        // SAFETY: `payload` keeps both pieces inside the ring.
        unsafe {
            self.ring.read(place, &mut to[..first], past_cache);
            if first < to.len() {
                self.ring.read(0, &mut to[first..], past_cache);
            }
        }
    }

    #[inline(always)]
    fn advance(&mut self, record: Record) {
        self.at = self.ahead(record.size() as usize);
        self.position += record.size();
    }
}

pub struct Producer {
    cursor: Cursor,
    consumed: u64,
    strategy: Strategy,
    /// The position at which more pages are committed. Only the first lap has one.
    populate_at: u64,
    /// The position up to which `claim_ahead` has been.
    claimed: u64,
}

impl Producer {
    pub fn new(segment: Arc<Segment>) -> Self {
        Self {
            cursor: Cursor::new(segment, true),
            consumed: 0,
            strategy: Strategy::default(),
            populate_at: FIRST_STEP,
            claimed: 0,
        }
    }

    #[inline(never)]
    fn write_long(&mut self, at: usize, bytes: &[u8]) {
        let Self { cursor, strategy, .. } = self;
        let (place, first) = cursor.payload(at, bytes.len());
        for (place, bytes) in [(place, &bytes[..first]), (0, &bytes[first..])] {
            // SAFETY: `payload` keeps both parts inside the ring, and the strategy only cuts them up.
            strategy.write(place, bytes, |place, piece, bypass| unsafe {
                cursor.ring.write(place, piece, bypass)
            });
        }
    }

    #[inline(always)]
    fn clear_after(&mut self, record: Record) {
        self.cursor.header(record.size()).store(0, Relaxed);
    }

    #[inline(always)]
    fn mark(&mut self, record: Record) {
        self.cursor.header(0).store(record.encode(), Release);
        self.cursor.advance(record);
    }

    /// Takes the next free cache lines from the reader's core, all at once. Otherwise the fence behind each short
    /// message waits for one or two of them, which takes longer than the rest of the call. It has to store to them:
    /// prefetching them for writing gains nothing.
    #[inline(never)]
    fn claim_ahead(&mut self) {
        let Cursor { position, capacity, .. } = self.cursor;
        self.claimed = (position + CLAIM).min(self.consumed + capacity as u64);
        for at in
            (position.next_multiple_of(CACHE_LINE) + CACHE_LINE..self.claimed).step_by(CACHE_LINE as usize)
        {
            self.cursor.header(at - position).store(0, Relaxed);
        }
    }

    /// A fault for each page would slow one short message in 60, on each side.
    #[cold]
    fn populate(&mut self) {
        let (from, capacity) = (self.cursor.position / FIRST_STEP * FIRST_STEP, self.cursor.capacity as u64);
        let end = (from + from.min(LARGEST_STEP)).min(capacity);
        self.cursor.ring.populate(from as usize, end.saturating_sub(from) as usize);
        self.populate_at = if end < capacity { end } else { u64::MAX };
    }

    /// Runs `action`, and wakes the reader if it wrote anything.
    #[inline(always)]
    pub fn writing<R>(&mut self, action: impl FnOnce(&mut Self) -> R) -> R {
        let before = self.cursor.position;
        let result = action(self);
        if self.cursor.position != before {
            self.cursor.segment.wake_peer(Interest::Data);
            self.cursor.segment.show_activity(true, self.cursor.position);
            if self.cursor.position >= self.populate_at {
                self.populate();
            }
        }
        result
    }
}

impl Sink for Producer {
    #[inline(always)]
    fn check(&self) -> Result<()> {
        if self.cursor.segment.is_healthy() {
            return Ok(());
        }
        // The failure is read first: a peer that closed before it went away has not been lost.
        let failure = self.cursor.segment.failure();
        if self.cursor.segment.peer_state() == State::Closed {
            Err(Error::PEER_CLOSED)
        } else {
            failure.map_or(Ok(()), Err)
        }
    }

    #[inline(always)]
    fn reserve(&mut self, _len: usize) -> Result<bool> {
        Ok(!self.cursor.segment.lacks_peer.load(Acquire))
    }

    #[inline(always)]
    fn written(&self) -> u64 {
        self.cursor.position
    }

    #[inline(always)]
    fn consumed(&mut self, afresh: bool) -> Result<u64> {
        if afresh {
            let consumed = self.cursor.segment.peer_consumed();
            if !(self.consumed..=self.cursor.position).contains(&consumed) {
                return Err(Error::protocol("its position in the shared ring is impossible"));
            }
            self.consumed = consumed;
        }
        Ok(self.consumed)
    }

    #[inline(always)]
    fn write(&mut self, at: usize, bytes: &[u8]) {
        if bytes.len() < LONG_COPY {
            self.cursor.write(at, bytes);
        } else {
            self.write_long(at, bytes);
        }
    }

    #[inline(always)]
    fn commit(&mut self, record: Record) {
        if let Record::Begin(total) = record {
            let segment = &self.cursor.segment;
            segment.owes_knock.store(total > segment.geometry.window, Relaxed);
        }
        self.clear_after(record);
        self.mark(record);
    }

    /// The far end goes first, which leaves the reader less time to take back the line that it spins on.
    #[inline(always)]
    fn put(&mut self, message: &[u8]) {
        let record = Record::Whole(message.len());
        self.clear_after(record);
        self.write(0, message);
        self.mark(record);
        if record.size() < CLAIMS_ITS_OWN && self.cursor.position + record.size() >= self.claimed {
            self.claim_ahead();
        }
    }
}

pub struct Consumer {
    cursor: Cursor,
    /// The position at which the writer is next told.
    publish_at: u64,
    /// What is still to come of a `VAST` message.
    vast_left: u64,
    /// The size of the last record, as a guess at the next.
    last_size: u64,
}

impl Consumer {
    pub fn new(segment: Arc<Segment>) -> Self {
        Self {
            publish_at: segment.geometry.lag,
            cursor: Cursor::new(segment, false),
            vast_left: 0,
            last_size: 0,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.cursor.header(0).load(Relaxed) == 0
    }

    pub fn is_backlogged(&self) -> bool {
        self.cursor.segment.peer_waits() && !self.is_empty()
    }

    /// Spins very briefly for a record. Its other cache lines, as far as they can be guessed, are fetched beside its
    /// first, which saves a second trip to the writer's core.
    #[inline(never)]
    pub fn glance(&self) {
        let end = (self.cursor.at as u64 % CACHE_LINE + self.last_size).min(MOST_GLANCED);
        for _ in 0..if has_own_core() { GLANCES } else { 0 } {
            for line in 1..end.div_ceil(CACHE_LINE).max(2) {
                self.cursor.ring.prefetch(self.cursor.at + (line * CACHE_LINE) as usize);
            }
            if !self.is_empty() {
                return;
            }
            std::hint::spin_loop();
        }
    }

    #[inline(never)]
    fn read_vast(&self, to: &mut [MaybeUninit<u8>]) {
        self.cursor.read(to, true);
    }
}

impl Source for Consumer {
    fn position(&self) -> u64 {
        self.cursor.position
    }

    #[inline(always)]
    fn header(&self, skip: u64) -> Option<u64> {
        Some(self.cursor.header(skip).load(Acquire)).filter(|&header| header != 0)
    }

    #[inline(always)]
    fn reaches(&self, _end: u64) -> bool {
        true
    }

    fn failure(&self) -> Option<Error> {
        self.cursor.segment.failure()
    }

    #[inline(always)]
    fn read(&self, to: &mut [MaybeUninit<u8>]) {
        if self.vast_left == 0 { self.cursor.read(to, false) } else { self.read_vast(to) }
    }

    #[inline(always)]
    fn advance(&mut self, record: Record) {
        self.cursor.advance(record);
        self.cursor.segment.show_activity(false, self.cursor.position);
        self.last_size = record.size();
        self.vast_left = match record {
            Record::Begin(total @ VAST..) => total,
            Record::Part(len) => self.vast_left.saturating_sub(len as u64),
            _ => 0,
        };
        if self.cursor.position >= self.publish_at {
            self.publish_at = self.cursor.position + self.cursor.segment.geometry.lag;
            self.cursor.segment.publish(self.cursor.position);
        }
    }
}

#[cfg(all(test, not(feature = "loom")))]
mod tests {
    use super::super::region::Region;
    use super::*;
    use crate::record::Geometry;
    use crate::sys::copy::as_target;
    use crate::sys::memory::Mapping;

    #[test]
    fn claiming_ahead_spares_the_unread_records_of_a_full_ring() {
        let geometry = Geometry { window: 4000, lag: 1, run_ahead: 0, capacity: 4096 };
        let size = Segment::size(geometry);
        let file = Mapping::create_file(size).unwrap();
        let [near, far] = [0, 1].map(|side| {
            let region = Region::new(Mapping::shared(&file, size).unwrap(), size).unwrap();
            Arc::new(Segment::new(region, geometry, side, 0))
        });
        let (mut producer, mut consumer) = (Producer::new(near), Consumer::new(far));
        let message = |number: usize| vec![(number % 255 + 1) as u8; number % 200];
        let mut sent = 0;
        for number in 0..5000 {
            let consumed = producer.consumed(true).unwrap();
            while producer.written() + Record::Whole(message(sent).len()).size() + HEADER <= consumed + 4096 {
                producer.put(&message(sent));
                sent += 1;
            }
            let mut received = vec![0; consumer.peek_whole().unwrap()];
            // SAFETY: `read` writes only initialised bytes.
            consumer.read(unsafe { as_target(&mut received) });
            consumer.advance(Record::Whole(received.len()));
            assert_eq!(received, message(number));
        }
    }
}
