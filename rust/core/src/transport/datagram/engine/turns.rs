//! The connections to one peer take turns in its window.

use std::cmp::Reverse;
use std::collections::VecDeque;

use super::{Engine, Timer};
use crate::sys::time::NEVER;

/// The connections that have data which the path has no room for yet, first in line first.
pub(super) struct Line {
    pub ids: VecDeque<u64>,
    timer_at: u64,
}

impl Default for Line {
    fn default() -> Self {
        Self { ids: VecDeque::new(), timer_at: NEVER }
    }
}

impl Engine {
    /// Lets the first in line send, now or when the pace allows. A full window waits for an ack instead.
    pub(super) fn call_next(&mut self, key: u64, now: u64) {
        let Some(peer) = self.peers.get(key) else { return };
        while peer.line.ids.front().is_some_and(|id| !peer.members.contains(id)) {
            peer.line.ids.pop_front();
        }
        let Some(&id) = peer.line.ids.front() else { return };
        let at = peer.path.congestion.next_send;
        if peer.path.may_send(now) {
            self.touch(id);
        } else if peer.path.has_room() && at < peer.line.timer_at {
            peer.line.timer_at = at;
            self.timers.push(Reverse((at, Timer::Pace(key))));
        }
    }

    pub(super) fn pace_timer(&mut self, key: u64, at: u64, now: u64) {
        if let Some(peer) = self.peers.get(key).filter(|peer| peer.line.timer_at == at) {
            peer.line.timer_at = NEVER;
            self.call_next(key, now);
        }
    }

    /// A stream has stood still for `peer_timeout`. If the whole path has, so have those that wait behind it.
    pub(super) fn fail_stalled(&mut self, id: u64, now: u64) {
        let (reason, timeout) = (self.silence(id, "has confirmed nothing"), self.peer_timeout);
        let peer =
            self.peer_of(id).filter(|(_, peer)| now.saturating_sub(peer.path.last_acked_at) >= timeout);
        let line = peer.map(|(_, peer)| peer.line.ids.clone()).unwrap_or_default();
        [id].into_iter().chain(line).for_each(|id| self.fail(id, reason.clone()));
    }
}
