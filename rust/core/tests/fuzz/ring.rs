//! A peer that writes anything to the memory that it shares with us: rings, header words and ready set.
#![allow(unsafe_code)]

use std::hash::{BuildHasher, RandomState};

use burstwire_core::selector::Selector;
use burstwire_core::transport::shm::Host;

use burstwire_core::sys::time::MILLISECOND;

use super::heap;
use super::input::Input;
use super::world::{End, TERMS, World, finish, use_either, without_waiting};

const EXPOSED: u64 = 0x10;
const BYSTANDER: u64 = 0x20;
const MAX_STEPS: usize = 64;
/// In a segment: the length of the header, and where its words lie.
const HEADER: usize = 4096;
const HEADER_WORDS: [usize; 6] = [0, 128, 136, 256, 384, 392];
/// The client's count of knocks, and the words of a ready set that mark its first slot.
const KNOCKS: usize = 400;
const FIRST_SLOT: [usize; 2] = [128, 256];

/// Shared memory, as the peer has mapped it.
struct Memory(*mut [u8]);

impl Memory {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn write(&self, at: usize, bytes: &[u8]) {
        assert!(at + bytes.len() <= self.len());
        // SAFETY: the range is inside the mapping, which the peer's connection keeps, and no other thread runs.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), self.0.cast::<u8>().add(at), bytes.len()) };
    }
}

/// The ring that the endpoint under test reads.
struct Ring<'a> {
    segment: &'a Memory,
    capacity: usize,
    /// Where the forged stream has got to.
    position: usize,
}

impl Ring<'_> {
    fn write(&self, position: usize, word: u64) {
        self.segment.write(HEADER + self.capacity + position % self.capacity / 8 * 8, &word.to_le_bytes());
    }

    /// Writes the headers in turn, each where the last one's record ends, over at least `len` bytes.
    fn append(&mut self, headers: &[u64], len: usize) {
        let end = self.position + len;
        while self.position < end {
            for &header in headers {
                self.write(self.position, header);
                let payload = if matches!(header as u8, 1 | 3) { (header >> 8) as usize } else { 0 };
                self.position += 8 + (payload % self.capacity).next_multiple_of(8);
            }
        }
        self.position %= self.capacity;
    }
}

fn connect(world: &World, id: u64) -> ([End; 2], [Memory; 2]) {
    let [near, far] = [0, 1].map(|index| &world.nodes[index]);
    let [listener, client] = [near, far].map(|node| node.endpoint.shm.as_ref().unwrap());
    client.expect(id + 1).unwrap();
    listener.offer(id, far.id, id + 1, TERMS.window).unwrap();
    client.join(id + 1, near.id, id, TERMS.window).unwrap();
    let memory = client.joined_memory(id + 1).unwrap().map(Memory);
    world.open(id, 1, false);
    let ends = world.establish(id, 1);
    assert!(ends[0].connection.mtu().is_none());
    (ends, memory)
}

pub fn run(bytes: &[u8]) {
    // A ring full of parts reads like a peer that never stops, and each `select` puts 256 KiB of them aside.
    // The buffer for that doubles as it grows.
    heap::within(3 * MAX_STEPS * (256 << 10), || script(&mut Input(bytes)));
}

fn script(input: &mut Input) {
    let mut world = World::new();
    for _ in 0..2 {
        // The id names a socket, which other processes must not have.
        let id = RandomState::new().hash_one(0);
        world.add_node(id, Some(Host::open(id, 0).unwrap()));
    }
    let ((mut exposed, [segment, ready]), (mut bystander, _)) =
        (connect(&world, EXPOSED), connect(&world, BYSTANDER));
    let mut ring = Ring { segment: &segment, capacity: (segment.len() - HEADER) / 2, position: 0 };
    let selector = Selector::default();
    selector.add(0, &(exposed[0].connection.clone() as _)).unwrap();
    let mut intact = true;

    for step in 0..MAX_STEPS {
        let choice = input.byte() % 16;
        intact &= choice > 6;
        match choice {
            _ if input.is_empty() => break,
            0..=2 => {
                let headers: Vec<_> = (0..input.pick(&[1, 1, 2, 3])).map(|_| input.record()).collect();
                let len = if input.byte() == 255 { ring.capacity } else { input.pick(&[1, 1, 1, 100, 5000]) };
                ring.append(&headers, len);
            }
            3 => ring.write(input.number(ring.position as u64) as usize, input.record()),
            4 => segment.write(input.pick(&HEADER_WORDS), &input.number(0).to_le_bytes()),
            5 => segment.write(input.number(0) as usize % (segment.len() - 8), input.bytes(8)),
            6 => ready.write(input.number(128) as usize % (ready.len() - 8), input.bytes(8)),
            7..=11 => use_either(&mut exposed, input, intact),
            12 => use_either(&mut bystander, input, true),
            14 => {
                segment.write(KNOCKS, &[step as u8 + 1]);
                FIRST_SLOT.into_iter().for_each(|at| ready.write(at, &[1]));
                world.run(MILLISECOND);
            }
            13 => drop(without_waiting(|wait| selector.select(wait, &mut |_| None)).unwrap()),
            _ if input.byte().is_multiple_of(8) => {
                exposed[0].connection.shutdown().unwrap();
                intact = false;
            }
            _ => drop(exposed[0].connection.try_next_size()),
        }
    }

    world.check_unharmed(&mut bystander);
    if intact {
        world.check_unharmed(&mut exposed);
    }
    // A ring whose every word is a header has no end, so only some of it is read.
    (0..16).for_each(|_| drop(exposed[0].receive()));
    finish(Ok(exposed[0].connection.close().unwrap())).unwrap();
}
