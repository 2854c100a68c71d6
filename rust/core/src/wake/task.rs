//! Waiting as a task of an event loop, which must never sleep or run for long.
//!
//! A task that is blocked adds a watch to the loop's reactor, tries once more, and suspends. The loop then calls
//! `poll` between its other work for a short while. From then on, a change makes one descriptor readable.

use std::cell::Cell;
use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use super::signal::Observer;
use super::spin::{self, History};
use super::wait::{Waitable, Waiter};
use super::watch::{Parked, WatchSet, Watchable};
use crate::Error;
use crate::sys::event::Event;
use crate::sys::lock;
use crate::sys::time::{MICROSECOND, NEVER, now};

/// A task whose calls are all ready still lets the loop run after one or two slices of this length.
const SLICE: u64 = 250 * MICROSECOND;
/// The longest that one task's spin keeps the loop from its descriptors and timers.
const LONGEST_SPIN: u64 = 50 * MICROSECOND;

thread_local! {
    static SLICE_END: Cell<u64> = const { Cell::new(0) };
}

pub fn begin_slice() {
    SLICE_END.set(now() + SLICE);
}

#[inline]
pub fn slice_is_spent() -> bool {
    now() >= SLICE_END.get()
}

/// Why a task has left the wait loop without a value.
pub enum Pending {
    /// It has to suspend until the reactor gives this token. Without one, it had no time to wait.
    Blocked(Option<u64>),
    /// It could go on, but its slice is spent. Its deadline counts only if it `may_expire`.
    Paused {
        may_expire: bool,
    },
    Failed(Error),
}

impl From<Error> for Pending {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// What a task can wait on.
pub trait Awaitable: Waitable {
    /// Adds a watch to the reactor, and returns its token.
    fn watch(&self, reactor: &Reactor) -> u64;
}

/// One turn of a task in the wait loop.
pub struct Task<'a> {
    /// `None` if the task may not wait.
    reactor: Option<&'a Reactor>,
    /// `None` if the task may not spin, because the loop has other work.
    spins: Option<&'a History>,
    token: Option<u64>,
    /// Over all the turns of the call.
    moved: &'a mut usize,
}

impl<'a> Task<'a> {
    pub fn new(reactor: Option<&'a Reactor>, spins: Option<&'a History>, moved: &'a mut usize) -> Self {
        Self { reactor, spins: spins.filter(|_| reactor.is_some()), token: None, moved }
    }

    pub fn would_spin(&self) -> bool {
        self.spins.is_some_and(History::is_promising)
    }

    fn forget_watch(&mut self) {
        self.reactor.zip(self.token.take()).inspect(|(reactor, token)| reactor.forget(*token));
    }
}

impl<On: Awaitable> Waiter<On> for Task<'_> {
    type Stop = Pending;

    fn check(&mut self, now: u64, blocked: bool, may_expire: bool) -> Result<(), Pending> {
        if !blocked && now >= SLICE_END.get() { Err(Pending::Paused { may_expire }) } else { Ok(()) }
    }

    fn moved(&mut self) -> &mut usize {
        self.moved
    }

    fn may_spin(&self, waited: u64) -> bool {
        waited < LONGEST_SPIN && self.would_spin() && self.reactor.is_some_and(|reactor| !reactor.has_news())
    }

    /// A spin that made way for another task says nothing about this one's peer.
    fn record_spin(&self, outcome: fn(&History)) {
        self.spins
            .filter(|_| self.reactor.is_some_and(|reactor| reactor.watches.inbox.is_empty()))
            .map(outcome);
    }

    fn arm(&mut self, on: &On) {
        self.forget_watch();
        self.token = self.reactor.map(|reactor| on.watch(reactor));
    }

    fn sleep(&mut self, _on: &On, _now: u64) -> Result<(), Pending> {
        Err(Pending::Blocked(self.token.take()))
    }
}

impl Drop for Task<'_> {
    fn drop(&mut self) {
        self.forget_watch();
    }
}

/// Makes the loop's descriptor readable for the first change after the loop has stopped polling.
struct Waker {
    asleep: AtomicBool,
    event: Event,
}

impl Observer for Waker {
    fn changed(&self) {
        if self.asleep.swap(false, SeqCst) {
            self.event.set();
        }
    }
}

