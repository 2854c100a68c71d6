//! Datagrams from a third party into an endpoint with live connections.
//!
//! A valid packet with a connection's id is, by definition, from its peer, and may do anything to that
//! connection. Any other packet must do nothing to it. For an encrypted connection, valid means sealed with its keys.

use burstwire_core::sys::time::{MICROSECOND, MILLISECOND};
use burstwire_core::transport::datagram::device::sim::Sim;
use burstwire_core::transport::datagram::device::{Device, Transmit};
use burstwire_core::transport::datagram::fragment::Span;
use burstwire_core::transport::datagram::sealing::Protection;
use burstwire_core::transport::datagram::send_ring::Request;
use burstwire_core::transport::datagram::wire::{self, Ack, Body, Data, MAX_RANGES, Packet, Sealed};
use burstwire_core::transport::protection::TAG;

use super::heap;
use super::input::Input;
use super::world::{PEER_TIMEOUT, World, encryption, finish, use_either};

/// A connection to the first peer, one that is open but not yet established, and one to another peer.
const EXPOSED: u64 = 0x10;
const EARLY: u64 = 0x20;
const BYSTANDER: u64 = 0x5eed_0bad_c0de_0030;
/// To the third peer. The forger never has its keys.
const ENCRYPTED: u64 = 0x40;
const MAX_STEPS: usize = 64;

struct Forger {
    device: Sim,
    /// With the keys of the peer of `EXPOSED`, if that is encrypted.
    protection: Option<Box<Protection>>,
    /// Where the forged stream has got to.
    number: u64,
    offset: u64,
}

impl Forger {
    fn ack(input: &mut Input) -> Ack {
        let delivered = input.number(0);
        let mut ack = Ack {
            delivered,
            consumed: input.number(delivered),
            budget: input.number(1 << 20) as u32,
            delay_us: input.number(0) as u16,
            stop: input.byte() % 8 == 7,
            next: input.number(1),
            run_count: input.pick(&[0, 1, 1, 2, 3, MAX_RANGES]),
            ..Ack::default()
        };
        ack.runs[..ack.run_count].fill_with(|| (input.number(0) as u32, input.number(1) as u32));
        ack
    }

    fn data(&mut self, input: &mut Input, id: u64) -> Vec<u8> {
        let (number, offset) = (input.number(self.number), input.number(self.offset));
        let data = Data { number, offset, behind: input.number(0) as u16, ack_now: input.flag() };
        let mut packet = vec![0; wire::MIN_MTU];
        let len = wire::write_data(&mut packet, id, data, input.flag().then(|| Self::ack(input)).as_ref());
        packet.truncate(len);
        for _ in 0..input.byte() % 4 {
            packet.extend(input.record().to_le_bytes());
            packet.resize(packet.len() + input.number(8) as usize % 400, 1);
        }
        (self.number, self.offset) =
            (number.wrapping_add(1), offset.wrapping_add((packet.len() - len) as u64));
        packet
    }

    fn packet(&mut self, input: &mut Input) -> Vec<u8> {
        let id = input.pick(&[EXPOSED, EXPOSED, EXPOSED, EARLY, BYSTANDER, ENCRYPTED, 0]);
        let mut packet = match input.byte() % 14 {
            0..=4 => self.data(input, id),
            5 | 6 => {
                let mut packet = [0; wire::MIN_MTU];
                let len = wire::write_ack(&mut packet, id, &Self::ack(input));
                packet[..len].to_vec()
            }
            7 => wire::ping(id, input.number(EXPOSED)),
            8 => wire::pong(id, input.pick(&[24, 512, 1024, 1472, 0, u32::MAX])),
            9 => wire::reset(id, input.number(2), input.bytes(16)),
            10 => wire::control(input.bytes(8)),
            11 => wire::path_challenge(id, input.number(0)),
            12 => wire::path_response(id, input.number(0)),
            _ => {
                let len = input.byte();
                input.bytes(len.into()).to_vec()
            }
        };
        packet.resize(packet.len().max(4), 0);
        let at = usize::from(input.byte()) % packet.len();
        match input.byte() % 8 {
            6 => packet[at] ^= input.byte(),
            7 => packet.truncate(at.max(4)),
            _ => {}
        }
        match self.protection.as_mut().filter(|_| packet.len() >= wire::HEADER && input.flag()) {
            Some(protection) => {
                packet.extend([0; 2 * TAG]);
                protection.seal(&mut packet);
            }
            None => wire::seal(&mut packet),
        }
        if input.byte() % 8 == 7 || owner(&packet) == Some(BYSTANDER) {
            let at = at % packet.len();
            packet[at] ^= input.byte().max(1);
        }
        packet
    }

