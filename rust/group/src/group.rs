//! A group: its members, and the one order in which its collectives run.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use burstwire_core::Error as CoreError;
use burstwire_core::sys::time::{NEVER, SECOND};
use burstwire_core::sys::{lock, spawn, thread_id};
use burstwire_core::transport::shm::board::Board;
use burstwire_core::wake::signal::Signal;
use burstwire_core::wake::wait::{Deadline, Wait};

use crate::call::{Numbered, Signature};
use crate::collectives::{Hosts, Workspace};
use crate::fault::Cause;
use crate::mesh::{Channel, NEXT_PROBE};
use crate::task::{Slot, Work};
use crate::turn::{Stepped, Turn};
use crate::{Call, Error, Id, Kept, Mesh, Outcome, Result, Span, Task};

/// How many finished calls are remembered, for the ranks that ask whether theirs match.
const HISTORY: usize = 1024;
/// The group's thread ends after this long without work.
const THREAD_LIFE: u64 = SECOND;

pub(crate) struct Job {
    pub call: Call,
    pub number: u64,
    pub expires_at: u64,
    pub slot: Arc<Slot>,
}

#[derive(Default)]
struct Queue {
    /// The signatures of the latest calls, of which the last has the number before `next_number`.
    history: VecDeque<Signature>,
    next_number: u64,
    /// The number of the call that has the turn, which has taken the workspace with it.
    running: Option<u64>,
    workspace: Option<Box<Workspace>>,
    /// The thread that is blocked in that call, if it is not the group's own.
    caller: Option<usize>,
    jobs: VecDeque<Job>,
    has_thread: bool,
}

impl Queue {
    #[inline]
    fn count(&mut self, signature: Signature) -> u64 {
        if self.history.len() >= HISTORY + self.jobs.len() {
            self.history.pop_front();
        }
        self.history.push_back(signature);
        self.next_number += 1;
        self.next_number - 1
    }

    fn is_idle(&self) -> bool {
        self.running.is_none() && self.jobs.is_empty()
    }

    #[inline]
    fn take_turn(&mut self, number: u64, caller: Option<usize>) -> Box<Workspace> {
        (self.running, self.caller) = (Some(number), caller);
        self.workspace.take().unwrap_or_default()
    }
}

/// Its queue's lock lies inside the mesh's.
pub struct Group {
    pub(crate) mesh: Arc<Mesh>,
    /// Names the group among the mesh's. Nobody outside the mesh can guess it.
    pub(crate) context: u64,
    pub(crate) members: Arc<[Id]>,
    pub(crate) rank: usize,
    pub(crate) hosts: Hosts,
    pub(crate) board: Mutex<Option<Arc<Board>>>,
    /// A member has died or left, or there is a fault. Until then, no call on one host takes the mesh's lock.
    pub(crate) is_troubled: AtomicBool,
    is_closed: AtomicBool,
    /// A call has raised for a lost rank.
    pub(crate) has_told_loss: AtomicBool,
    queue: Mutex<Queue>,
    /// No job that waits for its turn expires before this.
    pub(crate) first_expiry: AtomicU64,
    has_work: Signal,
    /// In virtual time, the job that has the turn.
    stepped: Mutex<Option<Stepped>>,
}

impl Group {
    /// `None` if this process is no member.
    pub(crate) fn new(mesh: &Arc<Mesh>, context: u64, members: Arc<[Id]>) -> Option<Arc<Self>> {
        let rank = members.iter().position(|&id| id == mesh.me)?;
        let hosts = Hosts::new(members.iter().map(|&id| mesh.places[id as usize].host), rank);
        let (board, is_troubled, is_closed, has_told_loss, queue, has_work, stepped) = Default::default();
        let mesh = mesh.clone();
        Some(Arc::new(Self {
            mesh,
            context,
            members,
            rank,
            hosts,
            board,
            is_troubled,
            is_closed,
            has_told_loss,
            queue,
            first_expiry: NEVER.into(),
            has_work,
            stepped,
        }))
    }

