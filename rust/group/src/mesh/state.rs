//! What the mesh knows: its groups, who has died or left, and which groups are broken.
//!
//! Deaths and faults are gossip. Each is passed on over every link, and a new link starts with all of them. Every member
//! keeps a link to the next living one, so that the survivors stay connected and every death has a witness.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use burstwire_core::Error as CoreError;
use burstwire_core::connection::Connection;
use burstwire_core::sys::time::{Clock, MILLISECOND, NEVER, SECOND};

use super::agreement::Agreement;
use super::closing::Close;
use super::links::Links;
use super::mail::{Mail, Request, Stage};
use super::notice::{Channel, Notice};
use crate::call::Numbered;
use crate::error::ranks;
use crate::fault::{Cause, Fault};
use crate::task::Slot;
use crate::{Error, Group, Id, Span};

/// A call that has waited this long asks the member that it waits for whether that has left, or makes another call.
pub const FIRST_PROBE: u64 = 250 * MILLISECOND;
pub const NEXT_PROBE: u64 = SECOND;
/// After a timeout, the members have this long to say that they had made the call.
const ROLL_CALL: u64 = 250 * MILLISECOND;
/// How many groups' faults, closes and agreements are remembered.
pub const REMEMBERED: usize = 4096;

pub enum Verdict {
    Sound,
    RollCall(u64),
    Broken(Error),
}

pub(super) struct Entry {
    pub group: Arc<Group>,
    /// The members that have said that they have closed it.
    pub left: BTreeSet<Id>,
    /// Its close, once that has begun.
    pub close: Option<Close>,
}

/// A map by context that forgets its oldest entries.
pub(super) struct Recent<T> {
    pub entries: BTreeMap<u64, T>,
    order: VecDeque<u64>,
}

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), order: VecDeque::new() }
    }
}

impl<T> Recent<T> {
    pub fn entry(&mut self, context: u64, make: impl FnOnce() -> T) -> &mut T {
        if !self.entries.contains_key(&context) {
            self.order.push_back(context);
            if self.order.len() > REMEMBERED {
                self.order.pop_front().map(|oldest| self.entries.remove(&oldest));
            }
        }
        self.entries.entry(context).or_insert_with(make)
    }
}

pub struct State {
    pub(super) me: Id,
    pub(super) size: usize,
    clock: Clock,
    pub(crate) mail: Mail,
    pub(super) groups: BTreeMap<u64, Entry>,
    pub(super) closed: Recent<()>,
    /// With what is known of the cause.
    pub(super) dead: BTreeMap<Id, String>,
    /// With the time at which each was first heard of.
    faults: Recent<(Fault, u64)>,
    pub(super) agreements: Recent<Agreement>,
    /// What has yet to be passed on.
    has_new_deaths: bool,
    new_faults: BTreeSet<u64>,
    /// Something has changed for `settle` to act on.
    pub has_news: bool,
    /// When the requests are next looked over.
    pub(super) due: u64,
    /// Why nothing works any more.
    pub(super) halted: Option<Error>,
    /// Every group has been closed, and the links have been asked to confirm what was sent.
    pub(super) is_confirming: bool,
    /// Every group has been closed, and so has every link.
    pub(super) is_over: bool,
    /// The links were ended without waiting for the groups' closes.
    pub(super) is_cut_short: bool,
    /// The losses that no caller was there to hear of.
    pub(super) warnings: Vec<String>,
}

impl State {
    pub(super) fn new(me: Id, size: usize, clock: Clock, links: Links) -> Self {
        let (groups, closed, dead, faults, agreements, has_new_deaths, new_faults, has_news, halted, is_over) =
            Default::default();
        let mail = Mail::new(links);
        Self {
            me,
            size,
            clock,
            mail,
            groups,
            closed,
            dead,
            faults,
            agreements,
            has_new_deaths,
            new_faults,
            has_news,
            due: NEVER,
            halted,
            is_confirming: false,
            is_over,
            is_cut_short: false,
            warnings: Vec::new(),
        }
    }

    pub(super) fn add(&mut self, group: &Arc<Group>) {
        self.groups.insert(group.context, Entry { group: group.clone(), left: BTreeSet::new(), close: None });
        self.has_news = true;
    }

    pub fn is_open(&self, context: u64) -> bool {
        self.groups.contains_key(&context)
    }

    pub fn has_left(&self, context: u64, id: Id) -> bool {
        self.mail.links.is_gone(id) || self.groups.get(&context).is_some_and(|entry| entry.left.contains(&id))
    }

