"""Whether a connection is encrypted, and the key exchange that rides in its REQ and REP.

A client that wants encryption sets a feature bit, which its proof covers, and holds its private data back
until the CHALLENGE shows whether the listener encrypts. So a forged CHALLENGE cannot turn encryption off: the
listener sees the bit without a key exchange, and challenges again.
"""

import os
from collections.abc import Mapping

from burstwire import _core
from burstwire.cm.choice import Choice
from burstwire.cm.local import LocalEndpoint
from burstwire.cm.messages import MAX_PRIVATE_DATA, Feature, Field, Malformed, Message, Reason, clip
from burstwire.cm.session import Exchange, Handshake, Session
from burstwire.errors import AuthError, ConfigError

_TOKEN = 16
_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_LISTENER_CANNOT = (
    "the client has encrypt=True (or BURSTWIRE_ENCRYPT=1), but the listener does not encrypt: "
    "it has no secret, has encrypt=False, or is of a release that cannot"
)
_CLIENT_CANNOT = (
    "the listener has encrypt=True (or BURSTWIRE_ENCRYPT=1), "
    "but the client has encrypt=False or is of a release that cannot encrypt"
)


def read_option(encrypt: object, environ: Mapping[str, str] = os.environ) -> bool | None:
    """The keyword, or else `BURSTWIRE_ENCRYPT`."""
    if encrypt is None:
        given = environ.get("BURSTWIRE_ENCRYPT", "")
        if (word := given.strip().strip("\"'").lower()) not in ("", "auto", "none", *_WORDS):
            raise ConfigError(f"BURSTWIRE_ENCRYPT={given!r} is not valid: use 1 or 0, or leave it unset")
        return _WORDS.get(word)
    if not isinstance(encrypt, bool):
        raise ConfigError(f"encrypt={encrypt!r} is not valid: use True, False or None")
    return encrypt


def features(secret: bytes | None, encrypt: bool | None) -> int:
    wants = Feature.ENCRYPTS if secret and encrypt is not False else 0
    return wants | (Feature.INSISTS if encrypt else 0)


def _on_this_host(local: LocalEndpoint, choice: Choice, why: str) -> Choice:
    for name in choice.usable:
        if not local.transports[name].stays_on_host:
            choice = choice.without(name, why)
    return choice


def _read(noise: _core.Noise, message: Message) -> bytes:
    try:
        return noise.read(message.get(Field.NOISE))
    except ValueError as error:
        raise Malformed(str(error)) from None


def _unpack(noise: _core.Noise, message: Message) -> Exchange:
    payload = _read(noise, message)
    if not _TOKEN <= len(payload) <= _TOKEN + MAX_PRIVATE_DATA:
        raise Malformed("the key exchange carries no token, or too much private data")
    return Exchange(noise, payload[:_TOKEN], payload[_TOKEN:])


def _prologue(request: Message) -> bytes:
    fields = {tag: value for tag, value in request.fields.items() if tag != Field.NOISE}
    return request._replace(fields=fields).transcript()


def take_challenge(local: LocalEndpoint, session: Session, challenge: Message) -> AuthError | None:
    """Settles what the client's REQ carries from now on, or returns why it must not be sent."""
    handshake = session.pending
    fields, private_data = handshake.message.fields, handshake.own_private_data
    if local.features & Feature.ENCRYPTS and Field.NOISE in challenge.fields:
        fields[Field.PRIVATE_DATA] = b""
        # The listener may be answering a copy that has left, so the exchange stays while the REQ does.
        if (prologue := _prologue(handshake.message)) != handshake.prologue:
            handshake.noise, handshake.prologue = _core.Noise(local.secret or b"", prologue, True), prologue
            fields[Field.NOISE] = handshake.noise.write(local.core.promise_token(session.id) + private_data)
        return None
    handshake.noise, handshake.prologue = None, b""
    fields.pop(Field.NOISE, None)
    if local.features & Feature.INSISTS:
        handshake.choice = _on_this_host(local, handshake.choice, "it would not be encrypted")
        handshake.unencrypted = AuthError(f"cannot connect to {handshake.dialled}: {_LISTENER_CANNOT}")
        is_local = local.carrier(session.route).is_loopback(session.route)
        if not handshake.choice.usable or (private_data and not is_local):
            return handshake.unencrypted
        fields.update(handshake.choice.fields(with_reasons=False))
    fields[Field.PRIVATE_DATA] = private_data
    return None


def is_due(local: LocalEndpoint, request: Message) -> bool:
    """Whether the listener expects a key exchange in this REQ."""
    return bool(local.features & request.terms().features & Feature.ENCRYPTS)


def take_request(local: LocalEndpoint, request: Message) -> Exchange | None:
    """For a REQ whose proof is good. Raises `Malformed`."""
    if Field.NOISE not in request.fields:
        return None
    return _unpack(_core.Noise(local.secret or b"", _prologue(request), False), request)


def narrow(local: LocalEndpoint, choice: Choice, request: Message) -> tuple[Choice, str]:
    """The transports that a REQ with no key exchange may have, and why it may have no others."""
    if request.terms().features & Feature.INSISTS:
        why = _LISTENER_CANNOT
    elif local.features & Feature.INSISTS and choice.usable:
        why = _CLIENT_CANNOT
    else:
        return choice, ""
    return _on_this_host(local, choice, "it would not be encrypted"), why


def reply_fields(
    local: LocalEndpoint, session: Session, exchange: Exchange, answer: bytes
) -> dict[int, bytes]:
    payload = local.core.promise_token(session.id) + answer
    return {Field.PRIVATE_DATA: b"", Field.NOISE: exchange.noise.write(payload)}


def rejection_fields(exchange: Exchange, text: str) -> dict[int, bytes]:
    """The words of `on_request` are the program's, so they are hidden as its private data would be."""
    return {Field.REASON: bytes([Reason.USER]), Field.NOISE: exchange.noise.write(clip(text))}


def rejection_text(handshake: Handshake, rejection: Message) -> bytes:
    if handshake.noise and Field.NOISE in rejection.fields:
        return _read(handshake.noise, rejection)
    return rejection.get(Field.TEXT)


def take_reply(handshake: Handshake, reply: Message) -> Exchange | None:
    """For a REP whose proof is good. Raises `Malformed`."""
    return handshake.noise and _unpack(handshake.noise, reply)


def finish(
    local: LocalEndpoint, session: Session, exchange: Exchange | None, theirs: int
) -> _core.Encryption | None:
    """The keys for the core. `theirs` is the peer's features."""
    if exchange is None:
        return None
    handshake = session.pending
    possible = [local.carrier(session.route), *(local.transports[name] for name in handshake.choice.usable)]
    insists = (local.features | theirs) & Feature.INSISTS
    handshake.clear_on = tuple(each.name for each in possible if not (insists or each.encrypts_by_default))
    keys, session.control_key = exchange.noise.finish(
        exchange.peer_token, bool(handshake.clear_on), local.epoch_bits
    )
    handshake.peer_token = exchange.peer_token
    return keys


def is_encrypted(local: LocalEndpoint, session: Session) -> bool:
    """Whether the messages are, on the transport that has been chosen."""
    if not session.control_key or session.transport in session.pending.clear_on:
        return False
    return not local.transports[session.transport].stays_on_host
