//! The engine's state for one connection, and its two streams as the records see them.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::sync::{Arc, OnceLock};

use crate::record::{Geometry, HEADER, Record, Sink, Source};
use crate::sys::time::{NEVER, SECOND};
use crate::transport::datagram::device::Address;
use crate::transport::datagram::reliable::blocks::BlockPool;
use crate::transport::datagram::reliable::{Channel, Path};
use crate::transport::datagram::sealing::Protection;
use crate::transport::liveness::Monitored;
use crate::transport::protection::Keys;
use crate::transport::tcp::Lane;
use crate::wake::signal::{Observer, Signal};
use crate::{Error, Result};

/// With every message confirmed, a close waits this long for the peer to confirm the end of the stream.
const LINGER: u64 = SECOND;
/// Once the peer has closed too, our last ack is sent this many more times, and is not missed if it is gone.
const LAST_ACKS: u32 = 4;

/// The bytes that were unconfirmed when the engine forgot a connection, and why. It stays empty if none were.
pub type Loss = Arc<OnceLock<(u64, Error)>>;

pub struct Entry {
    pub remote_id: u64,
    pub route: Address,
    pub peer: Option<u64>,
    pub channel: Channel,
    pub protection: Option<Box<Protection>>,
    /// A link that carries the messages itself. The entry then only keeps watch on the peer.
    pub monitored: Option<Arc<dyn Monitored>>,
    /// Until the connection is established, for a link that seals what it carries itself.
    pub keys: Option<Box<Keys>>,
    /// Where a connection over UDP may have one.
    pub lane: Option<Arc<Lane>>,
    /// What is unconfirmed at its end is worth no warning.
    pub is_loss_expected: bool,
    pub signal: Arc<Signal>,
    /// Hears when the peer may be waiting for the program to read.
    pub knock: Option<Arc<dyn Observer>>,
    pub window: u64,
    pub failure: Option<Error>,
    /// The bytes of transfers that never reached the stream, and why.
    pub unsent: Option<(u64, Error)>,
    pub loss: Loss,
    /// The end in the stream and the length of each message that is not yet confirmed.
    unconfirmed: VecDeque<(u64, u64)>,
    closed_at: Option<u64>,
    pub established: bool,
    /// Nobody waits for the close; the entry goes when that is finished.
    pub orphaned: bool,
    /// The peer is to take the end of the connection for a loss.
    pub ends_in_reset: bool,
    pub(super) reported_early: bool,
    pub(super) heard: bool,
    pub(super) queued: bool,
    /// It is in its peer's line for the window.
    pub(super) in_line: bool,
    pub held: bool,
    pub(super) timer_at: u64,
    /// When the program last wrote, and in which of the engine's bursts.
    pub(super) last_write: (u64, u64),
    pub(super) sending_epoch: u64,
}

impl Entry {
    pub(super) fn new(remote_id: u64, route: Address, window: u64) -> Self {
        let geometry = Geometry::datagram(window);
        Self {
            remote_id,
            route,
            peer: None,
            channel: Channel::new(geometry.capacity, geometry.lag),
            protection: None,
            monitored: None,
            keys: None,
            lane: None,
            is_loss_expected: false,
            signal: Arc::default(),
            knock: None,
            window,
            failure: None,
            unsent: None,
            loss: Loss::default(),
            unconfirmed: VecDeque::new(),
            closed_at: None,
            established: false,
            orphaned: false,
            ends_in_reset: false,
            reported_early: false,
            heard: false,
            queued: false,
            in_line: false,
            held: false,
            timer_at: NEVER,
            last_write: (0, 0),
            sending_epoch: 0,
        }
    }

    /// Whether its packets to and from that address are sealed.
    #[inline]
    pub(super) fn seals(&self, address: &Address) -> bool {
        self.protection.as_ref().is_some_and(|protection| protection.covers(address))
    }

    pub(super) fn has_streams(&self) -> bool {
        self.monitored.is_none()
    }

    pub(super) fn fail(&mut self, reason: Error) {
        if let Some(link) = &self.monitored {
            link.fail(reason.clone());
        }
        self.failure = Some(reason);
        self.signal.notify();
    }

