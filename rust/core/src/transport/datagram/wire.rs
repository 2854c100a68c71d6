//! Packet layouts, little-endian. `docs/internals/wire.md` describes them.

use std::ops::Range;

use crate::transport::datagram::checksum;

pub const VERSION: u8 = 1;
/// In the place of the version. The counter has that of the checksum, and a tag follows the body.
const SEALED: u8 = 2;
/// The feature bit of an endpoint whose connections to a peer are one flow, and which answers path challenges.
pub const FEATURE_PATHS: u32 = 0x2;
pub const HEADER: usize = 16;
pub const DATA_HEADER: usize = HEADER + 16;
pub const PING_LEN: usize = HEADER + 8;
pub const MAX_RANGES: usize = 22;
const ACK_FIXED: usize = 32;
/// The smallest datagram that any path must carry. It holds the longest ack and some data.
pub const MIN_MTU: usize = 256;
const _: () = assert!(DATA_HEADER + ACK_FIXED + 8 * MAX_RANGES < MIN_MTU);

const CONTROL: u8 = 1;
const DATA: u8 = 2;
const ACK: u8 = 3;
const PING: u8 = 4;
const PONG: u8 = 5;
const RESET: u8 = 6;
const PATH_CHALLENGE: u8 = 7;
const PATH_RESPONSE: u8 = 8;
const KIND: u8 = 0x0f;
const HAS_ACK: u8 = 0x10;
const ACK_NOW: u8 = 0x20;
const STOP: u8 = 1;

/// What a receiver tells a sender.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ack {
    /// The library holds the stream up to here.
    pub delivered: u64,
    /// The program has read it up to here. This is the credit.
    pub consumed: u64,
    /// The sender's share of the receiver's socket buffer, in bytes.
    pub budget: u32,
    /// How long the newest packet waited for this ack.
    pub delay_us: u16,
    /// The receiver has closed, and reads no more.
    pub stop: bool,
    /// One past the newest packet number received.
    pub next: u64,
    /// Runs of packet numbers received, newest first, as (distance of the run's end below `next`, length).
    pub runs: [(u32, u32); MAX_RANGES],
    pub run_count: usize,
}

impl Ack {
    pub fn size(&self) -> usize {
        ACK_FIXED + 8 * self.run_count
    }

