//! Packets and faults coming in from the devices.

use super::migration::other_route;
use super::{Engine, Event};
use crate::Error;
use crate::sys::time::MILLISECOND;
use crate::transport::datagram::device::{Address, Fault};
use crate::transport::datagram::reliable::{Malformed, Path};
use crate::transport::datagram::sealing::Refusal;
use crate::transport::datagram::wire::{self, Ack, Body, Packet, Sealed};
use crate::transport::protection::TAG;

const MAX_CONTROL: usize = 2048;
const SHORTEST_EPOCH: u64 = 10 * MILLISECOND;
const LONGEST_EPOCH: u64 = 500 * MILLISECOND;

/// How many flows are sending to us hard. They share one receive buffer.
#[derive(Default)]
pub(super) struct Senders {
    epoch: u64,
    started: u64,
    bytes: usize,
    current: usize,
    previous: usize,
}

impl Senders {
    /// An epoch lasts until a whole buffer has been read, so that it meets every sender however slow we are.
    fn advance(&mut self, bytes: usize, capacity: usize, now: u64) {
        let age = now.saturating_sub(self.started);
        if age >= LONGEST_EPOCH || (age >= SHORTEST_EPOCH && self.bytes >= 2 * capacity) {
            let previous = if age < 2 * LONGEST_EPOCH { self.current } else { 0 };
            *self = Self { epoch: self.epoch + 1, started: now, bytes: 0, current: 0, previous };
        }
        self.bytes += bytes;
    }

    fn note(&mut self, last_epoch: &mut u64) {
        self.current += usize::from(std::mem::replace(last_epoch, self.epoch) != self.epoch);
    }

    pub fn share(&self, capacity: usize) -> u32 {
        (capacity / self.current.max(self.previous).max(1)).try_into().unwrap_or(u32::MAX)
    }
}

impl Engine {
    /// Returns whether anything came.
    pub(super) fn receive(&mut self, now: u64) -> bool {
        let (mut arrivals, mut faults) = (std::mem::take(&mut self.arrivals), Vec::new());
        let mut any = false;
        for queue_pair in 0..self.queue_pairs.len() {
            self.queue_pairs[queue_pair].poll(&mut arrivals, &mut faults);
            let checksum = self.queue_pairs[queue_pair].limits.needs_checksum;
            any |= !arrivals.is_empty() || !faults.is_empty();
            for mut arrival in arrivals.drain(..) {
                self.senders.advance(arrival.len, self.queue_pairs[queue_pair].limits.receive_capacity, now);
                self.unanswered.on_heard(&arrival.from);
                let from = arrival.from;
                for datagram in arrival.datagrams() {
                    self.stats.packets_received += 1;
                    let trailer = match Sealed::parse(datagram) {
                        Some(sealed) if self.unseal(datagram, sealed, &from) => TAG,
                        Some(_) => continue,
                        None if checksum && !wire::is_intact(datagram) => {
                            self.stats.bad_checksum += 1;
                            continue;
                        }
                        None => 0,
                    };
                    self.stats.malformed +=
                        u64::from(self.on_datagram(datagram, trailer, &from, now).is_err());
                }
                self.queue_pairs[queue_pair].repost(arrival);
            }
            faults.drain(..).for_each(|fault| self.on_fault(fault, queue_pair));
        }
        self.arrivals = arrivals;
        any
    }

    /// Returns whether the datagram is genuine, and now in clear. Any other is counted.
    #[inline]
    fn unseal(&mut self, datagram: &mut [u8], sealed: Sealed, from: &Address) -> bool {
        let Some(entry) = self.entries.get_mut(&sealed.id).filter(|entry| entry.failure.is_none()) else {
            self.stats.unknown_connection += 1;
            // The answer has no more bytes than the ping.
            if let Some(reply_to) = sealed.reply_to.filter(|_| datagram.len() >= wire::PING_LEN + TAG)
                && let Some(token) = self.tokens.reveal(sealed.id)
            {
                self.send_packet(*from, wire::reset(reply_to, self.id, &token), 0, 0);
            }
            return false;
        };
        match entry
            .protection
            .as_mut()
            .map_or(Err(Refusal::Forged), |protection| protection.open(datagram, sealed))
        {
            Ok(()) => return true,
            Err(Refusal::Forged) => self.stats.forged += 1,
            Err(Refusal::Replayed) => self.stats.replayed += 1,
        }
        false
    }

