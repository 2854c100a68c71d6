//! The UD queue pair that carries all of an endpoint's datagrams.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use burstwire_verbs::{
    self as verbs, Access, AddressHandle, Buffer, CompletionQueue, Destination, Event, GRH_LEN, MemoryRegion,
    ProtectionDomain, SendRequest, UdConfig, UdQueuePair,
};

use super::Fabric;
use super::handles::Handles;
use crate::sys::memory::Mapping;
use crate::transport::datagram::completion::QueueSizes;
use crate::transport::datagram::device::{
    Address, Device, DeviceLimits, Fault, IbAddress, Postponed, Received, Transmit,
};
use crate::transport::datagram::fragment::{Fragment, GRH, Span};
use crate::transport::datagram::send_ring::{Completion, Request};

/// "bwir". Its top bit is clear, so it needs no privilege.
const QKEY: u32 = 0x6277_6972;
const BATCH: usize = 32;
/// Full-sized send buffers: more than two default bursts.
const SEND_BUFFERS: usize = 128;
/// Every datagram takes a whole receive buffer, so senders are told of no more than this for each.
const BUDGET_PER_BUFFER: usize = 1024;
/// A caller that never sleeps still looks for events of the device after this many polls.
const POLLS_PER_LOOK: u32 = 4096;
const _: () = assert!(GRH == GRH_LEN);

pub struct Ud {
    /// First, so that the device lets go of the buffers before they are freed.
    pair: UdQueuePair,
    sent: CompletionQueue,
    received: CompletionQueue,
    slabs: Vec<(MemoryRegion, Arc<Mapping>)>,
    domain: ProtectionDomain,
    handles: Handles,
    /// A stream to one peer looks nothing up.
    recent: Option<(IbAddress, Destination)>,
    /// Where a signalled request goes that has nothing to send, since only a real one completes in order.
    ourselves: Destination,
    /// The receive buffers by request id, and the ids that are free.
    posted: Vec<Option<Fragment>>,
    free_ids: Vec<usize>,
    /// The newest slot that no completion has covered.
    newest: Option<u32>,
    /// Of requests that the queue pair has forgotten, or never saw.
    settled: VecDeque<Completion>,
    faults: Vec<Fault>,
    down: bool,
    /// The queue pair must be restarted before the port is used again.
    needs_restart: bool,
    /// The last poll may have left arrivals, which no notification will announce.
    has_more: bool,
    polls: u32,
    restarts: u64,
    fabric: Arc<Fabric>,
}

fn buffer(span: Span) -> Buffer {
    Buffer { address: span.address.expose_provenance() as u64, len: span.len as u32, lkey: span.key }
}

impl Ud {
    pub fn new(fabric: Arc<Fabric>, sizes: QueueSizes) -> verbs::Result<Self> {
        let (context, channel) = (&fabric.adapter.context, &fabric.adapter.channel);
        let recv_depth = fabric.settings.cq_size.min(context.limits().max_qp_wr);
        let (send_depth, max_inline) = (sizes.qp_size - 1, sizes.max_inline as u32);
        let domain = ProtectionDomain::new(context)?;
        let sent = CompletionQueue::new(context, send_depth, None)?;
        let received = CompletionQueue::new(context, recv_depth, Some(channel))?;
        let config = UdConfig { send_depth, recv_depth, max_inline, qkey: QKEY };
        let pair = UdQueuePair::new(&domain, &sent, &received, &config)?;
        let handle = AddressHandle::new(&domain, &verbs::Route::new(context.address()))?;
        received.arm()?;
        Ok(Self {
            ourselves: Destination { handle, queue_pair: pair.number(), qkey: QKEY },
            handles: Handles::new(fabric.clone(), domain.clone()),
            pair,
            sent,
            received,
            slabs: Vec::new(),
            domain,
            recent: None,
            posted: (0..recv_depth).map(|_| None).collect(),
            free_ids: (0..recv_depth as usize).collect(),
            newest: None,
            settled: VecDeque::new(),
            faults: Vec::new(),
            down: false,
            needs_restart: false,
            has_more: false,
            polls: 0,
            restarts: 0,
            fabric,
        })
    }

    /// Makes `recent` the way to `to`, if there is a handle.
    #[inline]
    fn aim(&mut self, to: IbAddress) -> bool {
        if self.recent.as_ref().is_none_or(|(recent, _)| *recent != to) {
            let Some(handle) = self.handles.get(&to).cloned() else { return false };
            self.recent = Some((to, Destination { handle, queue_pair: to.queue_pair, qkey: QKEY }));
        }
        true
    }

    fn stage_receive(&mut self, id: usize) {
        if let Some(fragment) = &self.posted[id] {
            // SAFETY: the fragment stays in `posted` until its completion, and outlives the queue pair.
            let staged = unsafe { self.pair.stage_receive(id as u64, buffer(fragment.span())) };
            debug_assert!(staged.is_ok(), "the buffers have the size and the number that `limits` gave");
        }
    }

