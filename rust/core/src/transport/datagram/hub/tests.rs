//! The hand-over between callers and the I/O thread, in virtual time.
//!
//! The thread runs only when the real one would wake: when its timer is due, or when a datagram has come and no
//! caller holds the lease. So a lease that is never handed back, or a timer that is not set, leaves bytes behind.

use std::cell::Cell;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use proptest::prelude::*;

use super::*;
use crate::record::{Record, Sink, Source};
use crate::sys::time::{MILLISECOND, SECOND};
use crate::transport::datagram::completion::{QueuePair, QueueSizes};
use crate::transport::datagram::device::Device;
use crate::transport::datagram::device::sim::{Conditions, Network};
use crate::transport::datagram::device::udp::Udp;
use crate::transport::datagram::engine::PeerPath;
use crate::transport::datagram::wire;

const ID: u64 = 7;
const WINDOW: u64 = 1 << 30;

#[derive(Clone, Copy, Debug)]
enum Call {
    Write { len: usize, count: usize },
    Read,
    Drive,
    Park,
    Unpark,
    Watch,
    Wake,
    Manage,
    StopManaging,
}

fn calls() -> impl Strategy<Value = Call> {
    let len = prop::sample::select(vec![0, 64, 2000, 20_000, 60_000]);
    let others = vec![
        Call::Read,
        Call::Drive,
        Call::Park,
        Call::Unpark,
        Call::Watch,
        Call::Wake,
        Call::Manage,
        Call::StopManaging,
    ];
    prop_oneof![1 => (len, 1..4usize).prop_map(|(len, count)| Call::Write { len, count }), 2 => prop::sample::select(others)]
}

struct World {
    time: Arc<AtomicU64>,
    network: Arc<Network>,
    hubs: [Hub; 2],
    was_prompt: [Cell<bool>; 2],
}

impl World {
    fn new(loss: f64) -> Self {
        let time = Arc::new(AtomicU64::new(SECOND));
        let (duplicate, reorder, corrupt) = Default::default();
        let conditions =
            Conditions { loss, duplicate, reorder, corrupt, delay_ns: 20 * MICROSECOND, mtu: 8972 };
        let network = Network::new(0, conditions, Clock::Manual(time.clone()));
        let devices = [1, 2].map(|port| network.bind(port).unwrap());
        let mut routes = devices.each_ref().map(Device::local_address).into_iter().rev();
        let hubs = devices.map(|device| {
            let sizes = QueueSizes { qp_size: 64, tx_burst: 8, max_inline: 0 };
            let mut engine =
                Engine::new(1, vec![QueuePair::new(Box::new(device), sizes).unwrap()], 100 * SECOND);
            let route = routes.next().unwrap();
            engine.open(ID, ID, route, WINDOW, None);
            engine.establish(
                ID,
                PeerPath { route, endpoint: 1, initial_mtu: 8972, mtu_ladder: vec![8972], features: 0 },
                None,
                SECOND,
            );
            let hub = Hub::new(engine, network.clock.clone(), 0).unwrap();
            hub.state.lock().alarm = Some(Alarm { descriptors: None, at: 0, is_final: false });
            hub
        });
        Self { time, network, hubs, was_prompt: Default::default() }
    }

    /// When the thread of one hub, or its watcher, next wakes.
    fn wakes_at(&self, side: usize) -> u64 {
        let state = self.hubs[side].state.lock();
        let arrival = if state.leased && !state.watcher.is_watching {
            NEVER
        } else {
            self.network.next_arrival(side as u16 + 1)
        };
        state.alarm.as_ref().unwrap().at.min(arrival)
    }

    fn run(&self, duration: u64) {
        let end = self.time.load(Relaxed) + duration;
        while let Some((at, side)) =
            (0..2).map(|side| (self.wakes_at(side), side)).min().filter(|&(at, _)| at <= end)
        {
            self.time.fetch_max(at, Relaxed);
            if self.network.next_arrival(side as u16 + 1) <= at {
                self.call(side, Call::Wake);
            }
            while self.hubs[side].round() == Some(true) {}
            self.check(side);
        }
        self.time.store(end, Relaxed);
    }

    fn call(&self, side: usize, call: Call) {
        let hub = &self.hubs[side];
        match call {
            Call::Write { len, count } => {
                hub.write(ID, |sink| (0..count).for_each(|_| sink.put(&vec![1; len]))).unwrap()
            }
            Call::Read => {
                let read =
                    |source: &mut Stream| source.peek_whole().map(|len| source.advance(Record::Whole(len)));
                hub.read(ID, read).unwrap();
            }
            Call::Drive => hub.drive(),
            Call::Park => hub.park(),
            Call::Watch if hub.state.lock().is_alone(hub.clock.now()) => {
                hub.state.lock().begin_watch(hub.clock.now())
            }
            Call::Wake | Call::Unpark if hub.state.lock().watcher.is_watching => {
                hub.state.lock().end_watch(hub.clock.now())
            }
            Call::Wake => hub.state.lock().watcher.is_present = false,
            Call::Watch => {}
            Call::Unpark if hub.state.lock().parked == 0 => {}
            Call::Unpark => hub.unpark(),
            Call::Manage => hub.manage(),
            Call::StopManaging => hub.stop_managing(),
        }
        self.check(side);
    }