    fn send(&mut self, world: &World, packet: &mut [u8]) {
        let data = Span { address: packet.as_mut_ptr(), len: packet.len(), key: 0 };
        let transmit = Transmit { data, segment: packet.len(), to: world.nodes[0].address };
        self.device.post_send(Request { slot: 0, signalled: false, inline: false }, Some(transmit)).unwrap();
        self.device.doorbell();
    }
}

/// The connection that a packet may act on.
fn owner(packet: &[u8]) -> Option<u64> {
    if let Some(sealed) = Sealed::parse(packet) {
        return Some(sealed.id).filter(|&id| id == EXPOSED);
    }
    let packet = Packet::parse(packet).filter(|_| wire::is_intact(packet))?;
    (!matches!(packet.body, Body::Control(_))).then_some(packet.id)
}

pub fn run(bytes: &[u8]) {
    heap::within(4 << 20, || script(&mut Input(bytes)));
}

fn script(input: &mut Input) {
    let mut world = World::new();
    (1..=4).for_each(|id| world.add_node(id, None));
    let protection = input.flag().then(|| Protection::new(&encryption(EXPOSED + 1, EXPOSED)));
    world.open(EXPOSED, 1, protection.is_some());
    [(EARLY, 1), (BYSTANDER, 2), (ENCRYPTED, 3)]
        .into_iter()
        .for_each(|(id, peer)| world.open(id, peer, id == ENCRYPTED));
    let mut encrypted = world.establish(ENCRYPTED, 3);
    let (mut exposed, mut bystander) = (world.establish(EXPOSED, 1), world.establish(BYSTANDER, 2));
    let mut forger = Forger { device: world.network.bind(9).unwrap(), protection, number: 0, offset: 0 };
    let (mut intact, mut spoiled, mut time_left) = (true, 0, 2 * PEER_TIMEOUT);

    for _ in 0..MAX_STEPS {
        match input.byte() % 16 {
            _ if input.is_empty() => break,
            0..=6 => {
                let mut packet = forger.packet(input);
                intact &= owner(&packet) != Some(EXPOSED);
                spoiled += u64::from(Sealed::parse(&packet).is_none() && !wire::is_intact(&packet));
                forger.send(&world, &mut packet);
                world.run(0);
            }
            7..=9 => use_either(&mut exposed, input, intact),
            10 => use_either(&mut bystander, input, true),
            11 | 12 => {
                let duration = input.pick(&[0, 200 * MICROSECOND, 20 * MILLISECOND, PEER_TIMEOUT / 2]);
                world.run(duration.min(time_left));
                time_left = time_left.saturating_sub(duration);
            }
            // With the real peer cut off, packets stay in flight for the forged acks to speak of.
            13 => {
                world.network.set_cut(2, 1, input.flag());
                intact = false;
            }
            _ => {
                let connection = &exposed[0].connection;
                match input.byte() % 16 {
                    0 => drop(connection.shutdown()),
                    1 => drop(connection.close()),
                    2 => drop(connection.close().map(|closing| finish(Ok(closing)))),
                    _ => continue,
                }
                intact = false;
            }
        }
    }

    let mut early = world.nodes[0].establish(EARLY, &world.nodes[1]);
    while early.receive().is_some() {}
    world.check_unharmed(&mut bystander);
    world.check_unharmed(&mut encrypted);
    if intact {
        world.check_unharmed(&mut exposed);
    }
    while exposed[0].receive().is_some() {}
    assert_eq!(world.nodes[0].counter("bad_checksum"), spoiled);
    // Each stream may hold its capacity, which is a little over 512 KiB.
    assert!(world.nodes[0].counter("queue_bytes") <= 4 << 20);
}
