//! The datagrams of an encrypted connection: sealing them, refusing replays, and resets that need no state.

use ring::hmac;
use ring::rand::SystemRandom;
use rustc_hash::FxHashSet;
use subtle::ConstantTimeEq;

use super::device::Address;
use super::wire;
use crate::transport::protection::{Keys, Opener, Sealer};

/// Proves that an endpoint has forgotten a connection, as QUIC's stateless reset token does.
pub type Token = [u8; 16];

/// What the handshake has agreed.
pub struct Encryption {
    pub keys: Keys,
    pub peer_token: Token,
    /// Whether the connection may yet take a fabric, and would run there in clear.
    pub is_clear_on_fabric: bool,
}

pub enum Refusal {
    Forged,
    Replayed,
}

/// A packet that more than about 2000 have overtaken counts as a replay.
const WORDS: usize = 32;

/// The counters that have come, as in RFC 6479.
#[derive(Default)]
struct ReplayWindow {
    /// One past the highest.
    next: u64,
    seen: [u64; WORDS],
}

impl ReplayWindow {
    /// The counter with these low bits that is nearest to the one expected.
    #[inline]
    fn expand(&self, low: u32) -> u64 {
        self.next.checked_add_signed((low.wrapping_sub(self.next as u32) as i32).into()).unwrap_or(low.into())
    }

    #[inline]
    fn is_fresh(&self, counter: u64) -> bool {
        let is_remembered = || counter / 64 + WORDS as u64 > (self.next - 1) / 64;
        counter >= self.next
            || (is_remembered() && self.seen[(counter / 64) as usize % WORDS] >> (counter % 64) & 1 == 0)
    }

    #[inline]
    fn note(&mut self, counter: u64) {
        for word in (self.next.div_ceil(64)..=counter / 64).take(WORDS) {
            self.seen[word as usize % WORDS] = 0;
        }
        self.seen[(counter / 64) as usize % WORDS] |= 1 << (counter % 64);
        self.next = self.next.max(counter + 1);
    }
}

pub struct Protection {
    sealer: Sealer,
    opener: Opener,
    window: ReplayWindow,
    peer_token: Token,
    pub is_clear_on_fabric: bool,
}

impl Protection {
    pub fn new(&Encryption { ref keys, peer_token, is_clear_on_fabric }: &Encryption) -> Box<Self> {
        let (sealer, opener) = keys.for_purpose("datagram");
        Box::new(Self { sealer, opener, window: ReplayWindow::default(), peer_token, is_clear_on_fabric })
    }

    /// Whether packets to and from this address are sealed.
    #[inline]
    pub fn covers(&self, address: &Address) -> bool {
        !(self.is_clear_on_fabric && matches!(address, Address::Ib(_)))
    }

    /// `packet` ends in room for the tag.
    #[inline]
    pub fn seal(&mut self, packet: &mut [u8]) {
        let header = wire::mark_sealed(packet, self.sealer.counter() as u32);
        self.sealer.seal(packet, header);
    }

    /// Turns a sealed packet into a plain one with no checksum, which the tag follows.
    #[inline]
    pub fn open(&mut self, packet: &mut [u8], sealed: wire::Sealed) -> Result<(), Refusal> {
        let counter = self.window.expand(sealed.counter);
        if !self.opener.open(counter, packet, sealed.header) {
            return Err(Refusal::Forged);
        }
        if !self.window.is_fresh(counter) {
            return Err(Refusal::Replayed);
        }
        self.window.note(counter);
        wire::mark_opened(packet);
        Ok(())
    }

    pub fn is_peers_token(&self, token: &[u8]) -> bool {
        self.peer_token.ct_eq(token).into()
    }
}

/// Makes an endpoint's own tokens, which it can do for a connection that it no longer knows.
#[derive(Default)]
pub struct Tokens {
    /// Made for the first token.
    key: Option<hmac::Key>,
    /// The connections that have been given a token and are not open yet. Theirs must stay secret too.
    promised: FxHashSet<u64>,
}

impl Tokens {
    /// For the handshake. `None` if the system gives no random bytes.
    pub fn promise(&mut self, id: u64) -> Option<Token> {
        if self.key.is_none() {
            self.key = hmac::Key::generate(hmac::HMAC_SHA256, &SystemRandom::new()).ok();
        }
        let token = self.make(id)?;
        self.promised.insert(id);
        Some(token)
    }

    /// The connection is open, or never will be.
    pub fn settle(&mut self, id: u64) {
        self.promised.remove(&id);
    }

    /// For a connection that is over.
    pub fn reveal(&self, id: u64) -> Option<Token> {
        self.make(id).filter(|_| !self.promised.contains(&id))
    }

    fn make(&self, id: u64) -> Option<Token> {
        hmac::sign(self.key.as_ref()?, &id.to_le_bytes()).as_ref().first_chunk().copied()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;
    use crate::transport::protection::TAG;
    use crate::transport::protection::tests::keys;

    fn open(protection: &mut Protection, packet: &[u8]) -> Option<Vec<u8>> {
        let (mut packet, sealed) = (packet.to_vec(), wire::Sealed::parse(packet)?);
        protection.open(&mut packet, sealed).ok().map(|()| packet[4..packet.len() - TAG].to_vec())
    }

    #[test]
    fn a_packet_opens_once_and_only_as_it_was_sent() {
        for plain in [wire::ping(1, 2), wire::pong(1, 1400)] {
            let [mut near, mut far] = keys(22).map(|keys| {
                Protection::new(&Encryption { keys, peer_token: [0; 16], is_clear_on_fabric: false })
            });
            let mut packet = [&plain[..], &[0; TAG]].concat();
            near.seal(&mut packet);
            for bit in 0..8 * packet.len() {
                let mut changed = packet.clone();
                changed[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(open(&mut far, &changed), None);
                assert_eq!(open(&mut far, &packet[..bit / 8]), None);
            }
            assert_eq!(open(&mut near, &packet), None, "it was reflected");
            assert_eq!(open(&mut far, &packet).as_deref(), Some(&plain[4..]));
            assert_eq!(open(&mut far, &packet), None, "it was replayed");
        }
    }

    proptest! {
        #[test]
        fn the_window_passes_recent_counters_once(
            start in prop::sample::select(vec![0, (1 << 32) - 1000]),
            steps in prop::collection::vec(prop_oneof![-70..70i64, -2500..2500i64], 1..400),
        ) {
            let (mut window, mut passed) = (ReplayWindow { next: start, ..Default::default() }, BTreeSet::new());
            for step in steps {
                let counter = window.next.saturating_add_signed(step);
                prop_assert_eq!(window.expand(counter as u32), counter);
                if window.is_fresh(counter) {
                    prop_assert!(passed.insert(counter));
                    window.note(counter);
                } else {
                    prop_assert!(passed.contains(&counter) || window.next - counter > 64 * (WORDS as u64 - 1));
                }
            }
        }
    }
}
