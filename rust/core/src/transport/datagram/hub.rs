//! Who polls, who sleeps, and who wakes whom.
//!
//! The I/O thread sleeps on the devices and one timer. A caller that busy-polls takes a lease:
//! the devices leave the thread's epoll set, and the timer becomes a dead man's switch that the caller keeps
//! pushing ahead. When it fires, the thread takes over again and sends whatever was being held.
//! A caller that sleeps alone keeps the lease, and watches the socket itself: see `watcher`.

mod watcher;

use std::io;

use self::watcher::Watcher;
use crate::sys::fair::FairMutex;
use crate::sys::fd::{Epoll, Timer};
use crate::sys::time::{Clock, MICROSECOND, NEVER};
use crate::transport::datagram::engine::{Engine, Pace, Stream};
use crate::transport::lease::{BUSY_POLL_GAP, LEASE, RENEW_BEFORE, SHORT_LEASE};
use crate::wake::signal::Signal;
use crate::wake::watch::Poller;
use crate::{Error, Result};

/// A thread that has been parked for longer, as a blocked sender is, neither shortens the others' leases
/// nor keeps them from watching.
const LIVELY_FOR: u64 = 2000 * MICROSECOND;
/// The connection manager's, which must outlast its work in Python between two polls.
const MANAGER_LEASE: u64 = 1000 * MICROSECOND;
/// A write this large takes the lease, so that its acks do not wake the I/O thread.
const LONG_WRITE: u64 = 128 << 10;
/// A write below this size is likely to be followed by more, which will be packed with it.
const SHORT_WRITE: u64 = 16 << 10;

struct State {
    engine: Engine,
    /// `None` in virtual time, and once stopped.
    alarm: Option<Alarm>,
    leased: bool,
    last_poll: u64,
    last_renewal: u64,
    /// Callers that are asleep until somebody polls for them.
    parked: usize,
    /// When the last of them parked, the watcher aside.
    parked_at: u64,
    /// The connection manager holds the lease, whoever else comes and goes.
    managed: bool,
    watcher: Watcher,
}

struct Alarm {
    /// What the thread sleeps on. The tests have none, and look at `at` and the lease themselves.
    descriptors: Option<(std::sync::Arc<Epoll>, Timer)>,
    at: u64,
    /// It has been set to end the thread, which a caller that is still polling must not undo.
    is_final: bool,
}

impl Alarm {
    fn set(&mut self, at: u64) {
        if !self.is_final && std::mem::replace(&mut self.at, at) != at {
            self.descriptors.iter().for_each(|(_, timer)| timer.set(at));
        }
    }
}

impl State {
    fn watch_devices(&mut self, watch: bool) {
        let Some(alarm) = &self.alarm else { return };
        let change = if watch { Epoll::add } else { Epoll::remove };
        let descriptors = self.engine.queue_pairs.iter().filter_map(|queue_pair| queue_pair.descriptor);
        let failures = descriptors.filter(|&fd| {
            alarm.descriptors.iter().any(|(epoll, _)| {
                change(epoll, fd).is_err_and(|error| error.kind() != io::ErrorKind::AlreadyExists)
            })
        });
        // If the kernel has no memory to watch a device again, the lease goes on and the timer does the polling.
        self.leased = failures.count() > 0 || !watch;
    }

    #[inline]
    fn lease(&self, now: u64) -> u64 {
        if self.has_lively_sleeper(now) { SHORT_LEASE } else { self.watcher.lease(now) }
    }

    #[inline]
    fn has_lively_sleeper(&self, now: u64) -> bool {
        self.parked > 0 && now < self.parked_at + LIVELY_FOR
    }

    #[inline]
    fn take_lease(&mut self) {
        if !self.leased {
            self.watch_devices(false);
        }
        self.watcher.dismiss();
    }

    #[inline]
    fn hold_lease(&mut self, short: bool, now: u64) {
        self.take_lease();
        if self.managed && !short {
            return;
        }
        let until = now + if short { SHORT_LEASE } else { self.lease(now) };
        // The caller will probably be away for as long as it was last time.
        let away = now.saturating_sub(std::mem::replace(&mut self.last_renewal, now));
        let good = now + RENEW_BEFORE + 2 * away..=until;
        if let Some(alarm) = self.alarm.as_mut().filter(|alarm| !good.contains(&alarm.at)) {
            alarm.set(until);
        }
    }

