//! Frames coming in. Every one is checked, because the peer may write anything.
//!
//! A large record in clear stays in the kernel for a moment, so that a reader can take it straight to its buffer.

use std::cell::RefCell;
use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::frame::{self, GREETING, HEADER, Kind, LARGE, Ledger, PREFIX, START, STOP, Status};
use super::queue::{Queue, SMALL};
use crate::Error;
use crate::record::{self, Geometry, Record, Source};
use crate::sys::copy::copy;
use crate::sys::tcp::TcpSocket;
use crate::sys::time::MICROSECOND;
use crate::transport::protection::{Opener, TAG};

/// How long a record waits in the kernel for its reader. The frames behind it wait too.
const PATIENCE: u64 = 100 * MICROSECOND;
/// What is read behind a large frame. Another large one is likely to follow, whose bytes should not be copied.
const GLIMPSE: usize = 256;

/// Why no more frames are read for now.
pub enum Pause {
    Drained,
    /// The kernel may have more.
    HasMore,
    NoMemory,
    /// A frame for the caller to act on.
    Control(Vec<u8>),
    Start(u64),
    /// The hello of a lane, and how many bytes behind it have been read.
    Lane(u64, Vec<u8>, usize),
}

/// Why no more frames will be read.
pub enum End {
    /// The socket has ended, with this `errno` or in good order.
    Closed(Option<i32>),
    /// The peer is not burstwire.
    Stranger,
    /// A frame of an encrypted connection is not the next that the peer has sealed.
    Forged,
    Failed(Error),
}

impl From<Error> for End {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// A frame that is too long for `Inbound::raw`, as far as it has been read.
struct LongFrame {
    bytes: Vec<u8>,
    len: usize,
    /// How much of the rest is known to have reached the kernel, and whether that is all.
    available: usize,
    has_arrived: bool,
    /// When it stops waiting for a reader.
    waits_until: Option<u64>,
}

#[derive(Default)]
pub struct Inbound {
    pub socket: Option<Arc<TcpSocket>>,
    ledger: Arc<Ledger>,
    /// What has been read and not yet parsed lies in `raw[..filled]`. It comes after `long`.
    raw: Vec<u8>,
    filled: usize,
    long: Option<LongFrame>,
    pub is_greeted: bool,
    has_started: bool,
    /// A `Start` frame that has come before `attach`. Nothing behind it is read until then.
    start: Option<Vec<u8>>,
    /// The socket has ended, so a short read does not mean that there is nothing more to learn.
    pub has_hung_up: bool,
    /// With the number of the next frame.
    opener: Option<(Opener, u64)>,
    capacity: u64,
    lag: u64,
    pub queue: Queue,
    /// How much the program had read when credit was last due.
    credited: u64,
    /// What has happened since the socket's owner last looked: stream frames came, and the peer needs our status.
    pub has_news: bool,
    pub is_answer_due: bool,
    /// The kernel withheld bytes that it had announced, so a reader has been given garbage.
    pub is_spoiled: bool,
}

impl Inbound {
    pub fn new(socket: Arc<TcpSocket>, ledger: Arc<Ledger>) -> Self {
        Self { socket: Some(socket), ledger, raw: vec![0; SMALL], ..Self::default() }
    }

    /// Lets stream frames be read. Returns `false`, and changes nothing, if the peer's `Start` is not genuine.
    pub fn attach(&mut self, geometry: Geometry, mut opener: Option<Opener>) -> bool {
        if self.start.as_mut().is_some_and(|frame| !frame::is_genuine(frame, START, opener.as_mut())) {
            return false;
        }
        (self.capacity, self.lag) = (geometry.capacity, geometry.lag);
        (self.opener, self.start) = (opener.zip(Some(1)), None);
        true
    }

