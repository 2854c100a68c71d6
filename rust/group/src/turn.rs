//! Running one collective: polling it from the wait loop, and ending it when its time is up or its group is broken.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{Context, Poll, Waker};

use burstwire_core::sys::lock;
use burstwire_core::sys::time::NEVER;
use burstwire_core::wake::wait::{Step, Wait, Waitable};

use crate::call::Numbered;
use crate::collectives::{self, Workspace};
use crate::fault::Cause;
use crate::group::Job;
use crate::mesh::{Channel, FIRST_PROBE, NEXT_PROBE, Verdict};
use crate::task::Slot;
use crate::{Call, Error, Group, Id, Outcome, Result, Span};

/// Why the collective has last stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pause {
    Start,
    /// It has moved a piece, and could go on.
    Moved,
    ForLinks,
    /// For the member of this number on the group's board.
    ForBoard(usize),
}

pub struct Turn<'a> {
    pub group: &'a Group,
    pub call: Numbered,
    pause: Cell<Pause>,
    expires_at: Cell<u64>,
    probe_at: Cell<u64>,
    /// When the verdict on the group will be final, if it is waiting for a roll call.
    verdict_at: Cell<u64>,
}

/// A message of a collective. Dropping it takes it back.
pub struct Posted<'a> {
    turn: &'a Turn<'a>,
    request: u64,
    slot: Arc<Slot>,
}

impl Posted<'_> {
    /// It never returns if the message fails, because that breaks the group, which ends the turn.
    pub async fn done(self) {
        while !self.slot.is_done() {
            self.turn.pause(Pause::ForLinks).await;
        }
    }
}

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        if !self.slot.is_done() {
            self.turn.group.mesh.change(|state| state.cancel(self.request, Error::CLOSED));
        }
    }
}

impl<'a> Turn<'a> {
    #[inline]
    pub fn new(group: &'a Group, call: Numbered, expires_at: u64) -> Self {
        let (pause, probe_at, verdict_at) = (Pause::Start.into(), NEVER.into(), NEVER.into());
        Self { group, call, pause, expires_at: expires_at.into(), probe_at, verdict_at }
    }

    #[inline]
    pub fn pause(&self, why: Pause) -> impl Future<Output = ()> {
        let mut has_paused = false;
        self.pause.set(why);
        poll_fn(
            move |_| if std::mem::replace(&mut has_paused, true) { Poll::Ready(()) } else { Poll::Pending },
        )
    }

