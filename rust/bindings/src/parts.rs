//! `send_parts`: collecting a message from an iterable, which may be huge or endless.

use burstwire_core::Error;
use burstwire_core::sys::reserve::has_headroom;
use burstwire_core::sys::time::now;
use burstwire_core::wake::wait::Deadline;
use pyo3::prelude::*;
use pyo3::types::PyIterator;

use crate::batches::is_inert;
use crate::blocking::give_way;
use crate::buffers::{Message, Parts};
use crate::connection::Connection;
use crate::objects::{items, iterate};

/// How many parts are taken before others may run.
pub const BATCH: usize = 1024;

#[derive(Default)]
pub struct Gathering {
    parts: Parts,
    /// `None` once it has ended.
    rest: Option<Py<PyIterator>>,
    count: u64,
    size: u64,
}

impl Gathering {
    /// Takes the first parts. `None` if those were all, and `try_send` has sent them.
    pub fn unless_sent(
        bufs: &Bound<'_, PyAny>,
        try_send: impl FnOnce(&[&[u8]]) -> bool,
    ) -> PyResult<Option<Self>> {
        let rest = iterate(bufs)?;
        let first =
            items(rest.clone()).take(BATCH).map(|part| Message::new(&part?)).collect::<PyResult<Vec<_>>>()?;
        let is_complete = first.len() < BATCH;
        if is_complete && try_send(&first.iter().map(Message::bytes).collect::<Vec<_>>()) {
            return Ok(None);
        }
        let mut gathering = Self { rest: (!is_complete).then(|| rest.unbind()), ..Self::default() };
        first.into_iter().try_for_each(|part| gathering.push(bufs.py(), part))?;
        Ok(Some(gathering))
    }

    fn push(&mut self, py: Python<'_>, part: Message<'_>) -> PyResult<()> {
        (self.count, self.size) = (self.count + 1, self.size.saturating_add(part.bytes().len() as u64));
        self.parts.push(py, part)
    }

    pub fn is_complete(&self) -> bool {
        self.rest.is_none()
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Takes one more batch, unless the message is too large already or memory is short.
    pub fn take_more(&mut self, py: Python<'_>, connection: &Connection) -> PyResult<()> {
        let (size, limit) = (self.size, connection.limit(py, "max_message_size")?);
        if size > limit {
            return Err(connection.error(py, &Error::TooLarge { size, limit }));
        }
        if !has_headroom(0) {
            return Err(connection.error(py, &Error::NoMemory(size as usize)));
        }
        let Some(rest) = self.rest.take().map(|rest| rest.into_bound(py)) else { return Ok(()) };
        let before = self.count;
        items(rest.clone()).take(BATCH).try_for_each(|part| self.push(py, Message::new(&part?)?))?;
        self.rest = (self.count - before == BATCH as u64).then(|| rest.unbind());
        Ok(())
    }

    /// No deadline applies while the message may yet fit the window, so that a timeout of 0 still sends it.
    pub fn may_expire(&self, py: Python<'_>, connection: &Connection) -> PyResult<bool> {
        Ok(self.size.max(self.count) > connection.limit(py, "window")?)
    }

    pub fn into_buffer(self) -> Box<Parts> {
        Box::new(self.parts)
    }
}

/// The blocking call.
pub fn send(connection: &Connection, bufs: &Bound<'_, PyAny>, deadline: &mut Deadline) -> PyResult<()> {
    let py = bufs.py();
    let try_send = |parts: &[&[u8]]| connection.core.get().is_ok_and(|core| core.try_send(parts));
    let Some(mut gathering) = Gathering::unless_sent(bufs, try_send)? else { return Ok(()) };
    // The program's own iterator takes no turn, since it could be waiting for another thread's send.
    let turn = (!gathering.is_complete() && is_inert(bufs)).then(|| connection.take_turn(py)).transpose()?;
    while !gathering.is_complete() {
        if deadline.left(now()) == 0 && gathering.may_expire(py, connection)? {
            return Err(connection.error(py, &Error::Timeout));
        }
        give_way(py)?;
        gathering.take_more(py, connection)?;
    }
    match turn {
        Some(turn) => connection.send_in_turn(py, &turn, gathering.into_buffer(), deadline),
        None => {
            connection.call(py, deadline, |core, driver| core.send(driver, gathering.into_buffer())).map(drop)
        }
    }
}
