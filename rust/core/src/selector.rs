//! Waiting until any of many connections and listeners is ready.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use crate::buffer::ReceiveBuffer;
use crate::sys::lock;
use crate::wake::descriptor::{Descriptor, Readiness};
use crate::wake::signal::{Observer, Signal};
use crate::wake::wait::{Step, Wait, Waitable};
use crate::wake::watch::{Poller, WatchSet, Watchable};
use crate::{Error, Result};

const CLOSED: Error = Error::Invalid("the selector is closed");

/// Makes a buffer of this size that a receive can return as it is. No connection is locked meanwhile.
pub type Allocate<'a> = dyn FnMut(usize) -> Option<Box<dyn ReceiveBuffer>> + 'a;

pub trait Selectable: Watchable {
    /// Done if a receive would return or raise at once. If it is blocked, the signal will tell of a change.
    /// A caller that `will_return` takes the next step itself, without delay.
    fn readiness(&self, allocate: &mut Allocate, will_return: bool) -> Step<()>;
    /// Attaches a descriptor that is to show its readiness, or detaches it.
    fn show(&self, descriptor: &Arc<Descriptor>, attached: bool);
}

/// A readiness that the program sets itself, such as a listener's.
#[derive(Default)]
pub struct Flag {
    readiness: Mutex<Readiness>,
    signal: Signal,
}

impl Flag {
    pub fn set(&self, raised: bool) {
        lock(&self.readiness).set(raised);
        if raised {
            self.signal.notify();
        }
    }
}

impl Watchable for Flag {
    fn signal(&self) -> &Signal {
        &self.signal
    }
}

impl Selectable for Flag {
    fn readiness(&self, _allocate: &mut Allocate, _will_return: bool) -> Step<()> {
        Step::from_option(lock(&self.readiness).is_ready().then_some(()))
    }

    fn show(&self, descriptor: &Arc<Descriptor>, attached: bool) {
        lock(&self.readiness).show(descriptor, attached);
    }
}

#[derive(Default)]
pub struct Selector {
    members: WatchSet<dyn Selectable>,
    closed: AtomicBool,
    /// Attached to every member. Its lock is held while members come and go.
    descriptor: Mutex<Option<Arc<Descriptor>>>,
    /// The tokens that one thread is looking at. Another waits for it, or it would miss those that are ready.
    looking_at: Mutex<Vec<u64>>,
}

impl Selector {
    /// Does nothing if the token is in use.
    pub fn add(&self, token: u64, member: &Arc<dyn Selectable>) -> Result<()> {
        let descriptor = lock(&self.descriptor);
        self.check_open()?;
        if self.members.insert(token, member) {
            descriptor.iter().for_each(|descriptor| member.show(descriptor, true));
            self.members.inbox.post(token);
        }
        Ok(())
    }

    pub fn remove(&self, token: u64) {
        let descriptor = lock(&self.descriptor);
        if let (Some(member), Some(descriptor)) = (self.members.remove(token), &*descriptor) {
            member.show(descriptor, false);
        }
    }

    /// Makes `descriptor` readable for as long as `select` would return or raise at once. For one call only.
    pub fn show(&self, descriptor: &Arc<Descriptor>) {
        let mut shown = lock(&self.descriptor);
        self.members.members().into_iter().for_each(|(_, member)| member.show(descriptor, true));
        *shown = Some(descriptor.clone());
    }

    pub fn close(&self) {
        if !self.closed.swap(true, SeqCst) {
            lock(&self.descriptor).iter().for_each(|descriptor| descriptor.count(true));
            self.members.members().into_iter().for_each(|(token, _)| self.remove(token));
            self.members.inbox.signal.notify();
        }
    }

    pub fn check_open(&self) -> Result<()> {
        if self.closed.load(SeqCst) { Err(CLOSED) } else { Ok(()) }
    }

    /// The tokens of the ready members, or none after a timeout. One that stays ready is returned every time.
    pub fn select(&self, wait: &mut Wait, allocate: &mut Allocate) -> Result<Vec<u64>> {
        // Members that are always ready must not keep the others from being noticed.
        if !self.members.inbox.is_empty() {
            self.members.pollers().iter().for_each(|poller| poller.catch_up());
        }
        let will_return = wait.deadline.may_block();
        match wait.until(&self.members, || self.attempt(allocate, will_return)) {
            Err(Error::Timeout) => Ok(Vec::new()),
            result => result,
        }
    }

    fn attempt(&self, allocate: &mut Allocate, will_return: bool) -> Result<Step<Vec<u64>>> {
        self.check_open()?;
        let (mut tokens, mut ready, mut moved) = (lock(&self.looking_at), Vec::new(), None);
        self.members.take_posted(&mut tokens);
        for &token in tokens.iter() {
            let Some((member, watch)) = self.members.acknowledge(token) else { continue };
            match member.readiness(allocate, will_return) {
                Step::Blocked => continue,
                Step::Done(()) => ready.push(token),
                Step::Moved(bytes) => moved = Some(bytes),
                Step::Committed => moved = Some(0),
            }
            watch.changed();
        }
        drop(tokens);
        if ready.is_empty() && moved.is_some() {
            self.members.drive();
        }
        Ok(if ready.is_empty() { moved.map_or(Step::Blocked, Step::Moved) } else { Step::Done(ready) })
    }
}

impl Drop for Selector {
    fn drop(&mut self) {
        self.close();
    }
}

/// A task waits for the next member that may be ready.
impl Watchable for Selector {
    fn signal(&self) -> &Signal {
        &self.members.inbox.signal
    }

    fn pollers(&self) -> Vec<Arc<dyn Poller>> {
        self.members.pollers().to_vec()
    }

    fn has_fired(&self) -> bool {
        self.members.sweep()
    }
}
