//! Watching any number of things for changes, at a cost that follows those that change.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rustc_hash::FxHashMap;

use super::signal::{Observer, Signal};
use super::wait::Waitable;
use crate::sys::sync::{AtomicBool, Mutex, lock};
use crate::sys::time::{SECOND, now};

/// Any peer can clear the marks in a shared ready set, so a sleeper looks for lost ones this often.
pub const SWEEP: u64 = 5 * SECOND;

/// Turns what peers do into notifications of signals: an endpoint's devices, or its ready set.
pub trait Poller: Send + Sync {
    fn poll(&self);
    /// `poll` for a caller that has other work, and only needs to hear of what no other thread would pass on.
    fn catch_up(&self) {}
    /// From now until the matching `unpark`, a thread of the endpoint polls in the caller's place.
    fn park(&self);
    fn unpark(&self);
    /// `Signal::sleep` for a caller whose signal depends on no other poller.
    fn sleep(&self, signal: &Signal, ticket: u32, timeout_ns: u64) -> bool {
        self.park();
        let interrupted = signal.sleep(ticket, timeout_ns);
        self.unpark();
        interrupted
    }
    /// How long a caller should poll before it parks.
    fn spin_time(&self) -> u64;
}

pub trait Watchable: Send + Sync {
    fn signal(&self) -> &Signal;
    /// What must be polled for a change to reach the signal.
    fn pollers(&self) -> Vec<Arc<dyn Poller>> {
        Vec::new()
    }
    /// Whether a peer has reported a change, which may have been lost on its way to the signal.
    fn has_fired(&self) -> bool {
        false
    }
}

/// The tokens of the members that may have changed.
#[derive(Default)]
pub struct Inbox {
    tokens: Mutex<Vec<u64>>,
    /// Notified of each new token.
    pub signal: Signal,
}

impl Inbox {
    pub fn post(&self, token: u64) {
        lock(&self.tokens).push(token);
        self.signal.notify();
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.tokens).is_empty()
    }
}

/// Posts its token when it hears of a change, unless the token is waiting in the inbox already.
pub struct Watch {
    token: u64,
    posted: AtomicBool,
    inbox: Arc<Inbox>,
}

impl Watch {
    pub fn new(token: u64, inbox: Arc<Inbox>) -> Arc<Self> {
        Arc::new(Self { token, posted: AtomicBool::default(), inbox })
    }

    pub fn is_posted(&self) -> bool {
        self.posted.load(SeqCst)
    }

    /// Makes the next change post the token again, and returns whether there has been one. The caller then
    /// looks at what it watches.
    pub fn reset(&self) -> bool {
        self.posted.swap(false, SeqCst)
    }
}

impl Observer for Watch {
    fn changed(&self) {
        if !self.posted.swap(true, SeqCst) {
            self.inbox.post(self.token);
        }
    }
}

struct Member<T: ?Sized> {
    subject: Arc<T>,
    watch: Arc<Watch>,
    pollers: Vec<Arc<dyn Poller>>,
}

type Pollers = Arc<[Arc<dyn Poller>]>;

struct State<T: ?Sized> {
    members: FxHashMap<u64, Member<T>>,
    /// Each poller that a member needs, and how many do.
    users: Vec<(Arc<dyn Poller>, usize)>,
    /// The same pollers. The list is replaced on every change, so that a waiter can use it without the lock.
    pollers: Pollers,
    next_sweep: u64,
}

impl<T: ?Sized> State<T> {
    fn count(&mut self, poller: &Arc<dyn Poller>, change: isize) {
        match self.users.iter_mut().find(|(other, _)| Arc::ptr_eq(other, poller)) {
            Some((_, users)) => *users = users.saturating_add_signed(change),
            None => self.users.push((poller.clone(), 1)),
        }
        self.users.retain(|&(_, users)| users > 0);
        if self.users.len() != self.pollers.len() {
            self.pollers = self.users.iter().map(|(poller, _)| poller.clone()).collect();
        }
    }
}

/// While this exists, the endpoints' own threads poll for a watch set.
pub struct Parked(Pollers);

impl Drop for Parked {
    fn drop(&mut self) {
        self.0.iter().for_each(|poller| poller.unpark());
    }
}

/// Its lock is taken last, but for those of signals: it calls no poller while it holds it.
pub struct WatchSet<T: Watchable + ?Sized> {
    state: Mutex<State<T>>,
    pub inbox: Arc<Inbox>,
}

