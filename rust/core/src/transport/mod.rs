//! The ways in which bytes reach a peer, behind one seam. This file has the only matches on a link's kind.
//!
//! A [`Link`] gives something to wait on, says how much is confirmed, and closes. Its [`Sender`] writes and its
//! [`Receiver`] reads, each under the lock of its own direction.
#![allow(unsafe_code)]

pub mod datagram;
mod lease;
mod liveness;
pub mod noise;
mod offers;
pub mod protection;
pub mod rdma;
pub mod shm;
pub mod tcp;

use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;

use self::datagram::device::Address;
use self::datagram::device::ud::Fabric;
use self::datagram::engine::PeerPath;
use self::rdma::{Lender, Rdma};
use self::shm::{Consumer, Host, Producer, Segment, State};
use self::tcp::{Lane, Pusher, Role, Socket};
use crate::buffer::SendBuffer;
use crate::record::{Geometry, Reader, Receiving, Sending, Sink, Source, Target, Writer};
use crate::wake::signal::Observer;
use crate::wake::wait::{Interest, Step};
use crate::wake::watch::Poller;
use crate::{Error, Result};

/// Every kind has an entry in the datagram engine, which knows how it has ended. But for TCP, that also
/// carries its keepalives and its close.
pub(crate) enum Link {
    Shm(datagram::Link, Arc<Host>, Arc<Segment>),
    Datagram(datagram::Link),
    Rdma(datagram::Link, Arc<Rdma>),
    /// UDP, with a TCP socket beside it for long messages.
    Laned(datagram::Link, Arc<Lane>),
    Tcp(datagram::Link, Arc<Socket>),
}

/// What the handshake has chosen.
#[derive(Clone, Copy)]
pub struct Choice<'a> {
    pub transport: &'a str,
    /// This end's part in a lane, if both ends have TCP.
    pub lane: Option<Role>,
}

impl<'a> From<&'a str> for Choice<'a> {
    fn from(transport: &'a str) -> Self {
        Self { transport, lane: None }
    }
}

impl Link {
    /// Completes an open entry as a link of the transport that the handshake has named. From then on,
    /// `knock` hears when the peer may be waiting for the program to read.
    pub fn establish(
        Choice { transport, lane }: Choice,
        entry: datagram::Link,
        path: PeerPath,
        knock: Arc<dyn Observer>,
        host: Option<&Arc<Host>>,
        fabric: Option<Arc<Fabric>>,
        sockets: Option<&Arc<tcp::Sockets>>,
    ) -> io::Result<Self> {
        let (id, signal) = (entry.id, entry.signal.clone());
        host.iter().filter(|_| transport != "shm").for_each(|host| host.discard(id));
        // A listener would give the handshake up if its socket ended before the RTU came by verbs.
        sockets
            .iter()
            .filter(|_| !matches!(transport, "tcp" | "verbs"))
            .for_each(|sockets| sockets.discard(id));
        let is_sealed = entry.settle_protection(&path.route);
        let link = match (transport, host, fabric, path.route) {
            ("tcp", ..) => {
                let sockets = sockets.ok_or_else(|| io::Error::other("the endpoint has no TCP"))?;
                Self::Tcp(entry, sockets.establish(id, &path.route, knock.clone())?)
            }
            ("shm", Some(host), ..) => Self::Shm(entry, host.clone(), host.take(id, signal, knock.clone())?),
            ("udp" | "sim", ..) => match lane.and_then(|role| Lane::new(&entry, role)) {
                Some(lane) => Self::Laned(entry, lane),
                None => Self::Datagram(entry),
            },
            // An RDMA read would cross the fabric in clear.
            ("verbs", ..) if is_sealed => Self::Datagram(entry),
            ("verbs", _, Some(fabric), Address::Ib(peer)) => {
                Self::Rdma(entry, Rdma::new(fabric, peer, signal))
            }
            _ => return Err(io::Error::other(format!("the endpoint has no {transport} to {}", path.route))),
        };
        let monitored = link.segment().map(|segment| segment.clone() as _);
        let monitored = monitored.or(link.socket().map(|socket| socket.clone() as _));
        link.entry().hub.change(|engine, now| engine.establish(id, path, monitored, now));
        link.entry().set_knock(knock);
        Ok(link)
    }

    /// The part that all kinds share: the connection's signal, what is confirmed, and the state of the close.
    pub fn entry(&self) -> &datagram::Link {
        let (Self::Shm(entry, ..)
        | Self::Datagram(entry)
        | Self::Rdma(entry, _)
        | Self::Laned(entry, _)
        | Self::Tcp(entry, _)) = self;
        entry
    }

