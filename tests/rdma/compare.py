"""burstwire beside rdma-core's own programs, on one RDMA port.

    python -m tests.rdma.lab -- python -m tests.rdma.compare

Each round runs all four in turn, between two processes of this host, and the medians are printed.
"""

import argparse
import multiprocessing
import re
import statistics
import subprocess
import time

import burstwire as bw

SHORT, LONG = 64, 16 << 20
#: The longest read that burstwire makes.
READ = 4 << 20
OPTIONS = {"transport": "verbs", "peer_timeout": 60}


def serve(address):
    buffer = memoryview(bytearray(LONG))
    with bw.connect(address, **OPTIONS) as conn:
        while size := conn.recv_into(buffer):
            conn.send(buffer[size - SHORT : size])


def time_round_trips(conn, message, count):
    started = time.perf_counter()
    for _ in range(count):
        conn.send(message)
        if conn.recv() != message[-SHORT:]:
            raise SystemExit("a reply was wrong")
    return (time.perf_counter() - started) / count


def run_pair(command):
    """Runs a program as the server and as its client, and returns what the client printed."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and b":18515" not in subprocess.check_output(["ss", "-Hltn"]):
                time.sleep(0.1)
            return subprocess.check_output([*command, "127.0.0.1"], text=True)
        except BaseException:
            server.kill()
            raise


def measure(conn, trips, transfers):
    limits = conn.limits
    port = ["-d", limits.ib_device, "-i", str(limits.ib_port)]
    pingpong = ["ibv_ud_pingpong", *port, "-g", str(limits.gid_index), "-s", str(SHORT), "-n", str(trips)]
    reads = ["ib_read_bw", *port, "-x", str(limits.gid_index), "-s", str(READ), "-t", "2", "-F"]
    reads += ["-n", str(max(5, transfers * LONG // READ))]
    return (
        time_round_trips(conn, bytes(range(SHORT)), trips) * 1e6,
        float(re.search(r"([\d.]+) usec/iter", run_pair(pingpong))[1]),
        LONG / time_round_trips(conn, bytes(range(256)) * (LONG // 256), transfers) / 2**20,
        float(re.search(rf"^\s*{READ}\s+\d+\s+\S+\s+([\d.]+)", run_pair(reads), re.MULTILINE)[1]),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trips", type=int, default=500, help="round trips in a round")
    parser.add_argument("--transfers", type=int, default=2, help="long messages in a round")
    args = parser.parse_args()
    with bw.listen("127.0.0.1:0", **OPTIONS) as listener:
        peer = multiprocessing.get_context("spawn").Process(target=serve, args=(listener.address,))
        peer.start()
        with listener.accept() as conn:
            time_round_trips(conn, bytes(LONG), 1)  # Sets the RC queue pairs up.
            rounds = [measure(conn, args.trips, args.transfers) for _ in range(args.rounds)]
            conn.send(b"")
        peer.join()
    trip, their_trip, speed, their_speed = map(statistics.median, zip(*rounds, strict=True))
    print(f"64 B round trip: {trip:.0f} us, ibv_ud_pingpong {their_trip:.0f} us: {trip / their_trip:.2f}x")
    print(f"16 MiB messages: {speed:.1f} MiB/s, ib_read_bw {their_speed:.1f}: {speed / their_speed:.2f}x")


if __name__ == "__main__":
    main()
