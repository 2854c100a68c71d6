//! Collectives among the ranks of one host, through their board. Reductions combine the ranks in their order.
#![allow(unsafe_code)]

use std::ops::Range;

use borsh::{BorshDeserialize, BorshSerialize};
use burstwire_core::buffer::ReceiveBuffer;
use burstwire_core::sys::copy::as_target;
use burstwire_core::transport::shm::board::{Label, SLOT, Seat};
use burstwire_core::wake::spin::has_own_core;

use super::{Done, Reduction, copy};
use crate::call::Numbered;
use crate::fault::Cause;
use crate::span::{Scratch, VAST};
use crate::turn::{Pause, Turn};
use crate::{Call, Kind, Span};

/// Every cut is at a multiple of this, and so between two items of any type.
const GRAIN: usize = 64;
/// Data is cut into about four rounds, so that readers start while the writer is busy, but not finer than this.
/// With shorter pieces, a seat would never try writing past the cache, which is twice as fast between distant cores.
const LEAST_PIECE: usize = 64 << 10;
/// While all the ranks' buffers together are this short, each rank reduces them all. Beyond it, each reduces a slice.
const MOST_UNSLICED: usize = 64 << 10;
/// How often a rank looks for another's slot before it goes back to the wait loop.
const GLANCES: usize = 64;

pub struct Host<'a> {
    turn: &'a Turn<'a>,
    seat: &'a mut Seat,
    sources: &'a mut Vec<usize>,
    me: usize,
    size: usize,
    /// The call, and in the last three bytes the count of its rounds so far.
    label: Label,
}

const ROUND: u64 = 1 << 40;

#[inline]
fn piece(len: usize, most: usize) -> usize {
    (len / 4).max(LEAST_PIECE).min(most) / GRAIN * GRAIN
}

/// The place of a reader's share in a slot that has one for every member but its writer.
#[inline]
fn share(writer: usize, reader: usize, len: usize) -> usize {
    (reader - usize::from(reader > writer)) * len
}

impl<'a> Host<'a> {
    #[inline]
    pub fn new(turn: &'a Turn<'a>, seat: &'a mut Seat, sources: &'a mut Vec<usize>) -> Self {
        let (hosts, mut bytes) = (&turn.group.hosts, [[0; 8]; 3]);
        turn.call.serialize(&mut bytes.as_flattened_mut()).expect("a call fits a label");
        Self {
            turn,
            seat,
            sources,
            me: hosts.seat,
            size: hosts.local.len(),
            label: bytes.map(u64::from_le_bytes),
        }
    }

    /// For a group that is all on this host.
    #[inline]
    pub async fn run(&mut self, call: &Call) -> Done {
        let (Call { out, buf, signature, .. }, root) = (call, call.signature.root as usize);
        match (signature.kind, Reduction::of(call, self.size)) {
            (Kind::Barrier, _) => self.barrier().await,
            (Kind::Broadcast, _) => self.broadcast(*buf, root).await,
            (Kind::AllReduce, Some(reduction)) => self.reduce(*buf, *buf, None, reduction).await,
            (Kind::Reduce, Some(reduction)) => self.reduce(*buf, *buf, Some(root), reduction).await,
            (Kind::ReduceScatter, Some(reduction)) => {
                self.reduce_scatter(*out, *buf, out.len(), reduction).await
            }
            (Kind::AllGather, _) => self.gather(*out, *buf, buf.len(), None, out.len() >= VAST).await,
            (Kind::Gather, _) => self.gather(*out, *buf, buf.len(), Some(root), out.len() >= VAST).await,
            (Kind::Scatter, _) => self.scatter(*out, *buf, root).await,
            (Kind::AllToAll, _) => self.all_to_all(call).await,
            (Kind::Refused | Kind::Reduce | Kind::AllReduce | Kind::ReduceScatter, _) => {
                unreachable!("no such call is made")
            }
        }
    }

    #[inline]
    fn label(&self, round: usize) -> Label {
        [self.label[0], self.label[1], self.label[2].wrapping_add((round as u64).wrapping_mul(ROUND))]
    }

