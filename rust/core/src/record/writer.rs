//! Cutting messages into records, within the window.

use super::{Geometry, HEADER, MOST_OFFER, Offer, PART, Record, STEP, Sink};
use crate::buffer::SendBuffer;
use crate::wake::wait::Step;
use crate::{Error, Result};

/// The most that a message writes without asking for room: its `Begin`, an offer with its mark, and its `Abort`.
const UNASKED: u64 = 8 * HEADER;

/// How far one message has got. Dropping it half-way needs `Writer::withdraw`.
#[derive(Clone, Default)]
pub struct Sending {
    total: usize,
    sent: usize,
    /// The part that comes next, and the place in it.
    index: usize,
    offset: usize,
    begun: bool,
    /// The length of the offer that awaits its answer, or 0.
    offered: usize,
}

impl Sending {
    pub fn new(buffer: &dyn SendBuffer) -> Self {
        let parts = (0..).map_while(|index| buffer.part(index));
        Self { total: parts.fold(0, |sum, part| sum.saturating_add(part.len())), ..Self::default() }
    }

    /// What is left of the part that comes next.
    fn rest<'a>(&self, buffer: &'a dyn SendBuffer) -> &'a [u8] {
        &buffer.part(self.index).expect("the parts add up to the total")[self.offset..]
    }

    pub(crate) fn total(&self) -> u64 {
        self.total as u64
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.begun
    }

    pub(crate) fn has_offered(&self) -> bool {
        self.offered > 0
    }

    /// How many of the bytes that come next one offer can cover. The last byte is left for the commit.
    pub(crate) fn offerable_len(&self) -> usize {
        (self.total - self.sent - 1).min(MOST_OFFER)
    }

    /// The next `len` bytes, as they lie in the parts. No piece is empty.
    pub(crate) fn pieces<'a>(
        &self,
        buffer: &'a dyn SendBuffer,
        mut len: usize,
    ) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let mut place = self.clone();
        std::iter::from_fn(move || (len > 0).then(|| place.next_piece(buffer, &mut len)))
            .filter(|piece| !piece.is_empty())
    }

    /// Moves past the next `len` bytes.
    pub(crate) fn skip(&mut self, buffer: &dyn SendBuffer, mut len: usize) {
        while len > 0 {
            self.next_piece(buffer, &mut len);
        }
    }

    /// Moves past the rest of the next part, or past `left` bytes of it, and takes as many from `left`.
    #[inline]
    fn next_piece<'a>(&mut self, buffer: &'a dyn SendBuffer, left: &mut usize) -> &'a [u8] {
        let rest = self.rest(buffer);
        let piece = &rest[..rest.len().min(*left)];
        (self.index, self.offset) = if piece.len() == rest.len() {
            (self.index + 1, 0)
        } else {
            (self.index, self.offset + piece.len())
        };
        (self.sent, *left) = (self.sent + piece.len(), *left - piece.len());
        piece
    }

    fn gather(&mut self, sink: &mut dyn Sink, buffer: &dyn SendBuffer, len: usize) {
        let mut left = len;
        while left > 0 {
            sink.write(len - left, self.next_piece(buffer, &mut left));
        }
    }
}

pub struct Writer {
    geometry: Geometry,
    max_message: u64,
    /// The end of the last aborted message. What lies before it is not charged to the window.
    floor: u64,
    /// A message has begun, and is neither finished nor withdrawn.
    is_half_way: bool,
    ended: Option<Error>,
    pub messages: u64,
    pub bytes: u64,
}

impl Writer {
    pub fn new(geometry: Geometry, max_message: u64) -> Self {
        Self { geometry, max_message, floor: 0, is_half_way: false, ended: None, messages: 0, bytes: 0 }
    }

    /// Whether `bytes` more keep the unread part of the stream, from `floor` on, within `limit`.
    #[inline(always)]
    fn fits(sink: &mut (impl Sink + ?Sized), floor: u64, bytes: u64, limit: u64) -> Result<bool> {
        let end = sink.written() + bytes;
        Ok(end - sink.consumed(false)?.max(floor) <= limit || end - sink.consumed(true)?.max(floor) <= limit)
    }

    #[inline(always)]
    fn fits_window(&self, sink: &mut (impl Sink + ?Sized), len: u64) -> Result<bool> {
        Self::fits(sink, self.floor, len, self.geometry.window + self.geometry.lag)
    }

    /// Writes a short message if nothing at all stands in its way.
    #[inline(always)]
    pub fn try_write(&mut self, sink: &mut (impl Sink + ?Sized), parts: &[&[u8]]) -> bool {
        let len = parts.iter().fold(0, |sum: u64, part| sum.saturating_add(part.len() as u64));
        let ready = len <= self.geometry.window.min(self.max_message).min(PART as u64)
            && self.ended.is_none()
            && sink.check().is_ok()
            && matches!(self.fits_window(sink, len), Ok(true))
            && matches!(sink.reserve(len as usize + 2 * HEADER as usize), Ok(true));
        if ready {
            if let [message] = parts {
                sink.put(message);
            } else {
                let mut at = 0;
                for part in parts {
                    sink.write(at, part);
                    at += part.len();
                }
                sink.commit(Record::Whole(at));
            }
            self.count(sink, len);
        }
        ready
    }

