"""How soon a blocked `recv` raises after its peer is killed, on each transport of one host."""

import argparse
import multiprocessing
import random
import socket
import statistics
import threading
import time
from contextlib import suppress

import burstwire as bw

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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    rounds = [[measure(kind) for kind in KINDS] for _ in range(parser.parse_args().rounds)]
    for kind, times in zip(KINDS, zip(*rounds, strict=True), strict=True):
        print(f"{kind}: median {statistics.median(times) * 1e3:.1f} ms, longest {max(times) * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