    pub fn packets(&self) -> impl Iterator<Item = Range<u64>> + '_ {
        self.runs[..self.run_count].iter().map(|&(below, len)| {
            let end = self.next.saturating_sub(below.into());
            end.saturating_sub(len.into())..end
        })
    }

    fn write(&self, out: &mut Cursor) {
        out.put(self.delivered.to_le_bytes()).put(self.consumed.to_le_bytes()).put(self.next.to_le_bytes());
        out.put(self.budget.to_le_bytes()).put(self.delay_us.to_le_bytes());
        out.put([if self.stop { STOP } else { 0 }, self.run_count as u8]);
        for (below, len) in &self.runs[..self.run_count] {
            out.put(below.to_le_bytes()).put(len.to_le_bytes());
        }
    }

    /// Reads what `Packet::parse` has measured.
    pub fn parse(mut input: &[u8]) -> Option<Self> {
        let input = &mut input;
        let (delivered, consumed, next) = (long(input)?, long(input)?, long(input)?);
        let (budget, delay_us) = (word(input)?, u16::from_le_bytes(take(input)?));
        let [flags, count] = take(input)?;
        let (run_count, mut runs) = (usize::from(count), [(0, 0); MAX_RANGES]);
        for run in runs.get_mut(..run_count)? {
            *run = (word(input)?, word(input)?);
        }
        Some(Self { delivered, consumed, budget, delay_us, stop: flags & STOP != 0, next, runs, run_count })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Data {
    pub number: u64,
    /// The sender has forgotten the packets more than this far below `number`. The maximum says nothing.
    pub behind: u16,
    pub offset: u64,
    pub ack_now: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Body<'a> {
    /// A message of the connection manager.
    Control(&'a [u8]),
    Data {
        data: Data,
        ack: Option<&'a [u8]>,
        payload: &'a [u8],
    },
    Ack(&'a [u8]),
    /// Asks for a `Pong` to connection `reply_to`. Padding makes it an MTU probe.
    Ping {
        reply_to: u64,
    },
    Pong {
        size: u32,
    },
    /// Asks for a `PathResponse` with the same random number, to prove that the peer receives at an address.
    PathChallenge(u64),
    PathResponse(u64),
    /// The endpoint with this id does not know the connection.
    Reset {
        endpoint: u64,
        /// Empty unless the connection was encrypted.
        token: &'a [u8],
    },
}

#[derive(Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    /// The id that the receiver chose for the connection.
    pub id: u64,
    pub body: Body<'a>,
}

impl<'a> Packet<'a> {
    /// Does not look at the checksum, so it also reads the start of a packet that an error quotes.
    #[inline]
    pub fn parse(mut input: &'a [u8]) -> Option<Self> {
        let input = &mut input;
        let [_, _, _, _, VERSION, kind, low, high] = take(input)? else { return None };
        let id = long(input)?;
        let body = match kind & KIND {
            DATA => {
                let (behind, ack_now) = (u16::from_le_bytes([low, high]), kind & ACK_NOW != 0);
                let data = Data { number: long(input)?, behind, offset: long(input)?, ack_now };
                let ack = if kind & HAS_ACK != 0 { Some(ack_block(input)?) } else { None };
                Body::Data { data, ack, payload: input }
            }
            ACK => Body::Ack(ack_block(input)?),
            CONTROL => Body::Control(input),
            PING => Body::Ping { reply_to: long(input)? },
            PONG => Body::Pong { size: word(input)? },
            RESET => Body::Reset { endpoint: long(input)?, token: input },
            PATH_CHALLENGE => Body::PathChallenge(long(input)?),
            PATH_RESPONSE => Body::PathResponse(long(input)?),
            _ => return None,
        };
        Some(Self { id, body })
    }
}

/// What a sealed packet shows to anybody.
#[derive(Clone, Copy)]
pub struct Sealed {
    pub id: u64,
    /// Its low bits.
    pub counter: u32,
    /// How many bytes are in clear.
    pub header: usize,
    /// Of a ping, so that an endpoint without the keys can answer with a reset.
    pub reply_to: Option<u64>,
}

impl Sealed {
    #[inline]
    pub fn parse(mut input: &[u8]) -> Option<Self> {
        let (counter, input) = (word(&mut input)?, &mut input);
        let [SEALED, kind, _, _] = take(input)? else { return None };
        let (id, header) = (long(input)?, clear_len(kind));
        Some(Self {
            id,
            counter,
            header,
            reply_to: if header == PING_LEN { Some(long(input)?) } else { None },
        })
    }
}

#[inline]
fn clear_len(kind: u8) -> usize {
    if kind & KIND == PING { PING_LEN } else { HEADER }
}

/// Gives a packet the header of a sealed one, and returns how many of its bytes stay in clear.
#[inline]
pub fn mark_sealed(packet: &mut [u8], counter: u32) -> usize {
    Cursor { buffer: packet, at: 0 }.put(counter.to_le_bytes()).put([SEALED]);
    clear_len(packet[5])
}

#[inline]
pub fn mark_opened(packet: &mut [u8]) {
    packet[4] = VERSION;
}

fn ack_block<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let count = usize::from(*input.get(ACK_FIXED - 1)?);
    input.split_off(..ACK_FIXED + 8 * count)
}

#[inline]
fn take<const N: usize>(input: &mut &[u8]) -> Option<[u8; N]> {
    let (head, rest) = input.split_first_chunk()?;
    *input = rest;
    Some(*head)
}

#[inline]
fn long(input: &mut &[u8]) -> Option<u64> {
    take(input).map(u64::from_le_bytes)
}

fn word(input: &mut &[u8]) -> Option<u32> {
    take(input).map(u32::from_le_bytes)
}

struct Cursor<'a> {
    buffer: &'a mut [u8],
    at: usize,
}

impl<'a> Cursor<'a> {
    #[inline]
    fn start(buffer: &'a mut [u8], kind: u8, extra: u16, id: u64) -> Self {
        let mut cursor = Self { buffer, at: 0 };
        cursor.put([0, 0, 0, 0, VERSION, kind]).put(extra.to_le_bytes()).put(id.to_le_bytes());
        cursor
    }

    #[inline]
    fn put<const N: usize>(&mut self, bytes: [u8; N]) -> &mut Self {
        self.buffer[self.at..self.at + N].copy_from_slice(&bytes);
        self.at += N;
        self
    }
}

/// Writes all that comes before the payload, and returns its length.
#[inline]
pub fn write_data(buffer: &mut [u8], id: u64, data: Data, ack: Option<&Ack>) -> usize {
    let kind = DATA | if ack.is_some() { HAS_ACK } else { 0 } | if data.ack_now { ACK_NOW } else { 0 };
    let mut out = Cursor::start(buffer, kind, data.behind, id);
    out.put(data.number.to_le_bytes()).put(data.offset.to_le_bytes());
    if let Some(ack) = ack {
        ack.write(&mut out);
    }
    out.at
}

