//! Waking an event loop, through one descriptor, for any number of waiting tasks.
//!
//! A task that is blocked adds a watch, tries once more, and suspends. The loop then calls `poll` between its
//! other work for a short while, until that says to stop. From then on a change makes the descriptor readable.

use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::{Flag, Poller, Source};
use crate::connection::Connection;
use crate::sys::event::Event;
use crate::sys::lock;
use crate::sys::time::{NEVER, now};
use crate::transport::shm::Interest;
use crate::wake::signal::{Observer, Signal};
use crate::wake::wait::{Step, is_worth_spinning, spin_once};

/// What a task can wait for.
pub enum Awaited {
    Connection(Arc<Connection>, Interest),
    Flag(Arc<Flag>),
    Poller(Arc<Poller>),
}

impl Awaited {
    fn signal(&self) -> &Signal {
        match self {
            Self::Connection(connection, _) => &connection.signal,
            Self::Flag(flag) => &flag.signal,
            Self::Poller(poller) => &poller.suspects.signal,
        }
    }

    fn sources(&self) -> Vec<Source> {
        match self {
            Self::Connection(connection, _) => vec![Source::of(connection)],
            Self::Flag(_) => Vec::new(),
            Self::Poller(poller) => poller.sources().to_vec(),
        }
    }
}

/// The tokens of the watches that have seen a change.
struct Inbox {
    tokens: Mutex<Vec<u64>>,
    /// Whether the next token must set `event`.
    asleep: AtomicBool,
    event: Event,
}

impl Inbox {
    fn ring(&self) {
        if self.asleep.swap(false, SeqCst) {
            self.event.set();
        }
    }

    fn is_empty(&self) -> bool {
        lock(&self.tokens).is_empty()
    }
}

/// Reports one change only.
struct Watch {
    token: u64,
    fired: AtomicBool,
    inbox: Arc<Inbox>,
}

impl Observer for Watch {
    fn changed(&self) {
        if !self.fired.swap(true, SeqCst) {
            lock(&self.inbox.tokens).push(self.token);
            self.inbox.ring();
        }
    }
}

struct Waiter {
    awaited: Awaited,
    watch: Arc<Watch>,
    sources: Vec<Source>,
}

#[derive(Default)]
struct State {
    waiters: FxHashMap<u64, Waiter>,
    last_token: u64,
    /// Here `members` counts waiters.
    sources: Vec<Source>,
    /// Whether the endpoints' own threads are watching `sources` for us.
    delegated: bool,
    poll_until: u64,
    /// Waits in a row that ended in a sleep.
    futile: u32,
}

impl State {
    fn delegate(&mut self, delegated: bool) {
        if std::mem::replace(&mut self.delegated, delegated) != delegated {
            self.sources.iter().for_each(|source| source.set_sleeping(delegated));
        }
    }

    fn remove(&mut self, token: u64) {
        let Some(Waiter { awaited, watch, sources }) = self.waiters.remove(&token) else { return };
        awaited.signal().forget(&(watch as Arc<dyn Observer>));
        for source in sources {
            if Source::count(&mut self.sources, source.clone(), -1) == 0 && self.delegated {
                source.set_sleeping(false);
            }
        }
    }
}

pub struct Reactor {
    state: Mutex<State>,
    inbox: Arc<Inbox>,
}

impl Reactor {
    pub fn new() -> io::Result<Self> {
        let inbox = Inbox { tokens: Mutex::default(), asleep: false.into(), event: Event::new()? };
        Ok(Self { state: Mutex::default(), inbox: inbox.into() })
    }

    pub fn descriptor(&self) -> RawFd {
        self.inbox.event.raw()
    }

    /// For when the descriptor has become readable.
    pub fn acknowledge(&self) {
        self.inbox.event.clear();
    }

    /// Returns the token that `poll` will give after the next change. The loop must go on to call `poll`.
    pub fn watch(&self, awaited: Awaited) -> u64 {
        let mut state = lock(&self.state);
        self.wake_up(&mut state);
        state.last_token += 1;
        let token = state.last_token;
        let watch = Arc::new(Watch { token, fired: false.into(), inbox: self.inbox.clone() });
        awaited.signal().observe(watch.clone());
        if let Awaited::Connection(connection, interest) = &awaited
            && let Some(link) = &connection.link
        {
            link.arm_poller(*interest);
        }
        let (sources, now) = (awaited.sources(), now());
        let hopeful = is_worth_spinning(state.futile);
        for source in &sources {
            if hopeful {
                state.poll_until = state.poll_until.max(now + source.endpoint.hub.spin_time);
            }
            Source::count(&mut state.sources, source.clone(), 1);
        }
        state.waiters.insert(token, Waiter { awaited, watch, sources });
        token
    }

    pub fn forget(&self, token: u64) {
        lock(&self.state).remove(token);
    }

    fn wake_up(&self, state: &mut State) {
        self.inbox.asleep.store(false, SeqCst);
        state.delegate(false);
    }

    /// The watches that have fired, if any. `None` says to stop polling: the descriptor will tell of the next.
    pub fn poll(&self, idle: bool) -> Option<Vec<u64>> {
        let mut state = lock(&self.state);
        let (delegated, now) = (state.delegated, now());
        let wanted = now < state.poll_until && !state.sources.is_empty();
        // A loop that is `idle` offers its core, which the peer may be waiting for.
        if !self.inbox.is_empty() || (wanted && (!idle || spin_once(now, NEVER))) {
            self.wake_up(&mut state);
            if !delegated {
                state.sources.iter().for_each(Source::drive);
            }
            let tokens = std::mem::take(&mut *lock(&self.inbox.tokens));
            if !tokens.is_empty() && (delegated || wanted) {
                state.futile = if delegated { state.futile.wrapping_add(1) } else { 0 };
            }
            return Some(tokens);
        }
        state.delegate(true);
        self.inbox.asleep.store(true, SeqCst);
        if !self.inbox.is_empty() {
            self.inbox.ring();
        }
        None
    }

    /// Whether a suspended task has something to do.
    pub(crate) fn has_news(&self) -> bool {
        let state = lock(&self.state);
        if !state.delegated {
            state.sources.iter().for_each(Source::drive);
        }
        !self.inbox.is_empty()
    }

    /// Finds the changes whose marks another peer has cleared from a shared ready set.
    pub fn sweep(&self) {
        for Waiter { awaited, watch, .. } in lock(&self.state).waiters.values() {
            match awaited {
                Awaited::Connection(connection, _) if !connection.is_shared_memory() => {}
                Awaited::Connection(connection, Interest::Data)
                    if connection.next_size_step() == Ok(Step::Blocked) => {}
                Awaited::Connection(..) => watch.changed(),
                Awaited::Poller(poller) => poller.sweep(),
                Awaited::Flag(_) => {}
            }
        }
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        let mut state = lock(&self.state);
        state.waiters.keys().copied().collect::<Vec<_>>().into_iter().for_each(|token| state.remove(token));
    }
}
