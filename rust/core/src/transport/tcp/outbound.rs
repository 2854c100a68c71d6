//! Frames going out, and those that wait for company or for room in the kernel.
//!
//! A large piece of a message in clear is not copied. It keeps an empty place among the frames, and goes to the
//! kernel from the caller's buffer. Only what the kernel does not take is copied to that place.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::frame::{
    self, GREETING, HEADER, Kind, LARGE, Ledger, MAX_CONTROL, PING, PREFIX, START, STOP, Status,
};
use crate::record::{self, PART, Record, Sink};
use crate::sys::copy::copy;
use crate::sys::reserve;
use crate::sys::tcp::TcpSocket;
use crate::transport::protection::{Sealer, TAG};
use crate::{Error, Result};

/// The most that a frame adds to its records.
const OVERHEAD: usize = PREFIX + TAG;
/// Room for the frames that are written without `reserve`: a status, and the end of a message or of the stream.
const SLACK: usize = 8 * OVERHEAD;
/// More than a step of the writer has, at `LARGE` bytes each.
const MAX_LOANS: usize = 16;

/// Bytes of the caller's that belong at `at` in the buffer.
struct Loan {
    at: usize,
    bytes: *const [u8],
}

// SAFETY: a loan ends before the lock that it was made under is released.
unsafe impl Send for Loan {}

#[derive(Default)]
pub struct Outbound {
    /// `None` once the socket is closed or takes nothing any more.
    socket: Option<Arc<TcpSocket>>,
    ledger: Arc<Ledger>,
    /// The frames that the kernel has yet to take lie in `buffer[sent..end]`.
    buffer: Vec<MaybeUninit<u8>>,
    sent: usize,
    end: usize,
    /// Where the frame begins that more records may join. Its prefix is not written yet.
    open: Option<usize>,
    loans: Vec<Loan>,
    may_borrow: bool,
    sealer: Option<Sealer>,
    pub has_started: bool,
    pub failure: Option<Error>,
    /// The `errno` of a send that failed, which the socket reports only once.
    pub errno: Option<i32>,
    /// The kernel has taken less than it was given.
    pub is_full: bool,
    pub written: u64,
    /// The end in the stream and the length of each message that is not yet confirmed.
    unconfirmed: VecDeque<(u64, u64)>,
    /// The status in the last frame. If the next is to have more flags, or to go even without news, this has them.
    reported: Status,
    owed: Option<u32>,
}

impl Outbound {
    pub fn new(socket: Arc<TcpSocket>, ledger: Arc<Ledger>) -> Self {
        let mut this = Self { socket: Some(socket), ledger, ..Self::default() };
        this.append(GREETING);
        this
    }

    #[inline]
    pub fn waiting(&self) -> usize {
        self.end - self.sent
    }

    /// Makes room for `len` more bytes. It moves the frames, so there must be no loan.
    #[inline]
    fn make_room(&mut self, len: usize, may_fail: bool) -> bool {
        self.end + len <= self.buffer.len() || self.move_frames(len, may_fail)
    }

    #[cold]
    fn move_frames(&mut self, len: usize, may_fail: bool) -> bool {
        assert!(self.loans.is_empty());
        let size = (2 * self.waiting() + len).next_multiple_of(1024);
        if size <= self.buffer.len() {
            self.buffer.copy_within(self.sent..self.end, 0);
        } else {
            let mut buffer = Vec::new();
            if may_fail
                && !((size < PART || reserve::has_headroom(size)) && buffer.try_reserve_exact(size).is_ok())
            {
                return false;
            }
            buffer.reserve_exact(size);
            // SAFETY: the capacity is there, and the elements need no value.
            unsafe { buffer.set_len(size) };
            buffer[..self.waiting()].copy_from_slice(&self.buffer[self.sent..self.end]);
            self.buffer = buffer;
        }
        (self.open, self.end, self.sent) = (self.open.map(|at| at - self.sent), self.waiting(), 0);
        true
    }

    #[inline(always)]
    fn store(&mut self, at: usize, bytes: &[u8]) {
        copy(bytes, &mut self.buffer[at..at + bytes.len()]);
    }

    /// Adds bytes that are no part of the stream, unless the peer has left too many of those unread.
    pub fn append(&mut self, bytes: &[u8]) {
        if !self.has_started && self.waiting() < 4 * MAX_CONTROL {
            self.push(bytes);
        }
    }

