"""UDP beside blocking TCP sockets, with many processes on one core and with many connections to one peer."""

import contextlib
import functools
import mmap
import os
import resource
import selectors
import signal
import socket
import time

import burstwire as bw
from benches import duel
from benches.compare.libraries import OURS
from benches.results import Work

TCP, MESSAGE, PORT = "tcp", bytes(range(64)), 7000
PAIRS, CONNECTIONS = 16, 12_000
RATE = Work(f"{PAIRS} pairs of processes on one core, all their round trips", "k/s")
ECHOES = Work(f"{CONNECTIONS:,} connections to one peer, one echo on each", "ms", True)
PACKETS = Work("Packets for each of those echoes, both ways together", "", True)


class Socket(socket.socket):
    """With a connection's `recv`. A segment this short arrives whole."""

    def recv(self):
        return super().recv(len(MESSAGE))


def listen(library, host, port):
    """Returns what accepts a connection."""
    if library != TCP:
        return bw.listen(f"{host}:{port}", backlog=CONNECTIONS).accept
    listener = socket.create_server((host, port), backlog=4096)
    return lambda: Socket(fileno=listener.accept()[0].detach())


def connect(library, host, port):
    if library != TCP:
        return bw.connect(f"{host}:{port}", wait=True)
    while (conn := Socket()).connect_ex((host, port)):
        conn.close()
        time.sleep(0.01)
    return conn


def check(reply):
    if reply != MESSAGE:
        raise RuntimeError("the echo differs")


def fork_each(count, work):
    """Runs `work(index)` in children that share one core, and returns their ids."""
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    children = []
    for index in range(count):
        if not (child := os.fork()):
            try:
                work(index)
            finally:
                os._exit(1)
        children.append(child)
    return children


def end(children):
    for child in children:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def answer_pairs(library, host, pairs):
    def echo(index):
        conn = listen(library, host, PORT + index)()
        while message := conn.recv():
            conn.send(message)

    return fork_each(pairs, echo)


def ask_pairs(library, host, pairs, seconds):
    counts = memoryview(mmap.mmap(-1, 8 * pairs)).cast("Q")

    def ask(index):
        conn = connect(library, host, PORT + index)
        while True:
            conn.send(MESSAGE)
            check(conn.recv())
            counts[index] += 1

    children = fork_each(pairs, ask)
    try:
        while min(counts) < 100:
            time.sleep(0.05)
        before, start = list(counts), time.perf_counter()
        time.sleep(seconds)
        return (sum(counts) - sum(before)) / (time.perf_counter() - start) / 1000
    finally:
        end(children)


def measure_pairs(library, places, seconds, pairs=PAIRS):
    with duel.processes(places) as (client, server), contextlib.ExitStack() as stack:
        stack.callback(server.run, end, server.run(answer_pairs, library, places[1].ipv4, pairs))
        return {RATE: client.run(ask_pairs, library, places[1].ipv4, pairs, seconds)}


def allow_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def answer_each(library, host, count):
    allow_descriptors()
    accept, selector = (
        listen(library, host, PORT),
        selectors.EpollSelector() if library == TCP else bw.Selector(),
    )
    for conn in (kept := [accept() for _ in range(count)]):
        selector.register(*((conn, selectors.EVENT_READ) if library == TCP else (conn,)))
    kept[0].send(MESSAGE)
    while True:
        for ready in selector.select():
            conn = ready[0].fileobj if library == TCP else ready
            conn.send(conn.recv())


def open_each(library, host, count):
    allow_descriptors()
    conns = [connect(library, host, PORT) for _ in range(count)]
    check(conns[0].recv())
    time.sleep(0.2)  # For the last acks of the handshakes.

    def echo_on_each():
        start = time.perf_counter()
        for conn in conns:
            conn.send(MESSAGE)
        for conn in conns:
            check(conn.recv())
        return (time.perf_counter() - start) * 1000

    return echo_on_each


def packets(place):
    """Both ways, as the device counts them."""
    lines = place.run("cat", "/proc/self/net/dev").splitlines()
    figures = next(line for line in lines if f"{place.device}:" in line).partition(":")[2].split()
    return int(figures[1]) + int(figures[9])


def measure_echoes(library, places, count=CONNECTIONS):
    with duel.processes(places) as (client, server):
        server.start_in_main(answer_each, library, places[1].ipv4, count)
        echo_on_each = client.run(open_each, library, places[1].ipv4, count)
        before, taken = packets(places[0]), echo_on_each()
        time.sleep(0.2)  # For the delayed acks.
        return {ECHOES: taken, PACKETS: (packets(places[0]) - before) / count}


def run(contest):
    contest.run(
        "crowds", "veth", (OURS, TCP), functools.partial(measure_pairs, seconds=contest.seconds), [RATE]
    )
    contest.run("crowds", "veth", (OURS, TCP), measure_echoes, [ECHOES, PACKETS])
