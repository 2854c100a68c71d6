//! A lane: the RC queue pair of one connection. It has a protection domain to itself, so what is registered
//! for one peer is closed to all others.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use burstwire_verbs::{
    Access, Buffer, CompletionQueue, Mtu, ProtectionDomain, RcConfig, RcOffer, RcQueuePair, RcTimers,
    RemoteBuffer,
};

use super::pinned::Pinned;
use crate::record::LEAST_OFFER;
use crate::sys::lock;
use crate::transport::datagram::device::IbAddress;
use crate::transport::datagram::device::ud::Fabric;

/// One read moves while the memory of the next is being registered.
pub const DEPTH: usize = 2;

/// A place among the endpoint's `max_rc_pairs`.
struct Seat(Arc<Fabric>);

impl Seat {
    fn take(fabric: &Arc<Fabric>) -> Result<Self, String> {
        let most = fabric.settings.max_rc_pairs;
        match fabric.rc_pairs.fetch_update(Relaxed, Relaxed, |count| (count < most).then_some(count + 1)) {
            Ok(_) => Ok(Self(fabric.clone())),
            Err(_) => Err(format!("the endpoint has reached max_rc_pairs, which is {most}")),
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.rc_pairs.fetch_sub(1, Relaxed);
    }
}

pub struct Lane {
    /// `None` once broken.
    pair: Mutex<Option<RcQueuePair>>,
    pub queue: CompletionQueue,
    domain: ProtectionDomain,
    pub ours: RcOffer,
    /// The peer's queue pair and the path MTU, once connected.
    pub peer: OnceLock<(RcOffer, Mtu)>,
    seat: Seat,
}

impl Lane {
    pub fn new(fabric: &Arc<Fabric>, mtu: Mtu) -> Result<Arc<Self>, String> {
        let (seat, adapter) = (Seat::take(fabric)?, &fabric.adapter);
        let make = || {
            let domain = ProtectionDomain::new(&adapter.context)?;
            let queue = CompletionQueue::new(&adapter.context, DEPTH as u32, Some(&adapter.channel))?;
            let pair = RcQueuePair::new(&domain, &queue, &RcConfig { depth: DEPTH as u32, mtu })?;
            Ok(Self {
                ours: pair.offer(),
                pair: Some(pair).into(),
                queue,
                domain,
                peer: OnceLock::new(),
                seat,
            })
        };
        make().map(Arc::new).map_err(|error: burstwire_verbs::Error| error.to_string())
    }

    pub fn fabric(&self) -> &Fabric {
        &self.seat.0
    }

    /// It may block while the neighbour is looked up.
    pub fn connect(&self, to: &IbAddress, theirs: RcOffer, least_ack_timer: u8) -> Result<(), String> {
        let timers = self.fabric().settings.timers;
        // 0 waits for ever, which is longer than any floor.
        let floor = if timers.ack_timer == 0 { 0 } else { least_ack_timer.min(31) };
        let timers = RcTimers { ack_timer: timers.ack_timer.max(floor), ..timers };
        let mut pair = lock(&self.pair);
        let pair = pair.as_mut().ok_or("the queue pair has failed")?;
        let mtu =
            pair.connect(&self.fabric().route(to), &theirs, &timers).map_err(|error| error.to_string())?;
        self.peer.get_or_init(|| (theirs, mtu));
        Ok(())
    }

    /// Registers as much of the range's start as `RLIMIT_MEMLOCK`, the device and `Pinned` allow.
    ///
    /// # Safety
    /// As for `Pinned::new`.
    pub unsafe fn register(&self, start: *const u8, len: usize, access: Access) -> Option<Pinned> {
        let mut lens =
            std::iter::successors(Some(len), |len| Some(len / 2).filter(|&half| half >= LEAST_OFFER));
        // SAFETY: the caller vouches for the memory.
        lens.find_map(|len| unsafe { Pinned::new(&self.domain, start, len, access) })
    }

    /// # Safety
    /// As for `RcQueuePair::post_read`, where `destroy` counts as dropping the queue pair.
    pub unsafe fn read(&self, into: Buffer, from: RemoteBuffer) -> bool {
        // SAFETY: the caller vouches for the buffer.
        lock(&self.pair).as_mut().is_some_and(|pair| unsafe { pair.post_read(0, into, from) }.is_ok())
    }

    /// The only way to stop a read that is under way.
    pub fn destroy(&self) {
        lock(&self.pair).take();
    }
}
