"""How soon a blocked `recv` raises after its peer is killed, on each transport of one host."""

import multiprocessing
import random
import socket
import threading
import time
from contextlib import suppress

import burstwire as bw
from benches.compare import links
from benches.results import Work

KINDS = ("shm", "udp", "tcp-socket")


def stay_connected(kind, address):
    with socket.create_connection(address) if kind == "tcp-socket" else bw.connect(address, transport=kind):
        time.sleep(3600)


def measure(kind):
    """The seconds from the signal to the end of the wait."""
    plain = kind == "tcp-socket"
    with (
        socket.create_server(("127.0.0.1", 0))
        if plain
        else bw.listen("127.0.0.1:0", transport=kind) as listener
    ):
        address = listener.getsockname() if plain else listener.address
        peer = multiprocessing.get_context("spawn").Process(target=stay_connected, args=(kind, address))
        peer.start()
        killed = []
        # A random moment, so that it falls anywhere between two looks at the peer.
        killer = threading.Timer(
            random.uniform(0.1, 0.5), lambda: (killed.append(time.perf_counter()), peer.kill())
        )
        with listener.accept()[0] if plain else listener.accept() as conn:
            killer.start()
            with suppress(bw.PeerLost):
                conn.recv(1) if plain else conn.recv()
            noticed = time.perf_counter()
        killer.join()
        peer.join()
    return noticed - killed[0]


def run(contest):
    with links.one_host() as (host, _), host.entered():
        times = contest.in_turn(KINDS, lambda kind: measure(kind) * 1e3)
    contest.record("death", Work("Median", "ms", True), times)
    contest.record("death", Work("Longest", "ms", True), {kind: [max(each)] for kind, each in times.items()})
