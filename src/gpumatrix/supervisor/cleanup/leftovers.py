"""Removes what a job that went wrong leaves outside its own folders: shared memory, and the files of its MPI."""

from __future__ import annotations

import fcntl
import os
import re
import signal
from contextlib import suppress
from glob import glob
from stat import S_IWUSR
from typing import Iterable, Sequence

from .. import processes

FOLDER = "/dev/shm"
LOOKS = 4  # at a new file, before it counts as someone else's


class SharedMemory:
    """A job's files in /dev/shm.

    The kernel does not say who made a file. It is ours if it is new, we may write it, and nobody else uses it.
    """

    def __init__(self) -> None:
        self._known = _listing()
        self._new: dict[int, int] = {}  # how often we have looked for its users, by inode
        self._ours: set[int] = set()

    def notice(self) -> None:
        """Looks for new files of our processes. Call it often while they live."""
        listing = _listing()
        self._new.update(dict.fromkeys(listing.keys() - self._known.keys(), 0))
        self._known = listing
        self._new = {inode: looks + 1 for inode, looks in self._new.items() if looks < LOOKS and inode in listing}
        if self._new:
            ours = processes.descendants(os.getpid())
            if used := _used_by(ours, writing=True) & self._new.keys():
                self._ours |= used - _used_by(processes.parents().keys() - set(ours))
                self._new = {inode: looks for inode, looks in self._new.items() if inode not in used}

    def remove(self) -> None:
        """Removes our processes' files. Call it when they are gone."""
        left = {inode: name for inode, name in _listing().items() if inode in self._ours}
        for inode in left.keys() - _used_by(processes.parents()) if left else ():
            with suppress(OSError):
                os.unlink(os.path.join(FOLDER, left[inode]))


def _listing() -> dict[int, str]:
    """The names of the files, by inode, because a semaphore is mapped under another name."""
    with suppress(OSError), os.scandir(FOLDER) as entries:
        return {entry.inode(): entry.name for entry in entries if entry.is_file(follow_symlinks=False)}
    return {}


def _used_by(pids: Iterable[int], writing: bool = False) -> set[int]:
    """The inodes of the files in /dev/shm that these processes have mapped or opened."""
    inodes: set[int] = set()
    mapping = re.compile(rf" {'rw.s' if writing else '....'} \S+ \S+ (\d+) +{FOLDER}/")
    for pid in pids:
        inodes.update(map(int, mapping.findall(processes.read(pid, "maps"))))
        with suppress(OSError):
            for name in os.listdir(f"/proc/{pid}/fd"):
                link = f"/proc/{pid}/fd/{name}"
                with suppress(OSError):
                    if os.readlink(link).startswith(f"{FOLDER}/") and (not writing or os.lstat(link).st_mode & S_IWUSR):
                        inodes.add(os.stat(link).st_ino)
    return inodes


class AbandonedFiles:
    """MPI's files, which are open for as long as they are of use. Their processes may have come and gone unseen."""

    def __init__(self, globs: Sequence[str]) -> None:
        self._globs = globs
        self._before = self._listing()

    def remove(self) -> None:
        """Removes the files that are new, and that nothing has open."""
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
