//! One socket, from its greeting to its end.
//!
//! A thread holds none of its locks while it takes the engine's or those of `Sockets`. `inbound` comes before
//! `outbound`, and only `attach` holds both.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::{Arc, Mutex, OnceLock};

use super::frame::{Kind, Ledger, RESET, STOP, STOP_SEEN};
use super::inbound::{End, Inbound, Pause};
use super::lane::Role;
use super::link::Burst;
use super::outbound::Outbound;
use super::sockets::Sockets;
use crate::Error;
use crate::record::{Geometry, PART};
use crate::sys::fair::FairMutex;
use crate::sys::lock;
use crate::sys::tcp::TcpSocket;
use crate::sys::time::{MILLISECOND, SECOND};
use crate::transport::datagram::device::Address;
use crate::transport::datagram::engine::Event;
use crate::transport::liveness::{Keepalive, Liveness, Monitored, SILENT, Verdict, timed_out};
use crate::wake::signal::{Observer, Signal};

/// How long a peer may take over its next step in a handshake, and how long when other clients wait for its place.
const STEP_TIME: u64 = 3 * SECOND;
const CROWDED_STEP_TIME: u64 = SECOND;
/// It outlasts the kernel's first resend of a lost greeting.
const CROWDED_GREETING_TIME: u64 = 500 * MILLISECOND;
/// A client's socket that its handshake has left behind goes after this long.
const DIAL_TIME: u64 = 60 * SECOND;
/// More than any handshake takes.
const MAX_CONTROLS: u32 = 64;
const REFUSAL: &[u8] = b"This port speaks only the protocol of burstwire, a messaging library.\r\n";

/// The connection that a socket carries.
pub(super) struct Attached {
    pub id: u64,
    pub signal: Arc<Signal>,
    window: u64,
}

#[derive(Default)]
struct Handshake {
    /// The last message that was sent, for a report of the socket's end to quote.
    sent: Vec<u8>,
    received: u32,
    /// Since when the peer has owed its next step.
    idle_since: u64,
    /// The manager has handled the peer's last message once it has begun this round.
    manager_round: u64,
}

pub struct Socket {
    pub sockets: Arc<Sockets>,
    pub(super) route: Address,
    pub(super) token: u64,
    pub(super) is_accepted: bool,
    pub(super) inbound: FairMutex<Inbound>,
    pub(super) outbound: FairMutex<(Outbound, Burst)>,
    pub(super) ledger: Arc<Ledger>,
    handshake: Mutex<Handshake>,
    liveness: Mutex<Liveness>,
    pub(super) attached: OnceLock<Attached>,
    /// Hears when the peer may be waiting for the program to read.
    pub(super) knock: OnceLock<Arc<dyn Observer>>,
    pub(super) failure: OnceLock<Error>,
    pub(super) is_closing: AtomicBool,
    /// Whether it is on the schedule's list for the next round, and on that for a little later.
    pub(super) is_listed: [AtomicBool; 2],
}

impl Socket {
    pub(super) fn new(
        sockets: Arc<Sockets>,
        socket: Arc<TcpSocket>,
        route: Address,
        token: u64,
        is_accepted: bool,
    ) -> Self {
        let (ledger, idle_since) = (Arc::<Ledger>::default(), sockets.hub.clock.now());
        let (liveness, attached, knock, failure, is_closing, is_listed) = Default::default();
        Self {
            inbound: FairMutex::new(Inbound::new(socket.clone(), ledger.clone())),
            outbound: FairMutex::new((Outbound::new(socket, ledger.clone()), Burst::default())),
            handshake: Handshake { idle_since, ..Handshake::default() }.into(),
            sockets,
            route,
            token,
            is_accepted,
            ledger,
            liveness,
            attached,
            knock,
            failure,
            is_closing,
            is_listed,
        }
    }

    /// Once the stream has started, the handshake is over and this sends nothing. A message that is a `retry` is
    /// sent only if it differs from the last.
    pub fn send_control(&self, message: &[u8], retry: bool) {
        if self.attached.get().is_some() {
            return;
        }
        let mut handshake = lock(&self.handshake);
        if self.is_accepted {
            handshake.idle_since = self.sockets.hub.clock.now();
        }
        if std::mem::replace(&mut handshake.sent, message.into()) != message || !retry {
            drop(handshake);
            let (outbound, _) = &mut *self.outbound.lock();
            outbound.append_frame(Kind::Control, message);
            outbound.flush();
        }
    }

