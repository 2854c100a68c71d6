//! One process's links to the others that it has joined, which all its groups share.
//!
//! A link is made when it is first needed. The mesh only says whom it wants: the connection manager dials, and gives it
//! the connections. A caller that waits moves the links itself, and the mesh's thread does when no caller has lately.

mod agreement;
mod closing;
mod dispatch;
mod links;
mod mail;
mod notice;
mod state;

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use burstwire_core::Error as CoreError;
use burstwire_core::buffer::Returns;
use burstwire_core::connection::Connection;
use burstwire_core::endpoint::Endpoint;
use burstwire_core::sys::fair::FairMutex;
use burstwire_core::sys::time::{Clock, MILLISECOND, NEVER};
use burstwire_core::sys::{lock, spawn};
use burstwire_core::transport::shm::board::Pigeonhole;
use burstwire_core::wake::signal::{Observer, Signal};
use burstwire_core::wake::wait::{Deadline, Step, Wait, Waitable};
use burstwire_core::wake::watch::WatchSet;

use self::links::Links;
pub(crate) use self::notice::Channel;
use self::state::State;
pub(crate) use self::state::{FIRST_PROBE, NEXT_PROBE, Verdict};
use crate::{Error, Group, Id, Result};

/// A list of this many members fits one notice.
pub const MAX_MEMBERS: usize = 1 << 14;
/// The thread leaves the links to callers for this long after it has seen one move them.
const STAND_BACK: u64 = 2 * MILLISECOND;

/// Where a member is.
#[derive(Clone, Copy)]
pub struct Place {
    /// The same for members that can share memory.
    pub host: u16,
    pub pigeonhole: u64,
}

pub struct Mesh {
    pub(crate) me: Id,
    pub(crate) places: Box<[Place]>,
    pub(crate) clock: Clock,
    pub(crate) spin_time: u64,
    /// What transfers have kept alive, once they are over. Announcing it wakes the connection manager.
    pub returns: Arc<Returns>,
    endpoint: Arc<Endpoint>,
    state: FairMutex<(State, Vec<u64>, Vec<u8>)>,
    /// Its signal is notified of every change that a caller could be waiting for.
    watches: Arc<WatchSet<Connection>>,
    /// A copy of the state's.
    due: AtomicU64,
    is_attended: AtomicBool,
    /// Ends the thread's standing back.
    kick: Signal,
    pigeonhole: Mutex<Option<Pigeonhole>>,
}

impl Mesh {
    /// Returns the group of all the members, of which at most `MAX_MEMBERS` may have `places`. The mesh ends with its last group.
    pub fn start(
        endpoint: &Arc<Endpoint>,
        me: Id,
        places: Box<[Place]>,
        context: u64,
    ) -> io::Result<Arc<Group>> {
        let (watches, clock, size) = (Arc::<WatchSet<_>>::default(), endpoint.clock().clone(), places.len());
        let state = State::new(me, size, clock.clone(), Links::new(watches.clone()));
        let (is_attended, kick, pigeonhole) = Default::default();
        let mesh = Arc::new(Self {
            me,
            places,
            clock,
            spin_time: endpoint.spin_time(),
            returns: endpoint.new_returns(),
            endpoint: endpoint.clone(),
            state: FairMutex::new((state, Vec::new(), Vec::new())),
            watches,
            due: NEVER.into(),
            is_attended,
            kick,
            pigeonhole,
        });
        let all =
            (size <= MAX_MEMBERS).then(|| Group::new(&mesh, context, (0..size as Id).collect())).flatten();
        let all = all.ok_or(io::ErrorKind::InvalidInput)?;
        // Binding it late would let another user take its name.
        mesh.with_pigeonhole(|_| ()).ok();
        if mesh.has_threads() {
            let mesh = mesh.clone();
            spawn("burstwire-mesh", move || {
                catch_unwind(AssertUnwindSafe(|| mesh.run())).unwrap_or_else(|_| drop(mesh.halt_for_bug()))
            })?;
        }
        mesh.change(|state| state.add(&all));
        Ok(all)
    }

    /// Every member of the new group gives the same context, which no other group has had, and the same list.
    pub fn group(self: &Arc<Self>, context: u64, members: &[Id]) -> Result<Arc<Group>> {
        let is_known = members.iter().all(|&id| (id as usize) < self.places.len());
        let group = is_known.then(|| Group::new(self, context, members.into())).flatten();
        let group = group.ok_or_else(|| {
            Error::Value("the group's ranks do not include this one, or are out of range".into())
        })?;
        let is_added =
            self.change(|state| (state.is_in_use() && !state.is_open(context)).then(|| state.add(&group)));
        is_added.map(|()| group).ok_or(Error::CLOSED)
    }

