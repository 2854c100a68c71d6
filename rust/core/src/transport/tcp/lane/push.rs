//! The writer's side of a lane: making offers, and giving their bytes to the kernel.

use std::io::{self, IoSlice};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use crc_fast::Digest;

use super::{Lane, Open, STEP, SUM, new_sum};
use crate::Result;
use crate::buffer::SendBuffer;
use crate::record::{LEAST_OFFER, MOST_OFFER, Offer, PART, Sending, Writer};
use crate::sys::lock;
use crate::sys::time::{SECOND, now};
use crate::transport::datagram::Link;
use crate::transport::offers::Backoff;
use crate::transport::protection::{Sealer, TAG};
use crate::wake::wait::{Interest, Step};

/// Offers start small and grow, so that little is at stake on a socket that has yet to show its speed.
const FIRST_OFFER: usize = 1 << 20;
/// TCP that has to resend, and is slower than this many bytes a second, does worse than datagrams.
const LEAST_RATE: u64 = 500_000_000;
/// After an offer that has gone badly, datagrams are used for this many times as long as that took, up to a limit.
const REST_FACTOR: u64 = 20;
const LONGEST_REST: u64 = 60 * SECOND;
/// The most parts of a message in one system call, which is Linux's limit.
const MAX_PIECES: usize = 1024;

/// What has been written to a socket.
pub(super) struct Outflow {
    written: u64,
    sealer: Option<Sealer>,
}

impl Outflow {
    pub fn new(sealer: Option<Sealer>) -> Self {
        Self { written: 0, sealer }
    }
}

/// The offer that awaits its answer.
struct Push {
    open: Weak<Open>,
    /// What has yet to be taken from the message.
    rest: Sending,
    left: usize,
    /// A sealed chunk, or in clear the checksum that follows the offer, and how much of it the kernel has taken.
    chunk: Vec<u8>,
    chunk_sent: usize,
    sum: Digest,
    began_at: u64,
    resends_before: u32,
}

impl Push {
    fn is_written(&self) -> bool {
        self.left == 0 && self.chunk_sent == self.chunk.len()
    }

    /// One system call. Returns the bytes that the kernel took.
    fn write(&mut self, open: &Open, buffer: &dyn SendBuffer) -> io::Result<usize> {
        let Outflow { written, sealer } = &mut *lock(&open.outflow);
        if let Some(sealer) = sealer.as_mut().filter(|_| self.chunk_sent == self.chunk.len()) {
            let len = self.left.min(PART);
            self.chunk.clear();
            self.chunk.try_reserve_exact(PART + TAG)?;
            self.rest.pieces(buffer, len).for_each(|piece| self.chunk.extend_from_slice(piece));
            self.chunk.extend_from_slice(&[0; TAG]);
            sealer.seal(&mut self.chunk, 0);
            self.rest.skip(buffer, len);
            (self.left, self.chunk_sent) = (self.left - len, 0);
        }
        let count = if self.chunk.is_empty() {
            let mut pieces = [IoSlice::new(&[]); MAX_PIECES];
            let places = pieces.iter_mut().zip(self.rest.pieces(buffer, self.left.min(STEP)));
            let used = places.map(|(place, piece)| *place = IoSlice::new(piece)).count();
            let count = open.socket.send(&pieces[..used])?;
            self.rest.pieces(buffer, count).for_each(|piece| self.sum.update(piece));
            self.rest.skip(buffer, count);
            self.left -= count;
            if self.left == 0 {
                self.chunk.extend_from_slice(&self.sum.finalize().to_le_bytes()[..SUM]);
            }
            count
        } else {
            let unsent = IoSlice::new(&self.chunk[self.chunk_sent..]);
            open.socket.send(&[unsent]).inspect(|count| self.chunk_sent += count)?
        };
        *written += count as u64;
        Ok(count)
    }
}

/// The sending side of a connection that may have a lane.
pub struct Pusher {
    lane: Arc<Lane>,
    push: Option<Box<Push>>,
    next_offer: usize,
    backoff: Backoff,
}

impl Pusher {
    pub fn new(lane: Arc<Lane>) -> Self {
        Self { lane, push: None, next_offer: FIRST_OFFER, backoff: Backoff::default() }
    }

