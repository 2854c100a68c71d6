//! Why a call on a connection failed. The bindings add the peer's name.

use std::fmt;
use std::sync::Arc;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Error {
    /// The clean end of the stream.
    Ended,
    Lost(Arc<str>),
    BrokenPipe(&'static str),
    Timeout,
    /// The caller's interrupt check asked to stop.
    Interrupted,
    TooLarge {
        size: u64,
        limit: u64,
    },
    TooSmall {
        needed: usize,
        offered: usize,
    },
    /// The caller used an object that cannot take the call.
    Invalid(&'static str),
    /// The next message is not what the call receives, and stays queued. The text follows "the next message".
    Unexpected(&'static str),
    NoMemory(usize),
    /// `flush` or `close` gave up with this many bytes of messages unconfirmed.
    Unconfirmed(Box<Error>, u64),
}

impl Error {
    pub const CLOSED: Self = Self::Invalid("the connection is closed");
    pub const CANCELLED: Self = Self::Invalid("the transfer was cancelled");
    pub const PEER_CLOSED: Self = Self::BrokenPipe("the peer has closed the connection");

    #[cold]
    pub fn lost(reason: impl AsRef<str>) -> Self {
        Self::Lost(reason.as_ref().into())
    }

    #[cold]
    pub(crate) fn protocol(what: &str) -> Self {
        Self::lost(format!("the peer broke the protocol: {what}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ended => f.write_str("the peer has ended its stream"),
            Self::Lost(reason) => f.write_str(reason),
            Self::BrokenPipe(reason) | Self::Invalid(reason) => f.write_str(reason),
            Self::Timeout => f.write_str("timed out"),
            Self::Interrupted => f.write_str("interrupted"),
            Self::TooLarge { size, limit } => {
                write!(f, "a message of {size} bytes is over max_message_size, which is {limit}")
            }
            Self::TooSmall { needed, offered } => {
                write!(f, "the next message has {needed} bytes, but the buffer holds {offered}")
            }
            Self::Unexpected(what) => write!(f, "the next message {what}"),
            Self::NoMemory(size) => write!(f, "no memory for {size} bytes of a message"),
            Self::Unconfirmed(cause, bytes) => write!(f, "{cause}; {bytes} bytes are unconfirmed"),
        }
    }
}

impl std::error::Error for Error {}
