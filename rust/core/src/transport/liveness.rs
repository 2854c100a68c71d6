//! Keepalives: when to ping a peer, and when its silence means that it is dead. No I/O and no clock.

use crate::Error;
use crate::sys::time::{MILLISECOND, NEVER};

/// `peer_timeout` is cut into at least this many ticks. Silence is counted in ticks that ran, so a process that
/// was itself stopped blames nobody.
const TICKS: u64 = 32;
/// A ping comes within 9 ticks of the last packet. Firewalls and NATs forget a UDP flow after as little as 15 s.
const LONGEST_TICK: u64 = 1500 * MILLISECOND;
/// A peer that is heard from is still asked about its connections every so many ticks, in case it gave some up.
const AUDIT_TICKS: u64 = 16;
/// With more peers than this, pings start later.
const FEW_PEERS: usize = 64;

pub const SILENT: &str = "has been silent";

/// The verdict on a peer that has done `what` for too long.
pub fn timed_out(what: &str, peer_timeout: u64) -> String {
    format!("the peer {what} for {} s (peer_timeout)", peer_timeout as f64 / 1e9)
}

/// A link that carries its own messages, and leaves it to its entry in the engine to tell how it has ended.
pub trait Monitored: Send + Sync {
    fn fail(&self, reason: Error);
    /// Whether the peer closed in good order, so that its going away is no loss.
    fn peer_has_closed(&self) -> bool;
    /// Whether the peer has written or read anything since this was last asked.
    fn peer_has_moved(&self) -> bool;

    /// The bytes in messages that the peer has not confirmed, if there are such messages.
    fn unconfirmed(&self) -> Option<u64> {
        None
    }
    /// Whether the link's part of a close is done.
    fn is_finished(&self) -> bool {
        true
    }
    /// The engine has forgotten the connection. With `reset`, the peer is to take that for a loss.
    fn release(&self, _reset: bool) {}
}

/// What one tick concludes about a peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Heard,
    /// It is silent, but it is too early to ask.
    Quiet,
    Ping,
    /// Ping in the name of several of its connections.
    Audit,
    Dead,
}

/// What is known of one peer.
#[derive(Default)]
pub struct Liveness {
    /// Whether any packet has come since the last tick.
    pub heard: bool,
    /// The ticks since the last packet, and since the last sign of life of any kind.
    unheard_ticks: u64,
    silent_ticks: u64,
    /// The ticks in a row at which it was pinged for its silence.
    pings: u64,
}

impl Liveness {
    /// Whether several pings have each had a whole tick, and no answer.
    pub fn ignores_pings(&self) -> bool {
        self.pings > 3 && !self.heard
    }
}

/// The timer that all of an endpoint's peers share.
pub struct Keepalive {
    interval: u64,
    fatal_ticks: u64,
    ticks: u64,
    pub next_tick: u64,
}

impl Keepalive {
    pub fn new(peer_timeout: u64) -> Self {
        let ticks = TICKS.max(peer_timeout.div_ceil(LONGEST_TICK));
        Self { interval: (peer_timeout / ticks).max(2), fatal_ticks: ticks - 1, ticks: 0, next_tick: NEVER }
    }

    /// Starts the timer, if it is not running.
    pub fn start(&mut self, now: u64) {
        self.next_tick = self.next_tick.min(now + self.interval);
    }

    /// Counts a tick, after which each peer is judged. The timer stops once there are no peers.
    pub fn tick(&mut self, peers: usize, now: u64) {
        self.ticks += 1;
        self.next_tick =
            if peers == 0 { NEVER } else { (self.next_tick + self.interval).max(now + self.interval / 2) };
    }

    /// `key` is a number of the peer's own, which spreads the pings of all `peers` over several ticks. `has_moved`
    /// asks its monitored links, which is done only once a ping has gone unanswered.
    pub fn judge(
        &self,
        peer: &mut Liveness,
        key: u64,
        connections: usize,
        peers: usize,
        has_moved: impl FnOnce() -> bool,
    ) -> Verdict {
        let first_ping = if peers <= FEW_PEERS { 2 } else { 6 } + key % 3;
        let heard = std::mem::take(&mut peer.heard);
        peer.unheard_ticks = if heard { 0 } else { peer.unheard_ticks + 1 };
        // The links' first answer may speak of traffic from long ago.
        let has_moved = peer.unheard_ticks > first_ping && has_moved() && peer.unheard_ticks > first_ping + 1;
        peer.silent_ticks = if heard || has_moved { 0 } else { peer.silent_ticks + 1 };
        peer.pings = if peer.silent_ticks >= first_ping { peer.pings + 1 } else { 0 };
        match peer.unheard_ticks {
            _ if peer.silent_ticks >= self.fatal_ticks => Verdict::Dead,
            _ if connections > 1 && (self.ticks + key).is_multiple_of(AUDIT_TICKS) => Verdict::Audit,
            0 => Verdict::Heard,
            unheard if unheard >= first_ping => Verdict::Ping,
            _ => Verdict::Quiet,
        }
    }
}
