//! Collectives over the mesh's links. Each rank needs about log₂ n of those, except where every pair has its own data.

use std::collections::VecDeque;

use super::{Done, Reduction, copy};
use crate::span::Scratch;
use crate::turn::{Posted, Turn};
use crate::{Call, Span};

/// Long data goes in pieces, so that reducing or forwarding one overlaps the transfer of the next.
const PIECE: usize = 1 << 20;
/// How many pieces, or partners, may be under way.
const IN_FLIGHT: usize = 4;
/// Up to this length, the number of steps matters more than the number of bytes.
const SHORT: usize = 64 << 10;

/// Some ranks of a group, by their places in a list.
pub struct Network<'a> {
    turn: &'a Turn<'a>,
    ranks: &'a [u16],
    me: usize,
}

async fn all_done(posted: impl IntoIterator<Item = Posted<'_>>) {
    for message in posted {
        message.done().await;
    }
}

/// Adds a message to those under way, and waits for the oldest if they are too many.
async fn keep_few<'a>(under_way: &mut VecDeque<Posted<'a>>, most: usize, message: Posted<'a>) {
    under_way.push_back(message);
    all_done((under_way.len() > most).then(|| under_way.pop_front()).flatten()).await;
}

impl<'a> Network<'a> {
    pub fn new(turn: &'a Turn<'a>, ranks: &'a [u16], me: usize) -> Self {
        Self { turn, ranks, me }
    }

