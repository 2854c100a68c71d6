//! An endpoint's side of shared memory: setting links up, and hearing which of them are ready.
//!
//! The listener makes the segment and posts it to the client. The client maps it, posts a parcel of its own, and
//! only then marks itself present.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Release, SeqCst};

use super::life::OwnLife;
use super::mailbox::MAX_FILES;
use super::ready::ReadySet;
use super::region::Region;
use super::segment::{Segment, State};
use super::setup::{MAX_SEGMENT, Setup, missing};
use crate::Error;
use crate::record::Geometry;
use crate::sys::memory::Mapping;
use crate::sys::sync::{AtomicBool, AtomicUsize, Mutex, lock, yield_now};
use crate::sys::time::{MICROSECOND, MILLISECOND, NEVER, now};
use crate::sys::word::Word;
use crate::transport::liveness::Monitored;
use crate::wake::signal::{Observer, Signal};
use crate::wake::watch::Poller;

/// The bell's thread cannot always sleep on its peers' life words. So while links are in use, it also reads them this
/// often, or more rarely where they are so many that it would cost.
const DEATH_WATCH: u64 = 35 * MILLISECOND;
const WATCH_PER_PEER: u64 = 10 * MICROSECOND;
/// Sleeping on many words costs more than on one, so it does that only after it has been left alone for this long.
const QUIET: u64 = MILLISECOND;

/// A sender of the first release does not knock, and any peer can clear a knock's mark. So the bell's thread
/// looks for waiting senders this often, or more rarely where the links are so many that it would cost.
const KNOCK_SWEEP: u64 = 250 * MILLISECOND;
const SWEEP_PER_LINK: u64 = 100 * MICROSECOND;

/// A link that is in use, and who hears of its marks in the ready set.
pub(super) struct Slot {
    pub segment: Arc<Segment>,
    pub signal: Arc<Signal>,
    pub knock: Arc<dyn Observer>,
}

impl Slot {
    fn marked(&self) {
        self.signal.notify();
        if self.segment.take_knock() {
            self.knock.changed();
        }
    }
}

#[derive(Default)]
struct Slots {
    all: Vec<Option<Slot>>,
    free: Vec<u16>,
    /// Whether the bell's thread has a timer, which it needs only while slots are taken.
    is_timed: bool,
}

pub struct Host {
    ready: ReadySet,
    /// `None` in the loom models.
    life: Option<OwnLife>,
    spin_time: u64,
    /// `None` once closed.
    setup: Mutex<Option<Setup>>,
    slots: Mutex<Slots>,
    sleepers: AtomicUsize,
    closed: AtomicBool,
    /// Whether the bell's thread is in `run`.
    is_running: AtomicBool,
}

/// Clears a flag when its scope ends, even by a panic.
struct Lowering<'a>(&'a AtomicBool);

impl Drop for Lowering<'_> {
    fn drop(&mut self) {
        self.0.store(false, SeqCst);
    }
}

impl Host {
    pub fn open(endpoint: u64, spin_time: u64) -> io::Result<Arc<Self>> {
        let ready_file = Mapping::create_file(ReadySet::SIZE)?;
        let ready = ReadySet::new(Mapping::shared(&ready_file, ReadySet::SIZE)?)?;
        let (life, life_file) = OwnLife::new()?;
        let (slots, sleepers, closed, is_running) = Default::default();
        let setup = Mutex::new(Some(Setup::new(endpoint, ready_file, life_file)?));
        Ok(Arc::new(Self { ready, life: Some(life), spin_time, setup, slots, sleepers, closed, is_running }))
    }

    /// A host that sets no links up, and has one slot.
    #[cfg(all(test, feature = "loom"))]
    pub(super) fn with_slot(ready: ReadySet, slot: Slot) -> Arc<Self> {
        let slots = Mutex::new(Slots { all: vec![Some(slot)], ..Slots::default() });
        let (life, setup, sleepers, closed, is_running) = Default::default();
        Arc::new(Self { ready, life, spin_time: 0, setup, slots, sleepers, closed, is_running })
    }

    fn with_setup<R>(&self, action: impl FnOnce(&mut Setup) -> io::Result<R>) -> io::Result<R> {
        lock(&self.setup).as_mut().map_or_else(|| Err(io::Error::other("the endpoint is closed")), action)
    }

    fn add_link(
        &self,
        setup: &mut Setup,
        id: u64,
        segment: Mapping,
        window: u64,
        side: usize,
    ) -> io::Result<Arc<Segment>> {
        let geometry = Geometry::shared(window);
        let segment = Region::new(segment, Segment::size(geometry)).ok_or_else(|| {
            io::Error::other("the peer's memory does not have the size that the window asks for")
        })?;
        let mut slots = lock(&self.slots);
        let slot = match slots.free.pop() {
            Some(slot) => slot,
            None => {
                let slot =
                    slots.all.len().try_into().map_err(|_| io::Error::other("65536 links are in use"))?;
                slots.all.push(None);
                slot
            }
        };
        if !std::mem::replace(&mut slots.is_timed, true) {
            self.ready.wake();
        }
        let link = Arc::new(Segment::new(segment, geometry, side, slot));
        setup.pending.entry(id).or_default().link = Some(link.clone());
        Ok(link)
    }

