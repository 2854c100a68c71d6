import contextlib
import hashlib
import json
import os
import pty
import random
import resource
import signal
import stat
import subprocess
import time

import pytest

import burstwire as bw
from burstwire.cli._transfer import CHUNK, PROTOCOL
from tests.cli.support import DEADLINE, assert_failed, assert_succeeded, finish, listening, run, started

IMPATIENT = {"BURSTWIRE_PEER_TIMEOUT": "3"}


@pytest.fixture
def target(tmp_path):
    """A file with old contents, alone in its directory."""
    (tmp_path / "inbox").mkdir()
    path = tmp_path / "inbox" / "target"
    path.write_bytes(b"old")
    return path


def receiving(output, *args, **options):
    return listening("recv", "127.0.0.1:0", "-o", output, *args, **options)


def assert_untouched(target):
    assert list(target.parent.iterdir()) == [target]
    assert target.read_bytes() == b"old"


@contextlib.contextmanager
def half_way(target, **options):
    """A receiver that has written some data, and a sender that waits for more input."""
    with (
        receiving(target, **options) as (receiver, address),
        started("send", "-", address, stdin=subprocess.PIPE, **options) as sender,
    ):
        sender.stdin.write(b"the first half")
        [partial] = target.parent.glob(".target.*.part")
        deadline = time.monotonic() + DEADLINE
        while not partial.stat().st_size:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        yield receiver, sender


@pytest.mark.parametrize("transport", ["shm", "udp"])
@pytest.mark.parametrize("size", [0, CHUNK, 20 * CHUNK + 1])
def test_a_file_arrives(tmp_path, transport, size):
    data = random.randbytes(size)
    source, copy = tmp_path / "source", tmp_path / "the [copy] é"
    source.write_bytes(data)
    with receiving(copy, umask=0o027) as (receiver, address):
        sent = run("send", source, address, "--transport", transport)
        assert_succeeded(sent)
        assert copy.read_bytes() == data
        received = finish(receiver)
    assert_succeeded(received)
    assert set(tmp_path.iterdir()) == {source, copy}
    assert stat.S_IMODE(copy.stat().st_mode) == 0o640
    for done in (sent, received):
        assert done.stdout == b""
        assert f"{size:,} bytes" in done.stderr
        assert done.stderr.endswith(f"over {transport}\nsha256 {hashlib.sha256(data).hexdigest()}\n")


def test_pipe_to_pipe_with_a_small_message_limit():
    data = random.randbytes(3 * CHUNK)
    with (
        receiving("-", env={"BURSTWIRE_MAX_MESSAGE_SIZE": "5000"}) as (receiver, address),
        subprocess.Popen(["sha256sum"], stdin=receiver.stdout, stdout=subprocess.PIPE) as reader,
    ):
        sent = run("send", "--quiet", "-", address, input=data)
        assert (sent.returncode, sent.stderr) == (0, "")
        assert reader.stdout.read().split()[0].decode() == hashlib.sha256(data).hexdigest()
        assert_succeeded(finish(receiver))


def test_a_replaced_file_keeps_its_mode_and_its_links(target):
    target.chmod(0o660)
    link = target.with_name("link")
    link.symlink_to(target)
    with receiving(link, umask=0o022) as (_, address):
        assert_succeeded(run("send", "-", address, input=b"new"))
    assert link.is_symlink()
    assert (target.read_bytes(), stat.S_IMODE(target.stat().st_mode)) == (b"new", 0o660)


def test_a_fifo_is_written_and_not_replaced(tmp_path):
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader, receiving(fifo) as (_, address):
        assert_succeeded(run("send", "-", address, input=b"data"))
        assert reader.read() == b"data"
    assert fifo.is_fifo()


