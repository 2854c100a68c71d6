//! What breaks a group, other than a death. The rank that finds it tells all the others.

use std::collections::BTreeSet;

use borsh::{BorshDeserialize, BorshSerialize};

use crate::call::Numbered;
use crate::error::{name, ranks};
use crate::{Error, Id};

#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub enum Cause {
    /// A member that a call needs has closed the group, or cannot be reached.
    Left(Id),
    /// The finder's call, and that of another member.
    Mismatch {
        ours: Numbered,
        other: Id,
        theirs: Numbered,
    },
    Timeout(Numbered),
    /// The finder has had to give its call up.
    Failed(String),
}

#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub struct Fault {
    /// The calls from this number on fail. Earlier ones can still finish at slower ranks.
    pub number: u64,
    pub finder: Id,
    pub cause: Cause,
    /// After a timeout, the members that are known to have made the call.
    pub present: BTreeSet<Id>,
}

impl Fault {
    pub fn error(&self, members: &[Id], error_for_left: impl FnOnce(Id) -> Error) -> Error {
        let named = |id| name(&ranks(members, |member| member == id));
        match &self.cause {
            Cause::Left(id) => error_for_left(*id),
            Cause::Failed(why) => {
                let why: String = why.chars().take(200).flat_map(char::escape_debug).collect();
                Error::lost(
                    ranks(members, |member| member == self.finder),
                    &format!("it gave a collective up: {why}"),
                )
            }
            Cause::Mismatch { ours, other, theirs } => {
                let mut calls = [(self.finder, ours), (*other, theirs)];
                calls.sort_by_key(|(id, _)| *id);
                let [one, other] = calls.map(|(id, call)| {
                    format!("call {} of {} is {}", call.number.saturating_add(1), named(id), call.signature)
                });
                let hint = match ours.number == theirs.number {
                    true => "",
                    false => "; one rank has made a call that the other has not, perhaps one that raised",
                };
                Error::Value(format!("the ranks' calls do not match: {one}, but {other}{hint}"))
            }
            Cause::Timeout(call) => {
                let (missing, kind) =
                    (ranks(members, |id| !self.present.contains(&id)), call.signature.kind.name());
                let why = match missing.is_empty() {
                    true => "all ranks had called it, but it was not over".into(),
                    false => format!("{} had not called it", name(&missing)),
                };
                Error::Timeout(format!("{kind} timed out at {}: {why}", named(self.finder)))
            }
        }
    }
}
