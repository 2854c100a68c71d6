import doctest
import pickle
import re
import typing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from burstwire.errors import ConfigError
from burstwire.params import Limits, Registry, _units
from burstwire.params._table import PARAMETERS, TABLE

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MANUAL = Path(__file__).parents[2] / "docs/reference/parameters.md"
MIB = 1 << 20
NUMERIC = [row for row in TABLE if row.unit != "text"]
COUPLED = ("tx_burst", "qp_size", "cq_size", "reply_time", "rtu_time", "backoff_cap", "ib_mtu")


def around(row):
    """Values inside, at and beyond both ends of a parameter's range."""
    numbers = st.floats if row.unit == "seconds" else st.integers
    return numbers(row.minimum - 2, 2 * row.maximum) | numbers(row.minimum, 2 * max(row.default, 1))


def requests(rows):
    return st.sampled_from(rows).flatmap(lambda row: st.tuples(st.just(row.name), around(row)))


def test_limits_has_a_typed_field_for_each_row():
    types = {"bytes": int, "count": int, "seconds": float, "text": str}
    assert list(typing.get_type_hints(Limits).items()) == [(row.name, types[row.unit]) for row in TABLE]
    for row in NUMERIC:
        assert {type(row.minimum), type(row.default), type(row.maximum)} == {types[row.unit]}
        assert row.minimum <= row.default <= row.maximum


def test_the_defaults_are_in_force_unchanged():
    registry = Registry({})
    assert registry.limits == registry.desired == tuple(row.default for row in TABLE)
    assert (registry.limits.tx_burst, registry.limits.qp_size, registry.limits.cq_size) == (50, 500, 500)
    assert pickle.loads(pickle.dumps(registry.limits)) == registry.limits


def test_the_manual_agrees_with_the_table():
    def row_of(row):
        if row.unit == "text":
            values = ["empty", "", ""]
        else:
            values = [_units.show(value, row.unit) for value in (row.default, row.minimum, row.maximum)]
        return [f"`{row.name}`", *values, row.help]

    lines = [line for line in MANUAL.read_text().splitlines() if line.startswith("| `")]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    assert [row for row in rows if len(row) == 5] == [row_of(row) for row in TABLE]
    older = {row[0]: re.match("`.*?`", row[1])[0] for row in rows if re.match("`(DAPL|PTL)_", row[0])}
    assert older == {f"`{name.variable}`": f"`{row.name}`" for row in TABLE for name in row.older_names}


def test_the_examples_in_the_manual():
    result = doctest.testfile(str(MANUAL), module_relative=False)
    assert result.attempted
    assert not result.failed


def test_keyword_beats_variable_beats_older_name():
    older = {"DAPL_UCM_QP_SIZE": "200"}
    both = {"BURSTWIRE_QP_SIZE": "300"} | older
    assert Registry({}).describe("qp_size") == ("qp_size", 500, 500, "default", None)
    assert Registry(older).describe("qp_size") == ("qp_size", 200, 200, "DAPL_UCM_QP_SIZE", None)
    assert Registry(both).describe("qp_size") == ("qp_size", 300, 300, "BURSTWIRE_QP_SIZE", None)
    assert Registry(both, qp_size=400).describe("qp_size") == ("qp_size", 400, 400, "argument", None)


def test_an_overridden_variable_may_be_wrong():
    assert Registry({"BURSTWIRE_WINDOW": "lots"}, window=MIB).limits.window == MIB


@pytest.mark.parametrize("text", ["", "  ", '""'])
def test_an_empty_variable_is_unset(text):
    assert Registry({"BURSTWIRE_QP_SIZE": text, "DAPL_UCM_QP_SIZE": "200"}).limits.qp_size == 200


def test_the_process_environment_is_the_default(monkeypatch):
    monkeypatch.setenv("BURSTWIRE_BACKLOG", "7")
    assert Registry().limits.backlog == 7
    assert Registry({}).limits.backlog == 4096


@pytest.mark.parametrize(
    ("variable", "text", "name", "value"),
    [
        ("DAPL_UCM_TX_BURST", "10", "tx_burst", 10),
        ("DAPL_UCM_CQ_SIZE", "1000", "cq_size", 1000),
        ("DAPL_UCM_REP_TIME", "800", "reply_time", 0.8),
        ("DAPL_UCM_REP_TIME", "2s", "reply_time", 2.0),
        ("DAPL_UCM_RTU_TIME", "400", "rtu_time", 0.4),
        ("DAPL_UCM_RETRY", "15", "retries", 15),
        ("DAPL_IB_MTU", "2048", "ib_mtu", 2048),
        ("DAPL_MAX_INLINE", "64", "max_inline", 64),
        ("DAPL_ACK_TIMER", "20", "ack_timer", 20),
        ("DAPL_ACK_RETRY", "3", "ack_retry", 3),
        ("DAPL_RNR_TIMER", "28", "rnr_timer", 28),
        ("DAPL_RNR_RETRY", "3", "rnr_retry", 3),
        ("DAPL_HOP_LIMIT", "0", "hop_limit", 0),
        ("DAPL_TCLASS", "0x68", "tclass", 104),
        ("PTL_LIM_MAX_MSG_SIZE", "4K", "max_transfer_size", 4096),
    ],
)
def test_older_names(variable, text, name, value):
    assert Registry({variable: text}).get_param(name) == value