    /// For a label that is not the same as ours.
    #[cold]
    fn compare(&self, member: usize, label: Label, round: usize) -> Done {
        let (ours, other) = (self.turn.call, self.turn.id_on_board(member));
        let Ok(theirs) = Numbered::deserialize(&mut label.map(u64::to_le_bytes).as_flattened()) else {
            return Err(Cause::Failed("another rank has spoilt the shared memory".into()));
        };
        let is_in_step = theirs.number == ours.number && label[2] / ROUND == self.label(round)[2] / ROUND;
        if is_in_step && ours.signature.matches(theirs.signature) {
            Ok(())
        } else {
            Err(Cause::Mismatch { ours, other, theirs })
        }
    }

    /// In each round this rank may `write` its slot, and it reads those of the `sources` once they are all there.
    /// It publishes ahead of the round that it reads, so that neither side waits for the other.
    #[inline]
    async fn exchange(
        &mut self,
        rounds: usize,
        mut write: Option<impl FnMut(&mut Seat, usize)>,
        sources: Range<usize>,
        mut read: impl FnMut(&Seat, &mut Vec<usize>, usize),
    ) -> Done {
        let (mut published, mut finished, mut seen, mut glances) = (0, 0, sources.start, 0);
        while finished < rounds {
            while seen < sources.end && published > finished {
                match (seen != self.me).then(|| self.seat.label(seen)) {
                    Some(None) => break,
                    Some(Some(label)) if label != self.label(finished) => {
                        self.compare(seen, label, finished)?
                    }
                    _ => {}
                }
                seen += 1;
            }
            let can_read = seen == sources.end && published > finished;
            let mut awaited = seen;
            if published < rounds && (published < finished + 2 || !can_read) {
                match write.as_mut().map(|write| (self.seat.reader_of_next_slot(), write)) {
                    Some((Some(reader), _)) if published == finished => awaited = reader,
                    Some((Some(_), _)) => {}
                    Some((None, write)) => {
                        write(self.seat, published);
                        self.seat.publish(self.label(published));
                        published += 1;
                        continue;
                    }
                    None if published == finished => {
                        self.seat.pass();
                        published += 1;
                        continue;
                    }
                    None => {}
                }
            }
            if can_read {
                read(self.seat, self.sources, finished);
                self.seat.finish();
                (finished, seen, glances) = (finished + 1, sources.start, 0);
                if finished % 8 == 0 {
                    self.turn.pause(Pause::Moved).await;
                }
            } else if glances < GLANCES && self.turn.group.mesh.spin_time > 0 && has_own_core() {
                glances += 1;
                std::hint::spin_loop();
            } else {
                self.turn.pause(Pause::ForBoard(awaited)).await;
            }
        }
        self.label = self.label(rounds);
        Ok(())
    }

    /// Who a rank reads if everybody writes, for all ranks or only for a `root`.
    #[inline]
    fn all_or_none(&self, root: Option<usize>) -> Range<usize> {
        0..if root.is_none_or(|root| root == self.me) { self.size } else { 0 }
    }

    #[inline]
    pub async fn barrier(&mut self) -> Done {
        self.exchange(1, Some(|_: &mut Seat, _| {}), 0..self.size, |_, _, _| {}).await
    }

    #[inline]
    pub async fn broadcast(&mut self, buf: Span, root: usize) -> Done {
        let (len, is_root) = (piece(buf.len(), SLOT), root == self.me);
        let write = is_root.then_some(|seat: &mut Seat, round| seat.write(0, buf.block(round, len).bytes()));
        self.exchange(buf.len().div_ceil(len).max(1), write, root..root + 1, |seat, _, round| {
            if !is_root {
                seat.read(root, 0, buf.block(round, len).space(), buf.len() >= VAST);
            }
        })
        .await
    }