    pub fn mesh(&self) -> &Arc<Mesh> {
        &self.mesh
    }

    pub fn context(&self) -> u64 {
        self.context
    }

    pub fn members(&self) -> &[Id] {
        &self.members
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        let shared = lock(&self.board).as_ref().map_or(0, |board| board.size() as u64);
        vec![
            ("collectives", lock(&self.queue).next_number),
            ("hosts", self.hosts.count() as u64),
            ("shared_memory_bytes", shared),
        ]
    }

    pub(crate) fn has_raised(&self, error: &Error) {
        self.has_told_loss.fetch_or(matches!(error, Error::Lost { .. }), Relaxed);
    }

    /// Makes the call that is under way look at the mesh.
    pub(crate) fn alert(&self) {
        self.is_troubled.store(true, SeqCst);
        lock(&self.board).iter().for_each(|board| board.ring_all());
    }

    pub(crate) fn has_started(&self, number: u64) -> bool {
        number < lock(&self.queue).next_number
    }

    pub(crate) fn signature(&self, number: u64) -> Option<Signature> {
        let queue = lock(&self.queue);
        let age = queue.next_number.checked_sub(number)?;
        queue.history.get(queue.history.len().checked_sub(age as usize)?).copied()
    }

    /// Those of the remembered calls before this number that raised for their arguments.
    pub(crate) fn refused_before(&self, number: u64) -> Vec<Numbered> {
        let queue = lock(&self.queue);
        let numbers = queue.next_number - queue.history.len() as u64..number;
        let calls = numbers.zip(&queue.history).map(|(number, &signature)| Numbered { number, signature });
        calls.filter(|call| call.signature == Signature::REFUSED).collect()
    }

    /// The number of the first call that is not over.
    pub(crate) fn first_unfinished(&self) -> u64 {
        let queue = lock(&self.queue);
        queue.running.or(queue.jobs.front().map(|job| job.number)).unwrap_or(queue.next_number)
    }

    /// Once a closed group has no call left, this lets go of its shared memory and returns `true`.
    pub(crate) fn retire(&self) -> bool {
        let mut queue = lock(&self.queue);
        if queue.is_idle() {
            (queue.workspace, *lock(&self.board)) = (None, None);
        }
        self.has_work.notify();
        queue.is_idle()
    }

    /// Counts a call that has raised for its arguments.
    pub fn refuse(&self) {
        lock(&self.queue).count(Signature::REFUSED);
    }

    fn expiry(&self, timeout: u64) -> u64 {
        if timeout == NEVER { NEVER } else { self.mesh.clock.now().saturating_add(timeout) }
    }

    fn check_usable(&self, queue: &Queue) -> Result<()> {
        match queue.caller {
            _ if self.is_closed() => Err(Error::CLOSED),
            Some(thread) if thread == thread_id() => {
                Err(CoreError::Invalid("this thread is already in a collective of the group").into())
            }
            _ => Ok(()),
        }
    }

    /// Runs a collective to its end. The wait has no deadline: a collective that times out first asks who is missing.
    #[inline]
    pub fn run(self: &Arc<Self>, call: Call, timeout: u64, wait: &mut Wait) -> Result<()> {
        let mut queue = lock(&self.queue);
        self.check_usable(&queue)?;
        if !queue.is_idle() {
            drop(queue);
            let task = self.start(call, timeout, None)?;
            task.wait(wait).inspect_err(|cause| task.give_up(cause.clone()))?;
            return task.result().map(drop);
        }
        let number = queue.count(call.signature);
        let mut workspace = queue.take_turn(number, Some(thread_id()));
        drop(queue);
        let turn = Turn::new(self, Numbered { number, signature: call.signature }, self.expiry(timeout));
        let result = turn.run(&call, &mut workspace, wait);
        self.end_turn(workspace, || ());
        result.inspect_err(|error| self.has_raised(error))
    }

