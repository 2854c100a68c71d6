//! One piece of memory for all the ranks of a group on this host, through which they exchange data in rounds.
//!
//! Each member has a ring of slots. In a round it may publish the next one, reads those of the others that it needs, and
//! then says that it has finished. A slot is written again only once every member has finished its round.

use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use rustc_hash::FxHashMap;

use super::mailbox::{self, Mailbox};
use super::region::{Bytes, Header, Region};
use super::segment::{HEADER, Line};
use super::strategy::{LONG_COPY, Strategy};
use crate::sys::futex;
use crate::sys::memory::Mapping;
use crate::sys::sync::{AtomicU32, AtomicU64, fence};
use crate::wake::signal::count_wake_up;

/// The bytes of data in a slot.
pub const SLOT: usize = 128 << 10;
const SLOTS: usize = 8;
const LINE: usize = 128;
/// A slot starts with the number of its round and a label. The first bytes of data share their cache line.
const FRONT: usize = 8 + size_of::<Label>();
const SLEEPER: u32 = 1;

/// What a member says of the data in its slot.
pub type Label = [u64; 3];

/// A member rings its bell whenever it publishes or finishes. Those of a large group share bells.
#[derive(Default)]
pub(super) struct Bells([Line<AtomicU32>; HEADER / LINE]);

// SAFETY: it is all atomics.
unsafe impl Header for Bells {}

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub members: usize,
    pub slots: usize,
    /// From the start of one slot to that of the next.
    pub stride: usize,
}

impl Shape {
    fn of(members: usize) -> Self {
        Self { members, slots: SLOTS, stride: SLOT + LINE }
    }

    /// Where a member's count of finished rounds lies. Its slots follow.
    fn start(self, member: usize) -> usize {
        member * (LINE + self.slots * self.stride)
    }

    pub fn size(self) -> usize {
        HEADER + self.start(self.members)
    }
}

pub struct Board {
    region: Region<Bells>,
    shape: Shape,
}

impl Board {
    pub(super) fn new(region: Region<Bells>, shape: Shape) -> Arc<Self> {
        assert_eq!(region.size(), shape.size());
        Arc::new(Self { region, shape })
    }

    fn of_mapping(mapping: Mapping, members: usize) -> io::Result<Arc<Self>> {
        let region = Region::new(mapping, Shape::of(members).size());
        let region =
            region.ok_or_else(|| io::Error::other("the shared memory is for a group of another size"))?;
        Ok(Self::new(region, Shape::of(members)))
    }

    /// Makes a board for this process and the owners of these pigeonholes, and leaves it there under the token.
    pub fn hand_out(pigeonholes: &[u64], token: u64) -> io::Result<Arc<Self>> {
        let members = 1 + pigeonholes.len();
        let file = Mapping::create_file(Shape::of(members).size())?;
        pigeonholes.iter().try_for_each(|&id| mailbox::post(id, token, &[&file]).map(drop))?;
        Self::of_mapping(Mapping::shared(&file, usize::MAX)?, members)
    }

    pub fn size(&self) -> usize {
        self.shape.size()
    }

    #[inline]
    fn bell(&self, member: usize) -> &AtomicU32 {
        let bells = &self.region.header().0;
        &bells[member % bells.len()].0
    }

    #[inline]
    fn ring(&self, member: usize) {
        fence(SeqCst);
        if self.bell(member).load(Relaxed) & SLEEPER != 0 {
            count_wake_up(self.bell(member), SLEEPER);
            futex::wake_all(self.bell(member));
        }
    }

    /// Wakes whoever sleeps, so that a thread of this process can learn of something that is not on the board.
    pub fn ring_all(&self) {
        (0..self.shape.members.min(HEADER / LINE)).for_each(|member| self.ring(member));
    }

    /// Asks to be woken by a member's next step. Returns the ticket for `sleep`.
    pub fn arm(&self, member: usize) -> u32 {
        let ticket = self.bell(member).fetch_or(SLEEPER, SeqCst) | SLEEPER;
        fence(SeqCst);
        ticket
    }

    /// Returns whether a signal of the operating system ended the sleep.
    pub fn sleep(&self, member: usize, ticket: u32, timeout_ns: u64) -> bool {
        futex::wait(self.bell(member), ticket, timeout_ns)
    }
}

/// Where a process receives boards. Any local user can post to it, so it keeps only those with a token that it expects.
pub struct Pigeonhole {
    mailbox: Mailbox,
    expected: FxHashMap<u64, Option<io::Result<Mapping>>>,
}

impl Pigeonhole {
    pub fn open(id: u64) -> io::Result<Self> {
        Ok(Self { mailbox: Mailbox::open(id)?, expected: FxHashMap::default() })
    }

    pub fn expect(&mut self, token: u64) {
        self.expected.insert(token, None);
    }

