//! An endpoint as the connection manager drives it: control messages in and out, and connections made to order.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;

use crate::connection::{Connection, Terms};
use crate::sys::time::{Clock, now};
use crate::sys::{self, lock};
use crate::transport::datagram::completion::{QueuePair, QueueSizes};
use crate::transport::datagram::device::ud::Fabric;
use crate::transport::datagram::device::{Address, Device};
use crate::transport::datagram::engine::{Engine, Event, PeerPath};
use crate::transport::datagram::hub::Hub;
use crate::transport::rdma::Rdma;
use crate::transport::shm::{Host, Link};
use crate::wake::signal::Signal;
use crate::wake::wait::{Step, Wait, Waitable, is_worth_spinning, spin_once};
use crate::{Error, Result};

/// The peer's half of a handshake runs in Python, so its answer is polled for this many `spin_time`s.
const HANDSHAKE_SPINS: u64 = 4;

pub struct Config {
    /// Random, so that a peer can tell this endpoint from a later one at the same address.
    pub id: u64,
    pub sizes: QueueSizes,
    pub peer_timeout: u64,
    pub spin_time: u64,
    /// With a manual clock there is no thread: the owner calls `drive`.
    pub clock: Clock,
}

pub struct Endpoint {
    pub(crate) hub: Arc<Hub>,
    pub shm: Option<Arc<Host>>,
    /// Until the endpoint stops.
    fabric: Mutex<Option<Arc<Fabric>>>,
    /// Connections that have asked for an RC queue pair.
    lane_requests: Mutex<Vec<u64>>,
    events: Arc<Signal>,
    /// The waits for events since polling last paid.
    futile_polls: AtomicU32,
    thread: Mutex<Option<JoinHandle<()>>>,
    connections: Mutex<BTreeMap<u64, Weak<Connection>>>,
}

impl Endpoint {
    pub fn start(
        devices: Vec<Box<dyn Device>>,
        shm: Option<Arc<Host>>,
        config: Config,
    ) -> io::Result<Arc<Self>> {
        Self::with_verbs(devices, None, shm, config)
    }

    /// The port for verbs comes ready-made, so that a caller can go on without it if that fails.
    pub fn with_verbs(
        devices: Vec<Box<dyn Device>>,
        verbs: Option<(Arc<Fabric>, QueuePair)>,
        shm: Option<Arc<Host>>,
        config: Config,
    ) -> io::Result<Arc<Self>> {
        let (fabric, queue_pair) = verbs.unzip();
        let queue_pairs = devices.into_iter().map(|device| QueuePair::new(device, config.sizes));
        let queue_pairs = queue_pairs.chain(queue_pair.map(Ok)).collect::<io::Result<_>>()?;
        let engine = Engine::new(config.id, queue_pairs, config.peer_timeout);
        let events = engine.signal.clone();
        let hub = Arc::new(Hub::new(engine, config.clock, config.spin_time)?);
        let driven = hub.clone();
        let thread = matches!(hub.clock, Clock::Real)
            .then(|| sys::spawn("burstwire-io", move || driven.run()))
            .transpose()?;
        Ok(Arc::new(Self {
            hub,
            shm,
            fabric: fabric.into(),
            lane_requests: Mutex::default(),
            events,
            futile_polls: 0.into(),
            thread: thread.into(),
            connections: Mutex::default(),
        }))
    }

    pub fn fabric(&self) -> Option<Arc<Fabric>> {
        lock(&self.fabric).clone()
    }

    /// The RDMA side of an open connection over verbs.
    pub fn rdma(&self, id: u64) -> Option<Arc<Rdma>> {
        let connection = lock(&self.connections).get(&id)?.upgrade();
        connection?.rdma.clone()
    }

    pub(crate) fn request_lane(&self, id: u64) {
        lock(&self.lane_requests).push(id);
        self.events.notify();
    }

    /// Each must be answered with `Rdma::use_lane` or `Rdma::give_up`.
    pub fn take_lane_requests(&self) -> Vec<u64> {
        std::mem::take(&mut lock(&self.lane_requests))
    }

    pub fn reaches(&self, address: &Address) -> bool {
        self.hub.inspect(|engine, _| {
            engine.queue_pairs.iter_mut().any(|queue_pair| queue_pair.device().reaches(address))
        })
    }

    pub fn send_control(&self, to: Address, message: &[u8]) {
        self.hub.change(|engine, _| engine.send_control(to, message));
    }

    pub fn take_events(&self) -> Vec<Event> {
        self.hub.inspect(|engine, _| engine.take_events())
    }

    /// Taken before `take_events`, so that `await_events` misses nothing that comes after it.
    pub fn ticket(&self) -> u32 {
        self.events.count()
    }

    /// Waits for an event, or for `wake`. With `poll` it first drives the devices for a while, which saves
    /// waking two threads for the next message of a handshake.
    pub fn await_events(&self, ticket: u32, timeout_ns: u64, poll: bool) {
        let started = now();
        let longest = (HANDSHAKE_SPINS * self.hub.spin_time).min(timeout_ns);
        if poll && longest > 0 && self.poll_for_events(ticket, started, longest) {
            return;
        }
        self.hub.stop_managing();
        let armed = self.events.arm();
        if self.ticket() == ticket {
            self.events.sleep(armed, timeout_ns.saturating_sub(now() - started));
        }
    }

