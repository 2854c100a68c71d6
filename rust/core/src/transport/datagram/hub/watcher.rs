//! A caller that sleeps alone, or beside threads that have long been asleep, is woken by the socket itself, and
//! not by way of the I/O thread.
//!
//! This caller, the watcher, keeps the lease while it sleeps. The thread is then left with the engine's timers.
//! A caller that starts to poll dismisses the watcher, which every datagram would otherwise wake in vain.

use std::io;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};

use super::{Hub, LEASE, State};
use crate::sys::event::Event;
use crate::sys::time::{Clock, MICROSECOND, MILLISECOND, now};
use crate::sys::{fd, lock};
use crate::wake::signal::{Observer, Signal};
use crate::wake::spin;
use crate::wake::watch::Poller;

/// The lease of a caller that has been prompt, or that queues for its core. One setting of the timer then covers
/// several of its sleeps or turns.
pub(super) const LONG_LEASE: u64 = 4 * MILLISECOND;
/// A watcher is prompt if it sends or sleeps again this soon after it woke, so many times in a row.
const PROMPT_TIME: u64 = 100 * MICROSECOND;
const PROMPT_STREAK: u32 = 4;
const PROMPT_LASTS: u64 = 20 * MILLISECOND;

/// How other threads reach the watcher.
struct Waker {
    event: Event,
    /// Held while the watcher is in the kernel, where it keeps the socket's port bound.
    in_poll: Mutex<()>,
}

impl Observer for Waker {
    fn changed(&self) {
        self.event.set();
    }
}

#[derive(Default)]
pub(super) struct Watcher {
    /// `None` in virtual time, and once the hub has stopped.
    waker: Option<Arc<Waker>>,
    pub is_watching: bool,
    /// A watcher has yet to come back from the kernel, though it may have been dismissed.
    pub is_present: bool,
    began_at: u64,
    prompt_until: u64,
    streak: u32,
    woke_at: Option<u64>,
    /// Until then, one look at the socket can be left out.
    fresh_until: u64,
    last_sleep: u64,
}

impl Watcher {
    pub fn new() -> io::Result<Self> {
        let waker = Waker { event: Event::new()?, in_poll: Mutex::default() };
        Ok(Self { waker: Some(waker.into()), ..Self::default() })
    }

    #[inline]
    pub fn lease(&self, now: u64) -> u64 {
        if now < self.prompt_until || spin::queues_for_core(now) { LONG_LEASE } else { LEASE }
    }

    /// Whether a prompt watcher has only just looked at the socket. It says so once for each wake-up.
    #[inline]
    pub fn has_just_polled(&mut self, clock: &Clock) -> bool {
        self.fresh_until > 0 && clock.now() < std::mem::take(&mut self.fresh_until)
    }

    /// A caller has sent, or is about to sleep.
    #[inline]
    pub fn on_return(&mut self, now: u64) {
        if let Some(woke_at) = self.woke_at.take() {
            self.streak = if now < woke_at + PROMPT_TIME { self.streak.saturating_add(1) } else { 0 };
            self.prompt_until = if self.streak >= PROMPT_STREAK { now + PROMPT_LASTS } else { 0 };
        }
    }

    #[inline]
    pub fn dismiss(&mut self) {
        if std::mem::take(&mut self.is_watching) {
            self.waker.iter().for_each(|waker| waker.event.set());
        }
    }

    /// After this the socket may be closed, and nobody watches again.
    pub fn dismiss_and_wait(&mut self) {
        self.dismiss();
        self.waker.take().into_iter().for_each(|waker| drop(lock(&waker.in_poll)));
    }
}

impl State {
    pub(super) fn is_alone(&self, now: u64) -> bool {
        !(self.has_lively_sleeper(now) || self.managed || self.watcher.is_present)
    }

    /// The descriptor to sleep on, if a caller that is about to sleep may be the watcher.
    fn watchable(&mut self, now: u64) -> Option<RawFd> {
        let is_alone = self.is_alone(now);
        let [queue_pair] = &mut self.engine.queue_pairs[..] else { return None };
        queue_pair.descriptor.filter(|_| is_alone && !queue_pair.device().needs_arming())
    }