    /// Makes sure that the thread wakes for the engine's next timer. A lease ends soon enough by itself,
    /// unless it is a watcher's.
    fn keep_timers(&mut self, now: u64) {
        if let Some(alarm) = self.alarm.as_mut().filter(|_| !self.leased || self.watcher.is_watching) {
            alarm.set(alarm.at.min(self.engine.deadline(now)));
        }
    }

    /// Leaves the devices to the thread, or to the watcher if there is one.
    fn hand_over(&mut self, now: u64) {
        self.managed = false;
        if self.leased && !self.watcher.is_watching {
            self.watch_devices(true);
        }
        self.engine.end_burst();
        self.engine.queue_pairs.iter_mut().for_each(|queue_pair| queue_pair.device().arm());
        let next = if self.engine.poll(now) { now } else { self.engine.deadline(now) };
        if let Some(alarm) = &mut self.alarm {
            let is_unwatched = self.leased && !self.watcher.is_watching;
            alarm.set(next.min(if is_unwatched { now + LEASE } else { NEVER }));
        }
    }

    fn park(&mut self, clock: &Clock) {
        (self.parked, self.parked_at) = (self.parked + 1, clock.now());
        if !self.managed {
            self.end_lease(clock);
        }
    }

    fn end_lease(&mut self, clock: &Clock) {
        self.last_poll = 0;
        if self.leased {
            self.hand_over(clock.now());
        }
    }

    #[inline(never)]
    fn wrote(&mut self, clock: &Clock, id: u64, bytes: u64) {
        let now = clock.now();
        self.watcher.on_return(now);
        match self.engine.wrote(id, bytes, now) {
            Pace::Held => self.hold_lease(true, now),
            pace => {
                if pace == Pace::Streaming {
                    self.poll_as_caller(clock, Some(bytes));
                }
                self.keep_timers(now);
                self.engine.resume_burst(clock.now());
            }
        }
    }

    #[inline(never)]
    fn has_read(&mut self, clock: &Clock, id: u64) {
        self.engine.touch(id);
        self.engine.release_held();
        self.poll_as_caller(clock, None);
    }

    /// `wrote` is the size of the write that this follows, if any.
    fn poll_as_caller(&mut self, clock: &Clock, wrote: Option<u64>) {
        // More packing follows a short write, and each change of the lease's length would cost a system call.
        let short = wrote.is_some_and(|bytes| bytes < SHORT_WRITE);
        let mut now = clock.now();
        if wrote >= Some(LONG_WRITE) || self.leased || now.saturating_sub(self.last_poll) < BUSY_POLL_GAP {
            self.hold_lease(short, now);
        }
        let sent = self.engine.stats.packets_sent;
        self.engine.poll(now);
        // Sending can outlast the lease, and the caller has not been away.
        if self.engine.stats.packets_sent != sent {
            now = clock.now();
            if self.leased {
                self.hold_lease(short, now);
            }
        }
        self.last_poll = now;
        self.keep_timers(now);
    }
}

/// An endpoint's engine, behind its lock.
pub struct Hub {
    state: FairMutex<State>,
    pub clock: Clock,
    pub spin_time: u64,
}

impl Hub {
    pub fn new(engine: Engine, clock: Clock, spin_time: u64) -> io::Result<Self> {
        let (mut alarm, mut watcher) = (None, Watcher::default());
        if matches!(clock, Clock::Real) {
            let (epoll, timer) = (Epoll::new()?, Timer::new()?);
            engine
                .queue_pairs
                .iter()
                .filter_map(|queue_pair| queue_pair.descriptor)
                .chain([timer.raw()])
                .try_for_each(|fd| epoll.add(fd))?;
            alarm = Some(Alarm { descriptors: Some((epoll.into(), timer)), at: NEVER, is_final: false });
            watcher = Watcher::new()?;
        }
        let state = FairMutex::new(State {
            engine,
            alarm,
            leased: false,
            last_poll: 0,
            last_renewal: 0,
            parked: 0,
            parked_at: 0,
            managed: false,
            watcher,
        });
        Ok(Self { state, clock, spin_time })
    }

    /// The body of the I/O thread.
    pub fn run(&self) {
        let epoll =
            self.state.lock().alarm.as_ref().and_then(|alarm| Some(alarm.descriptors.as_ref()?.0.clone()));
        while let Some((epoll, is_busy)) = epoll.as_ref().zip(self.round()) {
            if !is_busy {
                epoll.wait();
            }
        }
    }

