//! The key exchange: the two messages of Noise's `NNpsk0`, which the connection manager carries in REQ and REP.

use ring::digest::{SHA256, digest};
use snow::resolvers::{DefaultResolver, FallbackResolver, RingResolver};
use snow::{Builder, HandshakeState};

pub use snow::Error;

use super::protection::{Keys, Secret};

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
/// An ephemeral key and a tag.
const OVERHEAD: usize = 48;

pub struct Exchange(HandshakeState);

impl Exchange {
    /// It fails unless both ends give the same `secret` and `prologue`.
    pub fn new(secret: &[u8], prologue: &[u8], is_client: bool) -> Result<Self, Error> {
        let key = digest(&SHA256, &[b"burstwire psk", secret].concat());
        let key = key.as_ref().try_into().map_err(|_| Error::Input)?;
        let resolver = FallbackResolver::new(Box::new(RingResolver), Box::new(DefaultResolver));
        let builder =
            Builder::with_resolver(PROTOCOL.parse()?, Box::new(resolver)).psk(0, key)?.prologue(prologue)?;
        if is_client { builder.build_initiator() } else { builder.build_responder() }.map(Self)
    }

    pub fn write(&mut self, payload: &[u8]) -> Result<Vec<u8>, Error> {
        let mut message = vec![0; payload.len() + OVERHEAD];
        self.0.write_message(payload, &mut message).map(|_| message)
    }

    /// After a failure, the genuine message can still be read.
    pub fn read(&mut self, message: &[u8]) -> Result<Vec<u8>, Error> {
        let mut payload = vec![0; message.len()];
        let len = self.0.read_message(message, &mut payload)?;
        payload.truncate(len);
        Ok(payload)
    }

    /// After both messages: the keys of the data, and one for the connection manager's later messages.
    pub fn finish(&mut self, epoch_bits: u32) -> Option<(Keys, Secret)> {
        let (clients, listeners) =
            self.0.is_handshake_finished().then(|| self.0.dangerously_get_raw_split())?;
        let (sending, receiving) =
            if self.0.is_initiator() { (clients, listeners) } else { (listeners, clients) };
        let keys = Keys { sending: Secret(sending), receiving: Secret(receiving), epoch_bits };
        Some((keys, Secret(clients).derive("control")))
    }
}