    /// Makes this the socket of an open connection. Returns `false` if it cannot be that.
    pub(super) fn attach(self: &Arc<Self>, id: u64) -> bool {
        // The engine's lock keeps two calls apart, and keeps the connection from going meanwhile.
        let is_attached = self.sockets.hub.inspect(|engine, _| {
            if let Some(attached) = self.attached.get() {
                return attached.id == id;
            }
            let is_open = self.failure.get().is_none();
            let Some(entry) = engine.entry(id).filter(|e| is_open && !e.established && e.monitored.is_none())
            else {
                return false;
            };
            let (sealer, opener) = entry.keys.as_ref().map(|keys| keys.for_purpose("tcp")).unzip();
            // Whoever reads the first stream frame must find the socket attached, and able to answer.
            let mut inbound = self.inbound.lock();
            if !inbound.attach(Geometry::datagram(entry.window), opener) {
                return false;
            }
            self.outbound.lock().0.start(entry.remote_id, sealer);
            self.attached.get_or_init(|| Attached { id, signal: entry.signal.clone(), window: entry.window });
            drop(inbound);
            entry.monitored = Some(self.clone());
            entry.keys = None;
            self.sockets.has_attached(id, self);
            engine.report(Event::Early { id, from: self.route });
            true
        });
        if is_attached {
            lock(&self.handshake).sent = Vec::new();
            self.sockets.start_keepalives();
            self.outbound.lock().0.flush();
        }
        is_attached
    }

    /// Reads what has come, and does what follows from it. A caller that gives the time is `patient`: it reads less,
    /// and leaves a large record to a reader if it can.
    pub(super) fn receive(self: &Arc<Self>, patient: Option<u64>) {
        loop {
            let mut inbound = self.inbound.lock_last();
            let pause = inbound.pump(if patient.is_some() { PART } else { 8 * PART }, patient);
            let news = News::take(&mut inbound);
            drop(inbound);
            self.pass_on(news);
            match pause {
                Ok(Pause::Drained) => {}
                Ok(Pause::HasMore) => self.sockets.serve_soon(self, false),
                Ok(Pause::NoMemory) => {
                    self.sockets.count(|stats| stats.tcp_no_memory += 1);
                    self.sockets.serve_later(self);
                }
                Ok(Pause::Control(message)) => {
                    self.on_control(message);
                    continue;
                }
                Ok(Pause::Start(id)) if self.attach(id) => continue,
                // The listener has answered this client, and has then given the handshake up.
                Ok(Pause::Start(_)) if self.is_accepted && !lock(&self.handshake).sent.is_empty() => {
                    self.end(End::Closed(None))
                }
                Ok(Pause::Start(_)) => {
                    self.end(Error::protocol("it starts a connection that is not open").into())
                }
                Ok(Pause::Lane(id, mut hello, surplus)) => self.become_lane(id, &mut hello, surplus),
                Err(end) => self.end(end),
            }
            return;
        }
    }

    /// Hands the kernel's socket over to a connection's lane, or closes it if that has no use for it.
    fn become_lane(&self, id: u64, hello: &mut [u8], surplus: usize) {
        if self.attached.get().is_some() || !lock(&self.handshake).sent.is_empty() {
            return self.end(Error::protocol("it starts a lane in the middle of a handshake").into());
        }
        // The greeting must be out before the lane's own bytes.
        self.outbound.lock().0.flush();
        let socket = self.inbound.lock().socket.clone();
        self.shut(Error::CLOSED);
        let lane = self.sockets.hub.inspect(|engine, _| engine.entry(id)?.lane.clone());
        let role = if self.is_accepted { Role::Accepts } else { Role::Dials };
        lane.zip(socket).and_then(|(lane, socket)| lane.attach(&self.sockets, socket, role, hello, surplus));
    }

