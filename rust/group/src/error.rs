//! Why a call on a group failed.

use crate::Id;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug)]
pub enum Error {
    Lost {
        ranks: Vec<usize>,
        text: String,
    },
    Timeout(String),
    /// A bad argument, or calls that do not match.
    Value(String),
    Core(burstwire_core::Error),
}

impl From<burstwire_core::Error> for Error {
    fn from(error: burstwire_core::Error) -> Self {
        Self::Core(error)
    }
}

impl Error {
    pub(crate) const CLOSED: Self = Self::Core(burstwire_core::Error::Invalid("the group is closed"));

    pub(crate) fn given_up() -> Self {
        let why = "the other ranks have given this one up, since it fell silent or a link to it failed";
        Self::Lost { ranks: Vec::new(), text: why.into() }
    }

    /// `why` follows the names of the ranks.
    pub(crate) fn lost(ranks: Vec<usize>, why: &str) -> Self {
        Self::Lost { text: format!("lost {}: {why}", name(&ranks)), ranks }
    }

    pub(crate) fn left(members: &[Id], id: Id, dial_error: Option<&str>) -> Self {
        let doubt = dial_error.map(|error| format!(", or cannot be reached ({error})")).unwrap_or_default();
        Self::lost(ranks(members, |member| member == id), &format!("it has left the group{doubt}"))
    }
}

/// The ranks of those `members` that are `chosen`.
pub(crate) fn ranks(members: &[Id], chosen: impl Fn(Id) -> bool) -> Vec<usize> {
    (0..members.len()).filter(|&rank| chosen(members[rank])).collect()
}

/// Such as "rank 2" or "ranks 2, 5".
pub(crate) fn name(ranks: &[usize]) -> String {
    const MOST: usize = 32;
    let list: Vec<_> = ranks.iter().take(MOST).map(usize::to_string).collect();
    match ranks.len() {
        0 => "no rank".into(),
        1 => format!("rank {}", list[0]),
        count if count <= MOST => format!("ranks {}", list.join(", ")),
        count => format!("ranks {} and {} more", list.join(", "), count - MOST),
    }
}