    /// Reads about `budget` bytes at most. A caller that gives the time is `patient` with a record that could go
    /// straight to a reader.
    pub fn pump(&mut self, mut budget: usize, patient: Option<u64>) -> Result<Pause, End> {
        let mut is_drained = false;
        while self.start.is_none() {
            if let Some(pause) = self.parse()? {
                return Ok(pause);
            }
            if patient.is_some_and(|now| self.waits_for_reader(now)) || (budget == 0 && !is_drained) {
                return Ok(Pause::HasMore);
            }
            let Some(socket) = self.socket.as_ref().filter(|_| !is_drained) else {
                return Ok(Pause::Drained);
            };
            let (rest, raw) = match &mut self.long {
                Some(LongFrame { bytes, len, .. }) => {
                    let missing = *len - bytes.len();
                    (&mut bytes.spare_capacity_mut()[..missing], &mut self.raw[..GLIMPSE])
                }
                None => (&mut [][..], &mut self.raw[self.filled..]),
            };
            let (missing, room) = (rest.len(), rest.len() + raw.len());
            let count = match socket.receive(rest, raw) {
                Ok(0) => return Err(End::Closed(None)),
                Ok(count) => count,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(Pause::Drained),
                Err(error) => return Err(End::Closed(error.raw_os_error())),
            };
            if let Some(LongFrame { bytes, .. }) = &mut self.long {
                // SAFETY: the kernel has written these bytes, within the capacity.
                unsafe { bytes.set_len(bytes.len() + count.min(missing)) };
            }
            self.filled += count.saturating_sub(missing);
            self.ledger.heard.store(true, Relaxed);
            (budget, is_drained) = (budget.saturating_sub(count), count < room && !self.has_hung_up);
        }
        Ok(Pause::Drained)
    }

    /// Takes in the frames that are whole, up to one that the caller must hear of.
    fn parse(&mut self) -> Result<Option<Pause>, End> {
        if let Some(LongFrame { mut bytes, .. }) = self.long.take_if(|long| long.bytes.len() == long.len) {
            let end = self.open(&mut bytes)?;
            bytes.truncate(end);
            if end > PREFIX {
                self.queue.push(bytes, PREFIX)
            } else {
                self.queue.recycle(bytes)
            }
            self.ledger.ours.delivered.store(self.queue.end, Release);
        }
        if self.filled == 0 {
            return Ok(None);
        }
        let (mut raw, mut used) = (std::mem::take(&mut self.raw), 0);
        let pause = self.parse_raw(&mut raw[..self.filled], &mut used);
        raw.copy_within(used..self.filled, 0);
        (self.raw, self.filled) = (raw, self.filled - used);
        pause
    }

    fn parse_raw(&mut self, raw: &mut [u8], used: &mut usize) -> Result<Option<Pause>, End> {
        if !self.is_greeted {
            if raw.iter().zip(GREETING).any(|(byte, expected)| byte != expected) {
                return Err(End::Stranger);
            }
            if raw.len() < GREETING.len() {
                return Ok(None);
            }
            (self.is_greeted, *used) = (true, GREETING.len());
        }
        while let Some(&header) = raw[*used..].first_chunk() {
            let rest = &mut raw[*used..];
            let (kind, len) = frame::parse_header(header, self.has_started, self.opener.is_some())?;
            if len > SMALL && rest.len() >= PREFIX + record::HEADER as usize {
                let Some(mut bytes) = self.queue.buffer(len) else { return Ok(Some(Pause::NoMemory)) };
                bytes.extend_from_slice(rest);
                *used += rest.len();
                self.long =
                    Some(LongFrame { bytes, len, available: 0, has_arrived: false, waits_until: None });
                break;
            }
            let Some(surplus) = rest.len().checked_sub(len) else { break };
            let frame = &mut rest[..len];
            if kind == Kind::Stream && !self.queue.reserve(len - PREFIX - self.tag()) {
                return Ok(Some(Pause::NoMemory));
            }
            *used += len;
            match (kind, frame[HEADER..].first_chunk()) {
                (Kind::Stream, _) => {
                    let end = self.open(frame)?;
                    self.queue.extend(&frame[PREFIX..end]);
                    self.ledger.ours.delivered.store(self.queue.end, Release);
                }
                (Kind::Start, Some(&id)) => {
                    self.has_started = true;
                    if self.capacity == 0 {
                        self.start = Some(frame.into());
                    } else if !frame::is_genuine(frame, START, self.opener.as_mut().map(|(opener, _)| opener))
                    {
                        return Err(End::Forged);
                    }
                    return Ok(Some(Pause::Start(u64::from_le_bytes(id))));
                }
                (Kind::Lane, Some(&id)) => {
                    return Ok(Some(Pause::Lane(u64::from_le_bytes(id), frame.into(), surplus)));
                }
                _ => return Ok(Some(Pause::Control(frame[HEADER..].into()))),
            }
        }
        Ok(None)
    }

