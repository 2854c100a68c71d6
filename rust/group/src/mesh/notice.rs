//! What members say to each other. Each notice is one message in the Borsh format.

use std::collections::BTreeSet;

use borsh::{BorshDeserialize, BorshSerialize};

use crate::Id;
use crate::call::Numbered;
use crate::fault::Fault;

/// What a message is matched by, beside its group and its sender.
#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
pub enum Channel {
    Tag(i64),
    Call(Numbered),
}

impl Channel {
    pub fn call(self) -> Option<Numbered> {
        if let Self::Call(call) = self { Some(call) } else { None }
    }
}

#[derive(BorshSerialize, BorshDeserialize)]
pub enum Notice {
    /// A short message, whose bytes follow in the same one.
    Eager {
        context: u64,
        channel: Channel,
    },
    /// A message whose bytes wait for `Accept`.
    Offer {
        context: u64,
        channel: Channel,
        request: u64,
        len: u64,
    },
    Accept {
        request: u64,
    },
    /// The receiver has closed the group.
    Refuse {
        request: u64,
    },
    Withdraw {
        request: u64,
    },
    /// The next message holds the bytes of an accepted offer. If it is empty, that was withdrawn after all.
    Body {
        request: u64,
    },
    /// The sender of this notice has let go of so much of what was eager.
    Credit {
        bytes: u64,
    },
    /// The sender has been waiting for a while, in this collective or else for a tagged message.
    Waiting {
        context: u64,
        call: Option<Numbered>,
    },
    /// Answers `Waiting`: the sender has closed the group, and has sent all that it will.
    Closed {
        context: u64,
    },
    /// All the deaths that the sender knows of. It is the first notice on every link.
    Dead {
        members: BTreeSet<Id>,
    },
    Fault {
        context: u64,
        fault: Fault,
    },
    /// For `shrink`: a member to its coordinator, the coordinator to those that have not voted, and the result.
    Vote {
        context: u64,
    },
    Ask {
        context: u64,
    },
    Decide {
        context: u64,
        members: BTreeSet<Id>,
    },
    /// Answers `Vote` or `Ask`: the sender has closed the group without shrinking it.
    Abstain {
        context: u64,
    },
}
