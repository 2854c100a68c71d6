"""An encrypting client on a bare socket, from docs/internals/wire.md. It shares no code with the library."""

import hashlib
import hmac
import os
import struct

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand
from noise.connection import NoiseConnection

from tests.support import wire_v1 as v1

NOISE, TOKEN = 20, 21
ENCRYPTS = 0x1
EPOCH = 1 << 22


def derive(secret, *labels):
    for label in labels:
        secret = HKDFExpand(SHA256(), 32, label).derive(secret)
    return secret


def cipher(secret, purpose, counter):
    return AESGCM(derive(secret, purpose, *[b"next"] * (counter // EPOCH), b"key")[:16])


def clear_length(kind):
    return 24 if kind & 0x0F == v1.PING else 16


class Client(v1.Client):
    def __init__(self, address, *, secret, private_data=b"", extra_fields=None):
        super().__init__(address, secret=secret, extra_fields=extra_fields, versions=(1, 2))
        terms = self.fields[v1.TERMS]
        self.fields[v1.TERMS] = terms[:8] + struct.pack("<I", ENCRYPTS) + terms[12:]
        self.token, self.counter, self.control_key = os.urandom(16), 0, None
        self.noise = NoiseConnection.from_name(b"Noise_NNpsk0_25519_AESGCM_SHA256")
        self.noise.set_as_initiator()
        self.noise.set_psks(hashlib.sha256(b"burstwire psk" + secret).digest())
        self.noise.set_prologue(self.transcript())
        self.noise.start_handshake()
        self.fields[NOISE] = bytes(self.noise.write_message(self.token + private_data))

    def connect(self):
        """Returns the listener's private data."""
        kind, fields = self.ask()
        assert kind == v1.REP, fields
        payload, state = bytes(self.noise.read_message(fields[NOISE])), self.noise.noise_protocol
        self.sending, self.receiving = state.cipher_state_encrypt.k, state.cipher_state_decrypt.k
        self.peer_token, self.control_key = payload[:16], derive(self.sending, b"control")
        self.say(v1.RTU, {v1.PATHS: self.transport})
        return payload[16:]

    def say(self, kind, fields=None):
        fields = fields or {}
        proof = hmac.digest(self.control_key, v1.message(kind, self.remote_id, self.id, fields), "sha256")
        super().say(kind, fields | {v1.PROOF: proof})

    def seal(self, kind, body):
        packet = struct.pack("<IBBHQ", self.counter % 2**32, 2, kind, 0, self.remote_id) + body
        header, body = packet[: clear_length(kind)], packet[clear_length(kind) :]
        sealed = cipher(self.sending, b"datagram", self.counter).encrypt(
            self.counter.to_bytes(12), body, header
        )
        self.counter += 1
        return header + sealed

    def send(self, kind, id, body):
        if kind == v1.CONTROL:
            super().send(kind, id, body)
        else:
            self.socket.send(self.seal(kind, body))

    def packets(self):
        while True:
            packet = self.socket.recv(65536)
            counter, version, kind, _, _ = struct.unpack_from("<IBBHQ", packet)
            if version == 1:
                assert kind in (v1.CONTROL, v1.RESET)
                yield kind, 0, packet[16:]
                continue
            header, body = packet[: clear_length(kind)], packet[clear_length(kind) :]
            body = cipher(self.receiving, b"datagram", counter).decrypt(counter.to_bytes(12), body, header)
            if kind == v1.PING:
                self.send(v1.PONG, self.remote_id, struct.pack("<I", len(packet)))
            yield kind & 0x0F, kind & 0xF0, header[16:] + body