    #[inline]
    fn tag(&self) -> usize {
        if self.opener.is_some() { TAG } else { 0 }
    }

    /// Checks a whole stream frame and takes in its status. Returns where the records end that are to be kept.
    #[inline]
    fn open(&mut self, frame: &mut [u8]) -> Result<usize, End> {
        if let Some((opener, counter)) = &mut self.opener {
            if !opener.open(*counter, frame, HEADER) {
                return Err(End::Forged);
            }
            *counter += 1;
        }
        let end = frame.len() - self.tag();
        self.has_news = true;
        self.is_answer_due |= self.ledger.hear(Status::of(frame))?;
        match self.queue.len() + (end - PREFIX) as u64 {
            _ if self.ledger.ours.has(STOP) => Ok(PREFIX),
            unread if unread <= self.capacity => Ok(end),
            _ => Err(Error::protocol("it has sent more than its window").into()),
        }
    }

    /// The header of the record in the long frame, if that is a large one in clear and fills the frame.
    #[inline]
    fn large_record(&self) -> Option<u64> {
        let long = self.long.as_ref().filter(|long| long.len >= LARGE && self.opener.is_none())?;
        let header = u64::from_le_bytes(*long.bytes[PREFIX..].first_chunk()?);
        let record = Record::decode(header).ok().filter(|_| !self.ledger.ours.has(STOP))?;
        (record.size() == (long.len - PREFIX) as u64).then_some(header)
    }

    /// Whether to leave the rest of the long frame in the kernel for now. A `Begin` may lie before it.
    fn waits_for_reader(&mut self, now: u64) -> bool {
        let is_next = self.queue.len() <= record::HEADER && self.large_record().is_some();
        if is_next {
            self.look_for_rest();
        }
        self.long
            .as_mut()
            .is_some_and(|long| is_next && now < *long.waits_until.get_or_insert(now + PATIENCE))
    }

    fn look_for_rest(&mut self) {
        if let Some((long, socket)) = self.long.as_mut().zip(self.socket.as_ref())
            && !long.has_arrived
        {
            let available = socket.available();
            // Nothing lies behind a frame that is still arriving, so it may wait for as long as it grows.
            if std::mem::replace(&mut long.available, available) < available {
                long.waits_until = None;
            }
            long.has_arrived = available >= long.len - long.bytes.len();
            self.has_news |= long.has_arrived;
        }
    }

    /// The header of the next record, if all of that waits in the kernel.
    #[inline]
    fn record_in_kernel(&self) -> Option<u64> {
        let has_arrived = self.long.as_ref().is_some_and(|long| long.has_arrived);
        (has_arrived && self.queue.len() == 0).then(|| self.large_record())?
    }

    /// Moves that record's payload to `to`, and reads on a little.
    fn read_from_kernel(&mut self, to: &mut [MaybeUninit<u8>]) {
        let Some(LongFrame { bytes, len, .. }) = self.long.take() else { return };
        let held = &bytes[PREFIX + record::HEADER as usize..];
        let (start, rest) = to.split_at_mut(held.len().min(to.len()));
        copy(&held[..start.len()], start);
        let (missing, wanted) = (len - bytes.len(), rest.len());
        let received =
            self.socket.as_ref().and_then(|socket| socket.receive(rest, &mut self.raw[..GLIMPSE]).ok());
        match (received.and_then(|count| count.checked_sub(missing)), self.ledger.hear(Status::of(&bytes))) {
            (Some(beyond), Ok(is_answer_due)) => {
                let padding = missing - wanted;
                self.raw.copy_within(padding..padding + beyond, 0);
                self.filled = beyond;
                self.is_answer_due |= is_answer_due;
            }
            _ => {
                rest.fill(MaybeUninit::new(0));
                self.is_spoiled = true;
            }
        }
        self.has_news = true;
        self.queue.end += (len - PREFIX) as u64;
        self.queue.recycle(bytes);
        self.ledger.heard.store(true, Relaxed);
        self.ledger.ours.delivered.store(self.queue.end, Release);
    }

