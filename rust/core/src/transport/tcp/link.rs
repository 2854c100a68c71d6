//! What a connection does with its socket, and which small messages wait to share a system call.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::frame::{LARGE, PING, STOP};
use super::inbound::{Arrived, Queued};
use super::outbound::Outbound;
use super::socket::{News, Socket};
use crate::buffer::SendBuffer;
use crate::record::{Reader, Sending, Sink, Source, Target, Writer};
use crate::sys::time::MICROSECOND;
use crate::transport::lease::{BURST_GAP, HOLD_TIME, UNTIMED_WRITES};
use crate::wake::wait::Step;
use crate::{Error, Result};

/// The `BURST_GAP` of large writes.
const LARGE_BURST_GAP: u64 = 20 * MICROSECOND;
/// Packed messages of this many bytes nearly fill a frame.
const HOLD_BYTES: usize = 56 << 10;
/// A caller that moves this much without waiting serves the other sockets too, and keeps its lease.
const ATTEND_EVERY: u64 = 16 << 10;

#[derive(Default)]
pub(super) struct Burst {
    last_write: u64,
    /// `Sockets::waits` at that time. A message that follows a wait is urgent.
    waits: u64,
    held_since: Option<u64>,
    untimed: u64,
    /// Whether the message that is being written followed another at once, and whether it is half written.
    is_streaming: bool,
    is_half_way: bool,
}

impl Burst {
    pub fn release(&mut self) {
        (self.held_since, self.untimed) = (None, 0);
    }
}

impl Socket {
    /// One round of polling by a caller that waits.
    pub fn drive(self: &Arc<Self>) {
        let now = self.sockets.attend(true, false);
        self.receive(Some(now));
    }

    /// Writes records by copying them.
    #[inline]
    pub fn write<R>(self: &Arc<Self>, action: impl FnOnce(&mut Outbound) -> R) -> R {
        self.write_part(|outbound| (action(outbound), false))
    }

    #[inline(never)]
    pub fn try_write(self: &Arc<Self>, writer: &mut Writer, parts: &[&[u8]]) -> bool {
        self.write(|outbound| {
            // SAFETY: `write_part` ends the loans, and the parts outlive that call.
            unsafe { outbound.borrow() };
            writer.try_write(outbound, parts)
        })
    }

    pub fn step(
        self: &Arc<Self>,
        writer: &mut Writer,
        message: &mut Sending,
        buffer: &dyn SendBuffer,
    ) -> Result<Step<()>> {
        self.write_part(|outbound| {
            // SAFETY: `write_part` ends the loans, and the buffer outlives that call.
            unsafe { outbound.borrow() };
            (writer.step(outbound, message, buffer), writer.is_half_way())
        })
    }

    /// Sends what `action` writes, or holds it for more. `action` also says whether its message goes on.
    #[inline(always)]
    fn write_part<R>(self: &Arc<Self>, action: impl FnOnce(&mut Outbound) -> (R, bool)) -> R {
        let mut guard = self.outbound.lock();
        let (outbound, burst) = &mut *guard;
        let before = outbound.written;
        let (result, goes_on) = action(outbound);
        let bytes = (outbound.written - before) as usize;
        let may_hold = bytes < LARGE && outbound.waiting() < HOLD_BYTES && !goes_on;
        if bytes == 0 || (may_hold && burst.held_since.is_some() && burst.untimed < UNTIMED_WRITES) {
            burst.untimed += u64::from(bytes > 0);
            outbound.stop_borrowing();
            return result;
        }
        let (now, waits) = (self.sockets.hub.clock.now(), self.sockets.waits());
        if !std::mem::replace(&mut burst.is_half_way, goes_on) {
            let gap = if bytes < LARGE { BURST_GAP * (burst.untimed + 1) } else { LARGE_BURST_GAP };
            burst.is_streaming = now.saturating_sub(burst.last_write) < gap && waits == burst.waits;
        }
        (burst.last_write, burst.waits, burst.untimed) = (now, waits, 0);
        if may_hold && burst.is_streaming && now < *burst.held_since.get_or_insert(now) + HOLD_TIME {
            outbound.stop_borrowing();
            drop(guard);
            self.sockets.serve_soon(self, true);
            return result;
        }
        // The lease keeps the acks of a stream of large writes from waking the thread.
        let takes_lease = bytes >= LARGE && (goes_on || burst.is_streaming);
        let is_busy = bytes >= LARGE || burst.is_streaming;
        burst.release();
        if outbound.is_full {
            outbound.stop_borrowing();
        } else {
            outbound.flush();
        }
        if !is_busy {
            burst.last_write = self.sockets.hub.clock.now();
            return result;
        }
        drop(guard);
        // The time spent here is no pause of the program's.
        self.sockets.attend(false, takes_lease);
        self.outbound.lock().1.last_write = self.sockets.hub.clock.now();
        result
    }

