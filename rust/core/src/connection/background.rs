//! What a connection does with no call of the program's, and what it shows to those who watch it.

use std::sync::Arc;

use super::Connection;
use crate::buffer::Held;
use crate::operation::incoming::Incoming;
use crate::progress::Next;
use crate::record::Supply;
use crate::selector::{Allocate, Selectable};
use crate::sys::time::SECOND;
use crate::wake::descriptor::Descriptor;
use crate::wake::signal::Signal;
use crate::wake::wait::{Interest, Step};
use crate::wake::watch::{Poller, Watchable};

/// Two ends that have been blocked in `send` for this long are told so.
const DEADLOCK_AFTER: u64 = 2 * SECOND;

impl Connection {
    /// The progress thread's turn: a step in each direction. Says what each needs, and then what descriptors need.
    pub(crate) fn advance(&self, now: u64) -> [Next; 3] {
        let (room, is_sending) = self.sending(|side| {
            (self.armed(Interest::Room, Next::Blocked, || side.advance(now)), !side.queue.is_empty())
        });
        let (data, shown, holds_up_peer) = self.receiving(|side| {
            let data = self.armed(Interest::Data, Next::Blocked, || side.advance(now, is_sending));
            (data, if side.readiness.is_shown() { Next::Blocked } else { Next::Idle }, side.holds_up_peer())
        });
        if is_sending && self.sending(|side| side.is_deadlocked(holds_up_peer, now, DEADLOCK_AFTER)) {
            self.returns().warn(format!(
                "{}: both ends seem to be blocked in send, each waiting for the other to receive; start the send \
                 with isend and receive before you wait for it, or raise read_ahead ({} bytes) or window ({} bytes)",
                self.name, self.progress.budget.limit, self.terms.window
            ));
        }
        [room, data, shown]
    }

    /// Takes a step. If that is `blocked`, the connection's signal will tell of a change.
    pub(crate) fn armed<T: PartialEq>(
        &self,
        interest: Interest,
        blocked: T,
        mut step: impl FnMut() -> T,
    ) -> T {
        match step() {
            first if first == blocked && self.link.arm_watch(interest) => step(),
            first => first,
        }
    }

    pub(crate) fn has_knock(&self) -> bool {
        self.incoming.lock().has_knock()
    }

    fn make_ready(&self, side: &mut Incoming, may_ask: bool) -> Step<Supply<()>> {
        self.armed(Interest::Data, Step::Blocked, || side.make_ready(may_ask))
    }

    /// Brings the descriptors up to date. The progress thread takes in what is missing of a message.
    #[inline(never)]
    pub(super) fn show_readiness(&self, side: &mut Incoming) {
        let step = if side.queue.is_empty() { self.make_ready(side, false) } else { Step::Blocked };
        side.readiness.set(matches!(step, Step::Done(_)));
        if matches!(step, Step::Moved(_)) {
            self.post();
        }
    }
}

impl Watchable for Connection {
    fn signal(&self) -> &Signal {
        &self.link.entry().signal
    }

    fn pollers(&self) -> Vec<Arc<dyn Poller>> {
        vec![self.link.poller()]
    }

    fn has_fired(&self) -> bool {
        self.link.has_fired()
    }
}

impl Selectable for Connection {
    fn readiness(&self, allocate: &mut Allocate, will_return: bool) -> Step<()> {
        let mut step = self.receiving(|side| {
            side.selects += u64::from(will_return);
            self.make_ready(side, true)
        });
        if let Step::Done(Supply::Needs(len)) = step {
            let mut blank = allocate(len).map(|buffer| Held::new(buffer, self.returns()));
            step = self.receiving(|side| {
                if side.queue.is_empty() {
                    side.reader.supply(&mut blank);
                }
                self.make_ready(side, false)
            });
        }
        self.returns().announce();
        step.map(drop)
    }

    fn show(&self, descriptor: &Arc<Descriptor>, attached: bool) {
        self.receiving(|side| {
            // The readiness is not kept up while no descriptor shows it.
            if !side.readiness.is_shown() {
                side.readiness.set(false);
            }
            side.readiness.show(descriptor, attached);
        });
        self.post();
    }
}