    pub(crate) fn has_threads(&self) -> bool {
        matches!(self.clock, Clock::Real)
    }

    pub(crate) fn with_pigeonhole<R>(&self, action: impl FnOnce(&mut Pigeonhole) -> R) -> io::Result<R> {
        let (mut pigeonhole, own) = (lock(&self.pigeonhole), self.places[self.me as usize]);
        if pigeonhole.is_none() && self.places.iter().filter(|place| place.host == own.host).count() > 1 {
            *pigeonhole = Some(Pigeonhole::open(own.pigeonhole)?);
        }
        pigeonhole.as_mut().map(action).ok_or(io::ErrorKind::NotFound.into())
    }

    /// Locks the state for `action`, and then acts on what that has changed.
    pub(crate) fn change<R>(&self, action: impl FnOnce(&mut State) -> R) -> R {
        let state = &mut self.state.lock().0;
        let result = action(state);
        self.settle(state);
        result
    }

    fn settle(&self, state: &mut State) {
        let was_over = state.is_over;
        if state.settle() | (self.due.swap(state.due, Relaxed) > state.due) {
            self.watches.inbox.signal.notify();
        }
        if state.is_over && !was_over {
            lock(&self.pigeonhole).take();
            self.kick.notify();
        }
        let Links { wanted, unlinked, .. } = &state.mail.links;
        if state.is_over != was_over
            || !wanted.is_empty()
            || !unlinked.is_empty()
            || !state.warnings.is_empty()
        {
            self.endpoint.wake();
        }
    }

    /// One step of each link that may have something to do. Returns whether any has more.
    fn poll(&self) -> bool {
        let due = self.due.load(Relaxed);
        if self.watches.inbox.is_empty() && (due == NEVER || self.clock.now() < due) {
            return false;
        }
        let (state, tokens, buffer) = &mut *self.state.lock_last();
        self.watches.take_posted(tokens);
        for &token in tokens.iter() {
            if let Some((_, watch)) = self.watches.acknowledge(token)
                && state.step(token as Id, token >> 16, buffer)
            {
                watch.changed();
            }
        }
        state.keep_time();
        self.settle(state);
        !self.watches.inbox.is_empty()
    }

    /// `poll`, for a caller that will come back.
    pub(crate) fn attend(&self) -> bool {
        self.is_attended.store(true, Relaxed);
        let has_more = self.poll();
        // Links that keep moving must not keep the others from being noticed.
        if has_more {
            self.watches.drive();
        }
        has_more
    }

    /// For a caller that has started a transfer, and will not wait for it.
    pub fn leave_to_thread(&self) {
        self.is_attended.store(false, Relaxed);
        self.kick.notify();
    }

    /// The body of the thread.
    fn run(&self) {
        while !self.is_over() {
            let ticket = self.kick.count();
            if self.is_attended.swap(false, Relaxed) {
                self.kick.sleep(ticket, STAND_BACK);
                continue;
            }
            let idle = Idle { mesh: self, is_lively: false.into() };
            let attempt = || {
                if self.is_attended.load(Relaxed) || self.is_over() {
                    return Ok(Step::Done(()));
                }
                let has_more = self.poll();
                if has_more {
                    idle.is_lively.set(true);
                    self.watches.drive();
                }
                Ok(if has_more { Step::Moved(0) } else { Step::Blocked })
            };
            Wait::new(&mut Deadline::never(), None).until(&idle, attempt).ok();
        }
    }

    pub(crate) fn halt_for_bug(&self) -> Error {
        let error =
            Error::Core(CoreError::Invalid("a thread of the group has failed, which is a bug in burstwire"));
        self.change(|state| state.halt(error.clone()));
        error
    }

    /// In virtual time: does what the threads would. Returns when they next have something to do.
    pub fn step(&self) -> u64 {
        while self.poll() {}
        let due = self.groups().iter().map(Group::drive).fold(NEVER, u64::min);
        if self.watches.inbox.is_empty() { due.min(self.due.load(Relaxed)) } else { self.clock.now() }
    }

    pub fn groups(&self) -> Vec<Arc<Group>> {
        self.state.lock().0.groups.values().map(|entry| entry.group.clone()).collect()
    }

    /// The members to dial, and whether each is urgent. If not, it may be about to dial us.
    pub fn take_wanted(&self) -> Vec<(Id, bool)> {
        std::mem::take(&mut self.state.lock().0.mail.links.wanted)
    }

