//! The progress thread, which moves what no caller does: transfers, read-ahead, and the readiness of descriptors.
//!
//! Nothing is handed over. For as long as a connection has such work, this thread answers for it, and either
//! watches the connection or has a timer for it. A caller that waits takes the same steps under the same locks,
//! and the thread only stands back while it sees that happen.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use crate::aligned::cache::Keeper;
use crate::budget::Budget;
use crate::buffer::Returns;
use crate::connection::Connection;
use crate::sys::lock;
use crate::sys::time::{Clock, NEVER};
use crate::wake::wait::{Deadline, Step, Wait, Waitable};
use crate::wake::watch::WatchSet;

/// When one side of a connection next needs the progress thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Next {
    /// When it is posted.
    Idle,
    At(u64),
    /// When its link changes.
    Blocked,
    Now,
}

impl Next {
    pub fn after<T>(step: &Step<T>) -> Self {
        if matches!(step, Step::Blocked) { Self::Blocked } else { Self::Now }
    }
}

/// At most one timer for each connection: the earliest.
#[derive(Default)]
struct Timers {
    by_time: BTreeSet<(u64, u64)>,
    by_connection: BTreeMap<u64, u64>,
}

impl Timers {
    fn set(&mut self, id: u64, at: u64) {
        let due = self.by_connection.entry(id).or_insert(at);
        self.by_time.remove(&(*due, id));
        *due = at.min(*due);
        self.by_time.insert((*due, id));
    }

    fn pop_due(&mut self, now: u64) -> Option<u64> {
        let (_, id) =
            self.by_time.first().is_some_and(|&(at, _)| at <= now).then(|| self.by_time.pop_first())??;
        self.by_connection.remove(&id);
        Some(id)
    }
}

pub(crate) struct Progress {
    /// Every connection whose link is open. One that is closing stays until its transfers are sent.
    connections: Mutex<BTreeMap<u64, Arc<Connection>>>,
    /// Its tokens are the connections' ids.
    pub watches: WatchSet<Connection>,
    timers: Mutex<Timers>,
    pub budget: Arc<Budget>,
    pub returns: Arc<Returns>,
    clock: Clock,
    stopped: AtomicBool,
}

impl Progress {
    pub fn new(read_ahead: u64, returns: Arc<Returns>, clock: Clock) -> Arc<Self> {
        let (connections, timers, stopped) = Default::default();
        let watches = WatchSet::default();
        let budget = Budget::new(read_ahead, watches.inbox.clone());
        Arc::new(Self { connections, watches, timers, budget, returns, clock, stopped })
    }

    pub fn add(&self, id: u64, connection: &Arc<Connection>) {
        lock(&self.connections).insert(id, connection.clone());
        // A knock that came before this found no connection.
        if connection.has_knock() {
            self.post(id);
        }
    }

    pub fn remove(&self, id: u64) {
        lock(&self.connections).remove(&id);
        self.budget.forget(id);
    }

    pub fn get(&self, id: u64) -> Option<Arc<Connection>> {
        lock(&self.connections).get(&id).cloned()
    }

    pub fn connections(&self) -> Vec<Arc<Connection>> {
        lock(&self.connections).values().cloned().collect()
    }

    /// Makes the thread look at a connection.
    pub fn post(&self, id: u64) {
        self.watches.inbox.post(id);
    }

    /// One step for each connection that needs one. Returns when the next round is due.
    pub fn round(&self) -> u64 {
        let (mut ids, mut timers, now) = (Vec::new(), lock(&self.timers), self.clock.now());
        std::iter::from_fn(|| timers.pop_due(now)).for_each(|id| self.post(id));
        self.watches.take_posted(&mut ids);
        for id in ids {
            self.watches.acknowledge(id);
            let connection = self.get(id);
            let needs = connection.as_ref().map_or([Next::Idle; 3], |connection| connection.advance(now));
            for need in needs {
                if let Next::At(at) = need {
                    timers.set(id, at);
                }
            }
            let (moved, blocked) = (needs.contains(&Next::Now), needs.contains(&Next::Blocked));
            self.watches.follow_up(id, connection.as_ref().filter(|_| moved || blocked), moved);
        }
        self.returns.announce();
        if self.watches.inbox.is_empty() { timers.by_time.first().map_or(NEVER, |&(at, _)| at) } else { now }
    }

    /// The body of the thread.
    pub fn run(&self) {
        let idle = Idle { watches: &self.watches, is_lively: false.into() };
        let has_work = || {
            Ok(Step::from_option((!self.watches.inbox.is_empty() || self.stopped.load(SeqCst)).then_some(())))
        };
        let keeper = Keeper::new(&self.watches.inbox);
        while !self.stopped.load(SeqCst) {
            let wait = self.round().saturating_sub(self.clock.now()).min(keeper.trim());
            if !self.watches.inbox.is_empty() {
                // Connections that keep moving must not keep the others from being noticed.
                self.watches.drive();
                idle.is_lively.set(true);
            }
            Wait::new(&mut Deadline::after(wait), None).until(&idle, has_work).ok();
        }
    }

    pub fn stop(&self) {
        self.stopped.store(true, SeqCst);
        self.watches.inbox.signal.notify();
    }
}

/// The thread's wait. It spins only in the gaps of a transfer, so that it leaves the cores to the program.
struct Idle<'a> {
    watches: &'a WatchSet<Connection>,
    is_lively: Cell<bool>,
}

impl Waitable for Idle<'_> {
    fn drive(&self) {
        if self.is_lively.get() {
            self.watches.drive();
        }
    }

    fn spin_time(&self) -> u64 {
        if self.is_lively.get() { self.watches.spin_time() } else { 0 }
    }

    fn arm(&self) -> u32 {
        self.watches.arm()
    }

    fn sleep(&self, ticket: u32, timeout_ns: u64) -> bool {
        self.is_lively.set(false);
        self.watches.sleep(ticket, timeout_ns)
    }
}
