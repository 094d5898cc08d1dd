"""File locks that hold across processes and users. The kernel frees them when their process dies."""

import errno
import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from gpumatrix.errors import Unavailable

_SIGNATURE = re.compile(rb".* \(pid \d+, user .*\) *|nox *", re.DOTALL)


def whoami(doing: str) -> str:
    return f"{doing} (pid {os.getpid()}, user {os.environ.get('USER') or os.getuid()})"


class Lock:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._fd = _open_for_all(path)

    def take(self, alone: bool = True, holder: str | None = None) -> bool:
        """Takes the lock if it is free, and never waits."""
        try:
            self._flock((fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        if holder:
            self.sign(holder)
        return True

    def sign(self, holder: str) -> None:
        """Writes the holder's name into the lock file, which also marks the time of the last use."""
        with suppress(OSError):
            os.pwrite(self._fd, os.fsencode(holder[:250]).ljust(256), 0)

    def holder(self) -> str:
        return os.pread(self._fd, 256, 0).decode(errors="replace").strip() or "another run"

    def wait(self, alone: bool = True) -> None:
        self._flock(fcntl.LOCK_EX if alone else fcntl.LOCK_SH)

    def release(self) -> None:
        self._flock(fcntl.LOCK_UN)

    def close(self) -> None:
        os.close(self._fd)

    def _flock(self, operation: int) -> None:
        try:
            fcntl.flock(self._fd, operation)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            raise Unavailable(
                f"the file system of {self.path.parent} has no file locks; have it mounted with them (for Lustre, "
                "-o flock), or move the cache and the results with GPUMATRIX_CACHE and --out"
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _open_for_all(path: Path) -> int:
    # In a sticky folder the kernel refuses O_CREAT on another user's file, so create and open are two calls.
    try:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:
        try:
            return os.open(path, os.O_RDWR | os.O_NOFOLLOW)
        except PermissionError:
            return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    os.fchmod(fd, 0o666)
    return fd


def entry_lock(entry: Path) -> Lock:
    """Opens the lock of a cache entry. It lies beside the entry, so that it outlives the entry's removal."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    return Lock(entry.with_name(f"{entry.name}.lock"))


def is_entry(folder: Path) -> bool:
    """Whether gpumatrix made this folder of the cache: it is no link, and the lock beside it has our signature."""
    lock = folder.with_name(f"{folder.name}.lock")
    if folder.is_symlink() or not folder.is_dir() or lock.is_symlink() or not lock.is_file():
        return False
    with suppress(OSError), lock.open("rb") as file:
        return _SIGNATURE.fullmatch(file.read(257)) is not None
    return False


@contextmanager
def using(entry: Path) -> Iterator[Path]:
    """Makes a folder of the cache, and keeps `clean` from removing it during the block."""
    with entry_lock(entry) as lock:
        lock.wait(alone=False)
        lock.sign(whoami("a run"))
        entry.mkdir(exist_ok=True)
        yield entry


@contextmanager
def installing(entry: Path) -> Iterator[Lock]:
    """Uses a folder of the cache, and yields the lock that whoever fills it must take."""
    with entry_lock(entry.with_name(f"{entry.name}.install")) as lock, using(entry):
        yield lock
