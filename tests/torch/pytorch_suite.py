"""Runs PyTorch's own `distributed_test`: `python -m tests.torch.pytorch_suite LIKE SIZE BACKEND...`.

The suite chooses its tests by a backend's name, once, at import. So it is imported as if for `LIKE`, and
the name is swapped afterwards. Each backend runs the tests that those before it did not pass, and the
outcomes are printed as JSON. `ONLY=a,b` keeps the tests whose names contain one of these.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import unittest
from pathlib import Path


def main(folder, like, size, *backends):
    for name in ("barrier", "test_dir"):
        (folder / name).mkdir()
    os.environ |= {"BACKEND": like, "WORLD_SIZE": size, "TEMP_DIR": str(folder), "OMP_NUM_THREADS": "1"}
    os.environ |= {"INIT_METHOD": f"file://{folder}/store", "GLOO_SOCKET_IFNAME": "lo"}
    import torch.distributed as dist

    dist.is_mpi_available = lambda: True
    from torch.testing._internal.distributed import distributed_test as suite

    class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            # Forking from this warm process saves each rank its import of torch.
            self._start_processes(multiprocessing.get_context("fork").Process)

    def run(name, backend):
        # The other tests branch on the name, and know only torch's own.
        suite.BACKEND = backend if name == "test_get_backend" else like
        # These give the ranks a second or two to meet, which a busy machine can miss.
        for _ in range(3 if "barrier_timeout" in name or "monitored_barrier" in name else 1):
            (folder / "store").unlink(missing_ok=True)
            Case(name).run(result := unittest.TestResult())
            if result.wasSuccessful():
                return "skipped" if result.skipped else "passed"
        return (result.errors + result.failures)[0][1]

    only = os.environ.get("ONLY", "").split(",")
    names = [name for name in unittest.TestLoader().getTestCaseNames(Case) if any(p in name for p in only)]
    real_init, real_new_group, outcomes = dist.init_process_group, dist.new_group, {}
    for backend in backends:

        def swapped(function, backend=backend):
            return lambda *args, **options: function(
                *args, **options | ({"backend": backend} if options.get("backend") else {})
            )

        dist.init_process_group, dist.new_group = swapped(real_init), swapped(real_new_group)
        outcomes[backend] = {name: run(name, backend) for name in names}
        names = [name for name in names if outcomes[backend][name] != "passed"]
    print(json.dumps(outcomes))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), *sys.argv[1:])
