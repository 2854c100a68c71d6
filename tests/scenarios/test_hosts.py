"""Containers, old kernels and environment variables."""

import contextlib
import errno
import os
import socket
import subprocess
import sys

import pytest

import burstwire as bw
from tests.support import needs, seccomp, traffic
from tests.support.traffic import MiB, exchange

SIZES = [0, 64, 100_000, MiB, 24 * MiB]
NOBODY = 65534

SOL_UDP, UDP_SEGMENT, UDP_GRO = 17, 103, 104
SO_NO_CHECK, SO_SNDBUFFORCE, SO_RCVBUFFORCE = 11, 32, 33


def converse(one, two, client, server, sizes=SIZES):
    for (writer, source), (reader, sink) in (((one, client), (two, server)), ((two, server), (one, client))):
        writing = writer.start(traffic.send_sizes, source, sizes)
        reader.run(traffic.expect_sizes, sink, sizes)
        writing.result()


def require_unshare(*flags):
    needs.require_root()
    needs.require_tool("unshare", "nsenter")
    probe = subprocess.run(["unshare", *flags, "true"], capture_output=True, text=True)
    needs.require(probe.returncode == 0, f"needs unshare {' '.join(flags)}: {probe.stderr.strip()}")


def refusing(world, call, code, *argument_sets):
    """A side whose process cannot make a system call."""
    needs.require(seccomp.SUPPORTED, "needs the system call numbers of this architecture")
    side = world.spawn()
    for arguments in argument_sets or [None]:
        side.run(seccomp.refuse, call, code, arguments)
    return side


def udp_sockets():
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), socket.fromfd(fd, socket.AF_INET, socket.SOCK_DGRAM) as copy:
            if copy.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_UDP:
                yield copy


@pytest.mark.transports("shm")
@pytest.mark.parametrize("mount", ["size=64m", "size=4k,ro"], ids=["small", "none"])
def test_dev_shm_is_not_needed_and_a_kill_leaves_nothing(world, tmp_path, mount):
    require_unshare("--mount")
    container = world.spawn(["unshare", "--mount", "--propagation", "private"])
    container.run(subprocess.check_call, ["mount", "-t", "tmpfs", "-o", mount, "tmpfs", "/dev/shm"])
    inside = ["nsenter", f"--target={container.process.pid}", "--mount", "--wd", "--"]
    one, two = (world.spawn(inside, env={"TMPDIR": str(tmp_path)}) for _ in range(2))
    converse(one, two, *world.pair(one, two, window=64 * MiB), [40 * MiB] * 2)
    for side in (one, two):
        side.process.kill()
    assert container.run(os.listdir, "/dev/shm") == os.listdir(tmp_path) == []


@pytest.mark.transports("shm")
def test_the_peer_is_in_another_pid_namespace(world):
    require_unshare("--pid", "--fork")
    # Each is process 1 in its own namespace, so a pid that was taken on trust names the reader itself.
    one, two = (world.spawn(["unshare", "--pid", "--fork", "--kill-child"]) for _ in range(2))
    assert one.run(os.getpid) == two.run(os.getpid) == 1
    converse(one, two, *world.pair(one, two))


def test_the_peer_is_another_user(world):
    needs.require_root()
    one, two = world.spawn(), world.spawn()
    for side, user in ((one, NOBODY), (two, NOBODY - 1)):
        # Finish all imports first: the other user may not be able to read this Python.
        converse(side, side, *world.pair(side, side), [1])
        side.run(os.setuid, user)
    converse(one, two, *world.pair(one, two))


@pytest.mark.transports("shm")
def test_when_shared_memory_fails_auto_falls_back_and_says_why(world):
    one, two = (refusing(world, "memfd_create", errno.EPERM) for _ in range(2))
    client, server = world.pair(one, two, transport="auto")
    assert client.transport == server.transport == "udp"
    assert client.stats()["passed_over"]["shm"]
    converse(one, two, client, server, [MiB])
    with pytest.raises(bw.Error, match="shm"):
        world.pair(one, two)


@pytest.mark.transports("shm")
def test_shm_by_name_between_two_hosts_raises(world, veth):
    a, b = veth()
    one, two = world.spawn(a.command()), world.spawn(b.command())
    listener = two.listen(f"{b.ipv4}:0", transport="auto", secret="s")
    with pytest.raises(bw.Unreachable, match="shm"):
        one.connect(listener.address, secret="s")
    with pytest.raises(bw.Timeout):
        listener.accept(timeout=world.moment)