    /// One failed request stops the whole queue pair, and must not stop the other peers. What was under way
    /// is lost, like any datagram.
    #[cold]
    fn restart(&mut self) {
        self.restarts += 1;
        let restarted = self.pair.restart();
        self.renew_own_handle();
        for queue in [&self.sent, &self.received] {
            while queue.poll(&mut [Default::default(); BATCH]).is_ok_and(|stale| !stale.is_empty()) {}
        }
        self.settled.extend(self.newest.take().map(|slot| Completion { slot, error: None }));
        (0..self.posted.len()).for_each(|id| self.stage_receive(id));
        let restarted = restarted.and_then(|()| self.pair.post_receives().map_err(|failed| failed.error));
        self.needs_restart = restarted.is_err();
        if let Err(error) = restarted {
            self.go_down(&error.to_string());
        }
        let number = self.pair.number();
        if std::mem::replace(&mut self.ourselves.queue_pair, number) != number {
            self.fabric.adapter.new_queue_pair.store(number, Relaxed);
            // Peers still send to the old number, so their connections are over. New ones work.
            if !self.down {
                let (name, port, ..) = self.fabric.adapter.choice();
                let reason = format!("{name} port {port} cannot reset a queue pair, and has replaced ours");
                self.faults.push(Fault::Down(reason));
            }
        }
    }

    /// Our GID may have a new index. If this fails, so will a send with the old handle, and that tries again.
    fn renew_own_handle(&mut self) {
        let route = verbs::Route::new(self.fabric.adapter.context.address());
        if let Some(Ok(handle)) = (!self.down).then(|| AddressHandle::new(&self.domain, &route)) {
            self.ourselves.handle = handle;
        }
    }

    fn go_down(&mut self, why: &str) {
        let (name, port, ..) = self.fabric.adapter.choice();
        let reason = format!("{name} port {port} carries no more traffic: {why}");
        self.fabric.set_problem(Some(reason.clone()));
        if !std::mem::replace(&mut self.down, true) {
            self.faults.push(Fault::Down(reason));
            self.restart();
        }
    }

    /// Empties the descriptor. A poll must follow.
    fn look(&mut self) {
        let adapter = &self.fabric.adapter;
        let pending = adapter.wakeup.pending();
        if pending.notifications {
            let armed = adapter.channel.drain().and_then(|_| self.received.arm());
            self.fabric.wake_readers();
            armed.unwrap_or_else(|error| self.go_down(&error.to_string()));
        }
        if pending.events {
            while let Some(event) = self.fabric.adapter.context.next_event().transpose() {
                match event {
                    Ok(event) => self.on_event(event),
                    Err(error) => return self.lose_device(&error.to_string()),
                }
            }
        }
    }

    /// The event descriptor of a device that has gone stays readable for ever.
    fn lose_device(&mut self, why: &str) {
        self.fabric.adapter.wakeup.stop_watching();
        self.go_down(why);
    }

    #[cold]
    fn on_event(&mut self, event: Event) {
        match event {
            Event::QueuePairFailed(number) if number == self.pair.number() => self.restart(),
            // The failure of an RC queue pair shows in its next read.
            Event::QueuePairFailed(_) => {}
            Event::DeviceFailed => self.lose_device(&event.to_string()),
            Event::PortDown | Event::CompletionQueueFailed => self.go_down(&event.to_string()),
            Event::PortUp | Event::AddressChanged | Event::SubnetManagerChanged => {
                self.recent = None;
                self.handles.clear();
                let context = &self.fabric.adapter.context;
                let pkey_index = context.partition().index;
                if let Err(error) = context.refresh() {
                    return self.go_down(&error.to_string());
                }
                self.down = false;
                if self.needs_restart || context.partition().index != pkey_index {
                    self.restart();
                } else {
                    self.renew_own_handle();
                }
                if !self.down {
                    self.fabric.set_problem(None);
                }
            }
        }
    }
}

