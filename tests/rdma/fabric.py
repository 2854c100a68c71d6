"""A simulated InfiniBand subnet under a real OpenSM, in a network namespace of its own."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

from tests.support import netns

TOOLS = ("ibsim", "opensm", "saquery", "ibaddr")

# libumad2sim crashes a process that gets a reply after closing its port, where a kernel drops the reply.
# So on a busy machine the fabric must not be kept waiting until a client has asked twice.
_PROMPTLY = ("nice", "-n", "-15")

#: OpenSM runs on "sm". The link to "narrow" has one lane where the others have four.
_TOPOLOGY = """\
Switch 8 "switch"
[1] "sm"[1]
[2] "a"[1]
[3] "b"[1]
[4] "narrow"[1] w=1

Hca 1 "sm"
[1] "switch"[1]

Hca 1 "a"
[1] "switch"[2]

Hca 1 "b"
[1] "switch"[3]

Hca 1 "narrow"
[1] "switch"[4] w=1
"""


def preload():
    """The library that turns libibumad's system calls into messages to ibsim, or None."""
    return next(Path("/usr/lib").glob("*/umad2sim/libumad2sim.so"), None)


class Fabric:
    def __init__(self, namespace, folder, stack):
        self._namespace, self._folder, self._stack = namespace, folder, stack

    def start(self, node, *argv, **options):
        """Start a program as if on that node. It ends with the fabric at the latest."""
        env = os.environ | {"PATH": netns.search_path(), "OSM_TMP_DIR": ".", "OSM_CACHE_DIR": "."}
        simulated = ["env", f"SIM_HOST={node}", f"LD_PRELOAD={preload()}"] if node else []
        command = self._namespace.command("setpriv", "--pdeathsig", "KILL", *simulated, *argv)
        # The preloaded library builds its copy of sysfs in the current folder.
        process = subprocess.Popen(command, cwd=self._folder, env=env, text=True, **options)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def run(self, node, *argv):
        process = self.start(node, *argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        output, errors = process.communicate(timeout=60)
        return subprocess.CompletedProcess(argv, process.returncode, output, errors)

    def start_simulator(self):
        (self._folder / "topology").write_text(_TOPOLOGY)
        # It ends when its input does.
        with open(self._folder / "ibsim.log", "w") as log:
            self.start(
                None, *_PROMPTLY, "ibsim", "-s", "topology", stdin=subprocess.PIPE, stdout=log, stderr=log
            )
        _wait_for("ibsim", lambda: "@sim:ctl" in self._namespace.run("cat", "/proc/self/net/unix"))

    def start_manager(self):
        command = ["opensm", "--config", os.devnull, "--log_file", "opensm.log", "--sweep", "0"]
        command += [
            "--Pconfig",
            "partitions.conf",
        ]  # Without that file, every port is in the default partition.
        self._manager = self.start("sm", *_PROMPTLY, *command, stdout=subprocess.DEVNULL)
        # It answers nothing until its first sweep has brought every port up.
        _wait_for("OpenSM", lambda: "NodeRecord" in self.run("a", "saquery", "-t", "200").stdout)

    def address(self, node):
        """A node's LID and GID."""
        _, gid, _, _, lid, *_ = self.run(node, "ibaddr").stdout.split()
        return int(lid, 16), gid

    @contextlib.contextmanager
    def manager_paused(self):
        self._manager.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._manager.pid, os.WSTOPPED)
        try:
            yield
        finally:
            self._manager.send_signal(signal.SIGCONT)


def _wait_for(what, condition):
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{what} did not come up")
        time.sleep(0.1)


@contextlib.contextmanager
def simulated(folder, managed=True):
    with netns.isolated() as namespace, contextlib.ExitStack() as stack:
        fabric = Fabric(namespace, folder, stack)
        fabric.start_simulator()
        if managed:
            fabric.start_manager()
        yield fabric