def test_a_terminal_gets_a_progress_bar(tmp_path, target):
    source = tmp_path / "source"
    source.write_bytes(bytes(2_000_000))
    screen, terminal = pty.openpty()
    with receiving(target) as (_, address), open(screen, "rb", buffering=0) as reader:
        with started("send", source, address, stderr=terminal, env={"TERM": "xterm"}) as sender:
            os.close(terminal)
            shown = b""
            with contextlib.suppress(OSError):  # a terminal ends with EIO
                while piece := reader.read(4096):
                    shown += piece
            assert_succeeded(finish(sender))
        assert b"100%" in shown
        assert b"2.0/2.0 MB" in shown


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_stopped_receiver_cleans_up_and_the_sender_fails(target, number):
    with half_way(target) as (receiver, sender):
        receiver.send_signal(number)
        assert finish(receiver).returncode == 128 + number
        assert_failed(finish(sender), 1, "127.0.0.1")
    assert_untouched(target)


def test_ctrl_c_while_listening(target):
    with receiving(target) as (receiver, _):
        receiver.send_signal(signal.SIGINT)
        assert_failed(finish(receiver), 130, "interrupted")
    assert_untouched(target)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_sender_leaves_no_partial_file(target, number, status):
    with half_way(target, env=IMPATIENT) as (receiver, sender):
        sender.send_signal(number)
        assert_failed(finish(receiver), 1, "broke off after 14 bytes")
        assert finish(sender).returncode == status
    assert_untouched(target)


@pytest.mark.parametrize("size", [2000, 30 * CHUNK])
def test_the_sender_learns_why_the_receiver_cannot_write(target, size):
    with receiving(target) as (receiver, address):
        resource.prlimit(receiver.pid, resource.RLIMIT_FSIZE, (1000, 1000))
        # The limit would also apply to the memory that shm shares.
        sent = run("send", "-", address, "--transport", "udp", input=bytes(size))
        assert_failed(sent, 1, f"gave up: cannot write {target}: File too large")
        assert_failed(finish(receiver), 1, "File too large")
    assert_untouched(target)


@pytest.mark.parametrize("transport", ["shm", "udp"])
def test_the_sender_learns_that_the_pipe_has_closed(transport):
    with receiving("-") as (receiver, address):
        receiver.stdout.close()
        sent = run("send", "-", address, "--transport", transport, input=bytes(30 * CHUNK))
        assert_failed(sent, 1, "gave up: cannot write standard output: Broken pipe")
        assert receiver.wait(DEADLINE) == 1


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([b"{}", b"data", b"", json.dumps({"sha256": "0" * 64}).encode()], "checksum"),
        ([b"{}", b"data", b"", b"{}"], "checksum"),
        ([b"{}", b"data"], "broke off after 4 bytes"),
        ([b"\xff not JSON"], "malformed"),
    ],
)
def test_unverified_data_is_discarded(target, messages, cause):
    with receiving(target) as (receiver, address), bw.connect(address, private_data=PROTOCOL) as connection:
        connection.send_many(messages)
        connection.shutdown()
        assert cause in json.loads(connection.recv(timeout=DEADLINE))["error"]
        assert_failed(finish(receiver), 1, cause)
        connection.abort()
    assert_untouched(target)


@contextlib.contextmanager
def sending_to_us(source):
    with (
        bw.listen("127.0.0.1:0", on_request=lambda _: PROTOCOL) as listener,
        started("send", source, listener.address) as sender,
        listener.accept(timeout=DEADLINE) as connection,
    ):
        yield sender, connection
        connection.abort()


@pytest.mark.parametrize("answer", [None, b'{"sha256": "0"}'])
def test_delivery_without_confirmation_is_a_failure(target, answer):
    with sending_to_us(target) as (sender, connection):
        _, *data, _ = (connection.recv(timeout=DEADLINE) for _ in range(4))
        assert data == [b"old", b""]
        if answer:
            connection.send(answer)
        connection.shutdown()
        assert_failed(finish(sender), 1, "did not confirm")


def test_a_file_that_changes_is_not_vouched_for(target):
    os.truncate(target, 64 * CHUNK)  # far more than the window, so the sender has to wait for us
    with sending_to_us(target) as (sender, connection):
        assert json.loads(connection.recv(timeout=DEADLINE)) == {"size": 64 * CHUNK}
        os.truncate(target, 32 * CHUNK)
        with pytest.raises(bw.PeerLost):
            all(connection)
        assert_failed(finish(sender), 1, "changed while it was being sent")
