//! Receiving.

use std::mem::MaybeUninit;

use super::{Connection, Incoming, with_source};
use crate::Result;
use crate::record::{Reader, Receiving, Target};
use crate::sys::lock;
use crate::transport::shm::{Consumer, Interest};
use crate::wake::wait::{Step, Wait, has_own_core};

/// Looks at an empty ring before `try_receive` gives up: about two microseconds' worth.
const GLANCES: usize = 64;

#[inline(never)]
fn glance(ring: &Consumer) {
    if has_own_core() {
        (0..GLANCES).take_while(|_| ring.stays_empty()).for_each(|_| std::hint::spin_loop());
    }
}

impl Connection {
    /// Moves short messages that are ready to `target`, up to `limit`, and returns how many. If `patient`,
    /// it spins very briefly for the first. It never fails: the calls that wait say what is wrong.
    #[inline(always)]
    pub fn try_receive(&self, target: &mut impl Target, limit: usize, patient: bool) -> usize {
        let Ok(mut incoming) = self.incoming.try_lock() else { return 0 };
        let Incoming { reader, ring } = &mut *incoming;
        let Some(ring) = ring else { return self.try_receive_datagrams(reader, target, limit) };
        if patient && ring.is_empty() {
            glance(ring);
        }
        reader.try_read(ring, target, limit)
    }

    /// Out of line, so that the path over shared memory stays short.
    #[inline(never)]
    fn try_receive_datagrams(&self, reader: &mut Reader, target: &mut impl Target, limit: usize) -> usize {
        self.endpoint.hub.read(self.id, |source| reader.try_read(source, target, limit)).unwrap_or(0)
    }

    /// The size of the next message, if that is a short one and ready.
    pub fn try_next_size(&self) -> Option<usize> {
        struct Measure(Option<usize>);
        impl Target for Measure {
            fn reserve(&mut self, len: usize) -> Option<&mut [MaybeUninit<u8>]> {
                self.0 = Some(len);
                None
            }
        }
        let mut measure = Measure(None);
        self.try_receive(&mut measure, 1, false);
        measure.0
    }

    pub fn next_size(&self, wait: &mut Wait) -> Result<usize> {
        wait.until(&self.waiting_for(Interest::Data), || self.next_size_step())
    }

    pub fn next_size_step(&self) -> Result<Step<usize>> {
        self.reading(|incoming| with_source!(self, incoming, |reader, source| reader.next_size(source))?)
    }

    /// Receives a message into the start of `to`, and returns its length. With `exact`, it returns `None` if
    /// the next message turns out to have another length than `to`. After an error nothing is lost.
    pub fn receive(&self, to: &mut [MaybeUninit<u8>], exact: bool, wait: &mut Wait) -> Result<Option<usize>> {
        let mut state = Receiving::default();
        let result =
            wait.until(&self.waiting_for(Interest::Data), || self.receive_step(&mut state, to, exact));
        if result.is_err() {
            self.cancel_receive(&mut state, to);
        }
        result
    }

    /// One bounded step of `receive`, which never waits. `to` is the same in every step.
    pub fn receive_step(
        &self,
        state: &mut Receiving,
        to: &mut [MaybeUninit<u8>],
        exact: bool,
    ) -> Result<Step<Option<usize>>> {
        self.reading(|incoming| {
            let step =
                with_source!(self, &mut *incoming, |reader, source| reader.step(source, state, to, exact))??;
            self.or_fetch(step, &mut incoming.reader, state, to)
        })
    }

    /// Gives up a receive. What `to` holds of the message is kept for the next one.
    pub fn cancel_receive(&self, state: &mut Receiving, to: &[MaybeUninit<u8>]) {
        self.reading(|incoming| incoming.reader.cancel(state, to));
    }

    /// Locks the receiving side for `action`, and then passes the turn on if it has come free.
    fn reading<R>(&self, action: impl FnOnce(&mut Incoming) -> R) -> R {
        let mut incoming = lock(&self.incoming);
        let had_ended = incoming.reader.ended().is_some();
        let result = action(&mut incoming);
        if incoming.reader.is_idle() && std::mem::take(&mut incoming.reader.turn_wanted) {
            self.wake();
        }
        // A stream that broke the protocol fails the whole connection, so that the peer is told.
        if let Some(reason @ crate::Error::Lost(_)) = incoming.reader.ended().filter(|_| !had_ended) {
            self.endpoint.hub.change(|engine, _| engine.fail(self.id, reason.clone()));
        }
        result
    }

    /// For a poller. Done if a receive would return or raise at once; if blocked, `signal` will tell of a change.
    pub(crate) fn readiness(&self) -> Step<()> {
        let check = || {
            self.reading(|incoming| {
                let step = with_source!(self, &mut *incoming, |reader, source| reader.make_ready(source))??;
                self.or_fetch(step, &mut incoming.reader, &mut Receiving::default(), &mut [])
            })
            .unwrap_or(Step::Done(()))
        };
        match (check(), &self.link) {
            (Step::Blocked, Some(link)) => {
                link.arm_poller(Interest::Data);
                check()
            }
            (step, _) => step,
        }
    }
}