    /// The result shows as the turn becomes free. So a blocking call that follows can run on its own thread, and
    /// a close cannot end first.
    #[inline]
    pub(crate) fn end_turn(&self, workspace: Box<Workspace>, show_result: impl FnOnce()) {
        let mut queue = lock(&self.queue);
        show_result();
        (queue.running, queue.caller, queue.workspace) = (None, None, Some(workspace));
        let has_jobs = !queue.jobs.is_empty();
        drop(queue);
        if has_jobs {
            self.has_work.notify();
        } else if self.is_closed() {
            self.mesh.change(|state| state.has_news = true);
        }
    }

    /// Leaves a collective to the group's thread.
    pub fn start(self: &Arc<Self>, call: Call, timeout: u64, kept: Option<Kept>) -> Result<Task> {
        let (slot, mut queue) = (Slot::new(kept, &self.mesh.returns), lock(&self.queue));
        self.check_usable(&queue)?;
        if !queue.has_thread && self.mesh.has_threads() {
            let group = self.clone();
            spawn("burstwire-coll", move || group.work())
                .map_err(|_| CoreError::Invalid("cannot start a thread"))?;
            queue.has_thread = true;
        }
        let (number, expires_at) = (queue.count(call.signature), self.expiry(timeout));
        self.first_expiry.fetch_min(expires_at, SeqCst);
        // The call that has the turn keeps the time for this one, and wakes by itself only to probe.
        let must_wake = timeout < NEXT_PROBE && !queue.is_idle();
        queue.jobs.push_back(Job { call, number, expires_at, slot: slot.clone() });
        drop(queue);
        if must_wake {
            lock(&self.board).iter().for_each(|board| board.ring_all());
            self.mesh.change(|state| state.has_news = true);
        }
        self.has_work.notify();
        Ok(Task { group: self.clone(), slot, work: Work::Collective })
    }

    /// Whether the time of a job that waits for its turn is up. It says so once.
    #[inline]
    pub(crate) fn has_expired_job(&self, now: u64) -> bool {
        now >= self.first_expiry.load(SeqCst) && {
            let queue = lock(&self.queue);
            let first = queue.jobs.iter().map(|job| job.expires_at).min().unwrap_or(NEVER);
            self.first_expiry.store(if now >= first { NEVER } else { first }, SeqCst);
            now >= first
        }
    }

    fn next_job(queue: &mut Queue) -> Option<(Job, Box<Workspace>)> {
        let job = queue.running.is_none().then(|| queue.jobs.pop_front())??;
        let workspace = queue.take_turn(job.number, None);
        Some((job, workspace))
    }

