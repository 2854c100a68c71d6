//! The connections to other members: what waits to go on each, and the receive that each always has.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use burstwire_core::connection::Connection;
use burstwire_core::operation::{Driver, Operation, Outcome};
use burstwire_core::wake::wait::Step;
use burstwire_core::wake::watch::WatchSet;
use burstwire_core::{Error, PART, Result};

use super::notice::Notice;
use crate::{Id, Span};

/// Both ends may dial at once. Each then writes to the link that it got first, and reads both.
const MOST_LINKS: u64 = 2;
/// A peer that leaves this many messages unread has broken the protocol, which bounds them.
pub const MOST_QUEUED: usize = 1 << 19;

pub enum Item {
    Bytes(Vec<u8>),
    Body {
        request: u64,
        span: Span,
    },
    /// Holds up the rest until the peer's library has all that is ahead of it.
    Confirm,
}

/// What an operation on the link that is written to is for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Bytes,
    Body(u64),
    Confirm,
}

/// Where the next message on a link goes.
pub struct Landing {
    pub span: Span,
    /// For the body of an offer, its sender's request.
    pub request: Option<u64>,
}

pub struct Link {
    /// It writes to `notice` or to a body's landing, so it is dropped first.
    reading: Option<(Operation, Option<u64>)>,
    notice: Vec<u8>,
    connection: Arc<Connection>,
    /// A link that fails before the peer has spoken was never taken up, which is no sign of a death.
    pub has_spoken: bool,
}

/// What a link has read.
pub enum Read<'a> {
    Notice(&'a [u8]),
    Body { request: u64, len: usize },
}

/// One step of an operation. If it is blocked, its connection's signal will tell of a change.
fn step(operation: &Operation) -> Step<()> {
    loop {
        match operation.step_watched() {
            Step::Committed => {}
            step => return step.map(drop),
        }
    }
}

/// Only spans and vectors go to a mesh's connections, and any thread may drop those.
fn tidy(connection: &Connection) {
    while connection.returns().pop().is_some() {}
}

impl Link {
    /// Sets where the next message goes, in place of any receive that is under way.
    pub fn aim(&mut self, Landing { span, request }: Landing) -> Result<()> {
        self.reading = None;
        self.reading = Some((self.connection.receive_into(Driver::Task, Box::new(span))?, request));
        Ok(())
    }

    pub fn read(&mut self) -> Result<Step<Read<'_>>> {
        if self.reading.is_none() {
            let memory = std::ptr::slice_from_raw_parts_mut(self.notice.as_mut_ptr(), self.notice.capacity());
            // SAFETY: the vector never changes, and outlives `reading`.
            self.aim(Landing { span: unsafe { Span::new(memory) }, request: None })?;
        }
        let Some((operation, request)) = &self.reading else { return Ok(Step::Blocked) };
        if let Err(step) = step(operation).value() {
            return Ok(step);
        }
        let (outcome, request) = (operation.take(), *request);
        self.reading = None;
        tidy(&self.connection);
        let Outcome::Size(len) = outcome? else { unreachable!("it receives into a buffer") };
        Ok(Step::Done(match request {
            Some(request) => Read::Body { request, len },
            // SAFETY: the receive has written this many bytes, and the next starts only with another borrow.
            None => Read::Notice(unsafe { std::slice::from_raw_parts(self.notice.as_ptr(), len) }),
        }))
    }
}

#[derive(Default)]
pub struct Peer {
    writing: Option<(Operation, Purpose)>,
    queue: VecDeque<Item>,
    /// How many `Item::Confirm` have yet to succeed. After one that fails, the peer will soon be gone.
    unconfirmed: usize,
    /// By their numbers. The first ever is number 0, which is written to.
    pub links: BTreeMap<u64, Link>,
    links_made: u64,
    /// Once it has been wanted, whether urgently.
    urgency: Option<bool>,
    /// It has closed or died, or cannot be reached. Nothing more goes to it or comes from it.
    pub is_gone: bool,
    /// It has spoken on link 0. Until then, nothing that was sent to it is known to have a reader.
    pub is_reached: bool,
    /// The send of a short message to it has succeeded, which waits for no answer.
    pub was_sent_eagerly: bool,
    /// It has died, but had confirmed everything by then.
    has_held_all: bool,
    /// Why it could not be dialled, if it is gone for that.
    pub dial_error: Option<String>,
}

impl Peer {
    pub fn is_flushed(&self) -> bool {
        self.writing.is_none() && self.queue.is_empty()
    }

    /// Asks the link what it has delivered, while it is still there.
    pub fn note_death(&mut self) {
        let is_written = self.writing.as_ref().is_none_or(|(_, purpose)| *purpose == Purpose::Confirm)
            && self.queue.iter().all(|item| matches!(item, Item::Confirm));
        let flush = self.links.get(&0).filter(|_| is_written).map(|link| link.connection.flush());
        self.has_held_all = flush.is_some_and(|flush| step(&flush) == Step::Done(()) && flush.take().is_ok());
    }