@pytest.mark.parametrize("text", ["1500", "0", "8192", "-1"])
def test_dapl_ib_mtu_keeps_its_rule_and_caps_verbs_only(text):
    with pytest.warns(UserWarning, match=f"DAPL_IB_MTU='{text}'.*using 1024"):
        limits = Registry({"DAPL_IB_MTU": text}).limits
    assert (limits.ib_mtu, limits.mtu) == (1024, 65507)


SPELLINGS = [
    *[("window", text, 4 * MIB) for text in ("4M", "4 MiB", "4194304", " 4mib ", "4MB", "4Mi", "4096k")],
    *[("window", text, 4 * MIB) for text in ("4_194_304", "4,194,304", "0x400000", '"4M"', "4M\r\n", "+4m")],
    *[("window", text, 4 * MIB) for text in ("4\N{NO-BREAK SPACE}MiB", "4194304 bytes", "4194304.0")],
    *[("reply_time", text, 0.02) for text in ("0.02", ".02", "20ms", "20 MS", "2e-2", "0.02 s", "20000us")],
    ("window", "1.5M", 3 * MIB // 2),
    ("window", "1e6", 10**6),
    ("max_message_size", "1T", 1 << 40),
    ("spin_time", "50\N{MICRO SIGN}s", 50e-6),
    ("peer_timeout", "2 min", 120.0),
    ("peer_timeout", "30", 30.0),
    ("retries", "010", 10),
    ("qp_size", "4K", 4096),
    ("gid_index", "-1", -1),
    ("pkey", "0x8001", 0x8001),
    ("ib_device", " mlx5_0\n", "mlx5_0"),
]


@pytest.mark.parametrize(("name", "text", "value"), SPELLINGS)
def test_spellings(name, text, value):
    for registry in (Registry({PARAMETERS[name].variable: text}), Registry({}, **{name: text})):
        assert registry.get_param(name) == value
        assert type(registry.get_param(name)) is type(value)
        assert registry.describe(name).source != "default"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *[("window", text) for text in ("lots", "-1", "0", "4 M B", "4X", "4ms", "1,5M", "1,500M", "8192.5")],
        *[("window", text) for text in ("1e999999999", "9" * 5000, "4M # a comment", "M", "4Mbit")],
        *[("peer_timeout", text) for text in ("nan", "inf", "0", "1,5", "5m", "10 MiB", "0x10")],
        *[("backlog", text) for text in ("abc", "4.000", "true", "4 B")],
        ("ib_mtu", "1500"),
        ("ib_port", "256"),
        ("gid_index", "256"),
        ("pkey", "0x10000"),
        ("service_level", "16"),
        ("ib_device", "mlx\n5"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_variable_is_named(name, text):
    variable = PARAMETERS[name].variable
    with pytest.raises(ConfigError, match=f"^{variable}="):
        Registry({variable: text})


@pytest.mark.parametrize(
    "value", [None, True, b"8192", [8192], 8192.5, float("nan"), float("inf"), 1j, -1, ""]
)
def test_a_bad_keyword_is_named(value):
    with pytest.raises(ConfigError, match=r"^window="):
        Registry({}, window=value)


def test_numbers_become_the_type_of_the_parameter():
    limits = Registry({}, window=4e6, backlog=np.int64(9), peer_timeout=3, spin_time=np.float32(0.5)).limits
    found = [limits.window, limits.backlog, limits.peer_timeout, limits.spin_time]
    assert [(type(value), value) for value in found] == [(int, 4 * 10**6), (int, 9), (float, 3), (float, 0.5)]


@given(st.sampled_from(NUMERIC), st.text() | st.text("0123456789.,_-+exkmibs "))
def test_any_text_is_refused_by_name_or_gives_a_value_in_range(row, text):
    try:
        outcome = Registry({row.variable: text}).get_param(row.name)
    except ConfigError as error:
        outcome = str(error)
    assert row.variable in outcome if isinstance(outcome, str) else row.minimum <= outcome <= row.maximum


@given(st.integers(0, 1 << 20), st.sampled_from([0, 10, 20, 30, 40]), st.integers(0, 10**10))
def test_what_is_shown_can_be_typed(number, shift, microseconds):
    assert _units.read(_units.show(number << shift, "bytes"), "bytes") == number << shift
    assert _units.read(_units.show(microseconds / 1e6, "seconds"), "seconds") == microseconds / 1e6


@pytest.mark.parametrize(
    ("keyword", "hint"),
    [
        ("windw", "'window'"),
        ("WINDOW", "'window'"),
        ("secrte", "'secret'"),
        ("zzz", "the parameters are ack_"),
        ("service", "host:port/service"),
    ],
)
def test_an_unknown_keyword_gets_a_suggestion(keyword, hint):
    with pytest.raises(ConfigError, match=f"unknown option '{keyword}'.*{hint}"):
        Registry({}, **{keyword: 1})
    with pytest.raises(ConfigError, match=hint):
        Registry({}).get_param(keyword)


@pytest.mark.parametrize(
    ("variable", "ending"),
    [
        ("BURSTWIRE_WINDWO", "did you mean BURSTWIRE_WINDOW?"),
        ("burstwire_window", "did you mean BURSTWIRE_WINDOW?"),
        ("BURSTWIRE_SECERT", "did you mean BURSTWIRE_SECRET?"),
        ("BURSTWIRE_ZZZ", "is ignored"),
    ],
)
def test_a_misspelt_variable_warns_without_showing_its_value(variable, ending):
    with pytest.warns(UserWarning, match=variable) as caught:
        assert Registry({variable: "12345"}).limits == Registry({}).limits
    assert str(caught[0].message).endswith(ending)
    assert "12345" not in str(caught[0].message)


def test_other_variables_are_harmless():
    environ = {"BURSTWIRE_SECRET": "s", "BURSTWIRE_TRANSPORT": "udp"}
    for service in ("BURSTWIRE", "BURSTWIRE_SCHEDULER", "BURSTWIRE_IB"):
        environ |= {
            f"{service}_PORT": "tcp://10.0.0.11:7000",
            f"{service}_SERVICE_HOST": "10.0.0.11",
            f"{service}_SERVICE_PORT": "7000",
            f"{service}_SERVICE_PORT_DATA": "7000",
            f"{service}_PORT_7000_UDP": "udp://10.0.0.11:7000",
            f"{service}_PORT_7000_UDP_PROTO": "udp",
            f"{service}_PORT_7000_UDP_PORT": "7000",
            f"{service}_PORT_7000_UDP_ADDR": "10.0.0.11",
        }
    assert Registry(environ).limits == Registry({}).limits


def test_a_request_above_the_maximum_is_clamped():
    registry = Registry({"DAPL_HOP_LIMIT": "300"})
    assert registry.describe("hop_limit") == ("hop_limit", 255, 300, "DAPL_HOP_LIMIT", "its maximum")


@given(requests([row for row in NUMERIC if row.name not in COUPLED]))
def test_chk_param_clamps_and_set_param_also_stores(request):
    name, value = request
    row, registry = PARAMETERS[name], Registry({})
    clamped = max(row.minimum, min(value, row.maximum))
    assert registry.chk_param(name, value) == clamped
    assert registry.limits == registry.desired == Registry({}).limits
    assert registry.set_param(name, value) == registry.get_param(name) == clamped
    assert getattr(registry.desired, name) == value


def test_set_param_max_only_lowers_and_clamps_again():
    registry = Registry({})
    assert registry.set_param_max("max_transfer_size", 8 * MIB, by="max_msg_sz") == 8 * MIB
    assert registry.set_param_max("max_transfer_size", 16 * MIB, by="another device") == 8 * MIB
    assert registry.describe("max_transfer_size")[1:] == (8 * MIB, 4 << 30, "default", "max_msg_sz")
    assert registry.set_param("max_transfer_size", "1G") == 8 * MIB
    assert Registry({}).limits.max_transfer_size == 4 << 30


def test_an_impossible_maximum_is_an_error():
    with pytest.raises(ConfigError, match="max_qp_wr limits qp_size to 1, below its minimum of 2"):
        Registry({}).set_param_max("qp_size", 1, by="max_qp_wr")
    with pytest.raises(ConfigError, match="no maximum"):
        Registry({}).set_param_max("ib_device", 1)


@pytest.mark.parametrize("burst", [-1, 0, 8, 9, 10**6])
def test_a_chosen_burst_must_fit_the_ring(burst):
    with pytest.raises(ConfigError, match=f"tx_burst={burst} .*qp_size=8"):
        Registry({}, tx_burst=burst, qp_size=8)
    with pytest.raises(ConfigError, match=rf"tx_burst={burst} \(from DAPL_UCM_TX_BURST\).*qp_size=8"):
        Registry({"DAPL_UCM_TX_BURST": str(burst)}, qp_size=8)
    with pytest.raises(ConfigError, match=f"tx_burst={burst} .*qp_size=8"):
        Registry({}, qp_size=8).set_param("tx_burst", burst)


def test_a_chosen_burst_must_fit_a_capped_ring():
    registry = Registry({}, tx_burst=100)
    registry.set_param_max("qp_size", 101)
    assert registry.limits.tx_burst == 100
    with pytest.raises(ConfigError, match=r"tx_burst=100 .*qp_size=64 \(capped by max_qp_wr\)"):
        registry.set_param_max("qp_size", 64, by="max_qp_wr")


@pytest.mark.parametrize(("size", "burst"), [(2, 1), (3, 1), (8, 4), (50, 25), (100, 50), (499, 50)])
def test_a_default_burst_shrinks(size, burst):
    capped = Registry({})
    capped.set_param_max("qp_size", size)
    assert capped.limits.tx_burst == Registry({}, qp_size=size).limits.tx_burst == burst


def test_the_completion_queue_grows_or_else_the_ring_shrinks():
    registry = Registry({}, qp_size=4096, cq_size=16)
    assert registry.describe("cq_size")[1:] == (4095, 16, "argument", "qp_size")
    registry.set_param_max("cq_size", 255, by="max_cqe")
    assert registry.limits.cq_size == 255
    assert registry.describe("qp_size")[1:] == (256, 4096, "argument", "max_cqe")


def test_the_backoff_never_starts_above_its_cap():
    assert Registry({"DAPL_UCM_REP_TIME": "2000"}).limits.backoff_cap == 2.0
    limits = Registry({}, backoff_cap=0.005).limits
    assert limits.reply_time == limits.rtu_time == limits.backoff_cap == 0.005


class AnyOrderOfCalls(RuleBasedStateMachine):
    calls = requests([PARAMETERS[name] for name in COUPLED]) | requests(NUMERIC)

    def __init__(self):
        super().__init__()
        self.registry = Registry({})
        self.desired = self.registry.desired._asdict()
        self.maxima = {row.name: row.maximum for row in NUMERIC}

    def refusal(self, method, *args):
        before = self.registry.limits
        try:
            method(*args)
        except ConfigError as error:
            refusal = str(error)
        else:
            return None
        assert self.registry.limits == before
        return refusal

    @rule(call=calls)
    def set_param(self, call):
        name, value = call
        predicted = self.registry.chk_param(name, value)
        if refusal := self.refusal(self.registry.set_param, name, value):
            assert name in ("tx_burst", "qp_size")
            assert "does not fit" in refusal
        else:
            assert self.registry.get_param(name) == predicted
            self.desired[name] = value

    @rule(call=calls)
    def set_param_max(self, call):
        name, maximum = call
        refusal = self.refusal(self.registry.set_param_max, name, maximum)
        if maximum < PARAMETERS[name].minimum:
            assert "below its minimum" in refusal
        elif refusal:
            assert name in ("qp_size", "cq_size")
            assert "does not fit" in refusal
        else:
            lowest = min(self.maxima[name], maximum)
            self.maxima[name] = 1 << lowest.bit_length() - 1 if name == "ib_mtu" else lowest
            assert self.registry.set_param_max(name, PARAMETERS[name].maximum) == self.maxima[name]

    @invariant()
    def the_limits_can_be_used(self):
        limits = self.registry.limits
        assert self.registry.desired._asdict() == self.desired
        assert 1 <= limits.tx_burst < limits.qp_size <= limits.cq_size + 1
        assert max(limits.reply_time, limits.rtu_time) <= limits.backoff_cap
        assert limits.ib_mtu in (256, 512, 1024, 2048, 4096)
        for row in NUMERIC:
            setting = self.registry.describe(row.name)
            assert row.minimum <= setting.value <= self.maxima[row.name]
            assert type(setting.value) is type(row.default)
            assert (setting.capped_by is None) == (setting.value == setting.desired)


TestAnyOrderOfCalls = AnyOrderOfCalls.TestCase


def test_pickles_name_only_the_public_module():
    registry = Registry({}, window="1MiB")
    for value in registry.limits, registry.describe("window"):
        assert type(value).__module__ == "burstwire.params"
        assert pickle.loads(pickle.dumps(value)) == value
    assert pickle.loads(pickle.dumps(registry)).limits == registry.limits
