"""A job's temporary folders, and the removal of what it leaves outside them: shared memory, and its MPI's files.

The folders' names say whose they are, so that another process can remove them.
"""

from __future__ import annotations

import fcntl
import glob
import os
import re
import shutil
import signal
import tempfile
from contextlib import ExitStack, suppress
from stat import S_IWUSR
from typing import Iterable, Sequence

from . import processes
from .protocol import Job, shares_of

PARENTS = ("/tmp", "/var/tmp", "/dev/shm")  # an image's /tmp may be root's alone
LABEL = "GPUMATRIX_AGENT"  # this variable marks an agent, and all that it starts
_SHARED_MEMORY = "/dev/shm"
LOOKS = 4  # at a new file, before it counts as someone else's


def of_agent(label: str) -> str:
    """How the names of an agent's supervisors' folders start."""
    return f"gm-{label}-"


def of_job(job: Job, supervisor_pid: int) -> str:
    """How the names of the job's folders start."""
    own_part = job["placement"]["token"] if shares_of(job) else f"{supervisor_pid}-"
    return of_agent(os.environ[LABEL]) + own_part


def make(cleanup: ExitStack, job: Job, suffix: str, *parents: str) -> str:
    """Makes a folder in the first parent that allows it. Its path is short, as sockets need."""
    name = of_job(job, os.getpid())
    parent = next((each for each in parents if os.access(each, os.W_OK)), None)
    if shares_of(job):  # it must have the same path on every node
        return make_at(cleanup, os.path.join(parent or parents[-1], name + suffix))
    folder = tempfile.mkdtemp(prefix=name, dir=parent)
    cleanup.callback(_remove, folder)
    return folder


def make_for_agent(cleanup: ExitStack) -> str:
    parent = next((each for each in PARENTS if os.access(each, os.W_OK)), None)
    folder = tempfile.mkdtemp(prefix=of_agent(os.environ[LABEL]), dir=parent)
    cleanup.callback(_remove, folder)
    return folder


def make_at(cleanup: ExitStack, folder: str) -> str:
    os.mkdir(folder, 0o700)
    cleanup.callback(_remove, folder)
    return folder


def remove_all(name: str) -> None:
    """Removes the temporary folders whose names start with `name`."""
    for parent in PARENTS:
        for folder in glob.glob(f"{parent}/{name}*"):
            _remove(folder)


def _remove(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for parent, folders, _ in os.walk(folder):  # what is left lies in folders that a test has made read-only
        for path in (parent, *(os.path.join(parent, name) for name in folders)):
            with suppress(OSError):
                if not os.path.islink(path):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)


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
                os.unlink(os.path.join(_SHARED_MEMORY, left[inode]))


def _listing() -> dict[int, str]:
    """The names of the files, by inode, because a semaphore is mapped under another name."""
    with suppress(OSError), os.scandir(_SHARED_MEMORY) as entries:
        return {entry.inode(): entry.name for entry in entries if entry.is_file(follow_symlinks=False)}
    return {}


def _used_by(pids: Iterable[int], writing: bool = False) -> set[int]:
    """The inodes of the files in /dev/shm that these processes have mapped or opened."""
    inodes: set[int] = set()
    mapping = re.compile(rf" {'rw.s' if writing else '....'} \S+ \S+ (\d+) +{_SHARED_MEMORY}/")
    for pid in pids:
        inodes.update(map(int, mapping.findall(processes.read(pid, "maps"))))
        with suppress(OSError):
            for name in os.listdir(f"/proc/{pid}/fd"):
                link = f"/proc/{pid}/fd/{name}"
                with suppress(OSError):
                    if os.readlink(link).startswith(f"{_SHARED_MEMORY}/") and (
                        not writing or os.lstat(link).st_mode & S_IWUSR
                    ):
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
        return {path for pattern in self._globs for path in glob.glob(pattern)}


class OpenMpFiles:
    """LLVM's OpenMP notes each process in a file, also each fork of warm start. Only a clean exit removes that."""

    def __init__(self) -> None:
        self._before = self._listing()

    def remove(self) -> None:
        """Removes the files that are new, and whose processes are gone."""
        for path in self._listing() - self._before:
            pid = path.split("_")[-2]
            if pid.isdigit() and processes.has_ended(int(pid)):
                with suppress(OSError):
                    os.unlink(path)

    def _listing(self) -> set[str]:
        return set(glob.glob(f"{_SHARED_MEMORY}/__KMP_REGISTERED_LIB_*_{os.getuid()}"))


def _remove_unless_open(path: str) -> None:
    """The kernel grants a lease only on a file that no process has open or mapped, not even one in a container."""
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid == os.geteuid() and status.st_size:  # an empty one is still being made
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # should someone open it now; SIGIO would end us
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            os.unlink(path)
