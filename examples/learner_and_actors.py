"""One single-threaded learner and three actors: `python examples/learner_and_actors.py`.

Each actor gets the newest weights in return for a trajectory. They start before the learner does, one is
slow, and one is killed and comes back. Across hosts, give them all the same BURSTWIRE_SECRET.
"""

import os
import signal
import time
from collections import Counter
from contextlib import suppress
from multiprocessing import get_context

import numpy as np

import burstwire as bw


def act(address, name, pause=0.0, is_doomed=False):
    with suppress(bw.Closed, bw.BrokenPipe), bw.connect(address, wait=True) as learner:
        while weights := learner.recv_object():
            if is_doomed:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(pause)
            learner.send_object({"actor": name, "rewards": weights["policy"][:100] - weights["step"] + 1})


def learn(address):
    weights, seen = {"step": 0, "policy": np.zeros((2000, 1000), np.float32)}, Counter()
    with bw.listen(address) as listener, bw.Selector() as selector:
        selector.register(listener)
        while min(seen["fast"], seen["slow"], seen["restarted"]) < 5 or not seen["lost"]:
            for actor in selector.select():
                try:
                    if actor is listener:
                        selector.register(actor := listener.accept())
                    else:
                        trajectory = actor.recv_object()
                        seen[trajectory["actor"]] += 1
                        policy = weights["policy"] + trajectory["rewards"].mean()
                        weights = {"step": weights["step"] + 1, "policy": policy}
                    actor.isend_object(weights)  # returns at once, so no actor holds the others up
                except bw.PeerLost:
                    selector.unregister(actor)
                    actor.abort()  # or a warning would say that it may lack its weights
                    seen["lost"] += 1
    assert (weights["policy"] == weights["step"]).all()
    print(f"Learnt from 3 actors, and lost {seen['lost']} on the way: {dict(seen)}")


def start(function, *args):
    (process := get_context("spawn").Process(target=function, args=args)).start()
    return process


def supervise(address):
    start(act, address, "doomed", 0.0, True).join()
    act(address, "restarted")


if __name__ == "__main__":
    with bw.listen("127.0.0.1:0") as probe:
        address = probe.address  # a free port
    start(act, address, "fast"), start(act, address, "slow", 0.1), start(supervise, address)
    time.sleep(0.5)
    learn(address)
