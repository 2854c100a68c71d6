//! Waiting for any of many connections, at a cost that follows the ready ones.

mod reactor;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

pub use self::reactor::{Awaited, Reactor};
use crate::connection::Connection;
use crate::endpoint::Endpoint;
use crate::sys::lock;
use crate::sys::time::{SECOND, now};
use crate::wake::signal::{Observer, Signal};
use crate::wake::wait::{Step, Wait, Waitable};
use crate::{Error, Result};

/// Any peer can clear bits of a shared ready set, so an idle poller looks at all its members this often.
const SWEEP: u64 = 5 * SECOND;
const CLOSED: Error = Error::Invalid("the selector is closed");

/// A readiness that the program sets itself, such as a listener's.
#[derive(Default)]
pub struct Flag {
    raised: AtomicBool,
    signal: Signal,
}

impl Flag {
    pub fn set(&self, raised: bool) {
        if !self.raised.swap(raised, SeqCst) && raised {
            self.signal.notify();
        }
    }
}

#[derive(Clone)]
pub enum Subject {
    Connection(Arc<Connection>),
    Flag(Arc<Flag>),
}

impl Subject {
    fn signal(&self) -> &Signal {
        match self {
            Self::Connection(connection) => &connection.signal,
            Self::Flag(flag) => &flag.signal,
        }
    }

    fn readiness(&self) -> Step<()> {
        match self {
            Self::Connection(connection) => connection.readiness(),
            Self::Flag(flag) => Step::from_option(flag.raised.load(SeqCst).then_some(())),
        }
    }
}

/// The members that may be ready.
#[derive(Default)]
struct Suspects {
    tokens: Mutex<Vec<u64>>,
    signal: Signal,
}

struct Watch {
    token: u64,
    listed: AtomicBool,
    suspects: Arc<Suspects>,
}

impl Observer for Watch {
    fn changed(&self) {
        if !self.listed.swap(true, SeqCst) {
            lock(&self.suspects.tokens).push(self.token);
            self.suspects.signal.notify();
        }
    }
}

/// An endpoint that has members on shared memory, or on datagrams.
#[derive(Clone)]
struct Source {
    endpoint: Arc<Endpoint>,
    shared_memory: bool,
    members: usize,
}

#[derive(Default)]
struct State {
    members: FxHashMap<u64, (Subject, Arc<Watch>)>,
    /// Replaced on every change, so that a waiter can use it without the lock.
    sources: Arc<Vec<Source>>,
    spare: Vec<u64>,
    next_sweep: u64,
    closed: bool,
}

impl State {
    fn count(&mut self, subject: &Subject, change: isize) {
        let Subject::Connection(connection) = subject else { return };
        Source::count(Arc::make_mut(&mut self.sources), Source::of(connection), change);
    }

    fn remove(&mut self, token: u64) {
        if let Some((subject, watch)) = self.members.remove(&token) {
            subject.signal().forget(&(watch as Arc<dyn Observer>));
            self.count(&subject, -1);
        }
    }
}

#[derive(Default)]
pub struct Poller {
    state: Mutex<State>,
    suspects: Arc<Suspects>,
}

impl Poller {
    pub fn add(&self, token: u64, subject: Subject) -> Result<()> {
        let mut state = lock(&self.state);
        if state.closed {
            return Err(CLOSED);
        }
        let watch = Arc::new(Watch { token, listed: false.into(), suspects: self.suspects.clone() });
        subject.signal().observe(watch.clone());
        state.remove(token);
        state.count(&subject, 1);
        state.members.insert(token, (subject, watch.clone()));
        watch.changed();
        Ok(())
    }