    /// On the call of this number. A tagged message counts as coming after all calls.
    pub fn verdict(&self, group: &Group, number: u64) -> Verdict {
        let dead = if self.dead.is_empty() {
            Vec::new()
        } else {
            ranks(&group.members, |id| self.dead.contains_key(&id))
        };
        let fault = self.faults.entries.get(&group.context).filter(|(fault, _)| number >= fault.number);
        Verdict::Broken(match (&self.halted, dead.first(), fault) {
            (Some(error), ..) => error.clone(),
            (_, _, Some((Fault { cause: Cause::Left(id), .. }, _))) if *id == self.me => {
                if group.is_closed() { Error::CLOSED } else { Error::given_up() }
            }
            (_, Some(&first), _) => Error::lost(dead, &self.dead[&group.members[first]]),
            (_, _, Some((fault, heard_at))) => {
                let is_open =
                    matches!(fault.cause, Cause::Timeout(_)) && fault.present.len() < group.members.len();
                if is_open && self.clock.now() < heard_at + ROLL_CALL {
                    return Verdict::RollCall(heard_at + ROLL_CALL);
                }
                fault.error(&group.members, |id| self.mail.links.error_for_left(&group.members, id))
            }
            _ => return Verdict::Sound,
        })
    }

    /// Breaks a group, unless it is broken already.
    pub fn raise(&mut self, context: u64, number: u64, cause: Cause) {
        self.on_fault(context, Fault { number, finder: self.me, cause, present: BTreeSet::new() });
    }

    pub(super) fn on_fault(&mut self, context: u64, mut heard: Fault) {
        let (is_new, now) = (!self.faults.entries.contains_key(&context), self.clock.now());
        let (fault, _) = self.faults.entry(context, || (heard.clone(), now));
        let before = (fault.number, fault.present.len());
        // Two may cross. All members then fail the calls of both, for the cause that each has heard first.
        if heard.number < fault.number {
            std::mem::swap(fault, &mut heard);
        } else if heard.number == fault.number {
            fault.present.append(&mut heard.present);
        }
        let has_made_call =
            self.groups.get(&context).is_some_and(|entry| entry.group.has_started(fault.number));
        if is_new || before.0 != fault.number {
            fault
                .present
                .extend((has_made_call && matches!(fault.cause, Cause::Timeout(_))).then_some(self.me));
        }
        if is_new || before != (fault.number, fault.present.len()) {
            self.new_faults.insert(context);
            self.has_news = true;
        }
    }

    pub(super) fn on_death(&mut self, id: Id, why: &str, ending: &CoreError) {
        if id == self.me {
            return self.halt(Error::given_up());
        }
        if self.dead.insert(id, why.into()).is_none() {
            self.has_new_deaths = true;
            self.mail.links.peer(id).note_death();
            // If it lives after all, it must not take the end of the link for our death.
            let deaths = self.deaths();
            self.mail.links.tell(id, &deaths);
            self.on_gone(id, ending);
        }
    }

    pub(super) fn on_gone(&mut self, id: Id, ending: &CoreError) {
        self.mail.links.forget(id, ending);
        self.mail.on_gone(id);
        self.has_news = true;
    }

    pub(super) fn halt(&mut self, error: Error) {
        self.halted.get_or_insert(error);
        for id in self.mail.links.peers.keys().copied().collect::<Vec<_>>() {
            self.on_gone(id, &CoreError::CLOSED);
        }
        self.has_news = true;
    }

    fn deaths(&self) -> Notice {
        Notice::Dead { members: self.dead.keys().copied().collect() }
    }

    fn tell_fault(&mut self, id: Id, context: u64) {
        if let Some((fault, _)) = self.faults.entries.get(&context) {
            self.mail.links.tell(id, &Notice::Fault { context, fault: fault.clone() });
        }
    }

