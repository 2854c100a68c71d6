"""One of the two processes of a run. Rank 1 prints its address, and rank 0 the results."""

import gc
import json
import os
import sys

from benches.compare import workloads
from benches.compare.libraries import LIBRARIES


def main(library, link, host, address, jobs, seconds):
    leads = address is not None or os.environ.get("OMPI_COMM_WORLD_RANK") == "0"
    channel = LIBRARIES[library](link, host, address, lambda own: print(own, flush=True))
    gc.disable()
    results = []
    for name, size in jobs:
        workload = workloads.WORKLOADS[name](channel, size)
        if leads:
            results.append(workloads.lead(workload, seconds))
        else:
            workloads.follow(workload)
    channel.close()
    if leads:
        print(json.dumps(results))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
