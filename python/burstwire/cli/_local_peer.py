"""The second process of `perf` on one host: how it is started, and what it runs."""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Iterator

from burstwire.cli import _common, _measure
from burstwire.errors import Error
from burstwire.listener import Listener


@contextlib.contextmanager
def started(secret: str) -> Iterator[list[str]]:
    """Yields a peer's address, and its address for verbs. It outlives neither the block nor this process."""
    with subprocess.Popen(
        # -P keeps the working directory's files from shadowing modules. The parent has shown any warning.
        [sys.executable, "-P", "-W", "ignore", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"BURSTWIRE_SECRET": secret},
        process_group=0,  # Ctrl-C is for the parent
        text=True,
    ) as process:
        try:
            assert process.stdout is not None
            addresses = process.stdout.readline().split()
            if not addresses:
                raise _common.Failure(f"the peer process failed to start (exit status {process.wait()})")
            yield addresses
        finally:
            process.kill()


def _exit_with_parent() -> None:
    os.read(0, 1)  # the parent never writes, so this returns when it is gone
    os._exit(0)


def _listen(transport: str) -> Listener:
    return _common.listen("127.0.0.1:0", _measure.PROTOCOL, "burstwire perf", {"transport": transport})


def _serve(listener: Listener) -> None:
    while True:
        # The parent sees every failure from its own end, and reports it.
        with contextlib.suppress(Error, _common.Failure), listener.accept() as connection:
            _measure.serve(connection)


def _main() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        listener = for_verbs = _listen("auto")
    except Error as error:
        sys.exit(f"burstwire perf: error: {error}")
    # On loopback, "auto" leaves the RDMA device alone. If there is none, the parent finds that out itself.
    with contextlib.suppress(Error):
        for_verbs = _listen("verbs")
        threading.Thread(target=_serve, args=[for_verbs], daemon=True).start()
    os.write(1, f"{listener.address} {for_verbs.address}\n".encode())
    _serve(listener)


if __name__ == "__main__":
    _main()
