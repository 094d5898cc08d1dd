"""File locks that hold across processes and users. The kernel frees them when their process dies."""

import fcntl
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from gpumatrix.errors import Unavailable

TICKET_SECONDS = 5


def whoami(doing: str) -> str:
    return f"{doing} (pid {os.getpid()}, user {os.environ.get('USER') or os.getuid()})"


class Lock:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._fd = _open_for_all(path)

    def take(self, alone: bool = True, holder: str | None = None) -> bool:
        """Never waits."""
        try:
            fcntl.flock(self._fd, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        if holder:
            self.sign(holder)
        return True

    def sign(self, holder: str) -> None:
        """Also marks the time of the last use."""
        with suppress(OSError):
            os.pwrite(self._fd, os.fsencode(holder[:250]).ljust(256), 0)

    def holder(self) -> str:
        return os.pread(self._fd, 256, 0).decode(errors="replace").strip() or "another run"

    def wait(self, alone: bool = True) -> None:
        fcntl.flock(self._fd, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)

    def release(self) -> None:
        fcntl.flock(self._fd, fcntl.LOCK_UN)

    def close(self) -> None:
        os.close(self._fd)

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
    """Guards an entry of the cache. It lies beside the entry, so that it outlives the entry's removal."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    return Lock(entry.with_name(f"{entry.name}.lock"))


@contextmanager
def using(entry: Path) -> Iterator[Path]:
    """A folder of the cache, which `clean` leaves alone meanwhile."""
    with entry_lock(entry) as lock:
        lock.wait(alone=False)
        lock.sign(whoami("a run"))
        entry.mkdir(exist_ok=True)
        yield entry


class GpuLocks:
    """One lock for each GPU, and a queue of the runs that wait for some."""

    def __init__(self, folder: Path, uuids: Iterable[str]) -> None:
        self.folder = folder
        self._ticket: Path | None = None
        try:
            with suppress(FileExistsError):
                folder.mkdir(parents=True)
                folder.chmod(0o1777)
            self.locks = {uuid: Lock(folder / f"{uuid}.lock") for uuid in uuids}
            for uuid in self.locks:
                Lock(self.busy_file(uuid)).close()
        except OSError as error:
            raise Unavailable(
                f"cannot lock GPUs in {folder}: {error.strerror}; set GPUMATRIX_LOCKS to a folder open to all users"
            ) from None

    def busy_file(self, uuid: str) -> Path:
        """The supervisor holds this one, for as long as any rank lives."""
        return self.folder / f"{uuid}.busy"

    def queue(self, uuids: Iterable[str], who: str) -> None:
        """Joins the queue, or renews our place: the ticket of a killed or suspended run expires."""
        self._ticket = self._ticket or self.folder / f"waiting-{time.time_ns()}-{os.urandom(4).hex()}"
        with Lock(self._ticket):
            self._ticket.write_text(f"{who}\n{' '.join(uuids)}", errors="replace")

    def leave_queue(self) -> None:
        if self._ticket:
            self._ticket.unlink(missing_ok=True)
        self._ticket = None

    def promised(self) -> dict[str, str]:
        """The GPUs for which another run has waited longer than we have, with who that is."""
        found: dict[str, str] = {}
        for ticket in sorted(self.folder.glob("waiting-*")):
            if self._ticket and ticket >= self._ticket:
                break
            with suppress(OSError):
                if time.time() - ticket.stat().st_mtime > TICKET_SECONDS:
                    ticket.unlink()
                who, _, uuids = ticket.read_text(errors="replace").partition("\n")
                found = dict.fromkeys(uuids.split() if who else self.locks, who or "another run") | found
        return found

    def close(self) -> None:
        self.leave_queue()
        for lock in self.locks.values():
            lock.close()
