//! The watch set under loom, used as the progress thread uses it. A lost wake-up shows as a deadlock.

use std::sync::Arc;

use loom::thread::spawn;

use super::signal::{Observer, Signal};
use super::wait::{Deadline, Step, Wait};
use super::watch::{Watch, WatchSet, Watchable};
use crate::sys::sync::{Mutex, lock};

/// A connection, reduced to the steps that it has room for and that a transfer still needs.
#[derive(Default)]
struct Link {
    state: Mutex<(usize, usize)>,
    signal: Signal,
}

impl Link {
    fn step(&self) -> Step<()> {
        let (room, needed) = &mut *lock(&self.state);
        match (*room, *needed) {
            (_, 0) => Step::Done(()),
            (0, _) => Step::Blocked,
            _ => {
                (*room, *needed) = (*room - 1, *needed - 1);
                Step::Moved(1)
            }
        }
    }

    fn give_room(&self) {
        lock(&self.state).0 += 1;
        self.signal.notify();
    }
}

impl Watchable for Link {
    fn signal(&self) -> &Signal {
        &self.signal
    }
}

fn check(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.max_branches = 10_000;
    builder.check(model);
}

/// Sleeps until a token is posted, and runs `turn` for it, until that says that it is finished.
fn serve(watches: &WatchSet<Link>, mut turn: impl FnMut(u64) -> bool) {
    let mut tokens = Vec::new();
    loop {
        let has_work = || Ok(Step::from_option((!watches.inbox.is_empty()).then_some(())));
        Wait::new(&mut Deadline::never(), None).until(watches, has_work).unwrap();
        watches.take_posted(&mut tokens);
        if tokens.iter().any(|&token| turn(token)) {
            return;
        }
    }
}

/// A caller starts a transfer, takes one step of it if it can, and goes away. Room comes at any moment.
#[test]
fn a_transfer_that_its_caller_leaves_is_finished() {
    check(|| {
        let (watches, link) = (Arc::new(WatchSet::default()), Arc::<Link>::default());
        lock(&link.state).1 = 2;
        let (inbox, ours, theirs) = (watches.inbox.clone(), link.clone(), link.clone());
        let caller = spawn(move || {
            inbox.post(0);
            if ours.step() != Step::Blocked {
                ours.signal.notify();
            }
        });
        let peer = spawn(move || (0..2).for_each(|_| theirs.give_room()));
        serve(&watches, |token| {
            watches.acknowledge(token);
            let step = link.step();
            let is_done = step == Step::Done(());
            watches.follow_up(token, (!is_done).then_some(&link), step != Step::Blocked);
            is_done
        });
        [caller, peer].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

/// Knocks are merged while one is pending. The look that follows a reset sees what each of those was about.
#[test]
fn no_knock_is_lost_to_a_reset() {
    check(|| {
        let (watches, link) = (Arc::new(WatchSet::default()), Arc::<Link>::default());
        let knock = Watch::new(0, watches.inbox.clone());
        let (theirs, knocker) = (link.clone(), knock.clone());
        let peer = spawn(move || {
            for _ in 0..2 {
                lock(&theirs.state).0 += 1;
                knocker.changed();
            }
        });
        serve(&watches, |_| knock.reset() && lock(&link.state).0 == 2);
        peer.join().unwrap();
    });
}
