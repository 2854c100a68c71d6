//! Packets going out: whose turn it is, and which small messages wait to share a datagram.

use std::cmp::Reverse;

use super::{Engine, Entry, Timer};
use crate::transport::datagram::completion::{QueuePair, Train};
use crate::transport::datagram::device::Address;
use crate::transport::datagram::reliable::{Integrity, Path, Shape};
use crate::transport::datagram::sealing::Protection;
use crate::transport::datagram::wire::{self, MIN_MTU};
use crate::transport::lease::{BURST_GAP, HOLD_TIME, UNTIMED_WRITES};

const MAX_OUTBOX: usize = 32768;
/// The trains that one connection sends before the next has its turn, and that one round sends in all.
const TURN: usize = 4;
const ROUND: usize = 64;
/// Packed messages of this many bytes would fill a train.
const HOLD_BYTES: u64 = 56 << 10;

/// A packet that belongs to no stream.
pub(super) struct Outgoing {
    to: Address,
    packet: Vec<u8>,
    padded_len: usize,
    owner: u64,
    /// With its owner's keys, as it leaves. Any earlier, the packets that overtook it could make it a replay.
    is_sealed: bool,
}

#[derive(Default)]
pub(super) struct Holding {
    ids: Vec<u64>,
    bytes: u64,
    since: u64,
    last_write: u64,
    untimed: u64,
    /// Goes up whenever a caller pauses or waits: the next message of each connection is then urgent.
    burst: u64,
}

/// What became of a write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// It went at once.
    Quiet,
    /// It went, and more is likely to follow.
    Streaming,
    /// It waits for company. The caller must see to it that `release_held` comes soon.
    Held,
}

fn queue_pair_for<'a>(queue_pairs: &'a mut [QueuePair], address: &Address) -> Option<&'a mut QueuePair> {
    let index = queue_pairs.iter_mut().position(|queue_pair| queue_pair.device().reaches(address))?;
    queue_pairs.get_mut(index)
}

fn integrity<'a>(
    protection: Option<&'a mut Protection>,
    to: &Address,
    queue_pair: &QueuePair,
) -> Integrity<'a> {
    match protection.filter(|protection| protection.covers(to)) {
        Some(protection) => Integrity::Sealed(protection),
        None if queue_pair.limits.needs_checksum => Integrity::Checksum,
        None => Integrity::Device,
    }
}

/// It is padded to `len` on the wire.
fn send_single(
    queue_pair: &mut QueuePair,
    to: Address,
    packet: &[u8],
    len: usize,
    owner: u64,
    integrity: &mut Integrity,
) -> bool {
    let len = len.max(packet.len() + integrity.trailer());
    let Some(mut fragment) = queue_pair.reserve(len) else { return false };
    let buffer = &mut fragment.bytes_mut()[..len];
    buffer[..packet.len()].copy_from_slice(packet);
    buffer[packet.len()..].fill(0);
    integrity.finish(buffer);
    queue_pair.send(Train { fragment, len, segment: len, to, owner });
    true
}

/// Sends what the connection has and may send, and counts the `packets`. Returns `false` if the device is full.
#[expect(clippy::too_many_arguments, reason = "they are disjoint parts of the engine")]
fn take_turn(
    entry: &mut Entry,
    id: u64,
    queue_pair: &mut QueuePair,
    path: &mut Path,
    mut shape: Shape,
    budget: u32,
    now: u64,
    packets: &mut u64,
) -> bool {
    let (channel, limits) = (&mut entry.channel, queue_pair.limits);
    let integrity = &mut integrity(entry.protection.as_deref_mut(), &entry.route, queue_pair);
    shape.trailer = integrity.trailer();
    let mut bytes = 0;
    while let Some(plan) = channel.plan(shape, budget, path, now) {
        let (len, segment) = (plan.len, plan.segment);
        let Some(mut fragment) = queue_pair.reserve(len) else { return false };
        channel.write(plan, &mut fragment.bytes_mut()[..len], entry.remote_id, integrity, path, now);
        queue_pair.send(Train { fragment, len, segment, to: entry.route, owner: id });
        *packets += len.div_ceil(segment) as u64;
        bytes += len;
        shape.has_turn &= bytes < TURN * limits.max_train.max(16 << 10);
    }
    if channel.receiver.ack_at() <= now {
        if !send_ack(entry, id, queue_pair, budget, now) {
            return false;
        }
        *packets += 1;
    }
    true
}

