"""Stands before each rank of a job that the program starts by itself. Run as a script, so it imports next to nothing.

start_rank.py PROGRAM...                  an MPI launcher starts it. It stays, to copy the output and see the end.
start_rank.py --as KEY NUMBER PROGRAM...  a Python parent starts it, and sees to that. It only adds the wrapper.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import _socket
import os
import select
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from gpumatrix.supervisor.plugin.site import gpumatrix_process as process
else:
    sys.path.append(os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "plugin", "site"))
    import gpumatrix_process as process

# The launcher sends these to the rank's whole process group.
_FOR_THE_RANK = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def main(*argv: str) -> None:
    if argv[0] == "--as":
        _become(argv[3:], _announce(argv[3:], argv[1], int(argv[2]), ""))
    is_spawned = "OMPI_PARENT_PORT" in os.environ or os.environ.get("PMI_SPAWNED") == "1"
    argv = _with_our_hash_seed(argv)
    start = _announce(argv, *_job_and_rank(), "MPI_Comm_spawn" if is_spawned else "mpiexec")
    os.environ["GPUMATRIX_IS_INNER_RANK"] = "1"
    process.take_own_host_id()
    path = os.environ.get("PYTHONPATH", "")
    if process.HERE not in path.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (process.HERE, path)))
    process.end_as(_run(argv, start))


def _with_our_hash_seed(argv: tuple[str, ...]) -> tuple[str, ...]:
    """mpi4py gives its workers `-R`, with which Python would ignore the run's PYTHONHASHSEED."""
    if argv[-2:] != ("-m", "mpi4py.futures.server"):
        return argv
    return tuple(word for word in argv if word != "-R")


def _job_and_rank() -> tuple[str, int]:
    env = os.environ
    if "OMPI_COMM_WORLD_RANK" in env and "PMI_FD" not in env:
        return f"{os.getppid()} {env.get('PMIX_NAMESPACE')}", int(env["OMPI_COMM_WORLD_RANK"])
    return f"{os.getppid()} hydra", int(env.get("PMI_RANK") or env.get("PMI_ID") or 0)


def _announce(argv: tuple[str, ...], key: str, number: int, starter: str) -> dict[str, Any]:
    program = " ".join(map(os.path.basename, argv[:2]))[:80]
    return process.ask("starting-rank", parent=os.getppid(), program=program, key=key, number=number, starter=starter)


def _run(argv: tuple[str, ...], start: dict[str, Any]) -> int:
    """Runs the rank as a child, and returns its status."""
    channels = {fd: _channel_like(fd) for fd in (1, 2)} if start.get("copy") else {}
    hydra = int(os.environ.get("PMI_FD", -1))
    if channels and hydra >= 0:  # Hydra ends a job at once when a rank aborts, so the output must overtake that
        ours, theirs = _socket.socketpair()
        channels[hydra] = ours.detach(), theirs.detach()
    wake_up, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, _FOR_THE_RANK)
    child = _start_child(argv, start, {fd: theirs for fd, (_, theirs) in channels.items()})
    copy = os.open(start["copy"], os.O_WRONLY | os.O_NOCTTY) if channels else -1
    targets = {ours: fd for fd, (ours, _) in channels.items()}  # by source, the output first
    if hydra in channels:
        targets[hydra] = channels[hydra][0]
    status = None
    while ready := select.select([*targets, wake_up], [], [], None if status is None else 0)[0]:
        data = _read(source := ready[0])
        if source == wake_up:
            pid, ending = os.waitpid(child, os.WNOHANG) if status is None else (0, 0)
            if pid:
                status = -os.WTERMSIG(ending) if os.WIFSIGNALED(ending) else os.WEXITSTATUS(ending)
        elif not data:
            del targets[source]
        else:
            if targets[source] in (1, 2):
                _write(copy, data)
            elif b"cmd=abort" in data[:20]:
                process.ask("aborting", child=child)
            _write(targets[source], data)
    if signal.sigpending() & {*_FOR_THE_RANK[:4]}:  # so the launcher has ended it
        process.tell("killing", child=child, has_crashed=process.has_crashed(child))
    process.tell("child-ended", child=child, status=status, is_awaited=True)
    return status or 0


def _start_child(argv: tuple[str, ...], start: dict[str, Any], descriptors: dict[int, int]) -> int:
    """The child waits until the supervisor has been told of it."""
    go_ahead, is_known = os.pipe()
    if not (child := os.fork()):
        os.close(is_known)
        os.read(go_ahead, 1)
        for fd, theirs in descriptors.items():
            os.dup2(theirs, fd)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _FOR_THE_RANK)
        _become(argv, start)
    process.tell("rank-is-child", pid_of_rank=child)
    for fd in (go_ahead, is_known, *descriptors.values()):
        os.close(fd)
    return child


def _channel_like(fd: int) -> tuple[int, int]:
    """On a terminal, C's stdout is flushed by line."""
    if not os.isatty(fd):
        return os.pipe()
    import termios

    ours, theirs = os.openpty()
    termios.tcsetattr(theirs, termios.TCSANOW, termios.tcgetattr(fd))
    return ours, theirs


def _read(fd: int) -> bytes:
    try:
        return os.read(fd, 1 << 16)
    except OSError:  # a terminal's end
        return b""


def _write(fd: int, data: bytes) -> None:
    try:
        while data:
            select.select([], [fd], [])
            data = data[os.write(fd, data) :]
    except OSError:
        return


def _become(argv: tuple[str, ...], start: dict[str, Any]) -> None:
    command = [*start.get("before", ()), *argv]
    if "prompt" in start:
        if os.getpgrp() != os.getpid():  # away from the launcher's signals, and with this as its terminal
            os.setsid()
        terminal = os.open(start["prompt"], os.O_RDWR)
        for fd in (0, 1, 2):
            os.dup2(terminal, fd)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    env = {**os.environ, **start.get("env", {})}
    if "GPUMATRIX_WARM" in env and len(command) == len(argv):
        _try_warm(command, env)
    try:
        os.execvpe(command[0], command, env)
    except OSError as error:
        os.write(2, os.fsencode(f"gpumatrix: cannot start {command[0]}: {error.strerror}\n"))
    os._exit(127)


def _try_warm(command: list[str], env: dict[str, str]) -> None:
    sys.pycache_prefix = env.get("PYTHONPYCACHEPREFIX")
    sys.path.append(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    kind = __import__("gpumatrix_warm_children").kind_of_command(command)
    __import__("warm.stand_in").stand_in.try_warm(command, env, kind)


if __name__ == "__main__":
    main(*sys.argv[1:])
