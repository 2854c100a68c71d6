//! Messages as records on a byte stream, the same over shared memory and datagrams.
//!
//! A record is an 8-byte header and a payload padded to 8. A short message is one `Whole`. A long one is
//! `Begin` and then `Part`s, and the last part is its commit point: an `Abort` before that withdraws it.
//! On a link with a lane, an `Offer` and its `Mark` may stand in for parts other than the last: see `offer`.

mod offer;
mod reader;
mod stash;
mod writer;

use std::mem::MaybeUninit;

pub use self::offer::{Fetch, Fetched, LEAST_OFFER, MOST_OFFER, Offer};
pub use self::reader::{Framed, Reader, Receiving, Supply};
pub use self::stash::Stash;
pub use self::writer::{Sending, Writer};
use crate::{Error, Result};

/// The longest payload of one record.
pub const PART: usize = 64 << 10;
pub const HEADER: u64 = 8;
/// About how much one step of a long copy moves before the locks are released. It fits four trains of
/// datagrams at the usual MTUs, where four whole parts would spill into a fifth system call.
const STEP: usize = 240 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record {
    Whole(usize),
    Begin(u64),
    Part(usize),
    Abort,
    End,
    /// Of so many bytes. The payload says where they lie.
    Offer(usize),
    Mark,
}

impl Record {
    /// Never 0, which on shared memory means that the record is not there yet.
    #[inline]
    pub fn encode(self) -> u64 {
        match self {
            Self::Whole(len) => (len as u64) << 8 | 1,
            Self::Begin(total) => total << 8 | 2,
            Self::Part(len) => (len as u64) << 8 | 3,
            Self::Abort => 4,
            Self::End => 5,
            Self::Offer(len) => (len as u64) << 8 | 6,
            Self::Mark => 7,
        }
    }

    #[inline(always)]
    fn whole(header: u64) -> Option<usize> {
        (header as u8 == 1 && header >> 8 <= PART as u64).then_some((header >> 8) as usize)
    }

    #[inline]
    pub fn decode(header: u64) -> Result<Self> {
        match (header as u8, header >> 8) {
            (_, len) if Self::whole(header).is_some() => Ok(Self::Whole(len as usize)),
            (2, total) if total > 0 => Ok(Self::Begin(total)),
            (3, len) if len > 0 && len <= PART as u64 => Ok(Self::Part(len as usize)),
            (4, 0) => Ok(Self::Abort),
            (5, 0) => Ok(Self::End),
            (6, len) if len > 0 && len <= MOST_OFFER as u64 => Ok(Self::Offer(len as usize)),
            (7, 0) => Ok(Self::Mark),
            _ => Err(Error::protocol("a record has no valid header")),
        }
    }

    /// Its length in the stream.
    #[inline]
    pub fn size(self) -> u64 {
        match self {
            Self::Whole(len) | Self::Part(len) => HEADER + (len as u64).next_multiple_of(HEADER),
            Self::Offer(_) => HEADER + Offer::PAYLOAD as u64,
            _ => HEADER,
        }
    }
}

/// The sizes of a stream. Both ends work them out alike from the window.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub window: u64,
    /// The reader reports its position at least every this many bytes. The writer adds as much to the
    /// window, so a stale report never holds up a message that fits.
    pub lag: u64,
    /// How far a message longer than the window may run ahead of the reader. That much can be left behind
    /// by an abort, so it comes on top of the window.
    pub run_ahead: u64,
    pub capacity: u64,
}

impl Geometry {
    const LEAST_RUN_AHEAD: u64 = 8 * PART as u64;

    pub fn shared(window: u64) -> Self {
        Self::new(window, 32 << 10, Self::LEAST_RUN_AHEAD)
    }

    pub fn datagram(window: u64) -> Self {
        Self::new(window, 256 << 10, window.max(Self::LEAST_RUN_AHEAD))
    }

    fn new(window: u64, most_lag: u64, run_ahead: u64) -> Self {
        let lag = (window / 8).clamp(1, most_lag);
        // The last two terms cover the headers of parts, and the records that are written without asking.
        let capacity = (window + lag + run_ahead + window / 4096 + 256).next_multiple_of(4096);
        Self { window, lag, run_ahead, capacity }
    }

    /// How far the headers of the last message that fitted can reach beyond the window.
    fn overshoot(&self) -> u64 {
        self.window / 4096 + 4 * HEADER
    }
}

/// The writing end of a stream. The `Writer` sees to it that there is room.
pub trait Sink {
    /// Fails if nothing more can be sent.
    fn check(&self) -> Result<()>;
    /// Gets ready for records of `len` bytes in all. Returns `false` if they have to wait.
    fn reserve(&mut self, len: usize) -> Result<bool>;
    fn written(&self) -> u64;
    /// The reader's position, as last seen or looked up `afresh`.
    fn consumed(&mut self, afresh: bool) -> Result<u64>;
    /// Writes payload of the record that the next `commit` completes.
    fn write(&mut self, at: usize, bytes: &[u8]);
    fn commit(&mut self, record: Record);
    /// Writes and commits a `Whole`.
    fn put(&mut self, message: &[u8]);
    /// The last commit completed a message of `len` bytes.
    fn finished(&mut self, _len: u64) {}
}

/// The reading end of a stream.
pub trait Source {
    /// The place in the stream of the first record.
    fn position(&self) -> u64;
    /// The header `skip` bytes ahead, if it has arrived.
    fn header(&self, skip: u64) -> Option<u64>;
    /// Whether the bytes up to `end` ahead have arrived, given that the header of the last record has.
    fn reaches(&self, end: u64) -> bool;

    /// The record `skip` bytes ahead, if all of it has arrived.
    #[inline]
    fn peek(&self, skip: u64) -> Result<Option<Record>> {
        let record = self.header(skip).map(Record::decode).transpose()?;
        Ok(record.filter(|record| self.reaches(skip + record.size())))
    }

    /// The length of the first record, if `peek` would show a `Whole`.
    #[inline(always)]
    fn peek_whole(&self) -> Option<usize> {
        self.header(0).and_then(Record::whole).filter(|&len| self.reaches(Record::Whole(len).size()))
    }

    /// Why no more will arrive. Everything that came before is visible to a `peek` after this call.
    fn failure(&self) -> Option<Error>;
    /// Copies out the payload of the first record, which `peek` has shown to be as long as `to`.
    fn read(&self, to: &mut [MaybeUninit<u8>]);
    fn advance(&mut self, record: Record);
}

/// Where ready messages go.
pub trait Target {
    /// A place of exactly `len` bytes, all of which will be written. `None` leaves the message queued.
    fn reserve(&mut self, len: usize) -> Option<&mut [MaybeUninit<u8>]>;

    /// `false` leaves the message queued after all.
    ///
    /// # Safety
    /// It is called once after `reserve`, when all of that place has been written.
    #[inline(always)]
    #[allow(unsafe_code)]
    unsafe fn accepts(&mut self) -> bool {
        true
    }
}
