//! Frames into a real TCP socket on loopback, cut anywhere, between calls of the program and timers.
//!
//! Genuine frames must all be delivered. On an encrypted connection, nothing else may be, whatever is done to the
//! bytes on their way.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use burstwire_core::PART;
use burstwire_core::sys::time::{MICROSECOND, MILLISECOND};
use burstwire_core::transport::datagram::device::Address;
use burstwire_core::transport::datagram::engine::PeerPath;
use burstwire_core::transport::protection::{Sealer, TAG};

use super::heap;
use super::input::Input;
use super::world::{End, PEER_TIMEOUT, TERMS, World, encryption, finish, message};

const ID: u64 = 10;
const MAX_STEPS: usize = 100;
/// Genuine messages stay within the least capacity of a stream, so they need no credit.
const MAX_STREAM: usize = 400 << 10;

thread_local! {
    static LISTENER: TcpListener = TcpListener::bind("127.0.0.1:0").unwrap();
}

struct Peer {
    socket: TcpStream,
    sealer: Option<Sealer>,
    /// What has not been given to the kernel yet.
    bytes: Vec<u8>,
    total: usize,
    sent: Vec<usize>,
}

impl Peer {
    /// The first `clear` bytes of `body` are not encrypted.
    fn frame(&mut self, kind: u8, body: &[u8], clear: usize) {
        let tag = if self.sealer.is_some() && kind != 1 { TAG } else { 0 };
        let header = (((body.len() + tag) as u32) << 8 | u32::from(kind)).to_le_bytes();
        let mut frame = [&header, body, &[0; TAG][..tag]].concat();
        self.sealer.iter_mut().filter(|_| tag > 0).for_each(|sealer| sealer.seal(&mut frame, 4 + clear));
        self.total += frame.len();
        self.bytes.extend(frame);
    }

    fn stream(&mut self, [delivered, consumed, flags]: [u64; 3], records: &[u8]) {
        let status =
            [&delivered.to_le_bytes()[..], &consumed.to_le_bytes(), &flags.to_le_bytes()[..4]].concat();
        self.frame(3, &[&status, records].concat(), 0);
    }

    /// Its records may share a frame, or straddle two.
    fn send(&mut self, input: &mut Input) {
        let len = input.pick(&[0, 1, 100, 4060, 5000, 16383, 20001, PART, PART + 1, 2 * PART + 3]);
        if self.total + len > MAX_STREAM {
            return;
        }
        let record = |kind: u64, len: usize, payload: &[u8]| {
            let padding = &[0; 8][..payload.len().wrapping_neg() % 8];
            [&((len as u64) << 8 | kind).to_le_bytes(), payload, padding].concat()
        };
        let data = message(self.sent.len(), len);
        let mut records = vec![if len <= PART { record(1, len, data) } else { record(2, len, &[]) }];
        records.extend(data.chunks(PART).filter(|_| len > PART).map(|part| record(3, part.len(), part)));
        match input.pick(&[0, 0, 4072, 16384, PART + 8]) {
            0 => records.iter().for_each(|record| self.stream([0; 3], record)),
            cut => records.concat().chunks(cut).for_each(|piece| self.stream([0; 3], piece)),
        }
        self.sent.push(len);
    }

    /// A frame from a peer that has the keys, and means harm.
    fn lie(&mut self, input: &mut Input) {
        let status = [input.number(0), input.number(0), input.number(0)];
        let mut records: Vec<u8> = (0..input.byte() % 4).flat_map(|_| input.record().to_le_bytes()).collect();
        let claimed =
            records.first_chunk().map_or(0, |&header| (u64::from_le_bytes(header) >> 8) % (1 << 17));
        let extra = input.number(claimed.next_multiple_of(8)) % (1 << 17);
        records.resize(records.len() + if self.total < 2 * MAX_STREAM { extra as usize } else { 0 }, 0);
        match input.byte() % 8 {
            6 => self.frame(1, &records, 0),
            7 => self.frame(input.byte(), &input.number(ID).to_le_bytes(), 8),
            _ => self.stream(status, &records),
        }
    }

