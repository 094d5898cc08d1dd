"""Tells, by inotify, when other programs read some files, and when they write them."""

import os
import select
import stat
import struct
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

_IN_ACCESS, _IN_MODIFY, _IN_CLOSE_NOWRITE, _IN_Q_OVERFLOW = 0x1, 0x2, 0x10, 0x4000
_READ = _IN_ACCESS | _IN_CLOSE_NOWRITE  # only the second tells of a file that is mapped, or empty
_EVENT = struct.Struct("iIII")  # no name follows, since only files are watched
_PAUSE = 0.002  # seconds in which the kernel merges the events of a busy file

_open_watches: list["FileWatch"] = []


@dataclass
class Uses:
    """What was done to one file, in Unix time."""

    reads: set[float] = field(default_factory=set)  # those before its first write
    later_reads: set[float] = field(default_factory=set)
    is_written: bool = False


class FileWatch:
    """Follows the files that have these paths now, also if they are renamed, and not those that take their place.

    It sees only what is done on this host, and no mere look at a file's status.
    """

    def __init__(self, paths: Iterable[str]) -> None:
        import ctypes  # late: few runs need it, and every command imports this module

        self._libc = ctypes.CDLL(None)
        self._fd: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._uses: dict[int, Uses] = {}  # by the kernel's number for the watch
        self._by_path: dict[str, int] = {}
        self._by_inode: dict[tuple[int, int], int] = {}
        self._lock = threading.Lock()
        for path in paths:
            with suppress(OSError):
                self._add(path)
        self._wake_up = os.eventfd(0, os.EFD_CLOEXEC)
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()
        _open_watches.append(self)

    def uses_of(self, path: str) -> Uses | None:
        """Returns None where that is not known: for a link or a folder, and past one of inotify's limits."""
        with self._lock:
            self._take_events()
            uses = self._uses.get(self._by_path.get(path, -1))
            return uses and Uses(set(uses.reads), set(uses.later_reads), uses.is_written)

    def close(self) -> None:
        _open_watches.remove(self)
        os.eventfd_write(self._wake_up, 1)
        self._thread.join()
        os.close(self._wake_up)
        if self._fd >= 0:
            os.close(self._fd)

    def _add(self, path: str) -> None:
        status = os.lstat(path)
        if not stat.S_ISREG(status.st_mode):
            return
        if (number := self._libc.inotify_add_watch(self._fd, os.fsencode(path), _READ | _IN_MODIFY)) >= 0:
            self._by_path[path] = self._by_inode[status.st_dev, status.st_ino] = number
            self._uses[number] = Uses()

    def _follow(self) -> None:
        poll = select.poll()
        poll.register(self._wake_up, select.POLLIN)
        if self._fd >= 0:
            poll.register(self._fd, select.POLLIN)
        while self._wake_up not in dict(poll.poll()):
            with self._lock:
                self._take_events()
            time.sleep(_PAUSE)

    def _take_events(self, read_by_us: int | None = None) -> None:
        with suppress(OSError):  # until there are no more
            while events := os.read(self._fd, 1 << 20):
                now = time.time()
                for number, mask, _, _ in _EVENT.iter_unpack(events):
                    if mask & _IN_Q_OVERFLOW:
                        self._uses = {each: uses for each, uses in self._uses.items() if uses.reads or uses.is_written}
                    elif uses := self._uses.get(number):
                        uses.is_written |= bool(mask & _IN_MODIFY)
                        if mask & _READ and number != read_by_us:
                            (uses.later_reads if uses.is_written else uses.reads).add(now)

    @contextmanager
    def _overlooking(self, inode: tuple[int, int]) -> Iterator[None]:
        if (number := self._by_inode.get(inode)) is None:
            yield
            return
        with self._lock:
            self._take_events()
            try:
                yield
            finally:
                self._take_events(read_by_us=number)


def time_after_uses() -> float:
    """Returns a Unix time that is later than that of every use so far. A use gets its time only when it is noticed."""
    for watch in list(_open_watches):
        with watch._lock:
            watch._take_events()
    return time.time()


@contextmanager
def own_read(path: str | os.PathLike[str]) -> Iterator[None]:
    """Keeps what gpumatrix itself reads of the file, in this block, from counting as a use."""
    if not _open_watches:
        yield
        return
    status = os.stat(path)
    with _open_watches[-1]._overlooking((status.st_dev, status.st_ino)):
        yield
