//! What a TCP socket carries: a greeting, and then frames. `docs/internals/wire.md` describes them.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use crate::record::{self, PART};
use crate::transport::protection::{Opener, TAG};
use crate::{Error, Result};

/// It ends as an HTTP request does, so that a web server refuses it at once.
pub const GREETING: &[u8] = b"BURSTWIRE 1\r\n\r\n";
pub const HEADER: usize = 4;
pub const STATUS: usize = 20;
/// What comes before the records of a stream frame.
pub const PREFIX: usize = HEADER + STATUS;
pub const START: usize = HEADER + 8;
pub const HELLO: usize = START + 4;
pub const MAX_CONTROL: usize = 2048;
pub const MAX_RECORDS: usize = PART + record::HEADER as usize;
/// A record this long has a frame of its own, and is worth a copy less at the price of more work in system calls.
pub const LARGE: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A message of the handshake.
    Control = 1,
    /// The receiver's id for the connection, with a tag if that is encrypted. All later frames are `Stream`.
    Start = 2,
    /// A `Status`, and any records.
    Stream = 3,
    /// As `Start`, with a number behind the id. It makes the socket that connection's lane, and no frame follows.
    Lane = 4,
}

pub fn header(kind: Kind, payload: usize) -> [u8; HEADER] {
    ((payload as u32) << 8 | kind as u32).to_le_bytes()
}

/// The kind of a frame and its whole length, if such a frame may come at this point.
#[inline]
pub fn parse_header(header: [u8; HEADER], has_started: bool, is_sealed: bool) -> Result<(Kind, usize)> {
    let len = (u32::from_le_bytes(header) >> 8) as usize;
    let records = len.wrapping_sub(STATUS + if is_sealed { TAG } else { 0 });
    let kind = match (header[0], has_started) {
        (1, false) if len <= MAX_CONTROL => Kind::Control,
        (2, false) if len == 8 || len == 8 + TAG => Kind::Start,
        (4, false) if len == 12 || len == 12 + TAG => Kind::Lane,
        (3, true) if records <= MAX_RECORDS && records.is_multiple_of(8) => Kind::Stream,
        _ => return Err(Error::protocol("a frame has no valid header")),
    };
    Ok((kind, HEADER + len))
}

/// For a frame that names a connection in its first `len` bytes. Whoever has seen a handshake knows the ids, so on an
/// encrypted connection it needs its tag.
pub fn is_genuine(frame: &mut [u8], len: usize, opener: Option<&mut Opener>) -> bool {
    match opener {
        Some(opener) => opener.open(0, frame, len),
        None => frame.len() == len,
    }
}

/// The sender has closed, and reads no more.
pub const STOP: u32 = 1;
pub const STOP_SEEN: u32 = 2;
/// Asks for a frame in return, at once.
pub const PING: u32 = 4;
/// The sender has aborted the connection.
pub const RESET: u32 = 8;

/// What one end says of the stream that it receives.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Status {
    /// Its library holds the stream up to here, and its program has read up to `consumed`.
    pub delivered: u64,
    pub consumed: u64,
    pub flags: u32,
}

impl Status {
    #[inline]
    pub fn encode(self) -> [u8; STATUS] {
        let mut bytes = [0; STATUS];
        bytes[..8].copy_from_slice(&self.delivered.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.consumed.to_le_bytes());
        bytes[16..].copy_from_slice(&self.flags.to_le_bytes());
        bytes
    }

    /// Reads the status of a stream frame that has at least its prefix.
    #[inline]
    pub fn of(frame: &[u8]) -> Self {
        let word = |at: usize| u64::from_le_bytes(frame[at..at + 8].try_into().expect("it is 8 bytes"));
        Self { delivered: word(HEADER), consumed: word(HEADER + 8), flags: (word(PREFIX - 8) >> 32) as u32 }
    }
}

/// A status that only the holder of the inbound lock changes, and that anybody may read.
#[derive(Default)]
pub struct SharedStatus {
    pub delivered: AtomicU64,
    pub consumed: AtomicU64,
    flags: AtomicU32,
}

impl SharedStatus {
    /// The order of the loads keeps `consumed` at or below `delivered`, and that final once `STOP` is set.
    #[inline]
    pub fn load(&self) -> Status {
        let (flags, consumed) = (self.flags.load(Acquire), self.consumed.load(Acquire));
        Status { delivered: self.delivered.load(Acquire), consumed, flags }
    }

    #[inline]
    pub fn has(&self, flag: u32) -> bool {
        self.flags.load(Acquire) & flag != 0
    }

    pub fn raise(&self, flags: u32) {
        self.flags.store(self.flags.load(Relaxed) | flags, Release);
    }
}

/// What the two directions of a socket tell each other, so that neither needs the other's lock.
#[derive(Default)]
pub struct Ledger {
    pub ours: SharedStatus,
    pub theirs: SharedStatus,
    /// The length of the stream that we send.
    pub written: AtomicU64,
    /// Whether any byte has come since the last tick of the keepalive timer.
    pub heard: AtomicBool,
}

impl Ledger {
    /// Takes in the status of a frame from the peer. Returns whether that must be answered at once.
    #[inline]
    pub fn hear(&self, status: Status) -> Result<bool> {
        let before = self.theirs.load();
        if !(before.delivered..=self.written.load(Acquire)).contains(&status.delivered)
            || !(before.consumed..=status.delivered).contains(&status.consumed)
        {
            return Err(Error::protocol("it confirms what was not sent"));
        }
        self.theirs.delivered.store(status.delivered, Release);
        self.theirs.consumed.store(status.consumed, Release);
        let raised = status.flags & !before.flags & (STOP | STOP_SEEN);
        if raised != 0 {
            self.ours.raise(if raised & STOP != 0 { STOP_SEEN } else { 0 });
            self.theirs.raise(raised);
        }
        if status.flags & RESET != 0 {
            return Err(Error::lost("the peer aborted the connection"));
        }
        Ok(status.flags & PING != 0 || raised & STOP != 0)
    }
}
