//! RDMA for one connection: when to ask for a lane, lending a buffer to the peer, and reading the peer's.
//!
//! Nothing stays registered beyond one offer, so no registration can be stale. Whatever goes wrong ends in a
//! declined offer, whose bytes then travel as datagrams.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use burstwire_verbs::{Access, Mtu, RcOffer, RemoteBuffer};

use super::lane::{DEPTH, Lane};
use super::pinned::Pinned;
use crate::record::{Fetch, Fetched, Offer};
use crate::sys::lock;
use crate::transport::datagram::device::IbAddress;
use crate::transport::datagram::device::ud::Fabric;
use crate::transport::datagram::device::ud::RdmaStats;
use crate::transport::offers::Backoff;
use crate::wake::signal::Signal;

/// The longest read, so that one step pins little and a long offer keeps two under way.
const PIECE: usize = 4 << 20;

#[derive(Default)]
struct State {
    lane: Option<Arc<Lane>>,
    /// The connection manager is at work on a request of ours.
    asked: bool,
    /// Both ends of the lane are known to be connected.
    ready: bool,
    backoff: Backoff,
    closed: bool,
}

impl State {
    fn holds(&self, lane: &Arc<Lane>) -> bool {
        self.lane.as_ref().is_some_and(|held| Arc::ptr_eq(held, lane))
    }
}

pub struct Rdma {
    /// Weak, so that a closed connection does not keep the device open.
    fabric: Weak<Fabric>,
    peer: IbAddress,
    signal: Arc<Signal>,
    state: Mutex<State>,
    stats: RdmaStats,
}

/// A buffer that the peer may read until this is dropped.
pub struct Loan {
    pub offer: Offer,
    pinned: Pinned,
    lane: Arc<Lane>,
}

impl Rdma {
    pub(crate) fn new(fabric: Arc<Fabric>, peer: IbAddress, signal: Arc<Signal>) -> Arc<Self> {
        let (state, stats) = Default::default();
        Arc::new(Self { fabric: Arc::downgrade(&fabric), peer, signal, state, stats })
    }

    fn count(&self, counter: fn(&RdmaStats) -> &AtomicU64, amount: usize) {
        let fabric = self.fabric.upgrade();
        for stats in fabric.iter().map(|fabric| &fabric.stats).chain([&self.stats]) {
            counter(stats).fetch_add(amount as u64, Relaxed);
        }
    }

    /// The lane, or a new one if there is none that is `suitable`.
    fn lane(&self, mtu: Mtu, suitable: impl Fn(&Lane) -> bool) -> Result<Arc<Lane>, String> {
        let held = lock(&self.state).lane.clone();
        match held {
            Some(lane) if suitable(&lane) => return Ok(lane),
            Some(lane) => self.discard(&lane),
            None => {}
        }
        let lane = Lane::new(&self.fabric.upgrade().ok_or("the endpoint is closed")?, mtu)?;
        let mut state = lock(&self.state);
        if state.closed {
            return Err("the connection is closed".into());
        }
        (state.lane, state.ready) = (Some(lane.clone()), false);
        Ok(lane)
    }

    fn discard(&self, lane: &Arc<Lane>) {
        let mut state = lock(&self.state);
        if state.holds(lane) {
            (state.lane, state.ready) = (None, false);
        }
    }

    /// For the connection manager: our end of the lane, to tell the peer.
    pub fn open_lane(&self, mtu: Mtu) -> Result<RcOffer, String> {
        self.lane(mtu, |_| true).map(|lane| lane.ours)
    }

    /// For the connection manager: connects to the peer's end, and returns ours. It may block.
    pub fn join_lane(&self, mtu: Mtu, theirs: RcOffer, least_ack_timer: u8) -> Result<RcOffer, String> {
        let lane = self.lane(mtu, |lane| lane.peer.get().is_none_or(|(peer, _)| *peer == theirs))?;
        if lane.peer.get().is_none() {
            lane.connect(&self.peer, theirs, least_ack_timer).inspect_err(|_| self.discard(&lane))?;
        }
        Ok(lane.ours)
    }

    /// For the connection manager: the peer has connected to `ours`.
    pub fn use_lane(&self, ours: RcOffer) {
        let mut state = lock(&self.state);
        state.ready = state.lane.as_ref().is_some_and(|lane| lane.ours == ours && lane.peer.get().is_some());
        state.asked = false;
    }

    /// For the connection manager: our request has come to nothing.
    pub fn give_up(&self) {
        self.count(|stats| &stats.refused_pairs, 1);
        let mut state = lock(&self.state);
        state.asked = false;
        state.backoff.start(0);
        state.lane.take_if(|lane| lane.peer.get().is_none());
    }

    pub(crate) fn close(&self) {
        *lock(&self.state) = State { closed: true, ..State::default() };
    }

    /// Whether an offer can be made. If a lane is all that is missing, it calls `ask`, once.
    pub(crate) fn is_ready(&self, ask: impl FnOnce()) -> bool {
        let mut state = lock(&self.state);
        if state.closed || !state.backoff.is_over() {
            return false;
        }
        if !state.ready && !std::mem::replace(&mut state.asked, true) {
            ask();
        }
        state.ready
    }

