//! An endpoint as the connection manager drives it: control messages in and out, and connections made to order.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;

use crate::buffer::Returns;
use crate::connection::{Connection, Terms};
use crate::operation::outgoing::Ending;
use crate::progress::Progress;
use crate::sys::tcp::TcpSocket;
use crate::sys::time::{Clock, MILLISECOND};
use crate::sys::{self, lock, reserve};
use crate::transport::datagram::completion::{QueuePair, QueueSizes};
use crate::transport::datagram::device::ud::Fabric;
use crate::transport::datagram::device::{Address, Device};
use crate::transport::datagram::engine::{Engine, Event, PeerPath};
use crate::transport::datagram::hub::Hub;
use crate::transport::datagram::sealing::{Encryption, Token};
use crate::transport::rdma::Rdma;
use crate::transport::shm::Host;
use crate::transport::tcp::Sockets;
use crate::transport::{Choice, Link, datagram};
use crate::wake::signal::Signal;
use crate::wake::wait::{Deadline, Step, Wait, Waitable};
use crate::wake::watch::{Poller, Watch};
use crate::{Error, Result};

/// The peer's half of a handshake runs in Python, so its answer is polled for this many `spin_time`s.
const HANDSHAKE_SPINS: u64 = 4;

pub struct Config {
    /// Random, so that a peer can tell this endpoint from a later one at the same address.
    pub id: u64,
    pub sizes: QueueSizes,
    pub peer_timeout: u64,
    pub spin_time: u64,
    pub read_ahead: u64,
    /// With a manual clock there is no thread: the owner calls `drive`.
    pub clock: Clock,
}

