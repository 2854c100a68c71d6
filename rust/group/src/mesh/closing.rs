//! Closing a group, which learns what has become of its messages, and ending the mesh after the last.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use burstwire_core::Error as CoreError;

use super::agreement::Agreement;
use super::mail::Request;
use super::state::{Entry, State};
use crate::error::ranks;
use crate::task::Slot;
use crate::{Error, Group, Id, Outcome, Result};

pub const ABORTED: CoreError = CoreError::Invalid("the group was aborted before its close had finished");
/// How many of a group's failed sends are kept for its close.
const MOST_FAILED: usize = 64;

/// What has become of a group's tagged sends.
#[derive(Default)]
pub struct Sent {
    /// The members to which a send has succeeded.
    to: BTreeSet<Id>,
    /// The sends that have failed for a lost rank. The program may never look at their results.
    failed: Vec<Arc<Slot>>,
}

impl Sent {
    /// For a send to `id` that is done.
    pub fn note(&mut self, id: Id, slot: &Arc<Slot>) {
        match slot.peek() {
            Some(Ok(_)) => drop(self.to.insert(id)),
            Some(Err(Error::Lost { .. })) => {
                self.failed.retain(|slot| !slot.is_cancelled());
                self.failed.extend((self.failed.len() < MOST_FAILED).then(|| slot.clone()));
            }
            _ => {}
        }
    }
}

#[derive(Default)]
pub(super) struct Close {
    waiters: Vec<Arc<Slot>>,
    /// Its calls are over, and the members that were sent a message have been asked to confirm it.
    is_confirming: bool,
}

impl State {
    /// Ends the calls that a thread is blocked in, and the receives. `waiter` is finished once the rest is over.
    /// Without one, a loss becomes a warning.
    pub fn close(&mut self, context: u64, waiter: Option<&Arc<Slot>>) {
        let Some(entry) = self.groups.get_mut(&context) else {
            return waiter.iter().for_each(|slot| slot.finish(Ok(Outcome::Nothing)));
        };
        entry.close.get_or_insert_default().waiters.extend(waiter.cloned());
        let is_ended = |request: &Request| {
            request.context == context && !(request.is_send() && request.slot.is_transfer())
        };
        let requests = self
            .mail
            .requests
            .iter()
            .filter(|(_, request)| is_ended(request) && request.channel.call().is_none());
        for number in requests.map(|(number, _)| *number).rev().collect::<Vec<_>>() {
            self.mail.cancel(number, Error::CLOSED);
        }
        self.mail.turn_all_away(context, false);
        self.has_news = true;
    }

    /// Whether the mesh must be looked over whenever a request ends or a link moves.
    pub(super) fn is_closing(&self) -> bool {
        self.groups.is_empty() || self.groups.values().any(|entry| entry.close.is_some())
    }

    pub(super) fn is_in_use(&self) -> bool {
        !self.groups.is_empty() || self.is_shrinking()
    }

    /// Whether there is a group that needs more than to have its messages confirmed, or whose close has a caller.
    pub(super) fn is_needed(&self) -> bool {
        let is_unattended =
            |close: &Close| close.is_confirming && close.waiters.iter().all(|slot| slot.is_done());
        self.is_shrinking()
            || !self.groups.values().all(|entry| entry.close.as_ref().is_some_and(is_unattended))
    }

    fn is_shrinking(&self) -> bool {
        self.agreements.entries.values().any(Agreement::is_awaited)
    }

    /// For an abort: fails the calls that wait for the group's close.
    pub fn abandon_close(&mut self, context: u64) {
        if let Some(Entry { close: Some(close), .. }) = self.groups.get(&context) {
            close.waiters.iter().for_each(|slot| slot.finish(Err(ABORTED.into())));
        }
    }

    /// Ends every link now, and with them the closes that are under way.
    pub(super) fn cut_short(&mut self) {
        self.is_cut_short |= !self.is_over;
        self.groups
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|context| self.abandon_close(context));
        self.halt(Error::CLOSED);
    }

    pub(super) fn finish_closes(&mut self) {
        let closing = self.groups.iter().filter(|(_, entry)| entry.close.is_some());
        for context in closing.map(|(context, _)| *context).collect::<Vec<_>>() {
            if self.advance_close(context) {
                self.finish_close(context);
            }
        }
        if self.is_in_use() || self.is_over {
            return;
        }
        if !std::mem::replace(&mut self.is_confirming, true) {
            self.mail.links.confirm_each(|peer| !peer.links.is_empty() || !peer.is_flushed());
        }
        if self.mail.links.are_flushed() {
            self.halt(Error::CLOSED);
            self.is_over = true;
        }
    }

    /// Returns whether the close has nothing more to wait for.
    fn advance_close(&mut self, context: u64) -> bool {
        let Some(Entry { group, close: Some(close), .. }) = self.groups.get_mut(&context) else {
            return false;
        };
        if self.mail.requests.values().any(|request| request.context == context) || !group.retire() {
            return false;
        }
        let Some(Sent { to, .. }) =
            self.mail.sent.get(&context).filter(|_| !group.has_told_loss.load(Relaxed))
        else {
            return true;
        };
        if !std::mem::replace(&mut close.is_confirming, true) {
            to.iter().for_each(|&id| self.mail.links.confirm(id));
        }
        to.iter().all(|&id| self.mail.links.is_settled(id))
    }

    fn finish_close(&mut self, context: u64) {
        let Some(Entry { group, close: Some(close), .. }) = self.groups.remove(&context) else { return };
        self.closed.entry(context, || ());
        self.has_news |= self.agreements.entries.contains_key(&context);
        self.mail.turn_all_away(context, true);
        let sent = self.mail.sent.remove(&context).filter(|_| !group.has_told_loss.load(Relaxed));
        let result = sent.map_or(Ok(Outcome::Nothing), |sent| self.judge(&group, &sent));
        close.waiters.iter().for_each(|slot| slot.finish(result.clone()));
        if let Err(Error::Lost { text, .. }) = result
            && close.waiters.is_empty()
        {
            self.warnings.push(format!("rank {} of {}: {text}", group.rank, group.members.len()));
        }
    }

    fn judge(&self, group: &Group, Sent { to, failed }: &Sent) -> Result<Outcome> {
        let links = &self.mail.links;
        let is_lost = |id| to.contains(&id) && self.dead.contains_key(&id) && !links.has_held_all(id);
        let dead = ranks(&group.members, is_lost);
        match (&self.halted, to.iter().find(|&&id| links.is_owed(id))) {
            (Some(given_up @ Error::Lost { .. }), _) if !to.is_empty() => Err(given_up.clone()),
            _ if !dead.is_empty() => {
                Err(Error::lost(dead, "it may have died before it had all that was sent to it"))
            }
            (_, Some(&id)) => Err(links.error_for_left(&group.members, id)),
            _ => {
                let failure = failed.iter().find(|slot| !slot.is_cancelled());
                failure.and_then(|slot| slot.peek()).unwrap_or(Ok(Outcome::Nothing))
            }
        }
    }
}