    /// The client's first step, before its request leaves.
    pub fn expect(&self, id: u64) -> io::Result<()> {
        self.with_setup(|setup| {
            setup.pending.entry(id).or_default();
            Ok(())
        })
    }

    /// The listener's step, before its reply leaves. After an error, `discard`.
    pub fn offer(&self, id: u64, endpoint: u64, remote_id: u64, window: u64) -> io::Result<()> {
        let file = Mapping::create_file(Segment::size(Geometry::shared(window)))?;
        self.with_setup(|setup| {
            // The client's parcel will take as many, with its socket in the place of `file`.
            setup.check_descriptors(MAX_FILES - 1)?;
            let link = self.add_link(setup, id, Mapping::shared(&file, MAX_SEGMENT)?, window, 0)?;
            link.set_state(State::Open);
            link.is_mailbox_of_our_user.store(setup.post(endpoint, remote_id, Some(&file))?, Release);
            Ok(())
        })
    }

    /// The client's second step, on the reply. After an error, `discard`.
    pub fn join(&self, id: u64, endpoint: u64, remote_id: u64, window: u64) -> io::Result<()> {
        self.with_setup(|setup| {
            let mut parcel = setup.take_parcel(id).ok_or_else(missing)??;
            let link = self.add_link(setup, id, parcel.segment.take().ok_or_else(missing)?, window, 1)?;
            parcel.give_to(&link);
            link.is_mailbox_of_our_user.store(setup.post(endpoint, remote_id, None)?, Release);
            link.set_state(State::Open);
            Ok(())
        })
    }

    /// Whether both sides have mapped the segment, which settles that the connection uses it.
    pub fn is_joined(&self, id: u64) -> bool {
        let setup = lock(&self.setup);
        let link = setup.as_ref().and_then(|setup| setup.pending.get(&id)?.link.as_ref());
        link.is_some_and(|link| link.peer_state() != State::Absent)
    }

    /// For tests that play a faulty peer: all that a link lets this side write, which is the segment and
    /// the other side's ready set. Both stay mapped for as long as the connection exists.
    #[doc(hidden)]
    pub fn joined_memory(&self, id: u64) -> Option<[*mut [u8]; 2]> {
        let link = lock(&self.setup).as_ref()?.pending.get(&id)?.link.clone()?;
        Some([link.region.raw(), link.peer.get()?.ready.0.raw()])
    }

    /// Takes a joined link for use. Until `retire`, its marks go to `signal`, and its peer's knocks to `knock`.
    ///
    /// The client may have sent and gone by now, so a lack of descriptors or memory must not fail this. The link
    /// then stays pending, and the bell's thread unpacks its parcel later.
    pub(crate) fn take(
        &self,
        id: u64,
        signal: Arc<Signal>,
        knock: Arc<dyn Observer>,
    ) -> io::Result<Arc<Segment>> {
        self.with_setup(|setup| {
            let link = setup.pending.get(&id).and_then(|waiting| waiting.link.clone()).ok_or_else(missing)?;
            if link.peer.get().is_none()
                && let Some(parcel) = setup.take_parcel(id).transpose()?
            {
                parcel.give_to(&link);
            }
            if link.peer.get().is_some() {
                setup.pending.remove(&id);
            } else {
                link.lacks_peer.store(true, Release);
            }
            // The peer may have knocked already.
            lock(&self.slots).all[usize::from(link.slot)]
                .insert(Slot { segment: link.clone(), signal, knock })
                .marked();
            Ok(link)
        })
    }

    /// Does nothing to a link that has been taken.
    pub fn discard(&self, id: u64) {
        let mut setup = lock(&self.setup);
        let is_taken = |link: &Arc<Segment>| link.lacks_peer.load(SeqCst);
        let Some(setup) = setup.as_mut() else { return };
        if !setup.pending.get(&id).is_some_and(|waiting| waiting.link.iter().any(is_taken))
            && let Some(link) = setup.pending.remove(&id).and_then(|waiting| waiting.link)
        {
            // A client that never joined stays absent, or the listener would take the link for its choice.
            if link.was_open() {
                link.set_state(State::Aborted);
            }
            self.free_slot(&link);
        }
    }

    pub(crate) fn retire(&self, link: &Arc<Segment>) {
        if link.lacks_peer.load(SeqCst)
            && let Some(setup) = lock(&self.setup).as_mut()
        {
            setup.pending.retain(|_, waiting| !waiting.link.iter().any(|other| Arc::ptr_eq(other, link)));
        }
        self.free_slot(link);
    }

