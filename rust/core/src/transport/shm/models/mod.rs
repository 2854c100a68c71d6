//! The real ring and wake-up code under loom, which tries the orders and stale reads that the memory model
//! allows. `region.rs` here, and the modules in the crate's `models`, take the places of those of the same names.

mod board;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use loom::thread::{JoinHandle, spawn, yield_now};

use super::host::Slot;
use super::peer::Peer;
use super::ready::ReadySet;
use super::region::Region;
use super::{Consumer, Host, Producer, Segment, State};
use crate::record::{Geometry, Reader, Receiving, Sending, Writer};
use crate::sys::copy;
use crate::sys::sync::AtomicBool;
use crate::sys::time::NEVER;
use crate::wake::signal::{Observer, Signal};
use crate::wake::wait::{Deadline, Interest, Step, Wait, Waitable};
use crate::wake::watch::{Inbox, Poller, Watch};
use crate::{Error, Result};

/// Room for two records of one word each. The third wraps, and waits for the reader.
const GEOMETRY: Geometry = Geometry { window: 16, lag: 8, run_ahead: 0, capacity: 40 };

/// `LOOM_MAX_PREEMPTIONS` overrides the bound.
fn check(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 10_000;
    builder.check(model);
}

fn join(threads: impl IntoIterator<Item = JoinHandle<()>>) {
    threads.into_iter().for_each(|thread| thread.join().unwrap());
}

fn links() -> [Arc<Segment>; 2] {
    let mut sides = 0..;
    Region::pair(Segment::size(GEOMETRY))
        .map(|region| Segment::new(region, GEOMETRY, sides.next().unwrap(), 0).into())
}

struct Waiting<'a>(&'a Segment, Interest);

impl Waitable for Waiting<'_> {
    fn arm(&self) -> u32 {
        self.0.arm(self.1)
    }

    fn sleep(&self, ticket: u32, timeout_ns: u64) -> bool {
        self.0.sleep(self.1, ticket, timeout_ns)
    }
}

fn until<T>(on: &impl Waitable, attempt: impl FnMut() -> Result<Step<T>>) -> Result<T> {
    Wait::new(&mut Deadline::never(), None).until(on, attempt)
}

/// The bare protocol, with fewer looks at the condition than `until` takes.
fn sleep_until(on: &impl Waitable, condition: impl Fn() -> bool) {
    loop {
        let ticket = on.arm();
        if condition() {
            return;
        }
        on.sleep(ticket, NEVER);
    }
}

struct Sender(Arc<Segment>, Writer, Producer);

impl Sender {
    fn new(link: Arc<Segment>) -> Self {
        Self(link.clone(), Writer::new(GEOMETRY, 16), Producer::new(link))
    }

    fn send(&mut self, message: &[u8]) -> Result<()> {
        let message = message.to_vec();
        let (Self(link, writer, ring), mut state) = (self, Sending::new(&message));
        until(&Waiting(link, Interest::Room), || ring.writing(|ring| writer.step(ring, &mut state, &message)))
    }
}

struct Receiver(Arc<Segment>, Reader, Consumer);

impl Receiver {
    fn new(link: Arc<Segment>) -> Self {
        Self(link.clone(), Reader::new(GEOMETRY, 16, 0), Consumer::new(link))
    }

    fn receive(&mut self) -> Result<Vec<u8>> {
        let (Self(link, reader, ring), mut state, mut buffer) = (self, Receiving::default(), [0; 16]);
        // SAFETY: a receive writes only initialised bytes.
        let to = unsafe { copy::as_target(&mut buffer) };
        let len = until(&Waiting(link, Interest::Data), || reader.step(ring, &mut state, to))?;
        Ok(buffer[..len].to_vec())
    }
}

/// Each payload word is also a valid header, and each lap puts headers where the last had payload.
#[test]
fn messages_cross_a_full_ring_whole_and_in_order() {
    let message = |number: u64| (number << 8 | 1).to_le_bytes();
    check(2, move || {
        let [near, far] = links();
        let sender = spawn(move || {
            let mut sender = Sender::new(far);
            (1..=4).for_each(|number| sender.send(&message(number)).unwrap());
        });
        let mut receiver = Receiver::new(near);
        (1..=4).for_each(|number| assert_eq!(receiver.receive().unwrap(), message(number)));
        join([sender]);
    });
}

#[test]
fn what_was_sent_comes_before_the_news_of_an_abort() {
    check(4, || {
        let [near, far] = links();
        let sender = spawn(move || {
            Sender::new(far.clone()).send(b"last").unwrap();
            far.set_state(State::Aborted);
        });
        let mut receiver = Receiver::new(near);
        assert_eq!(receiver.receive().unwrap(), b"last");
        assert!(matches!(receiver.receive(), Err(Error::Lost(_))));
        join([sender]);
    });
}

#[test]
fn a_close_wakes_a_sender_that_waits_for_room() {
    check(4, || {
        let [near, far] = links();
        let mut sender = Sender::new(near);
        sender.send(&[1; 16]).unwrap();
        let closer = spawn(move || far.set_state(State::Closed));
        assert_eq!(sender.send(&[2; 16]), Err(Error::PEER_CLOSED));
        join([closer]);
    });
}

