//! Errors, each with a message that is fit to show to a user.

use std::{fmt, io};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// There is no library, no device or no usable port.
    Unavailable,
    /// An argument is out of range, or beyond what the device can do.
    Invalid,
    /// `RLIMIT_MEMLOCK` is too low.
    Memlock,
    /// A work queue has no free slot until completions are polled.
    QueueFull,
    /// Anything else, with its `errno`.
    Os(i32),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// `action` completes "cannot ...".
    #[cold]
    pub(crate) fn os(action: impl fmt::Display, code: i32) -> Self {
        // Some providers return the kernel's negative codes.
        let code = code.saturating_abs();
        Self::new(
            ErrorKind::Os(code),
            format_args!("cannot {action}: {}", io::Error::from_raw_os_error(code)),
        )
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// A batch that was posted in part. The first `posted` requests stand, and the rest are forgotten.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PostError {
    pub posted: usize,
    pub error: Error,
}

impl fmt::Display for PostError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (after {} of the batch)", self.error, self.posted)
    }
}

impl std::error::Error for PostError {}

pub(crate) fn errno() -> i32 {
    io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

/// For the calls that return their error code, and leave `errno` meaningless.
pub(crate) fn check(code: i32, action: impl fmt::Display) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Error::os(action, code)) }
}

/// Returns an `Invalid` error with the message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(crate::Error::new(crate::ErrorKind::Invalid, format_args!($($message)+)));
        }
    };
}
pub(crate) use ensure;
