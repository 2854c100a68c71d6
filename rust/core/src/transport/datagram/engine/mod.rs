//! All the connections of one endpoint, over its devices. Time is passed in; `hub` decides who calls.

mod entries;
mod entry;
mod input;
mod migration;
mod output;
mod peers;
mod turns;
mod unanswered;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet, VecDeque};
use std::hash::BuildHasher;
use std::sync::Arc;

use self::entries::Entries;

pub(crate) use self::entry::{Entry, Loss, Stream};
use self::input::Senders;
pub(crate) use self::output::Pace;
use self::output::{Holding, Outgoing};
pub use self::peers::PeerPath;
use self::peers::Peers;
use self::unanswered::Unanswered;
use crate::Error;
use crate::counters::counters;
use crate::sys::reserve;
use crate::sys::time::{MICROSECOND, MILLISECOND, NEVER, SECOND};
use crate::transport::datagram::completion::QueuePair;
use crate::transport::datagram::device::{Address, Received};
use crate::transport::datagram::reliable::ChannelStats;
use crate::transport::datagram::reliable::blocks::BlockPool;
use crate::transport::datagram::sealing::{Encryption, Protection, Tokens};
use crate::transport::datagram::wire;
use crate::transport::liveness::Keepalive;
use crate::wake::signal::Signal;

/// Past this many unread events, those that the network can cause are dropped, to be sent again.
const MAX_EVENTS: usize = 16384;
/// How soon a device that was full is tried again.
const DEVICE_RETRY: u64 = 100 * MICROSECOND;
/// How long an idle connection may keep its queues at full size.
const SHRINK_AFTER: u64 = 2 * MILLISECOND;
/// Blocks that go unused for this long are given back to the system.
const TRIM_EVERY: u64 = SECOND;

counters! {
    EngineStats {
        packets_sent,
        packets_received,
        bad_checksum,
        malformed,
        /// Packets for an encrypted connection that its peer did not seal, or that have come before.
        forged,
        replayed,
        unknown_connection,
        /// Control packets that found a queue full.
        control_dropped,
        /// Handshake messages and pings to silent hosts that were dropped to keep the socket's buffer free.
        withheld,
        /// Sends that failed here, and ICMP errors.
        undelivered,
        connections_lost,
        mtu_lowered,
        peers_moved,
        /// In messages of connections that ended before the peer had confirmed them.
        unconfirmed_bytes,
    }
}

/// News for the connection manager.
#[derive(Debug)]
pub enum Event {
    Control {
        from: Address,
        message: Vec<u8>,
    },
    /// A control message failed. Only its start is given.
    Undelivered {
        to: Address,
        errno: i32,
        message: Vec<u8>,
    },
    /// The peer is using a connection that we have not yet established.
    Early {
        id: u64,
        from: Address,
    },
    /// The peer has proved a new address, and the connection has followed it.
    Moved {
        id: u64,
        to: Address,
    },
    Lost {
        id: u64,
        reason: Error,
    },
    /// The connection is gone from the engine. `unreported` bytes were lost with no caller there to be told.
    Released {
        id: u64,
        lost: bool,
        unreported: u64,
    },
    DeviceDown(String),
    /// A thread of the library has panicked. Every connection has failed, and the endpoint must be closed.
    Failed(String),
    /// The connection asks for a lane. On verbs, `Rdma::use_lane` or `Rdma::give_up` must answer.
    WantsLane {
        id: u64,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Entry(u64),
    Migration(u64),
    Mtu(u64),
    Pace(u64),
}

pub(crate) struct Engine {
    id: u64,
    peer_timeout: u64,
    pub queue_pairs: Vec<QueuePair>,
    entries: Entries,
    peers: Peers,
    keepalive: Keepalive,
    blocks: BlockPool,
    pub tokens: Tokens,
    trim_at: u64,
    /// Lazy: an owner that wants a later time leaves its entry, and sets a new one when that comes up.
    timers: BinaryHeap<Reverse<(u64, Timer)>>,
    /// Connections with something to do, in turn, and those among them that found their device full.
    runnable: VecDeque<u64>,
    starved: Vec<u64>,
    holding: Holding,
    outbox: VecDeque<Outgoing>,
    unanswered: Unanswered,
    senders: Senders,
    arrivals: Vec<Received>,
    events: Vec<Event>,
    /// Digests of the control messages among the events.
    waiting_control: HashSet<u64>,
    /// Notified of new events.
    pub signal: Arc<Signal>,
    pub stats: EngineStats,
    /// Of the connections that are gone.
    past_stats: ChannelStats,
    /// Connections that ended with unconfirmed messages and no caller to tell, and the last one's reason.
    pub unreported: (u64, Option<Error>),
}

impl Engine {
    pub fn new(id: u64, queue_pairs: Vec<QueuePair>, peer_timeout: u64) -> Self {
        Self {
            id,
            peer_timeout,
            queue_pairs,
            entries: Entries::default(),
            peers: Peers::default(),
            keepalive: Keepalive::new(peer_timeout),
            blocks: BlockPool::default(),
            tokens: Tokens::default(),
            trim_at: NEVER,
            timers: BinaryHeap::new(),
            runnable: VecDeque::new(),
            starved: Vec::new(),
            holding: Holding::default(),
            outbox: VecDeque::new(),
            unanswered: Unanswered::default(),
            senders: Senders::default(),
            arrivals: Vec::new(),
            events: Vec::new(),
            waiting_control: HashSet::new(),
            signal: Arc::default(),
            stats: EngineStats::default(),
            past_stats: ChannelStats::default(),
            unreported: (0, None),
        }
    }