    /// The body of the group's thread.
    fn work(&self) {
        let mut is_tired = false;
        loop {
            let (ticket, mut queue) = (self.has_work.count(), lock(&self.queue));
            let Some((job, mut workspace)) = Self::next_job(&mut queue) else {
                if queue.jobs.is_empty() && (is_tired || self.is_closed()) {
                    queue.has_thread = false;
                    return;
                }
                drop(queue);
                self.has_work.sleep(ticket, THREAD_LIFE);
                is_tired = !self.has_work.has_changed_since(ticket);
                continue;
            };
            drop(queue);
            let turn = Turn::new(
                self,
                Numbered { number: job.number, signature: job.call.signature },
                job.expires_at,
            );
            let run = || turn.run(&job.call, &mut workspace, &mut Wait::new(&mut Deadline::never(), None));
            let result =
                catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|_| Err(self.mesh.halt_for_bug()));
            self.end_turn(workspace, || job.slot.finish(result.map(|()| Outcome::Nothing)));
        }
    }

    /// In virtual time: does what the group's thread would. Returns when it next has something to do.
    pub(crate) fn drive(self: &Arc<Self>) -> u64 {
        let mut stepped = lock(&self.stepped);
        loop {
            let next = || {
                Self::next_job(&mut lock(&self.queue))
                    .map(|(job, workspace)| Stepped::new(self, job, workspace))
            };
            let Some(mut job) = stepped.take().or_else(next) else { return NEVER };
            if let Some(due) = job.step() {
                *stepped = Some(job);
                return due;
            }
        }
    }

    fn raise(&self, cause: Cause) {
        self.mesh.change(|state| state.raise(self.context, self.first_unfinished(), cause));
    }

    /// Breaks the group, because a caller cannot wait for its collective any longer.
    pub(crate) fn give_up(&self) {
        self.raise(Cause::Failed(CoreError::Interrupted.to_string()));
    }

    fn peer(&self, name: &str, rank: i64) -> Result<Id> {
        let id = usize::try_from(rank)
            .ok()
            .filter(|&rank| rank != self.rank)
            .and_then(|rank| self.members.get(rank));
        let size = self.members.len();
        id.copied()
            .ok_or_else(|| Error::Value(format!("{name}={rank} is no other rank of a group of {size}")))
    }

    pub fn send(self: &Arc<Self>, span: Span, to: i64, tag: i64, kept: Option<Kept>) -> Result<Task> {
        let slot = Slot::new(kept, &self.mesh.returns);
        self.post(Some(self.peer("dst", to)?), true, span, tag, slot)
    }

    pub fn receive(
        self: &Arc<Self>,
        span: Span,
        from: Option<i64>,
        tag: i64,
        kept: Option<Kept>,
    ) -> Result<Task> {
        let slot = Slot::new(kept, &self.mesh.returns);
        self.post(from.map(|from| self.peer("src", from)).transpose()?, false, span, tag, slot)
    }

    fn post(
        self: &Arc<Self>,
        peer: Option<Id>,
        is_send: bool,
        span: Span,
        tag: i64,
        slot: Arc<Slot>,
    ) -> Result<Task> {
        let request =
            self.mesh.change(|state| state.post(self, peer, is_send, Channel::Tag(tag), span, &slot));
        Ok(Task { group: self.clone(), slot, work: Work::Tagged(request) })
    }

    /// Closes the group, and agrees with the other survivors on the next one.
    pub fn shrink(self: &Arc<Self>) -> Result<Task> {
        self.check_usable(&lock(&self.queue))?;
        let slot = Arc::<Slot>::default();
        self.mesh.change(|state| state.shrink(self, &slot));
        self.has_told_loss.store(true, Relaxed);
        self.leave();
        Ok(Task { group: self.clone(), slot, work: Work::Shrink })
    }

    /// Fails the calls that threads are blocked in, and the receives. The task is done once the other transfers are,
    /// and the ranks that were sent a tagged message hold it.
    pub fn close(self: &Arc<Self>) -> Task {
        let slot = Arc::<Slot>::default();
        // A signal handler cannot wait for the call that it has interrupted.
        if lock(&self.queue).caller == Some(thread_id()) {
            self.leave();
            slot.finish(Ok(Outcome::Nothing));
        } else {
            self.begin_close(Some(&slot));
        }
        Task { group: self.clone(), slot, work: Work::Close }
    }

    /// A close that nobody waits for.
    pub fn leave(&self) {
        self.begin_close(None);
    }

    fn begin_close(&self, waiter: Option<&Arc<Slot>>) {
        let queue = lock(&self.queue);
        self.is_closed.store(true, SeqCst);
        let has_caller = queue.caller.is_some();
        drop(queue);
        if has_caller {
            self.raise(Cause::Left(self.mesh.me));
        }
        self.mesh.change(|state| state.close(self.context, waiter));
    }

    /// Closes without finishing anything. The other ranks' calls raise.
    pub fn abort(self: &Arc<Self>) {
        self.has_told_loss.store(true, Relaxed);
        self.is_closed.store(true, SeqCst);
        self.mesh.change(|state| {
            state.abandon_shrink(self.context, CoreError::CLOSED);
            state.abandon_close(self.context);
            if state.is_open(self.context) {
                state.raise(self.context, self.first_unfinished(), Cause::Left(self.mesh.me));
            }
        });
        self.leave();
    }
}
