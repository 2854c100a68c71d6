"""Arbitrary and damaged replies of a subnet administrator, into the reader and into a whole resolver."""

from unittest import mock

from hypothesis import strategies as st

from burstwire.errors import Unreachable
from burstwire.sa import Resolver, _resolver, _umad
from burstwire.sa._records import Reply
from tests.sa.test_records import bits, encode, header, records
from tests.sa.test_resolver import VirtualPort
from tests.support.fuzzing import fuzz, mutate, mutations

RETRIES = 2
#: The places of the transaction id and of the record in a reply.
TRANSACTION, RECORD = slice(12, 16), slice(56, 120)

well_formed = st.builds(
    lambda status, record, noise: header(0, status) + encode(record, noise),
    st.just(0) | bits(16),
    records,
    bits(64),
)
replies = st.one_of(
    st.builds(mutate, well_formed, mutations),
    st.binary(min_size=60, max_size=70).map(header(0).__add__),
    st.binary(max_size=300),
)


class ForgingPort(VirtualPort):
    """Answers each request with the next batch of `forged`, under the id of its transaction."""

    def __init__(self, forged):
        super().__init__()
        self.forged, self.given = iter(forged), []

    def send(self, status, mad, timeout_ms):
        super().send(status, mad, timeout_ms)
        for reply in next(self.forged, []):
            self.given.append(reply[: TRANSACTION.start] + mad[TRANSACTION] + reply[TRANSACTION.stop :])
            self.replies.put(self.given[-1])


def check_reader(mad):
    """Returns the record, if there is one. Every bit of it must come from the reply."""
    reply = Reply.parse(mad)
    if reply is None or reply.record is None:
        return None
    record = reply.record
    assert reply.refusal is None
    assert mad[:6] + mad[16:18] == header(0)[:6] + header(0)[16:18]
    ignored = int.from_bytes(encode(record, -1)) ^ int.from_bytes(encode(record))
    assert int.from_bytes(mad[RECORD]) & ~ignored == int.from_bytes(encode(record))
    assert 1 <= record.dlid < 0xC000
    assert 256 <= record.mtu <= 4096
    assert 1 <= record.packet_lifetime_ms < 2**31
    assert record.rate_gbps is None or record.rate_gbps > 0
    return record


def test_a_resolver_gives_a_record_that_was_sent_or_a_clear_error():
    def check(forged):
        port = ForgingPort(forged)
        with (
            mock.patch.object(_umad, "Port", return_value=port),
            mock.patch.object(_resolver, "time", port),
            Resolver(start_ms=10, retries=RETRIES, jitter=0) as resolver,
        ):
            try:
                found = resolver.path(7)
            except Unreachable:
                found = None
            valid = list(filter(None, map(check_reader, port.given)))
            # Not always the first: a BUSY ends its transaction, and a record behind it goes unread.
            assert found is None or found in valid
            assert len(port.sent) <= 1 + RETRIES
            assert not resolver._queries
            assert not resolver._by_transaction

            port.forged, port.script = iter(()), iter([0])
            assert resolver.path(8).dlid == 8

    fuzz(check, st.lists(st.lists(replies, max_size=3), min_size=1, max_size=1 + RETRIES), 200)