/// Sends an ack on its own. Returns `false` if the device is full.
fn send_ack(entry: &mut Entry, id: u64, queue_pair: &mut QueuePair, budget: u32, now: u64) -> bool {
    let mut packet = [0; MIN_MTU];
    let ack = entry.channel.receiver.ack(budget, entry.channel.sender.stopping(), now);
    let len = wire::write_ack(&mut packet, entry.remote_id, &ack);
    let integrity = &mut integrity(entry.protection.as_deref_mut(), &entry.route, queue_pair);
    let is_sent = send_single(queue_pair, entry.route, &packet[..len], len, id, integrity);
    if is_sent {
        entry.channel.receiver.acked();
    }
    is_sent
}

impl Engine {
    pub(super) fn send_packet(&mut self, to: Address, packet: Vec<u8>, padded_len: usize, owner: u64) {
        if self.outbox.len() < MAX_OUTBOX {
            let is_sealed = self.entries.get(&owner).is_some_and(|entry| entry.seals(&to));
            let outgoing =
                Outgoing { to, padded_len: padded_len.max(packet.len()), packet, owner, is_sealed };
            self.outbox.push_back(outgoing);
        } else {
            self.stats.control_dropped += 1;
        }
    }

    /// Sends the ack that was waiting for a reply to ride on, before the connection is forgotten. Without it, the peer
    /// would report messages as unconfirmed that the program has received.
    pub(super) fn send_last_ack(&mut self, id: u64, now: u64) {
        if let Some(entry) = self.entries.get_mut(&id)
            && entry.failure.is_none()
            && entry.channel.receiver.owes_ack()
            && let Some(queue_pair) = queue_pair_for(&mut self.queue_pairs, &entry.route)
        {
            let budget = self.senders.share(queue_pair.limits.receive_capacity);
            self.stats.packets_sent += u64::from(send_ack(entry, id, queue_pair, budget, now));
        }
    }

    /// One bounded round of sending.
    pub fn transmit(&mut self, now: u64) {
        for _ in 0..ROUND {
            let Some(id) = self.runnable.pop_front() else { break };
            self.serve(id, now);
            // A connection that goes on sending lets the arrivals in first.
            if self.runnable.back() == Some(&id) {
                break;
            }
        }
        while let Some(Outgoing { to, packet, padded_len, owner, is_sealed }) = self.outbox.front() {
            let peer = self.entries.get(owner).and_then(|entry| self.peers.get(entry.peer?));
            let is_to_live_peer = peer.is_some_and(|peer| !peer.liveness.ignores_pings());
            let protection = self.entries.get_mut(owner).and_then(|entry| entry.protection.as_deref_mut());
            match queue_pair_for(&mut self.queue_pairs, to)
                .filter(|queue_pair| *padded_len <= queue_pair.limits.max_train)
            {
                // Its connection has gone meanwhile.
                Some(_) if *is_sealed && protection.is_none() => {}
                Some(queue_pair) => {
                    if !is_to_live_peer && !self.unanswered.admits(to, queue_pair.device(), now) {
                        self.stats.withheld += 1;
                        self.outbox.pop_front();
                        continue;
                    }
                    let integrity = &mut integrity(protection, to, queue_pair);
                    if !send_single(queue_pair, *to, packet, *padded_len, *owner, integrity) {
                        break;
                    }
                    if !is_to_live_peer {
                        self.unanswered.on_sent(to, *padded_len, now);
                    }
                    self.stats.packets_sent += 1;
                }
                None => self.stats.undelivered += 1,
            }
            self.outbox.pop_front();
        }
        self.queue_pairs.iter_mut().for_each(QueuePair::doorbell);
    }