pub fn write_ack(buffer: &mut [u8], id: u64, ack: &Ack) -> usize {
    let mut out = Cursor::start(buffer, ACK, 0, id);
    ack.write(&mut out);
    out.at
}

fn simple(kind: u8, id: u64, body: &[u8]) -> Vec<u8> {
    let mut packet = vec![0; HEADER];
    Cursor::start(&mut packet, kind, 0, id);
    packet.extend_from_slice(body);
    packet
}

pub fn control(message: &[u8]) -> Vec<u8> {
    simple(CONTROL, 0, message)
}

pub fn ping(id: u64, reply_to: u64) -> Vec<u8> {
    simple(PING, id, &reply_to.to_le_bytes())
}

pub fn path_challenge(id: u64, number: u64) -> Vec<u8> {
    simple(PATH_CHALLENGE, id, &number.to_le_bytes())
}

pub fn path_response(id: u64, number: u64) -> Vec<u8> {
    simple(PATH_RESPONSE, id, &number.to_le_bytes())
}

pub fn pong(id: u64, size: u32) -> Vec<u8> {
    simple(PONG, id, &size.to_le_bytes())
}

pub fn reset(id: u64, endpoint: u64, token: &[u8]) -> Vec<u8> {
    simple(RESET, id, &[&endpoint.to_le_bytes(), token].concat())
}

/// Puts the CRC32C of the rest into the first four bytes.
#[inline]
pub fn seal(packet: &mut [u8]) {
    let (sum, rest) = packet.split_at_mut(4);
    sum.copy_from_slice(&checksum::of(rest).to_le_bytes());
}

/// Fills in the payload from `start` on, and seals the packet.
#[inline]
pub fn seal_with<'a>(packet: &mut [u8], start: usize, payload: impl Iterator<Item = &'a [u8]>) {
    let (sum, rest) = packet.split_at_mut(4);
    sum.copy_from_slice(&checksum::fill(rest, start - 4, payload).to_le_bytes());
}

#[inline]
pub fn is_intact(packet: &[u8]) -> bool {
    packet.split_first_chunk().is_some_and(|(sum, rest)| u32::from_le_bytes(*sum) == checksum::of(rest))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_checksum_is_crc32c() {
        let mut packet = *b"....123456789";
        seal(&mut packet);
        assert_eq!(packet[..4], 0xe306_9283_u32.to_le_bytes());
        assert!(is_intact(&packet));
        packet[7] ^= 1;
        assert!(!is_intact(&packet));
    }

    #[test]
    fn version_1_keeps_its_layout() {
        let mut runs = [(0, 0); MAX_RANGES];
        runs[0] = (10, 11);
        let ack = Ack {
            delivered: 5,
            consumed: 6,
            next: 7,
            budget: 8,
            delay_us: 9,
            stop: true,
            runs,
            run_count: 1,
        };
        let data = Data { number: 3, behind: 2, offset: 4, ack_now: true };
        let mut buffer = [0; 72];
        assert_eq!(write_data(&mut buffer, 1, data, Some(&ack)), 72);
        let words: Vec<u64> = buffer.chunks(8).map(|mut chunk| long(&mut chunk).unwrap()).collect();
        assert_eq!(words, [0x0002_3201_0000_0000, 1, 3, 4, 5, 6, 7, 0x0101_0009_0000_0008, 11 << 32 | 10]);
        let body = Body::Data { data, ack: Some(&buffer[32..]), payload: &[] };
        assert_eq!(Packet::parse(&buffer), Some(Packet { id: 1, body }));
        assert_eq!(Ack::parse(&buffer[32..]), Some(ack));
    }

    proptest! {
        #[test]
        fn a_parsed_packet_accounts_for_every_byte(kind: u8, mut bytes in prop::collection::vec(any::<u8>(), 6..300)) {
            (bytes[4], bytes[5]) = (VERSION, kind);
            if let Some(Packet { body: Body::Data { ack, payload, .. }, .. }) = Packet::parse(&bytes) {
                prop_assert_eq!(DATA_HEADER + ack.map_or(0, <[u8]>::len) + payload.len(), bytes.len());
                prop_assert!(ack.and_then(Ack::parse).is_none_or(|ack| ack.packets().all(|run| run.end <= ack.next)));
            }
        }
    }
}
