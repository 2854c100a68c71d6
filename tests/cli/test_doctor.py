"""`burstwire doctor`, on hosts and paths with real faults."""

import codecs
import errno
import json
import re
import socket
import sys
from pathlib import Path

import pytest

import burstwire as bw
from tests.cli.support import assert_failed, assert_succeeded, finish, listening, run
from tests.support import needs, seccomp

SECRET = "correct horse battery staple"
SOL_UDP, UDP_SEGMENT, UDP_GRO = 17, 103, 104


def doctor(*args, status=0, **options):
    """The findings by check. Whatever is wrong must come with advice."""
    done = run("doctor", "--json", *args, **options)
    assert done.returncode == status, done.stdout.decode() + done.stderr
    report = json.loads(done.stdout)
    assert report["ok"] == (status == 0)
    assert all(each["advice"] for each in report["findings"] if each["status"] in ("warning", "error"))
    return {each["check"]: each for each in report["findings"]}


def assert_found(finding, status, summary="", advice=""):
    __tracebackhide__ = True
    assert finding["status"] == status, finding
    assert summary in finding["summary"], finding
    assert advice in (finding["advice"] or ""), finding


def refusing(*rules):
    """A prefix for a command that cannot make some system calls."""
    needs.require(seccomp.SUPPORTED, "needs the system call numbers of this architecture")
    code = (
        f"import os, runpy, sys; refuse = runpy.run_path({seccomp.__file__!r})['refuse']\n"
        f"for rule in {rules!r}: refuse(*rule)\n"
        "os.execvp(sys.argv[1], sys.argv[1:])"
    )
    return [sys.executable, "-c", code]


def test_a_sound_host():
    found = doctor(
        env={"BURSTWIRE_SECRET": SECRET, "BURSTWIRE_SOCKET_BUFFER": "64K", "BURSTWIRE_WINDOW": "64K"}
    )
    for check in ("parameters", "secret", "shm", "udp", "udp_segment", "udp_gro", "socket_buffer"):
        assert_found(found[check], "ok")
    assert {"libibverbs", "memlock", "interfaces"} < set(found)
    assert SECRET not in json.dumps(found)
    manual = (Path(__file__).parents[2] / "docs/reference/commands.md").read_text()
    assert [check for check in found if f"`{check}`" not in manual] == []


def test_socket_buffers_that_stay_at_the_default_size():
    ignored = [
        ("setsockopt", 0, {1: socket.SOL_SOCKET, 2: name}) for name in (socket.SO_RCVBUF, socket.SO_SNDBUF)
    ]
    found = doctor(prefix=refusing(*ignored), env={"BURSTWIRE_WINDOW": "1G"})
    command = "sysctl -w net.core.rmem_max=8388608 net.core.wmem_max=8388608"
    assert_found(found["socket_buffer"], "warning", "asked for 8 MiB", command)
    assert_found(found["udp"], "ok")


def test_settings_that_do_not_do_what_was_meant():
    found = doctor(env={"BURSTWIRE_WINDWO": "1M", "BURSTWIRE_SOCKET_BUFFER": "8K", "BURSTWIRE_MTU": "1M"})
    assert_found(found["environment"], "warning", "did you mean BURSTWIRE_WINDOW?")
    assert_found(found["socket_buffer"], "warning", "8 KiB", "Raise BURSTWIRE_SOCKET_BUFFER")
    assert_found(found["parameters"], "note", "BURSTWIRE_MTU is capped")


@pytest.mark.parametrize(
    ("option", "refused", "release", "other"),
    [(UDP_SEGMENT, "udp_segment", "4.18", "udp_gro"), (UDP_GRO, "udp_gro", "5.0", "udp_segment")],
)
def test_a_refused_offload(option, refused, release, other):
    found = doctor(prefix=refusing(("setsockopt", errno.ENOPROTOOPT, {1: SOL_UDP, 2: option})))
    assert_found(found[refused], "warning", refused.upper(), f"Raise the kernel to Linux {release}")
    assert_found(found[other], "ok")


def test_a_sandbox():
    found = doctor(prefix=refusing(("memfd_create", errno.EPERM)))
    assert_found(found["shm"], "warning", "not permitted", "memfd_create")
    assert_found(found["udp"], "ok")