pub struct Endpoint {
    pub(crate) hub: Arc<Hub>,
    pub shm: Option<Arc<Host>>,
    /// Until the endpoint stops.
    fabric: Mutex<Option<Arc<Fabric>>>,
    /// From the first use of TCP on.
    sockets: OnceLock<Arc<Sockets>>,
    peer_timeout: u64,
    pub returns: Arc<Returns>,
    events: Arc<Signal>,
    /// The `ticket` from just before the last `take_events`.
    last_ticket: AtomicU32,
    progress: Arc<Progress>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    is_stopped: Mutex<bool>,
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
        reserve::replenish();
        if !reserve::is_ample() {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }
        let (fabric, queue_pair) = verbs.unzip();
        let queue_pairs = devices.into_iter().map(|device| QueuePair::new(device, config.sizes));
        let queue_pairs = queue_pairs.chain(queue_pair.map(Ok)).collect::<io::Result<_>>()?;
        let engine = Engine::new(config.id, queue_pairs, config.peer_timeout);
        let events = engine.signal.clone();
        let hub = Arc::new(Hub::new(engine, config.clock, config.spin_time)?);
        let returns = Returns::new(events.clone());
        let endpoint = Arc::new(Self {
            progress: Progress::new(config.read_ahead, returns.clone(), hub.clock.clone()),
            hub,
            shm,
            fabric: fabric.into(),
            sockets: OnceLock::new(),
            peer_timeout: config.peer_timeout,
            returns,
            events,
            last_ticket: 0.into(),
            threads: Mutex::default(),
            is_stopped: false.into(),
        });
        if matches!(endpoint.hub.clock, Clock::Real) {
            let (hub, progress) = (endpoint.hub.clone(), endpoint.progress.clone());
            endpoint.spawn("burstwire-io", move || hub.run())?;
            endpoint.spawn("burstwire-xfer", move || progress.run())?;
            if let Some(host) = endpoint.shm.clone() {
                // No peer may be given the life word before the thread holds it.
                let (started, has_started) = std::sync::mpsc::sync_channel::<()>(0);
                endpoint.spawn("burstwire-bell", move || host.run(|| drop(started)))?;
                has_started.recv().ok();
            }
        }
        Ok(endpoint)
    }

    /// Starts a thread of the endpoint. If that panics, every connection fails, and the manager is told.
    fn spawn(&self, name: &'static str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
        let hub = self.hub.clone();
        let thread = sys::spawn(name, move || {
            if let Err(panic) = catch_unwind(AssertUnwindSafe(body)) {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
                let reason = format!("the thread {name} has failed, which is a bug in burstwire: {text}");
                hub.inspect(|engine, _| engine.fail_all(reason));
            }
        });
        thread.map(|thread| lock(&self.threads).push(thread))
    }

    /// Starts TCP's thread at the first call.
    fn sockets(&self) -> io::Result<&Arc<Sockets>> {
        // The lock keeps two first calls apart, and keeps `stop` from missing the thread.
        let is_stopped = lock(&self.is_stopped);
        if let Some(sockets) = self.sockets.get() {
            return Ok(sockets);
        }
        let own =
            self.hub.inspect(|engine, _| Some(engine.queue_pairs.first_mut()?.device().local_address()));
        let (Some(Address::Ip { remote: own, .. }), false) = (own, *is_stopped) else {
            return Err(io::Error::from_raw_os_error(libc::EADDRNOTAVAIL));
        };
        let sockets = Sockets::new(self.hub.clone(), own, self.peer_timeout)?;
        if matches!(self.hub.clock, Clock::Real) {
            let sockets = sockets.clone();
            self.spawn("burstwire-tcp", move || sockets.run())?;
        }
        Ok(self.sockets.get_or_init(|| sockets))
    }

    /// Takes handshakes over TCP too, on a socket that is bound.
    pub fn listen_tcp(&self, socket: TcpSocket) -> io::Result<()> {
        self.sockets()?.listen(socket)
    }

    /// `send_control` for a client, which first opens the TCP socket that `to` names, if that is not open.
    pub fn dial(&self, to: Address, message: &[u8]) {
        let Address::Tcp { remote, socket } = to else { return self.send_control(to, message) };
        if let Err(error) = self.sockets().and_then(|sockets| sockets.dial(remote, socket, message)) {
            self.report_undelivered(to, error.raw_os_error().unwrap_or(libc::EIO), message);
        }
    }

    /// Answers `Event::WantsLane` on UDP. If it fails, long messages go on as datagrams.
    pub fn dial_lane(&self, id: u64) -> io::Result<()> {
        let wanted = self.hub.inspect(|engine, _| {
            let entry = engine.entry(id)?;
            let Address::Ip { remote, .. } = entry.route else { return None };
            Some((entry.lane.clone()?, remote))
        });
        wanted.map_or(Ok(()), |(lane, remote)| self.sockets()?.dial_lane(&lane, remote))
    }

    fn report_undelivered(&self, to: Address, errno: i32, message: &[u8]) {
        self.hub
            .inspect(|engine, _| engine.report(Event::Undelivered { to, errno, message: message.into() }));
    }

    pub fn clock(&self) -> &Clock {
        &self.hub.clock
    }

    pub fn spin_time(&self) -> u64 {
        self.hub.spin_time
    }

    /// Another place for what must be dropped on a thread of the program's. It wakes the connection manager too.
    pub fn new_returns(&self) -> Arc<Returns> {
        Returns::new(self.events.clone())
    }

    pub fn fabric(&self) -> Option<Arc<Fabric>> {
        lock(&self.fabric).clone()
    }

    /// The RDMA side of an open connection over verbs.
    pub fn rdma(&self, id: u64) -> Option<Arc<Rdma>> {
        self.progress.get(id)?.link.rdma().cloned()
    }

    pub fn reaches(&self, address: &Address) -> bool {
        self.hub.inspect(|engine, _| {
            engine.queue_pairs.iter_mut().any(|queue_pair| queue_pair.device().reaches(address))
        })
    }

    pub fn send_control(&self, to: Address, message: &[u8]) {
        if !matches!(to, Address::Tcp { .. }) {
            return self.hub.change(|engine, _| engine.send_control(to, message));
        }
        match self.sockets.get().and_then(|sockets| sockets.get(&to)) {
            Some(socket) => socket.send_control(message, false),
            None => self.report_undelivered(to, libc::EPIPE, message),
        }
    }

    pub fn take_events(&self) -> Vec<Event> {
        self.last_ticket.store(self.ticket(), Relaxed);
        self.sockets.get().inspect(|sockets| sockets.count_manager_round());
        self.hub.inspect(|engine, _| engine.take_events())
    }

    /// Changes with each event, each `wake`, and each announcement of `Returns`.
    pub fn ticket(&self) -> u32 {
        self.events.count()
    }

    /// The manager does all its work after a `take_events`. So with this, `await_events` misses nothing that
    /// has come up during that work.
    pub fn last_ticket(&self) -> u32 {
        self.last_ticket.load(Relaxed)
    }

    /// Waits for an event, or for `wake`. With `poll` it first drives the devices for a while, which saves
    /// waking two threads for the next message of a handshake.
    pub fn await_events(&self, ticket: u32, timeout_ns: u64, poll: bool) {
        let has_news = || Ok(Step::from_option((self.ticket() != ticket).then_some(())));
        let managing = Managing { endpoint: self, poll: poll && self.hub.spin_time > 0 };
        if Wait::new(&mut Deadline::after(timeout_ns), None).until(&managing, has_news).is_err() {
            self.hub.stop_managing();
        }
    }

    pub fn wake(&self) {
        self.events.notify();
    }

    /// In virtual time: does one round of the work of each thread, and returns when the next is needed.
    pub fn drive(&self) -> u64 {
        self.shm.iter().for_each(|host| host.poll());
        let has_changed = self.sockets.get().is_some_and(|sockets| sockets.round(false));
        let due = self.progress.round();
        self.hub.change(|engine, now| {
            engine.end_burst();
            let is_busy = engine.poll(now) || has_changed || !self.progress.watches.inbox.is_empty();
            if is_busy { now } else { engine.deadline(now).min(due) }
        })
    }

    /// Starts to take a connection's data, which may overtake the end of the handshake.
    pub fn open(
        &self,
        id: u64,
        remote_id: u64,
        route: Address,
        window: u64,
        encryption: Option<&Encryption>,
    ) {
        self.hub.change(|engine, _| engine.open(id, remote_id, route, window, encryption));
    }

    /// The reset token of a connection that will be encrypted, for its peer alone. `open` or `discard` must follow.
    pub fn promise_token(&self, id: u64) -> io::Result<Token> {
        let token = self.hub.inspect(|engine, _| engine.tokens.promise(id));
        token.ok_or_else(|| io::Error::other("the system gives no random bytes"))
    }

    /// The same, for anybody, once the connection is over.
    pub fn reveal_token(&self, id: u64) -> Option<Token> {
        self.hub.inspect(|engine, _| engine.tokens.reveal(id).filter(|_| engine.entry(id).is_none()))
    }

    /// Completes an open connection, as the handshake has chosen. Errors and warnings call it `name`.
    pub fn establish<'a>(
        &self,
        id: u64,
        name: &str,
        choice: impl Into<Choice<'a>>,
        path: PeerPath,
        terms: Terms,
    ) -> io::Result<Arc<Connection>> {
        let shared = self
            .hub
            .inspect(|engine, _| engine.entry(id).map(|entry| (entry.signal.clone(), entry.loss.clone())));
        let (signal, loss) = shared.ok_or_else(|| io::Error::other("the endpoint is closed"))?;
        let entry = datagram::Link { hub: self.hub.clone(), id, signal, loss };
        let knock = Watch::new(id, self.progress.watches.inbox.clone());
        let link = Link::establish(
            choice.into(),
            entry,
            path,
            knock.clone(),
            self.shm.as_ref(),
            self.fabric(),
            self.sockets.get(),
        )?;
        let connection = Arc::new(Connection::new(name, link, terms, self.progress.clone(), knock));
        self.progress.add(id, &connection);
        Ok(connection)
    }

    /// Drops what a handshake had set up.
    pub fn discard(&self, id: u64) {
        if let Some(host) = &self.shm {
            host.discard(id);
        }
        self.sockets.get().inspect(|sockets| sockets.discard(id));
        self.hub.change(|engine, now| engine.remove(id, now));
    }

    /// The peer has said that it no longer knows the connection.
    pub fn disconnected(&self, id: u64) {
        self.hub.change(|engine, _| engine.fail(id, Error::lost("the peer aborted the connection")));
    }

    /// Starts to close every connection, all at once. Unless that is `clean`, their peers get what was sent and
    /// then take them for lost.
    pub fn close_connections(&self, clean: bool) {
        let ending = if clean { Ending::Close } else { Ending::Crash };
        self.hub.inspect(|engine, _| engine.unreported = (0, None));
        self.progress.connections().iter().for_each(|connection| drop(connection.close_as(ending)));
    }

    /// Whether `drain` would return at once.
    pub fn is_settled(&self) -> bool {
        self.hub.inspect(Engine::is_settled)
    }

    /// After `close_connections`, waits until the peers' libraries hold what was sent.
    pub fn drain(&self, wait: &mut Wait) -> Result<()> {
        self.progress.connections().iter().for_each(|connection| drop(connection.close()));
        let waited = wait.until(&Settling(self), || Ok(Step::from_option(self.is_settled().then_some(()))));
        if waited == Err(Error::Interrupted) {
            return waited;
        }
        if waited.is_err() {
            self.cut_connections_short();
        }
        self.hub.change(|engine, now| {
            engine.remove_finished(now);
            if waited.is_err() {
                engine.abort_all(now);
            }
            match engine.unreported.clone() {
                (bytes, Some(cause)) => Err(Error::Unconfirmed(cause.into(), bytes)),
                _ => Ok(()),
            }
        })
    }

    pub fn abort_connections(&self) {
        self.progress.connections().iter().for_each(|connection| connection.abort());
    }

    fn cut_connections_short(&self) {
        self.progress.connections().iter().for_each(|connection| connection.cut_short());
    }

    /// Aborts what is left, and gives back the port and the threads.
    pub fn stop(&self) {
        self.cut_connections_short();
        *lock(&self.is_stopped) = true;
        self.hub.stop();
        self.sockets.get().inspect(|sockets| sockets.stop());
        self.progress.stop();
        self.shm.iter().for_each(|host| host.close());
        for thread in std::mem::take(&mut *lock(&self.threads)) {
            thread.join().ok();
        }
        // The connections are all closed, so this lets go of those that were being watched.
        self.progress.round();

        lock(&self.fabric).take();
    }

    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        let read_ahead = vec![("read_ahead_bytes", self.progress.budget.claimed())];
        let tcp = self.sockets.get().map(|sockets| sockets.stats()).unwrap_or_default().list();
        [self.hub.inspect(|engine, _| engine.counters()), tcp, read_ahead].concat()
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.stop();
    }
}

/// The connection manager's wait for events.
struct Managing<'a> {
    endpoint: &'a Endpoint,
    poll: bool,
}

impl Waitable for Managing<'_> {
    fn drive(&self) {
        if self.poll {
            self.endpoint.hub.manage();
        }
    }

    fn spin_time(&self) -> u64 {
        if self.poll { HANDSHAKE_SPINS * self.endpoint.hub.spin_time } else { 0 }
    }

    fn arm(&self) -> u32 {
        self.endpoint.hub.stop_managing();
        self.endpoint.events.arm()
    }

    fn sleep(&self, ticket: u32, timeout_ns: u64) -> bool {
        self.endpoint.events.sleep(ticket, timeout_ns)
    }
}

/// Wakes when a connection has gone, and often enough to see a linger run out.
struct Settling<'a>(&'a Endpoint);

impl Waitable for Settling<'_> {
    fn arm(&self) -> u32 {
        self.0.events.arm()
    }

    fn sleep(&self, ticket: u32, timeout_ns: u64) -> bool {
        self.0.events.sleep(ticket, timeout_ns.min(10 * MILLISECOND))
    }
}
