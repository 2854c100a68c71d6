import collections
import json
import math
import os
import re
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import burstwire as bw
from burstwire.cli import _load
from burstwire.cli._measure import PROTOCOL, Figures, payloads, percentile
from tests.cli.support import DEADLINE, assert_failed, assert_succeeded, finish, listening, run, started
from tests.support import needs

QUICK = ("--duration", "20ms")


def report(*args):
    done = run("perf", "--json", *QUICK, *args)
    assert_succeeded(done)
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def server():
    with listening("perf", "--listen", "127.0.0.1:0") as (_, address):
        yield address


def test_the_table_accounts_for_every_transport():
    done = run("perf", *QUICK)
    assert_succeeded(done)
    figures = r" +\S+ +[\d.]+ us +[\d.]+ us +[\d.]+ \w?/s +[\d.]+ \w?/s +[\d.]+ \w?B/s"
    text = done.stdout.decode()
    for transport in "shm", "udp", "tcp":
        assert re.search(transport + figures, text), text
    if list(Path("/sys/class/infiniband_verbs").glob("uverbs*")):
        assert re.search(rf"verbs({figures}| is unavailable: \w+)", text), text
    else:
        assert text.endswith("Encrypted: udp, tcp.\nRDMA was skipped, since this host has no adapter.\n")