    /// What the I/O thread does when it wakes. Returns whether to go on at once, or `None` once stopped.
    fn round(&self) -> Option<bool> {
        let (mut state, now) = (self.state.lock_last(), self.clock.now());
        if state.engine.queue_pairs.is_empty() {
            state.alarm = None;
        }
        if now >= state.alarm.as_ref()?.at || !state.leased {
            state.engine.release_held();
            if !state.leased && state.engine.poll(now) {
                return Some(true);
            }
            state.hand_over(now);
        }
        Some(false)
    }

    /// Closes the devices, which ends the I/O thread.
    pub fn stop(&self) {
        let mut state = self.state.lock();
        state.engine.abort_all(self.clock.now());
        state.watcher.dismiss_and_wait();
        std::mem::take(&mut state.engine.queue_pairs).iter_mut().for_each(|queue_pair| queue_pair.flush());
        state.engine.signal.notify();
        state.leased = true;
        if let Some(alarm) = &mut state.alarm {
            alarm.set(0);
            alarm.is_final = true;
        }
    }

    /// Looks at the engine, and starts nothing.
    pub fn inspect<R>(&self, action: impl FnOnce(&mut Engine, u64) -> R) -> R {
        action(&mut self.state.lock().engine, self.clock.now())
    }

    /// Changes the engine, and sends what follows from that.
    pub fn change<R>(&self, action: impl FnOnce(&mut Engine, u64) -> R) -> R {
        let (mut state, now) = (self.state.lock(), self.clock.now());
        let result = action(&mut state.engine, now);
        state.engine.transmit(now);
        state.keep_timers(now);
        result
    }

    #[inline(always)]
    pub fn write<R>(&self, id: u64, action: impl FnOnce(&mut Stream) -> R) -> Result<R> {
        let mut state = self.state.lock();
        let Some(mut stream) = state.engine.stream(id) else { return Err(Error::CLOSED) };
        let before = stream.entry.channel.sender.written;
        let result = action(&mut stream);
        let (bytes, held) = (stream.entry.channel.sender.written - before, stream.entry.held);
        if bytes > 0 && !(held && state.engine.joins_held(bytes)) {
            state.wrote(&self.clock, id, bytes);
        }
        Ok(result)
    }

    #[inline(always)]
    pub fn read<R>(&self, id: u64, action: impl FnOnce(&mut Stream) -> R) -> Result<R> {
        const POLL_EVERY: u64 = 16 << 10;
        let mut state = self.state.lock();
        let Some(mut stream) = state.engine.stream(id) else { return Err(Error::CLOSED) };
        let before = stream.entry.channel.receiver.consumed;
        let result = action(&mut stream);
        // A reader that always finds a message ready must still keep the acks flowing.
        if stream.credit_due || stream.entry.channel.receiver.consumed / POLL_EVERY != before / POLL_EVERY {
            state.has_read(&self.clock, id);
        }
        Ok(result)
    }

    /// One round of polling by a caller that waits.
    pub fn drive(&self) {
        let mut state = self.state.lock_last();
        state.engine.end_burst();
        if !state.watcher.has_just_polled(&self.clock) || state.engine.has_work() {
            state.poll_as_caller(&self.clock, None);
        }
    }

    /// One round of polling by the connection manager, whose lease lasts until `stop_managing` or its timer.
    pub fn manage(&self) {
        let (mut state, now) = (self.state.lock_last(), self.clock.now());
        state.take_lease();
        state.managed = true;
        state.engine.release_held();
        if let Some(alarm) = &mut state.alarm
            && !(now + MANAGER_LEASE / 3..=now + MANAGER_LEASE).contains(&alarm.at)
        {
            alarm.set(now + MANAGER_LEASE);
        }
        state.engine.poll(now);
    }

    pub fn stop_managing(&self) {
        let mut state = self.state.lock();
        if state.managed {
            state.end_lease(&self.clock);
        }
    }
}

impl Poller for Hub {
    fn poll(&self) {
        self.drive();
    }

    fn park(&self) {
        self.state.lock().park(&self.clock);
    }

    fn unpark(&self) {
        self.state.lock().parked -= 1;
    }

    fn sleep(&self, signal: &Signal, ticket: u32, timeout_ns: u64) -> bool {
        self.watch_or_park(signal, ticket, timeout_ns)
    }

    fn spin_time(&self) -> u64 {
        self.spin_time
    }
}

#[cfg(all(test, not(feature = "loom")))]
mod tests;