    /// Puts each rank's `buf` into its block of `out`, of which the last ones may be short.
    #[inline]
    async fn gather(
        &mut self,
        out: Span,
        buf: Span,
        block: usize,
        root: Option<usize>,
        is_vast: bool,
    ) -> Done {
        let (len, me, sources) = (piece(block, SLOT), self.me, self.all_or_none(root));
        let write = (root != Some(me))
            .then_some(|seat: &mut Seat, round| seat.write(0, buf.block(round, len).bytes()));
        self.exchange(block.div_ceil(len).max(1), write, sources.clone(), |seat, _, round| {
            for member in sources.clone() {
                let mut place = out.block(member, block).block(round, len);
                if member == me {
                    place.fill(buf.block(round, len), is_vast)
                } else {
                    seat.read(member, 0, place.space(), is_vast)
                }
            }
        })
        .await
    }

    #[inline]
    async fn scatter(&mut self, out: Span, buf: Span, root: usize) -> Done {
        let (len, me) = (self.share_len(out.len()), self.me);
        let write =
            (root == me).then(|| deal(me, self.size, len, move |reader| buf.block(reader, out.len())));
        self.exchange(out.len().div_ceil(len).max(1), write, root..root + 1, |seat, _, round| {
            let (mut place, is_vast) = (out.block(round, len), out.len() >= VAST);
            match root == me {
                true => place.fill(buf.block(me, out.len()).block(round, len), is_vast),
                false => seat.read(root, share(root, me, len), place.space(), is_vast),
            }
        })
        .await
    }

    /// The length of each reader's share of a slot, for parts of up to `len` bytes.
    #[inline]
    fn share_len(&self, len: usize) -> usize {
        piece(len, SLOT / (self.size - 1)).min(len.max(1).next_multiple_of(16))
    }

    /// Reduces the ranks' blocks of `buf` that have this rank's number into `out`. The last blocks may be short.
    #[inline]
    async fn reduce_scatter(&mut self, out: Span, buf: Span, block: usize, reduction: Reduction) -> Done {
        let (len, me, size) = (self.share_len(block), self.me, self.size);
        let write = deal(me, size, len, move |reader| buf.block(reader, block));
        self.exchange(block.div_ceil(len).max(1), Some(write), 0..size, |seat, sources, round| {
            let own = buf.block(me, block).block(round, len);
            combine(
                seat,
                sources,
                (me, size),
                |writer| share(writer, me, len),
                out.block(round, len),
                own,
                reduction,
            );
        })
        .await
    }

    /// Into `out` at the `root`, or at every rank. `out` is `buf` or lies apart from it.
    #[inline]
    pub async fn reduce(&mut self, out: Span, buf: Span, root: Option<usize>, reduction: Reduction) -> Done {
        let (me, size, sources) = (self.me, self.size, self.all_or_none(root));
        if size > 2 && buf.len() * size > MOST_UNSLICED {
            return Box::pin(self.reduce_in_slices(out, buf, root, reduction)).await;
        }
        let (len, reads) = (piece(buf.len(), SLOT), !sources.is_empty());
        let write = (root != Some(me))
            .then_some(|seat: &mut Seat, round| seat.write(0, buf.block(round, len).bytes()));
        self.exchange(buf.len().div_ceil(len).max(1), write, sources, |seat, sources, round| {
            if reads {
                combine(
                    seat,
                    sources,
                    (me, size),
                    |_| 0,
                    out.block(round, len),
                    buf.block(round, len),
                    reduction,
                );
            }
        })
        .await
    }

    /// Each stretch is short enough for its reduced slice to be in the cache still when it is passed on.
    async fn reduce_in_slices(
        &mut self,
        out: Span,
        buf: Span,
        root: Option<usize>,
        reduction: Reduction,
    ) -> Done {
        let slice = buf.len().div_ceil(self.size).next_multiple_of(GRAIN).min(2 * SLOT);
        let (stretch, has_out) = (slice * self.size, !self.all_or_none(root).is_empty());
        let scratch = Scratch::new(if has_out { 0 } else { slice })?;
        for (index, from) in buf.blocks(stretch).enumerate() {
            let to = out.block(index, stretch);
            let mine = if has_out {
                to.block(self.me, slice)
            } else {
                scratch.span.part(0, from.block(self.me, slice).len())
            };
            self.reduce_scatter(mine, from, slice, reduction).await?;
            self.gather(to, mine, slice, root, false).await?;
            self.turn.pause(Pause::Moved).await;
        }
        Ok(())
    }