    /// A datagram that was sealed has a `trailer`.
    #[inline]
    fn on_datagram(
        &mut self,
        datagram: &[u8],
        trailer: usize,
        from: &Address,
        now: u64,
    ) -> Result<(), Malformed> {
        let Packet { id, body } = Packet::parse(&datagram[..datagram.len() - trailer]).ok_or(Malformed)?;
        let Some(entry) = self.entries.get_mut(&id).filter(|entry| entry.failure.is_none()) else {
            return self.on_unmatched(body, from);
        };
        if let Some(protection) = entry.protection.as_ref().filter(|_| trailer == 0 && entry.seals(from)) {
            match body {
                Body::Reset { token, .. } if protection.is_peers_token(token) => self.on_reset(id, None),
                _ => self.stats.forged += 1,
            }
            return Ok(());
        }
        entry.heard = true;
        if !std::mem::replace(&mut entry.queued, true) {
            self.runnable.push_back(id);
        }
        let mut peer = entry.peer.and_then(|key| self.peers.get(key));
        let early = !entry.established && !std::mem::replace(&mut entry.reported_early, true);
        let ack = match body {
            Body::Data { .. } | Body::Ack(_) if !entry.has_streams() => return Err(Malformed),
            Body::Control(_) => return Err(Malformed),
            Body::Data { data, ack, payload } => {
                if data.ack_now {
                    // Each connection of release 0.1.0 is a flow of its own, and takes a whole budget.
                    let shared = peer.as_mut().filter(|peer| peer.has_paths);
                    self.senders
                        .note(shared.map_or(&mut entry.sending_epoch, |peer| &mut peer.sending_epoch));
                }
                entry.channel.on_data(data, payload, now, &mut self.blocks)?;
                ack
            }
            Body::Ack(ack) => Some(ack),
            _ => None,
        };
        if let Some(ack) = ack {
            let ack = Ack::parse(ack).ok_or(Malformed)?;
            match peer {
                Some(peer) => entry.channel.on_ack(&ack, &mut peer.path, now, &mut self.blocks)?,
                // It has sent nothing yet, but the peer may already have stopped reading.
                None => entry.channel.on_ack(&ack, &mut Path::default(), now, &mut self.blocks)?,
            }
        }
        let remote_id = entry.remote_id;
        if let Some(route) = other_route(&entry.route, from) {
            self.on_stray(id, route, now);
        }
        if early {
            self.report(Event::Early { id, from: *from });
        }
        match body {
            Body::Ping { .. } => self.send_packet(*from, wire::pong(remote_id, datagram.len() as u32), 0, id),
            Body::PathChallenge(number) => {
                self.send_packet(*from, wire::path_response(remote_id, number), 0, id)
            }
            Body::PathResponse(number) => self.on_path_response(id, number, now),
            Body::Pong { size } => self.on_pong(id, size as usize, now),
            Body::Reset { endpoint, .. } => self.on_reset(id, Some(endpoint)),
            _ => {}
        }
        Ok(())
    }

    fn on_unmatched(&mut self, body: Body, from: &Address) -> Result<(), Malformed> {
        match body {
            Body::Control(message) if message.len() > MAX_CONTROL => return Err(Malformed),
            Body::Control(message) => self.report_control(*from, message),
            _ => {
                self.stats.unknown_connection += 1;
                // Only a ping is answered, and with no more bytes than it had.
                if let Body::Ping { reply_to } = body {
                    self.send_packet(*from, wire::reset(reply_to, self.id, &[]), 0, 0);
                }
            }
        }
        Ok(())
    }

    fn on_fault(&mut self, fault: Fault, queue_pair: usize) {
        match fault {
            Fault::Undelivered { to, errno, quoted, owner } => {
                self.stats.undelivered += 1;
                let ping = |Sealed { id, reply_to, .. }| {
                    Some(Packet { id, body: Body::Ping { reply_to: reply_to? } })
                };
                match Sealed::parse(&quoted).map_or_else(|| Packet::parse(&quoted), ping) {
                    Some(Packet { body: Body::Control(message), .. }) => {
                        self.report(Event::Undelivered { to, errno, message: message.to_vec() });
                    }
                    // Our own id in the quote shows that the report comes from the path, and not from a stranger.
                    Some(Packet { id, body: Body::Ping { reply_to } })
                        if self.entries.get(&reply_to).is_some_and(|entry| {
                            // A report from an address that the peer has left is no news of the peer.
                            entry.remote_id == id && entry.route.socket() == to.socket()
                        }) =>
                    {
                        self.on_undelivered(reply_to, errno, true);
                    }
                    _ => self.on_undelivered(owner, errno, false),
                }
            }
            Fault::Down(reason) => {
                let device = self.queue_pairs[queue_pair].device();
                let cut = self.entries.iter().filter(|(_, entry)| device.reaches(&entry.route));
                for id in cut.map(|(&id, _)| id).collect::<Vec<_>>() {
                    self.fail(id, Error::lost(&reason));
                }
                self.report(Event::DeviceDown(reason));
            }
        }
    }
}
