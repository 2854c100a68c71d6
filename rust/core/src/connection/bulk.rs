//! Long messages by RDMA. Memory is registered and released outside the engine's lock.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::sync::Arc;

use super::{Connection, Outgoing};
use crate::Result;
use crate::record::{Fetched, LEAST_OFFER, Reader, Receiving, Sending};
use crate::transport::rdma::Rdma;
use crate::wake::wait::Step;

impl Connection {
    /// One step of a message that is longer than the window. What cannot be offered goes as parts.
    pub(super) fn lend(
        &self,
        rdma: &Rdma,
        Outgoing { writer, loan, .. }: &mut Outgoing,
        message: &mut Sending,
        buffers: &[&[u8]],
    ) -> Result<Step<()>> {
        let hub = &self.endpoint.hub;
        if message.has_offered() {
            let Some(taken) = hub.write(self.id, |sink| writer.answer(sink, message))?? else {
                return Ok(Step::Blocked);
            };
            loan.take().into_iter().for_each(|loan| rdma.settle(*loan, taken));
            return Ok(Step::Moved(taken));
        }
        let next = message.offerable(buffers);
        if next.len() >= LEAST_OFFER && rdma.is_ready(|| self.endpoint.request_lane(self.id)) {
            if !message.has_begun() {
                return hub.write(self.id, |sink| writer.begin(sink, message))?;
            }
            // SAFETY: the buffers last until the message is finished or cancelled, and either ends the loan.
            if let Some(lent) = unsafe { rdma.lend(next) } {
                hub.write(self.id, |sink| writer.offer(sink, message, lent.offer))??;
                *loan = Some(lent.into());
                return Ok(Step::Blocked);
            }
        }
        hub.write(self.id, |sink| writer.step(sink, message, buffers))?
    }

    /// Passes a step of the reader's on, unless it was an offer that blocked it.
    #[inline]
    pub(super) fn or_fetch<T>(
        &self,
        step: Step<T>,
        reader: &mut Reader,
        state: &mut Receiving,
        to: &mut [MaybeUninit<u8>],
    ) -> Result<Step<T>> {
        match (step, &self.rdma) {
            (Step::Blocked, Some(rdma)) => self.fetch(rdma, reader, state, to),
            (step, _) => Ok(step),
        }
    }

    fn fetch<T>(
        &self,
        rdma: &Arc<Rdma>,
        reader: &mut Reader,
        state: &mut Receiving,
        to: &mut [MaybeUninit<u8>],
    ) -> Result<Step<T>> {
        let taken = match reader.fetch(state, to, |offer| rdma.fetch(offer))? {
            Fetched::Waiting => return Ok(Step::Blocked),
            Fetched::Some => return Ok(Step::Moved(0)),
            fetched => fetched == Fetched::All,
        };
        self.endpoint.hub.read(self.id, |source| {
            source.entry.channel.sender.send_notice();
            source.credit_due = true;
            // SAFETY: `taken` is what `fetch` has just said.
            Step::Moved(unsafe { reader.answer(source, state, taken) })
        })
    }
}