impl Device for Ud {
    fn name(&self) -> &'static str {
        "verbs"
    }

    fn limits(&self) -> DeviceLimits {
        let limits = self.pair.limits();
        DeviceLimits {
            max_requests: limits.send_depth + 1,
            max_inline: limits.max_inline as usize,
            max_datagram: limits.mtu as usize,
            max_train: limits.mtu as usize,
            max_segments: 1,
            send_trains: SEND_BUFFERS,
            receive_buffers: limits.recv_depth as usize,
            max_receive: limits.recv_len as usize - GRH,
            receive_capacity: limits.recv_depth as usize * BUDGET_PER_BUFFER.min(limits.mtu as usize),
            needs_checksum: false,
        }
    }

    fn local_address(&self) -> Address {
        let adapter = &self.fabric.adapter;
        let verbs::PortAddress { gid, lid } = adapter.context.address();
        let needs_grh = adapter.is_infiniband() && adapter.context.port().needs_grh(&adapter.context.gid());
        Address::Ib(IbAddress { gid, lid, queue_pair: self.pair.number(), service_level: 0, needs_grh })
    }

    fn reaches(&self, address: &Address) -> bool {
        matches!(address, Address::Ib(_))
    }

    fn register(&mut self, slab: &Arc<Mapping>) -> io::Result<u32> {
        // SAFETY: the slab is kept beside its region, which is dropped first.
        let region = unsafe { self.domain.register(slab.base(), slab.size(), Access::LocalWrite) };
        let region = region.map_err(io::Error::other)?;
        let key = region.lkey();
        self.slabs.push((region, slab.clone()));
        Ok(key)
    }

    fn post_send(
        &mut self,
        Request { slot, signalled, inline }: Request,
        transmit: Option<Transmit>,
    ) -> io::Result<()> {
        if self.down {
            self.settled.push_back(Completion { slot, error: None });
            return Ok(());
        }
        let mut data = None;
        if let Some(Transmit { data: span, to: Address::Ib(to), .. }) = transmit {
            if self.aim(to) {
                data = Some(buffer(span));
            } else {
                // SAFETY: the span is valid until its completion.
                self.handles.postpone(to, unsafe { std::slice::from_raw_parts(span.address, span.len) });
            }
        }
        let send = match (data, &self.recent) {
            (Some(buffer), Some((_, to))) => Some((buffer, to, inline)),
            _ => signalled.then_some((Buffer { address: 0, len: 0, lkey: 0 }, &self.ourselves, false)),
        };
        if let Some((buffer, to, inline)) = send {
            // SAFETY: the ring keeps the fragment unchanged until a completion covers it.
            unsafe { self.pair.stage_send(SendRequest { id: slot.into(), buffer, to, signalled, inline }) }
                .map_err(|_| io::Error::from_raw_os_error(libc::EINVAL))?;
        }
        self.newest = Some(slot);
        Ok(())
    }

    fn post_recv(&mut self, fragment: Fragment) {
        let id = self.free_ids.pop().expect("there are as many ids as receive buffers");
        self.posted[id] = Some(fragment);
        self.stage_receive(id);
    }

    fn doorbell(&mut self) {
        // Receives go first, so that an answer finds them.
        if (self.pair.post_receives().is_err() | self.pair.post_sends().is_err()) && !self.down {
            self.restart();
        }
    }

    fn backlogged(&self) -> bool {
        self.has_more || !self.faults.is_empty()
    }

    fn poll_send(&mut self) -> Option<Completion> {
        if !self.settled.is_empty() || self.newest.is_none() {
            return self.settled.pop_front();
        }
        let done = *self.sent.poll(&mut [Default::default()]).ok()?.first()?;
        let (slot, failed) = (done.id() as u32, done.result().is_err());
        self.newest.take_if(|newest| *newest == slot);
        if failed {
            self.restart();
        }
        Some(Completion { slot, error: failed.then_some(libc::EIO) })
    }

    fn poll_recv(&mut self, arrivals: &mut Vec<Received>, faults: &mut Vec<Fault>) {
        self.polls = self.polls.wrapping_add(1);
        if self.fabric.has_readers() || self.polls.is_multiple_of(POLLS_PER_LOOK) {
            self.look();
        }
        if self.handles.has_news() {
            self.recent = None;
            self.handles.collect(faults);
        }
        let mut space = [Default::default(); BATCH];
        let batch = self.received.poll(&mut space).unwrap_or_default();
        self.has_more = batch.len() == BATCH;
        for done in batch {
            let id = done.id() as usize;
            // A restart, which comes below, hands every buffer back to the device.
            if done.result().is_err() {
                break;
            }
            let Some(fragment) = self.posted.get_mut(id).and_then(Option::take) else { continue };
            self.free_ids.push(id);
            let header =
                fragment.bytes().first_chunk().expect("a receive buffer starts with the header's room");
            match self.pair.datagram(done, header) {
                Ok(verbs::Datagram { len: len @ 1.., from, queue_pair, service_level }) => {
                    // On InfiniBand an answer goes as the packet came: on its level, and with a header if it had one.
                    let (verbs::PortAddress { gid, lid }, is_infiniband) =
                        (from, self.fabric.adapter.is_infiniband());
                    let service_level = if is_infiniband { service_level } else { 0 };
                    let needs_grh = is_infiniband && !gid.is_unspecified();
                    let from = Address::Ib(IbAddress { gid, lid, queue_pair, service_level, needs_grh });
                    arrivals.push(Received { fragment, len: len as usize, segment: len as usize, from });
                }
                _ => self.post_recv(fragment),
            }
        }
        if batch.iter().any(|done| done.result().is_err()) {
            self.restart();
        }
        faults.append(&mut self.faults);
    }

    fn renew_route(&mut self, to: &Address) {
        if let (Address::Ib(to), false) = (to, self.down) {
            self.handles.renew(to);
        }
    }

    #[inline]
    fn take_postponed(&mut self) -> Option<Postponed> {
        self.handles.released.pop_front()
    }

    fn descriptor(&self) -> Option<RawFd> {
        Some(self.fabric.adapter.wakeup.as_fd().as_raw_fd())
    }

    fn arm(&mut self) {
        self.look();
    }

    fn needs_arming(&self) -> bool {
        true
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let mut all = vec![
            ("address_handles", self.handles.count() as u64),
            ("ud_restarts", self.restarts),
            ("rc_pairs", self.fabric.rc_pairs.load(Relaxed) as u64),
        ];
        all.extend(self.fabric.stats.list());
        all
    }
}
