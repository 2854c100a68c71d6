"""Real clusters, and the examples."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support import dask_cluster
from tests.support.peer import ROOT, wait_until

ENVIRONMENT = {"DASK_DISTRIBUTED__COMM__BURSTWIRE__SECRET": "for this test only"}


def join(address):
    from distributed import Client

    client = Client(address, timeout=100)
    client.wait_for_workers(2, timeout=100)
    return client


def rechunk_and_shuffle(client):
    """Digests of both results, which are first compared with what NumPy and pandas give."""
    import dask.array as da
    import dask.dataframe as dd
    import numpy as np
    import pandas as pd
    from dask.base import tokenize

    matrix = da.arange(2000 * 2000, chunks=250 * 2000).reshape(2000, 2000)
    array = client.compute(matrix.rechunk((2000, 250), method="p2p")).result()
    assert np.array_equal(array, np.arange(2000 * 2000).reshape(2000, 2000))

    table = pd.DataFrame({"key": np.random.default_rng(0).integers(1000, size=200_000), "n": range(200_000)})
    shuffled = dd.from_pandas(table, npartitions=8).shuffle("key", shuffle_method="p2p", force=True)
    parts = [part.sort_values("n") for part in client.gather(client.compute(shuffled.to_delayed()))]
    assert pd.concat(parts).sort_values("n").equals(table)
    assert sum(part.key.nunique() for part in parts) == 1000
    return tokenize(array), [tokenize(part.to_numpy()) for part in parts]


def transports_between_workers(client):
    def used(dask_worker):
        pool = dask_worker.rpc
        others = {address: comms for address, comms in pool.available.items() if address in workers}
        others.pop(dask_worker.address, None)
        return [comm.extra_info["transport"] for comms in others.values() for comm in comms]

    workers = set(client.nthreads())
    return {name for names in client.run(used).values() for name in names}


def survive_a_kill(client, host):
    """Kills the worker on `host` while it holds results and has tasks left."""
    import time

    import numpy as np

    def slow_block(number):
        time.sleep(0.1)
        return np.full(100_000, number)

    pids = client.run(os.getpid)
    (victim,) = (address for address in pids if f"//{host}:" in address)
    blocks = client.map(slow_block, range(30))
    total = client.submit(lambda blocks: int(sum(block.sum() for block in blocks)), blocks)
    wait_until(lambda: {block.key for block in blocks} & set(client.has_what()[victim]))
    assert not total.done()
    os.kill(pids[victim], signal.SIGKILL)
    result = total.result(timeout=60)
    # Its nanny starts another.
    wait_until(lambda: len(workers := client.nthreads()) == 2 and victim not in workers, 60)
    return result


@pytest.mark.timeout(400)
def test_a_cluster_across_two_namespaces_agrees_with_tcp_and_survives_a_killed_worker(veth, spawn):
    places, results = veth(), {}
    user = spawn(places[0].command(), env=ENVIRONMENT, patience=150)
    for protocol in ("tcp", "burstwire"):
        with dask_cluster.cluster(protocol, places, ENVIRONMENT) as address:
            client = user.run(join, address)
            results[protocol] = user.run(rechunk_and_shuffle, client)
            if protocol == "burstwire":
                assert user.run(transports_between_workers, client) == {"udp"}
                assert user.run(survive_a_kill, client, places[1].ipv4) == 100_000 * sum(range(30))
            client.close()
    assert results["burstwire"] == results["tcp"]


def workers_after_a_restart():
    from distributed import Client, LocalCluster

    options = {"protocol": "burstwire://", "n_workers": 1, "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        (before,) = client.nthreads()
        # A stopped process cannot say goodbye, so its nanny has to kill it.
        os.kill(client.run(os.getpid)[before], signal.SIGSTOP)
        assert client.restart_workers([before], timeout=60) == {before: "OK"}
        return before, list(client.nthreads())


def test_a_restarted_worker_is_gone_when_the_restart_returns(isolated, spawn):
    user = spawn(isolated.command(), env={"BURSTWIRE_PEER_TIMEOUT": "600s"}, patience=110)
    before, after = user.run(workers_after_a_restart)
    assert len(after) == 1
    assert before not in after


def test_the_dask_example(isolated):
    command = isolated.command(sys.executable, ROOT / "examples/dask_cluster.py")
    preload = {"DASK_DISTRIBUTED__WORKER__PRELOAD": repr([str(ROOT / "tests/support/dask_preload.py")])}
    done = subprocess.run(command, env=os.environ | preload, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    assert "burstwire://127.0.0.1" in done.stdout


def test_a_program_that_leaves_its_cluster_open_ends_quietly(isolated):
    program = """if True:
        from distributed import Client, LocalCluster
        cluster = LocalCluster(protocol="burstwire", n_workers=1, processes=False, dashboard_address=None)
        client = Client(cluster)
        print(client.submit(sum, [1, 2]).result())
        # Dask warns if a worker goes while the scheduler has yet to hear that its result was dropped.
        while client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
            pass
    """
    done = subprocess.run(isolated.command(sys.executable, "-c", program), capture_output=True, timeout=110)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"3\n", b"")


def test_the_asyncio_example():
    command = [sys.executable, "-X", "dev", ROOT / "examples/asyncio_service.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stderr
    assert "4000 correct answers" in done.stdout
