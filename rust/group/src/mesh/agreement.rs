//! `shrink`: how the survivors agree on who they are, whoever dies meanwhile.
//!
//! The lowest member that is not known to be gone is the coordinator. Each other member votes there, which says that it
//! has no decision and will hear no lower member any more. Once all living members have voted, the coordinator decides.
//! A member that has a decision gives that in place of a vote, so a later coordinator adopts what any survivor holds.

use std::collections::BTreeSet;
use std::sync::Arc;

use burstwire_core::Error as CoreError;

use super::notice::Notice;
use super::state::State;
use crate::error::{name, ranks};
use crate::task::Slot;
use crate::{Error, Group, Id, Outcome};

/// This member's own part, from its call until the decision.
struct Part {
    old: Arc<Group>,
    slot: Arc<Slot>,
    /// The coordinator that it has last turned to, which may be itself.
    coordinator: Option<Id>,
}

#[derive(Default)]
pub struct Agreement {
    part: Option<Part>,
    voters: BTreeSet<Id>,
    /// Those that take themselves for the coordinator. They may be unable to reach the real one.
    askers: BTreeSet<Id>,
    /// Those that have closed the group without shrinking it. For the agreement they are gone.
    abstainers: BTreeSet<Id>,
    decision: Option<BTreeSet<Id>>,
}

impl Agreement {
    pub fn is_awaited(&self) -> bool {
        self.part.as_ref().is_some_and(|part| !part.slot.is_done())
    }
}

/// The context of the group that follows. It is a step of SplitMix64, so that no release computes another.
fn next_context(context: u64) -> u64 {
    let mixed = context.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ mixed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ mixed >> 31
}

impl State {
    pub fn shrink(&mut self, old: &Arc<Group>, slot: &Arc<Slot>) {
        let part = Part { old: old.clone(), slot: slot.clone(), coordinator: None };
        self.agreements.entry(old.context, Agreement::default).part = Some(part);
        self.has_news = true;
    }

    /// The caller waits no longer. If the agreement comes about after all, the new group is closed at once.
    pub fn abandon_shrink(&mut self, context: u64, cause: CoreError) {
        let Some(Agreement { part: Some(part), voters, abstainers, .. }) =
            self.agreements.entries.get(&context)
        else {
            return;
        };
        let is_missing = |id| match part.coordinator {
            Some(coordinator) if coordinator != self.me => id == coordinator,
            _ => {
                id != self.me
                    && !voters.contains(&id)
                    && !abstainers.contains(&id)
                    && !self.mail.links.is_gone(id)
            }
        };
        let missing = name(&ranks(&part.old.members, is_missing));
        let others = if part.coordinator == Some(self.me) { "" } else { ", or for a rank that it waits for" };
        let timeout = Error::Timeout(format!("shrink timed out waiting for {missing}{others}"));
        part.slot.finish(Err(if cause == CoreError::Timeout { timeout } else { cause.into() }));
        self.has_news = true;
    }

    pub(super) fn on_vote(&mut self, from: Id, context: u64, is_vote: bool) {
        let agreement = self.agreements.entry(context, Agreement::default);
        match agreement.decision.clone() {
            Some(members) => self.mail.links.tell(from, &Notice::Decide { context, members }),
            None if is_vote => self.has_news |= agreement.voters.insert(from),
            None => self.has_news |= agreement.askers.insert(from),
        }
    }

    pub(super) fn on_abstention(&mut self, from: Id, context: u64) {
        let agreement = self.agreements.entries.get_mut(&context);
        self.has_news |= agreement.is_some_and(|agreement| agreement.abstainers.insert(from));
    }

    pub(super) fn on_decision(&mut self, context: u64, members: BTreeSet<Id>) {
        let Some(agreement) = self.agreements.entries.get_mut(&context) else { return };
        let Some(Part { old, slot, .. }) = agreement.part.take() else { return };
        for id in &std::mem::take(&mut agreement.voters) | &std::mem::take(&mut agreement.askers) {
            self.mail.links.tell(id, &Notice::Decide { context, members: members.clone() });
        }
        let survivors = old.members.iter().copied().filter(|id| members.contains(id)).collect();
        agreement.decision = Some(members);
        self.has_news = true;
        match Group::new(&old.mesh, next_context(context), survivors) {
            Some(group) if slot.is_done() => *self.closed.entry(group.context, || ()) = (),
            Some(group) => {
                self.add(&group);
                slot.finish(Ok(Outcome::Shrunk(group)));
            }
            None => slot.finish(Err(Error::Lost {
                ranks: vec![old.rank],
                text: "the others have gone on without this rank".into(),
            })),
        }
    }

    pub(super) fn advance_agreements(&mut self) {
        let (me, links, mut decisions) = (self.me, &mut self.mail.links, Vec::new());
        for (&context, Agreement { part, voters, askers, abstainers, .. }) in &mut self.agreements.entries {
            if let Some(error) = &self.halted {
                part.take().inspect(|part| part.slot.finish(Err(error.clone())));
            }
            let Some(Part { old, coordinator, .. }) = part else {
                if self.closed.entries.contains_key(&context) {
                    let waiting = std::mem::take(voters).into_iter().chain(std::mem::take(askers));
                    waiting.for_each(|id| links.tell(id, &Notice::Abstain { context }));
                }
                continue;
            };
            let is_there = |id: &Id| !links.is_gone(*id) && !abstainers.contains(id);
            let living: BTreeSet<_> = old.members.iter().copied().filter(is_there).collect();
            let lowest = living.first().copied().unwrap_or(me);
            let silent = || living.iter().copied().filter(|id| *id != me && !voters.contains(id));
            match (coordinator.replace(lowest) == Some(lowest), lowest == me) {
                (_, true) if silent().next().is_none() => decisions.push((context, living.clone())),
                (false, true) => silent().for_each(|id| links.tell(id, &Notice::Ask { context })),
                (false, false) => {
                    links.want(lowest, true);
                    links.tell(lowest, &Notice::Vote { context });
                }
                (true, _) => {}
            }
        }
        decisions.into_iter().for_each(|(context, members)| self.on_decision(context, members));
    }
}
