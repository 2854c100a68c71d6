//! Sending by offers. Memory is registered and released outside the engine's lock.

use std::sync::Arc;

use super::offers::{Loan, Rdma};
use crate::Result;
use crate::buffer::SendBuffer;
use crate::record::{LEAST_OFFER, Sending, Writer};
use crate::transport::datagram::engine::Event;
use crate::transport::datagram::link::Link;
use crate::wake::wait::Step;

/// The sending side of a connection over verbs.
pub struct Lender {
    rdma: Arc<Rdma>,
    /// Keeps what the half-written message has on offer open to the peer.
    loan: Option<Box<Loan>>,
}

impl Lender {
    pub fn new(rdma: Arc<Rdma>) -> Self {
        Self { rdma, loan: None }
    }

    /// One step of a message that is longer than the window. What cannot be offered goes as parts.
    ///
    /// # Safety
    /// The buffer is not dropped until the message is done, or until `revoke`.
    pub unsafe fn step(
        &mut self,
        link: &Link,
        writer: &mut Writer,
        message: &mut Sending,
        buffer: &dyn SendBuffer,
    ) -> Result<Step<()>> {
        if message.has_offered() {
            let Some(taken) = link.write(|sink| writer.answer(sink, message, buffer))?? else {
                return Ok(Step::Blocked);
            };
            self.loan.take().into_iter().for_each(|loan| self.rdma.settle(*loan, taken));
            return Ok(Step::Moved(taken));
        }
        let next = message.pieces(buffer, message.offerable_len()).next().unwrap_or_default();
        let ask = || link.hub.inspect(|engine, _| engine.report(Event::WantsLane { id: link.id }));
        if next.len() >= LEAST_OFFER && self.rdma.is_ready(ask) {
            if !message.has_begun() {
                return link.write(|sink| writer.begin(sink, message))?;
            }
            // SAFETY: the caller keeps the buffer for as long as the loan can last.
            if let Some(loan) = unsafe { self.rdma.lend(next) } {
                link.write(|sink| writer.offer(sink, message, loan.offer))??;
                self.loan = Some(loan.into());
                return Ok(Step::Blocked);
            }
        }
        link.write(|sink| writer.step(sink, message, buffer))?
    }

    /// Closes the buffer on offer, if there is one, to the peer's reads.
    pub fn revoke(&mut self) {
        self.loan = None;
    }
}