    /// The members whose last link has ended. Each stays until `give_up`.
    pub fn take_unlinked(&self) -> Vec<Id> {
        std::mem::take(&mut self.state.lock().0.mail.links.unlinked)
    }

    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().0.warnings)
    }

    pub fn lacks_link(&self, id: Id) -> bool {
        self.change(|state| !state.mail.links.is_gone(id) && state.mail.links.peer(id).links.is_empty())
    }

    pub fn link_count(&self) -> usize {
        self.state.lock().0.mail.links.peers.values().map(|peer| peer.links.len()).sum()
    }

    pub fn attach(&self, id: Id, connection: &Arc<Connection>) {
        self.change(|state| state.attach(id, connection));
    }

    /// No further link to a member will come. It may just have finished, so only a call that needs it fails.
    /// Returns whether that loses a message whose send has succeeded.
    pub fn give_up(&self, id: Id, dial_error: Option<String>) -> bool {
        self.change(|state| {
            let peer = state.mail.links.peer(id);
            let is_new = peer.links.is_empty() && !peer.is_gone;
            if is_new {
                peer.dial_error = dial_error;
                state.on_gone(id, &CoreError::CLOSED);
            }
            is_new && state.mail.links.is_owed(id)
        })
    }

    /// For a member that has died while it was joining.
    pub fn lose(&self, id: Id) {
        if (id as usize) < self.places.len() {
            self.change(|state| {
                state.on_death(id, "it died while the group was forming", &CoreError::CLOSED)
            });
        }
    }

    /// Begins to close every group, and ends the waits in `shrink`.
    pub fn close_all(&self) {
        self.change(|state| {
            let contexts: Vec<_> = state.agreements.entries.keys().copied().collect();
            contexts.into_iter().for_each(|context| state.abandon_shrink(context, CoreError::CLOSED));
        });
        self.groups().iter().for_each(|group| group.leave());
    }

    /// For when the endpoint is about to close under the groups.
    pub fn halt(&self) {
        self.change(State::cut_short);
    }

    pub fn is_needed(&self) -> bool {
        self.state.lock().0.is_needed()
    }

    /// Whether all its groups are closed, and every other member holds what they sent or is gone.
    pub fn is_over(&self) -> bool {
        self.state.lock().0.is_over
    }

    /// Fails if `halt` comes first.
    pub fn wait_until_over(&self, wait: &mut Wait) -> burstwire_core::Result<()> {
        let is_cut_short = || self.state.lock().0.is_cut_short;
        let was_cut_short = is_cut_short();
        self.wait_until(wait, |state| state.is_over)?;
        if is_cut_short() && !was_cut_short { Err(closing::ABORTED) } else { Ok(()) }
    }

    /// For a process that ends by an exception: delivers what was sent, but finishes nothing that was only started.
    pub fn crash(&self, wait: &mut Wait) -> burstwire_core::Result<()> {
        let ids = self.change(|state| state.mail.links.confirm_each(|peer| peer.was_sent_eagerly));
        self.wait_until(wait, |state| ids.iter().all(|&id| state.mail.links.is_settled(id)))?;
        self.halt();
        self.close_all();
        Ok(())
    }

    fn wait_until(&self, wait: &mut Wait, is_done: impl Fn(&State) -> bool) -> burstwire_core::Result<()> {
        wait.until(self, || {
            let has_moved = self.attend();
            Ok(match is_done(&self.state.lock().0) {
                true => Step::Done(()),
                false if has_moved => Step::Moved(1),
                false => Step::Blocked,
            })
        })
    }
}

/// A caller's wait for the links.
impl Waitable for Mesh {
    fn drive(&self) {
        self.watches.drive();
    }

    fn spin_time(&self) -> u64 {
        self.spin_time
    }

    fn arm(&self) -> u32 {
        self.watches.arm()
    }

    fn sleep(&self, ticket: u32, timeout_ns: u64) -> bool {
        self.watches.sleep(ticket, timeout_ns.min(self.due.load(SeqCst).saturating_sub(self.clock.now())))
    }
}

/// The thread's wait. It spins only in the gaps of a long message, so that it leaves the cores to the program.
struct Idle<'a> {
    mesh: &'a Mesh,
    is_lively: std::cell::Cell<bool>,
}

impl Waitable for Idle<'_> {
    fn drive(&self) {
        if self.is_lively.get() {
            self.mesh.drive();
        }
    }

    fn spin_time(&self) -> u64 {
        if self.is_lively.get() { self.mesh.spin_time } else { 0 }
    }

    fn arm(&self) -> u32 {
        self.mesh.arm()
    }

    fn sleep(&self, ticket: u32, timeout_ns: u64) -> bool {
        self.is_lively.set(false);
        self.mesh.sleep(ticket, timeout_ns)
    }
}
