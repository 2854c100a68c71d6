//! What connections to one endpoint have in common: its liveness, and the path with its window and MTU.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::sync::Arc;

use super::migration::Migration;
use super::turns::Line;
use super::{Engine, Timer};
use crate::Error;
use crate::sys::time::NEVER;
use crate::transport::datagram::device::Address;
use crate::transport::datagram::reliable::Path;
use crate::transport::datagram::reliable::mtu::PathMtu;
use crate::transport::datagram::wire;
use crate::transport::liveness::{Liveness, Monitored, SILENT, Verdict, timed_out};

/// The most connections of one peer that an audit asks about.
const AUDIT_MEMBERS: usize = 16;
const ELDER_PINGS: u32 = 4;

/// Where an established connection's packets go.
pub struct PeerPath {
    pub route: Address,
    pub endpoint: u64,
    pub initial_mtu: usize,
    pub mtu_ladder: Vec<usize>,
    /// The feature bits that the peer gave in the handshake.
    pub features: u32,
}

pub(super) struct Peer {
    pub route: Address,
    pub migration: Migration,
    endpoint: u64,
    pub members: BTreeSet<u64>,
    pub path: Path,
    pub line: Line,
    /// Whether it has `FEATURE_PATHS`.
    pub has_paths: bool,
    /// A member that has been there for long, and for how many more ticks it is to be pinged. A connection that
    /// came later may have come from a new address, and the peer must learn that the older ones have moved too.
    elder: (u64, u32),
    pub sending_epoch: u64,
    last_pinged: u64,
    pub liveness: Liveness,
    last_errno: Option<i32>,
    pub mtu: PathMtu,
    mtu_wanted: bool,
    mtu_timer_at: u64,
}

impl Peer {
    /// For an error, if the peer seems to have moved.
    fn stray(&self) -> Option<String> {
        let why = if self.has_paths { "which it did not prove" } else { "and its release cannot prove that" };
        self.migration.stray.map(|stray| format!("its address has changed to {stray}, {why}"))
    }

    /// Whether a closed port may only be one that a NAT has forgotten, so that the peer gets time to speak up.
    fn may_have_moved(&self) -> bool {
        let is_remote = self.route.host().is_some_and(|host| !host.is_loopback());
        self.migration.is_under_way() || (self.has_paths && is_remote && !self.liveness.ignores_pings())
    }
}

#[derive(Default)]
pub(super) struct Peers {
    by_key: BTreeMap<u64, Box<Peer>>,
    keys: HashMap<(Address, u64), u64>,
    last_key: u64,
}

impl Peers {
    #[inline]
    pub fn get(&mut self, key: u64) -> Option<&mut Peer> {
        self.by_key.get_mut(&key).map(Box::as_mut)
    }

    /// Returns the peer and its old route. If newer connections have already come from `route`, they stay apart.
    pub fn set_route(&mut self, key: u64, route: Address) -> Option<(&mut Peer, Address)> {
        self.forget_name(key);
        let peer = self.by_key.get_mut(&key)?;
        self.keys.entry((route, peer.endpoint)).or_insert(key);
        let old = std::mem::replace(&mut peer.route, route);
        Some((peer, old))
    }

    fn forget_name(&mut self, key: u64) {
        let name = self.by_key.get(&key).map(|peer| (peer.route, peer.endpoint));
        name.filter(|name| self.keys.get(name) == Some(&key)).map(|name| self.keys.remove(&name));
    }

    pub fn count(&self) -> usize {
        self.by_key.len()
    }
}

