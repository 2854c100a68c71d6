//! Following a peer to a new address, as when a NAT gives it another port.
//!
//! A packet from elsewhere moves nothing by itself. It starts challenges to both addresses, as in QUIC, and the
//! peer moves once the new one has answered and the old one has not. So a copy of a packet, raced from another
//! host, cannot take over a path that works.

use std::cmp::Reverse;

use ring::rand::{SystemRandom, generate};

use super::{Engine, Event, Timer};
use crate::sys::time::{MILLISECOND, SECOND};
use crate::transport::datagram::device::Address;
use crate::transport::datagram::wire;

/// The old address has this many more challenges to answer once the new one is proved.
const OLD_PATH_ROUNDS: u32 = 5;
/// A new address that answers none of this many rounds is forgotten.
const NEW_PATH_ROUNDS: u32 = 8;
const SHORTEST_ROUND: u64 = 20 * MILLISECOND;
const LONGEST_ROUND: u64 = 100 * MILLISECOND;
/// After the old address has answered, no other is tried for this long.
const REST: u64 = SECOND / 2;

struct Validation {
    to: Address,
    /// The connection in whose name, and with whose keys, the challenges go.
    via: u64,
    old_number: u64,
    new_number: u64,
    is_proved: bool,
    /// Whether a packet has come from the new address since its last challenge. It gets no more than it sends.
    is_owed: bool,
    rounds_left: u32,
    due: u64,
}

#[derive(Default)]
pub(super) struct Migration {
    validation: Option<Validation>,
    resting_until: u64,
    /// The last address, other than its own, from which a packet of the peer's came.
    pub stray: Option<Address>,
}

impl Migration {
    pub fn is_under_way(&self) -> bool {
        self.validation.is_some()
    }
}

/// `None` if the system gives no random bytes.
fn random() -> Option<u64> {
    generate(&SystemRandom::new()).ok().map(|bytes| u64::from_le_bytes(bytes.expose()))
}

/// The route that a packet `from` there would replace `route` with, if the two differ.
#[inline]
pub(super) fn other_route(route: &Address, from: &Address) -> Option<Address> {
    let (Address::Ip { remote, local }, Address::Ip { remote: source, local: dialled }) = (route, from)
    else {
        return None;
    };
    // A client leaves its own address to the routing table.
    let has_moved = remote != source || (local.is_some() && local != dialled);
    has_moved.then(|| Address::Ip { remote: *source, local: local.and(*dialled) })
}

impl Engine {
    /// A genuine packet of this connection has come by another route than its own.
    #[cold]
    pub(super) fn on_stray(&mut self, id: u64, to: Address, now: u64) {
        let Some((key, peer)) = self.peer_of(id) else {
            // Until it is established it sends only acks. Those go back as pongs do, and `establish` undoes this.
            return self
                .entries
                .get_mut(&id)
                .filter(|entry| !entry.established)
                .into_iter()
                .for_each(|entry| entry.route = to);
        };
        let migration = &mut peer.migration;
        migration.stray = Some(to);
        if let Some(validation) = &mut migration.validation {
            validation.is_owed |= validation.to == to;
        } else if peer.has_paths
            && now >= migration.resting_until
            && let Some((old_number, new_number)) = random().zip(random())
        {
            let (is_proved, is_owed, rounds_left) = (false, true, NEW_PATH_ROUNDS);
            migration.validation = Some(Validation {
                to,
                via: id,
                old_number,
                new_number,
                is_proved,
                is_owed,
                rounds_left,
                due: now,
            });
            self.migration_timer(key, now, now);
        }
    }

    pub(super) fn on_path_response(&mut self, id: u64, number: u64, now: u64) {
        let Some((_, peer)) = self.peer_of(id) else { return };
        let Some(validation) = &mut peer.migration.validation else { return };
        if number == validation.old_number {
            peer.migration = Migration { resting_until: now + REST, ..Migration::default() };
        } else if number == validation.new_number && !validation.is_proved {
            (validation.is_proved, validation.rounds_left) = (true, OLD_PATH_ROUNDS);
        }
    }

    pub(super) fn migration_timer(&mut self, key: u64, at: u64, now: u64) {
        let Some(peer) = self.peers.get(key) else { return };
        let Some(mut validation) = peer.migration.validation.take_if(|validation| validation.due == at)
        else {
            return;
        };
        // If that connection has gone, the next packet from the new address starts again.
        let Some(entry) = self.entries.get(&validation.via).filter(|entry| entry.peer == Some(key)) else {
            return;
        };
        let Some(rounds_left) = validation.rounds_left.checked_sub(1) else {
            if validation.is_proved {
                self.move_peer(key, validation.to, now);
            }
            return;
        };
        let is_owed = std::mem::take(&mut validation.is_owed) && !validation.is_proved;
        let old = Some((peer.route, validation.old_number));
        let new = is_owed.then_some((validation.to, validation.new_number));
        let (remote_id, via) = (entry.remote_id, validation.via);
        let rtt = &peer.path.rtt;
        let pace =
            if rtt.smoothed == 0 { LONGEST_ROUND } else { rtt.pto().clamp(SHORTEST_ROUND, LONGEST_ROUND) };
        // An answer to any round counts, so only the last has to wait out a long path.
        let round = if rounds_left == 0 { pace.max(2 * rtt.least) } else { pace };
        (validation.rounds_left, validation.due) = (rounds_left, now + round);
        self.timers.push(Reverse((validation.due, Timer::Migration(key))));
        peer.migration.validation = Some(validation);
        for (to, number) in old.into_iter().chain(new) {
            self.send_packet(to, wire::path_challenge(remote_id, number), 0, via);
        }
    }

    fn move_peer(&mut self, key: u64, to: Address, now: u64) {
        let Some((peer, from)) = self.peers.set_route(key, to) else { return };
        peer.migration = Migration::default();
        let is_same_host = from.host() == to.host();
        peer.path.on_moved(is_same_host);
        let members: Vec<_> = peer.members.iter().copied().collect();
        for &id in &members {
            self.entries.get_mut(&id).into_iter().for_each(|entry| entry.route = to);
            self.report(Event::Moved { id, to });
        }
        self.stats.peers_moved += 1;
        members.first().into_iter().for_each(|&id| self.check_path(id, now));
    }
}