#[derive(Default)]
struct State {
    last_token: u64,
    /// Set while the loop relies on its descriptor.
    parked: Option<Parked>,
    poll_until: u64,
}

/// The watches of all the suspended tasks of one event loop.
pub struct Reactor {
    state: Mutex<State>,
    watches: WatchSet<dyn Watchable>,
    waker: Arc<Waker>,
    spins: History,
}

impl Reactor {
    pub fn new() -> io::Result<Self> {
        let (watches, waker) =
            (WatchSet::default(), Arc::new(Waker { asleep: false.into(), event: Event::new()? }));
        watches.inbox.signal.observe(waker.clone());
        Ok(Self { state: Mutex::default(), watches, waker, spins: History::new() })
    }

    /// For a loop that goes on in a forked child. gevent's aborts the process if a descriptor that it watches is gone.
    pub fn outlasting_fork() -> io::Result<Self> {
        Self::new().inspect(|reactor| reactor.waker.event.keep_in_children())
    }

    pub fn descriptor(&self) -> RawFd {
        self.waker.event.raw()
    }

    /// For when the descriptor has become readable.
    pub fn acknowledge(&self) {
        self.waker.event.clear();
    }

    /// Returns the token that `poll` will give after the next change. The loop must go on to call `poll`.
    pub fn watch(&self, subject: Arc<dyn Watchable>) -> u64 {
        let mut state = lock(&self.state);
        self.wake_up(&mut state);
        state.last_token += 1;
        self.watches.insert(state.last_token, &subject);
        if self.spins.is_promising() {
            let spin_time = subject.pollers().iter().map(|poller| poller.spin_time()).max();
            state.poll_until = state.poll_until.max(spin_time.map_or(0, |time| now() + time));
        }
        state.last_token
    }

    pub fn forget(&self, token: u64) {
        let mut state = lock(&self.state);
        self.watches.remove(token);
        if state.parked.as_ref().is_some_and(|parked| !self.watches.is_parked_by(parked)) {
            state.parked = Some(self.watches.park());
        }
    }

    fn wake_up(&self, state: &mut State) {
        self.waker.asleep.store(false, SeqCst);
        state.parked = None;
    }

    /// The watches that have fired, if any. `None` says to stop polling: the descriptor will tell of the next.
    pub fn poll(&self, idle: bool) -> Option<Vec<u64>> {
        let (mut state, inbox) = (lock(&self.state), &self.watches.inbox);
        let (slept, now) = (state.parked.is_some(), now());
        let spinning = now < state.poll_until && !self.watches.pollers().is_empty();
        // A loop that is `idle` offers its core, which the peer may be waiting for.
        if !inbox.is_empty() || (spinning && (!idle || spin::once(now, NEVER))) {
            self.wake_up(&mut state);
            if !slept {
                self.watches.drive();
            }
            let mut tokens = Vec::new();
            self.watches.take_posted(&mut tokens);
            match (tokens.is_empty(), slept, spinning) {
                (false, true, _) => self.spins.slept(),
                (false, false, true) => self.spins.paid(),
                _ => {}
            }
            return Some(tokens);
        }
        self.fall_asleep(&mut state);
        None
    }

    fn fall_asleep(&self, state: &mut State) {
        state.parked.get_or_insert_with(|| self.watches.park());
        self.waker.asleep.store(true, SeqCst);
        if !self.watches.inbox.is_empty() {
            self.waker.changed();
        }
    }

    /// In place of `poll`, for a reactor that serves one task: the descriptor will tell of its watch's next change.
    pub fn park(&self) {
        self.fall_asleep(&mut lock(&self.state));
    }

    /// Undoes `park`, and drops the news of the changes so far.
    pub fn unpark(&self) {
        self.wake_up(&mut lock(&self.state));
        self.watches.take_posted(&mut Vec::new());
    }

    /// Whether a suspended task has something to do.
    fn has_news(&self) -> bool {
        if lock(&self.state).parked.is_none() {
            self.watches.drive();
        }
        !self.watches.inbox.is_empty()
    }

    /// Finds the changes whose marks another peer has cleared from a shared ready set.
    pub fn sweep(&self) {
        self.watches.sweep();
    }
}