    fn free_slot(&self, link: &Segment) {
        let mut slots = lock(&self.slots);
        slots.all[usize::from(link.slot)] = None;
        slots.free.push(link.slot);
    }

    /// The body of the bell's thread, which polls the ready set while its watchers sleep, and holds the life word.
    /// It calls `started` once it does, and returns after `close`.
    pub(crate) fn run(&self, started: impl FnOnce()) {
        self.is_running.store(true, SeqCst);
        let _running = Lowering(&self.is_running);
        let body = || {
            started();
            self.answer_bell();
        };
        match &self.life {
            Some(life) => life.hold(body),
            None => body(),
        }
    }

    fn answer_bell(&self) {
        let (mut next_watch, mut next_sweep) = (now() + DEATH_WATCH, now() + KNOCK_SWEEP);
        let (mut watched_at, mut was_quiet, mut has_few_peers) = (0, false, true);
        loop {
            let mut ticket = self.ready.ticket();
            if self.sleepers.load(SeqCst) > 0 {
                ticket = self.ready.arm();
            }
            if self.closed.load(SeqCst) {
                return;
            }
            self.poll();
            let time = now();
            let is_due =
                self.life.is_some() && (time >= next_watch || (has_few_peers && time >= watched_at + QUIET));
            if is_due {
                let peers = self.watch_peers();
                (watched_at, has_few_peers) = (time, peers < Word::MOST);
                next_watch = time + DEATH_WATCH.max(peers as u64 * WATCH_PER_PEER);
            }
            let mut slots = lock(&self.slots);
            if time >= next_sweep {
                next_sweep = time + KNOCK_SWEEP.max(slots.all.len() as u64 * SWEEP_PER_LINK);
                let waiting = slots.all.iter().flatten().filter(|slot| slot.segment.peer_waits());
                waiting.for_each(|slot| slot.knock.changed());
            }
            slots.is_timed = slots.all.len() > slots.free.len() || (slots.is_timed && !is_due);
            let mut timeout = if slots.is_timed { next_watch.saturating_sub(time) } else { NEVER };
            drop(slots);
            let mut lives = Vec::new();
            if self.life.is_some() && has_few_peers && timeout != NEVER {
                match was_quiet {
                    true => {
                        lives =
                            lock(&self.setup).as_ref().map(|setup| setup.peers.lives()).unwrap_or_default()
                    }
                    false => timeout = timeout.min(QUIET),
                }
            }
            self.ready.sleep(ticket, lives, timeout);
            was_quiet = now() >= time + QUIET;
        }
    }

    /// Wakes whoever waits on a peer that has died, or on a parcel that has now come. Returns the count of peers.
    fn watch_peers(&self) -> usize {
        let mut setup = lock(&self.setup);
        let Some(setup) = setup.as_mut() else { return 0 };
        let has_completed = Self::complete_links(setup);
        if setup.peers.find_deaths() || has_completed {
            let slots = lock(&self.slots);
            for slot in
                slots.all.iter().flatten().filter(|slot| has_completed || slot.segment.peer_has_died())
            {
                slot.segment.wake_ourselves();
                slot.signal.notify();
            }
        }
        setup.peers.count()
    }

    /// Gives their peers to the links that were taken without. Returns whether it could for any.
    fn complete_links(setup: &mut Setup) -> bool {
        let links = setup.pending.iter().filter_map(|(&id, waiting)| Some((id, waiting.link.as_ref()?)));
        let lacking: Vec<_> = links
            .filter(|(_, link)| link.lacks_peer.load(SeqCst))
            .map(|(id, link)| (id, link.clone()))
            .collect();
        if !lacking.is_empty() {
            setup.collect();
        }
        let before = setup.pending.len();
        for (id, link) in lacking {
            match setup.take_collected(id) {
                Some(Ok(parcel)) => parcel.give_to(&link),
                Some(Err(error)) => link.fail(Error::protocol(&error.to_string())),
                None => continue,
            }
            setup.pending.remove(&id);
            link.lacks_peer.store(false, Release);
            link.mark_peer();
        }
        setup.pending.len() < before
    }

    pub fn close(&self) {
        lock(&self.setup).take();
        self.closed.store(true, SeqCst);
        // Peers can write the bell's word too, so one wake-up is not certain to be heard.
        while self.is_running.load(SeqCst) {
            self.ready.wake();
            yield_now();
        }
    }
}

impl Poller for Host {
    /// Passes the marks in the ready set on to their connections' signals.
    fn poll(&self) {
        self.ready.drain(|slot| {
            if let Some(Some(slot)) = lock(&self.slots).all.get(usize::from(slot)) {
                slot.marked();
            }
        });
    }

    fn catch_up(&self) {
        self.poll();
    }

    fn park(&self) {
        self.sleepers.fetch_add(1, SeqCst);
        self.ready.arm();
        self.poll();
    }

    fn unpark(&self) {
        self.sleepers.fetch_sub(1, SeqCst);
    }

    fn spin_time(&self) -> u64 {
        self.spin_time
    }
}