    pub(super) fn attach(&mut self, id: Id, connection: &Arc<Connection>) {
        // A greeting says that the link will be read, unless it tells a member that it counts as dead.
        let has_left = self.mail.links.is_gone(id) && !self.dead.contains_key(&id);
        if has_left || self.is_over || self.halted.is_some() || id == self.me || id as usize >= self.size {
            return connection.close_quietly();
        }
        let deaths = self.deaths();
        if self.mail.links.attach(id, connection, &deaths) {
            self.faults
                .entries
                .keys()
                .copied()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|context| self.tell_fault(id, context));
        }
    }

    /// Starts a send to `peer`, or a receive. Returns the number of the request.
    pub fn post(
        &mut self,
        group: &Group,
        peer: Option<Id>,
        is_send: bool,
        channel: Channel,
        span: Span,
        slot: &Arc<Slot>,
    ) -> u64 {
        let (context, is_tagged, began_at) = (group.context, channel.call().is_none(), self.clock.now());
        let is_troubled = group.is_troubled.load(Relaxed);
        let refusal = match self.groups.get(&context) {
            Some(_) if !is_tagged => None,
            Some(_) if !group.is_closed() => {
                match (is_send && is_troubled).then(|| self.verdict(group, u64::MAX)) {
                    Some(Verdict::Broken(error)) => Some(error),
                    _ => peer
                        .filter(|&id| is_send && (self.has_left(context, id) || self.mail.links.is_mute(id)))
                        .map(|id| self.mail.links.error_for_left(&group.members, id)),
                }
            }
            _ => Some(Error::CLOSED),
        };
        if let Some(error) = refusal {
            slot.finish(Err(error));
            if let Some(id) = peer.filter(|_| is_send && !group.is_closed()) {
                self.mail.on_send_done(context, channel, id, slot);
            }
            return 0;
        }
        if let (Some(id), Some(call)) =
            (peer.filter(|&id| is_send && is_troubled && self.has_left(context, id)), channel.call())
        {
            self.raise(context, call.number, Cause::Left(id));
            return 0;
        }
        // Both ends of a collective's message want the link, and only the lower one dials at once.
        peer.inspect(|&id| self.mail.links.want(id, if is_tagged { is_send } else { self.me < id }));
        let (members, stage) = (group.members.clone(), if is_send { Stage::Offered } else { Stage::Posted });
        let number = self.mail.post(Request {
            context,
            members,
            channel,
            peer,
            span,
            slot: slot.clone(),
            stage,
            began_at,
        });
        if !slot.is_done() {
            self.due = self.due.min(began_at + FIRST_PROBE);
            self.has_news |= is_troubled || group.members.len() == 1;
        }
        number
    }

    pub fn cancel(&mut self, request: u64, error: Error) {
        self.mail.cancel(request, error);
    }

    pub fn probe(&mut self, id: Id, context: u64, call: Option<Numbered>) {
        if self.mail.links.peer(id).is_flushed() {
            self.mail.links.tell(id, &Notice::Waiting { context, call });
        }
    }

    /// The member that a request waits for. A receive from any waits for the first that has not left.
    fn awaited(&self, request: &Request) -> Option<Id> {
        let is_there = |id: &Id| *id != self.me && !self.has_left(request.context, *id);
        request.peer.or_else(|| request.members.iter().copied().find(is_there))
    }

    pub(super) fn keep_time(&mut self) {
        let now = if self.due == NEVER { return } else { self.clock.now() };
        if now < self.due {
            return;
        }
        let (mut probes, mut is_any_young) = (BTreeMap::new(), false);
        for request in self.mail.requests.values() {
            is_any_young |= now < request.began_at + NEXT_PROBE;
            if let Some(id) = self.awaited(request).filter(|_| now >= request.began_at + FIRST_PROBE) {
                let call = request.channel.call();
                probes.insert((id, request.context, call.is_some()), call);
            }
        }
        probes.into_iter().for_each(|((id, context, _), call)| self.probe(id, context, call));
        self.due = if self.mail.requests.is_empty() {
            NEVER
        } else {
            now + if is_any_young { FIRST_PROBE } else { NEXT_PROBE }
        };
        // A roll call may have ended.
        self.has_news |= !self.faults.entries.is_empty();
    }

    /// Acts on what has changed. Returns whether anything had.
    pub(super) fn settle(&mut self) -> bool {
        self.has_news |= self.mail.has_finished && self.is_closing();
        let has_changed =
            std::mem::take(&mut self.mail.has_finished) || self.has_news || !self.mail.faults.is_empty();
        loop {
            std::mem::take(&mut self.mail.faults)
                .into_iter()
                .for_each(|(context, number, cause)| self.raise(context, number, cause));
            if !std::mem::take(&mut self.has_news) {
                return has_changed;
            }
            self.gossip();
            self.fail_hopeless_requests();
            self.advance_agreements();
            self.finish_closes();
        }
    }

    fn gossip(&mut self) {
        let (deaths, faults) = (
            std::mem::take(&mut self.has_new_deaths).then(|| self.deaths()),
            std::mem::take(&mut self.new_faults),
        );
        for id in if deaths.is_some() || !faults.is_empty() { self.mail.links.linked() } else { Vec::new() } {
            deaths.iter().for_each(|deaths| self.mail.links.tell(id, deaths));
            faults.iter().for_each(|&context| self.tell_fault(id, context));
        }
        let successors = (1..self.size).map(|step| ((self.me as usize + step) % self.size) as Id);
        if let Some(next) = successors.into_iter().find(|&id| !self.mail.links.is_gone(id))
            && self.halted.is_none()
            && !self.groups.is_empty()
        {
            self.mail.links.want(next, false);
        }
        let is_any_gone = self.mail.links.peers.values().any(|peer| peer.is_gone);
        for (context, Entry { group, left, .. }) in &self.groups {
            let has_lost = || is_any_gone && group.members.iter().any(|&id| self.mail.links.is_gone(id));
            if self.halted.is_some()
                || !left.is_empty()
                || self.faults.entries.contains_key(context)
                || has_lost()
            {
                group.alert();
            }
        }
    }

    fn fail_hopeless_requests(&mut self) {
        // The latest go first, so that none is given the letter of one that has just been cancelled.
        for number in self.mail.requests.keys().rev().copied().collect::<Vec<_>>() {
            let Some(request) = self.mail.requests.get(&number) else { continue };
            let Some(Entry { group, .. }) = self.groups.get(&request.context) else { continue };
            let is_tagged = request.channel.call().is_none();
            match (is_tagged && group.is_troubled.load(Relaxed)).then(|| self.verdict(group, u64::MAX)) {
                Some(Verdict::Broken(error)) => self.mail.cancel(number, error),
                _ => match self.awaited(request) {
                    Some(id) if self.has_left(request.context, id) => self.mail.fail(number, id),
                    Some(_) => {}
                    None => {
                        let others = ranks(&request.members, |id| id != self.me);
                        self.mail.cancel(number, Error::lost(others, "no other rank is left in the group"));
                    }
                },
            }
        }
    }
}
