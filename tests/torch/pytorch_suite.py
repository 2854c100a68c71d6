"""Runs PyTorch's own `distributed_test`: `python -m tests.torch.pytorch_suite LIKE SIZE BACKEND...`.

The suite chooses its tests by a backend's name, once, at import. So it is imported as if for `LIKE`, and
the name is swapped afterwards. It prints each backend's outcomes as JSON.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import unittest
from pathlib import Path


def main(like, size, *backends):
    folder = Path(tempfile.mkdtemp())
    for name in ("barrier", "test_dir"):
        (folder / name).mkdir()
    os.environ |= {"BACKEND": like, "WORLD_SIZE": size, "TEMP_DIR": str(folder), "OMP_NUM_THREADS": "1"}
    os.environ |= {"INIT_METHOD": f"file://{folder}/store", "GLOO_SOCKET_IFNAME": "lo"}
    only = os.environ.get("ONLY", "")
    import torch.distributed as dist

    dist.is_mpi_available = lambda: True
    from torch.testing._internal.distributed import distributed_test as suite

    class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            # Forking from this warm process saves each rank its import of torch.
            self._start_processes(multiprocessing.get_context("fork").Process)

    real_init, real_new_group, outcomes = dist.init_process_group, dist.new_group, {}
    for backend in backends:

        def swapped(function, backend=backend):
            return lambda *args, **options: function(
                *args, **options | ({"backend": backend} if options.get("backend") else {})
            )

        dist.init_process_group, dist.new_group = swapped(real_init), swapped(real_new_group)
        outcomes[backend] = {}
        for name in unittest.defaultTestLoader.getTestCaseNames(Case):
            if any(part in name for part in only.split(",")):
                Case(name).run(result := unittest.TestResult())
                problems = result.errors + result.failures
                outcomes[backend][name] = (
                    problems[0][1] if problems else "skipped" if result.skipped else "passed"
                )
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