    #[inline(never)]
    pub fn try_read(self: &Arc<Self>, reader: &mut Reader, target: &mut impl Target, limit: usize) -> usize {
        let mut inbound = self.inbound.lock();
        let before = inbound.queue.start;
        let count =
            if inbound.is_spoiled { 0 } else { reader.try_read(&mut Queued(&mut inbound), target, limit) };
        let (news, after) = (News::take(&mut inbound), inbound.queue.start);
        drop(inbound);
        self.has_read(news, before, after);
        count
    }

    pub fn read<R>(self: &Arc<Self>, action: impl FnOnce(&mut dyn Source) -> Result<R>) -> Result<R> {
        let mut inbound = self.inbound.lock();
        let (before, delivered) = (inbound.queue.start, inbound.queue.end);
        let mut source = Arrived::new(&mut inbound, self.failure.get());
        let (result, end) = (action(&mut source), source.end);
        let (news, after, is_spoiled) = (News::take(&mut inbound), inbound.queue.start, inbound.is_spoiled);
        let has_used_kernel = inbound.queue.end != delivered;
        drop(inbound);
        if is_spoiled {
            let reason = Error::lost("the TCP socket has failed in the middle of a message");
            self.end(reason.clone().into());
            return Err(reason);
        }
        end.into_iter().for_each(|end| self.end(end));
        if has_used_kernel {
            self.sockets.serve_soon(self, false);
        }
        self.has_read(news, before, after);
        result
    }

    #[inline]
    fn has_read(self: &Arc<Self>, news: News, before: u64, after: u64) {
        self.pass_on(news);
        if before / ATTEND_EVERY != after / ATTEND_EVERY {
            self.sockets.attend(false, false);
        }
    }

    /// Done once the peer holds the stream up to `position`. If that is `None`, it becomes the present end.
    pub fn confirm(&self, position: &mut Option<u64>) -> Result<Step<()>> {
        let (outbound, burst) = &mut *self.outbound.lock();
        let (is_first, refusal) = (position.is_none(), outbound.check());
        if outbound.is_confirmed(*position.get_or_insert(outbound.written)) {
            return Ok(Step::Done(()));
        }
        if is_first {
            burst.release();
            outbound.ping();
        }
        refusal.map(|()| Step::Blocked)
    }

    /// Tells the peer that nothing more is read, while the outgoing stream goes on.
    pub fn stop_reading(self: &Arc<Self>) {
        self.refuse_more();
        self.send(true);
    }

    fn refuse_more(self: &Arc<Self>) {
        // What has reached the kernel by now counts as delivered.
        self.receive(None);
        let _inbound = self.inbound.lock();
        self.ledger.ours.raise(STOP);
    }

    /// Begins the exchange that ends the connection. `end` writes the last records, which leave with it.
    pub fn close(self: &Arc<Self>, end: impl FnOnce(&mut Outbound)) {
        self.refuse_more();
        self.ask_for_last_ack(end);
    }

    /// Asks the peer to confirm what has been written, and does not end the stream.
    pub fn crash(&self) {
        self.ask_for_last_ack(|_| {});
    }

    fn ask_for_last_ack(&self, end: impl FnOnce(&mut Outbound)) {
        self.is_closing.store(true, SeqCst);
        let (outbound, _) = &mut *self.outbound.lock();
        end(outbound);
        outbound.owe(PING);
        outbound.flush();
    }
}
