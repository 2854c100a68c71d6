//! A seeded network inside one process, which drops, delays, duplicates, reorders, corrupts and partitions.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};

use super::{Address, Device, DeviceLimits, Fault, Received, Transmit};
use crate::counters::counters;
use crate::sys::fd::Timer;
use crate::sys::lock;
use crate::sys::time::{Clock, MICROSECOND, NEVER};
use crate::transport::datagram::fragment::{Fragment, GRH};
use crate::transport::datagram::send_ring::{Completion, Request};

const MAX_DATAGRAM: usize = 9000;
/// Like a socket buffer, a node drops what would go over this.
const NODE_CAPACITY: usize = 1 << 20;
const FIRST_FREE_PORT: u16 = 20000;

/// The first four are probabilities per datagram.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    pub loss: f64,
    pub duplicate: f64,
    pub reorder: f64,
    pub corrupt: f64,
    pub delay_ns: u64,
    /// Longer datagrams vanish.
    pub mtu: usize,
}

counters! {
    NetworkStats {
        sent,
        /// By chance, a cut or the MTU.
        dropped,
        /// At a node that was full.
        overflowed,
    }
}

enum Arrival {
    Datagram(Vec<u8>),
    /// Nobody had the port that this went to.
    Refused(Vec<u8>),
}

#[derive(Default)]
struct Node {
    /// Keyed by the time of arrival and a serial number; each holds the other end's port.
    inbound: BTreeMap<(u64, u64), (u16, Arrival)>,
    bytes: usize,
    timer: Option<Timer>,
}

impl Node {
    fn next_arrival(&self) -> u64 {
        self.inbound.first_key_value().map_or(NEVER, |((at, _), _)| *at)
    }

    fn set_timer(&self) {
        if let Some(timer) = &self.timer {
            timer.set(self.next_arrival());
        }
    }
}

struct State {
    random: fastrand::Rng,
    conditions: Conditions,
    /// Hosts are told apart by port alone.
    nodes: BTreeMap<u16, Node>,
    cuts: BTreeSet<(u16, u16)>,
    /// The port by which one node now sees another, as `(node, seen by)`, and the node behind each such port.
    mappings: BTreeMap<(u16, u16), u16>,
    mapped: BTreeMap<u16, u16>,
    /// Each is a group of ports that is cut off from all others.
    partitions: Vec<BTreeSet<u16>>,
    /// In virtual time, the nodes whose next arrival has moved forward. It stands in for their timers.
    woken: BTreeSet<u16>,
    serial: u64,
    last_port: u16,
    stats: NetworkStats,
}

pub struct Network {
    state: Mutex<State>,
    pub clock: Clock,
}

impl Network {
    pub fn new(seed: u64, conditions: Conditions, clock: Clock) -> Arc<Self> {
        let state = State {
            random: fastrand::Rng::with_seed(seed),
            conditions,
            nodes: BTreeMap::new(),
            cuts: BTreeSet::new(),
            mappings: BTreeMap::new(),
            mapped: BTreeMap::new(),
            partitions: Vec::new(),
            woken: BTreeSet::new(),
            serial: 0,
            last_port: FIRST_FREE_PORT,
            stats: NetworkStats::default(),
        };
        Arc::new(Self { state: Mutex::new(state), clock })
    }

    pub fn conditions(&self) -> Conditions {
        lock(&self.state).conditions
    }

    pub fn set_conditions(&self, conditions: Conditions) {
        lock(&self.state).conditions = conditions;
    }

    /// Cuts or restores the way from one port to another.
    pub fn set_cut(&self, from: u16, to: u16, cut: bool) {
        let cuts = &mut lock(&self.state).cuts;
        if cut {
            cuts.insert((from, to));
        } else {
            cuts.remove(&(from, to));
        }
    }

    /// As a NAT that has lost its table: from now on `seen_by` gets the datagrams of `port` from `outside`, which no
    /// node may have. What it sends to any other port of that node vanishes.
    pub fn rebind(&self, port: u16, seen_by: u16, outside: u16) {
        let mut state = lock(&self.state);
        state.mappings.insert((port, seen_by), outside);
        state.mapped.insert(outside, port);
    }