    /// Whether the peer may go without that being a loss. A monitored link needs no more than to be closed and confirmed.
    pub(super) fn has_ended_cleanly(&self) -> bool {
        self.channel.sender.abandoned
            || self.monitored.as_ref().is_some_and(|link| {
                link.peer_has_closed() || (self.is_closing() && link.unconfirmed().is_none())
            })
    }

    #[cold]
    pub fn send_error(&self) -> Option<Error> {
        let has_closed = self.monitored.as_ref().is_some_and(|link| link.peer_has_closed());
        if self.channel.sender.abandoned || has_closed {
            Some(Error::PEER_CLOSED)
        } else {
            self.failure.clone()
        }
    }

    pub(super) fn forget_confirmed(&mut self) {
        let delivered = self.channel.sender.delivered;
        if self.unconfirmed.front().is_some_and(|&(end, _)| end <= delivered) {
            self.unconfirmed.drain(..self.unconfirmed.partition_point(|&(end, _)| end <= delivered));
        }
    }

    pub fn is_confirmed(&mut self) -> bool {
        self.forget_confirmed();
        self.unconfirmed.is_empty() && self.monitored.as_ref().is_none_or(|link| link.unconfirmed().is_none())
    }

    /// The bytes in messages that the peer has not confirmed, if there are such messages.
    pub fn unconfirmed(&mut self) -> Option<u64> {
        self.forget_confirmed();
        let monitored = self.monitored.as_ref().and_then(|link| link.unconfirmed());
        let unsent = self.unsent.iter().map(|(bytes, _)| *bytes).chain(monitored);
        self.unconfirmed.iter().map(|(_, len)| *len).chain(unsent).reduce(|sum, bytes| sum + bytes)
    }

    /// Why there are such messages at the end of a close.
    pub fn why_unconfirmed(&self) -> Error {
        self.unsent.clone().map(|(_, cause)| cause).or_else(|| self.send_error()).unwrap_or(Error::Timeout)
    }

    #[inline]
    fn unread(&self) -> u64 {
        self.channel.receiver.delivered - self.channel.receiver.consumed
    }

    /// Whether the peer may be waiting for the program to read.
    #[inline]
    pub fn is_backlogged(&self) -> bool {
        self.unread() >= self.window / 2
    }

    /// It also knocks if the last bytes to arrive look like the mark that ends an offer. A payload may, too.
    pub fn knock_if_backlogged(&self) {
        let ends_in_mark = || {
            let (receiver, mut last) = (&self.channel.receiver, [0; HEADER as usize]);
            receiver.queue.read_to_slice(receiver.delivered - HEADER, &mut last);
            u64::from_le_bytes(last) == Record::Mark.encode()
        };
        let takes_offers = self.lane.is_some() || matches!(self.route, Address::Ib(_));
        if self.is_backlogged() || (takes_offers && self.unread() >= HEADER && ends_in_mark()) {
            self.knock.iter().for_each(|knock| knock.changed());
        }
    }

    pub(super) fn on_timer(&mut self, path: &mut Path, now: u64) {
        self.channel.sender.on_timer(path, now, &mut self.channel.stats);
        self.channel.receiver.queue.shrink();
        if self.is_confirmed() {
            self.unconfirmed.shrink_to(4);
        }
    }

    pub fn begin_close(&mut self, now: u64) {
        self.closed_at = Some(now);
        if !self.ends_in_reset {
            self.stop_reading();
        }
        self.signal.notify();
    }

    pub fn stop_reading(&mut self) {
        if self.has_streams() && !self.channel.sender.stopping() {
            self.channel.sender.stop();
        }
    }

    pub(super) fn is_closing(&self) -> bool {
        self.closed_at.is_some()
    }

    /// Whether a close has nothing more to do.
    pub fn is_finished(&self) -> bool {
        let sender = &self.channel.sender;
        let told = if sender.abandoned {
            sender.stop_confirmed || sender.pto_count >= LAST_ACKS
        } else if self.ends_in_reset {
            sender.delivered == sender.written
        } else {
            sender.stop_confirmed && sender.delivered == sender.written
        };
        self.is_closing()
            && (self.monitored.as_ref().map_or(told, |link| link.is_finished()) || self.failure.is_some())
    }