    fn serve(&mut self, id: u64, now: u64) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let heard = std::mem::take(&mut entry.heard);
        if (heard && entry.has_streams()) || entry.is_closing() {
            entry.signal.notify();
        }
        if heard {
            entry.knock_if_backlogged();
        }
        let mut unestablished = None;
        let (path, mtu, mut line) = match entry.peer.and_then(|key| self.peers.get(key)) {
            Some(peer) => {
                peer.liveness.heard |= heard;
                (&mut peer.path, peer.mtu.current, Some(&mut peer.line.ids))
            }
            None => (unestablished.insert(Path::default()), MIN_MTU, None),
        };
        let has_turn = line.as_ref().is_some_and(|line| line.front().is_none_or(|&first| first == id));
        if has_turn && entry.in_line && path.may_send(now) {
            entry.in_line = false;
            line.as_mut().map(|line| line.pop_front());
        }
        let mut is_starved = false;
        if entry.failure.is_none()
            && let Some(queue_pair) = queue_pair_for(&mut self.queue_pairs, &entry.route)
        {
            let limits = queue_pair.limits;
            let (mtu, budget) =
                (mtu.min(limits.max_datagram).max(MIN_MTU), self.senders.share(limits.receive_capacity));
            let max_packets = (limits.max_train / mtu).clamp(1, limits.max_segments);
            let shape = Shape { mtu, max_packets, has_turn, trailer: 0 };
            is_starved =
                !take_turn(entry, id, queue_pair, path, shape, budget, now, &mut self.stats.packets_sent);
            let deadline = entry.channel.deadline(path);
            if deadline < entry.timer_at && !is_starved {
                entry.timer_at = deadline;
                self.timers.push(Reverse((deadline, Timer::Entry(id))));
            }
            if let Some(line) =
                line.as_mut().filter(|_| !is_starved && !entry.in_line && entry.channel.sender.has_data())
            {
                entry.in_line = true;
                line.push_back(id);
            }
        }
        entry.forget_confirmed();
        entry.queued = is_starved;
        let next_of = entry.peer.filter(|_| line.is_some_and(|line| !line.is_empty()));
        if entry.orphaned && entry.is_finished() {
            self.remove(id, now);
        } else if entry.channel.sender.suspects_black_hole() {
            self.check_path(id, now);
        }
        if is_starved {
            self.starved.push(id);
        }
        if let Some(key) = next_of.filter(|_| !is_starved) {
            self.call_next(key, now);
        }
    }

    /// The short way for a write to a connection that is already held. If `false`, `wrote` must follow.
    #[inline]
    pub fn joins_held(&mut self, bytes: u64) -> bool {
        let holding = &mut self.holding;
        let joins = holding.untimed < UNTIMED_WRITES && holding.bytes + bytes < HOLD_BYTES;
        if joins {
            (holding.untimed, holding.bytes) = (holding.untimed + 1, holding.bytes + bytes);
        }
        joins
    }

    /// The program has added `bytes` to a connection's stream.
    #[inline]
    pub fn wrote(&mut self, id: u64, bytes: u64, now: u64) -> Pace {
        let holding = &mut self.holding;
        let Some(entry) = self.entries.get_mut(&id) else { return Pace::Quiet };
        let writes = std::mem::take(&mut holding.untimed) + 1;
        holding.burst += u64::from(now.saturating_sub(holding.last_write) >= writes * BURST_GAP);
        holding.last_write = now;
        let (last_at, last_burst) = std::mem::replace(&mut entry.last_write, (now, holding.burst));
        let streaming = last_burst == holding.burst && now.saturating_sub(last_at) < 4 * HOLD_TIME;
        if holding.ids.is_empty() {
            (holding.since, holding.bytes) = (now, 0);
        }
        holding.bytes += bytes;
        if !std::mem::replace(&mut entry.held, true) {
            holding.ids.push(id);
        }
        if streaming && holding.bytes < HOLD_BYTES && now.saturating_sub(holding.since) < HOLD_TIME {
            return Pace::Held;
        }
        self.release_held();
        self.transmit(now);
        if streaming || bytes >= HOLD_BYTES { Pace::Streaming } else { Pace::Quiet }
    }

    /// The time spent sending is no pause of the program's.
    pub fn resume_burst(&mut self, now: u64) {
        self.holding.last_write = now;
    }

    /// Somebody is about to wait, perhaps for the answer to what is being held.
    pub fn end_burst(&mut self) {
        self.holding.burst += 1;
        self.release_held();
    }

    pub fn release_held(&mut self) {
        let mut ids = std::mem::take(&mut self.holding.ids);
        for id in ids.drain(..) {
            if let Some(entry) = self.entries.get_mut(&id) {
                entry.held = false;
                self.touch(id);
            }
        }
        self.holding.ids = ids;
    }
}