impl Engine {
    /// Makes an open connection a member of its peer.
    pub fn establish(&mut self, id: u64, path: PeerPath, monitored: Option<Arc<dyn Monitored>>, now: u64) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        (entry.established, entry.route, entry.monitored) = (true, path.route, monitored);
        entry.keys = None;
        if let Some(failure) = entry.failure.take() {
            return entry.fail(failure);
        }
        // A TCP socket has keepalives of its own.
        if matches!(path.route, Address::Tcp { .. }) {
            return;
        }
        let peers = &mut self.peers;
        peers.last_key += 1;
        let key = *peers.keys.entry((path.route, path.endpoint)).or_insert(peers.last_key);
        let peer = peers.by_key.entry(key).or_insert_with(|| {
            Box::new(Peer {
                route: path.route,
                endpoint: path.endpoint,
                members: BTreeSet::new(),
                path: Path::default(),
                line: Line::default(),
                migration: Migration::default(),
                elder: (id, 0),
                has_paths: path.features & wire::FEATURE_PATHS != 0,
                sending_epoch: 0,
                last_pinged: 0,
                liveness: Liveness::default(),
                last_errno: None,
                mtu: PathMtu::new(path.initial_mtu, &path.mtu_ladder),
                mtu_wanted: false,
                mtu_timer_at: NEVER,
            })
        });
        peer.members.insert(id);
        if peer.elder.0 != id && peer.has_paths && entry.has_streams() {
            peer.elder.1 = ELDER_PINGS;
        }
        (peer.liveness.heard, entry.peer) = (true, Some(key));
        self.keepalive.start(now);
        if entry.has_streams() && !std::mem::replace(&mut peer.mtu_wanted, true) {
            peer.mtu.try_largest(now);
            self.probe_mtu(key, now);
        }
    }

    pub(super) fn leave_peer(&mut self, id: u64) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let Some((key, peer)) = entry.peer.take().and_then(|key| Some((key, self.peers.get(key)?))) else {
            return;
        };
        entry.channel.sender.leave(&mut peer.path);
        peer.members.remove(&id);
        if peer.elder.0 == id {
            peer.elder.0 = peer.members.first().copied().unwrap_or(0);
        }
        if peer.members.is_empty() {
            self.peers.forget_name(key);
            self.peers.by_key.remove(&key);
        } else if !peer.line.ids.is_empty() {
            // It may have left room, or the head of the line, to another.
            self.call_next(key, 0);
        }
    }

    pub(super) fn peer_of(&mut self, id: u64) -> Option<(u64, &mut Peer)> {
        let key = self.entries.get(&id)?.peer?;
        Some((key, self.peers.get(key)?))
    }

    pub fn mtu(&mut self, id: u64) -> Option<usize> {
        self.peer_of(id).map(|(_, peer)| peer.mtu.current)
    }

    /// The smoothed round-trip time and the window of a connection's path.
    pub fn path_figures(&mut self, id: u64) -> (u64, u64) {
        self.peer_of(id).map_or((0, 0), |(_, peer)| (peer.path.rtt.smoothed, peer.path.window()))
    }

    fn ping(&mut self, id: u64, size: usize) {
        if let Some(entry) = self.entries.get(&id) {
            self.send_packet(entry.route, wire::ping(entry.remote_id, id), size, id);
        }
    }

    /// Pings in the name of each member in turn.
    fn ping_peer(&mut self, key: u64, size: usize) {
        let Some(peer) = self.peers.get(key) else { return };
        let later = peer.members.range(peer.last_pinged..).find(|&&id| id != peer.last_pinged);
        if let Some(&id) = later.or(peer.members.first()) {
            peer.last_pinged = id;
            self.ping(id, size);
        }
    }

    fn fail_peer(&mut self, key: u64, reason: &Error) {
        while let Some(id) = self.peers.get(key).and_then(|peer| peer.members.pop_first()) {
            self.fail(id, reason.clone());
        }
    }

    pub(super) fn silence(&mut self, id: u64, what: &str) -> Error {
        let detail = self.peer_of(id).and_then(|(_, peer)| {
            let error = peer.last_errno.map(io::Error::from_raw_os_error);
            let stray = peer.stray().map(|text| format!("; {text}"));
            stray.or(error.map(|error| format!("; the last send failed: {error}")))
        });
        Error::lost(timed_out(what, self.peer_timeout) + &detail.unwrap_or_default())
    }

    pub(super) fn keepalive_tick(&mut self, now: u64) {
        let count = self.peers.count();
        self.keepalive.tick(count, now);
        let (mut quiet, mut dead, mut elders) = (Vec::new(), Vec::new(), Vec::new());
        for (&key, peer) in &mut self.peers.by_key {
            if let Some(left) = peer.elder.1.checked_sub(1) {
                peer.elder.1 = left;
                elders.push(peer.elder.0);
            }
            let links = peer.members.iter().filter_map(|id| self.entries.get(id)?.monitored.as_ref());
            // Every link is asked, so that none speaks of the same traffic at the next tick.
            let has_moved = || links.filter(|link| link.peer_has_moved()).count() > 0;
            match self.keepalive.judge(&mut peer.liveness, key, peer.members.len(), count, has_moved) {
                Verdict::Dead => dead.extend(peer.members.first().map(|&id| (key, id))),
                Verdict::Audit => {
                    quiet.extend(std::iter::repeat_n(key, peer.members.len().min(AUDIT_MEMBERS)))
                }
                Verdict::Ping => quiet.push(key),
                Verdict::Heard => peer.last_errno = None,
                Verdict::Quiet => {}
            }
        }
        elders.into_iter().for_each(|id| self.ping(id, 0));
        quiet.into_iter().for_each(|key| self.ping_peer(key, 0));
        for (key, id) in dead {
            let reason = self.silence(id, SILENT);
            self.fail_peer(key, &reason);
        }
    }

    /// A stream stands still. Either the peer has forgotten it, or packets of this size no longer arrive.
    pub(super) fn check_path(&mut self, id: u64, now: u64) {
        self.ping(id, 0);
        if let Some((key, peer)) = self.peer_of(id) {
            peer.mtu.verify(now);
            self.probe_mtu(key, now);
        }
    }

    pub(super) fn mtu_timer(&mut self, key: u64, at: u64, now: u64) {
        if let Some(peer) = self.peers.get(key).filter(|peer| peer.mtu_timer_at == at) {
            peer.mtu_timer_at = NEVER;
            self.probe_mtu(key, now);
        }
    }

    fn probe_mtu(&mut self, key: u64, now: u64) {
        let Some(peer) = self.peers.get(key) else { return };
        let sizes = if now >= peer.mtu.due { peer.mtu.round(now) } else { Vec::new() };
        if peer.mtu.due < peer.mtu_timer_at {
            peer.mtu_timer_at = peer.mtu.due;
            self.timers.push(Reverse((peer.mtu.due, Timer::Mtu(key))));
        }
        sizes.into_iter().for_each(|size| self.ping_peer(key, size));
    }

    pub(super) fn on_pong(&mut self, id: u64, size: usize, now: u64) {
        let Some((key, peer)) = self.peer_of(id) else { return };
        let before = peer.mtu.current;
        peer.mtu.on_pong(size, now);
        let lowered = peer.mtu.current < before;
        if lowered {
            // What the black hole took says nothing of the path's rate.
            peer.path.congestion.limit = Default::default();
        }
        self.stats.mtu_lowered += u64::from(lowered);
        self.probe_mtu(key, now);
    }

    /// `endpoint` is the sender's id, if the packet's word for that counts.
    pub(super) fn on_reset(&mut self, id: u64, endpoint: Option<u64>) {
        match self.peer_of(id) {
            Some((key, peer)) if endpoint.is_some_and(|endpoint| endpoint != peer.endpoint) => {
                self.fail_peer(key, &Error::lost("the peer is gone, and another endpoint has its address"));
            }
            found => {
                let key = found.map(|(key, peer)| {
                    peer.liveness.heard = true;
                    key
                });
                self.fail(id, Error::lost("the peer aborted the connection"));
                // A peer that took us for dead has given up the others too, so each reset asks about the next.
                key.into_iter().for_each(|key| self.ping_peer(key, 0));
            }
        }
    }

    /// A packet of this connection failed. Only a report that is `proved` to be about it can end it.
    pub(super) fn on_undelivered(&mut self, id: u64, errno: i32, proved: bool) {
        // Whoever sees a ping can forge a report of it, but cannot keep a living peer from answering.
        let is_sealed = self.entries.get(&id).is_some_and(|entry| entry.protection.is_some());
        let Some((key, peer)) = self.peer_of(id) else { return };
        let is_believed = !peer.may_have_moved() && (!is_sealed || peer.liveness.ignores_pings());
        if errno == libc::ECONNREFUSED && proved && is_believed {
            let reason = peer.stray().unwrap_or("the peer is gone: nothing has its port any more".into());
            self.fail_peer(key, &Error::lost(reason));
        } else if errno != libc::EMSGSIZE || !proved {
            peer.last_errno = Some(errno);
        }
    }
}
