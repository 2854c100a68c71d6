//! `send_many` and `recv_many`: many messages in one call, which still keeps its timeout and lets others run.

use std::collections::VecDeque;
use std::mem::MaybeUninit;

use burstwire_core::operation::Operation;
use burstwire_core::sys::fork::Local;
use burstwire_core::sys::time::{MILLISECOND, now};
use burstwire_core::wake::wait::Deadline;
use burstwire_core::{Error, Target, connection as core};
use pyo3::prelude::*;
use pyo3::sync::critical_section::with_critical_section;
use pyo3::types::{PyList, PyTuple};

use crate::arguments::Limit;
use crate::blocking::give_way;
use crate::buffers::{Fresh, Message, Plain};
use crate::connection::Connection;
use crate::errors::own;
use crate::objects::{items, iterate};

/// How many messages are written under one lock.
pub const BATCH: usize = 128;
/// How long a `send_many` runs before it gives way.
const STRETCH: u64 = MILLISECOND;
/// About how much `receive_ready` copies, with a charge for making each object.
const MOST_READY: usize = 4 << 20;
const CHARGE: usize = 128;

/// A target that takes no more than so many bytes.
struct Capped<T>(T, usize);

impl<T: Target> Target for Capped<T> {
    #[inline(always)]
    fn reserve(&mut self, len: usize) -> Option<&mut [MaybeUninit<u8>]> {
        self.1 = self.1.checked_sub(len + CHARGE)?;
        self.0.reserve(len)
    }
}

/// Adds short messages that are ready to a list that holds the first one. It stops early if memory runs out.
pub fn receive_ready(core: &core::Connection, messages: &Bound<'_, PyList>, limit: Limit) {
    // The list is locked first, so that appending never waits for it under the connection's lock.
    with_critical_section(messages, || {
        core.try_receive(&mut Capped(Fresh(messages.py(), messages), MOST_READY), limit.0 - 1, false)
    });
}

/// Whether iterating it runs none of the program's code, which could pause or reuse a buffer between two items.
pub fn is_inert(bufs: &Bound<'_, PyAny>) -> bool {
    bufs.is_exact_instance_of::<PyList>() || bufs.is_exact_instance_of::<PyTuple>()
}

/// Ends a `send_many` whose time is up but which never has to wait. It may first send one more `window`, so that a
/// timeout of 0 still sends all that fits.
#[derive(Default)]
pub struct Overtime {
    ends_at: Option<u64>,
}

impl Overtime {
    pub fn check(&mut self, py: Python<'_>, connection: &Connection) -> PyResult<()> {
        // Each message takes at least 8 bytes of the window beside its own.
        let charge = |(name, count)| match name {
            "bytes_sent" => count,
            "messages_sent" => 8 * count,
            _ => 0,
        };
        let written: u64 = connection.core(py)?.counters().into_iter().map(charge).sum();
        if written > *self.ends_at.get_or_insert(written + connection.limit(py, "window")?) {
            return Err(connection.error(py, &Error::Timeout));
        }
        Ok(())
    }
}

/// One blocking `send_many`.
struct Run<'a, 'py> {
    py: Python<'py>,
    connection: &'a Connection,
    deadline: Deadline,
    sent: &'a mut usize,
    /// Taken before a list or a tuple first waits or gives way, so that later calls come after all of it.
    turn: Option<Local<Operation>>,
    /// When it next gives way. The clock is not read for a call of one batch.
    stretch_end: Option<u64>,
    overtime: Overtime,
}

/// Counts the messages that have gone in `sent`.
pub fn send(
    connection: &Connection,
    bufs: &Bound<'_, PyAny>,
    deadline: Deadline,
    sent: &mut usize,
) -> PyResult<()> {
    let (turn, stretch_end, overtime) = Default::default();
    let mut run = Run { py: bufs.py(), connection, deadline, sent, turn, stretch_end, overtime };
    connection.core(run.py)?;
    match bufs.cast_exact::<PyList>() {
        Ok(list) if run.send_plain(list)? => Ok(()),
        _ if is_inert(bufs) => run.send_batches(bufs),
        _ => run.send_singly(bufs),
    }
}

