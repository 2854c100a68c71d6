//! Hosts that do not answer must not fill the send buffer, which all destinations share.
//!
//! The kernel keeps a datagram to an absent neighbour, and charges the socket for it, until ARP gives up. So once
//! such datagrams may have filled a part of the buffer, a host gets no second one until it has answered the first.

use std::collections::HashMap;
use std::net::IpAddr;

use crate::sys::time::{MILLISECOND, SECOND};
use crate::transport::datagram::device::{Address, Device};

/// How long the kernel looks for a neighbour.
const HELD_FOR: u64 = 3 * SECOND;
const EXPIRE_EVERY: u64 = 100 * MILLISECOND;
/// What the kernel charges for a datagram beside its bytes.
const OVERHEAD: usize = 832;
const MAX_HOSTS: usize = 16384;

#[derive(Default)]
pub(super) struct Unanswered {
    /// For each host, when it was first sent something that it has not answered, and the charge for all of that.
    hosts: HashMap<IpAddr, (u64, usize)>,
    charged: usize,
    next_expiry: u64,
}

impl Unanswered {
    #[inline]
    pub fn on_heard(&mut self, from: &Address) {
        if let Address::Ip { remote, .. } = from
            && self.charged > 0
            && let Some((_, charge)) = self.hosts.remove(&remote.ip())
        {
            self.charged -= charge;
        }
    }

    pub fn expire(&mut self, now: u64) {
        if now >= self.next_expiry {
            self.next_expiry = now + EXPIRE_EVERY;
            self.hosts.retain(|_, &mut (since, _)| now < since + HELD_FOR);
            self.charged = self.hosts.values().map(|(_, charge)| charge).sum();
        }
    }

    /// Whether a handshake message, or a ping to a peer that has fallen silent, may go.
    pub fn admits(&mut self, to: &Address, device: &dyn Device, now: u64) -> bool {
        let Address::Ip { remote, .. } = to else { return true };
        self.expire(now);
        let eighths = if self.hosts.contains_key(&remote.ip()) { 2 } else { 5 };
        // Neither figure is enough alone: a far host's datagrams have left, and a busy link's will.
        let limit = device.send_capacity() / 8 * eighths;
        self.charged < limit || device.unsent_bytes() < limit
    }

    pub fn on_sent(&mut self, to: &Address, len: usize, now: u64) {
        if let Address::Ip { remote, .. } = to
            && self.hosts.len() < MAX_HOSTS
        {
            self.hosts.entry(remote.ip()).or_insert((now, 0)).1 += len + OVERHEAD;
            self.charged += len + OVERHEAD;
        }
    }
}