    fn post(&'a self, rank: u16, is_send: bool, span: Span) -> Posted<'a> {
        let (slot, peer) = (Arc::<Slot>::default(), Some(self.group.members[rank as usize]));
        let request = self
            .group
            .mesh
            .change(|state| state.post(self.group, peer, is_send, Channel::Call(self.call), span, &slot));
        Posted { turn: self, request, slot }
    }

    pub fn send(&'a self, rank: u16, span: Span) -> Posted<'a> {
        self.post(rank, true, span)
    }

    pub fn receive(&'a self, rank: u16, span: Span) -> Posted<'a> {
        self.post(rank, false, span)
    }

    pub fn id_on_board(&self, member: usize) -> Id {
        self.group.members[self.group.hosts.local[member] as usize]
    }

    #[inline]
    pub fn run(&self, call: &Call, workspace: &mut Workspace, wait: &mut Wait) -> Result<()> {
        let mut collective = pin!(collectives::run(self, call, workspace));
        wait.until(self, || Ok(self.attempt(collective.as_mut()))).inspect_err(|_| self.group.give_up())?
    }

    fn raise(&self, cause: Cause) {
        self.group.mesh.change(|state| state.raise(self.group.context, self.call.number, cause));
    }

    fn verdict(&self) -> Option<Error> {
        let verdict = self.group.mesh.change(|state| state.verdict(self.group, self.call.number));
        match verdict {
            Verdict::Sound => None,
            Verdict::RollCall(until) => (self.verdict_at.set(until), None).1,
            Verdict::Broken(error) => Some(error),
        }
    }

    /// Acts on the timers. Returns a member of the board that we wait for and that has left.
    fn keep_time(&self, pause: Pause) -> Option<Id> {
        let (now, Group { mesh, context, .. }) = (self.group.mesh.clock.now(), self.group);
        if now >= self.expires_at.get() || self.group.has_expired_job(now) {
            self.expires_at.set(NEVER);
            self.raise(Cause::Timeout(self.call));
        }
        let Pause::ForBoard(member) = pause else {
            self.probe_at.set(NEVER);
            return None;
        };
        if self.probe_at.get() == NEVER {
            self.probe_at.set(now + FIRST_PROBE);
        }
        let id = self.id_on_board(member);
        if now >= self.probe_at.get() {
            self.probe_at.set(now + NEXT_PROBE);
            mesh.change(|state| state.probe(id, *context, Some(self.call)));
        }
        (self.group.is_troubled.load(SeqCst) && mesh.change(|state| state.has_left(*context, id)))
            .then_some(id)
    }

    #[inline]
    fn attempt(
        &self,
        collective: Pin<&mut impl Future<Output = std::result::Result<(), Cause>>>,
    ) -> Step<Result<()>> {
        let before = self.pause.get();
        let has_moved = before == Pause::ForLinks && self.group.mesh.attend();
        // The bad news is read first, so that the collective still gets whatever came before it.
        let left = if before == Pause::Start { None } else { self.keep_time(before) };
        let broken = self.group.is_troubled.load(SeqCst).then(|| self.verdict()).flatten();
        if let Some(error) = broken.as_ref().filter(|_| before == Pause::Start) {
            return Step::Done(Err(error.clone()));
        }
        // A call that comes too late must not take part, or it would finish where the others have raised.
        if self.verdict_at.get() != NEVER && broken.is_none() {
            self.pause.set(Pause::ForLinks);
            return if before == Pause::ForLinks { Step::Blocked } else { Step::Committed };
        }
        let cause = match (self.verdict_at.get() == NEVER)
            .then(|| collective.poll(&mut Context::from_waker(Waker::noop())))
        {
            Some(Poll::Ready(Ok(()))) => return Step::Done(Ok(())),
            Some(Poll::Ready(Err(cause))) => Some(cause),
            _ => left.filter(|_| broken.is_none() && self.pause.get() == before).map(Cause::Left),
        };
        if let Some(cause) = cause {
            self.raise(cause);
            // The collective is not polled again.
            self.verdict_at.set(0);
            return Step::Committed;
        }
        match (broken, self.pause.get()) {
            (Some(error), _) => Step::Done(Err(error)),
            (_, pause) if pause == Pause::Moved || has_moved => Step::Moved(1),
            // The loop must not sleep on a ticket for what the collective no longer waits for.
            (_, pause) if pause != before => Step::Committed,
            _ => Step::Blocked,
        }
    }

    fn due(&self) -> u64 {
        let expires_at = self.expires_at.get().min(self.group.first_expiry.load(SeqCst));
        expires_at.min(self.probe_at.get()).min(self.verdict_at.get())
    }
}

impl Waitable for Turn<'_> {
    #[inline]
    fn drive(&self) {
        if self.pause.get() == Pause::ForLinks {
            self.group.mesh.drive();
        }
    }

    fn spin_time(&self) -> u64 {
        self.group.mesh.spin_time
    }

    fn arm(&self) -> u32 {
        match (self.pause.get(), &*lock(&self.group.board)) {
            (Pause::ForBoard(member), Some(board)) => board.arm(member),
            _ => self.group.mesh.arm(),
        }
    }

    fn sleep(&self, ticket: u32, timeout_ns: u64) -> bool {
        let (board, left) =
            (lock(&self.group.board).clone(), self.due().saturating_sub(self.group.mesh.clock.now()));
        match (self.pause.get(), board) {
            (Pause::ForBoard(member), Some(board)) => board.sleep(member, ticket, timeout_ns.min(left)),
            _ => self.group.mesh.sleep(ticket, timeout_ns.min(left)),
        }
    }
}

/// A job that has the turn, in virtual time.
pub struct Stepped {
    job: Pin<Box<dyn Future<Output = ()>>>,
    due: Arc<AtomicU64>,
}

// SAFETY: the future owns all that it borrows, so its cells move from thread to thread only together with it.
unsafe impl Send for Stepped {}

impl Stepped {
    pub fn new(group: &Arc<Group>, job: Job, mut workspace: Box<Workspace>) -> Self {
        let (group, due) = (group.clone(), Arc::<AtomicU64>::default());
        let next = due.clone();
        let job = async move {
            let turn = Turn::new(
                &group,
                Numbered { number: job.number, signature: job.call.signature },
                job.expires_at,
            );
            let mut collective = Box::pin(collectives::run(&turn, &job.call, &mut workspace));
            let result = poll_fn(|_| {
                loop {
                    match turn.attempt(collective.as_mut()) {
                        Step::Done(result) => return Poll::Ready(result),
                        Step::Blocked => return (next.store(turn.due(), Relaxed), Poll::Pending).1,
                        Step::Moved(_) | Step::Committed => {}
                    }
                }
            });
            let result = result.await;
            drop(collective);
            group.end_turn(workspace, || job.slot.finish(result.map(|()| Outcome::Nothing)));
        };
        Self { job: Box::pin(job), due }
    }

    /// Returns when its next timer is due, or `None` once it is over.
    pub fn step(&mut self) -> Option<u64> {
        self.job
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
            .is_pending()
            .then(|| self.due.load(Relaxed))
    }
}
