"""A local Dask cluster whose processes talk over burstwire. It needs `burstwire[dask]` and NumPy."""

import sys

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster


def main() -> int:
    matrix = np.random.default_rng(0).integers(100, size=(2000, 2000))
    with (
        LocalCluster(protocol="burstwire://", n_workers=2, dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        rows = [client.scatter(block) for block in np.split(matrix, 8)]
        array = da.concatenate([da.from_delayed(row, (250, 2000), matrix.dtype) for row in rows])
        # Going from rows to columns makes every worker send to every other.
        sums = array.rechunk((2000, 250), method="tasks").sum(axis=0).compute()
        print(f"summed {matrix.nbytes >> 20} MiB on {cluster.scheduler_address}")
    return 0 if np.array_equal(sums, matrix.sum(axis=0)) else 1


if __name__ == "__main__":
    sys.exit(main())