def test_loopback_is_down():
    needs.require_namespaces()
    needs.require_tool("unshare")
    found = doctor(prefix=["unshare", "--net"], status=1)
    assert_found(found["udp"], "error", "unreachable", "ip link set lo up")
    assert "shm" not in found


def test_an_adapter_that_was_named_is_missing():
    found = doctor(env={"BURSTWIRE_IB_DEVICE": "absent0"})
    assert_found(found.get("rdma") or found["libibverbs"], "warning", advice="BURSTWIRE_IB_DEVICE")


@pytest.mark.parametrize(
    ("content", "mode", "summary"),
    [
        (codecs.BOM_UTF8 + SECRET.encode(), 0o600, "byte order mark"),
        (SECRET.encode() + b" \r\n", 0o600, "white space"),
        (SECRET.encode(), 0o644, "every user can read"),
        (b"hunter2\n", 0o600, "fewer than 16 bytes"),
    ],
)
def test_a_doubtful_secret_file(tmp_path, content, mode, summary):
    path = tmp_path / "secret"
    path.write_bytes(content)
    path.chmod(mode)
    found = doctor("--secret-file", path)
    assert_found(found["secret"], "warning", summary)
    assert "environment" not in found


def test_any_listener_sees_only_an_empty_connection():
    with bw.listen("127.0.0.1:0", secret=SECRET) as listener:
        found = doctor(listener.address, env={"BURSTWIRE_SECRET": SECRET})
        with listener.accept(timeout=10) as connection:
            assert (connection.private_data, list(connection)) == (b"burstwire doctor", [])
    assert_found(found["reachability"], "ok", listener.address)
    assert_found(found["authentication"], "ok")
    assert_found(found["transport"], "ok", "shm was chosen")


@pytest.mark.parametrize(
    ("secret", "summary"), [("wrong", "different secrets"), ("", "the listener has a secret")]
)
def test_the_wrong_secret(secret, summary):
    with bw.listen("127.0.0.1:0", secret=SECRET) as listener:
        found = doctor(listener.address, env={"BURSTWIRE_SECRET": secret}, status=1)
    assert_found(found["reachability"], "ok")
    assert_found(found["authentication"], "error", summary, "--secret-file")


def test_each_way_of_not_getting_through_has_its_own_advice(isolated):
    def fault(*args):
        return doctor(*args, prefix=isolated.command(), status=1)["reachability"]

    with isolated.entered():
        listener, silent = bw.listen("127.0.0.1:7000", transport="udp"), socket.socket(type=socket.SOCK_DGRAM)
    with listener, silent:
        silent.bind(("127.0.0.1", 7001))
        assert_found(fault("127.0.0.1:7000/3"), "error", "service 3", "/service")
        assert_found(fault("127.0.0.1:7000", "--transport", "shm"), "error", "shm", "--transport")
        assert_found(fault("127.0.0.1:7001", "--timeout", "0.1"), "error", "7001", "firewall")
        assert_found(fault("127.0.0.1:7002"), "error", "7002", "Start the listener")


def test_a_firewall_that_rejects_udp_is_among_the_remedies(veth):
    near, far = veth()
    far.reject("icmp type port-unreachable")
    found = doctor(f"{far.ipv4}:7000", status=1, prefix=near.command())
    assert_found(found["reachability"], "error", "firewall", "every firewall passes UDP")


@pytest.mark.parametrize(
    ("line", "status", "summary"),
    [
        ("127.0.1.1 node1", "note", "node1 means the loopback address 127.0.1.1"),
        ("10.77.0.1 node1", "ok", "node1 means 10.77.0.1"),
        ("", "note", "node1 does not resolve"),
    ],
)
def test_what_the_host_name_means(isolated, tmp_path, line, status, summary):
    (hosts := tmp_path / "hosts").write_text(f"{line}\n")
    script = f'mount --bind {hosts} /etc/hosts && hostname node1 && exec "$@"'
    found = doctor(prefix=isolated.command("unshare", "--mount", "--uts", "sh", "-c", script, "sh"))
    assert_found(found["host_name"], status, summary)


@pytest.mark.parametrize("command", [("perf", "--listen"), ("recv", "-o", "-")], ids=["perf", "recv"])
def test_a_listening_command_says_whom_it_refuses(command):
    with listening(*command, "127.0.0.1:0", env={"BURSTWIRE_SECRET": SECRET}) as (process, address):
        with pytest.raises(bw.AuthError):
            bw.connect(address, secret="another")
        assert re.match(r"Refused 127\.0\.0\.1:\d+: .*secret", process.stderr.readline().decode())
        with pytest.raises(bw.Rejected):
            bw.connect(address, secret=SECRET)
        assert "speaks only" in process.stderr.readline().decode()


