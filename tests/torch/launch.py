"""Programs that use torch, each in a network namespace and with none of burstwire's variables."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile

from tests.support.peer import ROOT

#: Seconds after which a launch counts as a hang.
PATIENCE = 600


@contextlib.contextmanager
def started(namespace, *args, **variables):
    """Yields a function that waits for `python *args` to succeed, and returns its stdout and stderr."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("BURSTWIRE_")}
    env |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": namespace.device, **variables}
    argv = namespace.command(sys.executable, *args)
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = subprocess.Popen(argv, cwd=ROOT, env=env, stdout=out, stderr=err, start_new_session=True)

        def finish():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(PATIENCE)
            out.seek(0)
            err.seek(0)
            output, errors = out.read(), err.read()
            assert process.returncode == 0, f"exit code {process.returncode}\n{output}\n{errors}"
            return output, errors

        try:
            yield finish
        finally:
            if process.poll() is None:
                # Unlike SIGKILL, this lets torchrun end its workers, which have sessions of their own.
                os.killpg(process.pid, signal.SIGTERM)
                process.wait()


def run(namespace, *args, **variables):
    with started(namespace, *args, **variables) as finish:
        return finish()
