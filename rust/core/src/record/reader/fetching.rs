//! The reader's side of offers. The bytes go straight to the buffer of a receive, or else to the stash.

use std::mem::MaybeUninit;

use super::{Reader, Receiving};
use crate::record::{Fetch, Fetched, HEADER, Offer, Record, Source};
use crate::sys::copy;
use crate::{Error, Result};

/// Stopping a fetch wastes its bytes, and costs a queue pair. So after a receive has given up half-way, this many
/// long messages go through the stash, where a fetch outlasts a timeout.
const STASHED_AFTER_CANCEL: u8 = 4;

#[derive(Default)]
pub(super) struct Offers {
    /// The offer at the head of the stream.
    open: Option<Offer>,
    fetch: Option<Box<dyn Fetch>>,
    /// The open offer's fetch was stopped half-way, so its bytes must come as parts.
    must_decline: bool,
    /// How many of the next long messages go through the stash.
    to_stash: u8,
}

impl Offers {
    /// Whether the long message that is beginning goes through the stash.
    pub fn takes_stash(&mut self) -> bool {
        let stashes = self.to_stash > 0;
        self.to_stash -= u8::from(stashes);
        stashes
    }

    fn close(&mut self) -> Option<Offer> {
        (self.fetch, self.must_decline) = (None, false);
        self.open.take()
    }
}

impl Reader {
    pub fn allow_offers(&mut self) {
        self.offers = Some(Box::default());
    }

    /// With an offer or a mark at the head of the stream: passes it if the writer has gone on, which it does
    /// only after our answer or to withdraw the message. Returns whether it did.
    #[cold]
    pub(super) fn pass_offer(
        &mut self,
        source: &mut dyn Source,
        head: Record,
        missing: usize,
    ) -> Result<bool> {
        let Some(offers) = &mut self.offers else { return Ok(false) };
        let (failure, mut end) = (source.failure(), head.size());
        if let Record::Offer(len) = head {
            match source.peek(end)? {
                None => return failure.map_or(Ok(false), Err),
                Some(Record::Mark) if len < missing => end += HEADER,
                Some(_) => return Err(Error::protocol("an offer does not fit its message")),
            }
            let mut payload = [0; Offer::PAYLOAD];
            // SAFETY: `read` writes only initialised bytes.
            source.read(unsafe { copy::as_target(&mut payload) });
            offers.open.get_or_insert(Offer::parse(len, payload));
        }
        if source.peek(end)?.is_none() {
            return failure.map_or(Ok(false), Err);
        }
        offers.close();
        source.advance(head);
        Ok(true)
    }

    /// Gets on with the offer that has blocked a step, if one has. `start` gives `None` to decline it.
    /// `All` and `Failed` must be followed by `answer`.
    ///
    /// # Safety
    /// If the receive has begun, `to` is its buffer, and is not dropped before the receive is done, `cancel` or `end`.
    pub unsafe fn fetch(
        &mut self,
        state: &Receiving,
        to: &mut [MaybeUninit<u8>],
        start: impl FnOnce(Offer) -> Option<Box<dyn Fetch>>,
    ) -> Result<Fetched> {
        let (Some(offers), Some(partial)) = (&mut self.offers, &mut self.partial) else {
            return Ok(Fetched::Waiting);
        };
        let Some(offer) = offers.open else { return Ok(Fetched::Waiting) };
        let place = if state.has_begun {
            &mut to[state.filled..]
        } else {
            partial.stays_in_stash = true;
            partial.stash.spare(offer.len, partial.total)?
        };
        if offers.fetch.is_none() && !offers.must_decline {
            offers.fetch = start(offer);
        }
        let Some(fetch) = &mut offers.fetch else { return Ok(Fetched::Failed) };
        // SAFETY: while the offer is open no part is read, so the place stays where it is. A receive keeps its
        // buffer until it has finished or called `cancel`, and whatever drops the stash closes the offer first.
        let fetched = unsafe { fetch.step(place[..offer.len].as_mut_ptr().cast()) };
        if matches!(fetched, Fetched::All | Fetched::Failed) {
            offers.fetch = None;
        }
        Ok(fetched)
    }

    /// Moves past the open offer, and returns the bytes gained. The writer must be told the new position.
    ///
    /// # Safety
    /// `taken` only if `fetch` has just returned `All` for this `state`.
    pub unsafe fn answer(&mut self, source: &mut dyn Source, state: &mut Receiving, taken: bool) -> usize {
        let Some(Offer { len, .. }) = self.offers.as_mut().and_then(|offers| offers.close()) else {
            return 0;
        };
        source.advance(Record::Offer(len));
        let Some(partial) = self.partial.as_mut().filter(|_| taken) else { return 0 };
        source.advance(Record::Mark);
        if state.has_begun {
            state.filled += len;
        } else {
            // SAFETY: the fetch has written these bytes.
            unsafe { partial.stash.extend(len) };
        }
        len
    }

    /// A receive is giving up, and takes its buffer with it.
    pub(super) fn stop_fetching(&mut self, state: &Receiving) {
        let Some(offers) = self.offers.as_mut().filter(|offers| offers.open.is_some()) else { return };
        offers.to_stash = STASHED_AFTER_CANCEL;
        if state.has_begun {
            offers.must_decline |= offers.fetch.take().is_some();
        }
    }
}