    /// Places count round and round.
    fn send(&self, place: usize, span: Span) -> Posted<'a> {
        self.turn.send(self.ranks[place % self.ranks.len()], span)
    }

    fn receive(&self, place: usize, span: Span) -> Posted<'a> {
        self.turn.receive(self.ranks[place % self.ranks.len()], span)
    }

    /// The place this many steps before this rank's.
    fn before(&self, steps: usize) -> usize {
        (self.me + 2 * self.ranks.len() - steps) % self.ranks.len()
    }

    /// The parent in a binomial tree, and the children from the one with the fewest descendants on.
    fn tree(&self, root: usize) -> (Option<usize>, Vec<usize>) {
        let own = self.before(root);
        let reach = if own == 0 { self.ranks.len() } else { 1 << own.trailing_zeros() };
        let steps =
            (0..).map(|bit| 1 << bit).take_while(|step| *step < reach && own + step < self.ranks.len());
        ((own > 0).then(|| root + own - reach), steps.map(|step| self.me + step).collect())
    }

    /// Data of many pieces goes down a chain, in which each rank sends it only once.
    pub async fn broadcast(&self, buf: Span, root: usize) {
        let (own, size) = (self.before(root), self.ranks.len());
        let (parent, children) = match buf.len() / PIECE > size {
            true => (
                (own > 0).then(|| self.before(1)),
                (own + 1 < size).then_some(self.me + 1).into_iter().collect(),
            ),
            false => self.tree(root),
        };
        let (mut ahead, mut coming, mut going) = (buf.blocks(PIECE), VecDeque::new(), VecDeque::new());
        for piece in buf.blocks(PIECE) {
            if let Some(parent) = parent {
                coming.extend(
                    ahead.by_ref().take(IN_FLIGHT - coming.len()).map(|piece| self.receive(parent, piece)),
                );
                all_done(coming.pop_front()).await;
            }
            for &child in children.iter().rev() {
                keep_few(&mut going, IN_FLIGHT * children.len(), self.send(child, piece)).await;
            }
        }
        all_done(going).await;
    }

    /// It leaves partial results in the `buf` of the other ranks.
    pub async fn reduce(&self, buf: Span, root: usize, last: Reduction) -> Done {
        let (parent, children) = self.tree(root);
        let scratch = Scratch::new(if children.is_empty() { 0 } else { buf.len() })?;
        for child in children {
            self.receive(child, scratch.span).done().await;
            last.kernel.combine(buf, [buf, scratch.span], 1);
        }
        match parent {
            Some(parent) => self.send(parent, buf).done().await,
            None => last.copy(buf, buf),
        }
        Ok(())
    }

    /// With an empty buffer and no reduction, it is a barrier.
    pub async fn all_reduce(&self, buf: Span, last: Option<Reduction>) -> Done {
        match last {
            Some(last) if buf.len() > SHORT && self.ranks.len() > 1 => {
                self.all_reduce_by_ring(buf, last).await
            }
            _ => self.all_reduce_by_doubling(buf, last).await,
        }
    }

    /// Recursive doubling. The ranks beyond a power of two first hand their data to a neighbour.
    async fn all_reduce_by_doubling(&self, buf: Span, last: Option<Reduction>) -> Done {
        let (me, size, scratch) = (self.me, self.ranks.len(), Scratch::new(buf.len())?);
        let (taking_part, theirs) = (1 << size.ilog2(), scratch.span);
        let paired = 2 * (size - taking_part);
        let combine = |other: usize| {
            let sources = if me < other { [buf, theirs] } else { [theirs, buf] };
            last.inspect(|last| last.kernel.combine(buf, sources, 1));
        };
        if me < paired && me % 2 == 1 {
            self.send(me - 1, buf).done().await;
            self.receive(me - 1, buf).done().await;
            return Ok(());
        }
        if me < paired {
            self.receive(me + 1, theirs).done().await;
            combine(me + 1);
        }
        let own = if me < paired { me / 2 } else { me - paired / 2 };
        for partner in (0..size.ilog2()).map(|bit| own ^ 1 << bit) {
            let other = if partner < paired / 2 { 2 * partner } else { partner + paired / 2 };
            all_done([self.receive(other, theirs), self.send(other, buf)]).await;
            combine(other);
        }
        last.inspect(|last| last.copy(buf, buf));
        all_done((me < paired).then(|| self.send(me + 1, buf))).await;
        Ok(())
    }

    /// Each block goes round the ring once to be reduced, and once more to be copied. A piece moves on as soon as it can.
    async fn all_reduce_by_ring(&self, buf: Span, last: Reduction) -> Done {
        let size = self.ranks.len();
        let block = buf.len().div_ceil(size).next_multiple_of(64);
        let (len, steps) = (PIECE.min(block), 2 * (size - 1));
        let scratch = Scratch::new(IN_FLIGHT * len)?;
        // In each step this rank receives the block before the one that it sends, and sends that in the next step.
        let pieces =
            |step: usize| buf.block(self.before(step), block).blocks(len).map(move |piece| (step, piece));
        let arrivals = || (1..=steps).flat_map(pieces).enumerate();
        let landing = |index, step, piece: Span| match step < size {
            true => scratch.span.block(index % IN_FLIGHT, len).part(0, piece.len()),
            false => piece,
        };
        let mut going: VecDeque<_> = pieces(0).map(|(_, piece)| self.send(self.me + 1, piece)).collect();
        let (mut ahead, mut coming) = (arrivals(), VecDeque::new());
        for (index, (step, piece)) in arrivals() {
            // A piece can come for the second time only after our own send of it, so it may be posted early.
            let next = ahead.by_ref().take(IN_FLIGHT - coming.len());
            coming.extend(
                next.map(|(index, (step, piece))| self.receive(self.before(1), landing(index, step, piece))),
            );
            all_done(coming.pop_front()).await;
            if step < size {
                let divisor = if step == size - 1 { last.divisor } else { 1 };
                last.kernel.combine(piece, [landing(index, step, piece), piece], divisor);
            }
            going.extend((step < steps).then(|| self.send(self.me + 1, piece)));
        }
        all_done(going).await;
        Ok(())
    }

    /// A ring, in which each block ends at its own rank.
    pub async fn reduce_scatter(&self, out: Span, buf: Span, [first, last]: [Reduction; 2]) -> Done {
        let (size, len) = (self.ranks.len(), out.len().min(4 * PIECE));
        let scratch = Scratch::new(2 * len)?;
        for (index, result) in out.blocks(len.max(1)).enumerate() {
            let [partial, coming] = [0, 1].map(|half| scratch.span.block(half, len).part(0, result.len()));
            for step in 1..=size {
                let (own, is_last) =
                    (buf.block(self.before(step), out.len()).block(index, len), step == size);
                let to = if is_last { result } else { partial };
                let own = if first.divisor == 1 { own } else { (first.copy(to, own), to).1 };
                match step {
                    1 if is_last => last.copy(to, own),
                    1 => {}
                    _ => last.kernel.combine(to, [coming, own], if is_last { last.divisor } else { 1 }),
                }
                if !is_last {
                    all_done([
                        self.receive(self.before(1), coming),
                        self.send(self.me + 1, if step == 1 { own } else { to }),
                    ])
                    .await;
                }
            }
        }
        Ok(())
    }

    /// Bruck's algorithm: in each step a rank doubles the run of blocks that it has, which starts with its own.
    pub async fn all_gather(&self, out: Span, buf: Span) {
        let (size, block) = (self.ranks.len(), buf.len());
        copy(self.turn, out.block(self.me, block), buf).await;
        // A run that passes the last block goes on at the first.
        let run = |start: usize, count: usize| {
            let wrapped = (start + count > size).then(|| out.part(0, (start + count - size) * block));
            [out.part(start * block, count * block)].into_iter().chain(wrapped)
        };
        for distance in (0..).map(|bit| 1 << bit).take_while(|distance| *distance < size) {
            let (count, source) = (distance.min(size - distance), (self.me + distance) % size);
            let coming = run(source, count).map(|span| self.receive(source, span));
            let going = run(self.me, count).map(|span| self.send(self.before(distance), span));
            all_done(coming.chain(going).collect::<Vec<_>>()).await;
        }
    }

    pub async fn gather(&self, out: Span, buf: Span, root: usize) {
        if self.me != root {
            return self.send(root, buf).done().await;
        }
        let others = (0..self.ranks.len()).filter(|&place| place != root);
        let coming: Vec<_> = others.map(|place| self.receive(place, out.block(place, buf.len()))).collect();
        copy(self.turn, out.block(root, buf.len()), buf).await;
        all_done(coming).await;
    }

    pub async fn scatter(&self, out: Span, buf: Span, root: usize) {
        if self.me != root {
            return self.receive(root, out).done().await;
        }
        let others = (0..self.ranks.len()).filter(|&place| place != root);
        let going: Vec<_> = others.map(|place| self.send(place, buf.block(place, out.len()))).collect();
        copy(self.turn, out, buf.block(root, out.len())).await;
        all_done(going).await;
    }

    pub async fn all_to_all(&self, call: &Call) {
        let (size, mut under_way) = (self.ranks.len(), VecDeque::new());
        for distance in 1..size {
            let (source, target) = (self.before(distance), (self.me + distance) % size);
            for message in [
                self.receive(source, call.parts(source, size)[0]),
                self.send(target, call.parts(target, size)[1]),
            ] {
                keep_few(&mut under_way, 2 * IN_FLIGHT, message).await;
            }
        }
        let [coming, going] = call.parts(self.me, size);
        copy(self.turn, coming, going).await;
        all_done(under_way).await;
    }
}