    /// One bounded round of everything. Returns whether it is worth calling again at once.
    pub fn poll(&mut self, now: u64) -> bool {
        let received = self.receive(now);
        self.expire(now);
        self.runnable.extend(self.starved.drain(..));
        self.transmit(now);
        received || self.has_work()
    }

    pub fn has_work(&self) -> bool {
        !self.runnable.is_empty()
    }

    fn expire(&mut self, now: u64) {
        while let Some(&Reverse((at, timer))) = self.timers.peek().filter(|next| next.0.0 <= now) {
            self.timers.pop();
            match timer {
                Timer::Entry(id) => self.entry_timer(id, at, now),
                Timer::Migration(peer) => self.migration_timer(peer, at, now),
                Timer::Mtu(peer) => self.mtu_timer(peer, at, now),
                Timer::Pace(peer) => self.pace_timer(peer, at, now),
            }
        }
        if now >= self.keepalive.next_tick {
            self.keepalive_tick(now);
            self.unanswered.expire(now);
            reserve::replenish();
        }
        if now >= self.trim_at {
            self.trim_at = NEVER;
            self.blocks.trim();
        }
    }

    fn entry_timer(&mut self, id: u64, at: u64, now: u64) {
        let Some(entry) = self.entries.get_mut(&id).filter(|entry| entry.timer_at == at) else { return };
        entry.timer_at = NEVER;
        if let Some(peer) = entry.peer.and_then(|key| self.peers.get(key)) {
            entry.on_timer(&mut peer.path, now);
        }
        if entry.channel.sender.stalled_for >= self.peer_timeout {
            self.fail_stalled(id, now);
        }
        self.touch(id);
    }

    /// Puts off the connections' timers before `horizon` that would find nothing to do, so that `deadline` is exact.
    pub fn drop_stale_timers(&mut self, horizon: u64) {
        while let Some(&Reverse((at, Timer::Entry(id)))) =
            self.timers.peek().filter(|next| next.0.0 < horizon)
        {
            let Some(entry) = self.entries.get_mut(&id).filter(|entry| entry.timer_at == at) else {
                self.timers.pop();
                continue;
            };
            let Some(peer) = entry.peer.and_then(|key| self.peers.get(key)) else { return };
            // With nothing to wait for, the timer still has queues to shrink.
            let due = entry.channel.deadline(&peer.path).min(horizon + SHRINK_AFTER);
            if due <= at {
                return;
            }
            entry.timer_at = due;
            self.timers.pop();
            self.timers.push(Reverse((due, Timer::Entry(id))));
        }
    }

    /// When `poll` must next be called, if nothing arrives before.
    pub fn deadline(&mut self, now: u64) -> u64 {
        let waiting = !self.starved.is_empty() || !self.outbox.is_empty();
        let retry = if waiting || self.queue_pairs.iter_mut().any(QueuePair::needs_polling) {
            now + DEVICE_RETRY
        } else {
            NEVER
        };
        let timer =
            if self.runnable.is_empty() { self.timers.peek().map_or(NEVER, |next| next.0.0) } else { now };
        if self.blocks.has_surplus() {
            self.trim_at = self.trim_at.min(now + TRIM_EVERY);
        }
        timer.min(retry).min(self.keepalive.next_tick).min(self.trim_at)
    }

    /// Queues a connection for the next `transmit`.
    pub fn touch(&mut self, id: u64) {
        if self.entries.get_mut(&id).is_some_and(|entry| !std::mem::replace(&mut entry.queued, true)) {
            self.runnable.push_back(id);
        }
    }

    pub fn report(&mut self, event: Event) {
        if matches!(event, Event::Control { .. } | Event::Undelivered { .. })
            && self.events.len() >= MAX_EVENTS
        {
            self.stats.control_dropped += 1;
        } else {
            self.events.push(event);
            self.signal.notify();
        }
    }

    /// A manager that has fallen behind must not fall further for the retries that this causes.
    fn report_control(&mut self, from: Address, message: &[u8]) {
        let digest = self.waiting_control.hasher().hash_one((from, message));
        if self.events.len() >= MAX_EVENTS || self.waiting_control.insert(digest) {
            self.report(Event::Control { from, message: message.to_vec() });
        }
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        self.waiting_control.clear();
        std::mem::take(&mut self.events)
    }

    pub fn send_control(&mut self, to: Address, message: &[u8]) {
        self.queue_pairs.iter_mut().for_each(|queue_pair| queue_pair.device().renew_route(&to));
        self.send_packet(to, wire::control(message), 0, 0);
    }

