"""What each of two joined guests runs. Both send and check the same messages, and print what they saw."""

import json
import os
import threading
import time
from pathlib import Path

import burstwire as bw
from tests.support import traffic
from tests.support.traffic import KiB

OPTIONS = {"secret": "joined", "window": 128 * KiB, "peer_timeout": 60}
SIZES = [*traffic.mixed_sizes(300, 20 * KiB), *[1, 200 * KiB, 100 * KiB] * 3]


def converse(conn):
    writer = threading.Thread(target=lambda: (traffic.send_sizes(conn, SIZES), conn.shutdown()))
    writer.start()
    traffic.expect_sizes(conn, SIZES)
    assert list(conn) == []
    writer.join()
    conn.flush()
    print("seen", json.dumps({"transport": conn.transport, "mtu": conn.mtu, **conn.stats()}), flush=True)


def main():
    note = Path(os.environ["LAB_SHARE"], "addresses")
    if os.environ["LAB_RANK"] == "0":
        listeners = [bw.listen(address, **OPTIONS) for address in (f"{os.environ['LAB_ADDRESS']}:0", "ib://")]
        note.with_suffix(".new").write_text(" ".join(listener.address for listener in listeners))
        note.with_suffix(".new").rename(note)
        connections = (listener.accept() for listener in listeners)
    else:
        while not note.exists():
            time.sleep(0.1)
        connections = (bw.connect(address, **OPTIONS) for address in note.read_text().split())
    for conn in connections:
        with conn:
            converse(conn)


if __name__ == "__main__":
    main()
