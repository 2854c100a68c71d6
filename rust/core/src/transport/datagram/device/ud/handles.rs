//! The cache of address handles. Making one can block for seconds on a silent neighbour, so other threads do
//! that, and the datagrams for it wait here as copies.
//!
//! On RoCE a handle holds the MAC address that its peer had when it was made, and a container can return with
//! its old IP address and a new MAC. Every connection starts with a handshake, so that renews the handle.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use burstwire_verbs::{AddressHandle, ProtectionDomain, Route};

use super::Fabric;
use crate::sys::time::{MILLISECOND, now};
use crate::sys::{self, lock};
use crate::transport::datagram::device::{Address, Fault, IbAddress, Postponed};

/// Strangers can make us answer, so all three are bounded.
const MAX_HANDLES: usize = 65536;
const MAX_WAITING: usize = 4096;
const MAX_THREADS: usize = 8;
/// A handle is renewed at most this often, which is still several times before a probe is given up.
const RENEW_AFTER: u64 = 200 * MILLISECOND;

#[derive(Default)]
struct Work {
    wanted: VecDeque<Route>,
    made: Vec<(Route, Option<AddressHandle>)>,
    threads: usize,
}

struct Workshop {
    fabric: Arc<Fabric>,
    domain: ProtectionDomain,
    work: Mutex<Work>,
    has_made: AtomicBool,
}

impl Workshop {
    fn run(&self) {
        let mut work = lock(&self.work);
        while let Some(route) = work.wanted.pop_front() {
            drop(work);
            let handle = AddressHandle::new(&self.domain, &route).ok();
            work = lock(&self.work);
            self.deliver(&mut work, route, handle);
        }
        work.threads -= 1;
    }

    fn deliver(&self, work: &mut Work, route: Route, handle: Option<AddressHandle>) {
        work.made.push((route, handle));
        self.has_made.store(true, Release);
        self.fabric.adapter.wakeup.ring();
    }
}

pub struct Handles {
    workshop: Arc<Workshop>,
    /// Each with the time at which it was made.
    known: HashMap<Route, (AddressHandle, u64)>,
    waiting: HashMap<Route, Vec<Postponed>>,
    waiting_count: usize,
    pub released: VecDeque<Postponed>,
}

impl Handles {
    pub fn new(fabric: Arc<Fabric>, domain: ProtectionDomain) -> Self {
        let workshop = Arc::new(Workshop { fabric, domain, work: Mutex::default(), has_made: false.into() });
        let (known, waiting, released) = Default::default();
        Self { workshop, known, waiting, waiting_count: 0, released }
    }

    pub fn get(&self, to: &IbAddress) -> Option<&AddressHandle> {
        self.known.get(&self.workshop.fabric.route(to)).map(|(handle, _)| handle)
    }

    /// Orders a new handle for `to`. The old one serves until that is made, and stays if it cannot be.
    #[cold]
    pub fn renew(&mut self, to: &IbAddress) {
        let route = self.workshop.fabric.route(to);
        let is_old = self.known.get(&route).is_some_and(|(_, made)| now() >= made + RENEW_AFTER);
        if is_old && !self.workshop.fabric.adapter.is_infiniband() && !self.waiting.contains_key(&route) {
            self.waiting.insert(route, Vec::new());
            self.order(route);
        }
    }

    pub fn count(&self) -> usize {
        self.known.len()
    }

    pub fn clear(&mut self) {
        self.known.clear();
    }

    /// Keeps a datagram until its handle has been made. With too many waiting, it is lost.
    pub fn postpone(&mut self, to: IbAddress, datagram: &[u8]) {
        let route = self.workshop.fabric.route(&to);
        let is_first = !self.waiting.contains_key(&route);
        // One silent neighbour must not take all the room.
        if self.waiting_count >= if is_first { 2 * MAX_WAITING } else { MAX_WAITING } {
            return;
        }
        self.waiting_count += 1;
        let postponed = Postponed { to: Address::Ib(to), datagram: datagram.into() };
        self.waiting.entry(route).or_default().push(postponed);
        if is_first {
            self.order(route);
        }
    }

    fn order(&self, route: Route) {
        let (workshop, mut work) = (self.workshop.clone(), lock(&self.workshop.work));
        if work.threads < MAX_THREADS && sys::spawn("burstwire-route", move || workshop.run()).is_ok() {
            work.threads += 1;
        }
        if work.threads > 0 {
            work.wanted.push_back(route);
        } else {
            self.workshop.deliver(&mut work, route, None);
        }
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.workshop.has_made.load(Acquire)
    }

    /// Takes in the new handles. Their datagrams go to `released`, or to `faults` if there is no way.
    pub fn collect(&mut self, faults: &mut Vec<Fault>) {
        let made = {
            let mut work = lock(&self.workshop.work);
            self.workshop.has_made.store(false, Release);
            std::mem::take(&mut work.made)
        };
        let most = MAX_HANDLES.min(self.workshop.domain.context().limits().max_ah as usize / 2);
        for (route, handle) in made {
            let datagrams = self.waiting.remove(&route).unwrap_or_default();
            self.waiting_count -= datagrams.len();
            let Some(handle) = handle else {
                faults.extend(datagrams.into_iter().map(|Postponed { to, datagram }| Fault::Undelivered {
                    to,
                    errno: libc::EHOSTUNREACH,
                    quoted: datagram,
                    owner: 0,
                }));
                continue;
            };
            self.known.remove(&route);
            if let Some(&any) = self.known.keys().next().filter(|_| self.known.len() >= most) {
                self.known.remove(&any);
            }
            self.known.insert(route, (handle, now()));
            self.released.extend(datagrams);
        }
    }
}
