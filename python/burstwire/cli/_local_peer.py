"""The second process of `perf` on one host: how it is started, and what it runs."""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Iterator

from burstwire.cli import _common, _measure
from burstwire.errors import Error


@contextlib.contextmanager
def started(secret: str) -> Iterator[str]:
    """Yields the address of a peer that lives no longer than the block, or than this process."""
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
            address = process.stdout.readline().strip()
            if not address:
                raise _common.Failure(f"the peer process failed to start (exit status {process.wait()})")
            yield address
        finally:
            process.kill()


def _exit_with_parent() -> None:
    os.read(0, 1)  # the parent never writes, so this returns when it is gone
    os._exit(0)


def _main() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        listener = _common.listen("127.0.0.1:0", _measure.PROTOCOL, "burstwire perf", {"transport": "auto"})
    except Error as error:
        sys.exit(f"burstwire perf: error: {error}")
    os.write(1, f"{listener.address}\n".encode())
    while True:
        # The parent sees every failure from its own end, and reports it.
        with contextlib.suppress(Error, _common.Failure), listener.accept() as connection:
            _measure.serve(connection)


if __name__ == "__main__":
    _main()