    fn segment(&self) -> Option<&Arc<Segment>> {
        if let Self::Shm(.., segment) = self { Some(segment) } else { None }
    }

    fn socket(&self) -> Option<&Arc<Socket>> {
        if let Self::Tcp(_, socket) = self { Some(socket) } else { None }
    }

    #[inline]
    pub fn lane(&self) -> Option<&Arc<Lane>> {
        if let Self::Laned(_, lane) = self { Some(lane) } else { None }
    }

    pub fn is_with_same_user(&self) -> bool {
        self.segment().is_some_and(|segment| segment.is_with_same_user())
    }

    pub fn rdma(&self) -> Option<&Arc<Rdma>> {
        if let Self::Rdma(_, rdma) = self { Some(rdma) } else { None }
    }

    pub fn halves(
        &self,
        window: u64,
        max_message: u64,
        read_ahead: u64,
    ) -> ((Sender, Writer), (Receiver, Reader)) {
        let geometry = self.segment().map_or_else(|| Geometry::datagram(window), |segment| segment.geometry);
        let mut reader = Reader::new(geometry, max_message, read_ahead);
        let (sender, receiver) = match self {
            Self::Shm(.., segment) => {
                (Sender::Shm(Producer::new(segment.clone())), Receiver::Shm(Consumer::new(segment.clone())))
            }
            Self::Datagram(link) => (Sender::Datagram(link.clone()), Receiver::Datagram(link.clone())),
            Self::Tcp(_, socket) => (Sender::Tcp(socket.clone()), Receiver::Tcp(socket.clone())),
            Self::Laned(link, lane) => {
                reader.allow_offers();
                (
                    Sender::Laned(link.clone(), Pusher::new(lane.clone())),
                    Receiver::Laned(link.clone(), lane.clone()),
                )
            }
            Self::Rdma(link, rdma) => {
                reader.allow_offers();
                (
                    Sender::Rdma(link.clone(), Lender::new(rdma.clone())),
                    Receiver::Rdma(link.clone(), rdma.clone()),
                )
            }
        };
        ((sender, Writer::new(geometry, max_message)), (receiver, reader))
    }

    /// Does the work that might unblock a caller. On shared memory, only the peer can.
    pub fn drive(&self) {
        match self {
            Self::Shm(..) => {}
            Self::Datagram(link) | Self::Rdma(link, _) | Self::Laned(link, _) => link.hub.drive(),
            Self::Tcp(_, socket) => socket.drive(),
        }
    }

    /// Done once the peer holds the stream up to `position`. If that is `None`, it becomes the present end.
    pub fn confirm(&self, position: &mut Option<u64>) -> Result<Step<()>> {
        match self.socket() {
            Some(socket) => socket.confirm(position),
            None => self.entry().confirm(position),
        }
    }

    /// A number that moves with every change, on a link that has one.
    #[inline]
    pub fn changes(&self) -> Option<u32> {
        (self.segment().is_none() && !self.lane().is_some_and(|lane| lane.is_blocked()))
            .then(|| self.entry().signal.count())
    }

    /// Asks for the calling thread to be woken, and returns the ticket for `sleep`.
    pub fn arm(&self, interest: Interest) -> u32 {
        let ticket =
            self.segment().map_or_else(|| self.entry().signal.count(), |segment| segment.arm(interest));
        self.lane().inspect(|lane| lane.arm(interest));
        ticket
    }

    pub fn sleep(&self, interest: Interest, ticket: u32, timeout_ns: u64) -> bool {
        match self {
            Self::Shm(.., segment) => segment.sleep(interest, ticket, timeout_ns),
            Self::Datagram(link) | Self::Rdma(link, _) | Self::Laned(link, _) => {
                link.sleep(ticket, timeout_ns)
            }
            Self::Tcp(link, socket) => socket.sockets.sleep(&link.signal, ticket, timeout_ns),
        }
    }

    /// Asks for the next change to reach the connection's signal. Returns whether one could have been missed
    /// before this call, so that the caller must look once more.
    pub fn arm_watch(&self, interest: Interest) -> bool {
        self.lane().inspect(|lane| lane.arm(interest));
        self.segment().inspect(|segment| segment.arm_watch(interest)).is_some()
    }

    /// Whether the peer has answered an `arm_watch` with news that may have been lost.
    pub fn has_fired(&self) -> bool {
        self.segment().is_some_and(|segment| segment.has_fired())
    }

