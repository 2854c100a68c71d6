//! One connection's segment: its layout, and how each side sleeps and wakes the other.
//!
//! A sleeper arms a word, fences, and checks its condition again. A waker changes the condition, fences,
//! and looks at the word. One of the two always sees the other.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, OnceLock};

use super::peer::Peer;
use super::region::{Bytes, Header, Region};
use crate::Error;
use crate::record::Geometry;
use crate::sys::futex;
use crate::sys::sync::{AtomicU32, AtomicU64, fence};
use crate::transport::liveness::Monitored;
use crate::wake::signal::count_wake_up;
use crate::wake::wait::Interest;

pub(super) const HEADER: usize = 4096;
/// The low bits of a wait word say who waits. The rest counts wake-ups.
const THREAD: u32 = 1;
const WATCH: u32 = 2;
const WAITERS: u32 = THREAD | WATCH;

/// Two cache lines, because the hardware fetches them in pairs.
#[derive(Default)]
#[repr(C, align(128))]
pub(super) struct Line<T>(pub T);

/// What one side publishes.
#[derive(Default)]
#[repr(C)]
pub(super) struct Side {
    /// Its position in the ring that it reads.
    consumed: Line<AtomicU64>,
    /// Read on every send, and written only around sleeps and at the end.
    flags: Line<Flags>,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Layout {
    sides: [Side; 2],
    /// For each side, its positions in the ring that it reads and in the one that it writes. They order nothing, and
    /// only show that it is alive. Release 0.1.0 leaves them at 0.
    activity: [[Line<std::sync::atomic::AtomicU64>; 2]; 2],
}

// SAFETY: it is all atomics.
unsafe impl Header for Layout {}

#[derive(Default)]
#[repr(C)]
struct Flags {
    waits: [AtomicU32; 2],
    state: AtomicU32,
    /// Its bit in its endpoint's ready set.
    slot: AtomicU32,
    /// Counts the long messages for which it has had to wait. The first release leaves it at 0.
    knocks: AtomicU32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Absent,
    Open,
    Closed,
    Aborted,
}

pub struct Segment {
    pub(super) region: Region<Layout>,
    pub geometry: Geometry,
    /// 0 for the side that made the segment.
    side: usize,
    pub(super) slot: u16,
    pub(super) peer: OnceLock<Arc<Peer>>,
    /// The link is in use, but the peer's parcel could not be unpacked yet. Nothing is sent meanwhile, because the
    /// peer may be dead.
    pub(super) lacks_peer: AtomicBool,
    /// Whether the peer's mailbox and its parcel were both our own user's. The parcel alone could be from another of that
    /// user's processes, which a stranger has dialled in our name. The mailbox alone could date from before a `setuid`.
    pub(super) is_mailbox_of_our_user: std::sync::atomic::AtomicBool,
    pub(super) is_parcel_of_our_user: std::sync::atomic::AtomicBool,
    failure: OnceLock<Error>,
    /// For each interest, whether `arm_watch` has been called since `has_fired` last said so.
    is_watched: [AtomicBool; 2],
    /// A long message has begun, and has not knocked yet.
    pub(super) owes_knock: AtomicBool,
    /// The peer's `knocks`, as last seen.
    knocks_seen: std::sync::atomic::AtomicU32,
    /// The sum of the peer's `activity`, as last seen.
    activity_seen: std::sync::atomic::AtomicU64,
}

impl Segment {
    pub(super) fn size(geometry: Geometry) -> usize {
        HEADER + 2 * geometry.capacity as usize
    }

    pub fn is_with_same_user(&self) -> bool {
        self.is_mailbox_of_our_user.load(Relaxed) && self.is_parcel_of_our_user.load(Relaxed)
    }

    pub(super) fn new(region: Region<Layout>, geometry: Geometry, side: usize, slot: u16) -> Self {
        assert_eq!(region.size(), Self::size(geometry));
        let segment = Self {
            region,
            geometry,
            side,
            slot,
            peer: OnceLock::new(),
            lacks_peer: false.into(),
            is_mailbox_of_our_user: false.into(),
            is_parcel_of_our_user: false.into(),
            failure: OnceLock::new(),
            is_watched: Default::default(),
            owes_knock: false.into(),
            knocks_seen: 0.into(),
            activity_seen: 0.into(),
        };
        segment.ours().flags.0.slot.store(slot.into(), Relaxed);
        segment
    }

    #[inline]
    fn sides(&self) -> &[Side; 2] {
        const { assert!(size_of::<Layout>() <= HEADER) };
        &self.region.header().sides
    }

    #[inline]
    fn ours(&self) -> &Side {
        &self.sides()[self.side & 1]
    }

    #[inline]
    fn theirs(&self) -> &Side {
        &self.sides()[!self.side & 1]
    }

    /// The start of the ring that we write, or of the one that we read.
    pub(super) fn ring(&self, outgoing: bool) -> Bytes {
        let index = if outgoing { self.side } else { 1 - self.side };
        self.region.bytes_from(HEADER + index * self.geometry.capacity as usize)
    }

    #[inline]
    pub(super) fn peer_consumed(&self) -> u64 {
        self.theirs().consumed.0.load(Acquire)
    }

    pub(super) fn publish(&self, consumed: u64) {
        self.ours().consumed.0.store(consumed, Release);
        self.wake_peer(Interest::Room);
    }

