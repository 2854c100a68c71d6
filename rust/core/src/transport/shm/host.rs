//! An endpoint's side of shared memory: setting links up, and hearing which of them are ready.
//!
//! The listener makes the segment and posts it with its ready set. The client maps both, posts its own
//! ready set, and only then marks itself present. Each parcel's token is the receiver's connection id.

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use super::mailbox::{self, Mailbox};
use super::ready::ReadySet;
use super::region::Region;
use super::segment::{Segment, State};
use crate::record::Geometry;
use crate::sys::fd::Fd;
use crate::sys::memory::Mapping;
use crate::sys::sync::{AtomicBool, AtomicUsize, JoinHandle, Mutex, lock, spawn, yield_now};
use crate::sys::time::{MICROSECOND, MILLISECOND, NEVER, now};
use crate::wake::signal::{Observer, Signal};
use crate::wake::watch::Poller;

/// Well above the segment of the largest window.
const MAX_SEGMENT: usize = 1 << 33;

/// A sender of the first release does not knock, and any peer can clear a knock's mark. So the bell's thread
/// looks for waiting senders this often, or more rarely where the links are so many that it would cost.
const KNOCK_SWEEP: u64 = 250 * MILLISECOND;
const SWEEP_PER_LINK: u64 = 100 * MICROSECOND;

/// A link that is being set up.
#[derive(Default)]
struct Pending {
    link: Option<Arc<Segment>>,
    parcel: Option<io::Result<Parcel>>,
}

struct Parcel {
    ready: Arc<ReadySet>,
    segment: Option<Mapping>,
}

struct Setup {
    mailbox: Mailbox,
    ready_file: Fd,
    pending: FxHashMap<u64, Pending>,
    /// By inode, so that any number of links to one endpoint map its ready set once.
    peers: FxHashMap<u64, Weak<ReadySet>>,
}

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
}

pub struct Host {
    ready: ReadySet,
    spin_time: u64,
    /// `None` once closed.
    setup: Mutex<Option<Setup>>,
    slots: Mutex<Slots>,
    sleepers: AtomicUsize,
    closed: AtomicBool,
    /// Turns the doorbell, a futex, into notifications of signals.
    bell: Mutex<Option<JoinHandle<()>>>,
}

fn missing() -> io::Error {
    io::Error::other("the peer's shared memory did not arrive; is this process out of descriptors?")
}

impl Setup {
    fn take_parcel(&mut self, id: u64) -> io::Result<Parcel> {
        let Self { mailbox, pending, peers, .. } = self;
        if pending.get(&id).is_some_and(|waiting| waiting.parcel.is_none()) {
            mailbox.collect(|token, files| {
                if let Some(waiting) = pending.get_mut(&token) {
                    waiting.parcel.get_or_insert_with(|| Self::unpack(peers, &files));
                }
            });
        }
        pending.get_mut(&id).and_then(|waiting| waiting.parcel.take()).unwrap_or_else(|| Err(missing()))
    }

    fn unpack(peers: &mut FxHashMap<u64, Weak<ReadySet>>, files: &[Fd]) -> io::Result<Parcel> {
        let file = files.first().ok_or_else(missing)?;
        let inode = file.inode()?;
        let ready = match peers.get(&inode).and_then(Weak::upgrade) {
            Some(ready) => ready,
            None => {
                let ready = Arc::new(ReadySet::new(Mapping::shared(file, ReadySet::SIZE)?)?);
                if peers.len() == peers.capacity() {
                    peers.retain(|_, ready| ready.strong_count() > 0);
                }
                peers.insert(inode, Arc::downgrade(&ready));
                ready
            }
        };
        Ok(Parcel {
            ready,
            segment: files.get(1).map(|file| Mapping::shared(file, MAX_SEGMENT)).transpose()?,
        })
    }
}

impl Host {
    pub fn open(endpoint: u64, spin_time: u64) -> io::Result<Arc<Self>> {
        let ready_file = Mapping::create_file(ReadySet::SIZE)?;
        let ready = ReadySet::new(Mapping::shared(&ready_file, ReadySet::SIZE)?)?;
        let (pending, peers, slots, sleepers, closed, bell) = Default::default();
        let setup = Mutex::new(Some(Setup { mailbox: Mailbox::open(endpoint)?, ready_file, pending, peers }));
        Ok(Arc::new(Self { ready, spin_time, setup, slots, sleepers, closed, bell }))
    }

