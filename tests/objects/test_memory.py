"""The memory that arrays arrive in: no copies, reuse, a bounded cache, and what is given back."""

import os
import resource
import struct
from pathlib import Path

import numpy as np
import pytest

import burstwire as bw
from tests.support import usage
from tests.support.peer import wait_until
from tests.support.traffic import MiB


@pytest.fixture
def ends(spawn):
    """Two fresh processes, and the connection between them, whose rings are in memory already."""

    def connect(**options):
        sender, receiver = spawn(), spawn()
        listener = receiver.run(bw.listen, "127.0.0.1:0", secret="sesame", **options)
        near, far = sender.run(bw.connect, listener.address, secret="sesame", **options), listener.accept()
        sending = sender.start(lambda: [near.send_object(np.ones(8000)) for _ in range(200)])
        receiver.run(lambda: all(far.recv_object().all() for _ in range(200)))
        sending.result()
        return sender, near, receiver, far

    return connect


def send_batches(conn, count, size):
    for number in range(count):
        conn.send_object(
            {name: np.full(size, number, "u1") for name in "abcd"} | {"label": np.array([number])}
        )


@pytest.mark.parametrize("transport", ["shm", "udp", "tcp"])
@pytest.mark.parametrize("reader", ["waiting", "late", "selecting"])
def test_a_large_array_is_not_copied_at_either_end(ends, transport, reader):
    sender, near, receiver, far = ends(transport=transport)
    size = 256 * MiB

    def send(conn):
        array = np.ones((2, size // 2), "u1", order="F")
        return usage.peak_growth(lambda: conn.send_object({"array": array}))

    def receive(conn):
        if reader == "late":
            wait_until(lambda: usage.resident() > size)
        with bw.Selector() as selector:
            if reader == "selecting":
                selector.register(conn)
                selector.select()
            assert conn.recv_object()["array"].nbytes == size

    receiving = receiver.start(lambda: usage.peak_growth(lambda: receive(far)))
    assert sender.run(send, near) < 0.1 * size
    assert receiving.result() < 1.1 * size


def test_a_stream_reuses_its_memory_and_gives_it_back_when_idle(ends):
    sender, near, receiver, far = ends()

    # Its rewritten `assert` would import pytest in the middle of the measurement.
    receiver.run(exec, "import pytest")

    def receive(conn, count):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        labels = [conn.recv_object()["label"] for _ in range(count)]
        assert np.array_equal(np.concatenate(labels), range(count))
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    before = receiver.run(usage.resident)
    sender.start(send_batches, near, 200, 8 * MiB)
    # Even with huge pages, a fresh 32 MiB takes 16 faults.
    assert receiver.run(receive, far, 200) < 200 * 16
    wait_until(lambda: receiver.run(usage.resident) < before + 8 * MiB)


def test_the_cache_is_bounded_and_arrays_outlive_it_and_the_connection(ends):
    sender, near, receiver, far = ends()

    def receive(conn):
        before, batches = usage.resident(), [conn.recv_object() for _ in range(40)]
        kept = batches[7]["c"]
        batches.clear()
        assert usage.resident() < before + (256 + 24) * MiB
        conn.close()
        wait_until(lambda: usage.resident() < before + 16 * MiB)
        assert (kept == 7).all()

    sender.start(send_batches, near, 40, 4 * MiB)
    receiver.run(receive, far)


def test_one_array_does_not_keep_the_memory_of_those_beside_it(ends):
    sender, near, receiver, far = ends()

    def receive(conn):
        before, kept = usage.resident(), [conn.recv_object()["b"] for _ in range(20)]
        wait_until(lambda: usage.resident() < before + (20 * 4 + 16) * MiB)
        assert all((array == number).all() for number, array in enumerate(kept))

    sender.start(send_batches, near, 20, 4 * MiB + 1)
    receiver.run(receive, far)


@pytest.mark.parametrize(("count", "dropped", "kept"), [(2000, 100_000, 100), (1500, 4 * MiB, 20_000)])
def test_a_replay_buffer_holds_little_more_than_it_keeps(ends, count, dropped, kept):
    sender, near, receiver, far = ends()

    def mappings():
        return Path("/proc/self/maps").read_text().count("\n")

    def receive(conn):
        before = usage.resident(), mappings()
        buffer = [conn.recv_object()[1] for _ in range(count)]
        wait_until(lambda: usage.resident() < before[0] + 2 * count * kept + 24 * MiB)
        assert mappings() < before[1] + 2000
        assert all(array.all() for array in buffer)

    sender.start(
        lambda: [near.send_object([np.ones(size, "u1") for size in (dropped, kept)]) for _ in range(count)]
    )
    receiver.run(receive, far)


def test_an_array_does_not_keep_the_rest_of_larger_memory_that_was_reused_for_it(ends):
    sender, near, receiver, far = ends()

    def receive(conn):
        before, kept = usage.resident(), [conn.recv_object().size and conn.recv_object() for _ in range(4)]
        wait_until(lambda: usage.resident() < before + sum(array.size for array in kept) + 16 * MiB)

    sender.start(lambda: [near.send_object(np.ones(size * MiB, "u1")) for size in (60, 44) * 4])
    receiver.run(receive, far)


def test_a_forked_child_does_not_keep_the_cache(ends):
    sender, near, receiver, far = ends()

    def receive(conn):
        before = usage.resident()
        conn.recv_object()
        if (child := os.fork()) == 0:
            os._exit(usage.resident() > before + 16 * MiB)
        assert os.waitpid(child, 0)[1] == 0

    sender.start(send_batches, near, 1, 16 * MiB)
    receiver.run(receive, far)


def test_a_forked_child_can_use_and_drop_what_was_received(ends):
    sender, near, receiver, far = ends()

    def receive(conn):
        batch = conn.recv_object() and conn.recv_object()
        if (child := os.fork()) == 0:
            is_right = (batch.pop("a") == 1).all() and (batch["b"] == 1).all()
            batch["b"][:] = 9
            batch.clear()
            os._exit(0 if is_right else 1)
        assert os.waitpid(child, 0)[1] == 0
        assert (batch["a"] == 1).all()
        assert (batch["b"] == 1).all()

    sender.start(send_batches, near, 2, MiB)
    receiver.run(receive, far)


@pytest.mark.parametrize("lens", [[1 << 40], [1 << 30] * 8, [2**64 - 1, 65]])
def test_a_table_that_lies_commits_no_memory(ends, lens):
    _, near, receiver, far = ends()

    def refuse(conn):
        with pytest.raises(ValueError, match="does not match its length"):
            conn.recv_frames()

    near.send(struct.pack(f"<4sI{len(lens)}Q", b"\x89bwF", len(lens), *lens).ljust(128, b"\0"))
    assert receiver.run(lambda: usage.peak_growth(lambda: refuse(far))) < 16 * MiB
