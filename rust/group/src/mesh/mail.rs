//! Matching sends with receives, by group, channel and sender.
//!
//! Links are always read, so no message waits behind one that nobody has asked for. Short messages go at once, within a
//! credit. Any other is offered, and its bytes follow straight into the buffer of the receive that accepts it.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use burstwire_core::Error as CoreError;
use burstwire_core::buffer::ReceiveBuffer;
use burstwire_core::sys::copy::copy;

use super::closing::Sent;
use super::links::{Item, Landing, Links};
use super::notice::{Channel, Notice};
use crate::call::Kind;
use crate::error::{name, ranks};
use crate::fault::Cause;
use crate::task::Slot;
use crate::{Error, Id, Outcome, Span};

const MOST_EAGER: usize = 63 << 10;
/// How much of one peer's eager messages a member holds, with a charge for each.
const CREDIT: u64 = 4 << 20;
const CHARGE: u64 = 128;
/// How many of one peer's offers a member holds.
const MOST_OFFERS: usize = 1 << 16;

/// What a peer has done that the protocol forbids.
pub type Violation = &'static str;

/// The group, whether the channel is a collective's, and its tag or number.
type Key = (u64, bool, u64);

fn key(context: u64, channel: Channel) -> Key {
    match channel {
        Channel::Tag(tag) => (context, false, tag as u64),
        Channel::Call(call) => (context, true, call.number),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Offered,
    Sending,
    Posted,
    /// A receive that has accepted an offer of this member.
    Receiving(Id, u64),
}

/// A send or a receive that is not over.
pub struct Request {
    pub context: u64,
    pub members: Arc<[Id]>,
    pub channel: Channel,
    /// `None` receives from any member.
    pub peer: Option<Id>,
    pub span: Span,
    pub slot: Arc<Slot>,
    pub stage: Stage,
    pub began_at: u64,
}

impl Request {
    pub fn is_send(&self) -> bool {
        matches!(self.stage, Stage::Offered | Stage::Sending)
    }
}

/// A message that has arrived, or been offered.
struct Letter {
    from: Id,
    channel: Channel,
    len: usize,
    /// Its sender's request, while its bytes have yet to come.
    offer: Option<u64>,
    is_accepted: bool,
    receive: Option<u64>,
    /// Its bytes, or room for them if the receive that accepted it has been cancelled.
    bytes: Vec<u8>,
    /// What it has cost of its sender's credit.
    cost: u64,
}

/// Both are in order of arrival.
#[derive(Default)]
struct Tray {
    letters: VecDeque<Letter>,
    receives: VecDeque<u64>,
}

#[derive(Default)]
struct Account {
    /// The credit that we have used, that the peer has used, and that we have yet to give back.
    spent: u64,
    held: u64,
    owed: u64,
    offers_made: usize,
    /// Where its offers lie, by its requests.
    offers: BTreeMap<u64, Key>,
}

pub struct Mail {
    pub links: Links,
    pub requests: BTreeMap<u64, Request>,
    trays: BTreeMap<Key, Tray>,
    accounts: BTreeMap<Id, Account>,
    last_request: u64,
    /// By the context of an open group.
    pub sent: BTreeMap<u64, Sent>,
    /// Found in the messages of collectives, with the group and the call's number. Those requests stay open.
    pub faults: Vec<(u64, u64, Cause)>,
    /// A request has ended since this was last cleared.
    pub has_finished: bool,
}

impl Mail {
    pub fn new(links: Links) -> Self {
        let (requests, trays, accounts, last_request, sent, faults, has_finished) = Default::default();
        Self { links, requests, trays, accounts, last_request, sent, faults, has_finished }
    }

    fn account(&mut self, id: Id) -> &mut Account {
        self.accounts.entry(id).or_default()
    }

    /// For a request that nothing refers to any more.
    fn finish(&mut self, number: u64, result: crate::Result<Outcome>) {
        let Some(request) = self.requests.remove(&number) else { return };
        request.slot.finish(result);
        if let Some(peer) = request.peer.filter(|_| request.is_send()) {
            self.account(peer).offers_made -= 1;
            self.on_send_done(request.context, request.channel, peer, &request.slot);
        }
        self.has_finished = true;
    }

    pub fn on_send_done(&mut self, context: u64, channel: Channel, to: Id, slot: &Arc<Slot>) {
        if channel.call().is_none() {
            self.sent.entry(context).or_default().note(to, slot);
        }
    }

    /// Returns the number of the request, whose stage is `Offered` or `Posted`.
    pub fn post(&mut self, request: Request) -> u64 {
        self.last_request += 1;
        let (number, Request { context, channel, span, .. }) = (self.last_request, &request);
        let (context, channel, span) = (*context, *channel, *span);
        let Some(to) = request.peer.filter(|_| request.is_send()) else {
            self.requests.insert(number, request);
            self.trays.entry(key(context, channel)).or_default().receives.push_back(number);
            self.find_letter(number);
            return number;
        };
        let (cost, account) = (span.len() as u64 + CHARGE, self.account(to));
        if span.len() <= MOST_EAGER && account.spent + cost <= CREDIT {
            account.spent += cost;
            self.links.tell_with(to, &Notice::Eager { context, channel }, span.bytes());
            self.links.peer(to).was_sent_eagerly = true;
            request.slot.finish(Ok(Outcome::Nothing));
            self.on_send_done(context, channel, to, &request.slot);
        } else if account.offers_made == MOST_OFFERS {
            match channel.call() {
                Some(call) => self.faults.push((
                    context,
                    call.number,
                    Cause::Failed("too many sends are waiting".into()),
                )),
                None => request
                    .slot
                    .finish(Err(CoreError::Invalid("65536 sends to that rank are waiting already").into())),
            }
        } else {
            account.offers_made += 1;
            self.requests.insert(number, request);
            self.links.tell(to, &Notice::Offer { context, channel, request: number, len: span.len() as u64 });
        }
        number
    }

    fn find_letter(&mut self, receive: u64) {
        let request = &self.requests[&receive];
        let key = key(request.context, request.channel);
        let is_wanted =
            |letter: &Letter| letter.receive.is_none() && request.peer.is_none_or(|peer| peer == letter.from);
        if let Some(index) = self.trays[&key].letters.iter().position(is_wanted) {
            self.pair(key, index, receive);
        }
    }

    fn find_receive(&mut self, key: Key, mut is_letter: impl FnMut(&Letter) -> bool) {
        // A receive that is too small ends, and leaves the letter to the next.
        while let Some(tray) = self.trays.get(&key) {
            let Some(index) = tray.letters.iter().rposition(&mut is_letter) else { return };
            let letter = &tray.letters[index];
            let is_wanting = |request: &Request| {
                request.stage == Stage::Posted && request.peer.is_none_or(|peer| peer == letter.from)
            };
            let receive = tray.receives.iter().copied().find(|number| is_wanting(&self.requests[number]));
            if receive.is_none_or(|receive| self.pair(key, index, receive)) {
                return;
            }
        }
    }

    /// Returns `false` if the receive has failed instead.
    fn pair(&mut self, key: Key, index: usize, receive: u64) -> bool {
        let (Some(tray), Some(request)) = (self.trays.get_mut(&key), self.requests.get_mut(&receive)) else {
            return true;
        };
        let (letter, offered) = (&mut tray.letters[index], request.span.len());
        if let Some((mut ours, mut theirs)) = request.channel.call().zip(letter.channel.call())
            && (!ours.signature.matches(theirs.signature) || letter.len != offered)
        {
            if [ours, theirs].iter().all(|call| call.signature.kind == Kind::AllToAll) {
                (ours, theirs) = (ours.with_len(offered), theirs.with_len(letter.len));
            }
            self.faults.push((
                request.context,
                ours.number,
                Cause::Mismatch { ours, other: letter.from, theirs },
            ));
            return true;
        }
        if letter.len > offered {
            let error = CoreError::TooSmall { needed: letter.len, offered };
            self.cancel(receive, error.into());
            return false;
        }
        letter.receive = Some(receive);
        match letter.offer {
            None => self.deliver(key, index),
            Some(offer) => {
                request.stage = Stage::Receiving(letter.from, offer);
                if !std::mem::replace(&mut letter.is_accepted, true) {
                    self.links.tell(letter.from, &Notice::Accept { request: offer });
                }
            }
        }
        true
    }

    /// Takes a letter out, and settles its sender's account.
    fn remove_letter(&mut self, key: Key, index: usize) -> Option<Letter> {
        let letter = self.trays.get_mut(&key)?.letters.remove(index)?;
        let account = self.accounts.entry(letter.from).or_default();
        letter.offer.map(|offer| account.offers.remove(&offer));
        account.owed += letter.cost;
        if account.owed >= CREDIT / 4 {
            account.held -= account.owed;
            self.links.tell(letter.from, &Notice::Credit { bytes: std::mem::take(&mut account.owed) });
        }
        self.tidy(key, None);
        Some(letter)
    }

    fn tidy(&mut self, key: Key, without: Option<u64>) {
        let Some(tray) = self.trays.get_mut(&key) else { return };
        without
            .and_then(|without| tray.receives.iter().position(|&other| other == without))
            .map(|index| tray.receives.remove(index));
        if tray.letters.is_empty() && tray.receives.is_empty() {
            self.trays.remove(&key);
        }
    }

    /// Ends the receive of a letter whose bytes have all come: to its own memory, or else to the receive's.
    fn deliver(&mut self, key: Key, index: usize) {
        let Some(Letter { from, len, receive: Some(receive), bytes, .. }) = self.remove_letter(key, index)
        else {
            return;
        };
        let request = &self.requests[&receive];
        copy(&bytes, request.span.part(0, bytes.len()).space());
        let rank = if key.1 { 0 } else { request.members.iter().position(|&id| id == from).unwrap_or(0) };
        self.tidy(key, Some(receive));
        self.finish(receive, Ok(Outcome::Received { len, rank }));
    }

    /// Takes in an eager message, or an `offer` of a request and a length. One that is not `is_wanted` is turned away.
    pub fn arrive(
        &mut self,
        from: Id,
        (context, channel): (u64, Channel),
        offer: Option<(u64, u64)>,
        payload: &[u8],
        is_wanted: bool,
    ) -> Result<(), Violation> {
        let (key, account) = (key(context, channel), self.account(from));
        let cost = if offer.is_none() { payload.len() as u64 + CHARGE } else { 0 };
        account.held += cost;
        if account.held > CREDIT || account.offers.len() > 2 * MOST_OFFERS {
            return Err("it has sent more than it may");
        }
        if offer.is_some_and(|(request, _)| account.offers.insert(request, key).is_some()) {
            return Err("it has made an offer twice");
        }
        let (len, offer) =
            (offer.map_or(payload.len(), |(_, len)| len as usize), offer.map(|(request, _)| request));
        let bytes = if offer.is_none() { payload.into() } else { Vec::new() };
        let letters = &mut self.trays.entry(key).or_default().letters;
        letters.push_back(Letter {
            from,
            channel,
            len,
            offer,
            is_accepted: false,
            receive: None,
            bytes,
            cost,
        });
        let last = letters.len() - 1;
        if is_wanted {
            self.find_receive(key, |_| true);
        } else {
            self.turn_away(key, last);
        }
        Ok(())
    }

    /// An offer that was accepted stays until its body has come.
    fn turn_away(&mut self, key: Key, index: usize) {
        let letter = &self.trays[&key].letters[index];
        if !(letter.offer.is_some() && letter.is_accepted)
            && let Some(Letter { from, offer: Some(request), .. }) = self.remove_letter(key, index)
        {
            self.links.tell(from, &Notice::Refuse { request });
        }
    }

    /// Drops what has come for a group: with a tag, or also for its `collectives`.
    pub fn turn_all_away(&mut self, context: u64, collectives: bool) {
        let trays = self.trays.range((context, false, 0)..=(context, collectives, u64::MAX));
        for (key, count) in trays.map(|(key, tray)| (*key, tray.letters.len())).collect::<Vec<_>>() {
            (0..count).rev().for_each(|index| self.turn_away(key, index));
        }
    }

    fn offered(&self, from: Id, offer: u64) -> Option<(Key, usize)> {
        let key = *self.accounts.get(&from)?.offers.get(&offer)?;
        Some((
            key,
            self.trays[&key]
                .letters
                .iter()
                .position(|letter| letter.from == from && letter.offer == Some(offer))?,
        ))
    }

    pub fn on_credit(&mut self, from: Id, bytes: u64) {
        let account = self.account(from);
        account.spent = account.spent.saturating_sub(bytes);
    }

    /// Our offer to that peer, if it still stands.
    pub fn standing(&mut self, to: Id, number: u64) -> Option<&mut Request> {
        self.requests
            .get_mut(&number)
            .filter(|request| request.stage == Stage::Offered && request.peer == Some(to))
    }

    pub fn on_accept(&mut self, from: Id, number: u64) {
        let Some(request) = self.standing(from, number) else { return };
        request.stage = Stage::Sending;
        let span = request.span;
        self.links.tell(from, &Notice::Body { request: number });
        self.links.push(from, Item::Body { request: number, span });
        // An empty body says nothing of a withdrawal, so it is too late for one.
        if span.len() == 0 {
            self.on_sent(number);
        }
    }

    pub fn on_sent(&mut self, number: u64) {
        self.finish(number, Ok(Outcome::Nothing));
    }

    pub fn on_withdraw(&mut self, from: Id, offer: u64) -> Result<(), Violation> {
        if self.links.peer(from).reading(offer).is_some() {
            return Err("it has withdrawn a message in the middle of its body");
        }
        let letter = self.offered(from, offer).and_then(|(key, index)| self.remove_letter(key, index));
        if let Some(receive) = letter.and_then(|letter| letter.receive) {
            self.requests.entry(receive).and_modify(|request| request.stage = Stage::Posted);
            self.find_letter(receive);
        }
        Ok(())
    }

    /// Where the body of an offer is to go.
    pub fn landing(&mut self, from: Id, offer: u64) -> Result<Landing, Violation> {
        let letter = self
            .offered(from, offer)
            .and_then(|(key, index)| self.trays.get_mut(&key)?.letters.get_mut(index));
        let letter =
            letter.filter(|letter| letter.is_accepted).ok_or("it has sent a body that was not asked for")?;
        let span = match letter.receive {
            Some(receive) => self.requests[&receive].span.part(0, letter.len),
            None => {
                letter
                    .bytes
                    .try_reserve_exact(letter.len)
                    .map_err(|_| "there is no memory to keep its message")?;
                letter.bytes.resize(letter.len, 0);
                // SAFETY: the letter stays, with its vector as it is, until the body is over or the link has ended.
                unsafe { Span::new(&raw mut letter.bytes[..]) }
            }
        };
        Ok(Landing { span, request: Some(offer) })
    }

    pub fn on_body(&mut self, from: Id, offer: u64, len: usize) -> Result<(), Violation> {
        let (key, index) = self.offered(from, offer).ok_or("it has sent a body twice")?;
        let letter = &mut self.trays.entry(key).or_default().letters[index];
        if len != letter.len {
            return if len == 0 {
                self.on_withdraw(from, offer)
            } else {
                Err("a body is not as long as its offer")
            };
        }
        letter.offer = None;
        let has_receive = letter.receive.is_some();
        self.account(from).offers.remove(&offer);
        if has_receive {
            self.deliver(key, index);
        }
        Ok(())
    }

    /// The error of a wait for this request that has ended in `cause`. A timeout says who was awaited.
    pub fn explain(&self, number: u64, cause: CoreError) -> Error {
        match self.requests.get(&number) {
            Some(request @ Request { channel: Channel::Tag(tag), peer, members, .. })
                if cause == CoreError::Timeout =>
            {
                let whom = peer.map_or("any rank".into(), |peer| name(&ranks(members, |id| id == peer)));
                let what = if request.is_send() { "to receive" } else { "to send" };
                Error::Timeout(format!("timed out waiting for {whom} {what} a message with tag {tag}"))
            }
            _ => cause.into(),
        }
    }

    /// Ends a request so that a send delivers nothing and a receive loses nothing. Nothing uses its memory afterwards.
    pub fn cancel(&mut self, number: u64, error: Error) {
        let Some(&Request { context, channel, peer, stage, .. }) = self.requests.get(&number) else { return };
        let key = key(context, channel);
        match (stage, peer) {
            (Stage::Offered, Some(to)) => self.links.tell(to, &Notice::Withdraw { request: number }),
            (Stage::Sending, Some(to)) => self.links.peer(to).withdraw_body(number),
            (Stage::Receiving(from, offer), _) => self.release(from, offer),
            _ => {}
        }
        self.tidy(key, Some(number));
        self.finish(number, Err(error));
        if let Stage::Receiving(from, offer) = stage {
            self.find_receive(key, |letter| letter.from == from && letter.offer == Some(offer));
        }
    }

    /// Takes its receive from an accepted offer. A body that has begun goes on into the letter's own memory.
    fn release(&mut self, from: Id, offer: u64) {
        let Some(letter) = self
            .offered(from, offer)
            .and_then(|(key, index)| self.trays.get_mut(&key)?.letters.get_mut(index))
        else {
            return;
        };
        letter.receive = None;
        if letter.bytes.is_empty() && self.links.peer(from).reading(offer).is_some() {
            let landing = self.landing(from, offer);
            self.links.redirect(from, offer, landing.ok());
        }
    }

    /// Forgets the offers of a member whose links have ended. What has arrived from it can still be received.
    pub fn on_gone(&mut self, id: Id) {
        for offer in self.account(id).offers.keys().rev().copied().collect::<Vec<_>>() {
            self.on_withdraw(id, offer).ok();
        }
    }

    /// Ends a request that needs a member which has left.
    pub fn fail(&mut self, number: u64, id: Id) {
        let Some(request) = self.requests.get(&number) else { return };
        match request.channel.call() {
            Some(call) => self.faults.push((request.context, call.number, Cause::Left(id))),
            None => self.cancel(number, self.links.error_for_left(&request.members, id)),
        }
    }
}