    pub fn is_flooded(&self) -> bool {
        self.queue.len() > MOST_QUEUED
    }

    /// Whether the link that is written to has ended.
    fn is_mute(&self) -> bool {
        self.links_made > 0 && !self.links.contains_key(&0)
    }

    /// A member that nothing can go to is told to give us up, while we still read what it has sent.
    fn shut_down_if_mute(&self) {
        if self.is_mute() {
            self.links.values().for_each(|link| drop(link.connection.shutdown()));
        }
    }

    /// It is done with a body's request once that has been written. What cannot be written is dropped: reading says why.
    pub fn write(&mut self) -> Step<Option<u64>> {
        let Some(Link { connection, .. }) = self.links.get(&0) else { return Step::Blocked };
        if self.writing.is_none() {
            let started = match self.queue.pop_front() {
                None => return Step::Blocked,
                Some(Item::Bytes(bytes)) if connection.try_send(&[&bytes]) => return Step::Done(None),
                Some(Item::Bytes(bytes)) => {
                    connection.send(Driver::Task, Box::new(bytes)).map(|it| (it, Purpose::Bytes))
                }
                Some(Item::Body { request, span }) => {
                    connection.send(Driver::Task, Box::new(span)).map(|it| (it, Purpose::Body(request)))
                }
                Some(Item::Confirm) => Ok((connection.flush(), Purpose::Confirm)),
            };
            self.writing = started.ok();
        }
        let Some((operation, purpose)) = &self.writing else { return Step::Done(None) };
        let succeeded = match step(operation).value() {
            Ok(()) => operation.take().ok().map(|_| *purpose),
            Err(step) => return step,
        };
        self.writing = None;
        tidy(connection);
        self.unconfirmed -= usize::from(succeeded == Some(Purpose::Confirm));
        Step::Done(if let Some(Purpose::Body(request)) = succeeded { Some(request) } else { None })
    }

    /// Puts an empty message in the place of a request's body.
    pub fn withdraw_body(&mut self, wanted: u64) {
        if self.writing.take_if(|(_, purpose)| *purpose == Purpose::Body(wanted)).is_some() {
            return self.queue.push_front(Item::Bytes(Vec::new()));
        }
        let body = self
            .queue
            .iter_mut()
            .find(|item| matches!(item, Item::Body { request, .. } if *request == wanted));
        body.into_iter().for_each(|item| *item = Item::Bytes(Vec::new()));
    }

    /// The link that is reading this request's body.
    pub fn reading(&mut self, wanted: u64) -> Option<&mut Link> {
        self.links
            .values_mut()
            .find(|link| link.reading.as_ref().is_some_and(|(_, request)| *request == Some(wanted)))
    }
}

pub struct Links {
    pub peers: BTreeMap<Id, Peer>,
    watches: Arc<WatchSet<Connection>>,
    /// Whom to dial, and whether that is urgent.
    pub wanted: Vec<(Id, bool)>,
    /// Those whose last link has ended. Only the connection manager knows whether another is on its way.
    pub unlinked: Vec<Id>,
}

/// Names a link in the watch set.
pub fn token(id: Id, number: u64) -> u64 {
    number << 16 | u64::from(id)
}

impl Links {
    pub fn new(watches: Arc<WatchSet<Connection>>) -> Self {
        Self { peers: BTreeMap::new(), watches, wanted: Vec::new(), unlinked: Vec::new() }
    }

    pub fn peer(&mut self, id: Id) -> &mut Peer {
        self.peers.entry(id).or_default()
    }

    pub fn is_gone(&self, id: Id) -> bool {
        self.peers.get(&id).is_some_and(|peer| peer.is_gone)
    }

    pub fn is_mute(&self, id: Id) -> bool {
        self.peers.get(&id).is_some_and(Peer::is_mute)
    }

    /// Whether a send to it has succeeded, though it has yet to be reached.
    pub fn is_owed(&self, id: Id) -> bool {
        self.peers.get(&id).is_some_and(|peer| peer.was_sent_eagerly && !peer.is_reached)
    }

    pub fn has_held_all(&self, id: Id) -> bool {
        self.peers.get(&id).is_some_and(|peer| peer.has_held_all)
    }

    /// Finds out whether a member's library has all that has been sent to it.
    pub fn confirm(&mut self, id: Id) {
        self.peer(id).unconfirmed += 1;
        self.push(id, Item::Confirm);
    }

    /// `confirm` for the members that are `chosen`, which it returns.
    pub fn confirm_each(&mut self, chosen: impl Fn(&Peer) -> bool) -> Vec<Id> {
        let ids: Vec<_> = self.peers.iter().filter(|(_, peer)| chosen(peer)).map(|(id, _)| *id).collect();
        ids.iter().for_each(|&id| self.confirm(id));
        ids
    }