/// Three threads ring one word, and `announce` does so for a sleeper's condition. A slow ringer must not put
/// back an older count, which the sleeper would take for its own ticket once somebody else has armed the word.
fn ring_three_times<T: Send + Sync + 'static>(
    subject: T,
    sleep: fn(&T, &dyn Fn() -> bool),
    ring: fn(&T),
    announce: fn(&T),
) {
    let shared = Arc::new((subject, AtomicBool::default()));
    let (slow, sleeper) = (shared.clone(), shared.clone());
    join([
        spawn(move || {
            ring(&slow.0);
            sleep(&slow.0, &|| true);
        }),
        spawn(move || {
            ring(&sleeper.0);
            sleep(&sleeper.0, &|| sleeper.1.load(Relaxed));
        }),
        spawn(move || {
            shared.1.store(true, Relaxed);
            announce(&shared.0);
        }),
    ]);
}

#[test]
fn no_ringer_of_a_wait_word_undoes_another() {
    check(2, || {
        ring_three_times(
            links(),
            |[near, _], condition| sleep_until(&Waiting(near, Interest::Data), condition),
            |[near, _]| near.wake_ourselves(),
            |[_, far]| far.wake_peer(Interest::Data),
        );
    });
}

#[test]
fn no_notifier_of_a_signal_undoes_another() {
    check(2, || {
        let sleep = |signal: &Signal, condition: &dyn Fn() -> bool| sleep_until(signal, condition);
        ring_three_times(Signal::default(), sleep, Signal::notify, Signal::notify);
    });
}

#[test]
fn a_new_observer_hears_of_a_change_or_sees_it() {
    struct Heard(AtomicBool);
    impl Observer for Heard {
        fn changed(&self) {
            self.0.store(true, Relaxed);
        }
    }
    check(4, || {
        let (shared, heard) =
            (Arc::new((Signal::default(), AtomicBool::default())), Arc::new(Heard(AtomicBool::default())));
        let theirs = shared.clone();
        let notifier = spawn(move || {
            theirs.1.store(true, SeqCst);
            theirs.0.notify();
        });
        shared.0.observe(heard.clone());
        let seen = shared.1.load(SeqCst);
        join([notifier]);
        assert!(seen || heard.0.load(Relaxed));
    });
}

/// A host with one slot, and the signal and the knock of that. The peer's end of the link can mark it.
fn host() -> (Arc<Host>, Arc<Signal>, [Arc<Segment>; 2], Arc<Inbox>) {
    let ([ours, theirs], signal) = (Region::pair(0).map(ReadySet), Arc::<Signal>::default());
    let ([near, far], inbox) = (links(), Arc::<Inbox>::default());
    far.peer.get_or_init(|| Peer::new(theirs, None));
    let knock = Watch::new(0, inbox.clone());
    let host = Host::with_slot(ours, Slot { segment: near.clone(), signal: signal.clone(), knock });
    let running = host.clone();
    spawn(move || running.run(|| {}));
    (host, signal, [near, far], inbox)
}

/// Sleeps as a poller does.
struct Polling<'a>(&'a Arc<Host>, &'a Signal);

impl Waitable for Polling<'_> {
    fn arm(&self) -> u32 {
        self.1.arm()
    }

    fn sleep(&self, ticket: u32, timeout_ns: u64) -> bool {
        self.0.park();
        let interrupted = self.1.sleep(ticket, timeout_ns);
        self.0.unpark();
        interrupted
    }
}

#[test]
fn a_message_wakes_a_poller_through_the_bell() {
    check(2, || {
        let (host, signal, [near, far], _) = host();
        let sender = spawn(move || Sender::new(far).send(b"news").unwrap());
        let ring = Consumer::new(near.clone());
        sleep_until(&Polling(&host, &signal), || {
            near.arm_watch(Interest::Data);
            crate::record::Source::peek(&ring, 0).unwrap().is_some()
        });
        join([sender]);
        host.close();
    });
}

/// Nobody has parked, so the bell is not armed.
#[test]
fn a_knock_reaches_the_progress_thread() {
    check(2, || {
        let (host, _, [_, far], inbox) = host();
        let sender = spawn(move || {
            far.owes_knock.store(true, Relaxed);
            far.arm(Interest::Room);
        });
        sleep_until(&inbox.signal, || !inbox.is_empty());
        loom::stop_exploring();
        join([sender]);
        host.close();
    });
}

/// A slow peer must not put back the count that the bell's thread saw before a poller armed the bell.
#[test]
fn no_ringer_of_the_bell_undoes_another() {
    check(2, || {
        let (host, signal, [_, far], _) = host();
        let other = far.peer.get().unwrap().clone();
        let done = Arc::<AtomicBool>::default();
        host.park();
        host.unpark();
        let (theirs, slow) = (done.clone(), other.clone());
        let peer = spawn(move || {
            slow.ready.wake();
            theirs.store(true, SeqCst);
            slow.ready.mark(0);
        });
        // A yield changes threads without using up a preemption.
        yield_now();
        other.ready.wake();
        yield_now();
        sleep_until(&Polling(&host, &signal), || done.load(SeqCst));
        loom::stop_exploring();
        join([peer]);
        host.close();
    });
}

#[test]
fn marks_that_race_with_a_scan_are_each_found_once() {
    check(3, || {
        let [ours, theirs] = Region::pair(0).map(|region| Arc::new(ReadySet(region)));
        let peers = [vec![1, 64], vec![2]].map(|slots| {
            let ready = theirs.clone();
            spawn(move || slots.into_iter().for_each(|slot| ready.mark(slot)))
        });
        let mut found = Vec::new();
        ours.drain(|slot| found.push(slot));
        join(peers);
        ours.drain(|slot| found.push(slot));
        found.sort_unstable();
        assert_eq!(found, [1, 2, 64]);
    });
}
