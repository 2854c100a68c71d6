//! A device with its send ring and pools: posting, polling completions, and reposting receives.

use std::io;
use std::os::fd::RawFd;

use crate::sys::time::{MILLISECOND, now};
use crate::transport::datagram::device::{
    Address, Device, DeviceLimits, Fault, Postponed, Received, Transmit,
};
use crate::transport::datagram::fragment::{Fragment, SendPools, Span, receive_fragments};
use crate::transport::datagram::send_ring::{Completion, PostError, Request, RingStats, SendQueue, SendRing};

/// How much of a failed packet is kept to tell whose it was.
const QUOTED: usize = 128;

/// The sizes that the parameter registry settled on.
#[derive(Clone, Copy, Debug)]
pub struct QueueSizes {
    pub qp_size: u32,
    pub tx_burst: u32,
    pub max_inline: usize,
}

/// Datagrams of `segment` bytes each, of which the last may be shorter.
pub struct Train {
    pub fragment: Fragment,
    pub len: usize,
    pub segment: usize,
    pub to: Address,
    /// The connection that hears of a failure, or 0.
    pub owner: u64,
}

struct Outlet {
    device: Box<dyn Device>,
    pools: SendPools,
    faults: Vec<Fault>,
}

impl SendQueue for Outlet {
    /// `None` is the empty request of a flush.
    type Item = Option<Train>;

    fn size_of(item: &Self::Item) -> usize {
        item.as_ref().map_or(0, |train| train.len)
    }

    fn post(&mut self, request: Request, item: &Self::Item) -> io::Result<()> {
        let transmit = item.as_ref().map(|train| Transmit {
            data: Span { len: train.len, ..train.fragment.span() },
            segment: train.segment,
            to: train.to,
        });
        self.device.post_send(request, transmit)
    }

    fn poll(&mut self) -> Option<Completion> {
        self.device.poll_send()
    }

    fn release(&mut self, item: Self::Item, error: Option<i32>) {
        let Some(train) = item else { return };
        if let Some(errno) = error {
            let quoted = train.fragment.bytes()[..train.len.min(QUOTED)].to_vec();
            self.faults.push(Fault::Undelivered { to: train.to, errno, quoted, owner: train.owner });
        }
        self.pools.give(train.fragment);
    }
}

/// What verbs calls a queue pair, for any device: a send ring with its pools, and posted receives.
pub struct QueuePair {
    ring: SendRing<Outlet>,
    pub limits: DeviceLimits,
    pub descriptor: Option<RawFd>,
    /// Whether a completion may be on its way.
    signalled: bool,
}

impl QueuePair {
    pub fn new(mut device: Box<dyn Device>, sizes: QueueSizes) -> io::Result<Self> {
        let limits = device.limits();
        let size = sizes.qp_size.min(limits.max_requests) as usize;
        let register = &mut |slab: &_| device.register(slab);
        let pools = SendPools::new(size, size.min(limits.send_trains), limits.max_train, register)?;
        for fragment in receive_fragments(limits.receive_buffers, limits.max_receive, register)? {
            device.post_recv(fragment);
        }
        device.doorbell();
        let descriptor = device.descriptor();
        let outlet = Outlet { device, pools, faults: Vec::new() };
        let inline = sizes.max_inline.min(limits.max_inline);
        let ring =
            SendRing::new(outlet, size as i64, sizes.tx_burst.into(), inline).map_err(io::Error::other)?;
        Ok(Self { ring, limits, descriptor, signalled: false })
    }

    #[inline]
    pub fn device(&mut self) -> &mut dyn Device {
        &mut *self.ring.queue_mut().device
    }

    /// A fragment of at least `len` bytes, and with it the promise of a slot. `None` while the device is behind.
    pub fn reserve(&mut self, len: usize) -> Option<Fragment> {
        self.try_reserve(len).or_else(|| {
            self.device().doorbell();
            self.ring.poll();
            self.try_reserve(len)
        })
    }

    fn try_reserve(&mut self, len: usize) -> Option<Fragment> {
        if self.ring.has_room() { self.ring.queue_mut().pools.take(len) } else { None }
    }

    /// Posts a train in a fragment from `reserve`. It leaves at the latest with the next `doorbell`.
    pub fn send(&mut self, train: Train) {
        let low = self.ring.queue_mut().pools.runs_low(&train.fragment);
        match self.ring.post(Some(train), low) {
            Ok(request) => self.signalled |= request.signalled,
            Err(PostError::Full(item)) => self.ring.queue_mut().release(item, Some(libc::ENOBUFS)),
            Err(PostError::Failed(_)) => {} // `release` has recorded the fault.
        }
    }

    pub fn doorbell(&mut self) {
        self.device().doorbell();
        if std::mem::take(&mut self.signalled) {
            self.ring.poll();
        }
    }

    /// Takes a batch of arrivals and all news of failures. Each arrival goes back through `repost`.
    pub fn poll(&mut self, arrivals: &mut Vec<Received>, faults: &mut Vec<Fault>) {
        self.ring.poll();
        let outlet = self.ring.queue_mut();
        outlet.device.poll_recv(arrivals, faults);
        faults.append(&mut outlet.faults);
        while let Some(postponed) = self.device().take_postponed() {
            self.resend(postponed);
        }
    }

    /// With no room it is lost, like any datagram.
    #[cold]
    fn resend(&mut self, Postponed { to, datagram }: Postponed) {
        let len = datagram.len();
        if let Some(mut fragment) = self.reserve(len) {
            fragment.bytes_mut()[..len].copy_from_slice(&datagram);
            self.send(Train { fragment, len, segment: len, to, owner: 0 });
        }
    }

    pub fn repost(&mut self, arrival: Received) {
        self.device().post_recv(arrival.fragment);
    }

    /// Whether there is work that no descriptor will announce.
    pub fn needs_polling(&mut self) -> bool {
        let outlet = self.ring.queue_mut();
        !outlet.faults.is_empty() || outlet.device.backlogged()
    }

    /// Forces a signal and waits briefly for it, so that the last sends are out before the device closes.
    pub fn flush(&mut self) {
        let give_up = now() + 100 * MILLISECOND;
        while matches!(self.ring.flush(|| None), Ok(false)) && now() < give_up {
            self.device().doorbell();
            std::thread::yield_now();
        }
    }

    pub fn stats(&self) -> RingStats {
        self.ring.stats()
    }
}