    /// What somebody on the path can do.
    fn tamper(&mut self, input: &mut Input) {
        let at = input.number(0) as usize % (self.bytes.len() + 1);
        let end = self.bytes.len().min(at + input.number(40) as usize % 5000);
        match input.byte() % 4 {
            0 => self.bytes.get_mut(at).into_iter().for_each(|byte| *byte ^= input.byte()),
            1 => drop(self.bytes.drain(at..end)),
            2 => self.bytes.extend_from_within(at..end),
            _ => self.bytes.extend(input.bytes(40)),
        }
    }

    fn exchange(&mut self, most: usize) {
        let count = self.socket.write(&self.bytes[..most.min(self.bytes.len())]).unwrap_or(0);
        self.bytes.drain(..count);
        while self.socket.read(&mut [0; 4096]).is_ok_and(|count| count > 0) {}
    }
}

pub fn run(bytes: &[u8]) {
    heap::within(8 << 20, || script(&mut Input(bytes)));
}

fn script(input: &mut Input) {
    let mut world = World::new();
    world.add_node(1, None);
    let (endpoint, is_encrypted) = (&world.nodes[0].endpoint, input.flag());
    let route = Address::Tcp { remote: LISTENER.with(|listener| listener.local_addr().unwrap()), socket: ID };
    endpoint.dial(route, b"request");
    let socket = LISTENER.with(|listener| listener.accept().unwrap().0);
    socket.set_nonblocking(true).and(socket.set_nodelay(true)).unwrap();
    endpoint.open(ID, ID + 1, route, TERMS.window, is_encrypted.then(|| encryption(ID, ID + 1)).as_ref());
    let sealer = is_encrypted.then(|| encryption(ID + 1, ID).keys.for_purpose("tcp").0);
    let mut peer = Peer { socket, sealer, bytes: b"BURSTWIRE 1\r\n\r\n".into(), total: 0, sent: Vec::new() };
    peer.frame(1, b"reply", 0);
    peer.frame(2, &ID.to_le_bytes(), 8);

    let establish = || {
        let path = PeerPath { route, endpoint: 2, initial_mtu: 1024, mtu_ladder: vec![1024], features: 0 };
        let connection = endpoint.establish(ID, "connection", "tcp", path, TERMS).ok()?;
        Some(End { connection, sent: Vec::new(), received: 0, failure: None })
    };
    // Whether all that the peer has sent must arrive, and whether nothing else may.
    let (mut is_intact, mut is_true, mut time_left) = (true, true, PEER_TIMEOUT / 2);
    let mut end = None;
    for _ in 0..MAX_STEPS {
        match input.byte() % 16 {
            _ if input.is_empty() => break,
            0..=2 => peer.send(input),
            3..=6 => peer.exchange(input.number(1 << 20) as usize),
            7 if input.flag() => {
                peer.lie(input);
                (is_intact, is_true) = (false, false);
            }
            8 if input.flag() => {
                peer.tamper(input);
                (is_intact, is_true) = (false, is_true && is_encrypted);
            }
            9 => {
                let duration = input.pick(&[0, 200 * MICROSECOND, 20 * MILLISECOND]).min(time_left);
                time_left -= duration;
                world.run(duration);
            }
            step => {
                end = end.or_else(establish);
                let Some(end) = &mut end else { break };
                match (step, input.byte() % 16) {
                    (15, 0) => drop(end.connection.shutdown()),
                    (15, 1) => {
                        end.connection.close().map(|closing| finish(Ok(closing)));
                        is_intact = false;
                    }
                    _ => end.act(input, is_true.then_some(&peer.sent)),
                }
            }
        }
    }

    let Some(mut end) = end.or_else(establish) else {
        return assert!(!is_intact, "a genuine start is refused");
    };
    let began = Instant::now();
    for round in 0.. {
        peer.exchange(usize::MAX);
        world.run(0);
        while if is_true { end.expect(&peer.sent) } else { end.receive().is_some() } {}
        if if is_intact { end.received == peer.sent.len() } else { round == 3 } {
            break;
        }
        assert!(!is_intact || end.failure.is_none(), "a genuine stream fails: {:?}", end.failure);
        assert!(began.elapsed() < Duration::from_secs(20), "a genuine stream is stuck");
    }
}