@pytest.mark.parametrize("mode", [("--transport", "tcp"), ("--all-reduce",)], ids=["messages", "all_reduce"])
def test_it_says_when_other_programs_keep_its_cores_busy(mode):
    on_one_core = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))]
    spin = [*on_one_core, sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    with subprocess.Popen(spin, stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            done = run("perf", *mode, "--json", "--duration", "1ms", prefix=on_one_core)
        finally:
            other.kill()
    assert_succeeded(done)
    assert re.fullmatch(r"Other programs kept the CPU \d+% busy, .*", done.stderr.splitlines()[-1])
    assert json.loads(done.stdout)


def test_it_measures_where_the_load_is_hidden():
    """systemd's `ProcSubset=pid` mounts /proc like this."""
    needs.require_namespaces()
    hide = 'mount -t proc -o subset=pid proc /proc && exec "$@"'
    done = run("perf", "--json", "--duration", "1ms", prefix=["unshare", "--mount", "sh", "-c", hide, "sh"])
    assert_succeeded(done)
    assert any(each["available"] for each in json.loads(done.stdout)["transports"])


@pytest.mark.parametrize(("cores", "most"), [(1, 0.4), (2, 0.4), (64, 62.4)])
def test_a_machine_is_quiet_enough_while_two_cores_are_nearly_free(cores, most):
    assert _load.warning(most, cores) is None
    assert "figures mean little" in _load.warning(most + 0.2, cores)


def test_json():
    found = report()
    assert (found["peer"], found["size"], found["bulk_size"]) == (None, 64, 1 << 20)
    shm, udp, tcp, verbs = found["transports"]
    assert [entry["transport"] for entry in (shm, udp, tcp, verbs)] == ["shm", "udp", "tcp", "verbs"]
    assert shm["mtu"] is tcp["mtu"] is None
    assert udp["mtu"] >= 1024
    assert verbs["available"] or verbs["reason"]
    for entry in (shm, udp, tcp):
        assert entry["available"]
        assert all(0 < entry[key] < math.inf for key in Figures._fields)
        assert entry["latency_p50_us"] <= entry["latency_p99_us"]


@pytest.mark.parametrize(("asked", "used", "size"), [("auto", "shm", "1"), ("udp", "udp", "2K")])
def test_against_a_listener(server, asked, used, size):
    found = report(server, "--transport", asked, "--size", size, "--bulk-size", "100000")
    assert (found["peer"], found["bulk_size"]) == (server, 100_000)
    assert [entry["transport"] for entry in found["transports"]] == [used]


def test_a_transport_that_the_peer_lacks_is_listed_unless_it_was_asked_for():
    with listening("perf", "--listen", "127.0.0.1:0", "--transport", "udp") as (listener, address):
        shm, udp, tcp, _ = report(address)["transports"]
        assert (shm["available"], udp["available"], tcp["available"]) == (False, True, False)
        assert "shm" in shm["reason"]
        assert_failed(run("perf", address, "--transport", "shm"), 1, "shm")
        listener.send_signal(signal.SIGINT)
        assert_failed(finish(listener), 130, "interrupted")


@pytest.mark.parametrize("test", ["single", "batched", "bulk"])
@pytest.mark.parametrize("fault", ["flipped", "repeated", "short"])
def test_the_server_checks_the_data(server, test, fault):
    first, second, third, *_ = payloads(test, 1000)
    wrong = {"flipped": third[:-1] + bytes([third[-1] ^ 1]), "repeated": second, "short": third[:-1]}[fault]
    with bw.connect(server, private_data=PROTOCOL) as connection:
        connection.send(json.dumps({"test": test, "size": 1000}).encode())
        assert connection.recv(timeout=DEADLINE) == b"{}"
        connection.send_many([first, second, wrong])
        answer = json.loads(connection.recv(timeout=DEADLINE))
        connection.abort()
    assert answer == {"error": "message 3 arrived with the wrong contents"}


@pytest.mark.parametrize("asked", [{"test": "bulk", "size": 1 << 40}, {"test": "other", "size": 1}, {}])
def test_the_server_refuses_an_unknown_test(server, asked):
    with bw.connect(server, private_data=PROTOCOL) as connection:
        connection.send(json.dumps(asked).encode())
        assert "there is no test" in json.loads(connection.recv(timeout=DEADLINE))["error"]
        connection.abort()


@pytest.mark.parametrize(("order", "cause"), [(-1, "wrong contents"), (1, "counted 0")])
def test_the_client_checks_the_echo_and_the_count(order, cause):
    with (
        bw.listen("127.0.0.1:0", on_request=lambda _: PROTOCOL) as listener,
        started("perf", listener.address, "--transport", "auto", *QUICK) as client,
        listener.accept(timeout=DEADLINE) as connection,
    ):
        connection.recv(timeout=DEADLINE)
        connection.send(b"{}")
        while message := connection.recv(timeout=DEADLINE):
            connection.send(message[::order])
            if order < 0:
                break
        else:
            connection.send(b'{"count": 0}')
        assert_failed(finish(client), 1, cause)
        connection.abort()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_the_peer_process_ends_with_its_parent(number, status):
    with started("perf", "--duration", "60") as parent:
        assert parent.stderr.readline() == b"Measuring shm...\n"
        [child] = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()
        with open(os.pidfd_open(int(child))) as ended:
            parent.send_signal(number)
            assert finish(parent).returncode == status
            assert select.select([ended], [], [], DEADLINE)[0]


@given(st.lists(st.integers(0, 50), min_size=1), st.sampled_from([0.5, 0.99]))
def test_percentile(samples, share):
    assert (
        percentile(collections.Counter(samples), share)
        == sorted(samples)[math.ceil(share * len(samples)) - 1]
    )


def test_it_does_not_wait_for_udp_that_is_known_to_be_dropped(veth):
    (near, far), env = veth(), {"BURSTWIRE_SECRET": "correct horse battery staple"}
    far.drop("meta l4proto udp")
    with listening("perf", "--listen", ":7000", env=env, prefix=far.command()):
        done = run("perf", f"{far.ipv4}:7000", "--json", "--duration", "10ms", env=env, prefix=near.command())
    assert_succeeded(done)
    results = {result["transport"]: result for result in json.loads(done.stdout)["transports"]}
    assert [name for name, result in results.items() if result["available"]] == ["tcp"]
    assert "did not answer over UDP" in results["udp"]["reason"]