    /// Whether a caller may stop waiting for the close.
    pub fn is_settled(&mut self, now: u64) -> bool {
        self.is_finished() || (self.closed_at.is_some_and(|at| now >= at + LINGER) && self.is_confirmed())
    }
}

pub struct Stream<'a> {
    pub entry: &'a mut Entry,
    blocks: &'a mut BlockPool,
    /// Reading has freed enough room that the peer must be told.
    pub credit_due: bool,
}

impl<'a> Stream<'a> {
    #[inline]
    pub(super) fn new(entry: &'a mut Entry, blocks: &'a mut BlockPool) -> Self {
        Self { entry, blocks, credit_due: false }
    }

    #[inline(never)]
    fn put_across(&mut self, message: &[u8]) {
        self.write(0, message);
        self.commit(Record::Whole(message.len()));
    }
}

impl Sink for Stream<'_> {
    #[inline(always)]
    fn check(&self) -> Result<()> {
        if self.entry.channel.sender.abandoned || self.entry.failure.is_some() {
            self.entry.send_error().map_or(Ok(()), Err)
        } else {
            Ok(())
        }
    }

    #[inline(always)]
    fn reserve(&mut self, len: usize) -> Result<bool> {
        let has_memory = self.blocks.reserve(len) && self.entry.unconfirmed.try_reserve(1).is_ok();
        if has_memory { Ok(true) } else { Err(Error::NoMemory(len)) }
    }

    #[inline(always)]
    fn written(&self) -> u64 {
        self.entry.channel.sender.written
    }

    #[inline(always)]
    fn consumed(&mut self, _afresh: bool) -> Result<u64> {
        Ok(self.entry.channel.sender.consumed)
    }

    #[inline(always)]
    fn write(&mut self, at: usize, bytes: &[u8]) {
        let sender = &mut self.entry.channel.sender;
        sender.queue.write(sender.written + HEADER + at as u64, bytes, self.blocks);
    }

    #[inline(always)]
    fn commit(&mut self, record: Record) {
        if let Record::Whole(len) | Record::Part(len) = record
            && len % 8 != 0
        {
            // Blocks are shared by all connections, so the padding must not show what was there before.
            self.write(len, &[0; 8][..len.wrapping_neg() % 8]);
        }
        let sender = &mut self.entry.channel.sender;
        sender.queue.write(sender.written, &record.encode().to_le_bytes(), self.blocks);
        sender.written += record.size();
    }

    #[inline(always)]
    fn put(&mut self, message: &[u8]) {
        let (sender, record) = (&mut self.entry.channel.sender, Record::Whole(message.len()));
        let Some(place) = sender.queue.run_mut(sender.written).get_mut(..record.size() as usize) else {
            return self.put_across(message);
        };
        let (words, _) = place.as_chunks_mut::<8>();
        words[words.len() - 1] = [0; 8];
        words[0] = record.encode().to_le_bytes();
        place[HEADER as usize..][..message.len()].copy_from_slice(message);
        sender.written += record.size();
    }

    #[inline(always)]
    fn finished(&mut self, len: u64) {
        self.entry.unconfirmed.push_back((self.written(), len));
    }
}

impl Source for Stream<'_> {
    fn position(&self) -> u64 {
        self.entry.channel.receiver.consumed
    }

    #[inline(always)]
    fn header(&self, skip: u64) -> Option<u64> {
        let receiver = &self.entry.channel.receiver;
        self.reaches(skip + HEADER).then(|| {
            let mut header = [0; HEADER as usize];
            receiver.queue.read_to_slice(receiver.consumed + skip, &mut header);
            u64::from_le_bytes(header)
        })
    }

    #[inline(always)]
    fn reaches(&self, end: u64) -> bool {
        let receiver = &self.entry.channel.receiver;
        receiver.consumed + end <= receiver.delivered
    }

    fn failure(&self) -> Option<Error> {
        self.entry.failure.clone()
    }

    #[inline(always)]
    fn read(&self, to: &mut [MaybeUninit<u8>]) {
        let receiver = &self.entry.channel.receiver;
        receiver.queue.read(receiver.consumed + HEADER, to);
    }

    #[inline(always)]
    fn advance(&mut self, record: Record) {
        self.credit_due |= self.entry.channel.consume(record.size(), self.blocks);
    }
}