    /// The first round also tells each reader the length of its part, and that of the writer's longest.
    #[inline]
    async fn all_to_all(&mut self, call: &Call) -> Done {
        const FRONT: usize = 16;
        let (me, size, is_vast) = (self.me, self.size, call.out.len() >= VAST);
        let others = move || (0..size).filter(move |&member| member != me);
        let stride = SLOT / (size - 1) / GRAIN * GRAIN;
        let (first, mut wrong) = (LEAST_PIECE.min(stride - GRAIN), None);
        let own_longest = others().map(|reader| call.parts(reader, size)[1].len()).max().unwrap_or(0);
        let mut longest = own_longest;
        let write = |seat: &mut Seat, _| {
            for (reader, [_, going]) in others().map(|reader| (reader, call.parts(reader, size))) {
                let (at, lens) = (
                    share(me, reader, stride),
                    [going.len(), own_longest].map(|len| (len as u64).to_le_bytes()),
                );
                seat.write(at, lens.as_flattened());
                seat.write(at + FRONT, going.part(0, first).bytes());
            }
        };
        self.exchange(1, Some(write), 0..size, |seat, _, _| {
            for (writer, [coming, _]) in others().map(|writer| (writer, call.parts(writer, size))) {
                let (at, mut lens) = (share(writer, me, stride), [[0; 8]; 2]);
                // SAFETY: `read` writes only initialised bytes.
                seat.read(writer, at, unsafe { as_target(lens.as_flattened_mut()) }, false);
                let [len, most] = lens.map(|bytes| u64::from_le_bytes(bytes) as usize);
                (longest, wrong) = (
                    longest.max(most),
                    wrong.or((len != coming.len()).then_some((writer, coming.len(), len))),
                );
                seat.read(writer, at + FRONT, coming.part(0, first).space(), false);
            }
        })
        .await?;
        if let Some((writer, expected, len)) = wrong {
            let (call, other) = (self.turn.call, self.turn.id_on_board(writer));
            return Err(Cause::Mismatch { ours: call.with_len(expected), other, theirs: call.with_len(len) });
        }
        if let rest @ 1.. = longest.saturating_sub(first) {
            let (len, after) = (piece(rest, stride), move |span: Span| span.part(first, usize::MAX));
            let write = deal(me, size, len, |reader| after(call.parts(reader, size)[1]));
            self.exchange(rest.div_ceil(len), Some(write), 0..size, |seat, _, round| {
                for writer in others() {
                    seat.read(
                        writer,
                        share(writer, me, len),
                        after(call.parts(writer, size)[0]).block(round, len).space(),
                        is_vast,
                    );
                }
            })
            .await?;
        }
        let [coming, going] = call.parts(me, size);
        copy(self.turn, coming, going).await;
        Ok(())
    }
}

/// What writes every other member's share of a round, which is `len` bytes of its `part`.
#[inline]
fn deal(me: usize, size: usize, len: usize, part: impl Fn(usize) -> Span) -> impl FnMut(&mut Seat, usize) {
    move |seat, round| {
        for reader in (0..size).filter(|&reader| reader != me) {
            seat.write(share(me, reader, len), part(reader).block(round, len).bytes());
        }
    }
}

/// Reduces `own` and the bytes `at` a place in each other member's slot.
#[inline]
fn combine(
    seat: &Seat,
    sources: &mut Vec<usize>,
    (me, size): (usize, usize),
    at: impl Fn(usize) -> usize,
    out: Span,
    own: Span,
    Reduction { kernel, divisor }: Reduction,
) {
    assert!(own.len() == out.len() && (own.address() == out.address() || !own.overlaps(out)));
    let address = |member| {
        if member == me { own.address().cast_const() } else { seat.address(member, at(member), out.len()) }
    };
    sources.clear();
    sources.extend((0..size).map(|member| address(member) as usize));
    // SAFETY: `own` has just been checked, and `address` has checked the others, which lie on the board.
    unsafe { kernel.apply(out, sources, divisor) };
}
