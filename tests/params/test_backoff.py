import random
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from burstwire.backoff import Backoff, draw_jitter, packet_lifetime_ms
from burstwire.errors import ConfigError

jitters = st.integers(0, 2**32 - 1)


@st.composite
def schedules(draw, longest=32767):
    cap = draw(st.integers(1, longest))
    return draw(st.integers(1, cap)), cap


def take(count, backoff):
    return list(islice(backoff, count))


def pack(cap, start):
    return -((cap << 16) | start)


@pytest.mark.parametrize(
    ("timeout", "jitter", "waits"),
    [
        (1000, 12345, [1172, 1172, 1172]),
        (pack(1000, 100), 0, [100, 200, 400, 800, 1000, 1000]),
        (pack(1000, 100), 12345, [122, 272, 572, 972, 1172, 1172]),
        (pack(8000, 500), 123456789, [644, 1394, 2394, 4394, 8394, 8394]),
        (pack(0, 1000), 0, [1000, 2000, 4000, 8000, 16000, 32000, 32767, 32767]),
    ],
)
def test_ibal_vectors(timeout, jitter, waits):
    assert take(len(waits), Backoff.from_packed(timeout, jitter=jitter)) == waits


@given(schedules(10**7), jitters)
def test_waits_double_to_the_cap_with_under_half_as_jitter(schedule, jitter):
    start, cap = schedule
    for attempt, wait in enumerate(take(30, Backoff(start, cap, jitter=jitter))):
        base = min(start << attempt, cap)
        assert base <= wait < 1.5 * base


@given(schedules(), jitters, st.integers(0, 10**6))
def test_the_delay_applies_once(schedule, jitter, delay):
    first, *rest = take(5, Backoff(*schedule, jitter=jitter))
    assert take(5, Backoff(*schedule, jitter=jitter, delay_ms=delay)) == [first + delay, *rest]


@given(schedules(), jitters, st.integers(0, 1000))
def test_the_packed_form_is_the_same_schedule(schedule, jitter, delay):
    start, cap = schedule
    packed = Backoff.from_packed(pack(cap, start), jitter=jitter, delay_ms=delay)
    assert take(20, packed) == take(20, Backoff(start, cap, jitter=jitter, delay_ms=delay))


@given(st.integers(1, 2**31 - 1), jitters)
def test_a_positive_timeout_never_doubles(timeout, jitter):
    assert set(take(5, Backoff.from_packed(timeout, jitter=jitter))) == {timeout + jitter % timeout // 2}


@pytest.mark.parametrize(
    ("timeout", "cause"),
    [
        (0, "start of 0"),
        (pack(1000, 0), "start of 0"),
        (pack(100, 101), "101 ms, above its cap of 100"),
        (pack(0, 40000), "40000 ms, above its cap of 32767"),
        (pack(32768, 100), "cap of 32768"),
        (2**31, "32 bits"),
        (1.5, "whole number"),
    ],
)
def test_packed_forms_that_broke_ibal_are_refused(timeout, cause):
    with pytest.raises(ConfigError, match=cause):
        Backoff.from_packed(timeout)


@pytest.mark.parametrize(
    "change",
    [{"start_ms": 0}, {"start_ms": 0.02}, {"cap_ms": None}, {"jitter": -1}, {"delay_ms": -1}],
    ids=str,
)
def test_a_bad_argument_is_named(change):
    with pytest.raises(ConfigError, match=next(iter(change))):
        Backoff(**{"start_ms": 10, "cap_ms": 100} | change)


def test_jitter_does_not_follow_the_seed_of_random():
    state, draws, waits = random.getstate(), set(), set()
    for _ in range(20):
        random.setstate(state)
        draws.add(draw_jitter())
        waits.add(next(Backoff(10**6, 10**6)))
    assert len(draws) > 10
    assert len(waits) > 10


def test_every_packet_lifetime():
    assert [packet_lifetime_ms(code) for code in range(17)] == [1] * 9 + [2, 4, 8, 16, 33, 67, 134, 268]
    assert [packet_lifetime_ms(code) for code in range(14, 39)] == [67 << shift for shift in range(25)]
    assert {packet_lifetime_ms(code) for code in range(39, 64)} == {2**31 - 1}


@pytest.mark.parametrize("code", [-1, 64, 0x92])
def test_a_lifetime_has_six_bits(code):
    with pytest.raises(ConfigError, match="0 to 63"):
        packet_lifetime_ms(code)
