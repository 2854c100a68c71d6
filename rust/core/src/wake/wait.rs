//! The one loop in which everything waits: try, drive, spin, then sleep.

use super::signal::Signal;
use super::spin::{self, History};
use crate::sys::time::{MILLISECOND, NEVER, SECOND, now};
use crate::{Error, Result, sys};

/// How often a wait asks whether it was interrupted. Only the main thread runs signal handlers.
const CHECK_EVERY: u64 = 50 * MILLISECOND;
const CHECK_ELSEWHERE: u64 = SECOND;

thread_local! {
    static SPINS: History = const { History::new() };
}

/// What one attempt at an operation came to.
#[derive(Debug, PartialEq, Eq)]
pub enum Step<T> {
    Done(T),
    /// It moved this many bytes, and may be given up here.
    Moved(usize),
    /// It moved, and must not be given up.
    Committed,
    Blocked,
}

impl<T> Step<T> {
    pub fn from_option(value: Option<T>) -> Self {
        value.map_or(Self::Blocked, Self::Done)
    }

    /// The value of a step that is done. Any other step is the `Err`, for a caller to pass on.
    pub fn value<U>(self) -> std::result::Result<T, Step<U>> {
        match self {
            Self::Done(value) => Ok(value),
            Self::Moved(bytes) => Err(Step::Moved(bytes)),
            Self::Committed => Err(Step::Committed),
            Self::Blocked => Err(Step::Blocked),
        }
    }

    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Step<U> {
        self.value().map_or_else(|step| step, |value| Step::Done(change(value)))
    }
}

/// The value of a step that is done. Any other step ends the function.
macro_rules! done {
    ($step:expr) => {
        match $step.value() {
            Ok(value) => value,
            Err(step) => return Ok(step),
        }
    };
}

pub(crate) use done;

/// What a blocked operation needs of its link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Interest {
    Data,
    Room,
}

/// What a blocked operation waits on.
pub trait Waitable {
    /// Does the work that might unblock it.
    fn drive(&self) {}
    fn spin_time(&self) -> u64 {
        0
    }
    /// The operation may move this many bytes before its deadline counts.
    fn grace(&self) -> usize {
        0
    }
    /// Asks to be woken. The operation is tried once more before `sleep`.
    fn arm(&self) -> u32;
    /// Returns whether a signal of the operating system ended the sleep.
    fn sleep(&self, ticket: u32, timeout_ns: u64) -> bool;
}

impl Waitable for Signal {
    fn arm(&self) -> u32 {
        Signal::arm(self)
    }

    fn sleep(&self, ticket: u32, timeout_ns: u64) -> bool {
        Signal::sleep(self, ticket, timeout_ns)
    }
}

/// Who runs the loop: a thread, which sleeps in it, or a task, which has to leave it instead.
pub trait Waiter<On> {
    /// Why the loop ended without a value.
    type Stop: From<Error>;

    /// Comes after each attempt that may be given up. The deadline counts only if the attempt `may_expire`.
    fn check(&mut self, now: u64, blocked: bool, may_expire: bool) -> std::result::Result<(), Self::Stop>;
    /// The bytes that the call has moved so far.
    fn moved(&mut self) -> &mut usize;
    /// Whether to go on spinning in a wait that has lasted `waited`.
    fn may_spin(&self, waited: u64) -> bool;
    fn record_spin(&self, outcome: fn(&History));
    fn arm(&mut self, on: &On);
    fn sleep(&mut self, on: &On, now: u64) -> std::result::Result<(), Self::Stop>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Moving,
    Driven,
    Spinning,
    Armed { slept: bool },
    Woken,
}

