import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from burstwire import mtu
from burstwire.errors import ConfigError

IB = [256, 512, 1024, 2048, 4096]
ib_mtus = st.sampled_from(IB)
limits = st.integers(256, 65507) | st.integers(256, 1500)


def test_enum_and_bytes():
    assert [mtu.from_enum(code) for code in range(1, 6)] == IB
    assert [mtu.to_enum(size) for size in IB] == [1, 2, 3, 4, 5]


@given(ib_mtus, ib_mtus)
def test_select_takes_the_smaller(configured, active):
    assert mtu.select(configured, active) == min(configured, active)


@given(st.integers().filter(lambda size: size not in IB), ib_mtus)
@example(1500, 4096)
@example(8192, 4096)
@example(5, 512)
def test_any_other_configured_value_means_1024(configured, active):
    assert mtu.select(configured, active) == min(1024, active)


@given(limits)
def test_round_down(size):
    assert mtu.round_down(size) == max(candidate for candidate in IB if candidate <= size)


@given(limits, limits)
def test_both_ends_settle_on_the_smaller(ours, theirs):
    assert mtu.negotiate(ours, theirs) == mtu.negotiate(theirs, ours) == min(ours, theirs)


@pytest.mark.parametrize(
    ("configured", "link_mtu", "ipv6", "limit"),
    [
        (65507, 1500, False, 1472),
        (65507, 1500, True, 1452),
        (65507, 9000, False, 8972),
        (65507, 65536, False, 65507),
        (65507, 65536, True, 65488),
        (1400, 9000, True, 1400),
    ],
)
def test_udp_limit(configured, link_mtu, ipv6, limit):
    assert mtu.udp_limit(configured, link_mtu, ipv6) == limit


@given(limits, st.integers(304, 2**20), st.booleans())
def test_the_udp_limit_is_the_largest_that_fits(configured, link_mtu, ipv6):
    limit = mtu.udp_limit(configured, link_mtu, ipv6)
    packet = limit + (48 if ipv6 else 28)
    assert limit <= configured
    assert packet <= link_mtu
    assert limit == configured or packet == link_mtu


@given(limits, st.booleans())
def test_the_ladder_descends_from_the_limit_through_the_initial_size(limit, verbs):
    ladder = mtu.probe_sizes(limit, verbs)
    assert ladder[0] == limit
    assert ladder == sorted(set(ladder), reverse=True)
    assert 256 <= ladder[-1] <= 512
    assert len(ladder) <= 6
    assert mtu.initial(limit) == min(limit, 1024)
    assert mtu.initial(limit) in ladder


@given(limits, st.sampled_from([1280, 1500, 9000]), st.sampled_from([28, 48]))
def test_the_ladder_wastes_little_of_a_common_path(limit, path_mtu, headers):
    best = max(size for size in mtu.probe_sizes(limit, False) if size + headers <= path_mtu)
    assert best >= min(limit, path_mtu - 48)


@given(ib_mtus)
def test_verbs_falls_back_along_infiniband_mtus(limit):
    assert mtu.probe_sizes(limit, True) == [size for size in reversed(IB) if size <= limit]


def test_the_device_ack_delay_is_a_floor():
    assert mtu.ack_timer(16, 15) == 16
    assert mtu.ack_timer(16, 20) == 20


@pytest.mark.parametrize(
    ("function", "args", "cause"),
    [
        (mtu.select, (1024, 1500), "1500 is not an InfiniBand MTU"),
        (mtu.select, (1024, 3), "3 is not an InfiniBand MTU"),
        (mtu.from_enum, (0,), "1 to 5"),
        (mtu.from_enum, (6,), "1 to 5"),
        (mtu.negotiate, (1472, 0), "0 bytes is below the minimum"),
        (mtu.probe_sizes, (255, False), "255 bytes is below the minimum"),
        (mtu.udp_limit, (65507, 283, False), "283 bytes is too small.*284"),
    ],
)
def test_impossible_sizes_are_refused(function, args, cause):
    with pytest.raises(ConfigError, match=cause):
        function(*args)
