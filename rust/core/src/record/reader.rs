//! Putting messages together again. Every record is checked, because the peer may write anything.
#![allow(unsafe_code)]

mod ahead;
mod fetching;
mod framed;
mod receiving;

use self::ahead::Taken;
use self::fetching::Offers;
pub use self::framed::Framed;
pub use self::receiving::{Receiving, Supply};
use super::{Geometry, HEADER, Record, STEP, Source, Stash, Target};
use crate::budget::Claim;
use crate::wake::wait::{Step, done};
use crate::{Error, Result};

/// The bytes of headers that one step passes over.
const PASS_OVER: usize = 4096 * HEADER as usize;

/// A message whose `Begin` has been read.
struct Partial {
    total: usize,
    /// What has been taken off the stream and lies in no caller's buffer.
    stash: Stash,
    /// The message is finished in the stash before a receive takes it. That is so once a receive has given up on
    /// it, so that short timeouts do not copy it back and forth, and once a fetch has been aimed there.
    stays_in_stash: bool,
    /// Its share of `read_ahead`, if it is being read ahead.
    claim: Option<Claim>,
}

impl Partial {
    fn missing(&self) -> usize {
        self.total - self.stash.filled()
    }
}

pub struct Reader {
    geometry: Geometry,
    max_message: u64,
    /// A stash for a message of up to this size is reserved in one piece.
    read_ahead: u64,
    /// The state of offers; `None` unless the connection may have a lane. An RDMA read may be writing to the
    /// stash, so this field is dropped first.
    offers: Option<Box<Offers>>,
    partial: Option<Partial>,
    taken: Option<Box<Taken>>,
    /// The claim for a long message that has not begun, and the place of its `Begin`.
    claim: Option<(u64, Claim)>,
    /// The stream has no long message to read ahead before this place.
    scanned: u64,
    /// What every call raises once the messages that were taken are gone.
    ended: Option<Error>,
    pub messages: u64,
    pub bytes: u64,
}

impl Reader {
    pub fn new(geometry: Geometry, max_message: u64, read_ahead: u64) -> Self {
        let (offers, partial, taken, claim, scanned, ended, messages, bytes) = Default::default();
        Self {
            geometry,
            max_message,
            read_ahead,
            offers,
            partial,
            taken,
            claim,
            scanned,
            ended,
            messages,
            bytes,
        }
    }

    pub fn capacity(&self) -> u64 {
        self.geometry.capacity
    }

    /// Takes up to `limit` short messages, while nothing at all stands in their way. Returns how many.
    #[inline(always)]
    pub fn try_read(&mut self, source: &mut impl Source, target: &mut impl Target, limit: usize) -> usize {
        if self.partial.is_some() || self.ended.is_some() || self.taken.is_some() {
            return self.try_read_taken(target, limit);
        }
        let mut count = 0;
        while count < limit
            && let Some(len) = source.peek_whole()
            && len as u64 <= self.max_message
            && let Some(place) = target.reserve(len)
        {
            source.read(place);
            // SAFETY: `read` has filled the place.
            if !unsafe { target.accepts() } {
                break;
            }
            source.advance(Record::Whole(len));
            self.count(len);
            count += 1;
        }
        count
    }

    #[inline]
    fn count(&mut self, len: usize) {
        self.messages += 1;
        self.bytes += len as u64;
    }

    fn fail<T>(&mut self, error: Error) -> Result<T> {
        self.end(error.clone());
        Err(error)
    }

    pub fn end(&mut self, reason: Error) {
        self.offers = None;
        (self.ended, self.partial, self.claim) = (Some(reason), None, None);
    }

    /// Ends the stream for the program's own close, which drops what has not been received.
    pub fn close(&mut self) {
        self.end(Error::CLOSED);
        self.taken = None;
    }

    /// Whether a message that is longer than the window has begun, and has yet to arrive.
    pub fn awaits_long(&self) -> bool {
        self.partial
            .as_ref()
            .is_some_and(|partial| partial.total as u64 > self.geometry.window && partial.missing() > 0)
    }

    pub fn ended(&self) -> Option<&Error> {
        self.ended.as_ref()
    }

    fn partial(&mut self) -> &mut Partial {
        self.partial.as_mut().expect("a message has begun")
    }

    fn next_record(&mut self, source: &dyn Source) -> Result<Option<Record>> {
        let next =
            source.peek(0).and_then(|record| match (record, record.is_none().then(|| source.failure())) {
                (None, Some(Some(failure))) => source.peek(0)?.map(Some).ok_or(failure),
                _ => Ok(record),
            });
        next.or_else(|error| self.fail(error))
    }

    /// The next record of a message that lacks `missing` bytes: a `Part` that fits, or `Abort`.
    fn next_part(&mut self, source: &mut dyn Source, missing: usize) -> Result<Option<Record>> {
        loop {
            match self.next_record(source)? {
                Some(Record::Part(len)) if len <= missing => return Ok(Some(Record::Part(len))),
                record @ (None | Some(Record::Abort)) => return Ok(record),
                Some(record @ (Record::Offer(_) | Record::Mark)) if self.offers.is_some() => {
                    if !self.pass_offer(source, record, missing).or_else(|error| self.fail(error))? {
                        return Ok(None);
                    }
                }
                Some(_) => return self.fail(Error::protocol("a message's parts do not add up")),
            }
        }
    }

