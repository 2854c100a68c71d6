//! Putting messages together again. Every record is checked, because the peer may write anything.
#![allow(unsafe_code)]

mod fetching;

use std::mem::MaybeUninit;

use self::fetching::Offers;
use super::{Geometry, HEADER, Record, STEP, Source, Target};
use crate::sys::copy::copy;
use crate::sys::memory;
use crate::wake::wait::Step;
use crate::{Error, Result, sys};

/// The bytes of headers that one step passes over.
const PASS_OVER: usize = 4096 * HEADER as usize;

/// A message whose `Begin` has been read.
struct Partial {
    total: usize,
    /// What has been taken off the stream and lies in no caller's buffer.
    stash: Vec<u8>,
    /// It is finished in the stash, even while that is empty.
    aside: bool,
}

/// How far one receive has got. Dropping it half-way needs `Reader::cancel`.
#[derive(Default)]
pub struct Receiving {
    filled: usize,
    has_turn: bool,
}

pub struct Reader {
    geometry: Geometry,
    max_message: u64,
    /// The state of RDMA offers; `None` unless the connection is on verbs. An RDMA read may be writing to the
    /// stash, so this field is dropped first.
    offers: Option<Box<Offers>>,
    partial: Option<Partial>,
    /// The thread whose buffer holds part of the next message.
    turn: Option<usize>,
    /// Whether anybody has had to wait for the turn since this was last taken.
    pub turn_wanted: bool,
    /// What every later call raises.
    ended: Option<Error>,
    pub messages: u64,
    pub bytes: u64,
}

impl Reader {
    pub fn new(geometry: Geometry, max_message: u64) -> Self {
        let (offers, partial, turn, ended) = (None, None, None, None);
        Self {
            geometry,
            max_message,
            offers,
            partial,
            turn,
            turn_wanted: false,
            ended,
            messages: 0,
            bytes: 0,
        }
    }

