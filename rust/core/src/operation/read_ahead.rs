//! When the progress thread reads ahead on a connection.
//!
//! A link knocks when its peer may be waiting for room. Reading ahead costs a copy, so the progress thread
//! first gives a program that has been receiving a moment to come back for the message itself.
#![allow(unsafe_code)]

use std::sync::Arc;

use crate::Result;
use crate::budget::Budget;
use crate::progress::Next;
use crate::record::{Reader, Receiving};
use crate::sys::time::{MICROSECOND, MILLISECOND, SECOND};
use crate::transport::Receiver;
use crate::wake::wait::{Step, done};
use crate::wake::watch::Watch;

/// How long a program that has been receiving may stay away. The time doubles while it keeps coming back.
const FIRST_PAUSE: u64 = 500 * MICROSECOND;
const LONGEST_PAUSE: u64 = 4 * MILLISECOND;
/// How often the progress thread looks at a peer that it cannot help.
const LOOK_AGAIN: u64 = SECOND;

pub struct ReadAhead {
    connection: u64,
    budget: Arc<Budget>,
    knock: Arc<Watch>,
    /// Whether the peer was waiting for us at the last look.
    pub holds_up_peer: bool,
    /// A count of what the program has done, as it was last seen.
    activity: u64,
    pause: u64,
    paused_until: u64,
    /// The bytes that may still be searched before the next knock. A faulty peer's stream can have no end.
    allowance: u64,
}

impl ReadAhead {
    pub fn new(connection: u64, budget: Arc<Budget>, knock: Arc<Watch>) -> Self {
        Self {
            connection,
            budget,
            knock,
            holds_up_peer: false,
            activity: 0,
            pause: 0,
            paused_until: 0,
            allowance: 0,
        }
    }

    pub fn is_due(&self) -> bool {
        self.holds_up_peer || self.knock.is_posted()
    }

    /// Until when to leave the connection to the program, given a count of what that has done.
    pub fn pause(&mut self, activity: u64, now: u64) -> Option<u64> {
        if now >= self.paused_until && std::mem::replace(&mut self.activity, activity) != activity {
            self.pause = (2 * self.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
            self.paused_until = now + self.pause;
        }
        Some(self.paused_until).filter(|&until| now < until)
    }

    /// One bounded step, for when no receive is queued.
    pub fn step(&mut self, receiver: &mut Receiver, reader: &mut Reader, now: u64) -> Next {
        if self.knock.reset() {
            self.allowance = 2 * reader.capacity();
        }
        (self.pause, self.holds_up_peer) = (0, true);
        // The program's next receive reports any error.
        match self.try_step(receiver, reader).unwrap_or(Step::Done(reader.ended().is_none())) {
            Step::Done(is_waiting) => {
                self.holds_up_peer = is_waiting;
                if is_waiting { Next::At(now + LOOK_AGAIN) } else { Next::Idle }
            }
            step => Next::after(&step),
        }
    }

    /// It is done when there is nothing that it can do, and then says whether the peer is waiting all the same.
    fn try_step(&mut self, receiver: &mut Receiver, reader: &mut Reader) -> Result<Step<bool>> {
        if self.allowance == 0 {
            return Ok(Step::Done(false));
        }
        let found = receiver.with_source(|source| reader.find_long(source))?;
        if let Step::Moved(bytes) = found {
            self.allowance = self.allowance.saturating_sub(bytes as u64);
        }
        let Some(long) = done!(found) else { return Ok(Step::Done(receiver.is_backlogged())) };
        if !(long.has_room && long.is_claimed) {
            let Some(claim) = long.has_room.then(|| self.budget.claim(long.total, self.connection)).flatten()
            else {
                return Ok(Step::Done(true));
            };
            reader.attach_claim(long, claim);
        }
        let step = receiver.with_source(|source| reader.read_ahead(source, long))?;
        // SAFETY: a receive that has not begun gives no buffer to write to.
        let step = unsafe { receiver.or_fetch(step, reader, &mut Receiving::default(), &mut []) }?;
        Ok(step.map(|()| true))
    }
}