    fn on_control(&self, message: Vec<u8>) {
        let mut handshake = lock(&self.handshake);
        handshake.received += 1;
        handshake.manager_round = self.sockets.manager_round() + 2;
        let is_flood = handshake.received > MAX_CONTROLS;
        drop(handshake);
        if is_flood {
            self.end(Error::protocol("its handshake has no end").into());
        } else if self.attached.get().is_none() {
            self.sockets.hub.inspect(|engine, _| engine.report(Event::Control { from: self.route, message }));
        }
    }

    /// Tells the peer and this end's callers what reading has changed.
    #[inline]
    pub(super) fn pass_on(self: &Arc<Self>, news: News) {
        if news.is_answer_due {
            let (outbound, _) = &mut *self.outbound.lock();
            outbound.owe(0);
            outbound.flush();
        }
        let Some(attached) = self.attached.get().filter(|_| news.has_news) else { return };
        attached.signal.notify();
        // A frame of ours will probably carry the ack before then.
        self.sockets.serve_later(self);
        self.knock.get().filter(|_| self.is_backlogged()).inspect(|knock| knock.changed());
        if self.is_closing.load(SeqCst) && self.is_finished() {
            self.sockets.hub.change(|engine, _| engine.touch(attached.id));
        }
    }

    /// Sends what is held or was waiting for room. With `ack`, it also reports what has arrived.
    pub(super) fn send(&self, ack: bool) {
        let (outbound, burst) = &mut *self.outbound.lock();
        if ack && outbound.has_unreported() {
            outbound.owe(0);
        }
        burst.release();
        outbound.flush();
    }

    /// Whether the peer may be waiting for the program to read.
    #[inline]
    pub fn is_backlogged(&self) -> bool {
        let ours = self.ledger.ours.load();
        self.attached.get().is_some_and(|attached| ours.delivered - ours.consumed >= attached.window / 2)
    }

    /// Sends what the kernel had no room for.
    pub(super) fn send_backlog(&self) {
        let (outbound, _) = &mut *self.outbound.lock();
        if outbound.is_full || !outbound.has_started {
            outbound.flush();
        }
    }

    /// A tick of the keepalive timer, which has `count` sockets to judge.
    pub(super) fn judge(&self, keepalive: &Keepalive, count: usize) -> Verdict {
        let mut liveness = lock(&self.liveness);
        liveness.heard = self.ledger.heard.swap(false, Relaxed);
        keepalive.judge(&mut liveness, self.token, 1, count, || false)
    }

    pub(super) fn keep_alive(&self, verdict: Verdict) {
        match verdict {
            Verdict::Dead => {
                self.end(Error::lost(timed_out(SILENT, self.sockets.peer_timeout)).into());
            }
            Verdict::Ping => self.outbound.lock().0.ping(),
            // On a slow path, the peer's ping may be far behind the bytes that are arriving.
            Verdict::Heard if self.inbound.lock().has_leftovers() => {
                self.outbound.lock().0.owe(0);
                self.send(false);
            }
            Verdict::Heard | Verdict::Audit => {}
            Verdict::Quiet => {
                self.inbound.lock().queue.trim();
                self.outbound.lock().0.trim();
            }
        }
    }

    /// Ends a handshake whose peer has taken too long. If others wait for its place, it is `crowded` out sooner.
    pub(super) fn expire(&self, now: u64, crowded: bool) {
        let (is_greeted, socket) = {
            let inbound = self.inbound.lock();
            (inbound.is_greeted, inbound.socket.clone())
        };
        let limit = match (self.is_accepted, crowded, is_greeted) {
            (true, true, false) => CROWDED_GREETING_TIME,
            (true, true, true) => CROWDED_STEP_TIME,
            (false, _, true) => DIAL_TIME,
            _ => STEP_TIME,
        };
        let mut handshake = lock(&self.handshake);
        if self.sockets.manager_round() < handshake.manager_round {
            handshake.idle_since = now;
        }
        if now >= handshake.idle_since + limit {
            drop(handshake);
            let is_connected = socket.is_some_and(|socket| socket.is_connected());
            self.end(End::Closed(Some(if is_connected { libc::ETIME } else { libc::ETIMEDOUT })));
        }
    }

