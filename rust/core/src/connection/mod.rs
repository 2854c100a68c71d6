//! A connection as a program sees it: messages, with waiting, over either kind of path.

mod bulk;
mod closing;
mod receiving;
mod sending;
mod stepping;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

pub use self::stepping::{Halt, Stint};
use crate::endpoint::Endpoint;
use crate::record::{Geometry, PART, Reader, Writer};
use crate::sys::lock;
use crate::transport::rdma::{Loan, Rdma};
use crate::transport::shm::{Consumer, Interest, Link, Producer};
use crate::wake::signal::Signal;
use crate::wake::wait::Waitable;

/// What the two ends agreed on.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub window: u64,
    pub max_message_size: u64,
}

struct Outgoing {
    writer: Writer,
    ring: Option<Producer>,
    /// Keeps what the half-written message has on offer open to the peer.
    loan: Option<Box<Loan>>,
}

struct Incoming {
    reader: Reader,
    ring: Option<Consumer>,
}

/// Its own locks are held for one step at a time, never across a wait, and are taken before the engine's.
pub struct Connection {
    outgoing: Mutex<Outgoing>,
    incoming: Mutex<Incoming>,
    id: u64,
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) link: Option<Arc<Link>>,
    pub(crate) rdma: Option<Arc<Rdma>>,
    pub(crate) signal: Arc<Signal>,
    window: u64,
    closed: AtomicBool,
    /// The last that was seen, for after the engine has forgotten the peer.
    mtu: AtomicUsize,
}

/// Runs an expression with the writer and the sink of a locked `Outgoing`.
macro_rules! with_sink {
    ($connection:expr, $outgoing:expr, |$writer:ident, $sink:ident| $body:expr) => {{
        let Outgoing { writer: $writer, ring, .. } = $outgoing;
        match ring {
            Some(ring) => Ok(ring.writing(|$sink| $body)),
            None => $connection.endpoint.hub.write($connection.id, |$sink| $body),
        }
    }};
}

/// Runs an expression with the reader and the source of a locked `Incoming`.
macro_rules! with_source {
    ($connection:expr, $incoming:expr, |$reader:ident, $source:ident| $body:expr) => {{
        let Incoming { reader: $reader, ring } = $incoming;
        match ring {
            Some($source) => Ok($body),
            None => $connection.endpoint.hub.read($connection.id, |$source| $body),
        }
    }};
}

use {with_sink, with_source};

impl Connection {
    pub(crate) fn new(
        endpoint: Arc<Endpoint>,
        id: u64,
        terms: Terms,
        link: Option<Arc<Link>>,
        rdma: Option<Arc<Rdma>>,
        signal: Arc<Signal>,
    ) -> Self {
        let geometry = link.as_ref().map_or_else(|| Geometry::datagram(terms.window), |link| link.geometry);
        let outgoing = Outgoing {
            writer: Writer::new(geometry, terms.max_message_size),
            ring: link.clone().map(Producer::new),
            loan: None,
        };
        let mut incoming = Incoming {
            reader: Reader::new(geometry, terms.max_message_size),
            ring: link.clone().map(Consumer::new),
        };
        if rdma.is_some() {
            incoming.reader.allow_offers();
        }
        let (outgoing, incoming, closed, mtu) = (outgoing.into(), incoming.into(), false.into(), 0.into());
        let connection =
            Self { outgoing, incoming, id, endpoint, link, rdma, signal, window: terms.window, closed, mtu };
        connection.mtu();
        connection
    }

    #[inline]
    pub fn is_shared_memory(&self) -> bool {
        self.link.is_some()
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::SeqCst)
    }

    /// The size of the datagrams in use, if any are.
    pub fn mtu(&self) -> Option<usize> {
        if self.link.is_some() {
            return None;
        }
        if let Some(mtu) = self.endpoint.hub.inspect(|engine, _| engine.mtu(self.id)) {
            self.mtu.store(mtu, Ordering::Relaxed);
        }
        Some(self.mtu.load(Ordering::Relaxed))
    }

    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        let mut all = Vec::new();
        let outgoing = lock(&self.outgoing);
        all.extend([("messages_sent", outgoing.writer.messages), ("bytes_sent", outgoing.writer.bytes)]);
        let incoming = lock(&self.incoming);
        all.extend([
            ("messages_received", incoming.reader.messages),
            ("bytes_received", incoming.reader.bytes),
        ]);
        self.endpoint.hub.inspect(|engine, _| {
            if let Some(entry) = engine.entry(self.id).filter(|entry| entry.link.is_none()) {
                all.push(("unconfirmed_bytes", entry.unconfirmed().unwrap_or(0)));
                let channel = &entry.channel;
                all.extend(channel.stats.list());
                all.extend([
                    ("round_trip_ns", channel.sender.rtt.smoothed),
                    ("send_window", channel.sender.window()),
                ]);
            }
        });
        all.extend(self.rdma.iter().flat_map(|rdma| rdma.counters()));
        all
    }

    /// Makes every thread and poller of this process look at the connection again.
    fn wake(&self) {
        if let Some(link) = &self.link {
            link.wake_ourselves();
        }
        self.signal.notify();
    }

    fn waiting_for(&self, interest: Interest) -> Waiting<'_> {
        Waiting { connection: self, interest }
    }
}

struct Waiting<'a> {
    connection: &'a Connection,
    interest: Interest,
}

impl Waitable for Waiting<'_> {
    fn drive(&self) {
        if self.connection.link.is_none() {
            self.connection.endpoint.hub.drive();
        }
    }

    fn spin_time(&self) -> u64 {
        self.connection.endpoint.hub.spin_time
    }

    fn grace(&self) -> usize {
        self.connection.window as usize + 8 * PART
    }

    fn arm(&self) -> u32 {
        self.connection
            .link
            .as_ref()
            .map_or_else(|| self.connection.signal.arm(), |link| link.arm(self.interest))
    }

    fn sleep(&self, ticket: u32, timeout_ns: u64) -> bool {
        let Connection { link, endpoint, signal, .. } = self.connection;
        if let Some(link) = link {
            return link.sleep(self.interest, ticket, timeout_ns);
        }
        endpoint.hub.park();
        let interrupted = signal.sleep(ticket, timeout_ns);
        endpoint.hub.unpark();
        interrupted
    }
}
