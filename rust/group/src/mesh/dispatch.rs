//! Moving one link, and acting on each notice that it brings.

use borsh::BorshDeserialize;
use burstwire_core::Error as CoreError;
use burstwire_core::wake::wait::Step;

use super::links::Read;
use super::mail::Violation;
use super::notice::{Channel, Notice};
use super::state::State;
use crate::Id;
use crate::call::{Numbered, Signature};
use crate::fault::Cause;

/// The most messages that one link moves before the others get their turn.
const BURST: usize = 64;

impl State {
    /// Compares a member's call with ours of the same number, if we have made that.
    fn compare(&mut self, other: Id, context: u64, theirs: Option<Numbered>) {
        if let Some(theirs) = theirs
            && let Some(signature) =
                self.groups.get(&context).and_then(|entry| entry.group.signature(theirs.number))
            && !signature.matches(theirs.signature)
        {
            self.raise(
                context,
                theirs.number,
                Cause::Mismatch { ours: Numbered { signature, ..theirs }, other, theirs },
            );
        }
    }

    /// The sender may be out of step because it has made a call that we refused, so it is shown those.
    fn on_waiting(&mut self, from: Id, context: u64, call: Option<Numbered>) {
        self.compare(from, context, call);
        if let Some(call) = call.filter(|call| call.signature != Signature::REFUSED)
            && let Some(entry) = self.groups.get(&context)
            && self.mail.links.peer(from).is_flushed()
        {
            for refused in entry.group.refused_before(call.number) {
                self.mail.links.tell(from, &Notice::Waiting { context, call: Some(refused) });
            }
        }
    }

    fn on_letter(
        &mut self,
        from: Id,
        context: u64,
        channel: Channel,
        offer: Option<(u64, u64)>,
        payload: &[u8],
    ) -> Result<(), Violation> {
        self.compare(from, context, channel.call());
        let is_wanted = match self.groups.get(&context) {
            Some(entry) => channel.call().is_some() || !entry.group.is_closed(),
            None => !self.closed.entries.contains_key(&context),
        };
        self.mail.arrive(from, (context, channel), offer, payload, is_wanted)
    }

    fn on_notice(&mut self, from: Id, link: u64, mut bytes: &[u8]) -> Result<(), Violation> {
        match Notice::deserialize(&mut bytes).map_err(|_| "a notice cannot be read")? {
            Notice::Eager { context, channel } => self.on_letter(from, context, channel, None, bytes)?,
            Notice::Offer { context, channel, request, len } => {
                self.on_letter(from, context, channel, Some((request, len)), &[])?
            }
            Notice::Accept { request } => self.mail.on_accept(from, request),
            Notice::Refuse { request } => {
                if self.mail.standing(from, request).is_some() {
                    self.mail.fail(request, from);
                }
            }
            Notice::Withdraw { request } => self.mail.on_withdraw(from, request)?,
            Notice::Body { request } => {
                if self.mail.links.peer(from).reading(request).is_some() {
                    return Err("it has sent a body twice");
                }
                let landing = self.mail.landing(from, request)?;
                self.mail.links.peer(from).links.get_mut(&link).map(|link| link.aim(landing));
            }
            Notice::Credit { bytes } => self.mail.on_credit(from, bytes),
            Notice::Waiting { context, .. } if self.closed.entries.contains_key(&context) => {
                self.mail.links.tell(from, &Notice::Closed { context });
            }
            Notice::Waiting { context, call } => self.on_waiting(from, context, call),
            Notice::Closed { context } => {
                self.has_news |= self.groups.get_mut(&context).is_some_and(|entry| entry.left.insert(from));
            }
            Notice::Dead { members } => {
                for id in members.into_iter().filter(|&id| (id as usize) < self.size).collect::<Vec<_>>() {
                    if !self.dead.contains_key(&id) {
                        self.on_death(id, "another rank has seen it die or fall silent", &CoreError::CLOSED);
                    }
                }
            }
            Notice::Fault { context, mut fault } => {
                fault.present.retain(|&id| (id as usize) < self.size);
                self.on_fault(context, fault);
            }
            Notice::Vote { context } => self.on_vote(from, context, true),
            Notice::Ask { context } => self.on_vote(from, context, false),
            Notice::Decide { context, members } => self.on_decision(context, members),
            Notice::Abstain { context } => self.on_abstention(from, context),
        }
        Ok(())
    }

    /// Moves what a link can. Returns whether it has more to do.
    pub(super) fn step(&mut self, id: Id, number: u64, buffer: &mut Vec<u8>) -> bool {
        let mut has_more = true;
        for _ in 0..BURST {
            match self.mail.links.peer(id).write() {
                Step::Done(body) => body.into_iter().for_each(|request| self.mail.on_sent(request)),
                step => {
                    has_more = step != Step::Blocked;
                    break;
                }
            }
        }
        self.has_news |= self.is_closing();
        for _ in 0..BURST {
            let peer = self.mail.links.peer(id);
            let is_flooded = peer.is_flooded();
            let Some(link) = peer.links.get_mut(&number) else { return false };
            let had_spoken = link.has_spoken;
            let handled = match link.read() {
                _ if is_flooded => Err("it does not read"),
                Ok(Step::Blocked) => return has_more,
                Ok(Step::Moved(_) | Step::Committed) => return true,
                Ok(Step::Done(Read::Body { request, len })) => self.mail.on_body(id, request, len),
                Ok(Step::Done(Read::Notice(bytes))) => {
                    bytes.clone_into(buffer);
                    link.has_spoken = true;
                    if number == 0 && !had_spoken {
                        (peer.is_reached, self.has_news) = (true, true);
                    }
                    self.on_notice(id, number, buffer)
                }
                Err(CoreError::TooSmall { .. }) => Err("a message is too long"),
                Err(error) => {
                    self.on_end(id, number, had_spoken, &error);
                    return false;
                }
            };
            if let Err(what) = handled {
                let why = format!("it broke the protocol: {what}");
                self.on_death(id, &why, &CoreError::lost(&why));
            }
        }
        true
    }

    fn on_end(&mut self, id: Id, number: u64, had_spoken: bool, error: &CoreError) {
        match error {
            CoreError::Lost(why) if had_spoken => self.on_death(id, why, error),
            CoreError::Lost(_) | CoreError::Ended => self.mail.links.on_end(id, number, error),
            _ => self.halt(error.clone().into()),
        }
    }
}