    #[inline(always)]
    pub(super) fn show_activity(&self, outgoing: bool, position: u64) {
        self.region.header().activity[self.side & 1][usize::from(outgoing)].0.store(position, Relaxed);
    }

    #[inline]
    pub fn peer_state(&self) -> State {
        match self.theirs().flags.0.state.load(Acquire) {
            0 => State::Absent,
            1 => State::Open,
            2 => State::Closed,
            _ => State::Aborted,
        }
    }

    /// Whether this side has ever marked itself present.
    pub(super) fn was_open(&self) -> bool {
        self.ours().flags.0.state.load(Relaxed) != 0
    }

    pub fn set_state(&self, state: State) {
        self.ours().flags.0.state.store(state as u32, Release);
        self.wake_peer(Interest::Data);
        self.wake_peer(Interest::Room);
    }

    #[inline]
    pub(super) fn peer_has_died(&self) -> bool {
        self.peer.get().is_some_and(|peer| peer.has_died())
    }

    /// Every write asks this first, so whatever is in the ring has been held by a living peer.
    #[inline(always)]
    pub(super) fn is_healthy(&self) -> bool {
        self.peer_state() == State::Open && self.failure.get().is_none() && !self.peer_has_died()
    }

    /// Why the peer will write no more, unless it ended its stream first.
    pub(super) fn failure(&self) -> Option<Error> {
        if self.peer_state() == State::Aborted {
            return Some(Error::lost("the peer aborted the connection"));
        }
        let death = || self.peer_has_died().then(|| Error::lost("the peer is gone: its process has ended"));
        self.failure.get().cloned().or_else(death)
    }

    /// Returns the ticket for `sleep`.
    pub fn arm(&self, interest: Interest) -> u32 {
        let ticket = self.ours().flags.0.waits[interest as usize].fetch_or(THREAD, SeqCst) | THREAD;
        fence(SeqCst);
        self.knock(interest);
        ticket
    }

    pub fn sleep(&self, interest: Interest, ticket: u32, timeout_ns: u64) -> bool {
        futex::wait(&self.ours().flags.0.waits[interest as usize], ticket, timeout_ns)
    }

    /// Asks the peer to mark us in the ready set, once.
    pub fn arm_watch(&self, interest: Interest) {
        self.ours().flags.0.waits[interest as usize].fetch_or(WATCH, SeqCst);
        self.is_watched[interest as usize].store(true, Relaxed);
        fence(SeqCst);
        self.knock(interest);
    }

    /// Tells the peer's library, once for each long message, that we are about to wait for it to read.
    fn knock(&self, interest: Interest) {
        if interest == Interest::Room
            && self.owes_knock.swap(false, Relaxed)
            && let Some(peer) = self.peer.get()
        {
            self.ours().flags.0.knocks.fetch_add(1, SeqCst);
            self.mark_peer();
            peer.ready.wake();
        }
    }

    /// Whether the peer has knocked since this was last asked.
    pub(super) fn take_knock(&self) -> bool {
        let knocks = self.theirs().flags.0.knocks.load(SeqCst);
        self.knocks_seen.load(Relaxed) != knocks && self.knocks_seen.swap(knocks, Relaxed) != knocks
    }

    /// Whether the peer has waited for room, and has not been given any since.
    pub fn peer_waits(&self) -> bool {
        self.theirs().flags.0.waits[Interest::Room as usize].load(Relaxed) & WAITERS != 0
    }

    /// Whether the peer has answered an `arm_watch`, by a mark that another peer could have cleared.
    pub fn has_fired(&self) -> bool {
        let mut waits = self.ours().flags.0.waits.iter().zip(&self.is_watched);
        waits.any(|(word, is_watched)| word.load(SeqCst) & WATCH == 0 && is_watched.swap(false, Relaxed))
    }

    #[inline(always)]
    pub(super) fn wake_peer(&self, interest: Interest) {
        fence(SeqCst);
        let word = &self.theirs().flags.0.waits[interest as usize];
        if word.load(Relaxed) & WAITERS != 0 && wake_word(word) & WATCH != 0 {
            self.mark_peer();
        }
    }

    /// Marks the link in the peer's ready set.
    pub(super) fn mark_peer(&self) {
        self.peer.get().inspect(|peer| peer.ready.mark(self.theirs().flags.0.slot.load(Relaxed) as u16));
    }

    /// Wakes this side's threads. The caller tells its watch sets.
    pub fn wake_ourselves(&self) {
        fence(SeqCst);
        for word in &self.ours().flags.0.waits {
            wake_word(word);
        }
    }

    /// Gives the memory back. The peer keeps what it has yet to read.
    pub fn detach(&self) {
        self.wake_ourselves();
        self.region.detach();
    }
}

impl Monitored for Segment {
    fn fail(&self, reason: Error) {
        self.failure.get_or_init(|| reason);
        self.wake_ourselves();
    }

    fn peer_has_closed(&self) -> bool {
        self.peer_state() == State::Closed
    }

    fn peer_has_moved(&self) -> bool {
        let [read, written] = &self.region.header().activity[!self.side & 1];
        let activity = read.0.load(Relaxed).wrapping_add(written.0.load(Relaxed));
        self.activity_seen.swap(activity, Relaxed) != activity
    }
}

/// Disarms a wait word and wakes its threads. Returns what it held.
#[inline(never)]
fn wake_word(word: &AtomicU32) -> u32 {
    let before = count_wake_up(word, WAITERS);
    if before & THREAD != 0 {
        futex::wake_all(word);
    }
    before
}