def test_a_waiting_receiver_is_not_used_up():
    with listening("recv", "127.0.0.1:0", "-o", "-") as (receiver, address):
        found = doctor(address)
        assert_succeeded(run("send", "-", address, input=b"data"))
        assert finish(receiver).stdout == b"data"
    assert_found(found["reachability"], "ok")
    assert_found(found["transport"], "warning", "this is `burstwire recv`", "perf --listen")


@pytest.mark.parametrize(
    ("firewall", "why"), [("drop", "did not answer over UDP"), ("reject", "rejects UDP")]
)
def test_why_tcp_was_chosen(veth, firewall, why):
    near, far = veth()
    far.drop("meta l4proto udp") if firewall == "drop" else far.reject("icmp type port-unreachable")
    env = {"BURSTWIRE_SECRET": SECRET}
    with listening("perf", "--listen", ":7000", prefix=far.command(), env=env):
        found = doctor(f"{far.ipv4}:7000", prefix=near.command(), env=env)
    assert_found(found["transport"], "warning", "tcp was chosen", "firewall")
    assert_found(found["transport"], "warning", why)


def test_a_firewall_that_passes_only_udp(veth):
    near, far = veth()
    far.drop("meta l4proto tcp")
    env = {"BURSTWIRE_SECRET": SECRET}
    with listening("perf", "--listen", ":7000", prefix=far.command(), env=env):
        found = doctor(f"{far.ipv4}:7000", prefix=near.command(), env=env)
    assert_found(found["transport"], "warning", "TCP port cannot be reached: timed out", "firewall")


def test_the_path_between_two_hosts(veth):
    near, far = veth(mtu=(9000, 1500), offloads=False)
    env = {"BURSTWIRE_SECRET": SECRET}
    with listening("perf", "--listen", ":7000", prefix=far.command(), env=env):
        found = doctor(f"{far.ipv4}:7000", prefix=near.command(), env=env)
        assert_found(found["transport"], "ok", "udp was chosen; not shm: ")
        assert_found(found["path_mtu"], "ok", "1472 bytes")
        assert_found(found["interfaces"], "note", near.device, f"ethtool -K {near.device} gro on")

        far.drop_larger_than(1280)
        found = doctor(f"{far.ipv4}:7000", prefix=near.command(), env=env)
        assert_found(found["path_mtu"], "warning", "1472 bytes", "BURSTWIRE_MTU=1232")


def test_the_text_has_the_advice_and_the_last_line_has_the_failure():
    with bw.listen("127.0.0.1:0", secret=SECRET) as listener:
        done = run("doctor", listener.address)
    assert_failed(done, 1, "authentication")
    *_, finding, advice = done.stdout.decode().splitlines()
    assert finding.split()[:2] == ["error", "authentication"]
    assert advice.strip().startswith("Give both ends the same secret")


@pytest.mark.parametrize(
    ("listener_encrypts", "variable", "status", "summary"),
    [
        (None, "", "ok", "is encrypted"),
        (False, "", "warning", "in clear"),
        (False, "1", "error", "the listener does not encrypt"),
        (True, "0", "error", "the client has encrypt=False"),
    ],
)
def test_it_says_whether_the_connection_is_encrypted(listener_encrypts, variable, status, summary):
    with bw.listen("127.0.0.1:0", secret=SECRET, transport="udp", encrypt=listener_encrypts) as listener:
        env = {"BURSTWIRE_SECRET": SECRET, "BURSTWIRE_ENCRYPT": variable}
        found = doctor(listener.address, env=env, status=int(status == "error"))
    assert_found(found["encryption"], status, summary, "BURSTWIRE_ENCRYPT" if status != "ok" else "")


def test_an_encryption_setting_that_cannot_work():
    assert_found(doctor(env={"BURSTWIRE_ENCRYPT": "1"}, status=1)["encrypt"], "error", "needs a secret")
    assert_failed(run("doctor", env={"BURSTWIRE_ENCRYPT": "maybe"}), 2, "BURSTWIRE_ENCRYPT")
