"""Finds and ends the processes below this one, and no others.

A warm process really descends from a server. Once it is adopted, it is found in its stand-in's place.
"""

from __future__ import annotations

import os
import re
import signal
import time
from contextlib import contextmanager, suppress
from typing import Callable, Container, Iterable, Iterator

PR_SET_CHILD_SUBREAPER = 36
GRACE_SECONDS = 3  # for a process to clean up
_stand_ins: dict[int, int] = {}  # by the pid of a warm process
_keepers: dict[int, int] = {}  # likewise


def adopt(fork: int, stand_in: int, keeper: int) -> None:
    _stand_ins[fork], _keepers[fork] = stand_in, keeper


def fork_behind(pid: int) -> int:
    """The warm process for which this one stands in, or else itself."""
    return next((fork for fork, stand_in in _stand_ins.items() if stand_in == pid), pid)


def adopt_orphans() -> None:
    """Daemons and the ranks of a dead mpirun then stay our descendants."""
    import ctypes

    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


@contextmanager
def bound_to(count: int | None) -> Iterator[None]:
    """Binds the processes that the block starts to so many processors. Jobs that run side by side seldom share them."""
    if count is None:
        yield
        return
    allowed = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {allowed[(os.getpid() + step) % len(allowed)] for step in range(count)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def parents(earlier: dict[int, int] | None = None) -> dict[int, int]:
    """The parent of every process. Those in an `earlier` answer are not asked again."""
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    found = {pid: earlier[pid] if earlier and pid in earlier and pid not in _stand_ins else parent(pid) for pid in pids}
    for fork in _stand_ins.keys() & found.keys():
        found[_stand_ins[fork]] = 0  # it ends by itself, and would pass on a signal that the fork has had already
    return found


def descendants(root: int, spare: Iterable[int] = (), known: dict[int, int] | None = None) -> list[int]:
    """The processes below `root`, parents before their children. `known` is from `parents`."""
    children: dict[int, list[int]] = {}
    for pid, above in (known or parents()).items():
        if pid not in spare:
            children.setdefault(above, []).append(pid)
    found = children.pop(root, [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def send(pids: Iterable[int], *signals: int) -> None:
    for pid in pids:
        for number in signals:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)


def reap(on_exit: Callable[[int, int], object] = lambda pid, status: None) -> bool:
    """Collects the children that have ended; says whether any is left."""
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return _has_forks()
        if not pid:
            _has_forks()
            return True
        on_exit(pid, -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status))


def _has_forks() -> bool:
    """Forgets the warm processes that have ended with all that they had started, and says whether others are left."""
    for fork in [fork for fork, keeper in _keepers.items() if has_ended(keeper) and has_ended(fork)]:
        del _stand_ins[fork], _keepers[fork]
    return bool(_keepers)


def read(pid: int | str, name: str) -> str:
    """A file of the process in /proc; empty once it is gone."""
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return os.fsdecode(file.read())
    return ""


def program(pid: int) -> str | None:
    """The name of a process's program, or None once it has ended."""
    with suppress(OSError):
        return os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    return None


def parent(pid: int) -> int:
    """The parent's pid, or 0 once the process is gone."""
    if not (fields := read(pid, "stat").rpartition(")")[2].split()):
        return 0
    if pid in _stand_ins:
        return parent(_stand_ins[pid]) or os.getpid()
    is_orphan = int(fields[1]) in _keepers.values() and program(pid) and not _is_between(pid)
    return os.getpid() if is_orphan else int(fields[1])


def _is_between(pid: int) -> bool:
    """Whether this is the process between a keeper and its warm process."""
    return any(read(fork, "stat").rpartition(")")[2].split()[1:2] == [str(pid)] for fork in _stand_ins)


def has_ended(pid: int) -> bool:
    """A process whose main thread has ended looks like a zombie too."""
    fields = read(pid, "stat").rpartition(")")[2].split()
    return not fields or (fields[0] in "ZX" and len(threads(pid)) <= 1)


def status_of_zombie(pid: int) -> int | None:
    """Its exit status, or a signal as a negative number. None once it has been waited for."""
    fields = read(pid, "stat").rpartition(")")[2].split()
    if len(fields) < 50 or not (status := int(fields[49])):  # also where we may not know it
        return None
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def is_stopped(pid: int) -> bool:
    return read(pid, "stat").rpartition(")")[2].startswith(" T")


@contextmanager
def kept_running(pids: Iterable[int]) -> Iterator[None]:
    """Continues those that the block has left stopped. gdb can detach while a SIGSTOP of its own is still pending."""
    running = [pid for pid in pids if not is_stopped(pid)]
    try:
        yield
    finally:
        send([pid for pid in running if _is_about_to_stop(pid) or is_stopped(pid)], signal.SIGCONT)


def _is_about_to_stop(pid: int) -> bool:
    statuses = "".join(read(pid, f"task/{thread}/status") for thread in threads(pid))
    pending = re.findall(r"^(?:Sig|Shd)Pnd:\s*(\w+)", statuses, re.MULTILINE)
    return any(int(mask, 16) >> (signal.SIGSTOP - 1) & 1 for mask in pending)


def threads(pid: int) -> list[int]:
    with suppress(OSError):
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    return []


def variables(pid: int) -> dict[str, str]:
    """The variables that a process was started with."""
    entries = (entry.partition("=") for entry in read(pid, "environ").split("\0"))
    return {name: value for name, _, value in entries}


def end_descendants(
    any_left: Callable[[], bool],
    wait: Callable[[float], object],
    grace: float = GRACE_SECONDS,
    launchers: Container[str | None] = (),
) -> bool:
    """SIGTERM, a short wait, then SIGKILL until none is left. False if some process outlives even that.

    The programs in `launchers` are stopped instead, or they would kill their ranks before the wait is over.
    """
    if not any_left():
        return True
    start = time.monotonic()
    everyone = descendants(os.getpid())
    stopped = [pid for pid in everyone if program(pid) in launchers]
    send(stopped, signal.SIGSTOP)
    # Parents first, or a rank's wrapper could see its rank die of our signal before it has that signal itself.
    send([pid for pid in everyone if pid not in stopped], signal.SIGTERM, signal.SIGCONT)
    while any_left():
        waited = time.monotonic() - start
        if waited > grace + 30:
            return False
        everyone = descendants(os.getpid())
        if waited > grace or not any(program(pid) for pid in everyone if pid not in stopped):
            send(everyone, signal.SIGKILL)
        wait(0.02)
    return True
