//! Who serves the sockets, and when.
//!
//! The thread `burstwire-tcp` sleeps on all of them and one timer. As in the datagram hub, a caller that busy-polls
//! takes a lease: the thread then sleeps on the timer alone, which the caller keeps pushing ahead.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::socket::Socket;
use super::sockets::Sockets;
use crate::sys::fd::{Timer, poll};
use crate::sys::time::{MILLISECOND, NEVER};
use crate::transport::lease::{BUSY_POLL_GAP, LEASE, RENEW_BEFORE, SHORT_LEASE};
use crate::transport::liveness::Keepalive;
use crate::wake::watch::Poller;

const ACK_DELAY: u64 = 5 * MILLISECOND;
const SWEEP_EVERY: u64 = 25 * MILLISECOND;

const SOON: usize = 0;
const LATER: usize = 1;

pub(super) struct Schedule {
    /// `None` once stopped.
    timer: Option<Arc<Timer>>,
    /// When the timer fires. During a lease, that is its end.
    alarm: u64,
    is_leased: bool,
    /// Whether the thread sleeps on the timer alone.
    is_thread_aside: bool,
    /// Callers that are asleep until somebody polls for them.
    parked: usize,
    last_poll: u64,
    last_renewal: u64,
    last_round: u64,
    /// Sockets with work that no event will announce: for the next round, and for `later_at`.
    lists: [Vec<Arc<Socket>>; 2],
    /// Whether one of the first has small messages that wait for company.
    has_held: bool,
    later_at: u64,
    sweep_at: u64,
    keepalive: Keepalive,
}

impl Schedule {
    pub fn new(timer: Timer, peer_timeout: u64) -> Self {
        Self {
            timer: Some(timer.into()),
            alarm: NEVER,
            is_leased: false,
            is_thread_aside: false,
            parked: 0,
            last_poll: 0,
            last_renewal: 0,
            last_round: 0,
            lists: Default::default(),
            has_held: false,
            later_at: NEVER,
            sweep_at: NEVER,
            keepalive: Keepalive::new(peer_timeout),
        }
    }

    fn set_alarm(&mut self, at: u64) {
        if std::mem::replace(&mut self.alarm, at) != at {
            self.timer.iter().for_each(|timer| timer.set(at));
        }
    }

    fn next_timer(&self) -> u64 {
        self.later_at.min(self.sweep_at).min(self.keepalive.next_tick)
    }

    /// Makes sure that the thread wakes for the next timer. A lease ends soon enough by itself.
    fn keep_timers(&mut self) {
        if !self.is_leased {
            self.set_alarm(self.alarm.min(self.next_timer()));
        }
    }

    fn hold_lease(&mut self, now: u64) {
        let until = now + if self.has_held || self.parked > 0 { SHORT_LEASE } else { LEASE };
        // The caller will probably be away for as long as it was last time.
        let away = now.saturating_sub(std::mem::replace(&mut self.last_renewal, now));
        if !(now + RENEW_BEFORE + 2 * away..=until).contains(&self.alarm) {
            self.set_alarm(until);
        }
        self.is_leased = true;
    }

    /// Leaves the sockets to the thread.
    fn hand_over(&mut self) {
        self.last_poll = 0;
        if std::mem::take(&mut self.is_leased) {
            let has_work = self.is_thread_aside || !self.lists[SOON].is_empty();
            self.set_alarm(if has_work { 0 } else { self.next_timer() });
        }
    }

    fn list(&mut self, which: usize, socket: &Arc<Socket>) {
        if self.timer.is_some() && !socket.is_listed[which].swap(true, SeqCst) {
            self.lists[which].push(socket.clone());
        }
    }

    fn take(&mut self, which: usize) -> Vec<Arc<Socket>> {
        let list = std::mem::take(&mut self.lists[which]);
        list.iter().for_each(|socket| socket.is_listed[which].store(false, SeqCst));
        list
    }

    pub fn stop(&mut self) {
        self.set_alarm(0);
        (self.timer, self.lists) = Default::default();
    }
}

impl Sockets {
    /// The body of the thread.
    pub fn run(&self) {
        let (timer, epoll) = (self.schedule.lock().timer.clone(), self.epoll());
        let Some((timer, epoll)) = timer.zip(epoll) else { return };
        loop {
            let mut schedule = self.schedule.lock_last();
            if schedule.timer.is_none() {
                return;
            }
            schedule.is_leased &= self.hub.clock.now() < schedule.alarm;
            schedule.is_thread_aside = false;
            if !schedule.is_leased {
                drop(schedule);
                let is_busy = self.round(false);
                schedule = self.schedule.lock();
                if !schedule.is_leased && (is_busy || !schedule.lists[SOON].is_empty()) {
                    continue;
                }
            }
            schedule.is_thread_aside = schedule.is_leased;
            if !schedule.is_leased {
                let next = schedule.next_timer();
                schedule.set_alarm(next);
            }
            let descriptors = [timer.raw(), if schedule.is_leased { -1 } else { epoll.raw() }];
            drop(schedule);
            poll(descriptors, NEVER).ok();
        }
    }