    /// `try_write` for each message until one does not go. Returns how many went.
    #[inline(always)]
    pub fn try_write_each(
        &mut self,
        sink: &mut impl Sink,
        messages: impl Iterator<Item: AsRef<[u8]>>,
    ) -> usize {
        messages.take_while(|message| self.try_write(sink, &[message.as_ref()])).count()
    }

    #[inline(always)]
    fn count(&mut self, sink: &mut (impl Sink + ?Sized), len: u64) {
        sink.finished(len);
        self.messages += 1;
        self.bytes += len;
    }

    pub fn step(
        &mut self,
        sink: &mut dyn Sink,
        message: &mut Sending,
        buffer: &dyn SendBuffer,
    ) -> Result<Step<()>> {
        if !self.admits(sink, message)? {
            return Ok(Step::Blocked);
        }
        let total = message.total as u64;
        let in_window = total <= self.geometry.window;
        // A message that fits the window has the memory for all of it before it begins.
        let left = message.total - message.sent;
        let len = if in_window { left } else { left.min(STEP) };
        if !sink.reserve(len + (len / PART + 4) * HEADER as usize)? {
            return Ok(Step::Blocked);
        }
        let before = message.sent;
        while message.sent - before < STEP {
            let len = PART.min(message.total - message.sent).min(STEP - (message.sent - before));
            let record = if len == message.total { Record::Whole(len) } else { Record::Part(len) };
            if !message.begun && len < message.total {
                sink.commit(Record::Begin(total));
                (message.begun, self.is_half_way) = (true, true);
            }
            // The `Begin` has gone even so, which tells the reader what it could read ahead.
            if !in_window && !Self::fits(sink, 0, record.size(), self.geometry.run_ahead)? {
                break;
            }
            message.gather(sink, buffer, len);
            sink.commit(record);
            if message.sent == message.total {
                self.is_half_way = false;
                self.count(sink, total);
                return Ok(Step::Done(()));
            }
        }
        Ok(match message.sent - before {
            0 => Step::Blocked,
            _ if in_window => Step::Committed,
            moved => Step::Moved(moved),
        })
    }

    /// A message that fits the window waits until all of it fits, and then never blocks or aborts.
    #[inline(always)]
    fn admits(&mut self, sink: &mut dyn Sink, message: &Sending) -> Result<bool> {
        self.ended.clone().map_or_else(|| sink.check(), Err)?;
        self.check_size(message)?;
        let Geometry { window, lag, .. } = self.geometry;
        match message.total() {
            _ if message.begun => Ok(true),
            total if total <= window => self.fits_window(sink, total),
            // A longer one begins behind a full window too, or the reader would not know to read it ahead.
            _ => Self::fits(sink, self.floor, 0, window + lag + self.geometry.overshoot()),
        }
    }

    /// Starts a message that is longer than the window, and sends none of its bytes.
    pub fn begin(&mut self, sink: &mut dyn Sink, message: &mut Sending) -> Result<Step<()>> {
        if !self.admits(sink, message)? {
            return Ok(Step::Blocked);
        }
        sink.commit(Record::Begin(message.total as u64));
        (message.begun, self.is_half_way) = (true, true);
        Ok(Step::Moved(0))
    }

    /// Offers the next bytes of a message that has begun. Until `answer` has one, it takes no other step.
    pub fn offer(&mut self, sink: &mut dyn Sink, message: &mut Sending, offer: Offer) -> Result<()> {
        self.admits(sink, message)?;
        sink.write(0, &offer.payload());
        sink.commit(Record::Offer(offer.len));
        sink.commit(Record::Mark);
        message.offered = offer.len;
        Ok(())
    }

    /// The bytes that the reader took of the offer, all or none, once it has said.
    pub fn answer(
        &mut self,
        sink: &mut dyn Sink,
        message: &mut Sending,
        buffer: &dyn SendBuffer,
    ) -> Result<Option<usize>> {
        self.admits(sink, message)?;
        let taken = match sink.written() - sink.consumed(true)? {
            0 => message.offered,
            HEADER => 0,
            _ => return Ok(None),
        };
        message.offered = 0;
        message.skip(buffer, taken);
        Ok(Some(taken))
    }

    pub fn check_size(&self, message: &Sending) -> Result<()> {
        let (size, limit) = (message.total(), self.max_message);
        if size > limit { Err(Error::TooLarge { size, limit }) } else { Ok(()) }
    }

    pub fn is_half_way(&self) -> bool {
        self.is_half_way
    }

    pub fn is_long(&self, message: &Sending) -> bool {
        message.total as u64 > self.geometry.window
    }

    /// Takes back the half-written message, if there is one.
    pub fn withdraw(&mut self, sink: &mut dyn Sink) {
        if std::mem::take(&mut self.is_half_way) && sink.check().is_ok() {
            sink.commit(Record::Abort);
            // Only what the room for running ahead covers is free. The rest counts against the window until read.
            if matches!(Self::fits(sink, 0, 0, self.geometry.run_ahead + UNASKED), Ok(true)) {
                self.floor = sink.written();
            }
        }
    }

    /// Ends the stream, withdrawing any half-written message. Later sends fail with `reason`.
    pub fn end(&mut self, sink: &mut dyn Sink, reason: Error) {
        self.withdraw(sink);
        if self.ended.replace(reason).is_none() && sink.check().is_ok() {
            sink.commit(Record::End);
        }
    }

    /// Stops without a word to the peer.
    pub fn discard(&mut self) {
        (self.is_half_way, self.ended) = (false, Some(Error::CLOSED));
    }
}
