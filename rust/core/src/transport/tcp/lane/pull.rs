//! The reader's side of a lane: the bytes of an offer go from the kernel straight to their place.
#![allow(unsafe_code)]

use std::io;
use std::mem::{MaybeUninit, replace};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use crc_fast::Digest;

use super::{Lane, Open, STEP, SUM, new_sum};
use crate::record::{Fetch, Fetched, MOST_OFFER, Offer, PART};
use crate::sys::lock;
use crate::sys::time::{NEVER, now};
use crate::transport::protection::{Opener, TAG};
use crate::wake::wait::Interest;

/// The most that earlier offers, withdrawn or declined, can have left in the two kernels' buffers.
const MOST_LEFT_BEHIND: u64 = 4 * MOST_OFFER as u64;

/// What has been read from a socket.
pub(super) struct Inflow {
    read: u64,
    /// With the number of the next chunk.
    opener: Option<(Opener, u64)>,
}

impl Inflow {
    pub fn new(opener: Option<Opener>, read: usize) -> Self {
        Self { read: read as u64, opener: opener.zip(Some(1)) }
    }
}

impl Lane {
    /// `None` if the offer is for a socket that we do not have, or its bytes cannot be the next on that.
    pub(crate) fn fetch(self: &Arc<Self>, offer: Offer) -> Option<Box<dyn Fetch>> {
        let open = self.open().filter(|open| open.number == offer.lane)?;
        let mut inflow = lock(&open.inflow);
        offer.address.checked_sub(inflow.read).filter(|&gap| gap <= MOST_LEFT_BEHIND)?;
        if let Some((_, counter)) = &mut inflow.opener {
            *counter = counter.checked_add(offer.key.wrapping_sub(*counter as u32).into())?.min(u64::MAX / 2);
        }
        let (lane, open) = (self.clone(), Arc::downgrade(&open));
        Some(Box::new(Pull { lane, open, offer, filled: 0, in_chunk: 0, tag: [0; TAG], sum: new_sum() }))
    }
}

struct Pull {
    lane: Arc<Lane>,
    open: Weak<Open>,
    offer: Offer,
    /// The bytes that are in place and have been checked.
    filled: usize,
    /// How much has come of the chunk behind those, whose tag comes last. In clear, the whole offer is one chunk, and
    /// its checksum is the tag.
    in_chunk: usize,
    tag: [u8; TAG],
    sum: Digest,
}

impl Pull {
    /// One system call. Returns the bytes that the kernel gave.
    fn read(&mut self, open: &Open, to: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
        let Inflow { read, opener } = &mut *lock(&open.inflow);
        let gap = self.offer.address.saturating_sub(*read) as usize;
        let mut receive =
            |body: &mut [MaybeUninit<u8>], tag: &mut [u8]| match open.socket.receive(body, tag)? {
                0 => Err(io::Error::from(io::ErrorKind::UnexpectedEof)),
                count => Ok((*read += count as u64, count).1),
            };
        let rest = &mut to[self.filled..];
        if gap > 0 {
            let most = rest.len().min(STEP).min(gap);
            return receive(&mut rest[..most], &mut []);
        }
        let (len, tag_len) = if opener.is_some() { (rest.len().min(PART), TAG) } else { (rest.len(), SUM) };
        let (start, end) = (self.in_chunk.min(len), len.min(self.in_chunk + STEP));
        let tag = &mut self.tag[self.in_chunk - start..if end == len { tag_len } else { 0 }];
        let count = receive(&mut rest[start..end], tag)?;
        self.in_chunk += count;
        // SAFETY: the kernel has written this much of the chunk.
        let body = unsafe { &mut *(&raw mut rest[..self.in_chunk.min(len)] as *mut [u8]) };
        if opener.is_none() {
            self.sum.update(&body[start..]);
        }
        if self.in_chunk == len + tag_len {
            let is_intact = match opener {
                Some((opener, counter)) => {
                    opener.open_apart(replace(counter, *counter + 1), &[], body, self.tag)
                }
                None => self.tag[..SUM] == self.sum.finalize().to_le_bytes()[..SUM],
            };
            if !is_intact {
                open.sockets.count(|stats| match opener {
                    Some(_) => stats.tcp_forged += 1,
                    None => stats.tcp_bad_checksum += 1,
                });
                return Err(io::ErrorKind::InvalidData.into());
            }
            (self.filled, self.in_chunk) = (self.filled + len, 0);
        }
        Ok(count)
    }

    fn set_starved(&self, open: &Open, is_starved: bool) {
        self.lane.set_blocked(Interest::Data, is_starved);
        if !is_starved || open.starved_since.load(Relaxed) == NEVER {
            open.starved_since.store(if is_starved { now() } else { NEVER }, Relaxed);
        }
    }
}

// SAFETY: `All` comes only once `filled` covers the offer, and nothing is written outside `step`.
unsafe impl Fetch for Pull {
    unsafe fn step(&mut self, to: *mut u8) -> Fetched {
        let Some(open) = self.open.upgrade() else { return Fetched::Failed };
        // SAFETY: the caller vouches for room for the offer.
        let (to, mut moved) = (unsafe { std::slice::from_raw_parts_mut(to.cast(), self.offer.len) }, 0);
        while moved < STEP && self.filled < self.offer.len {
            match self.read(&open, to) {
                Ok(count) => moved += count,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(_) => {
                    self.lane.shut(&open);
                    return Fetched::Failed;
                }
            }
        }
        self.set_starved(&open, moved == 0);
        if moved == 0 {
            return Fetched::Waiting;
        }
        open.moved_at.store(now(), Relaxed);
        if self.filled < self.offer.len {
            return Fetched::Some;
        }
        self.lane.has_carried(|stats| stats.lane_bytes_received += self.filled as u64);
        Fetched::All
    }
}

impl Drop for Pull {
    fn drop(&mut self) {
        self.open.upgrade().inspect(|open| self.set_starved(open, false));
    }
}
