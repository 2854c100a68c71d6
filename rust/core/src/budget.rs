//! The memory that an endpoint may spend on long messages that its program has not asked for.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use crate::sys::lock;
use crate::wake::watch::Inbox;

pub struct Budget {
    pub limit: u64,
    /// The bytes that are claimed, and the connections that have been refused since some were last given back.
    state: Mutex<(u64, BTreeSet<u64>)>,
    progress: Arc<Inbox>,
}

impl Budget {
    pub fn new(limit: u64, progress: Arc<Inbox>) -> Arc<Self> {
        Arc::new(Self { limit, state: Mutex::default(), progress })
    }

    /// All of `bytes` or nothing, since half a message helps nobody. A connection that is refused is posted to
    /// the progress thread when it is worth asking again.
    pub fn claim(self: &Arc<Self>, bytes: u64, connection: u64) -> Option<Claim> {
        let (claimed, refused) = &mut *lock(&self.state);
        if bytes > self.limit - *claimed {
            refused.extend((bytes <= self.limit).then_some(connection));
            return None;
        }
        *claimed += bytes;
        Some(Claim { budget: self.clone(), bytes })
    }

    /// For a connection that has closed.
    pub fn forget(&self, connection: u64) {
        lock(&self.state).1.remove(&connection);
    }

    pub fn claimed(&self) -> u64 {
        lock(&self.state).0
    }
}

/// A share of the budget, which goes back when this is dropped.
pub struct Claim {
    budget: Arc<Budget>,
    bytes: u64,
}

impl Drop for Claim {
    fn drop(&mut self) {
        let (claimed, refused) = &mut *lock(&self.budget.state);
        *claimed -= self.bytes;
        std::mem::take(refused).into_iter().for_each(|connection| self.budget.progress.post(connection));
    }
}