    /// A host that sets no links up, and has one slot.
    #[cfg(all(test, feature = "loom"))]
    pub(super) fn with_slot(ready: ReadySet, slot: Slot) -> Arc<Self> {
        let slots = Mutex::new(Slots { all: vec![Some(slot)], free: Vec::new() });
        let (setup, sleepers, closed, bell) = Default::default();
        Arc::new(Self { ready, spin_time: 0, setup, slots, sleepers, closed, bell })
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
                // The bell's thread has no timer while there are no slots.
                if slot == 0 {
                    self.ready.wake();
                }
                slot
            }
        };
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
            self.add_link(setup, id, Mapping::shared(&file, MAX_SEGMENT)?, window, 0)?.set_state(State::Open);
            mailbox::post(endpoint, remote_id, &[&setup.ready_file, &file])
        })
    }

    /// The client's second step, on the reply. After an error, `discard`.
    pub fn join(&self, id: u64, endpoint: u64, remote_id: u64, window: u64) -> io::Result<()> {
        self.with_setup(|setup| {
            let Parcel { ready, segment } = setup.take_parcel(id)?;
            let link = self.add_link(setup, id, segment.ok_or_else(missing)?, window, 1)?;
            link.peer_ready.get_or_init(|| ready);
            mailbox::post(endpoint, remote_id, &[&setup.ready_file])?;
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
        Some([link.region.raw(), link.peer_ready.get()?.0.raw()])
    }

    /// Takes a joined link for use. Until `retire`, its marks go to `signal`, and its peer's knocks to `knock`.
    pub(crate) fn take(
        &self,
        id: u64,
        signal: Arc<Signal>,
        knock: Arc<dyn Observer>,
    ) -> io::Result<Arc<Segment>> {
        self.with_setup(|setup| {
            let link = setup.pending.get(&id).and_then(|waiting| waiting.link.clone()).ok_or_else(missing)?;
            if link.peer_ready.get().is_none() {
                let ready = setup.take_parcel(id)?.ready;
                link.peer_ready.get_or_init(|| ready);
            }
            setup.pending.remove(&id);
            // The peer may have knocked already.
            lock(&self.slots).all[usize::from(link.slot)]
                .insert(Slot { segment: link.clone(), signal, knock })
                .marked();
            Ok(link)
        })
    }

    pub fn discard(&self, id: u64) {
        let link = lock(&self.setup).as_mut().and_then(|setup| setup.pending.remove(&id)?.link);
        if let Some(link) = link {
            link.set_state(State::Aborted);
            self.retire(&link);
        }
    }

    pub(crate) fn retire(&self, link: &Segment) {
        let mut slots = lock(&self.slots);
        slots.all[usize::from(link.slot)] = None;
        slots.free.push(link.slot);
    }

    /// Starts the thread that polls the ready set while its watchers sleep. It runs until `close`.
    pub(crate) fn start(self: &Arc<Self>) -> io::Result<()> {
        let host = self.clone();
        *lock(&self.bell) = Some(spawn("burstwire-bell", move || host.answer_bell())?);
        Ok(())
    }

    fn answer_bell(&self) {
        let mut last_sweep = now();
        loop {
            let mut ticket = self.ready.ticket();
            if self.sleepers.load(SeqCst) > 0 {
                ticket = self.ready.arm();
            }
            if self.closed.load(SeqCst) {
                return;
            }
            self.poll();
            let (slots, now) = (lock(&self.slots), now());
            let interval = KNOCK_SWEEP.max(slots.all.len() as u64 * SWEEP_PER_LINK);
            if now >= last_sweep + interval {
                last_sweep = now;
                slots
                    .all
                    .iter()
                    .flatten()
                    .filter(|slot| slot.segment.peer_waits())
                    .for_each(|slot| slot.knock.changed());
            }
            let timeout = if slots.all.is_empty() { NEVER } else { last_sweep + interval - now };
            drop(slots);
            self.ready.sleep(ticket, timeout);
        }
    }

    pub fn close(&self) {
        lock(&self.setup).take();
        self.closed.store(true, SeqCst);
        if let Some(thread) = lock(&self.bell).take() {
            // Peers can write the bell's word too, so one wake-up is not certain to be heard.
            while !thread.is_finished() {
                self.ready.wake();
                yield_now();
            }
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
