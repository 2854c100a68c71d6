"""Which transports two endpoints have in common."""

import functools
from typing import NamedTuple

from burstwire.cm.messages import Field, Message, clip, printable


class Choice(NamedTuple):
    """The transports that are still in the running, best first, and why each of the others is not."""

    usable: tuple[str, ...]
    passed_over: tuple[tuple[str, str], ...] = ()

    def without(self, transport: str, why: str) -> "Choice":
        return _without(self, transport, why) if transport in self.usable else self

    def shared_with(self, message: Message, peer: str) -> "Choice":
        return _shared(self, message.get(Field.PATHS), message.get(Field.PASSED_OVER), peer)

    def fields(self, with_reasons: bool) -> dict[int, bytes]:
        return _fields(self, with_reasons).copy()

    def explain(self) -> str:
        return "; ".join(f"{transport}: {why}" for transport, why in self.passed_over)


# Handshakes mostly come in runs that are alike, so what follows from their content is cached.
@functools.lru_cache(64)
def _without(choice: Choice, transport: str, why: str) -> Choice:
    usable = tuple(other for other in choice.usable if other != transport)
    return Choice(usable, (*choice.passed_over, (transport, why)))


@functools.lru_cache(64)
def _shared(choice: Choice, paths: bytes, passed_over: bytes, peer: str) -> Choice:
    offered = printable(paths).split(",")
    reasons = dict(line.partition(": ")[::2] for line in printable(passed_over).splitlines())
    for transport in choice.usable:
        if transport not in offered:
            choice = choice.without(
                transport, f"at the {peer}, {reasons.get(transport, 'it is not offered')}"
            )
    return choice


@functools.lru_cache(64)
def _fields(choice: Choice, with_reasons: bool) -> dict[int, bytes]:
    fields: dict[int, bytes] = {Field.PATHS: ",".join(choice.usable).encode()}
    if with_reasons:
        fields[Field.PASSED_OVER] = clip(
            "\n".join(f"{name}: {why[:120]}" for name, why in choice.passed_over)
        )
    return fields
