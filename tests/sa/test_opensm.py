"""Path queries through the real libibumad to a real OpenSM, on a fabric that ibsim simulates."""

import itertools
import json
import re
import signal
import subprocess
import sys

import pytest

from tests.cli import support as cli_support
from tests.rdma import fabric
from tests.support import needs

#: Asks for a path, and reports each datagram that libibumad has taken. It keeps its port open
#: afterwards, since OpenSM answers every retry when it resumes.
WATCHED = """
import sys, time
from burstwire.sa import Resolver, _umad

def send(port, status, mad, wait_ms, send=_umad.Port.send):
    at = time.monotonic()
    send(port, status, mad, wait_ms)
    print("sent", at, wait_ms, flush=True)

_umad.Port.send = send
resolver = Resolver(start_ms=100, cap_ms=1000, retries=50, jitter=12345)
print("path", resolver.path(sys.argv[1]).dlid, flush=True)
sys.stdin.read()
"""


def require_simulator():
    needs.require_namespaces()
    needs.require_tool(*fabric.TOOLS, "setpriv")
    needs.require(fabric.preload(), "needs libumad2sim0")


@pytest.fixture
def subnet(tmp_path):
    require_simulator()
    with fabric.simulated(tmp_path) as subnet:
        yield subnet


def path_command(subnet, *arguments):
    done = subnet.run("a", *cli_support.COMMAND, "path", *arguments)
    assert "Traceback" not in done.stderr
    return done


@pytest.mark.parametrize(("node", "gbps"), [("b", 10), ("narrow", 2.5)])
@pytest.mark.parametrize("by", ["lid", "gid"])
def test_our_record_equals_saquerys(subnet, node, gbps, by):
    (own_lid, own_gid), (lid, gid) = subnet.address("a"), subnet.address(node)
    ends = ["--src-to-dst", f"{own_lid}:{lid}"] if by == "lid" else ["--sgid-to-dgid", f"{own_gid}-{gid}"]
    theirs = dict(re.findall(r"(\w+)\.{2,}(\S+)", subnet.run("a", "saquery", "-p", *ends).stdout))
    number = {name: int(value, 0) for name, value in theirs.items() if "gid" not in name}

    done = path_command(subnet, lid if by == "lid" else gid, "--json")
    cli_support.assert_succeeded(done)
    assert (theirs["dgid"], number["dlid"]) == (gid, lid)
    assert json.loads(done.stdout) == {
        "dgid": theirs["dgid"],
        "sgid": theirs["sgid"],
        "dlid": number["dlid"],
        "slid": number["slid"],
        "service_level": number["sl"],
        "mtu": 128 << (number["mtu"] & 63),
        "rate": number["rate"] & 63,
        "rate_gbps": gbps,
        "packet_lifetime": number["pkt_life"] & 63,
        "packet_lifetime_ms": 67 << ((number["pkt_life"] & 63) - 14),
        "pkey": number["pkey"],
        "hop_limit": number["hop_flow_raw"] & 255,
        "flow_label": number["hop_flow_raw"] >> 8,
        "traffic_class": number["tclass"],
        "reversible": bool(number["num_path_revers"] & 128),
    }


def test_the_command_prints_a_table(subnet):
    lid, gid = subnet.address("b")
    done = path_command(subnet, hex(lid), "--device", "ibsim0", "--port", 1)
    cli_support.assert_succeeded(done)
    assert re.search(rf"^To +LID {lid}, GID {gid}\nMTU +2048 bytes\nRate +10 Gb/s$", done.stdout, re.M)


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("999", 1, "to LID 999: it knows no such path"),
        ("fe80::99", 1, "to GID fe80::99: it knows no such path"),
        ("1 --device absent0", 1, "found no InfiniBand port for absent0"),
        ("1 --port 9", 1, "port 9"),
        ("node7", 2, "'node7' is not a destination"),
        ("1 --timeout -1", 2, "timeout=-1"),
    ],
)
def test_the_command_names_what_is_wrong(subnet, line, status, cause):
    cli_support.assert_failed(path_command(subnet, *line.split()), status, cause)


def test_a_fabric_without_a_manager_is_reported(tmp_path):
    require_simulator()
    with fabric.simulated(tmp_path, managed=False) as subnet:
        cli_support.assert_failed(path_command(subnet, 1), 1, "ibsim0 port 1 is not active")


def test_retries_follow_the_schedule_while_opensm_is_paused_and_succeed_when_it_resumes(subnet):
    lid, _ = subnet.address("b")
    with subnet.manager_paused():
        client = subnet.start(
            "a", sys.executable, "-c", WATCHED, lid, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        sends = [client.stdout.readline().split()[1:] for _ in range(6)]
    assert next(line for line in client.stdout if not line.startswith("sent")) == f"path {lid}\n"

    schedule = [122, 272, 572, 972, 1172, 1172]
    assert [int(wait) for _, wait in sends] == schedule
    gaps_ms = [1000 * (float(b) - float(a)) for (a, _), (b, _) in itertools.pairwise(sends)]
    assert all(wait <= gap < wait + 3000 for gap, wait in zip(gaps_ms, schedule, strict=False)), gaps_ms


def test_a_timeout_or_ctrl_c_ends_the_wait_for_a_paused_opensm(subnet):
    with subnet.manager_paused():
        cli_support.assert_failed(path_command(subnet, 1, "--timeout", 0.3), 1, "was silent")
        python = ["env", "--default-signal=INT", sys.executable]
        client = subnet.start("a", *python, "-c", WATCHED, 1, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        assert client.stdout.readline().startswith("sent")
        client.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in client.communicate(timeout=20)[1]


def test_a_path_is_that_of_the_partition_asked_for(tmp_path):
    require_simulator()
    (tmp_path / "partitions.conf").write_text("Default=0x7fff : ALL=full;\nOurs=0x0001 : ALL=full;\n")
    program = """
import sys
from burstwire import Unreachable, sa

for pkey in 0xFFFF, 0x8001, 0x8002:
    try:
        path = (resolver := sa.Resolver(pkey=pkey)).path(sys.argv[1])
        print(hex(path.pkey))
    except Unreachable as error:
        print("refused" if "no such path" in str(error) else error)
    resolver.close()
"""
    with fabric.simulated(tmp_path) as subnet:
        done = subnet.run("a", sys.executable, "-c", program, subnet.address("b")[1])
    assert done.stdout.splitlines() == ["0xffff", "0x8001", "refused"]
