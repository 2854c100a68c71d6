//! What the two kinds of lane share: answering an offer, and resting after a failure.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use super::datagram::Link;
use crate::Result;
use crate::record::{Fetch, Fetched, Offer, Reader, Receiving};
use crate::sys::time::{MILLISECOND, SECOND, now};
use crate::wake::wait::Step;

const FIRST_BACKOFF: u64 = 10 * MILLISECOND;
const LONGEST_BACKOFF: u64 = 10 * SECOND;

/// After a failure, long messages go as datagrams for a time that doubles until `reset`.
#[derive(Default)]
pub struct Backoff {
    pause: u64,
    until: u64,
}

impl Backoff {
    /// The pause is at `least` this long.
    pub fn start(&mut self, least: u64) {
        self.pause = (2 * self.pause).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
        self.until = now() + self.pause.max(least);
    }

    pub fn is_over(&self) -> bool {
        now() >= self.until
    }

    pub fn reset(&mut self) {
        self.pause = 0;
    }
}

/// Gets on with the offer that has blocked the reader, if one has. `start` gives `None` to decline it.
///
/// # Safety
/// As for `Reader::fetch`.
pub unsafe fn fetch<T>(
    link: &Link,
    reader: &mut Reader,
    state: &mut Receiving,
    to: &mut [MaybeUninit<u8>],
    start: impl FnOnce(Offer) -> Option<Box<dyn Fetch>>,
) -> Result<Step<T>> {
    // SAFETY: the caller vouches for `to`.
    let taken = match unsafe { reader.fetch(state, to, start) }? {
        Fetched::Waiting => return Ok(Step::Blocked),
        Fetched::Some => return Ok(Step::Moved(0)),
        fetched => fetched == Fetched::All,
    };
    link.read(|source| {
        source.entry.channel.sender.send_notice();
        source.credit_due = true;
        // SAFETY: `taken` is what `fetch` has just said.
        Step::Moved(unsafe { reader.answer(source, state, taken) })
    })
}
