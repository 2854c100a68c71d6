"""What needs no device: `ib://` addresses, a host without verbs, and routes from path records."""

import json
import sys
from subprocess import PIPE

import pytest

import burstwire as bw
from burstwire import _core
from burstwire._transports.verbs import adapter
from burstwire._transports.verbs.fabric import Fabric, UdAddress
from burstwire.address import parse
from burstwire.cm.messages import Field, Kind, Malformed, Message
from tests.rdma import fabric
from tests.support import needs

#: Prints where the connection manager would send, for each `GID LID` on its input.
LOCATE = """
import json, logging, sys, time
from burstwire import _core, errors
from burstwire._transports.verbs.fabric import Fabric, UdAddress

logging.basicConfig(stream=sys.stdout, format="%(levelname)s %(message)s")
own = UdAddress(_core.Route.ib(sys.argv[1], 9, int(sys.argv[2]), 0), 4096)
ours = Fabric(own, "ibsim0", 1, exposed=True)
for line in sys.stdin:
    gid, lid = line.split()
    peer = UdAddress(_core.Route.ib(gid, 72, int(lid), 0), 4096)
    try:
        while not (found := ours.resolve(peer, time.monotonic())):
            time.sleep(0.002)
        print(json.dumps([str(found.route), found.mtu, found.ack_timer]), flush=True)
    except errors.Unreachable as error:
        print(json.dumps(str(error)), flush=True)
"""


@pytest.mark.parametrize(
    ("text", "plain", "gid_and_lid"),
    [
        ("ib://", "ib://*:0", ("*", 0)),
        ("IB:///7", "ib://*:0/7", ("*", 0)),
        ("ib://10.0.0.1:17", "ib://10.0.0.1:17", ("10.0.0.1", 0)),
        ("burstwire://ib://[::ffff:10.0.0.1]:17/0", "ib://10.0.0.1:17", ("10.0.0.1", 0)),
        ("ib://04@[FE80:0::2]:16777215/9", "ib://4@[fe80::2]:16777215/9", ("fe80::2", 4)),
    ],
)
def test_an_address_is_read(text, plain, gid_and_lid):
    assert (str(parse(text)), parse(text).gid_and_lid) == (plain, gid_and_lid)
    assert parse(plain) == parse(text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("ib://node:17", "such as ib://"),
        ("ib://10.0.0:17", "such as ib://"),
        ("ib://[fe80::2]", "such as ib://"),
        ("ib://0@[fe80::2]:17", "LID 0"),
        ("ib://49152@[fe80::2]:17", "LID 49152"),
        ("ib://10.0.0.1:16777216", "24 bits"),
        ("ib://", "for listening"),
        ("ib://[::1]:1", "for listening"),
    ],
)
def test_a_bad_address_is_named(text, words):
    with pytest.raises(bw.ConfigError, match=words):
        bw.connect(text)


@pytest.mark.parametrize("gid", ["10.0.0.1", "fe80::2"])
def test_a_port_crosses_the_wire_and_a_broken_one_is_refused(gid):
    def read(value):
        return UdAddress.of(Message(Kind.REP, 1, 2, {Field.FABRIC: value}))

    port = UdAddress(_core.Route.ib(gid, 0xABCDEF, 7, 0), 2048, 19)
    assert read(port.pack()) == port
    # The first release sends no flags.
    assert read(port.pack()[:25]) == port
    virtual = port._replace(route=port.route.with_grh())
    assert read(virtual.pack()) == virtual != port
    assert parse(str(port.route)).gid_and_lid == (gid, 7)
    for broken in (port.pack()[:24], port._replace(mtu=1500).pack(), port._replace(ack_timer=32).pack()):
        with pytest.raises(Malformed):
            read(broken)


def test_ports_that_cannot_meet_are_not_probed():
    roce = Fabric(UdAddress(_core.Route.ib("10.0.0.1", 17, 0, 0), 1024), "roce0", 1, exposed=True)
    assert roce.mismatch(_core.Route.ib("10.0.0.2", 17, 0, 0)) is None
    assert "IP versions" in roce.mismatch(_core.Route.ib("fd00::2", 17, 0, 0))
    assert "InfiniBand" in roce.mismatch(_core.Route.ib("fe80::2", 17, 4, 0))


@pytest.mark.skipif(adapter.absence() is None, reason="this host has an RDMA device")
def test_a_host_without_a_device_says_so_and_loads_nothing(spawn):
    def check():
        with bw.listen("127.0.0.1:0") as listener, bw.connect(listener.address) as conn:
            assert "no RDMA device" in conn.stats()["passed_over"]["verbs"]
            with open("/proc/self/maps") as maps:
                assert "libibverbs" not in maps.read()
            with pytest.raises(bw.Unreachable, match=r"verbs: .*(RDMA|libibverbs)"):
                bw.connect(listener.address, transport="verbs")
        with pytest.raises(bw.Unreachable, match="needs verbs"):
            bw.connect("ib://127.0.0.1:17")
        with pytest.raises(OSError, match=r"RDMA|libibverbs"):
            bw.listen("ib://", allow_anonymous=True)

    spawn().run(check)


def test_the_administrator_gives_the_lid_mtu_and_lifetime_or_the_ports_values_stand(tmp_path):
    needs.require_namespaces()
    needs.require_tool(*fabric.TOOLS, "setpriv")
    needs.require(fabric.preload(), "needs libumad2sim0")
    with fabric.simulated(tmp_path) as subnet:
        (own_lid, own_gid), (lid, gid), (other_lid, other_gid) = map(subnet.address, ["a", "b", "narrow"])
        process = subnet.start(
            "a", sys.executable, "-c", LOCATE, own_gid, str(own_lid), stdin=PIPE, stdout=PIPE
        )

        def ask(gid, lid):
            print(gid, lid, file=process.stdin, flush=True)
            return process.stdout.readline()

        assert json.loads(ask(gid, 0)) == [f"ib://{lid}@[{gid}]:72", 2048, 19]
        assert "gave no path" in ask("fe80::dead", 0)
        with subnet.manager_paused():
            assert ask(other_gid, other_lid).startswith("WARNING the subnet administrator was silent")
            assert json.loads(process.stdout.readline()) == [f"ib://{other_lid}@[{other_gid}]:72", 4096, 0]
            assert "write ib://LID@" in ask(other_gid, 0)