    /// If every caller went away now, the thread would wake in time.
    fn check(&self, side: usize) {
        let (mut state, now) = (self.hubs[side].state.lock(), self.time.load(Relaxed));
        let at = state.alarm.as_ref().unwrap().at;
        let is_held = state.engine.entry(ID).unwrap().held;
        self.was_prompt[side].update(|was| was || state.watcher.lease(now) > LEASE);
        let latest = match (state.leased && !state.watcher.is_watching, state.managed) {
            (true, false) if self.was_prompt[side].get() => now + watcher::LONG_LEASE,
            (true, true) => now + MANAGER_LEASE,
            (true, false) => now + LEASE,
            (false, _) if is_held => panic!("messages are held, and no lease will end to send them"),
            (false, _) => state.engine.deadline(now).max(now),
        };
        assert!(at <= latest, "the thread sleeps {} ns too long", at - latest);
    }

    /// How far one side has written, and how far it knows its peer to hold that.
    fn positions(&self, side: usize) -> (u64, u64) {
        self.hubs[side].inspect(|engine, _| {
            let sender = &engine.entry(ID).unwrap().channel.sender;
            (sender.written, sender.delivered)
        })
    }
}

proptest! {
    #[test]
    fn the_thread_finishes_whatever_callers_leave_behind(
        script in prop::collection::vec((0..2usize, calls(), prop::sample::select(vec![0, 0, 1, 20, 90, 400, 2000])), 1..60),
        loss in prop::sample::select(vec![0.0, 0.1]),
    ) {
        let world = World::new(loss);
        world.run(MILLISECOND);
        for (side, call, pause) in script {
            world.call(side, call);
            world.run(pause * MICROSECOND);
        }
        (0..2).for_each(|side| world.call(side, Call::Wake));
        world.run(2 * SECOND);
        for side in 0..2 {
            let (written, confirmed) = world.positions(side);
            prop_assert_eq!(written, confirmed);
            prop_assert!(!world.hubs[side].state.lock().leased);
        }
    }
}

fn hub() -> Hub {
    Hub::new(Engine::new(1, Vec::new(), SECOND), Clock::Real, 0).unwrap()
}

#[test]
fn a_late_caller_does_not_put_off_the_threads_end() {
    for late in [Hub::park, Hub::drive, Hub::manage] {
        let hub = hub();
        hub.stop();
        late(&hub);
        hub.stop_managing();
        assert_eq!(hub.state.lock().alarm.as_ref().unwrap().at, 0);
    }
}

#[test]
fn the_managers_lease_outlasts_a_caller_and_always_has_an_end() {
    let hub = hub();
    hub.manage();
    hub.drive();
    hub.park();
    let state = hub.state.lock();
    assert!(state.leased && state.alarm.as_ref().unwrap().at <= hub.clock.now() + MANAGER_LEASE);
    drop(state);
    hub.stop_managing();
    assert!(!hub.state.lock().leased);
}

/// A hub on a real socket, with no I/O thread: only a sleeping caller can take its datagrams.
fn hub_without_thread() -> (Hub, SocketAddr) {
    let device = Udp::bind((Ipv4Addr::LOCALHOST, 0).into(), 1 << 16).unwrap();
    let address = device.local_address().socket().unwrap().into();
    let queue_pair = QueuePair::new(Box::new(device), QueueSizes { qp_size: 8, tx_burst: 2, max_inline: 0 });
    (Hub::new(Engine::new(1, vec![queue_pair.unwrap()], SECOND), Clock::Real, 0).unwrap(), address)
}

/// Runs `action` while another thread is the watcher, and waits for that thread's sleep to end.
fn while_watched(hub: &Hub, action: impl FnOnce(&Signal)) {
    let (signal, began) = (hub.inspect(|engine, _| engine.signal.clone()), hub.clock.now());
    std::thread::scope(|scope| {
        scope.spawn(|| hub.sleep(&signal, signal.arm(), 20 * SECOND));
        while !hub.state.lock().watcher.is_watching {
            std::thread::yield_now();
        }
        action(&signal);
    });
    assert!(hub.clock.now() - began < 20 * SECOND, "the sleeper was not woken");
    assert_eq!(hub.state.lock().parked, 0);
}

#[test]
fn a_sleeping_caller_takes_a_datagram_with_no_help_from_the_thread() {
    let (hub, address) = hub_without_thread();
    let mut packet = wire::control(b"hello");
    wire::seal(&mut packet);
    while_watched(&hub, |_| {
        UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().send_to(&packet, address).unwrap();
    });
    assert_eq!(hub.inspect(|engine, _| engine.take_events().len()), 1);
}

#[test]
fn its_signal_wakes_a_watcher_before_and_after_it_is_dismissed() {
    let (hub, _) = hub_without_thread();
    while_watched(&hub, Signal::notify);
    while_watched(&hub, |signal| {
        hub.drive();
        assert!(!hub.state.lock().watcher.is_watching);
        signal.notify();
    });
}

#[test]
fn the_port_is_free_as_soon_as_a_watched_hub_has_stopped() {
    for _ in 0..100 {
        let (hub, address) = hub_without_thread();
        while_watched(&hub, |_| {
            hub.stop();
            UdpSocket::bind(address).unwrap();
        });
    }
}

#[test]
fn only_a_caller_that_has_lately_parked_hampers_the_others() {
    let world = World::new(0.0);
    let lease = || world.hubs[0].state.lock().lease(world.time.load(Relaxed));
    world.call(0, Call::Park);
    assert_eq!(lease(), SHORT_LEASE);
    world.run(10 * MILLISECOND);
    assert_eq!(lease(), LEASE);
    assert!(world.hubs[0].state.lock().is_alone(world.time.load(Relaxed)));
}
