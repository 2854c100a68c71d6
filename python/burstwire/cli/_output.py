"""Where `recv` writes. A file appears under its name whole or not at all."""

import contextlib
import os
import stat
from typing import Self

from burstwire.cli._common import Failure
from burstwire.cli._transfer import file_errors


class Output:
    """Opens on entry, so that a bad path shows before anybody connects. Leaving without `commit` discards."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._action = f"write {'standard output' if path == '-' else path}"
        self._partial: str | None = None

    def __enter__(self) -> Self:
        with file_errors(self._action):
            self._fd = self._open()
        return self

    def __exit__(self, *_: object) -> None:
        if self._partial is not None:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._partial)
        with contextlib.suppress(OSError):  # `commit` has reported any error that matters
            os.close(self._fd)

    def write(self, data: memoryview) -> None:
        with file_errors(self._action):
            while data:
                data = data[os.write(self._fd, data) :]

    def commit(self) -> None:
        if self._partial is not None:
            with file_errors(self._action):
                # Without this, a crash could leave the name on data that never reached the disk.
                os.fsync(self._fd)
                os.replace(self._partial, self._path)
            self._partial = None

    def _open(self) -> int:
        if self._path in ("-", "/dev/stdout"):
            return os.dup(1)
        if not os.path.basename(self._path) or os.path.isdir(self._path):
            raise Failure(f"-o takes the name of a file, and {self._path!r} is not one")
        mode = 0o666
        with contextlib.suppress(FileNotFoundError):
            mode = os.stat(self._path).st_mode
            if not stat.S_ISREG(mode):  # renaming over /dev/null or a FIFO would destroy it
                return os.open(self._path, os.O_WRONLY)
            if not os.access(self._path, os.W_OK):
                raise Failure(f"cannot {self._action}: it exists and is read-only")
        self._path = os.path.realpath(self._path)
        directory, name = os.path.split(self._path)
        partial = os.path.join(directory, f".{name[:50]}.{os.urandom(4).hex()}.part")
        fd = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o777)
        self._partial = partial
        if stat.S_ISREG(mode):  # the umask applies to a new file, not to one that is replaced
            with contextlib.suppress(OSError):
                os.fchmod(fd, mode & 0o777)
        return fd