    /// Opens the start of `bytes` to the peer's reads.
    ///
    /// # Safety
    /// The bytes stay allocated while the loan exists.
    pub(crate) unsafe fn lend(&self, bytes: &[u8]) -> Option<Loan> {
        let lane = lock(&self.state).lane.clone()?;
        // SAFETY: the caller vouches for the memory.
        let Some(pinned) = (unsafe { lane.register(bytes.as_ptr(), bytes.len(), Access::RemoteRead) }) else {
            self.count(|stats| &stats.failed_registrations, 1);
            lock(&self.state).backoff.start(0);
            return None;
        };
        let RemoteBuffer { address, rkey } = pinned.region.remote();
        Some(Loan { offer: Offer { len: pinned.len, address, key: rkey, lane: lane.ours.psn }, pinned, lane })
    }

    /// Ends a loan of which the peer has `taken` all or nothing.
    pub(crate) fn settle(&self, Loan { pinned, lane, .. }: Loan, taken: usize) {
        let revoked = pinned.revoke();
        if !revoked {
            lane.destroy();
        }
        self.count(|stats| &stats.bytes_sent, taken);
        self.count(|stats| &stats.declined, usize::from(taken == 0));
        if taken > 0 && revoked {
            lock(&self.state).backoff.reset();
        } else {
            // The peer does not say why, and its end of the lane may be gone.
            self.discard(&lane);
            lock(&self.state).backoff.start(0);
        }
    }

    /// `None` if the offer is for a lane that we no longer have.
    pub(crate) fn fetch(self: &Arc<Self>, offer: Offer) -> Option<Box<dyn Fetch>> {
        let lane = lock(&self.state).lane.clone()?;
        lane.peer.get().filter(|(peer, _)| peer.psn == offer.lane)?;
        lane.fabric().add_reader(&self.signal);
        Some(Box::new(Reading { rdma: self.clone(), lane, offer, posted: 0, pieces: VecDeque::new() }))
    }

    pub(crate) fn counters(&self) -> Vec<(&'static str, u64)> {
        let mtu = lock(&self.state).lane.as_ref().and_then(|lane| Some(lane.peer.get()?.1.bytes()));
        [self.stats.list(), vec![("rc_mtu", mtu.unwrap_or(0).into())]].concat()
    }
}

/// The RDMA reads for one offer.
struct Reading {
    rdma: Arc<Rdma>,
    lane: Arc<Lane>,
    offer: Offer,
    posted: usize,
    /// The destinations of the reads under way, oldest first, each with its place in the offer.
    pieces: VecDeque<(usize, Pinned)>,
}

impl Reading {
    /// Hands each piece that has been read to `take`. Returns `false` if a read has failed.
    fn reap(&mut self, take: impl FnMut((usize, Pinned))) -> bool {
        let mut space = [Default::default(); DEPTH];
        let done = self.lane.queue.poll(&mut space);
        let Some(done) = done.ok().filter(|done| done.iter().all(|one| one.result().is_ok())) else {
            return false;
        };
        self.pieces.drain(..done.len().min(self.pieces.len())).for_each(take);
        true
    }

    fn fail(&mut self) -> Fetched {
        self.rdma.count(|stats| &stats.failed_reads, 1);
        self.lane.destroy();
        self.rdma.discard(&self.lane);
        self.pieces.clear();
        Fetched::Failed
    }
}

// SAFETY: `All` comes only once reads that cover the offer have completed, and `drop` stops any that have not.
unsafe impl Fetch for Reading {
    unsafe fn step(&mut self, to: *mut u8) -> Fetched {
        // SAFETY: the piece was registered for this place, since `to` is the same in every step.
        let deliver = |(at, piece): (usize, Pinned)| unsafe { piece.deliver(to.add(at)) };
        // Armed first, so that a completion that this poll misses is announced.
        let sound = self.pieces.is_empty() || (self.lane.queue.arm().is_ok() && self.reap(deliver));
        if !sound {
            return self.fail();
        }
        let left = self.offer.len - self.posted;
        if left == 0 && self.pieces.is_empty() {
            self.rdma.count(|stats| &stats.bytes_received, self.offer.len);
            return Fetched::All;
        }
        if left == 0 || self.pieces.len() == DEPTH {
            return Fetched::Waiting;
        }
        let most = left.min(PIECE).min(self.lane.fabric().settings.max_transfer_size);
        // SAFETY: the range lies in the destination, which the caller leaves alone until we are dropped.
        let Some(piece) = (unsafe { self.lane.register(to.add(self.posted), most, Access::LocalWrite) })
        else {
            // The read under way will give its pinned memory back.
            if !self.pieces.is_empty() {
                return Fetched::Waiting;
            }
            self.rdma.count(|stats| &stats.failed_registrations, 1);
            return Fetched::Failed;
        };
        let from = RemoteBuffer {
            address: self.offer.address.wrapping_add(self.posted as u64),
            rkey: self.offer.key,
        };
        let len = piece.len;
        let into = piece.region.buffer(0, len as u32);
        self.pieces.push_back((self.posted, piece));
        // SAFETY: as above, and the region is kept until the read completes or the queue pair is gone.
        if !unsafe { self.lane.read(into, from) } {
            return self.fail();
        }
        self.posted += len;
        self.rdma.count(|stats| &stats.reads, 1);
        Fetched::Some
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        let finished = self.pieces.is_empty() || (self.reap(drop) && self.pieces.is_empty());
        if !finished {
            self.fail();
        }
        self.lane.fabric().remove_reader(&self.rdma.signal);
    }
}