    fn push(&mut self, bytes: &[u8]) {
        self.make_room(bytes.len(), false);
        self.store(self.end, bytes);
        self.end += bytes.len();
    }

    pub fn append_frame(&mut self, kind: Kind, payload: &[u8]) {
        self.append(&[&frame::header(kind, payload.len()), payload].concat());
    }

    /// Begins the stream of the connection that has this id at the peer.
    pub fn start(&mut self, remote_id: u64, mut sealer: Option<Sealer>) {
        let tag = &[0; TAG][..if sealer.is_some() { TAG } else { 0 }];
        let mut start =
            [&frame::header(Kind::Start, 8 + tag.len())[..], &remote_id.to_le_bytes(), tag].concat();
        sealer.iter_mut().for_each(|sealer| sealer.seal(&mut start, START));
        self.push(&start);
        (self.has_started, self.sealer) = (true, sealer);
    }

    #[inline(always)]
    fn open_frame(&mut self) {
        if self.open.is_none() {
            self.make_room(OVERHEAD + record::HEADER as usize, false);
            (self.open, self.end) = (Some(self.end), self.end + PREFIX);
        }
    }

    #[inline]
    fn close_frame(&mut self) {
        let Some(at) = self.open.take() else { return };
        self.end += if self.sealer.is_some() { TAG } else { 0 };
        self.reported = self.ledger.ours.load();
        let flags = self.reported.flags | self.owed.take().unwrap_or(0);
        self.store(at, &frame::header(Kind::Stream, self.end - at - HEADER));
        self.store(at + HEADER, &Status { flags, ..self.reported }.encode());
        self.ledger.written.store(self.written, Release);
        if let Some(sealer) = &mut self.sealer {
            copy(&[0; TAG], &mut self.buffer[self.end - TAG..self.end]);
            let frame = &mut self.buffer[at..self.end];
            // SAFETY: a sealed frame has no loans, so every byte of it has been stored.
            sealer.seal(unsafe { &mut *(frame as *mut [MaybeUninit<u8>] as *mut [u8]) }, HEADER);
        }
    }

    /// Makes the next `flush` send our status with these flags, even if it has not changed.
    pub fn owe(&mut self, flags: u32) {
        self.owed = Some(self.owed.unwrap_or(0) | flags);
    }

    pub fn has_unreported(&self) -> bool {
        self.ledger.ours.load() != self.reported
    }

    /// Lets `write` keep pointers to large pieces in place of copies.
    ///
    /// # Safety
    /// `flush` or `stop_borrowing` follows under the same lock, and all that is written stays valid until then.
    #[inline]
    pub unsafe fn borrow(&mut self) {
        self.may_borrow = self.sealer.is_none() && !self.is_full;
    }

    /// Copies what the kernel has not taken of the loans.
    #[inline]
    pub fn stop_borrowing(&mut self) {
        self.may_borrow = false;
        while let Some(Loan { at, bytes }) = self.loans.pop() {
            // SAFETY: the caller of `borrow` vouches for the bytes.
            let (bytes, taken) = (unsafe { &*bytes }, self.sent.saturating_sub(at));
            bytes.get(taken..).into_iter().for_each(|rest| self.store(at + taken, rest));
        }
    }

    /// Gives the kernel all that it takes.
    pub fn flush(&mut self) {
        self.close_frame();
        self.send();
        // A status waits for the frames before it to leave, so a peer that reads nothing cannot pile them up.
        if self.owed.is_some() && self.has_started && !self.is_full {
            self.open_frame();
            self.close_frame();
            self.send();
        }
    }

