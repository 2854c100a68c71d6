"""Objects with arrays, beside mpi4py and pyzmq. The peers use pickle 5 with out-of-band buffers too."""

import functools
import pickle
import time

import numpy as np

import burstwire as bw
from benches import duel
from benches.compare import launch
from benches.compare.libraries import MPI, OURS, ZMQ
from benches.compare.rows import PLACES
from benches.results import Work
from tests.support import local, usage
from tests.support.traffic import GiB

ROUND_TRIP = Work("round trip of a small dict", "µs", True)
BATCHES = Work("9.6 MB batches", "/s")
STATE = Work("50 MB `state_dict`", "/s")
MEMORY = Work("extra memory at the peak, for a 1 GiB array", "%", True)
SMALL = {"step": 7, "reward": 0.5, "done": False, "actor": "actor-3"}
PORT = 7000


class Ours:
    takes_tensors = True

    def __init__(self, rank, host):
        if rank:
            with bw.listen(f"{host}:{PORT}") as listener:
                conn = listener.accept()
        else:
            conn = bw.connect(f"{host}:{PORT}", wait=True)
        self.send = self.send_small = conn.send_object
        self.recv = self.recv_small = conn.recv_object


class Mpi:
    takes_tensors = False

    def __init__(self, rank, host):
        import mpi4py

        mpi4py.rc.thread_level = "single"
        from mpi4py import MPI
        from mpi4py.util import pkl5

        world, wide, other = MPI.COMM_WORLD, pkl5.Intracomm(MPI.COMM_WORLD), 1 - rank
        self.send_small, self.recv_small = lambda obj: world.send(obj, other), lambda: world.recv(None, other)
        self.send, self.recv = lambda obj: wide.send(obj, other), lambda: wide.recv(None, other)


class Zmq:
    takes_tensors = False

    def __init__(self, rank, host):
        import zmq

        self.socket = zmq.Context.instance().socket(zmq.PAIR)
        # A short queue lets `malloc` reuse its memory.
        self.socket.hwm = 2
        address = "ipc://@objects" if host == "127.0.0.1" else f"tcp://{host}:{PORT}"
        self.socket.bind(address) if rank else self.socket.connect(address)
        self.send_small, self.recv_small = self.socket.send_pyobj, self.socket.recv_pyobj

    def send(self, obj):
        buffers = []
        data = pickle.dumps(obj, 5, buffer_callback=buffers.append)
        self.socket.send_multipart([data, *buffers], copy=False)

    def recv(self):
        data, *buffers = self.socket.recv_multipart(copy=False)
        return pickle.loads(data, buffers=buffers)


def ping(channel, seconds):
    send, recv, times = channel.send_small, channel.recv_small, [time.perf_counter()]
    while times[-1] < times[0] + seconds:
        for _ in range(100):
            send(SMALL)
            if recv() != SMALL:
                raise RuntimeError("the echo differs")
        times.append(time.perf_counter())
    send(None)
    return float(np.median(np.diff(times))) / 100 * 1e6


def pour(channel, objects, seconds, encode):
    """Objects a second, after a warm-up. The clock stops when the reader has checked them all."""
    for duration in (seconds / 3, seconds):
        count, start = 0, time.perf_counter()
        while count < 2 or time.perf_counter() < start + duration:
            channel.send(encode(objects[count % 2]))
            count += 1
        channel.send(None)
        channel.recv()
    return count / (time.perf_counter() - start)


def drain(channel, objects, decode):
    for _ in range(2):
        for count, encoded in enumerate(iter(channel.recv, None)):
            received, sent = decode(encoded), objects[count % 2]
            first, *_, last = sent
            if len(received) != len(sent) or received[last][-1] != sent[last][-1]:
                raise RuntimeError("an object differs")
        if not (received[first] == sent[first]).all():
            raise RuntimeError("an array differs")
        channel.send(None)


def work(library, rank, host, seconds):
    import torch

    torch.set_num_threads(1)
    channel, random = {OURS: Ours, MPI: Mpi, ZMQ: Zmq}[library](rank, host), np.random.default_rng(0)
    images = [random.random((16, 3, 224, 224), np.float32) for _ in range(2)]
    batches = [{"images": each, "labels": random.integers(1000, size=16)} for each in images]
    states = [
        {f"layer{n}.weight": torch.from_numpy(random.random(62_500, np.float32)) for n in range(200)}
        for _ in range(2)
    ]
    # torch pickles a tensor by copying it, so the peers' users send NumPy's views of them.
    encode = decode = dict
    if not channel.takes_tensors:
        encode, decode = (
            lambda state: {name: tensor.numpy() for name, tensor in state.items()},
            lambda state: {name: torch.from_numpy(array) for name, array in state.items()},
        )
    if rank == 0:
        return [
            ping(channel, seconds),
            pour(channel, batches, seconds, dict),
            pour(channel, states, seconds, encode),
        ]
    for message in iter(channel.recv_small, None):
        channel.send_small(message)
    drain(channel, batches, dict)
    drain(channel, states, decode)


def measure(library, places, seconds):
    figures = launch.ranks("benches.objects", library, places, places[1].ipv4, seconds)
    return dict(zip((ROUND_TRIP, BATCHES, STATE), figures, strict=True))


def memory_beyond_the_array():
    """What sending and receiving 1 GiB add at their peak, beyond the two arrays, as a share of one."""
    array = np.ones(GiB, "u1")
    with local.pair() as pair:
        return usage.peak_growth(lambda: local.cross(pair, array)) / GiB - 1


def measure_memory(library, places):
    with duel.processes(places[:1]) as (process,):
        return {MEMORY: 100 * process.run(memory_beyond_the_array)}


def run(contest):
    timed = functools.partial(measure, seconds=contest.seconds)
    contest.run("objects", "host", (OURS, MPI, ZMQ), timed, (ROUND_TRIP, BATCHES, STATE), PLACES["host"])
    contest.run("objects", "host", [OURS], measure_memory, [MEMORY], PLACES["host"])
    contest.run("objects", "veth", (OURS, ZMQ), timed, (BATCHES, STATE), PLACES["veth"])
