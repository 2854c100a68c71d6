"""`burstwire info`."""

import json

import pytest

import burstwire as bw
from tests.cli.support import assert_succeeded, run


def info(**options):
    done = run("info", "--json", **options)
    assert_succeeded(done)
    return json.loads(done.stdout)


def by_name(rows, key="name"):
    return {row[key]: row for row in rows}


def test_each_parameter_has_its_value_source_and_cap():
    env = {"BURSTWIRE_WINDOW": "2G", "DAPL_UCM_RETRY": "3", "BURSTWIRE_QP_SIZE": "20"}
    parameters = by_name(info(env=env)["parameters"])
    assert list(parameters) == list(bw.params.Limits._fields)

    def told(name):
        return tuple(parameters[name][key] for key in ("value", "desired", "source", "capped_by"))

    assert told("window") == (1 << 30, 2 << 30, "BURSTWIRE_WINDOW", "its maximum")
    assert told("retries") == (3, 3, "DAPL_UCM_RETRY", None)
    assert told("tx_burst") == (10, 50, "default", "qp_size")
    assert told("peer_timeout") == (10, 10, "default", None)


def test_the_kernels_cap_on_socket_buffers_is_named():
    row = by_name(info(env={"BURSTWIRE_SOCKET_BUFFER": "1G"})["parameters"])["socket_buffer"]
    with open(f"/proc/sys/{row['capped_by'].replace('.', '/')}") as cap:
        assert row["value"] == min(int(cap.read()), (1 << 30) - 1)


def test_a_transport_that_is_ruled_out_has_its_reason():
    transports = by_name(info(env={"BURSTWIRE_TRANSPORT": "udp"})["transports"], "transport")
    assert [name for name, row in transports.items() if row["available"]] == ["udp"]
    assert "'udp' was asked for" in transports["shm"]["reason"]
    assert transports["verbs"]["reason"]


def test_the_interfaces_are_those_of_the_namespace(veth):
    near, _ = veth(mtu=9000)
    near.run("ethtool", "-K", near.device, "tx", "off", "gro", "on")
    interfaces = by_name(info(prefix=near.command())["interfaces"])
    assert sorted(interfaces) == ["lo", near.device]
    expected = {"name": near.device, "mtu": 9000, "loopback": False, "tx_checksum": False, "gro": True}
    assert interfaces[near.device] == expected


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_the_tables_show_a_cap_and_hide_the_secret(encoding):
    env = {"BURSTWIRE_WINDOW": "2G", "BURSTWIRE_SECRET": "hunter2", "PYTHONIOENCODING": encoding}
    done = run("info", env=env | {"COLUMNS": "120"})
    assert_succeeded(done)
    text = " ".join(done.stdout.decode().replace("|", " ").split())
    assert "window 1 GiB BURSTWIRE_WINDOW from 2 GiB by its maximum" in text
    assert "BURSTWIRE_SECRET is set" in text
    assert "hunter2" not in text
