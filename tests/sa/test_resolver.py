"""Retries, sharing and caching, against a scripted port: OpenSM cannot be made to say BUSY."""

import itertools
import os
import queue
import time
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv6Address

import pytest

from burstwire.errors import ConfigError, InvalidState, Timeout, Unreachable
from burstwire.sa import NoAnswer, Resolver, _resolver, _umad

BUSY, NO_RECORDS = 0x0001, 0x0300


class Port:
    """Answers each request with the next status of `script`. None, or the script's end, is silence."""

    name = "scripted0 port 1"

    def __init__(self):
        self.script, self.sent, self.replies = iter(()), [], queue.Queue()
        self.sm_lid, self.closed = 1, 0

    def status(self):
        return _umad.Status(2, IPv6Address("fe80::2"), self.sm_lid, 0, 0)

    def send(self, status, mad, timeout_ms):
        self.sent.append({"at": self.monotonic(), "mad": mad, "wait": timeout_ms, "to": status.sm_lid})
        if (answer := next(self.script, None)) is not None:
            self.answer(-1, answer)

    def answer(self, index, status=0):
        mad = bytearray(self.sent[index]["mad"])
        lid = int.from_bytes(mad[96:98]) or mad[79]
        mad[3:6] = b"\x81" + status.to_bytes(2)
        mad[64:80], mad[96:98], mad[110] = IPv6Address(f"fe80::{lid:x}").packed, lid.to_bytes(2), 0x84
        self.replies.put(bytes(mad))

    def receive(self, timeout_ms):
        try:
            return self.replies.get(timeout=timeout_ms / 1000)
        except queue.Empty:
            return None

    def close(self):
        self.closed += 1

    monotonic = staticmethod(time.monotonic)


class VirtualPort(Port):
    """Also the resolver's clock, which moves only while it waits."""

    now = 0.0

    def monotonic(self):
        return self.now

    def receive(self, timeout_ms):
        if self.replies.empty():
            self.now += timeout_ms / 1000
        return super().receive(0)

    def gaps_ms(self):
        return [1000 * (b["at"] - a["at"]) for a, b in itertools.pairwise(self.sent)]


@pytest.fixture
def port(monkeypatch):
    port = VirtualPort()
    monkeypatch.setattr(_umad, "Port", lambda *_: port)
    monkeypatch.setattr(_resolver, "time", port)
    return port


@pytest.fixture
def live_port(monkeypatch):
    port = Port()
    monkeypatch.setattr(_umad, "Port", lambda *_: port)
    return port


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize(("answer", "word"), [(None, "silent"), (BUSY, "busy")])
def test_retries_follow_the_schedule_and_then_give_up(port, answer, word):
    port.script = itertools.repeat(answer)
    with pytest.raises(NoAnswer, match=f"was {word}, .* to LID 7 after 6 tries in 4.3 s"):
        Resolver(start_ms=100, cap_ms=1000, retries=5, jitter=12345).path(7)
    assert [sent["wait"] for sent in port.sent] == [122, 272, 572, 972, 1172, 1172]
    assert port.gaps_ms() == pytest.approx([122, 272, 572, 972, 1172], abs=1.5)
    assert len({sent["mad"][12:16] for sent in port.sent}) == 6


def test_busy_is_waited_out(port):
    port.script = iter([BUSY, BUSY, 0])
    assert Resolver(start_ms=100, jitter=0).path(7).dlid == 7
    assert port.gaps_ms() == pytest.approx([100, 200], abs=1.5)


def test_each_resolver_draws_its_own_jitter(port):
    for _ in range(8):
        with pytest.raises(NoAnswer):
            Resolver(start_ms=4000, retries=0).path(7)
    waits = {sent["wait"] for sent in port.sent}
    assert len(waits) > 1
    assert all(4000 <= wait < 6000 for wait in waits)


def test_a_refusal_is_final_and_is_not_cached(port):
    port.script, resolver = iter([NO_RECORDS, 0]), Resolver()
    with pytest.raises(Unreachable, match="LID 7: it knows no such path") as caught:
        resolver.path(7)
    assert not isinstance(caught.value, NoAnswer)
    assert (len(port.sent), port.now) == (1, 0)
    assert resolver.path(7).dlid == 7


def test_a_record_is_cached_until_it_is_old_or_forgotten(port):
    port.script, resolver = itertools.repeat(0), Resolver(max_age=60)

    def queries_for(*destinations):
        before = len(port.sent)
        for destination in destinations:
            resolver.path(destination)
        return len(port.sent) - before

    assert queries_for(7, "0x7", 8, "fe80::7", 7) == 3
    resolver.forget(7)
    assert (queries_for(8), queries_for(7, "fe80::7")) == (0, 2)
    port.now += 59
    assert queries_for(7, 8) == 0
    port.now += 2
    assert queries_for(7, 8) == 2
    resolver.forget()
    assert queries_for(7, 8) == 2