    /// Cuts a group of ports off from all others, present and future, or undoes one such cut.
    pub fn set_partition(&self, group: BTreeSet<u16>, cut: bool) {
        let partitions = &mut lock(&self.state).partitions;
        if cut {
            partitions.push(group);
        } else if let Some(index) = partitions.iter().position(|other| *other == group) {
            partitions.swap_remove(index);
        }
    }

    /// The next arrival and the port of each node where that has moved forward since the last call.
    pub fn take_woken(&self) -> Vec<(u64, u16)> {
        let mut state = lock(&self.state);
        let woken = std::mem::take(&mut state.woken).into_iter();
        woken.filter_map(|port| Some((state.nodes.get(&port)?.next_arrival(), port))).collect()
    }

    pub fn stats(&self) -> NetworkStats {
        lock(&self.state).stats
    }

    pub fn next_arrival(&self, port: u16) -> u64 {
        lock(&self.state).nodes.get(&port).map_or(NEVER, Node::next_arrival)
    }

    /// Port 0 takes a free one.
    pub fn bind(self: &Arc<Self>, mut port: u16) -> io::Result<Sim> {
        let timer = matches!(self.clock, Clock::Real).then(Timer::new).transpose()?;
        let descriptor = timer.as_ref().map(Timer::raw);
        let mut state = lock(&self.state);
        if port == 0 {
            let mut candidates =
                (state.last_port..=u16::MAX).skip(1).chain(FIRST_FREE_PORT..=state.last_port);
            port = candidates.find(|port| !state.nodes.contains_key(port)).unwrap_or(FIRST_FREE_PORT);
            state.last_port = port;
        }
        if state.nodes.contains_key(&port) {
            return Err(io::Error::from_raw_os_error(libc::EADDRINUSE));
        }
        state.nodes.insert(port, Node { timer, ..Node::default() });
        let (queued, completions, posted) = Default::default();
        Ok(Sim { network: self.clone(), port, descriptor, queued, completions, posted })
    }
}

impl State {
    fn is_cut(&self, from: u16, to: u16) -> bool {
        self.cuts.contains(&(from, to))
            || self.partitions.iter().any(|group| group.contains(&from) != group.contains(&to))
    }

    fn carry(&mut self, from: u16, to: u16, datagram: &[u8], now: u64) {
        let Conditions { loss, duplicate, reorder, corrupt, delay_ns, mtu } = self.conditions;
        self.stats.sent += 1;
        let (dialled, to) = (to, self.mapped.get(&to).copied().unwrap_or(to));
        let is_forgotten = self.mappings.get(&(to, from)).is_some_and(|&outside| outside != dialled);
        let source = self.mappings.get(&(from, to)).copied().unwrap_or(from);
        if datagram.len() > mtu || self.is_cut(from, to) || is_forgotten {
            self.stats.dropped += 1;
            return;
        }
        for _ in 0..1 + usize::from(self.random.f64() < duplicate) {
            if self.random.f64() < loss {
                self.stats.dropped += 1;
                continue;
            }
            let mut at = now + delay_ns;
            if self.random.f64() < reorder {
                at += self.random.u64(..2 * delay_ns + 200 * MICROSECOND);
            }
            let mut bytes = datagram.to_vec();
            if !self.nodes.contains_key(&to) {
                self.deliver(from, at + delay_ns, dialled, Arrival::Refused(bytes));
                continue;
            }
            if self.random.f64() < corrupt {
                bytes[self.random.usize(..datagram.len())] ^= self.random.u8(1..);
            }
            self.deliver(to, at, source, Arrival::Datagram(bytes));
        }
    }

    fn deliver(&mut self, to: u16, at: u64, other: u16, arrival: Arrival) {
        let (Arrival::Datagram(bytes) | Arrival::Refused(bytes)) = &arrival;
        let Some(node) = self.nodes.get_mut(&to) else { return };
        if node.bytes >= NODE_CAPACITY {
            self.stats.overflowed += 1;
            return;
        }
        let sooner = at < node.next_arrival();
        self.serial += 1;
        node.bytes += bytes.len();
        node.inbound.insert((at, self.serial), (other, arrival));
        if sooner && node.timer.is_none() {
            self.woken.insert(to);
        } else if sooner {
            node.set_timer();
        }
    }
}

