//! Hiding and authenticating one direction of a connection, as QUIC does: AES-GCM with a counter as the nonce, and a
//! key that is replaced long before it wears out. `docs/internals/wire.md` gives the derivations.

use ring::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, Tag, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Prk};

pub const TAG: usize = 16;
/// A key protects 2²² packets, which is half of what RFC 9001 allows.
pub const EPOCH_BITS: u32 = 22;

#[derive(Clone)]
pub struct Secret(pub [u8; 32]);

impl Secret {
    /// HKDF-Expand.
    pub fn derive(&self, label: &str) -> Self {
        let (prk, info, mut derived) =
            (Prk::new_less_safe(HKDF_SHA256, &self.0), [label.as_bytes()], [0; 32]);
        prk.expand(&info, HKDF_SHA256).and_then(|output| output.fill(&mut derived)).expect("it is one block");
        Self(derived)
    }
}

/// What a key exchange has given one end of a connection.
#[derive(Clone)]
pub struct Keys {
    pub sending: Secret,
    pub receiving: Secret,
    /// `EPOCH_BITS`, unless a test wants updates sooner.
    pub epoch_bits: u32,
}

impl Keys {
    /// Each `purpose` has keys and counters of its own, and must never seal two different things by one number.
    pub fn for_purpose(&self, purpose: &str) -> (Sealer, Opener) {
        let [sending, receiving] =
            [&self.sending, &self.receiving].map(|secret| Epoch::new(0, &secret.derive(purpose)));
        let bits = self.epoch_bits;
        (
            Sealer { epoch: sending, bits, counter: 0 },
            Opener { previous: None, current: receiving, next: None, bits },
        )
    }
}

/// One key, and the secret that all later ones come from.
struct Epoch {
    number: u64,
    key: LessSafeKey,
    successor: Secret,
}

impl Epoch {
    fn new(number: u64, secret: &Secret) -> Self {
        let key =
            UnboundKey::new(&AES_128_GCM, &secret.derive("key").0[..16]).expect("the length is the cipher's");
        Self { number, key: LessSafeKey::new(key), successor: secret.derive("next") }
    }

    #[cold]
    fn next(&self) -> Self {
        Self::new(self.number + 1, &self.successor)
    }

    #[inline]
    fn open(&self, counter: u64, header: &[u8], body: &mut [u8], tag: Tag) -> bool {
        self.key.open_in_place_separate_tag(nonce(counter), Aad::from(header), tag, body, 0..).is_ok()
    }
}

#[inline]
fn nonce(counter: u64) -> Nonce {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&counter.to_be_bytes());
    Nonce::assume_unique_for_key(nonce)
}

pub struct Sealer {
    epoch: Epoch,
    bits: u32,
    counter: u64,
}

impl Sealer {
    /// The number that the next `seal` will use.
    #[inline]
    pub fn counter(&self) -> u64 {
        self.counter
    }

    /// Encrypts what lies between the first `header` bytes and the last `TAG`, and fills those last in.
    #[inline]
    pub fn seal(&mut self, packet: &mut [u8], header: usize) {
        if self.counter >> self.bits != self.epoch.number {
            self.epoch = self.epoch.next();
        }
        let (header, rest) = packet.split_at_mut(header);
        let (body, place) = rest.split_at_mut(rest.len() - TAG);
        let tag = self.epoch.key.seal_in_place_separate_tag(nonce(self.counter), Aad::from(&*header), body);
        place.copy_from_slice(tag.expect("a packet is far below the cipher's limit").as_ref());
        self.counter += 1;
    }
}

pub struct Opener {
    /// For packets that the update has overtaken.
    previous: Option<Box<Epoch>>,
    current: Epoch,
    /// Kept once it is made, so that forgeries cannot have it made again and again.
    next: Option<Box<Epoch>>,
    bits: u32,
}

impl Opener {
    /// Undoes the `seal` that had this counter. If it fails, the body is garbage. It does not look for replays.
    #[inline]
    #[must_use]
    pub fn open(&mut self, counter: u64, packet: &mut [u8], header: usize) -> bool {
        let Some((header, rest)) = packet.split_at_mut_checked(header) else { return false };
        let Some((body, tag)) = rest.split_last_chunk_mut::<TAG>() else { return false };
        self.open_apart(counter, header, body, *tag)
    }

    /// As `open`, for a packet whose parts do not lie together.
    #[inline]
    #[must_use]
    pub fn open_apart(&mut self, counter: u64, header: &[u8], body: &mut [u8], tag: [u8; TAG]) -> bool {
        let (number, tag) = (counter >> self.bits, Tag::from(tag));
        if number == self.current.number {
            return self.current.open(counter, header, body, tag);
        }
        if number != self.current.number + 1 {
            return self
                .previous
                .as_ref()
                .is_some_and(|old| old.number == number && old.open(counter, header, body, tag));
        }
        let mut next = self.next.take().unwrap_or_else(|| self.current.next().into());
        let is_genuine = next.open(counter, header, body, tag);
        if is_genuine {
            std::mem::swap(&mut self.current, &mut next);
            self.previous = Some(next);
        } else {
            self.next = Some(next);
        }
        is_genuine
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn keys(epoch_bits: u32) -> [Keys; 2] {
        [(1, 2), (2, 1)].map(|(ours, theirs)| Keys {
            sending: Secret([ours; 32]),
            receiving: Secret([theirs; 32]),
            epoch_bits,
        })
    }

    #[test]
    fn keys_are_updated_and_only_the_last_old_one_is_kept() {
        let [(mut sealer, _), (_, mut opener)] = keys(2).map(|keys| keys.for_purpose("test"));
        let packets = [*b"head body...0123456789abcdef"; 12].map(|mut packet| {
            sealer.seal(&mut packet, 5);
            packet
        });
        let mut opens = |counter: usize| {
            let mut packet = packets[counter];
            opener.open(counter as u64, &mut packet, 5) && packet.starts_with(b"head body...")
        };
        assert_eq!([0, 8, 4, 3, 11, 7, 3].map(&mut opens), [true, false, true, true, true, true, false]);
    }

    #[test]
    fn a_forgery_in_the_next_epoch_updates_nothing() {
        let [(mut sealer, _), (_, mut opener)] = keys(2).map(|keys| keys.for_purpose("test"));
        let mut packet = [0; 20];
        sealer.seal(&mut packet, 2);
        for counter in [4, 8] {
            assert!(!opener.open(counter, &mut packet.clone(), 2));
        }
        assert!(opener.open(0, &mut packet, 2));
    }
}