impl<'py> Run<'_, 'py> {
    fn take_turn(&mut self) -> PyResult<()> {
        if self.turn.is_none() {
            let turn = self.turn.insert(self.connection.take_turn(self.py)?);
            own(self.py, turn, &self.connection.subject)?.step();
        }
        Ok(())
    }

    fn try_send_each(&self, messages: impl Iterator<Item: AsRef<[u8]>>) -> PyResult<usize> {
        Ok(match &self.turn {
            Some(turn) => own(self.py, turn, &self.connection.subject)?.try_send_each(messages),
            None => self.connection.core(self.py)?.try_send_each(messages),
        })
    }

    /// Comes between two messages.
    fn pace(&mut self, keeps_turn: bool) -> PyResult<()> {
        let time = now();
        if time < *self.stretch_end.get_or_insert(time + STRETCH) {
            return Ok(());
        }
        if keeps_turn {
            self.take_turn()?;
        }
        if self.deadline.left(time) == 0 {
            self.overtime.check(self.py, self.connection)?;
        }
        self.stretch_end = None;
        give_way(self.py)
    }

    /// Sends the short `bytes` that a list begins with, while that takes no waiting. Returns whether that was all.
    fn send_plain(&mut self, list: &Bound<'py, PyList>) -> PyResult<bool> {
        loop {
            let batch = list.iter().skip(*self.sent).take(BATCH).map_while(Plain::new);
            // With no GIL, reading the list can wait, and an item that another thread has removed is freed here.
            // Neither may happen under the connection's lock.
            #[cfg(Py_GIL_DISABLED)]
            let held: Vec<_> = batch.collect();
            #[cfg(Py_GIL_DISABLED)]
            let batch = held.iter();
            let count = self.try_send_each(batch)?;
            *self.sent += count;
            if count < BATCH || *self.sent == list.len() {
                return Ok(*self.sent == list.len());
            }
            self.pace(true)?;
        }
    }

    fn send_batches(&mut self, bufs: &Bound<'py, PyAny>) -> PyResult<()> {
        let (mut items, mut messages) = (bufs.try_iter()?.skip(*self.sent), VecDeque::with_capacity(BATCH));
        loop {
            // A buffer that must be gathered ends the batch, so that only one such copy is held at a time.
            let gathered = items.by_ref().take(BATCH).try_for_each(|item| {
                let item = item.map_err(Err)?;
                let message = Message::plain(&item).map_err(Err)?.ok_or(Ok(item))?;
                messages.push_back(message);
                Ok::<_, PyResult<_>>(())
            });
            let is_last = messages.len() < BATCH;
            loop {
                *self.sent +=
                    messages.drain(..self.try_send_each(messages.iter().map(Message::bytes))?).len();
                let Some(message) = messages.pop_front() else { break };
                self.send_in_turn(message)?;
            }
            match gathered {
                Err(unusual) => {
                    let message = Message::new(&unusual?)?;
                    match self.try_send_each([message.bytes()].into_iter())? {
                        0 => self.send_in_turn(message)?,
                        _ => *self.sent += 1,
                    }
                }
                Ok(()) if is_last => return Ok(()),
                Ok(()) => {}
            }
            self.pace(true)?;
        }
    }

    fn send_in_turn(&mut self, message: Message<'py>) -> PyResult<()> {
        self.take_turn()?;
        self.pace(true)?;
        let turn = self.turn.as_ref().expect("it has been taken");
        self.connection.send_in_turn(self.py, turn, Box::new(message.export()?), &mut self.deadline)?;
        *self.sent += 1;
        Ok(())
    }

    fn send_singly(&mut self, bufs: &Bound<'py, PyAny>) -> PyResult<()> {
        items(iterate(bufs)?).try_for_each(|item| {
            let item = item?;
            let message = Message::new(&item)?;
            // Reading the clock costs as much as sending a short message.
            if *self.sent % 16 == 15 || message.bytes().len() > burstwire_core::PART {
                self.pace(false)?;
            }
            self.connection.send_one(self.py, message, &mut self.deadline).map(|()| *self.sent += 1)
        })
    }
}
