"""Follows one forked process: gives its stand-in its status, and ends it with the stand-in or the supervisor.

The keeper adopts what the process leaves behind, so the supervisor finds all of that. Between the two stands a
process that dies when the stand-in's parent does, for programs that ask the kernel to tell them of that.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import ctypes
import os
import select

from . import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _socket import socket
    from typing import Any

PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


def fork_and_keep(connection: socket, request: dict[str, Any], descriptors: list[int]) -> None:
    """Returns only in the new process. Its request then has what `becoming.take_on` needs."""
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
    _prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    folder = request["env"]["GPUMATRIX_INNER"]
    lifeline = os.open(f"{folder}/lifeline", os.O_RDONLY | os.O_NONBLOCK)
    pid_reader, pid_writer = os.pipe()
    request.update(keeper=os.getpid(), connection=connection, received=descriptors)
    if not (parent := os.fork()):
        if not (pid := os.fork()):
            return
        os.write(pid_writer, b"%d" % pid)
        os.closerange(0, 1 << 16)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        os._exit(0)
    for fd in (pid_writer, *descriptors):
        os.close(fd)
    try:
        _Keeper(connection, folder, lifeline, parent, int(os.read(pid_reader, 32))).keep()
    finally:
        os._exit(0)


class _Keeper:
    def __init__(self, connection: socket, folder: str, lifeline: int, parent: int, pid: int) -> None:
        self._folder = folder
        self._connection, self._lifeline, self._parent, self._pid = connection, lifeline, parent, pid
        self._living = {parent, pid}

    def keep(self) -> None:
        wake_up, alarm = os.pipe()
        os.set_blocking(alarm, False)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        watched = [wake_up, self._lifeline, self._connection.fileno()]
        while self._reap():
            ready = select.select(watched, [], [])[0]
            if self._lifeline in ready:
                self._kill_all()
            elif wake_up in ready:
                os.read(wake_up, 4096)
            elif not self._hear():
                watched.pop()

    def _hear(self) -> bool:
        """Says whether the stand-in is still there."""
        try:
            if wire.receive(self._connection)[0] == "go":
                os.kill(self._pid, signal.SIGCONT)
            elif self._parent in self._living:
                os.kill(self._parent, signal.SIGKILL)
        except (OSError, EOFError):
            if self._pid in self._living:  # only SIGKILL gets past a stand-in, and it comes for the whole group
                groups = (os.getpid(), self._pid)
                _kill([self._pid, *(pid for pid in _below(os.getpid()) if _group_of(pid) in groups)])
            return False
        return True

    def _reap(self) -> bool:
        """Says whether any process is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            self._living.discard(pid)
            if pid == self._pid:
                self._tell(-os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status))

    def _tell(self, status: int) -> None:
        try:
            with open(f"{self._folder}/{wire.PROCESSOR_TIME}", "a") as file:
                file.write(f"{sum(os.times()[2:4])}\n")
        except OSError:
            pass  # a full disk must not change the status
        try:
            wire.send(self._connection, status)
        except OSError:
            return

    def _kill_all(self) -> None:
        _kill(_below(os.getpid()))
        select.select([], [], [], 0.01)


def _below(root: int) -> list[int]:
    parents = {int(name): _fields(int(name))[1:2] for name in os.listdir("/proc") if name.isdigit()}
    found = [root]
    for above in found:
        found += [pid for pid, parent in parents.items() if parent == [b"%d" % above]]
    return found[1:]


def _group_of(pid: int) -> int:
    fields = _fields(pid)
    return int(fields[2]) if fields else 0


def _fields(pid: int) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return []


def _kill(pids: list[int]) -> None:
    for pid in pids:
        try:
            os.kill(pid, signal.SIGKILL)
        except OSError:
            continue