impl<T: Watchable + ?Sized> Default for WatchSet<T> {
    fn default() -> Self {
        let (members, users, pollers, next_sweep) = Default::default();
        Self { state: Mutex::new(State { members, users, pollers, next_sweep }), inbox: Arc::default() }
    }
}

impl<T: Watchable + ?Sized> WatchSet<T> {
    /// Returns `false`, and does nothing, if the token is in use.
    pub fn insert(&self, token: u64, subject: &Arc<T>) -> bool {
        if lock(&self.state).members.contains_key(&token) {
            return false;
        }
        let (watch, pollers) = (Watch::new(token, self.inbox.clone()), subject.pollers());
        subject.signal().observe(watch.clone());
        let mut state = lock(&self.state);
        pollers.iter().for_each(|poller| state.count(poller, 1));
        state.members.insert(token, Member { subject: subject.clone(), watch, pollers });
        true
    }

    pub fn remove(&self, token: u64) -> Option<Arc<T>> {
        let mut state = lock(&self.state);
        let Member { subject, watch, pollers } = state.members.remove(&token)?;
        pollers.iter().for_each(|poller| state.count(poller, -1));
        subject.signal().forget(&(watch as Arc<dyn Observer>));
        Some(subject)
    }

    pub fn members(&self) -> Vec<(u64, Arc<T>)> {
        lock(&self.state).members.iter().map(|(&token, member)| (token, member.subject.clone())).collect()
    }

    /// Replaces the content of `tokens` with those that have been posted, each once.
    pub fn take_posted(&self, tokens: &mut Vec<u64>) {
        tokens.clear();
        std::mem::swap(tokens, &mut lock(&self.inbox.tokens));
        tokens.sort_unstable();
        tokens.dedup();
    }

    /// The member for a token that was posted, and its watch, which has been reset.
    pub fn acknowledge(&self, token: u64) -> Option<(Arc<T>, Arc<Watch>)> {
        let state = lock(&self.state);
        let Member { subject, watch, .. } = state.members.get(&token)?;
        watch.reset();
        Some((subject.clone(), watch.clone()))
    }

    /// After a look at a subject: watches it if it is given, and posts its token again if it `has_more` to do.
    pub fn follow_up(&self, token: u64, subject: Option<&Arc<T>>, has_more: bool) {
        match subject {
            // A change that came before the watch did has gone unheard, so a new watch takes another look.
            Some(subject) if self.insert(token, subject) || has_more => self.inbox.post(token),
            Some(_) => {}
            None => drop(self.remove(token)),
        }
    }

    pub fn pollers(&self) -> Pollers {
        lock(&self.state).pollers.clone()
    }

    pub fn park(&self) -> Parked {
        let pollers = self.pollers();
        pollers.iter().for_each(|poller| poller.park());
        Parked(pollers)
    }

    /// Whether `parked` covers just the pollers that are needed now.
    pub fn is_parked_by(&self, parked: &Parked) -> bool {
        Arc::ptr_eq(&parked.0, &lock(&self.state).pollers)
    }

    /// Posts the members whose news may have been lost, and returns whether there were any.
    pub fn sweep(&self) -> bool {
        let fired = self.members().into_iter().filter(|(_, subject)| subject.has_fired());
        fired.map(|(token, _)| self.inbox.post(token)).count() > 0
    }
}

impl<T: Watchable + ?Sized> Waitable for WatchSet<T> {
    fn drive(&self) {
        self.pollers().iter().for_each(|poller| poller.poll());
    }

    fn spin_time(&self) -> u64 {
        self.pollers().iter().map(|poller| poller.spin_time()).max().unwrap_or(0)
    }

    fn arm(&self) -> u32 {
        self.inbox.signal.arm()
    }

    fn sleep(&self, ticket: u32, timeout_ns: u64) -> bool {
        let (mut state, now) = (lock(&self.state), now());
        let is_due = now >= state.next_sweep;
        if is_due {
            state.next_sweep = now + SWEEP;
        }
        let longest = if state.members.is_empty() { timeout_ns } else { timeout_ns.min(SWEEP) };
        drop(state);
        if is_due {
            self.sweep();
        }
        if let [poller] = &*self.pollers() {
            return poller.sleep(&self.inbox.signal, ticket, longest);
        }
        let _parked = self.park();
        self.inbox.signal.sleep(ticket, longest)
    }
}

impl<T: Watchable + ?Sized> Drop for WatchSet<T> {
    fn drop(&mut self) {
        self.members().into_iter().for_each(|(token, _)| drop(self.remove(token)));
    }
}