pub fn run<On: Waitable, W: Waiter<On>, T>(
    waiter: &mut W,
    on: &On,
    mut attempt: impl FnMut() -> Result<Step<T>>,
) -> std::result::Result<T, W::Stop> {
    let (mut stage, mut blocked_since) = (Stage::Moving, 0);
    loop {
        let step = attempt()?;
        if !matches!(step, Step::Blocked) && std::mem::replace(&mut stage, Stage::Moving) == Stage::Spinning {
            waiter.record_spin(History::paid);
        }
        match step {
            Step::Done(value) => return Ok(value),
            Step::Committed => continue,
            Step::Moved(bytes) => {
                *waiter.moved() += bytes;
                let may_expire = bytes > 0 && *waiter.moved() > on.grace();
                waiter.check(now(), false, may_expire)?;
                continue;
            }
            Step::Blocked => {}
        }
        let now = now();
        // The device gets one turn even when there is no time at all.
        waiter.check(now, true, stage != Stage::Moving)?;
        let waited = now - blocked_since;
        stage = match stage {
            Stage::Moving => {
                blocked_since = now;
                on.drive();
                Stage::Driven
            }
            Stage::Driven | Stage::Spinning
                if waited < on.spin_time() && waiter.may_spin(waited) && spin::once(now, waited) =>
            {
                on.drive();
                Stage::Spinning
            }
            Stage::Armed { slept } => {
                if !slept && on.spin_time() > 0 {
                    waiter.record_spin(History::slept);
                }
                waiter.sleep(on, now)?;
                Stage::Woken
            }
            _ => {
                waiter.arm(on);
                Stage::Armed { slept: stage == Stage::Woken }
            }
        };
    }
}

/// The time that a call may take in all, over any number of operations.
#[derive(Clone, Copy)]
pub struct Deadline {
    timeout_ns: u64,
    /// Set at the first wait, so that a call that is ready reads no clock.
    at: Option<u64>,
    next_check: u64,
}

impl Deadline {
    #[inline]
    pub fn after(timeout_ns: u64) -> Self {
        Self { timeout_ns, at: None, next_check: 0 }
    }

    #[inline]
    pub fn never() -> Self {
        Self::after(NEVER)
    }

    #[inline]
    pub fn may_block(&self) -> bool {
        self.timeout_ns > 0
    }

    /// The nanoseconds that remain. The first call starts the clock.
    pub fn left(&mut self, now: u64) -> u64 {
        let at = self.at.get_or_insert_with(|| {
            self.next_check = now + CHECK_EVERY;
            now.saturating_add(self.timeout_ns)
        });
        at.saturating_sub(now)
    }
}

/// A thread that waits.
pub struct Wait<'a> {
    pub deadline: &'a mut Deadline,
    /// Called with no lock held; `true` ends the wait with `Error::Interrupted`.
    interrupted: Option<&'a mut dyn FnMut() -> bool>,
    ticket: u32,
    moved: usize,
}

impl<'a> Wait<'a> {
    pub fn new(deadline: &'a mut Deadline, interrupted: Option<&'a mut dyn FnMut() -> bool>) -> Self {
        Self { deadline, interrupted, ticket: 0, moved: 0 }
    }

    pub fn until<T>(&mut self, on: &impl Waitable, attempt: impl FnMut() -> Result<Step<T>>) -> Result<T> {
        run(self, on, attempt)
    }
}

impl<On: Waitable> Waiter<On> for Wait<'_> {
    type Stop = Error;

    fn check(&mut self, now: u64, _blocked: bool, may_expire: bool) -> Result<()> {
        let left = self.deadline.left(now);
        if let Some(interrupted) = self.interrupted.as_mut().filter(|_| now >= self.deadline.next_check) {
            self.deadline.next_check = now + CHECK_EVERY;
            if interrupted() {
                return Err(Error::Interrupted);
            }
        }
        if left == 0 && may_expire { Err(Error::Timeout) } else { Ok(()) }
    }

    fn moved(&mut self) -> &mut usize {
        &mut self.moved
    }

    fn may_spin(&self, _waited: u64) -> bool {
        SPINS.with(History::is_promising)
    }

    fn record_spin(&self, outcome: fn(&History)) {
        SPINS.with(outcome);
    }

    fn arm(&mut self, on: &On) {
        self.ticket = on.arm();
    }

    fn sleep(&mut self, on: &On, now: u64) -> Result<()> {
        let longest = match self.interrupted {
            None => NEVER,
            Some(_) if sys::is_main_thread() => CHECK_EVERY,
            Some(_) => CHECK_ELSEWHERE,
        };
        if on.sleep(self.ticket, self.deadline.left(now).min(longest)) {
            self.deadline.next_check = 0;
        }
        Ok(())
    }
}