    /// Also ends the wait for that token.
    pub fn take(&mut self, token: u64, members: usize) -> io::Result<Arc<Board>> {
        self.mailbox.collect(|token, files, _| {
            if let (Some(place @ None), Some([file])) = (self.expected.get_mut(&token), files) {
                *place = Some(Mapping::shared(file, usize::MAX));
            }
            true
        });
        Board::of_mapping(self.expected.remove(&token).flatten().ok_or_else(super::setup::missing)??, members)
    }
}

/// One member's use of a board. It publishes or passes in every round, and finishes every round, each in order.
pub struct Seat {
    board: Arc<Board>,
    /// Lies in the memory that `board` keeps alive.
    bytes: Bytes,
    me: usize,
    /// The next round to publish, and the next to read.
    published: u64,
    finished: u64,
    /// The rounds before this one are known to have room.
    room_until: u64,
    strategy: Strategy,
}

impl Seat {
    pub fn new(board: Arc<Board>, me: usize) -> Self {
        assert!(me < board.shape.members);
        let (bytes, room_until) = (board.region.bytes_from(HEADER), board.shape.slots as u64);
        Self { board, bytes, me, published: 0, finished: 0, room_until, strategy: Strategy::default() }
    }

    /// The place of `len` bytes from `at` on in a member's slot for a round.
    #[inline]
    fn place(&self, member: usize, round: u64, at: usize, len: usize) -> usize {
        let shape = self.board.shape;
        assert!(member < shape.members && at <= shape.stride && len <= shape.stride - at);
        shape.start(member) + LINE + (round as usize & (shape.slots - 1)) * shape.stride + at
    }

    #[inline]
    fn word(&self, member: usize, round: u64, index: usize) -> &AtomicU64 {
        // SAFETY: `place` is inside the board, and all its terms are multiples of 8.
        unsafe { self.bytes.word(self.place(member, round, 8 * index, 8)) }
    }

    #[inline]
    fn finished_by(&self, member: usize) -> &AtomicU64 {
        // SAFETY: the callers give only members, and each one's area starts with this word.
        unsafe { self.bytes.word(self.board.shape.start(member)) }
    }

    /// A member that has yet to finish with the slot that we would publish next, if there is one.
    #[inline]
    pub fn reader_of_next_slot(&mut self) -> Option<usize> {
        if self.published < self.room_until {
            return None;
        }
        let counts =
            (0..self.board.shape.members).map(|member| (self.finished_by(member).load(Acquire), member));
        let (least, member) = counts.min()?;
        self.room_until = least.saturating_add(self.board.shape.slots as u64);
        (self.published >= self.room_until).then_some(member)
    }

    /// Into the slot that we publish next, once that has no reader.
    #[inline]
    pub fn write(&mut self, at: usize, bytes: &[u8]) {
        let place = self.place(self.me, self.published, FRONT + at, bytes.len());
        let (start, memory) = (self.board.shape.start(self.me), &self.bytes);
        // SAFETY: `place` has checked the range, and the strategy only cuts it up.
        let copy = |at: usize, piece: &[u8], bypass| unsafe { memory.write(start + at, piece, bypass) };
        if bytes.len() < LONG_COPY {
            copy(place - start, bytes, false)
        } else {
            self.strategy.write(place - start, bytes, copy)
        }
    }

    #[inline]
    pub fn publish(&mut self, label: Label) {
        (1..)
            .zip(label)
            .for_each(|(index, word)| self.word(self.me, self.published, index).store(word, Relaxed));
        self.word(self.me, self.published, 0).store(self.published + 1, Release);
        self.published += 1;
        self.board.ring(self.me);
    }

    /// For a round in which nobody reads our slot.
    #[inline]
    pub fn pass(&mut self) {
        self.published += 1;
    }

    /// That of a member's slot for the round that we are reading, once it has published that.
    #[inline]
    pub fn label(&self, member: usize) -> Option<Label> {
        let word = |index| self.word(member, self.finished, index);
        (word(0).load(Acquire) == self.finished + 1).then(|| [1, 2, 3].map(|index| word(index).load(Relaxed)))
    }

    /// From a slot whose label has been seen.
    #[inline]
    pub fn read(&self, member: usize, at: usize, to: &mut [MaybeUninit<u8>], past_cache: bool) {
        // SAFETY: `place` has checked the range.
        unsafe { self.bytes.read(self.place(member, self.finished, FRONT + at, to.len()), to, past_cache) }
    }

    /// Of `len` bytes that `read` could copy. They may be read until `finish`, and a faulty member may change them.
    #[inline]
    pub fn address(&self, member: usize, at: usize, len: usize) -> *const u8 {
        self.bytes.address(self.place(member, self.finished, FRONT + at, len))
    }

    #[inline]
    pub fn finish(&mut self) {
        self.finished += 1;
        self.finished_by(self.me).store(self.finished, Release);
        self.board.ring(self.me);
    }
}
