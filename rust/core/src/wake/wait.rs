//! The one loop in which every blocking call waits: try, drive, spin, then sleep.

use std::cell::Cell;

use crate::sys::time::{MICROSECOND, MILLISECOND, NEVER, SECOND, now};
use crate::wake::signal::Signal;

use crate::{Error, Result, sys};

/// How often a wait asks whether it was interrupted. Only the main thread runs signal handlers.
const SLICE: u64 = 50 * MILLISECOND;
const SLICE_ELSEWHERE: u64 = SECOND;
/// Spinning starts to offer the core to others after this long.
const HOT_SPIN: u64 = 10 * MICROSECOND;
/// A yield that takes longer than this has let another thread run.
const LONELY_YIELD: u64 = 1500;
/// One that takes this long has met a thread that keeps the core, and sleeping gets it back sooner.
const COSTLY_YIELD: u64 = MILLISECOND;

/// After this many waits in a row that ended in a sleep, only every `RETRY_SPIN`th spins first.
const GIVE_UP_SPIN: u32 = 4;
const RETRY_SPIN: u32 = 8;

thread_local! {
    static FUTILE_SPINS: Cell<u32> = const { Cell::new(0) };
    /// Whether this thread shares its core, maybe with the very peer that it waits for.
    static CROWDED: Cell<bool> = const { Cell::new(false) };
    static NO_YIELD_UNTIL: Cell<u64> = const { Cell::new(0) };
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

    fn at(&mut self, now: u64) -> u64 {
        *self.at.get_or_insert_with(|| {
            self.next_check = now + SLICE;
            now.saturating_add(self.timeout_ns)
        })
    }
}

pub struct Wait<'a> {
    pub deadline: &'a mut Deadline,
    /// Called with no lock held; `true` ends the wait with `Error::Interrupted`.
    pub interrupted: &'a mut dyn FnMut() -> bool,
}

impl Wait<'_> {
    pub fn until<T>(
        &mut self,
        on: &impl Waitable,
        mut attempt: impl FnMut() -> Result<Step<T>>,
    ) -> Result<T> {
        let mut blocked_since = None;
        let mut ticket = None;
        let (mut moved, mut spun, mut slept) = (0, false, false);
        loop {
            let step = attempt()?;
            if blocked_since.is_some() && !matches!(step, Step::Blocked) {
                if spun || slept {
                    FUTILE_SPINS.set(if slept { FUTILE_SPINS.get().wrapping_add(1) } else { 0 });
                }
                (blocked_since, ticket, spun, slept) = (None, None, false, false);
            }
            match step {
                Step::Done(value) => return Ok(value),
                Step::Committed => {}
                Step::Moved(bytes) => {
                    moved += bytes;
                    self.check(now(), bytes > 0 && moved > on.grace())?;
                }
                Step::Blocked => {
                    let now = now();
                    // The device gets one turn even when there is no time at all.
                    let left = self.check(now, blocked_since.is_some())?;
                    let first = blocked_since.is_none();
                    let waited = now - *blocked_since.get_or_insert(now);
                    if let Some(ticket) = ticket.take() {
                        let slice = if sys::is_main_thread() { SLICE } else { SLICE_ELSEWHERE };
                        slept = true;
                        if on.sleep(ticket, left.min(slice)) {
                            self.deadline.next_check = 0;
                        }
                    } else if first {
                        on.drive();
                    } else if !slept && waited < on.spin_time() && spin(now, waited) {
                        spun = true;
                        on.drive();
                    } else {
                        ticket = Some(on.arm());
                    }
                }
            }
        }
    }

    /// Returns the time left.
    fn check(&mut self, now: u64, may_expire: bool) -> Result<u64> {
        let left = self.deadline.at(now).saturating_sub(now);
        if now >= self.deadline.next_check {
            self.deadline.next_check = now + SLICE;
            if (self.interrupted)() {
                return Err(Error::Interrupted);
            }
        }
        if left == 0 && may_expire { Err(Error::Timeout) } else { Ok(left) }
    }
}

/// Whether spinning without a system call can pay: it cannot while the peer needs this core.
#[inline]
pub fn has_own_core() -> bool {
    !CROWDED.get()
}

/// One round of spinning. Returns `false` when sleeping is the better way to wait.
fn spin(started: u64, waited: u64) -> bool {
    is_worth_spinning(FUTILE_SPINS.get()) && spin_once(started, waited)
}

/// Whether to spin after `futile` waits in a row that ended in a sleep.
pub(crate) fn is_worth_spinning(futile: u32) -> bool {
    futile < GIVE_UP_SPIN || futile.is_multiple_of(RETRY_SPIN)
}

/// `spin`, for a caller that keeps its own record of whether spinning pays.
pub(crate) fn spin_once(started: u64, waited: u64) -> bool {
    if waited < HOT_SPIN && has_own_core() {
        std::hint::spin_loop();
        return true;
    }
    if started < NO_YIELD_UNTIL.get() {
        return false;
    }
    std::thread::yield_now();
    let took = now() - started;
    CROWDED.set((LONELY_YIELD..COSTLY_YIELD).contains(&took));
    if took >= COSTLY_YIELD {
        NO_YIELD_UNTIL.set(started + 20 * took.min(10 * MILLISECOND));
    }
    true
}
