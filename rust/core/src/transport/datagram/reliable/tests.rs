//! Two channels joined by a hostile link, in virtual time.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::mtu::PathMtu;
use super::*;
use crate::sys::time::{MICROSECOND, NEVER, SECOND};
use crate::transport::datagram::wire::{Body, Packet};

const CAPACITY: u64 = 100_000;

struct Link {
    random: fastrand::Rng,
    loss: f64,
    /// By time of arrival and serial number: the receiving side and the packet.
    packets: BTreeMap<(u64, u64), (usize, Vec<u8>)>,
}

impl Link {
    fn send(&mut self, to: usize, packet: &[u8], now: u64) {
        for _ in 0..1 + usize::from(self.random.f64() < 0.05) {
            let delay = if self.random.f64() < 0.1 { self.random.u64(..900) } else { 0 } + 50;
            if self.random.f64() >= self.loss {
                self.packets.insert((now + delay * MICROSECOND, self.random.u64(..)), (to, packet.to_vec()));
            }
        }
    }
}

fn pattern(offset: u64) -> u8 {
    (offset % 251) as u8
}

fn receive(end: &mut Channel, path: &mut Path, packet: &[u8], now: u64, pool: &mut BlockPool) {
    assert!(wire::is_intact(packet));
    let ack = match Packet::parse(packet).unwrap().body {
        Body::Data { data, ack, payload } => end.on_data(data, payload, now, pool).map(|()| ack).unwrap(),
        Body::Ack(ack) => Some(ack),
        other => panic!("{other:?}"),
    };
    if let Some(ack) = ack {
        end.on_ack(&Ack::parse(ack).unwrap(), path, now, pool).unwrap();
    }
}

/// Writes what the credit allows, and reads and checks what has arrived.
fn run_program(end: &mut Channel, total: u64, pool: &mut BlockPool) {
    let upto = total.min(end.sender.consumed + CAPACITY);
    let fresh: Vec<u8> = (end.sender.written..upto).map(pattern).collect();
    end.sender.queue.write(end.sender.written, &fresh, pool);
    end.sender.written = upto;
    let unread = end.receiver.consumed..end.receiver.delivered;
    let mut got = vec![0; unread.clone().count()];
    end.receiver.queue.read_to_slice(unread.start, &mut got);
    assert!(got.iter().copied().eq(unread.map(pattern)));
    end.consume(got.len() as u64, pool);
}

fn transmit(end: &mut Channel, path: &mut Path, to: usize, link: &mut Link, now: u64) {
    end.sender.on_timer(path, now, &mut end.stats);
    // The MTU changes all the time, so that resends are cut anew.
    let shape =
        Shape { mtu: link.random.usize(wire::MIN_MTU..4000), max_packets: 8, has_turn: true, trailer: 0 };
    while let Some(plan) = end.plan(shape, 60_000, path, now) {
        let mut buffer = vec![0; plan.len];
        let segment = plan.segment;
        end.write(plan, &mut buffer, 1, &mut Integrity::Checksum, path, now);
        buffer.chunks(segment).for_each(|packet| link.send(to, packet, now));
    }
    if end.receiver.ack_at() <= now {
        let mut buffer = [0; wire::MIN_MTU];
        let len = wire::write_ack(&mut buffer, 1, &end.receiver.ack(60_000, false, now));
        wire::seal(&mut buffer[..len]);
        end.receiver.acked();
        link.send(to, &buffer[..len], now);
    }
}

fn deadline(end: &Channel, path: &Path) -> u64 {
    let is_paced = end.sender.has_data() && path.has_room();
    end.deadline(path).min(if is_paced { path.congestion.next_send } else { NEVER })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn both_streams_arrive_whole_and_then_all_is_quiet(
        seed: u64, loss in 0.0..0.3, totals in [0..400_000u64, 0..400_000u64],
    ) {
        let mut link = Link { random: fastrand::Rng::with_seed(seed), loss, packets: BTreeMap::new() };
        let mut ends = [Channel::new(CAPACITY, 10_000), Channel::new(CAPACITY, 10_000)];
        let (pool, mut paths, mut now) = (&mut BlockPool::default(), [Path::default(), Path::default()], 1);
        while now != NEVER {
            prop_assert!(now < 100 * SECOND, "no progress");
            while let Some(first) = link.packets.first_entry().filter(|first| first.key().0 <= now) {
                let (to, packet) = first.remove();
                receive(&mut ends[to], &mut paths[to], &packet, now, pool);
            }
            for (side, end) in ends.iter_mut().enumerate() {
                run_program(end, totals[side], pool);
                transmit(end, &mut paths[side], 1 - side, &mut link, now);
                prop_assert!(deadline(end, &paths[side]) > now, "a timer that is due again at once would spin");
            }
            let arrival = link.packets.first_key_value().map_or(NEVER, |(key, _)| key.0);
            now = arrival.min(deadline(&ends[0], &paths[0])).min(deadline(&ends[1], &paths[1]));
        }
        prop_assert_eq!([ends[1].receiver.consumed, ends[0].receiver.consumed], totals);
        prop_assert_eq!([ends[0].sender.delivered, ends[1].sender.delivered], totals);
        prop_assert!(paths.iter().all(|path| (path.in_flight, path.express) == (0, 0)));
    }

    #[test]
    fn the_mtu_settles_on_the_largest_size_that_crosses(seed: u64, loss in 0.0..0.2, limits in [600..9100usize, 600..9100]) {
        let ladder = [9000, 1472, 1232, 1024, 512];
        let (mut path, mut random, mut now) = (PathMtu::new(1024, &ladder), fastrand::Rng::with_seed(seed), 0);
        for limit in limits {
            let until = now + 100 * SECOND;
            path.verify(now);
            while path.due < until {
                now = path.due;
                for size in path.round(now).into_iter().filter(|&size| size <= limit && random.f64() >= loss) {
                    path.on_pong(size, now);
                }
            }
            prop_assert_eq!(Some(path.current), ladder.into_iter().find(|&size| size <= limit));
        }
    }
}

#[test]
fn data_beyond_the_credit_and_acks_of_unsent_packets_are_refused() {
    let (mut end, pool) = (Channel::new(CAPACITY, 1), &mut BlockPool::default());
    for offset in [CAPACITY, u64::MAX] {
        assert!(end.on_data(Data { number: 0, behind: 0, offset, ack_now: false }, b"x", 1, pool).is_err());
    }
    assert!(end.on_ack(&Ack { next: 1, ..Ack::default() }, &mut Path::default(), 1, pool).is_err());
    assert!(end.on_ack(&Ack { delivered: 1, ..Ack::default() }, &mut Path::default(), 1, pool).is_err());
}