    /// Takes up to `limit` short messages, while nothing at all stands in their way. Returns how many.
    #[inline(always)]
    pub fn try_read(&mut self, source: &mut impl Source, target: &mut impl Target, limit: usize) -> usize {
        if self.partial.is_some() || self.ended.is_some() {
            return 0;
        }
        let mut count = 0;
        while count < limit
            && let Some(len) = source.peek_whole()
            && len as u64 <= self.max_message
            && let Some(place) = target.reserve(len)
        {
            source.read(place);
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
        (self.ended, self.partial, self.turn) = (Some(reason), None, None);
    }

    pub fn ended(&self) -> Option<&Error> {
        self.ended.as_ref()
    }

    pub fn is_idle(&self) -> bool {
        self.turn.is_none()
    }

    fn next_record(&mut self, source: &impl Source) -> Result<Option<Record>> {
        let next =
            source.peek(0).and_then(|record| match (record, record.is_none().then(|| source.failure())) {
                (None, Some(Some(failure))) => source.peek(0)?.map(Some).ok_or(failure),
                _ => Ok(record),
            });
        next.or_else(|error| self.fail(error))
    }

    /// The next record of a message that lacks `missing` bytes: a `Part` that fits, or `Abort`.
    fn next_part(&mut self, source: &mut impl Source, missing: usize) -> Result<Option<Record>> {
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

    /// Looks over the parts that have arrived, for `missing` bytes. Returns their length in the stream, and
    /// whether they complete the message (`Some(true)`) or end in its abort (`Some(false)`).
    fn look_ahead(&self, source: &impl Source, mut missing: usize) -> (u64, Option<bool>) {
        let mut skip = 0;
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
    pub fn next_size(&mut self, source: &mut impl Source) -> Result<Step<usize>> {
        // A few of them must not make a call with no time to wait miss the message behind. But a faulty peer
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
    fn size_or_pass_over(&mut self, source: &mut impl Source) -> Result<Step<usize>> {
        self.ended.clone().map_or(Ok(()), Err)?;
        if self.turn == Some(sys::thread_id()) {
            return Err(Error::Invalid(
                "this thread is already half-way through a receive on the connection",
            ));
        }
        if self.turn.is_some() {
            self.turn_wanted = true;
            return Ok(Step::Blocked);
        }
        let (total, missing) = match &self.partial {
            Some(partial) => (partial.total, partial.total - partial.stash.len()),
            None => match self.next_record(source)? {
                None => return Ok(Step::Blocked),
                Some(Record::Whole(len)) if len as u64 <= self.max_message => return Ok(Step::Done(len)),
                Some(record @ Record::Begin(total)) if total <= self.max_message => {
                    source.advance(record);
                    let aside = total > self.geometry.window
                        && self.offers.as_mut().is_some_and(|offers| offers.takes_stash());
                    self.partial = Some(Partial { total: total as usize, stash: Vec::new(), aside });
                    (total as usize, total as usize)
                }
                Some(Record::End) => return self.fail(Error::Ended),
                Some(_) => return self.fail(Error::protocol("a message is too long or has no start")),
            },
        };
        if total as u64 > self.geometry.window
            && let (mut doomed, Some(false)) = self.look_ahead(source, missing)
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

    /// Done once a receive would not block. It moves the next message off the stream if it must.
    pub fn make_ready(&mut self, source: &mut impl Source) -> Result<Step<()>> {
        match self.next_size(source)? {
            Step::Done(_) => {}
            Step::Moved(bytes) => return Ok(Step::Moved(bytes)),
            _ => return Ok(Step::Blocked),
        }
        let Some(partial) = &self.partial else { return Ok(Step::Done(())) };
        let in_window = partial.total as u64 <= self.geometry.window;
        match self.look_ahead(source, partial.total - partial.stash.len()) {
            (_, Some(true)) => Ok(Step::Done(())),
            // The rest comes without our help.
            (_, None) if in_window && source.failure().is_none() => Ok(Step::Blocked),
            _ => self.absorb(source),
        }
    }

    /// Moves parts to the stash. Memory follows what has arrived, not what was announced.
    fn absorb<T>(&mut self, source: &mut impl Source) -> Result<Step<T>> {
        let mut moved = 0;
        while let Some(missing @ 1..) =
            self.partial.as_ref().map(|partial| partial.total - partial.stash.len())
            && moved < STEP
            && let Some(record) = self.next_part(source, missing)?
        {
            match (record, &mut self.partial) {
                (Record::Part(len), Some(Partial { stash, .. })) => {
                    let more = stash.len().clamp(len, missing);
                    if stash.capacity() - stash.len() < len {
                        stash.try_reserve_exact(more).map_err(|_| Error::NoMemory(stash.len() + more))?;
                    }
                    source.read(&mut stash.spare_capacity_mut()[..len]);
                    // SAFETY: `read` has just written these bytes.
                    unsafe { stash.set_len(stash.len() + len) };
                }
                _ => self.partial = None,
            }
            source.advance(record);
            moved += record.size() as usize;
        }
        Ok(if moved == 0 { Step::Blocked } else { Step::Moved(moved) })
    }

    /// Receives into `to`, which stays the same from step to step. With `exact`, a next message of another
    /// size ends the attempt with `None`.
    pub fn step(
        &mut self,
        source: &mut impl Source,
        state: &mut Receiving,
        to: &mut [MaybeUninit<u8>],
        exact: bool,
    ) -> Result<Step<Option<usize>>> {
        self.ended.clone().map_or(Ok(()), Err)?;
        if !state.has_turn {
            let len = match self.next_size(source)? {
                Step::Done(len) => len,
                Step::Moved(bytes) => return Ok(Step::Moved(bytes)),
                _ => return Ok(Step::Blocked),
            };
            if exact && len != to.len() {
                return Ok(Step::Done(None));
            }
            if len > to.len() {
                return Err(Error::TooSmall { needed: len, offered: to.len() });
            }
            match &self.partial {
                None => {
                    source.read(&mut to[..len]);
                    source.advance(Record::Whole(len));
                    self.count(len);
                    return Ok(Step::Done(Some(len)));
                }
                // A message that has once been put aside is finished there, so that short timeouts do not
                // copy it back and forth.
                Some(Partial { stash, aside, .. }) if stash.len() < len && (*aside || !stash.is_empty()) => {
                    return self.absorb(source);
                }
                Some(_) => {
                    (self.turn, *state) = (Some(sys::thread_id()), Receiving { filled: 0, has_turn: true })
                }
            }
        }
        self.fill(source, state, to)
    }

    fn fill(
        &mut self,
        source: &mut impl Source,
        state: &mut Receiving,
        to: &mut [MaybeUninit<u8>],
    ) -> Result<Step<Option<usize>>> {
        let Partial { total, ref stash, .. } =
            *self.partial.as_ref().expect("the turn is for a partial message");
        let (before, from_stash) = (state.filled, !stash.is_empty());
        if from_stash {
            state.filled = total.min(before + 4 * STEP);
            copy(&stash[before..state.filled], &mut to[before..state.filled]);
        }
        while !from_stash
            && state.filled < total.min(before + STEP)
            && let Some(record) = self.next_part(source, total - state.filled)?
        {
            let Record::Part(len) = record else {
                source.advance(record);
                let moved = state.filled - before + HEADER as usize;
                (self.partial, self.turn, *state) = (None, None, Receiving::default());
                return Ok(Step::Moved(moved));
            };
            source.read(&mut to[state.filled..state.filled + len]);
            source.advance(record);
            state.filled += len;
        }
        if state.filled == total {
            (self.partial, self.turn, *state) = (None, None, Receiving::default());
            self.count(total);
            return Ok(Step::Done(Some(total)));
        }
        Ok(match state.filled - before {
            0 => Step::Blocked,
            // No deadline applies, or a short one could keep a message that has arrived from ever being read.
            _ if from_stash => Step::Moved(0),
            moved => Step::Moved(moved),
        })
    }

    /// Gives up a receive, keeping what `to` holds for the next one.
    pub fn cancel(&mut self, state: &mut Receiving, to: &[MaybeUninit<u8>]) {
        self.stop_fetching(state);
        let Receiving { filled, has_turn: true } = std::mem::take(state) else { return };
        self.turn = None;
        if let Some(Partial { stash, .. }) = self.partial.as_mut().filter(|partial| partial.stash.is_empty())
        {
            if stash.try_reserve_exact(filled).is_err() {
                return self
                    .end(Error::lost(format!("no memory to keep {filled} bytes of an interrupted receive")));
            }
            memory::prefer_huge_pages(stash.spare_capacity_mut());
            // SAFETY: `fill` wrote the first `filled` bytes of this very buffer.
            stash.extend_from_slice(unsafe {
                std::slice::from_raw_parts(to[..filled].as_ptr().cast(), filled)
            });
        }
    }
}