    pub fn remove(&self, token: u64) {
        lock(&self.state).remove(token);
    }

    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.closed = true;
        state.members.keys().copied().collect::<Vec<_>>().into_iter().for_each(|token| state.remove(token));
        self.suspects.signal.notify();
    }

    /// The tokens of the ready members. One that stays ready is returned every time.
    pub fn select(&self, wait: &mut Wait) -> Result<Vec<u64>> {
        // Members that are always ready must not keep the others from being noticed.
        if !lock(&self.suspects.tokens).is_empty() {
            self.sources().iter().filter(|source| source.shared_memory).for_each(Source::drive);
        }
        match wait.until(self, || self.attempt()) {
            Err(Error::Timeout) => Ok(Vec::new()),
            result => result,
        }
    }

    fn attempt(&self) -> Result<Step<Vec<u64>>> {
        let mut state = lock(&self.state);
        if state.closed {
            return Err(CLOSED);
        }
        let mut suspects = std::mem::take(&mut state.spare);
        std::mem::swap(&mut suspects, &mut lock(&self.suspects.tokens));
        let (mut ready, mut moved) = (Vec::new(), None);
        // A token is listed twice if it was removed and added again meanwhile.
        suspects.sort_unstable();
        suspects.dedup();
        for token in suspects.drain(..) {
            let Some((subject, watch)) = state.members.get(&token) else { continue };
            watch.listed.store(false, SeqCst);
            match subject.readiness() {
                Step::Blocked => continue,
                Step::Done(()) => ready.push(token),
                Step::Moved(bytes) => moved = Some(bytes),
                Step::Committed => moved = Some(0),
            }
            watch.changed();
        }
        state.spare = suspects;
        drop(state);
        if ready.is_empty() && moved.is_some() {
            self.drive();
        }
        Ok(if ready.is_empty() { moved.map_or(Step::Blocked, Step::Moved) } else { Step::Done(ready) })
    }

    fn sources(&self) -> Arc<Vec<Source>> {
        lock(&self.state).sources.clone()
    }

    fn sweep(&self) {
        let (mut state, now) = (lock(&self.state), now());
        if now >= state.next_sweep && state.sources.iter().any(|source| source.shared_memory) {
            state.next_sweep = now + SWEEP;
            state.members.values().for_each(|(_, watch)| watch.changed());
        }
    }
}

impl Source {
    fn of(connection: &Connection) -> Self {
        Self {
            endpoint: connection.endpoint.clone(),
            shared_memory: connection.is_shared_memory(),
            members: 0,
        }
    }

    /// Changes the number of members that `source` has in `all`, and returns it.
    fn count(all: &mut Vec<Self>, source: Self, change: isize) -> usize {
        let same = |it: &Self| {
            Arc::ptr_eq(&it.endpoint, &source.endpoint) && it.shared_memory == source.shared_memory
        };
        let before = all.iter().position(same).map_or(0, |index| all.swap_remove(index).members);
        let members = before.saturating_add_signed(change);
        if members > 0 {
            all.push(Self { members, ..source });
        }
        members
    }

    fn drive(&self) {
        match &self.endpoint.shm {
            Some(host) if self.shared_memory => host.scan(),
            _ => self.endpoint.hub.drive(),
        }
    }

    fn set_sleeping(&self, sleeping: bool) {
        match (self.endpoint.shm.as_ref().filter(|_| self.shared_memory), sleeping) {
            (Some(host), true) => host.watch(),
            (Some(host), false) => host.unwatch(),
            (None, true) => self.endpoint.hub.park(),
            (None, false) => self.endpoint.hub.unpark(),
        }
    }
}

impl Waitable for Poller {
    fn drive(&self) {
        self.sources().iter().for_each(Source::drive);
    }

    fn spin_time(&self) -> u64 {
        lock(&self.state).sources.iter().map(|source| source.endpoint.hub.spin_time).max().unwrap_or(0)
    }

    fn arm(&self) -> u32 {
        self.suspects.signal.arm()
    }

    fn sleep(&self, ticket: u32, timeout_ns: u64) -> bool {
        self.sweep();
        let sources = self.sources();
        sources.iter().for_each(|source| source.set_sleeping(true));
        let interrupted = self.suspects.signal.sleep(ticket, timeout_ns);
        sources.iter().for_each(|source| source.set_sleeping(false));
        interrupted
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        self.close();
    }
}
