"""NumPy arrays from several producer processes to one consumer: `python examples/numpy_pipeline.py`.

Each array goes from its own memory into that of the array which arrives, with its type and shape.
A producer that runs ahead waits in `send`, so the consumer's memory stays bounded.
"""

import sys
from multiprocessing import get_context

import numpy as np

import burstwire as bw

PRODUCERS, BATCHES, COLUMNS = 3, 20, 256


def batches(seed):
    generator = np.random.default_rng(seed)
    for _ in range(BATCHES):
        yield generator.integers(1000, size=(generator.integers(1, 1000), COLUMNS))


def produce(address, seed):
    # Leaving the block waits until the consumer's library holds everything.
    with bw.connect(address) as connection:
        for batch in batches(seed):
            connection.send_object(batch)


def consume(connections):
    """Yield arrays as they come, until every producer has closed. One that dies raises `PeerLost`."""
    remaining = len(connections)
    with bw.Selector() as selector:
        for connection in connections:
            selector.register(connection)
        while remaining:
            for connection in selector.select():
                try:
                    yield connection.recv_object()
                except bw.Closed:
                    selector.unregister(connection)
                    connection.close()
                    remaining -= 1


def main():
    totals, count = np.zeros(COLUMNS, np.int64), 0
    with bw.listen("127.0.0.1:0") as listener:
        for seed in range(PRODUCERS):
            get_context("spawn").Process(target=produce, args=(listener.address, seed), daemon=True).start()
        for array in consume([listener.accept(timeout=60) for _ in range(PRODUCERS)]):
            totals += array.sum(axis=0)
            count += 1
    expected = sum(batch.sum(axis=0) for seed in range(PRODUCERS) for batch in batches(seed))
    if not np.array_equal(totals, expected):
        sys.exit("the sums differ from those of the arrays that were sent")
    print(f"Received {count} arrays from {PRODUCERS} producers, and the column sums are right.")


if __name__ == "__main__":
    main()