    /// What must be polled for changes to reach the connection's signal.
    pub fn poller(&self) -> Arc<dyn Poller> {
        match self {
            Self::Shm(_, host, _) => host.clone(),
            Self::Datagram(link) | Self::Rdma(link, _) | Self::Laned(link, _) => link.hub.clone(),
            Self::Tcp(_, socket) => socket.sockets.clone(),
        }
    }

    /// Makes every thread and watch set of this process look at the connection again.
    pub fn wake(&self) {
        self.segment().inspect(|segment| segment.wake_ourselves());
        self.entry().signal.notify();
    }

    /// Tells the peer that nothing more is read, while the outgoing stream goes on.
    pub fn stop_reading(&self) {
        match self {
            Self::Shm(.., segment) => segment.set_state(State::Closed),
            Self::Datagram(link) | Self::Rdma(link, _) | Self::Laned(link, _) => link.stop_reading(),
            Self::Tcp(_, socket) => socket.stop_reading(),
        }
    }

    /// Ends the outgoing stream, and tells the peer that nothing more is read.
    pub fn close(&self, sender: &mut Sender, writer: &mut Writer) {
        // The state goes first, so that a peer that has read the end cannot then send unawares.
        self.segment().inspect(|segment| segment.set_state(State::Closed));
        match sender {
            Sender::Shm(ring) => {
                ring.writing(|ring| writer.end(ring, Error::CLOSED));
                self.entry().close(|_| {});
            }
            Sender::Datagram(link) | Sender::Rdma(link, _) | Sender::Laned(link, _) => {
                link.close(|sink| writer.end(sink, Error::CLOSED))
            }
            Sender::Tcp(socket) => {
                socket.close(|sink| writer.end(sink, Error::CLOSED));
                self.entry().close(|_| {});
            }
        }
    }

    /// Delivers what has been written. The peer then takes the connection for lost.
    pub fn crash(&self) {
        self.segment().inspect(|segment| segment.set_state(State::Aborted));
        self.socket().inspect(|socket| socket.crash());
        self.entry().reset_when_delivered();
    }

    pub fn abort(&self) {
        self.segment().inspect(|segment| segment.set_state(State::Aborted));
        self.entry().abort();
    }

    /// After `close` or `abort`: gives back what the link holds, and wakes whoever waits on it.
    pub fn release(&self) {
        match self {
            Self::Shm(_, host, segment) => {
                segment.detach();
                host.retire(segment);
            }
            Self::Datagram(_) | Self::Tcp(..) => {}
            Self::Rdma(_, rdma) => rdma.close(),
            Self::Laned(_, lane) => lane.close(),
        }
        self.entry().signal.notify();
    }

    /// The size of the datagrams that carry the messages, while any do.
    pub fn mtu(&self) -> Option<usize> {
        if let Self::Datagram(link) | Self::Rdma(link, _) | Self::Laned(link, _) = self {
            link.mtu()
        } else {
            None
        }
    }

    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        match self {
            Self::Shm(..) => Vec::new(),
            Self::Datagram(link) => link.counters(),
            Self::Tcp(link, _) => vec![("unconfirmed_bytes", link.unconfirmed().unwrap_or(0))],
            Self::Rdma(link, rdma) => [link.counters(), rdma.counters()].concat(),
            Self::Laned(link, lane) => [link.counters(), lane.counters()].concat(),
        }
    }
}

pub(crate) enum Sender {
    Shm(Producer),
    Datagram(datagram::Link),
    Rdma(datagram::Link, Lender),
    Laned(datagram::Link, Pusher),
    Tcp(Arc<Socket>),
}

impl Sender {
    /// Writes a short message if nothing at all stands in its way.
    #[inline(always)]
    pub fn try_write(&mut self, writer: &mut Writer, parts: &[&[u8]]) -> bool {
        match (self, parts) {
            (Self::Shm(ring), _) => ring.writing(
                #[inline(always)]
                |ring| writer.try_write(ring, parts),
            ),
            (Self::Datagram(link) | Self::Rdma(link, _) | Self::Laned(link, _), [message]) => {
                link.try_write(writer, message)
            }
            (Self::Tcp(socket), _) => socket.try_write(writer, parts),
            (sender, _) => sender.with_sink(|sink| writer.try_write(sink, parts)).unwrap_or(false),
        }
    }

    /// `try_write` for each message until one does not go. Returns how many went.
    pub fn try_write_each(
        &mut self,
        writer: &mut Writer,
        messages: impl Iterator<Item: AsRef<[u8]>>,
    ) -> usize {
        match self {
            Self::Shm(ring) => ring.writing(|ring| writer.try_write_each(ring, messages)),
            Self::Datagram(link) | Self::Rdma(link, _) | Self::Laned(link, _) => {
                link.write(|sink| writer.try_write_each(sink, messages)).unwrap_or(0)
            }
            Self::Tcp(socket) => socket.write(|sink| writer.try_write_each(sink, messages)),
        }
    }