    pub(super) fn begin_watch(&mut self, now: u64) {
        self.take_lease();
        (self.parked, self.watcher.began_at) = (self.parked + 1, now);
        (self.watcher.is_watching, self.watcher.is_present) = (true, true);
        self.engine.end_burst();
        self.engine.transmit(now);
        self.engine.drop_stale_timers(now + LONG_LEASE);
        self.watcher.on_return(now);
        let (due, lease_end) = (self.engine.deadline(now), now + self.watcher.lease(now));
        let wakes_by = now + self.watcher.last_sleep * 3 / 2;
        if let Some(alarm) = self.alarm.as_mut().filter(|alarm| !(wakes_by..=due).contains(&alarm.at)) {
            alarm.set(if wakes_by < lease_end { due.min(lease_end) } else { due });
        }
    }

    /// The watcher has woken, and is no longer parked.
    pub(super) fn end_watch(&mut self, now: u64) {
        (self.parked, self.watcher.is_watching, self.watcher.is_present) = (self.parked - 1, false, false);
        (self.watcher.last_sleep, self.last_renewal) = (now.saturating_sub(self.watcher.began_at), now);
        if self.has_lively_sleeper(now) {
            return self.hand_over(now);
        }
        self.watcher.woke_at = Some(now);
        self.watcher.fresh_until = if now < self.watcher.prompt_until { now + PROMPT_TIME } else { 0 };
        if let Some(alarm) = &mut self.alarm {
            alarm.set(alarm.at.min(now + self.watcher.lease(now)));
        }
        self.engine.poll(now);
    }
}

impl Hub {
    /// Returns whether a signal of the operating system ended the sleep.
    pub(super) fn watch_or_park(&self, signal: &Signal, ticket: u32, mut timeout_ns: u64) -> bool {
        let (mut state, began_at) = (self.state.lock(), now());
        if let Some((socket, waker)) = state.watchable(began_at).zip(state.watcher.waker.clone()) {
            let in_poll = lock(&waker.in_poll);
            state.begin_watch(began_at);
            drop(state);
            let events = waker.sleep(socket, signal, ticket, timeout_ns);
            drop(in_poll);
            let is_interrupted =
                events.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::Interrupted);
            let (mut state, now) = (self.state.lock(), now());
            if state.watcher.is_watching && (events.is_ok() || is_interrupted) {
                if events.is_ok_and(|events| events & libc::POLLERR != 0) {
                    state.engine.queue_pairs.iter_mut().for_each(|queue_pair| queue_pair.device().arm());
                }
                state.end_watch(now);
                return is_interrupted;
            }
            // It was dismissed, or the kernel refused the call. It sleeps on, as any parked caller does.
            (state.watcher.is_present, state.parked_at) = (false, state.parked_at.max(began_at));
            if std::mem::take(&mut state.watcher.is_watching) {
                state.hand_over(now);
            }
            timeout_ns = if is_interrupted { 0 } else { timeout_ns.saturating_sub(now - began_at) };
            drop(state);
            let is_interrupted = signal.sleep(ticket, timeout_ns) || is_interrupted;
            self.unpark();
            return is_interrupted;
        }
        state.park(&self.clock);
        drop(state);
        let is_interrupted = signal.sleep(ticket, timeout_ns);
        self.unpark();
        is_interrupted
    }
}

impl Waker {
    /// Sleeps until the socket or the signal has news, and returns the socket's `poll` events.
    fn sleep(
        self: &Arc<Self>,
        socket: RawFd,
        signal: &Signal,
        ticket: u32,
        timeout_ns: u64,
    ) -> io::Result<i16> {
        let observer: Arc<dyn Observer> = self.clone();
        signal.observe(observer.clone());
        let timeout_ns = if signal.has_changed_since(ticket) { 0 } else { timeout_ns };
        let events = fd::poll([socket, self.event.raw()], timeout_ns);
        signal.forget(&observer);
        let [of_socket, of_event] = events?;
        if of_event != 0 {
            self.event.clear();
        }
        Ok(of_socket)
    }
}