    fn poll_for_events(&self, ticket: u32, started: u64, longest: u64) -> bool {
        if !is_worth_spinning(self.futile_polls.fetch_add(1, Relaxed)) {
            return false;
        }
        while self.ticket() == ticket {
            let now = now();
            if now - started >= longest || !spin_once(now, u64::MAX) {
                return false;
            }
            self.hub.manage();
        }
        self.futile_polls.store(0, Relaxed);
        true
    }

    pub fn wake(&self) {
        self.events.notify();
    }

    /// Polls once, and returns when that is next needed.
    pub fn drive(&self) -> u64 {
        self.hub.change(|engine, now| {
            engine.end_burst();
            if engine.poll(now) { now } else { engine.deadline(now) }
        })
    }

    /// Starts to take a connection's data, which may overtake the end of the handshake.
    pub fn open(&self, id: u64, remote_id: u64, route: Address, window: u64) {
        self.hub.change(|engine, _| engine.open(id, remote_id, route, window));
    }

    /// Completes an open connection, on shared memory if both sides have joined it.
    pub fn establish(self: &Arc<Self>, id: u64, path: PeerPath, terms: Terms) -> io::Result<Arc<Connection>> {
        let signal = self.hub.inspect(|engine, _| Some(engine.entry(id)?.signal.clone()));
        let signal = signal.ok_or_else(|| io::Error::other("the endpoint is closed"))?;
        let link = match &self.shm {
            Some(host) if host.is_joined(id) => Some(host.take(id, signal.clone())?),
            Some(host) => {
                host.discard(id);
                None
            }
            None => None,
        };
        let rdma = match (path.route, &link) {
            (Address::Ib(peer), None) => self.fabric().map(|fabric| Rdma::new(fabric, peer, signal.clone())),
            _ => None,
        };
        self.hub.change(|engine, now| engine.establish(id, path, link.clone(), now));
        let connection = Arc::new(Connection::new(self.clone(), id, terms, link, rdma, signal));
        lock(&self.connections).insert(id, Arc::downgrade(&connection));
        Ok(connection)
    }

    /// Drops what a handshake had set up.
    pub fn discard(&self, id: u64) {
        if let Some(host) = &self.shm {
            host.discard(id);
        }
        self.hub.change(|engine, _| engine.remove(id));
    }

    /// The peer has said that it no longer knows the connection.
    pub fn disconnected(&self, id: u64) {
        self.hub.change(|engine, _| engine.fail(id, Error::lost("the peer aborted the connection")));
    }

    pub(crate) fn forget(&self, id: u64, link: Option<&Link>) {
        lock(&self.connections).remove(&id);
        if let (Some(host), Some(link)) = (&self.shm, link) {
            host.retire(link);
        }
    }

    fn live_connections(&self) -> Vec<Arc<Connection>> {
        lock(&self.connections).values().filter_map(Weak::upgrade).collect()
    }

    /// Starts to close every connection, all at once.
    pub fn close_connections(&self) {
        self.hub.inspect(|engine, _| engine.unreported = (0, None));
        self.live_connections().iter().for_each(|connection| connection.close_in_background());
    }

    /// Whether `drain` would return at once.
    pub fn is_settled(&self) -> bool {
        self.hub.inspect(Engine::is_settled)
    }

    /// After `close_connections`, waits until the peers' libraries hold what was sent.
    pub fn drain(&self, wait: &mut Wait) -> Result<()> {
        self.live_connections().iter().for_each(|connection| connection.close_in_background());
        let waited = wait.until(&Settling(self), || Ok(Step::from_option(self.is_settled().then_some(()))));
        if waited == Err(Error::Interrupted) {
            return waited;
        }
        self.hub.change(|engine, now| {
            engine.remove_finished();
            if waited.is_err() {
                engine.abort_all(now);
            }
            match std::mem::take(&mut engine.unreported) {
                (bytes, Some(cause)) => Err(Error::Unconfirmed(cause.into(), bytes)),
                _ => Ok(()),
            }
        })
    }

    pub fn abort_connections(&self) {
        self.live_connections().iter().for_each(|connection| connection.abort());
    }

    /// Aborts what is left, and gives back the port and the threads.
    pub fn stop(&self) {
        self.abort_connections();
        self.hub.stop();
        if let Some(thread) = lock(&self.thread).take() {
            thread.join().ok();
        }
        if let Some(host) = &self.shm {
            host.close();
        }
        lock(&self.fabric).take();
    }

    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        self.hub.inspect(|engine, _| engine.counters())
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Wakes when a connection has gone, and often enough to see a linger run out.
struct Settling<'a>(&'a Endpoint);

impl Waitable for Settling<'_> {
    fn arm(&self) -> u32 {
        self.0.events.arm()
    }

    fn sleep(&self, ticket: u32, timeout_ns: u64) -> bool {
        self.0.events.sleep(ticket, timeout_ns.min(10 * sys::time::MILLISECOND))
    }
}
