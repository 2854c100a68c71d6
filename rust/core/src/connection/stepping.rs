//! Running an operation's steps for a task of an event loop, which must never sleep or run for long.

use super::Connection;
use crate::Result;
use crate::poller::Reactor;
use crate::sys::time::now;
use crate::transport::shm::Interest;
use crate::wake::wait::{Step, Waitable, spin_once};

/// Why a run of steps ended.
#[derive(Debug, PartialEq, Eq)]
pub enum Halt<T> {
    Done(T),
    Blocked,
    /// It could go on, but its time is up. A deadline counts only if it `may_expire`.
    Paused {
        may_expire: bool,
    },
}

/// The terms of one run of steps.
pub struct Stint<'a> {
    /// When the task must let others run.
    pub until: u64,
    /// Whether to give the device a turn before counting as blocked.
    pub drive: bool,
    /// How long to spin when blocked, unless one of this reactor's other tasks becomes ready.
    pub spin: Option<(u64, &'a Reactor)>,
    /// The bytes that the operation has moved, over all its runs.
    pub moved: &'a mut usize,
    /// Set by a spin: whether the last one ended in progress.
    pub spin_paid: Option<bool>,
}

impl Connection {
    pub fn run_steps<T>(
        &self,
        interest: Interest,
        stint: &mut Stint,
        mut step: impl FnMut() -> Result<Step<T>>,
    ) -> Result<Halt<T>> {
        let waiting = self.waiting_for(interest);
        let (mut blocked_since, mut spun) = (None, false);
        loop {
            let step = step()?;
            if !matches!(step, Step::Blocked) {
                blocked_since = None;
                stint.spin_paid = std::mem::take(&mut spun).then_some(true).or(stint.spin_paid);
            }
            match step {
                Step::Done(value) => return Ok(Halt::Done(value)),
                Step::Committed => {}
                Step::Moved(bytes) => {
                    *stint.moved += bytes;
                    if now() >= stint.until {
                        return Ok(Halt::Paused { may_expire: bytes > 0 && *stint.moved > waiting.grace() });
                    }
                }
                Step::Blocked if !stint.drive => return Ok(Halt::Blocked),
                Step::Blocked => {
                    let now = now();
                    if let Some(since) = blocked_since {
                        let Some((longest, reactor)) = stint.spin else { return Ok(Halt::Blocked) };
                        if reactor.has_news() {
                            return Ok(Halt::Blocked);
                        }
                        if now - since >= longest.min(waiting.spin_time()) || !spin_once(now, now - since) {
                            stint.spin_paid = Some(false);
                            return Ok(Halt::Blocked);
                        }
                        spun = true;
                    }
                    blocked_since.get_or_insert(now);
                    waiting.drive();
                }
            }
        }
    }
}
