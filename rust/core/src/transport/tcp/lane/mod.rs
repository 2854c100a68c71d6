//! Long messages over a TCP socket beside a connection's datagram stream, as RC carries them beside UD.
//!
//! On a short, clean path the processor is the limit, and TCP moves bytes from the sender's buffer to the receiver's
//! with no copy of ours. Nothing depends on the lane: whatever goes wrong with it ends in a
//! declined offer, whose bytes then travel as datagrams.

mod pull;
mod push;

use std::io::IoSlice;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use crc_fast::{CrcAlgorithm, Digest};

use self::pull::Inflow;
use self::push::Outflow;
pub(crate) use self::push::Pusher;
use super::frame::{self, HEADER, HELLO, Kind};
use super::sockets::Sockets;
use crate::counters::counters;
use crate::sys::lock;
use crate::sys::tcp::TcpSocket;
use crate::sys::time::{MILLISECOND, NEVER, SECOND, now};
use crate::transport::datagram::Link;
use crate::transport::datagram::engine::Event;
use crate::transport::offers::Backoff;
use crate::transport::protection::{Keys, Opener, Sealer, TAG};
use crate::wake::signal::Signal;
use crate::wake::wait::Interest;

/// Each offer waits one round trip for its answer, which a longer path cannot afford.
const LONGEST_ROUND_TRIP: u64 = MILLISECOND;
/// A socket is closed when a reader has waited this long for its next byte, and when it has been idle for this long.
const STALL_TIME: u64 = SECOND;
const IDLE_TIME: u64 = 15 * SECOND;
/// About the most that one step gives to the kernel, or takes from it.
const STEP: usize = 1 << 20;
/// The kernel's pages stay in the cache if few wait to leave. Under BBR that is worth a quarter more speed.
const MOST_UNSENT: i32 = 64 << 10;
/// In clear, this many bytes of CRC32C follow each offer, so that a lane protects its bytes as datagrams do.
const SUM: usize = 4;

fn new_sum() -> Digest {
    Digest::new(CrcAlgorithm::Crc32Iscsi)
}

counters! {
    LaneStats {
        lane_bytes_sent,
        lane_bytes_received,
        /// Offers of ours whose bytes had to go again.
        lane_declined,
    }
}

/// Only the client can be sure to reach the other end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Dials,
    Accepts,
}

#[derive(Default)]
struct State {
    open: Option<Arc<Open>>,
    /// That of the latest socket. Each has keys of its own, so no number opens twice.
    number: u32,
    is_dialling: bool,
    backoff: Backoff,
    is_closed: bool,
    stats: LaneStats,
}

pub struct Lane {
    pub(super) id: u64,
    remote_id: u64,
    role: Role,
    keys: Option<Box<Keys>>,
    signal: Arc<Signal>,
    state: Mutex<State>,
    /// For each `Interest`, whether the last step was blocked by the socket and not by the datagram stream.
    is_blocked: [AtomicBool; 2],
    /// For each `Interest`, whether `arm` came before a step was blocked. A waiter takes one more step before it sleeps.
    owes_arming: [AtomicBool; 2],
}

/// A socket that both ends have recognised. Offers hold it weakly, so closing it gives its descriptor back at once.
struct Open {
    sockets: Arc<Sockets>,
    socket: Arc<TcpSocket>,
    token: u64,
    number: u32,
    /// The listener's first offer waits until its hello has had time to arrive.
    usable_at: u64,
    outflow: Mutex<Outflow>,
    inflow: Mutex<Inflow>,
    moved_at: AtomicU64,
    /// Since when a reader has waited for the next byte, or `NEVER`.
    starved_since: AtomicU64,
    /// For each `Interest`, whether the socket's next change for it will be announced.
    is_armed: Mutex<[bool; 2]>,
}

impl Lane {
    /// Makes the lane of a connection that is open, and not yet established.
    pub(crate) fn new(link: &Link, role: Role) -> Option<Arc<Self>> {
        link.hub.inspect(|engine, _| {
            let (entry, (state, is_blocked, owes_arming)) = (engine.entry(link.id)?, Default::default());
            let (id, remote_id, keys, signal) =
                (link.id, entry.remote_id, entry.keys.take(), link.signal.clone());
            Some(
                entry
                    .lane
                    .insert(Arc::new(Self {
                        id,
                        remote_id,
                        role,
                        keys,
                        signal,
                        state,
                        is_blocked,
                        owes_arming,
                    }))
                    .clone(),
            )
        })
    }

    /// Our first frame on the socket of this number, and what seals and opens the rest.
    fn hello(&self, number: u32) -> (Vec<u8>, Option<(Sealer, Opener)>) {
        let mut ciphers = self.keys.as_ref().map(|keys| keys.for_purpose(&format!("lane {number}")));
        let tag = &[0; TAG][..if ciphers.is_some() { TAG } else { 0 }];
        let header = frame::header(Kind::Lane, HELLO - HEADER + tag.len());
        let mut hello = [&header[..], &self.remote_id.to_le_bytes(), &number.to_le_bytes(), tag].concat();
        ciphers.iter_mut().for_each(|(sealer, _)| sealer.seal(&mut hello, HELLO));
        (hello, ciphers)
    }

    /// A long message is under way. Without a socket, the client asks its connection manager for one.
    pub(crate) fn want(&self, link: &Link) {
        let mut state = lock(&self.state);
        if self.role == Role::Dials && state.open.is_none() && !state.is_closed && state.backoff.is_over() {
            state.backoff.start(0);
            drop(state);
            link.hub.inspect(|engine, _| engine.report(Event::WantsLane { id: self.id }));
        }
    }