    /// One step of a message that is longer than the window. What cannot be offered goes as parts.
    pub fn step(
        &mut self,
        link: &Link,
        writer: &mut Writer,
        message: &mut Sending,
        buffer: &dyn SendBuffer,
    ) -> Result<Step<()>> {
        if message.has_offered() {
            let Some(taken) = link.write(|sink| writer.answer(sink, message, buffer))?? else {
                return Ok(self.push(buffer));
            };
            self.settle(taken);
            return Ok(Step::Moved(0));
        }
        let len = message.offerable_len().min(self.next_offer);
        if len >= LEAST_OFFER && self.backoff.is_over() {
            self.lane.want(link);
            if let Some(open) = self.lane.open().filter(|open| now() >= open.usable_at) {
                if !message.has_begun() {
                    return link.write(|sink| writer.begin(sink, message))?;
                }
                return self.offer(link, writer, message, &open, len).map(|()| Step::Moved(0));
            }
        }
        link.write(|sink| writer.step(sink, message, buffer))?
    }

    fn offer(
        &mut self,
        link: &Link,
        writer: &mut Writer,
        message: &mut Sending,
        open: &Arc<Open>,
        len: usize,
    ) -> Result<()> {
        let outflow = lock(&open.outflow);
        let (address, key) = (outflow.written, outflow.sealer.as_ref().map_or(0, Sealer::counter) as u32);
        drop(outflow);
        link.write(|sink| writer.offer(sink, message, Offer { len, address, key, lane: open.number }))??;
        // The offer is a short write, which must not wait for company.
        link.hub.change(|engine, _| engine.end_burst());
        self.push = Some(Box::new(Push {
            open: Arc::downgrade(open),
            rest: message.clone(),
            left: len,
            chunk: Vec::new(),
            chunk_sent: 0,
            sum: new_sum(),
            began_at: now(),
            resends_before: open.socket.health().map_or(0, |health| health.resends),
        }));
        Ok(())
    }

    /// If the socket has failed, this only waits: the reader finds that out too, and declines.
    fn push(&mut self, buffer: &dyn SendBuffer) -> Step<()> {
        let (mut moved, mut is_full) = (0, false);
        if let Some((push, open)) =
            self.push.as_mut().and_then(|push| push.open.upgrade().map(|open| (push, open)))
        {
            while moved < STEP && !push.is_written() && !is_full {
                match push.write(&open, buffer) {
                    Ok(count) => moved += count,
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => is_full = true,
                    Err(_) => {
                        self.lane.shut(&open);
                        break;
                    }
                }
            }
            if moved > 0 {
                open.moved_at.store(now(), Relaxed);
            }
        }
        self.lane.set_blocked(Interest::Room, is_full);
        if moved == 0 { Step::Blocked } else { Step::Moved(moved) }
    }

    /// Ends an offer of which the peer has `taken` all or nothing.
    fn settle(&mut self, taken: usize) {
        self.lane.set_blocked(Interest::Room, false);
        let Some(push) = self.push.take() else { return };
        let (took, health) =
            (now() - push.began_at, push.open.upgrade().and_then(|open| open.socket.health()));
        let is_lossy = health.is_some_and(|health| health.resends != push.resends_before);
        if taken == 0 {
            lock(&self.lane.state).stats.lane_declined += 1;
        } else {
            self.lane.has_carried(|stats| stats.lane_bytes_sent += taken as u64);
        }
        if taken == 0 || (is_lossy && took > taken as u64 * SECOND / LEAST_RATE) {
            self.next_offer = FIRST_OFFER;
            self.backoff.start(took.saturating_mul(REST_FACTOR).min(LONGEST_REST));
        } else {
            self.next_offer = (4 * self.next_offer).min(MOST_OFFER);
            self.backoff.reset();
        }
    }

    /// Forgets the offer of a message that is withdrawn, perhaps because the socket stands still. If some of its bytes are
    /// missing, the socket is closed, or a reader that has yet to hear of that would take the next offer's for them.
    pub fn revoke(&mut self) {
        let unfinished = self.push.as_ref().filter(|push| !push.is_written());
        unfinished.and_then(|push| push.open.upgrade()).inspect(|open| self.lane.shut(open));
        self.settle(0);
    }
}