@pytest.mark.transports("udp")
def test_a_kernel_without_udp_offloads(world):
    options = [{1: SOL_UDP, 2: option} for option in (UDP_SEGMENT, UDP_GRO)]
    old = refusing(world, "setsockopt", errno.ENOPROTOOPT, *options)
    for arguments in options:
        old.run(seccomp.refuse, "getsockopt", errno.ENOPROTOOPT, arguments)
    converse(old, world.far, *world.pair(client=old, mtu=1472))


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0", "[::]"])
def test_a_sandbox_that_refuses_every_socket_option(world, isolated, host):
    one, two = (world.spawn(isolated.command()) for _ in range(2))
    one.run(seccomp.refuse, "setsockopt", errno.EOPNOTSUPP)
    listener = one.listen(f"{host}:7000", allow_anonymous=True)
    client = two.connect("127.0.0.1:7000")
    converse(two, one, client, listener.accept(), [0, 64, MiB])


@pytest.mark.transports("udp")
def test_udp_segment_is_refused_at_send_time(world):
    def spoil():
        # The kernel refuses to segment for a socket that sends no checksums.
        return len([each.setsockopt(socket.SOL_SOCKET, SO_NO_CHECK, 1) for each in udp_sockets()])

    side = world.spawn()
    ends = world.pair(client=side, mtu=1472)
    converse(side, world.far, *ends, [MiB])
    assert side.run(spoil) > 0
    converse(side, world.far, *ends)


@pytest.mark.transports("udp")
@pytest.mark.parametrize("options", [{}, {"mtu": 1472}], ids=["loopback", "ethernet"])
def test_socket_buffers_stay_at_the_default_size(world, options):
    names = (socket.SO_RCVBUF, socket.SO_SNDBUF, SO_RCVBUFFORCE, SO_SNDBUFFORCE)
    ignored = [{1: socket.SOL_SOCKET, 2: name} for name in names]
    one, two = (refusing(world, "setsockopt", 0, *ignored) for _ in range(2))
    converse(one, two, *world.pair(one, two, **options))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as fresh:
        default = fresh.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
    sizes = one.run(lambda: {each.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) for each in udp_sockets()})
    assert sizes == {default}


@pytest.mark.parametrize(
    ("text", "window"),
    [("2M", 2 * MiB), ("2 MiB", 2 * MiB), ("2097152", 2 * MiB), (" 2mib ", 2 * MiB), ("", 4 * MiB)],
)
def test_the_window_from_the_environment(world, monkeypatch, text, window):
    monkeypatch.setenv("BURSTWIRE_WINDOW", text)
    near, far = world.pair()
    assert near.limits.window == far.limits.window == window
    exchange(near, far)


def run_with(**variables):
    source = "import burstwire as bw; bw.Endpoint().close()"
    return subprocess.run(
        [sys.executable, "-c", source], env=os.environ | variables, capture_output=True, text=True
    )


def test_a_bad_variable_is_named():
    done = run_with(BURSTWIRE_WINDOW="lots")
    assert done.returncode == 1
    assert all(word in done.stderr.splitlines()[-1] for word in ("ConfigError", "BURSTWIRE_WINDOW", "lots"))


def test_a_misspelt_variable_gets_a_suggestion():
    done = run_with(BURSTWIRE_WINDWO="2M")
    assert done.returncode == 0
    assert "BURSTWIRE_WINDWO" in done.stderr
    assert "BURSTWIRE_WINDOW" in done.stderr


def test_variables_that_kubernetes_injects_are_harmless():
    done = run_with(
        BURSTWIRE_PORT="tcp://127.0.0.1:7000",
        BURSTWIRE_PORT_7000_UDP_ADDR="127.0.0.1",
        BURSTWIRE_SERVICE_HOST="127.0.0.1",
        BURSTWIRE_SERVICE_PORT="7000",
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("read", ["s3cret\n", "s3cret\r\n", b"s3cret\n"])
def test_a_secret_that_ends_in_a_newline_on_one_side(world, read):
    listener = world.far.listen(secret="s3cret")
    exchange(world.near.connect(listener.address, secret=read), world.far.accept(listener))
