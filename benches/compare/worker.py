"""One of the two processes of a run. Rank 1 prints its address, and rank 0 the results."""

import gc
import json
import os
import sys

from benches.compare import workloads
from benches.compare.libraries import LIBRARIES
from benches.compare.libraries.channel import End
from benches.compare.rows import Job


def main(library, same_host, one_core, host, address, jobs, seconds, connections):
    if one_core:
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    leads = address is not None or os.environ.get("OMPI_COMM_WORLD_RANK") == "0"
    gc.disable()
    end = End(same_host, host, address, lambda own: print(own, flush=True), connections)
    channel = LIBRARIES[library].open(end)
    results = []
    for job in map(Job._make, jobs):
        channel.prepare(job.size)
        workload = workloads.WORKLOADS[job.workload](channel, job.size)
        if leads:
            length = seconds * job.effort
            count = job.pace and max(1, round(job.pace * length))
            results.append(workloads.lead(workload, length, connections if workload.opens else count))
        else:
            workloads.follow(workload)
    channel.close()
    if leads:
        print(json.dumps(results))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