    /// Whether a member is gone, or else has confirmed all that it was asked to on a link that it reads.
    pub fn is_settled(&self, id: Id) -> bool {
        self.peers.get(&id).is_none_or(|peer| peer.is_gone || (peer.unconfirmed == 0 && peer.is_reached))
    }

    pub fn are_flushed(&self) -> bool {
        self.peers.values().all(Peer::is_flushed)
    }

    /// The error of a call that needs one of its `members` that has left.
    pub fn error_for_left(&self, members: &[Id], id: Id) -> crate::Error {
        crate::Error::left(members, id, self.peers.get(&id).and_then(|peer| peer.dial_error.as_deref()))
    }

    pub fn linked(&self) -> Vec<Id> {
        self.peers.iter().filter(|(_, peer)| !peer.links.is_empty()).map(|(id, _)| *id).collect()
    }

    pub fn want(&mut self, id: Id, is_urgent: bool) {
        let peer = self.peer(id);
        if peer.links.is_empty() && !peer.is_gone && peer.urgency < Some(is_urgent) {
            peer.urgency = Some(is_urgent);
            self.wanted.push((id, is_urgent));
        }
    }

    /// Sends `greeting` first. Returns whether the link was taken.
    pub fn attach(&mut self, id: Id, connection: &Arc<Connection>, greeting: &Notice) -> bool {
        let peer = self.peers.entry(id).or_default();
        // A new connection has room for it. Unlike `try_send`, this goes even if the progress thread has the lock.
        let greeting = Box::new(borsh::to_vec(greeting).unwrap_or_default());
        connection.send(Driver::Task, greeting).map(|sending| step(&sending)).ok();
        tidy(connection);
        if peer.is_gone || peer.links_made == MOST_LINKS {
            connection.close_quietly();
            return false;
        }
        let link = Link {
            reading: None,
            notice: Vec::with_capacity(PART),
            connection: connection.clone(),
            has_spoken: false,
        };
        peer.links.insert(peer.links_made, link);
        self.watches.insert(token(id, peer.links_made), connection);
        self.watches.inbox.post(token(id, peer.links_made));
        peer.links_made += 1;
        peer.shut_down_if_mute();
        true
    }

    /// For a link that has ended, which is no sign of a death.
    pub fn on_end(&mut self, id: Id, number: u64, ending: &Error) {
        self.detach(id, number, ending);
        let peer = self.peer(id);
        peer.shut_down_if_mute();
        if peer.links.is_empty() {
            self.unlinked.push(id);
        }
    }

    fn detach(&mut self, id: Id, number: u64, ending: &Error) {
        let peer = self.peers.entry(id).or_default();
        if number == 0 {
            peer.writing = None;
        }
        if let Some(Link { reading, connection, .. }) = peer.links.remove(&number) {
            drop(reading);
            self.watches.remove(token(id, number));
            if matches!(ending, Error::Lost(_)) { connection.abort() } else { connection.close_quietly() }
        }
    }

    /// Sends the rest of a body elsewhere. With no place for it, the link fails.
    pub fn redirect(&mut self, id: Id, request: u64, landing: Option<Landing>) {
        let Some(link) = self.peer(id).reading(request) else { return };
        link.reading = None;
        if landing.is_none_or(|landing| link.aim(landing).is_err()) {
            link.connection.abort();
        }
        (0..MOST_LINKS).for_each(|number| self.watches.inbox.post(token(id, number)));
    }

    /// Ends all the links to a peer, and makes no more.
    pub fn forget(&mut self, id: Id, ending: &Error) {
        (0..MOST_LINKS).for_each(|number| self.detach(id, number, ending));
        let peer = self.peer(id);
        (peer.is_gone, peer.queue) = (true, VecDeque::new());
    }

    pub fn push(&mut self, id: Id, item: Item) {
        let peer = self.peers.entry(id).or_default();
        if !peer.is_gone {
            if peer.is_flushed() {
                self.watches.inbox.post(token(id, 0));
            }
            peer.queue.push_back(item);
        }
    }

    /// The member is dialled if need be, but not at once: it may be about to dial us.
    pub fn tell_with(&mut self, id: Id, notice: &Notice, payload: &[u8]) {
        let (mut bytes, peer) = (borsh::to_vec(notice).unwrap_or_default(), self.peer(id));
        if !(peer.is_flushed()
            && peer.links.get(&0).is_some_and(|link| link.connection.try_send(&[&bytes, payload])))
        {
            bytes.extend_from_slice(payload);
            self.push(id, Item::Bytes(bytes));
            self.want(id, false);
        }
    }

    pub fn tell(&mut self, id: Id, notice: &Notice) {
        self.tell_with(id, notice, &[]);
    }
}
