"""Stands between Hydra and one rank, and says what Hydra does not: which rank aborted, or left without MPI_Finalize.

Hydra would answer such an end by killing every rank at once, often without a word and with status 0. So the rank gets
a process group of its own, and its line to Hydra (PMI) leads through this process, which ends the job in its stead.

Run as a script, once for each rank. Its arguments are a folder that all ranks share, the launcher's log, and a command.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import re
import select
import signal
import socket
import struct
import sys
import threading
import time
from contextlib import suppress

PR_SET_PDEATHSIG = 1
GRACE_SECONDS = 1  # for the other ranks to report, before the job ends for this one's fault
STOP_SECONDS = 5  # for a process to stop
ENDING = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_CREDENTIALS = struct.Struct("3i")
_ABORT = re.compile(rb"cmd=abort[ ;](?:exitcode=(-?\d+))?")
_NO_LINE = "gpumatrix: mpirun gave its ranks no PMI_FD: it is not MPICH's, or `mpirun-args` has -pmi-port"


class Brake:
    """Holds a rank back at each of its PMI messages.

    From version 4.1 on MPI_Abort returns, and its test could go on to pass before anyone has heard of the abort.

    So the kernel stops the process as part of each write to the line, and it goes on once the message has been read.
    """

    def __init__(self, line: socket.socket) -> None:
        self._line = line
        self._pid: int | None = None

    def fit(self, pid: int) -> None:
        if re.search(r"TracerPid:\s*0\b", _status(pid)):  # a debugger would report each stop
            self._pid = pid
            fcntl.fcntl(self._line, fcntl.F_SETOWN, pid)
            fcntl.fcntl(self._line, fcntl.F_SETSIG, signal.SIGSTOP)
            fcntl.fcntl(self._line, fcntl.F_SETFL, os.O_ASYNC)

    def release(self, writer: int, for_good: bool) -> None:
        """The message may arrive before the stop, which would then last."""
        if writer != self._pid:
            return
        deadline = time.monotonic() + STOP_SECONDS
        while re.search(r"State:\s*[RSD]", _status(writer)) and time.monotonic() < deadline:
            time.sleep(0.0002)
        if for_good or time.monotonic() >= deadline:
            self._pid = None
            fcntl.fcntl(self._line, fcntl.F_SETFL, 0)
        _send(writer, signal.SIGCONT)


class PmiRelay:
    """Relays one rank's PMI line, and ends the job where that rank aborts or leaves without MPI_Finalize."""

    def __init__(self, folder: str, log: int, hydra: socket.socket, line: socket.socket) -> None:
        self._folder, self._log, self._hydra, self._line = folder, log, hydra, line
        self._rank = os.environ["PMI_RANK"]
        self._brake = Brake(line)
        self._has_joined = self._has_finalized = False
        line.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)

    def run(self) -> None:
        with suppress(OSError):
            while self._relay_one():
                pass
        self._line.shutdown(socket.SHUT_RDWR)

    def _relay_one(self) -> bool:
        readable, _, _ = select.select([self._line, self._hydra], [], [])
        if self._hydra in readable:
            answer = self._hydra.recv(1 << 16)
            self._line.sendall(answer)
            return bool(answer)
        message, senders, _, _ = self._line.recvmsg(1 << 16, socket.CMSG_SPACE(_CREDENTIALS.size))
        if message:
            writer, _, _ = _CREDENTIALS.unpack(senders[0][2])
            self._hear(message, writer)
            self._hydra.sendall(message)
        return bool(message)

    def _hear(self, message: bytes, writer: int) -> None:
        if abort := _ABORT.search(message, 0, 40):
            self._say(f"Abort({int(abort[1] or 1)}) on node {self._rank}")
            _send(writer, signal.SIGKILL)
            return
        self._has_finalized |= b"cmd=finalize" in message[:20]
        self._brake.release(writer, for_good=self._has_finalized)
        if not self._has_joined:
            self._has_joined = True
            self._brake.fit(writer)
            self._leave_mark("joined")
            if (absent := self._read_mark("absent")) is not None:
                self._end_for(absent)

    def leave(self) -> None:
        """A rank that never joins is at fault only where another does, earlier or later."""
        if not self._has_joined:
            self._leave_mark("absent")
        if not self._has_finalized and self._read_mark("joined") is not None:
            self._end_for(self._rank)

    def end_job(self, status: int) -> None:
        """Ends the job in the only way in which Hydra blames none of the processes that it kills."""
        with suppress(OSError):
            self._hydra.sendall(f"cmd=abort exitcode={status}\n".encode())
            time.sleep(10)  # Hydra kills this process too

    def _end_for(self, rank: str) -> None:
        self._say(f"rank {rank} has ended without MPI_Finalize")
        time.sleep(GRACE_SECONDS)
        self.end_job(1)

    def _say(self, text: str) -> None:
        os.write(self._log, f"gpumatrix: {text}\n".encode())

    def _leave_mark(self, name: str) -> None:
        with suppress(FileExistsError):
            os.symlink(self._rank, f"{self._folder}/{name}")

    def _read_mark(self, name: str) -> str | None:
        """The first rank that has left this mark."""
        with suppress(FileNotFoundError):
            return os.readlink(f"{self._folder}/{name}")
        return None


def _status(pid: int) -> str:
    with suppress(OSError), open(f"/proc/{pid}/status", errors="replace") as file:
        return file.read()
    return ""


def _send(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _become(command: list[str], log: int, line: int, number: int, our_end: int) -> None:
    """Executes the rank's command, with its PMI line at the descriptor `number`.

    It keeps our end open too, since MPICH crashes if that closes. Hydra would wait for it if it kept any of Hydra's.
    """
    os.setpgid(0, 0)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.dup2(line, number)
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            os.set_inheritable(fd, fd in (0, 1, 2, number, our_end))
    os.execv(command[0], command)


def _wait_for(child: int) -> int | None:
    """Passes Hydra's signals on. Returns the last of them."""
    hydra, passed_on = os.getppid(), None
    while True:
        info = signal.sigwaitinfo({signal.SIGCHLD, *ENDING})
        if info.si_signo == signal.SIGCHLD:
            if os.waitpid(child, os.WNOHANG)[0]:
                return passed_on
        elif info.si_pid == hydra:
            passed_on = info.si_signo
            _send(-child, passed_on)


def main(folder: str, log_path: str, *command: str) -> None:
    if "PMI_FD" not in os.environ:
        sys.exit(_NO_LINE)
    number, log = int(os.environ["PMI_FD"]), os.open(log_path, os.O_WRONLY)
    ours, theirs = socket.socketpair()
    relay = PmiRelay(folder, log, socket.socket(fileno=number), ours)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD, *ENDING})
    if not (child := os.fork()):
        try:
            _become(list(command), log, theirs.fileno(), number, ours.fileno())
        finally:
            os._exit(127)
    threading.Thread(target=relay.run, daemon=True).start()
    if ended_by := _wait_for(child):
        relay.end_job(128 + ended_by)
        os._exit(128 + ended_by)
    relay.leave()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