    /// The hello for a new socket, unless none is needed.
    pub(super) fn dial(&self) -> Option<Vec<u8>> {
        let mut state = lock(&self.state);
        let number = state.number.checked_add(1).filter(|_| state.open.is_none() && !state.is_closed)?;
        (state.number, state.is_dialling) = (number, true);
        Some(self.hello(number).0)
    }

    /// Takes a socket on which the peer's `hello` has come, and `surplus` bytes behind that have been read.
    pub(super) fn attach(
        self: &Arc<Self>,
        sockets: &Arc<Sockets>,
        socket: Arc<TcpSocket>,
        role: Role,
        hello: &mut [u8],
        surplus: usize,
    ) -> Option<()> {
        let number = u32::from_le_bytes(*hello.get(HEADER + 8..)?.first_chunk()?);
        let (ours, ciphers) = self.hello(number);
        let (sealer, mut opener) = ciphers.unzip();
        if !frame::is_genuine(hello, HELLO, opener.as_mut()) {
            sockets.count(|stats| stats.tcp_forged += 1);
            return None;
        }
        let mut state = lock(&self.state);
        let is_due = match self.role {
            Role::Dials => number == state.number && state.is_dialling,
            Role::Accepts => number > state.number,
        };
        let is_near = socket.health().is_some_and(|health| health.round_trip <= LONGEST_ROUND_TRIP);
        (role == self.role && is_due && !state.is_closed).then_some(())?;
        (state.number, state.is_dialling) = (number, false);
        state.open.take().inspect(|old| self.retire(old));
        let token = is_near.then(|| sockets.add_lane(self, &socket))??;
        if role == Role::Accepts && socket.send(&[IoSlice::new(&ours)]).ok() != Some(ours.len()) {
            sockets.remove_lane(token, &socket);
            return None;
        }
        socket.reset_on_close();
        socket.limit_unsent(MOST_UNSENT);
        state.open = Some(Arc::new(Open {
            sockets: sockets.clone(),
            socket,
            token,
            number,
            usable_at: now() + if role == Role::Accepts { LONGEST_ROUND_TRIP } else { 0 },
            outflow: Outflow::new(sealer).into(),
            inflow: Inflow::new(opener, surplus).into(),
            moved_at: now().into(),
            starved_since: NEVER.into(),
            is_armed: Mutex::default(),
        }));
        drop(state);
        sockets.start_keepalives();
        Some(())
    }

    fn open(&self) -> Option<Arc<Open>> {
        lock(&self.state).open.clone()
    }

    /// Closes the socket, unless another has taken its place. The offers that are under way on it fail.
    fn shut(&self, open: &Arc<Open>) {
        if lock(&self.state).open.take_if(|held| Arc::ptr_eq(held, open)).is_some() {
            self.retire(open);
        }
    }

    fn retire(&self, open: &Open) {
        open.sockets.remove_lane(open.token, &open.socket);
        self.is_blocked.iter().for_each(|is_blocked| is_blocked.store(false, Relaxed));
        self.signal.notify();
    }

    pub(crate) fn close(&self) {
        lock(&self.state).is_closed = true;
        self.open().inspect(|open| self.shut(open));
    }

    /// A tick of the keepalive timer.
    pub(super) fn tick(&self, now: u64) {
        let Some(open) = self.open() else { return };
        let has_lasted = |since: &AtomicU64, time| now >= since.load(Relaxed).saturating_add(time);
        if has_lasted(&open.moved_at, IDLE_TIME)
            || (has_lasted(&open.starved_since, STALL_TIME) && open.socket.available() == 0)
            || open.socket.health().is_none_or(|health| !health.is_established)
        {
            self.shut(&open);
        }
    }

    fn set_blocked(&self, interest: Interest, is_blocked: bool) {
        self.is_blocked[interest as usize].store(is_blocked, SeqCst);
        if is_blocked && self.owes_arming[interest as usize].load(SeqCst) {
            self.arm(interest);
        }
    }

    /// Whether a step may get further with no change to the connection's signal.
    #[inline]
    pub(crate) fn is_blocked(&self) -> bool {
        self.is_blocked.iter().any(|is_blocked| is_blocked.load(Relaxed))
    }

    /// Once the socket has blocked a step, has the connection's signal notified when that could go on.
    pub(crate) fn arm(&self, interest: Interest) {
        self.owes_arming[interest as usize].store(true, SeqCst);
        let Some(open) = self.is_blocked[interest as usize].load(SeqCst).then(|| self.open()).flatten()
        else {
            return;
        };
        self.owes_arming[interest as usize].store(false, SeqCst);
        let mut is_armed = lock(&open.is_armed);
        if !std::mem::replace(&mut is_armed[interest as usize], true) {
            let [data, room] = [Interest::Data, Interest::Room].map(|each| is_armed[each as usize]);
            open.sockets.arm_lane(open.token, &open.socket, data, room);
        }
    }

    /// The socket has changed since `arm`.
    pub(super) fn announce(&self) {
        self.open().inspect(|open| *lock(&open.is_armed) = Default::default());
        self.signal.notify();
    }

    /// An offer has crossed the socket, so the next one may be dialled without delay.
    fn has_carried(&self, count: impl FnOnce(&mut LaneStats)) {
        let mut state = lock(&self.state);
        state.backoff.reset();
        count(&mut state.stats);
    }

    pub(crate) fn counters(&self) -> Vec<(&'static str, u64)> {
        lock(&self.state).stats.list()
    }
}