    fn send(&mut self) {
        let sent = self.socket.as_ref().filter(|_| self.waiting() > 0).map(|socket| {
            // SAFETY: every byte between `sent` and `end` that is not lent has been stored.
            let own = |from, to| IoSlice::new(unsafe { &*(&raw const self.buffer[from..to] as *const [u8]) });
            if self.loans.is_empty() {
                return socket.send(&[own(self.sent, self.end)]);
            }
            let (mut pieces, mut from) = ([IoSlice::new(&[]); 2 * MAX_LOANS + 1], self.sent);
            for (pair, loan) in pieces.chunks_mut(2).zip(&self.loans) {
                // SAFETY: the caller of `borrow` vouches for the bytes.
                pair.copy_from_slice(&[own(from, loan.at), IoSlice::new(unsafe { &*loan.bytes })]);
                from = loan.at + loan.bytes.len();
            }
            pieces[2 * self.loans.len()] = own(from, self.end);
            socket.send(&pieces[..=2 * self.loans.len()])
        });
        match sent {
            Some(Ok(count)) => self.sent += count,
            Some(Err(error))
                if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::OutOfMemory) => {}
            // The inbound half tells of the end, once it has read all that came before.
            Some(Err(error)) => (self.socket, self.errno, self.sent) = (None, error.raw_os_error(), self.end),
            None => self.sent = self.end,
        }
        self.stop_borrowing();
        self.is_full = self.waiting() > 0;
        if !self.is_full {
            (self.sent, self.end) = (0, 0);
        }
        self.forget_confirmed();
    }

    #[inline]
    fn forget_confirmed(&mut self) {
        let delivered = self.ledger.theirs.delivered.load(Acquire);
        if self.unconfirmed.front().is_some_and(|&(end, _)| end <= delivered) {
            self.unconfirmed.drain(..self.unconfirmed.partition_point(|&(end, _)| end <= delivered));
        }
    }

    /// The bytes in messages that the peer has not confirmed, if there are such messages.
    pub fn unconfirmed(&mut self) -> Option<u64> {
        self.forget_confirmed();
        self.unconfirmed.iter().map(|(_, len)| *len).reduce(|sum, len| sum + len)
    }

    /// Whether the peer holds every message that ends at or before `position`.
    pub fn is_confirmed(&mut self, position: u64) -> bool {
        self.forget_confirmed();
        self.unconfirmed.front().is_none_or(|&(end, _)| end > position)
    }

    pub fn ping(&mut self) {
        self.owe(PING);
        self.flush();
    }

    /// Gives back the memory that holds nothing.
    pub fn trim(&mut self) {
        self.forget_confirmed();
        if self.waiting() == 0 && self.unconfirmed.is_empty() {
            (self.buffer, self.unconfirmed, self.sent, self.end) = Default::default();
        }
    }

    /// Closes this half of the socket, and drops what the kernel has not taken.
    pub fn close(&mut self, reason: Error) {
        self.failure.get_or_insert(reason);
        (self.socket, self.buffer, self.sent, self.end, self.open) = Default::default();
    }
}

impl Sink for Outbound {
    #[inline(always)]
    fn check(&self) -> Result<()> {
        if self.ledger.theirs.has(STOP) {
            Err(Error::PEER_CLOSED)
        } else {
            self.failure.clone().map_or(Ok(()), Err)
        }
    }

    #[inline(always)]
    fn reserve(&mut self, len: usize) -> Result<bool> {
        if self.open.is_some_and(|at| len >= LARGE || self.end - at + len > PART) {
            self.close_frame();
        }
        let has_memory = self.make_room(len + len / PART * OVERHEAD + SLACK, true)
            && self.unconfirmed.try_reserve(1).is_ok();
        if has_memory { Ok(true) } else { Err(Error::NoMemory(len)) }
    }

    #[inline(always)]
    fn written(&self) -> u64 {
        self.written
    }

    #[inline(always)]
    fn consumed(&mut self, _afresh: bool) -> Result<u64> {
        Ok(self.ledger.theirs.consumed.load(Acquire))
    }

    #[inline(always)]
    fn write(&mut self, at: usize, bytes: &[u8]) {
        self.open_frame();
        let at = self.end + record::HEADER as usize + at;
        if bytes.len() >= LARGE && self.may_borrow && self.loans.len() < MAX_LOANS {
            self.loans.push(Loan { at, bytes });
        } else {
            self.store(at, bytes);
        }
    }

    #[inline(always)]
    fn commit(&mut self, record: Record) {
        match record {
            Record::Whole(len) | Record::Part(len) => self.write(len, &[0; 8][..len.wrapping_neg() % 8]),
            _ => {
                self.close_frame();
                self.open_frame();
            }
        }
        self.store(self.end, &record.encode().to_le_bytes());
        self.end += record.size() as usize;
        self.written += record.size();
        if !matches!(record, Record::Whole(..LARGE)) {
            self.close_frame();
        }
    }

    #[inline(always)]
    fn put(&mut self, message: &[u8]) {
        self.write(0, message);
        self.commit(Record::Whole(message.len()));
    }

    #[inline(always)]
    fn finished(&mut self, len: u64) {
        self.unconfirmed.push_back((self.written, len));
    }
}