/// As strict as hardware: it reads a buffer only after the post has returned, and an unsignalled request
/// shows no completion.
pub struct Sim {
    network: Arc<Network>,
    port: u16,
    descriptor: Option<RawFd>,
    queued: Vec<(Request, Option<Transmit>)>,
    completions: VecDeque<Completion>,
    posted: Vec<Fragment>,
}

fn address(port: u16) -> Address {
    Address::Ip { remote: SocketAddr::from((Ipv4Addr::LOCALHOST, port)), local: None }
}

impl Device for Sim {
    fn name(&self) -> &'static str {
        "sim"
    }

    fn limits(&self) -> DeviceLimits {
        DeviceLimits {
            max_requests: 4096,
            max_inline: 0,
            max_datagram: self.network.conditions().mtu.min(MAX_DATAGRAM),
            max_train: 2 * MAX_DATAGRAM,
            max_segments: 8,
            send_trains: 16,
            receive_buffers: 16,
            max_receive: MAX_DATAGRAM,
            receive_capacity: NODE_CAPACITY / 2,
            needs_checksum: true,
        }
    }

    fn local_address(&self) -> Address {
        address(self.port)
    }

    fn reaches(&self, address: &Address) -> bool {
        matches!(address, Address::Ip { .. })
    }

    fn post_send(&mut self, request: Request, transmit: Option<Transmit>) -> io::Result<()> {
        self.queued.push((request, transmit));
        Ok(())
    }

    fn post_recv(&mut self, fragment: Fragment) {
        self.posted.push(fragment);
    }

    fn doorbell(&mut self) {
        if self.queued.is_empty() {
            return;
        }
        let (mut state, now) = (lock(&self.network.state), self.network.clock.now());
        for (request, transmit) in self.queued.drain(..) {
            if let Some(Transmit { data, segment, to: Address::Ip { remote, .. } }) = transmit {
                // SAFETY: the span is valid until its completion, which is queued below.
                let bytes = unsafe { std::slice::from_raw_parts(data.address, data.len) };
                bytes
                    .chunks(segment)
                    .for_each(|datagram| state.carry(self.port, remote.port(), datagram, now));
            }
            if request.signalled {
                self.completions.push_back(Completion { slot: request.slot, error: None });
            }
        }
    }

    fn poll_send(&mut self) -> Option<Completion> {
        self.completions.pop_front()
    }

    fn poll_recv(&mut self, arrivals: &mut Vec<Received>, faults: &mut Vec<Fault>) {
        let (mut state, now) = (lock(&self.network.state), self.network.clock.now());
        let Some(node) = state.nodes.get_mut(&self.port).filter(|node| node.next_arrival() <= now) else {
            return;
        };
        while node.next_arrival() <= now
            && !self.posted.is_empty()
            && let Some((_, (other, arrival))) = node.inbound.pop_first()
        {
            match arrival {
                Arrival::Datagram(bytes) => {
                    let (len, from) = (bytes.len(), address(other));
                    node.bytes -= len;
                    let mut fragment = self.posted.pop().expect("the loop checks for one");
                    fragment.bytes_mut()[GRH..GRH + len].copy_from_slice(&bytes);
                    arrivals.push(Received { fragment, len, segment: len, from });
                }
                Arrival::Refused(quoted) => {
                    node.bytes -= quoted.len();
                    faults.push(Fault::Undelivered {
                        to: address(other),
                        errno: libc::ECONNREFUSED,
                        quoted,
                        owner: 0,
                    });
                }
            }
        }
        node.set_timer();
    }

    fn descriptor(&self) -> Option<RawFd> {
        self.descriptor
    }
}

impl Drop for Sim {
    fn drop(&mut self) {
        lock(&self.network.state).nodes.remove(&self.port);
    }
}
