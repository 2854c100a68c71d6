"""Four ranks fit a line together. Rank 0 is killed half-way, and the other three go on.

Under torchrun, mpirun or srun, `bw.Group()` needs no arguments. Here the program starts its own ranks.
"""

import multiprocessing
import os
import signal

import numpy as np

import burstwire as bw

SIZE, STEPS, TRUTH = 4, 200, np.array([2.0, -1.0])


def train(address, rank):
    group, random = bw.Group(address, rank=rank, size=SIZE), np.random.default_rng(rank)
    step, weights = 0, np.zeros(2)
    while True:
        try:
            # One survivor may have finished a step that failed at another, so they first agree on the state.
            step, weights = group.broadcast_object((step, weights))
            while step < STEPS:
                if rank == 0 and step == STEPS // 2:
                    os.kill(os.getpid(), signal.SIGKILL)
                x = random.standard_normal((32, 2))
                gradient = x.T @ (x @ weights - x @ TRUTH) / len(x)
                group.all_reduce(gradient, op="avg")
                step, weights = step + 1, weights - 0.1 * gradient
            break
        except bw.PeerLost:
            group = group.shrink()
    if group.rank == 0:
        print(f"{group.size} of {SIZE} ranks finished, with the weights {weights.round(3)}")
    group.close()


if __name__ == "__main__":
    with bw.listen("127.0.0.1:0") as free_port:
        address = free_port.address
    start = multiprocessing.get_context("spawn").Process
    ranks = [start(target=train, args=(address, rank)) for rank in range(SIZE)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