    /// Starts to take and acknowledge a connection's data.
    pub fn open(
        &mut self,
        id: u64,
        remote_id: u64,
        route: Address,
        window: u64,
        encryption: Option<&Encryption>,
    ) {
        let mut entry = Entry::new(remote_id, route, window);
        entry.protection = encryption.map(Protection::new);
        entry.keys = encryption.map(|encryption| encryption.keys.clone().into());
        self.entries.add(id, entry);
        self.tokens.settle(id);
    }

    #[inline]
    pub fn entry(&mut self, id: u64) -> Option<&mut Entry> {
        self.entries.get_mut(&id)
    }

    #[inline]
    pub fn stream(&mut self, id: u64) -> Option<Stream<'_>> {
        Some(Stream::new(self.entries.get_mut(&id)?, &mut self.blocks))
    }

    /// The peer will send no more. What has arrived stays readable.
    pub fn fail(&mut self, id: u64, reason: Error) {
        let Some(entry) = self.entries.get_mut(&id).filter(|entry| entry.failure.is_none()) else { return };
        if !entry.has_ended_cleanly() {
            self.stats.connections_lost += 1;
            self.events.push(Event::Lost { id, reason: reason.clone() });
            self.signal.notify();
        }
        entry.fail(reason);
        self.leave_peer(id);
        self.touch(id);
    }

    pub fn fail_all(&mut self, reason: String) {
        self.ids(|_| true).into_iter().for_each(|id| self.fail(id, Error::lost(&reason)));
        self.report(Event::Failed(reason));
    }

    /// Forgets a connection at once, and tells the peer so.
    pub fn abort(&mut self, id: u64, now: u64) {
        self.entry(id).into_iter().for_each(|entry| entry.ends_in_reset = true);
        self.remove(id, now);
    }

    /// Forgets a connection. Unless that `ends_in_reset`, the peer finds out when it next asks.
    pub fn remove(&mut self, id: u64, now: u64) {
        self.send_last_ack(id, now);
        self.leave_peer(id);
        self.tokens.settle(id);
        let Some(mut entry) = self.entries.remove(&id) else { return };
        entry.monitored.iter().for_each(|link| link.release(entry.ends_in_reset));
        if entry.ends_in_reset && entry.failure.is_none() && !matches!(entry.route, Address::Tcp { .. }) {
            let token = entry.protection.as_ref().and_then(|_| self.tokens.reveal(id));
            self.send_packet(
                entry.route,
                wire::reset(entry.remote_id, self.id, token.as_slice().as_flattened()),
                0,
                0,
            );
        }
        let unconfirmed = entry.unconfirmed();
        self.stats.unconfirmed_bytes += unconfirmed.unwrap_or(0);
        if let Some(bytes) = unconfirmed {
            // For a close that still waits, it is not its own time that has run out.
            let cause = Some(entry.why_unconfirmed()).filter(|cause| *cause != Error::Timeout);
            entry.loss.get_or_init(|| (bytes, cause.unwrap_or(Error::CLOSED)));
        }
        let unreported = unconfirmed.filter(|_| entry.orphaned && !entry.is_loss_expected);
        if let Some(bytes) = unreported {
            self.unreported = (self.unreported.0 + bytes, Some(entry.why_unconfirmed()));
        }
        self.past_stats.add(&entry.channel.stats);
        entry.channel.release(&mut self.blocks);
        entry.signal.notify();
        if entry.established {
            self.report(Event::Released {
                id,
                lost: entry.failure.is_some(),
                unreported: unreported.unwrap_or(0),
            });
        }
    }

    /// Whether every connection's close has got as far as anybody should wait for.
    pub fn is_settled(&mut self, now: u64) -> bool {
        self.entries.values_mut().all(|entry| !entry.established || entry.is_settled(now))
    }

    fn ids(&self, wanted: impl Fn(&Entry) -> bool) -> Vec<u64> {
        self.entries.iter().filter(|(_, entry)| wanted(entry)).map(|(&id, _)| id).collect()
    }

    pub fn remove_finished(&mut self, now: u64) {
        self.ids(|entry| entry.orphaned && entry.is_finished())
            .into_iter()
            .for_each(|id| self.remove(id, now));
    }

    pub fn abort_all(&mut self, now: u64) {
        for id in self.ids(|_| true) {
            if let Some(entry) = self.entry(id) {
                entry.orphaned = true;
            }
            self.abort(id, now);
            self.transmit(now);
        }
    }

    pub fn counters(&mut self) -> Vec<(&'static str, u64)> {
        let mut channels = self.past_stats;
        self.entries.values().for_each(|entry| channels.add(&entry.channel.stats));
        let mut ring = crate::transport::datagram::send_ring::RingStats::default();
        self.queue_pairs.iter().for_each(|queue_pair| ring.add(&queue_pair.stats()));
        let connections = self.entries.values().filter(|entry| entry.established).count();
        let mut all = vec![("connections", connections as u64), ("peers", self.peers.count() as u64)];
        all.push(("queue_bytes", self.blocks.size() as u64));
        all.extend([self.stats.list(), channels.list(), ring.list()].concat());
        self.queue_pairs.iter_mut().for_each(|queue_pair| all.extend(queue_pair.device().counters()));
        all
    }
}
