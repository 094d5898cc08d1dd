"""Removes the files that an MPI makes outside a launch's own folders, and leaves there when a job goes wrong."""

from __future__ import annotations

import fcntl
import os
import signal
from contextlib import suppress
from glob import glob
from typing import Sequence


class AbandonedFiles:
    """A file of these kinds is open for as long as it is of use. Its processes may have come and gone unseen."""

    def __init__(self, globs: Sequence[str]) -> None:
        self._globs = globs
        self._before = self._listing()

    def remove(self) -> None:
        """Those that are new, and that nothing has open."""
        for path in self._listing() - self._before:
            _remove_unless_open(path)

    def _listing(self) -> set[str]:
        return {path for pattern in self._globs for path in glob(pattern)}


def _remove_unless_open(path: str) -> None:
    """The kernel grants a lease only on a file that no process has open or mapped, not even one in a container."""
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid == os.geteuid() and status.st_size:  # an empty one is still being made
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # should someone open it now; SIGIO would end us
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            os.unlink(path)