    /// One bounded round of everything. Returns whether any socket had changed.
    pub fn round(&self, is_caller: bool) -> bool {
        let (mut schedule, now) = (self.schedule.lock(), self.hub.clock.now());
        let (soon, patient) = (schedule.take(SOON), is_caller.then_some(now));
        let is_due = |at: &mut u64| (now >= *at).then(|| *at = NEVER).is_some();
        let later = if is_due(&mut schedule.later_at) { schedule.take(LATER) } else { Vec::new() };
        let sweeps = is_due(&mut schedule.sweep_at);
        let ticks = now >= schedule.keepalive.next_tick;
        (schedule.has_held, schedule.last_round) = (false, now);
        drop(schedule);
        for (socket, acks) in soon.iter().map(|s| (s, false)).chain(later.iter().map(|s| (s, true))) {
            socket.send(acks);
            socket.receive(patient);
        }
        let is_busy = self.serve_changed(patient);
        if sweeps && self.sweep(now) {
            self.sweep_later();
        }
        if ticks {
            self.tick(now);
        }
        is_busy
    }

    fn tick(&self, now: u64) {
        let mut schedule = self.schedule.lock();
        if now < schedule.keepalive.next_tick {
            return;
        }
        let (sockets, lanes) = (self.attached(), self.lanes());
        schedule.keepalive.tick(sockets.len() + lanes.len(), now);
        let verdicts: Vec<_> = sockets.iter().map(|s| s.judge(&schedule.keepalive, sockets.len())).collect();
        drop(schedule);
        sockets.iter().zip(verdicts).for_each(|(socket, verdict)| socket.keep_alive(verdict));
        lanes.iter().for_each(|lane| lane.tick(now));
    }

    /// For a caller that is busy with one socket: keeps the thread asleep, and serves the others in its place. One
    /// that `is_waiting` may be waiting for the answer to what is held. Returns the time.
    pub(super) fn attend(&self, is_waiting: bool, takes_lease: bool) -> u64 {
        let (mut schedule, now) = (self.schedule.lock(), self.hub.clock.now());
        let is_busy = now.saturating_sub(std::mem::replace(&mut schedule.last_poll, now)) < BUSY_POLL_GAP;
        if is_busy || takes_lease || schedule.is_leased {
            schedule.hold_lease(now);
        }
        if is_waiting {
            self.waits.store(self.waits() + 1, Relaxed);
        }
        let is_due = now >= schedule.last_round + BUSY_POLL_GAP || (is_waiting && schedule.has_held);
        if schedule.is_leased && is_due {
            drop(schedule);
            self.round(true);
        }
        now
    }

    #[inline]
    pub(super) fn waits(&self) -> u64 {
        self.waits.load(Relaxed)
    }

    /// Has the next round serve a socket. That comes soon if the socket `holds` small messages.
    pub(super) fn serve_soon(&self, socket: &Arc<Socket>, holds: bool) {
        let mut schedule = self.schedule.lock();
        schedule.list(SOON, socket);
        schedule.has_held |= holds;
        if holds || !schedule.is_leased {
            schedule.hold_lease(self.hub.clock.now());
        }
    }

    /// Has a socket served after `ACK_DELAY` at the latest.
    #[inline]
    pub(super) fn serve_later(&self, socket: &Arc<Socket>) {
        if !socket.is_listed[LATER].load(SeqCst) {
            let mut schedule = self.schedule.lock();
            schedule.list(LATER, socket);
            schedule.later_at = schedule.later_at.min(self.hub.clock.now() + ACK_DELAY);
            schedule.keep_timers();
        }
    }

    pub(super) fn sweep_later(&self) {
        let mut schedule = self.schedule.lock();
        schedule.sweep_at = schedule.sweep_at.min(self.hub.clock.now() + SWEEP_EVERY);
        schedule.keep_timers();
    }

    pub(super) fn start_keepalives(&self) {
        let mut schedule = self.schedule.lock();
        schedule.keepalive.start(self.hub.clock.now());
        schedule.keep_timers();
    }
}

impl Poller for Sockets {
    fn poll(&self) {
        self.attend(true, false);
        self.round(true);
    }

    fn park(&self) {
        let mut schedule = self.schedule.lock();
        schedule.parked += 1;
        schedule.hand_over();
    }

    fn unpark(&self) {
        self.schedule.lock().parked -= 1;
    }

    fn spin_time(&self) -> u64 {
        self.hub.spin_time
    }
}
