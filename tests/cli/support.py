"""Runs the `burstwire` command in processes of its own."""

import contextlib
import os
import subprocess
import sys

DEADLINE = 60
# A background job inherits SIGINT as ignored, and one under nohup SIGHUP.
COMMAND = ["env", "--default-signal=INT,HUP", sys.executable, "-m", "burstwire"]


@contextlib.contextmanager
def started(*args, env=None, prefix=(), **options):
    """The command, running. It is killed when the block ends."""
    environ = {name: value for name, value in os.environ.items() if not name.startswith("BURSTWIRE_")}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    argv = [*prefix, *COMMAND, *map(str, args)]
    with subprocess.Popen(argv, env=environ | (env or {}), bufsize=0, **streams | options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def listening(*args, **options):
    """A command that listens, and its address."""
    with started(*args, **options) as process:
        line = process.stderr.readline().decode()
        assert line.startswith("Listening on "), line + finish(process).stderr
        yield process, line.split()[-1]


def finish(process, input=None):
    """Wait for the end. Whatever the outcome, a traceback is wrong."""
    stdout, stderr = process.communicate(input, timeout=DEADLINE)
    stderr = (stderr or b"").decode()
    assert "Traceback" not in stderr, stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run(*args, input=None, **options):
    if input is not None:
        options["stdin"] = subprocess.PIPE
    with started(*args, **options) as process:
        return finish(process, input)


def assert_succeeded(done):
    __tracebackhide__ = True
    assert done.returncode == 0, done.stderr


def assert_failed(done, status, cause):
    __tracebackhide__ = True
    assert done.returncode == status, done.stderr
    assert cause in done.stderr.splitlines()[-1], done.stderr