def test_polling_keeps_to_the_schedule_and_takes_a_late_answer(port):
    resolver = Resolver(start_ms=100, jitter=0)
    for port.now in [step / 100 for step in range(50)]:
        with pytest.raises(Timeout, match="LID 7 within 0 s"):
            resolver.path(7, timeout=0)
    assert port.gaps_ms() == pytest.approx([100, 200], abs=11)
    port.answer(0)
    assert resolver.path(7, timeout=0).dlid == 7
    assert len(port.sent) == 3


def test_a_refusal_read_by_another_caller_reaches_the_one_that_polls(port):
    port.script, resolver = iter([NO_RECORDS, 0]), Resolver()
    with pytest.raises(Timeout):
        resolver.path(7, timeout=0)
    assert resolver.path(8).dlid == 8
    with pytest.raises(Unreachable, match="LID 7: it knows no such path"):
        resolver.path(7, timeout=0)


def test_an_abandoned_query_does_not_use_up_the_next_ones_retries(port):
    port.script, resolver = iter([None, 0]), Resolver(retries=0)
    with pytest.raises(Timeout):
        resolver.path(7, timeout=0.01)
    port.now += 3600
    assert resolver.path(7).dlid == 7


def test_a_retry_goes_to_the_new_subnet_manager(port):
    port.script, resolver = iter([None, 0]), Resolver()
    with pytest.raises(Timeout):
        resolver.path(7, timeout=0.01)
    port.sm_lid = 9
    resolver.path(7)
    assert [sent["to"] for sent in port.sent] == [1, 9]


def test_stray_and_repeated_replies_answer_nothing(port):
    port.script, resolver = iter([0]), Resolver(retries=0)
    resolver.path(7)
    port.answer(0)
    port.replies.put(b"")
    with pytest.raises(NoAnswer):
        resolver.path(8)


def test_threads_share_one_query_for_each_destination(live_port):
    lids = [5, 6, 7] * 4
    with ThreadPoolExecutor(len(lids)) as pool, Resolver(start_ms=60_000, cap_ms=60_000) as resolver:
        calls = [pool.submit(resolver.path, lid) for lid in lids]
        wait_until(lambda: len(live_port.sent) >= 3 and all(call.running() for call in calls))
        for index in (2, 0, 1):
            live_port.answer(index)
        assert [call.result(30).dlid for call in calls] == lids
    assert len(live_port.sent) == 3


def test_close_ends_the_calls_under_way(live_port):
    with ThreadPoolExecutor(3) as pool, Resolver(start_ms=60_000, cap_ms=60_000) as resolver:
        calls = [pool.submit(resolver.path, lid) for lid in (5, 6, 7)]
        wait_until(lambda: len(live_port.sent) == 3)
        assert resolver.closed is False
        resolver.close()
        assert resolver.closed is True
        assert all(isinstance(call.exception(30), InvalidState) for call in calls)
    assert live_port.closed == 1


def test_an_interrupted_reader_gives_up_its_turn(live_port, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    live_port.script, resolver = iter([0]), Resolver()
    with monkeypatch.context() as patch:
        patch.setattr(live_port, "receive", interrupt)
        with pytest.raises(KeyboardInterrupt):
            resolver.path(7)
    assert resolver.path(7).dlid == 7


def test_a_forked_child_cannot_take_the_parents_replies(port):
    port.script, resolver = iter([0]), Resolver()
    if (child := os.fork()) == 0:
        try:
            resolver.path(7)
        except InvalidState:
            os._exit(0 if resolver.closed else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert resolver.path(7).dlid == 7


@pytest.mark.parametrize(
    "options",
    [
        *[{"device": ""}, {"device": "a\0b"}, {"device": 0}, {"port": 0}, {"port": 256}, {"retries": -1}],
        *[{"start_ms": 0}, {"cap_ms": 2**31}, {"jitter": -1}, {"max_age": float("nan")}],
    ],
    ids=str,
)
def test_a_bad_option_is_named(port, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Resolver(**options)


def test_a_bad_timeout_sends_nothing(port):
    with pytest.raises(ConfigError, match="timeout=-1"):
        Resolver().path(7, timeout=-1)
    assert not port.sent


def test_a_missing_library_is_named_with_its_package(monkeypatch):
    monkeypatch.setattr(_umad, "LIBRARY", "libibumad-absent.so.3")
    with pytest.raises(Unreachable, match=r"libibumad-absent.*install rdma-core"):
        Resolver()