    /// Looks over the parts that have arrived from `skip` on, for `missing` bytes. Returns where they end, and
    /// whether they complete the message (`Some(true)`) or end in its abort (`Some(false)`).
    fn look_ahead(&self, source: &dyn Source, mut skip: u64, mut missing: usize) -> (u64, Option<bool>) {
        while missing > 0 && skip < self.geometry.capacity {
            match source.peek(skip) {
                Ok(Some(record @ Record::Part(len))) if len <= missing => {
                    (skip, missing) = (skip + record.size(), missing - len)
                }
                Ok(Some(record @ (Record::Offer(_) | Record::Mark))) if self.offers.is_some() => {
                    skip += record.size()
                }
                Ok(Some(Record::Abort)) => return (skip, Some(false)),
                _ => break,
            }
        }
        (skip, (missing == 0).then_some(true))
    }

    /// The size of the next message. Those that are known to be withdrawn are passed over.
    pub fn next_size(&mut self, source: &mut dyn Source) -> Result<Step<usize>> {
        self.taken_len().map_or_else(|| self.next_size_in_stream(source), |len| Ok(Step::Done(len)))
    }

    fn next_size_in_stream(&mut self, source: &mut dyn Source) -> Result<Step<usize>> {
        // A few withdrawn messages must not make a call with no time to wait miss the message behind. But a faulty peer
        // can fill a ring with them, which never ends, so beyond that they count towards the deadline.
        let mut passed = 0;
        while passed < PASS_OVER {
            match self.size_or_pass_over(source)? {
                Step::Moved(bytes) => passed += bytes,
                step => return Ok(step),
            }
        }
        Ok(Step::Moved(passed))
    }

    /// Passing over a message reads only its headers, so it moves only their bytes.
    fn size_or_pass_over(&mut self, source: &mut dyn Source) -> Result<Step<usize>> {
        self.ended.clone().map_or(Ok(()), Err)?;
        let (total, missing) = match &self.partial {
            Some(partial) => (partial.total, partial.missing()),
            None => match self.next_record(source)? {
                None => return Ok(Step::Blocked),
                Some(Record::Whole(len)) if len as u64 <= self.max_message => return Ok(Step::Done(len)),
                Some(record @ Record::Begin(total)) if total <= self.max_message => {
                    let claim =
                        self.claim.take_if(|(start, _)| *start <= source.position()).map(|(_, claim)| claim);
                    source.advance(record);
                    let stays_in_stash = total > self.geometry.window
                        && self.offers.as_mut().is_some_and(|offers| offers.takes_stash());
                    self.partial = Some(Partial {
                        total: total as usize,
                        stash: Stash::default(),
                        stays_in_stash,
                        claim,
                    });
                    (total as usize, total as usize)
                }
                Some(Record::End) => return self.fail(Error::Ended),
                Some(_) => return self.fail(Error::protocol("a message is too long or has no start")),
            },
        };
        if total as u64 > self.geometry.window
            && let (mut doomed, Some(false)) = self.look_ahead(source, 0, missing)
        {
            let mut moved = HEADER as usize;
            while let Some(record) = self.next_part(source, missing)? {
                source.advance(record);
                moved += HEADER as usize;
                if record == Record::Abort {
                    self.partial = None;
                    break;
                }
                let Some(left) = doomed.checked_sub(record.size()) else {
                    return self.fail(Error::protocol("records changed after they were written"));
                };
                doomed = left;
            }
            return Ok(Step::Moved(moved));
        }
        Ok(Step::Done(total))
    }

    /// Ready once a receive would not block. It moves the next message to the stash if it must, and if it
    /// `may_ask`, it first asks for a buffer to be that stash.
    pub fn make_ready(&mut self, source: &mut dyn Source, may_ask: bool) -> Result<Step<Supply<()>>> {
        let total = done!(self.next_size(source)?);
        let Some(partial) = self.partial.as_ref().filter(|_| self.taken.is_none()) else {
            return Ok(Step::Done(Supply::Ready(())));
        };
        let in_window = total as u64 <= self.geometry.window;
        match self.look_ahead(source, 0, partial.missing()) {
            (_, Some(true)) => Ok(Step::Done(Supply::Ready(()))),
            // The rest comes without our help.
            (_, None) if in_window && source.failure().is_none() => Ok(Step::Blocked),
            _ if may_ask && partial.stash.is_unused() => Ok(Step::Done(Supply::Needs(total))),
            _ => self.absorb(source),
        }
    }

    /// Moves parts to the stash.
    fn absorb<T>(&mut self, source: &mut dyn Source) -> Result<Step<T>> {
        let mut moved = 0;
        while let Some(missing @ 1..) = self.partial.as_ref().map(Partial::missing)
            && moved < STEP
            && let Some(record) = self.next_part(source, missing)?
        {
            match (record, &mut self.partial) {
                (Record::Part(len), Some(Partial { stash, total, .. })) => {
                    if *total as u64 <= self.read_ahead {
                        stash.reserve(*total);
                    }
                    source.read(stash.spare(len, *total)?);
                    // SAFETY: `read` has just written these bytes.
                    unsafe { stash.extend(len) };
                }
                _ => self.partial = None,
            }
            source.advance(record);
            moved += record.size() as usize;
        }
        Ok(if moved == 0 { Step::Blocked } else { Step::Moved(moved) })
    }
}
