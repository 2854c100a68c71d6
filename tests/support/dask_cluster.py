"""A Dask cluster from the command line, spread over network namespaces."""

import contextlib
import os
import signal
import subprocess
import sys

from tests.support.peer import ROOT

PORT = 8786


@contextlib.contextmanager
def cluster(protocol, places, environment):
    """A scheduler in the first place, and a nanny with one worker in each. Gives the scheduler's address."""
    address = f"{protocol}://{places[0].ipv4}:{PORT}"

    def start(place, *arguments):
        process = subprocess.Popen(
            place.command(sys.executable, "-m", "dask", *arguments, "--no-dashboard"),
            cwd=ROOT,
            env=os.environ | {"DASK_LOGGING__DISTRIBUTED": "error"} | environment,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        stack.callback(process.wait)
        stack.callback(os.killpg, process.pid, signal.SIGKILL)

    with contextlib.ExitStack() as stack:
        start(places[0], "scheduler", "--protocol", protocol, "--host", places[0].ipv4, "--port", PORT)
        for place in places:
            start(place, "worker", address, "--nthreads", 1, "--nworkers", 1)
        yield address