    pub fn with_sink<R>(&mut self, action: impl FnOnce(&mut dyn Sink) -> R) -> Result<R> {
        match self {
            Self::Shm(ring) => Ok(ring.writing(|ring| action(ring))),
            Self::Datagram(link) | Self::Rdma(link, _) | Self::Laned(link, _) => {
                link.write(|sink| action(sink))
            }
            Self::Tcp(socket) => Ok(socket.write(|sink| action(sink))),
        }
    }

    /// One bounded step of a message, whose buffer is the same in every step.
    ///
    /// # Safety
    /// The buffer is not dropped until the message is done, or until `revoke`. An adapter may be reading it.
    pub unsafe fn step(
        &mut self,
        writer: &mut Writer,
        message: &mut Sending,
        buffer: &dyn SendBuffer,
    ) -> Result<Step<()>> {
        match self {
            // SAFETY: the caller vouches for the buffer. An offer waits for the reader, as only a long message may.
            Self::Rdma(link, lender) if writer.is_long(message) => unsafe {
                lender.step(link, writer, message, buffer)
            },
            Self::Laned(link, pusher) if writer.is_long(message) => {
                pusher.step(link, writer, message, buffer)
            }
            Self::Tcp(socket) => socket.step(writer, message, buffer),
            _ => self.with_sink(|sink| writer.step(sink, message, buffer))?,
        }
    }

    /// After this, nothing reads the buffer of the half-written message.
    pub fn revoke(&mut self) {
        match self {
            Self::Rdma(_, lender) => lender.revoke(),
            Self::Laned(_, pusher) => pusher.revoke(),
            _ => {}
        }
    }
}

pub(crate) enum Receiver {
    Shm(Consumer),
    Datagram(datagram::Link),
    Rdma(datagram::Link, Arc<Rdma>),
    Laned(datagram::Link, Arc<Lane>),
    Tcp(Arc<Socket>),
}

impl Receiver {
    /// Moves short messages that are ready to `target`, up to `limit`, and returns how many. With `glance`, it
    /// may spin very briefly for the first.
    #[inline(always)]
    pub fn try_read(
        &mut self,
        reader: &mut Reader,
        target: &mut impl Target,
        limit: usize,
        glance: bool,
    ) -> usize {
        match self {
            Self::Shm(ring) => {
                if glance && ring.is_empty() {
                    ring.glance();
                }
                reader.try_read(ring, target, limit)
            }
            Self::Datagram(link) | Self::Rdma(link, _) | Self::Laned(link, _) => {
                link.try_read(reader, target, limit)
            }
            Self::Tcp(socket) => socket.try_read(reader, target, limit),
        }
    }

    pub fn with_source<R>(&mut self, action: impl FnOnce(&mut dyn Source) -> Result<R>) -> Result<R> {
        match self {
            Self::Shm(ring) => action(ring),
            Self::Datagram(link) | Self::Rdma(link, _) | Self::Laned(link, _) => {
                link.read(|source| action(source))?
            }
            Self::Tcp(socket) => socket.read(action),
        }
    }

    /// Whether the peer may be waiting for this side to read.
    pub fn is_backlogged(&self) -> bool {
        match self {
            Self::Shm(ring) => ring.is_backlogged(),
            Self::Datagram(link) | Self::Rdma(link, _) | Self::Laned(link, _) => link.is_backlogged(),
            Self::Tcp(socket) => socket.is_backlogged(),
        }
    }

    /// Passes a step of the reader's on, unless it was blocked by bytes that this side has to fetch.
    ///
    /// # Safety
    /// As for `Reader::fetch`.
    pub unsafe fn or_fetch<T>(
        &self,
        step: Step<T>,
        reader: &mut Reader,
        state: &mut Receiving,
        to: &mut [MaybeUninit<u8>],
    ) -> Result<Step<T>> {
        match (step, self) {
            // SAFETY: the caller vouches for `to`.
            (Step::Blocked, Self::Rdma(link, rdma)) => unsafe {
                offers::fetch(link, reader, state, to, |offer| rdma.fetch(offer))
            },
            (step, Self::Laned(link, lane)) if reader.awaits_long() => {
                lane.want(link);
                match step {
                    // SAFETY: as above.
                    Step::Blocked => unsafe {
                        offers::fetch(link, reader, state, to, |offer| lane.fetch(offer))
                    },
                    step => Ok(step),
                }
            }
            (step, _) => Ok(step),
        }
    }
}