    /// Whether `pump` has work that no event of the socket will announce.
    pub fn has_leftovers(&self) -> bool {
        self.socket.is_some() && self.start.is_none() && (self.filled > 0 || self.long.is_some())
    }

    #[inline]
    fn advance(&mut self, record: Record) {
        if record.size() > self.queue.len() {
            // No reader passes over a record that it has seen only in the kernel.
            self.is_spoiled = true;
            return;
        }
        self.queue.advance(record.size());
        self.ledger.ours.consumed.store(self.queue.start, Release);
        if self.queue.start - self.credited >= self.lag {
            (self.credited, self.is_answer_due) = (self.queue.start, true);
        }
    }

    /// Closes this half of the socket. What has arrived stays readable.
    pub fn close(&mut self) {
        (self.socket, self.long, self.filled, self.raw) = (None, None, 0, Vec::new());
        self.queue.trim();
    }
}

/// The records that have left the kernel.
pub struct Queued<'a>(pub &'a mut Inbound);

impl Source for Queued<'_> {
    fn position(&self) -> u64 {
        self.0.queue.start
    }

    #[inline]
    fn header(&self, skip: u64) -> Option<u64> {
        self.0.queue.word(skip)
    }

    #[inline]
    fn reaches(&self, end: u64) -> bool {
        end <= self.0.queue.len()
    }

    fn failure(&self) -> Option<Error> {
        None
    }

    #[inline]
    fn read(&self, to: &mut [MaybeUninit<u8>]) {
        self.0.queue.read(record::HEADER, to);
    }

    #[inline]
    fn advance(&mut self, record: Record) {
        self.0.advance(record);
    }
}

/// Those records, and then one that waits in the kernel.
pub struct Arrived<'a> {
    inbound: RefCell<&'a mut Inbound>,
    failure: Option<&'a Error>,
    /// Why the frames behind a record from the kernel could not be read.
    pub end: Option<End>,
}

impl<'a> Arrived<'a> {
    pub fn new(inbound: &'a mut Inbound, failure: Option<&'a Error>) -> Self {
        Self { inbound: inbound.into(), failure, end: None }
    }
}

impl Source for Arrived<'_> {
    fn position(&self) -> u64 {
        self.inbound.borrow().queue.start
    }

    fn header(&self, skip: u64) -> Option<u64> {
        let inbound = self.inbound.borrow();
        inbound.queue.word(skip).or_else(|| inbound.record_in_kernel().filter(|_| skip == 0))
    }

    fn reaches(&self, end: u64) -> bool {
        let inbound = self.inbound.borrow();
        end <= inbound.queue.len() || inbound.record_in_kernel().is_some()
    }

    fn failure(&self) -> Option<Error> {
        self.failure.cloned()
    }

    fn read(&self, to: &mut [MaybeUninit<u8>]) {
        let mut inbound = self.inbound.borrow_mut();
        if inbound.queue.len() > 0 {
            inbound.queue.read(record::HEADER, to)
        } else {
            inbound.read_from_kernel(to)
        }
    }

    fn advance(&mut self, record: Record) {
        let inbound = self.inbound.get_mut();
        inbound.advance(record);
        if inbound.queue.len() == 0 && inbound.has_leftovers() && !inbound.is_spoiled && self.end.is_none() {
            self.end = inbound.parse().err();
            if inbound.large_record().is_some() {
                inbound.look_for_rest();
            }
        }
    }
}