    /// Closes the socket, and tells the connection or the handshake that it carries.
    pub(super) fn end(&self, end: End) {
        let errno = |errno: Option<i32>| errno.or_else(|| self.outbound.lock().0.errno);
        let (reason, code) = match end {
            End::Closed(code) => (closed(errno(code)), errno(code).unwrap_or(libc::ECONNRESET)),
            End::Stranger => (Error::CLOSED, libc::EPROTO),
            End::Forged => {
                self.sockets.count(|stats| stats.tcp_forged += 1);
                (Error::lost("a TCP frame was forged or changed on its way"), libc::EPROTO)
            }
            End::Failed(reason) => (reason, libc::EPROTO),
        };
        // Under the engine's lock, the socket is either attached or will never be.
        let was_open = self.sockets.hub.change(|engine, _| match self.attached.get() {
            Some(attached) => {
                engine.fail(attached.id, reason);
                false
            }
            None => self.failure.set(reason).is_ok(),
        });
        if !was_open {
            return;
        }
        let is_greeted = self.inbound.lock().is_greeted;
        if self.is_accepted && (code == libc::EPROTO || !is_greeted) {
            self.sockets.count(|stats| stats.tcp_strangers += 1);
        }
        // A silent client may be a slow one of ours, which would take these words for another protocol.
        if self.is_accepted && code == libc::EPROTO {
            let (outbound, _) = &mut *self.outbound.lock();
            outbound.append(REFUSAL);
            outbound.flush();
        }
        self.shut(Error::CLOSED);
        // A listener that has greeted us is burstwire, and may have shed the socket: the next retry opens another.
        let errno = match (self.is_accepted, is_greeted) {
            (true, _) => libc::EPIPE,
            (false, true) if code != libc::EPROTO => libc::ECONNABORTED,
            (false, _) => code,
        };
        let message = std::mem::take(&mut lock(&self.handshake).sent);
        if !message.is_empty() {
            self.sockets
                .hub
                .inspect(|engine, _| engine.report(Event::Undelivered { to: self.route, errno, message }));
        }
    }

    /// Gives the descriptor back, and tells nobody.
    pub(super) fn shut(&self, reason: Error) {
        let mut inbound = self.inbound.lock();
        let socket = inbound.socket.clone();
        inbound.close();
        let reason = self.failure.get_or_init(|| reason).clone();
        drop(inbound);
        self.outbound.lock().0.close(reason);
        socket.inspect(|socket| self.sockets.remove(self, socket));
    }
}

fn closed(errno: Option<i32>) -> Error {
    match errno {
        None | Some(libc::ECONNRESET | libc::EPIPE) => {
            Error::lost("the peer is gone: its TCP socket has ended without a close")
        }
        Some(errno) => {
            Error::lost(format!("the TCP socket has failed: {}", std::io::Error::from_raw_os_error(errno)))
        }
    }
}

/// What reading has changed, taken from under the inbound lock.
#[derive(Clone, Copy)]
pub(super) struct News {
    has_news: bool,
    is_answer_due: bool,
}

impl News {
    #[inline]
    pub fn take(inbound: &mut Inbound) -> Self {
        Self {
            has_news: std::mem::take(&mut inbound.has_news),
            is_answer_due: std::mem::take(&mut inbound.is_answer_due),
        }
    }
}

impl Monitored for Socket {
    fn fail(&self, reason: Error) {
        self.shut(reason);
    }

    fn peer_has_closed(&self) -> bool {
        self.ledger.theirs.has(STOP)
    }

    fn peer_has_moved(&self) -> bool {
        false
    }

    fn unconfirmed(&self) -> Option<u64> {
        self.outbound.lock().0.unconfirmed()
    }

    fn is_finished(&self) -> bool {
        let theirs = self.ledger.theirs.load();
        let is_told = theirs.flags & STOP_SEEN != 0 || !self.ledger.ours.has(STOP);
        is_told && (theirs.flags & STOP != 0 || theirs.delivered == self.ledger.written.load(Acquire))
    }

    fn release(&self, reset: bool) {
        if reset {
            let (outbound, _) = &mut *self.outbound.lock();
            outbound.owe(RESET);
            outbound.flush();
        }
        self.shut(Error::CLOSED);
        self.attached.get().inspect(|attached| self.sockets.forget(attached.id));
    }
}
