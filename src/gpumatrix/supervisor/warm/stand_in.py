"""Takes the place of a new Python process, while a server's fork does its work. Signals and the end pass through it."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import os
import resource
import sys

from . import tree, wire
from .commands import Afresh, Command

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _socket import socket
    from typing import Any, Callable, Sequence

PR_SET_PDEATHSIG = 1
ORPHANED = signal.SIGRTMAX - 1
_NOT_PASSED_ON = {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGSEGV, signal.SIGBUS, signal.SIGPIPE}
_IDENTITY = ("Uid", "Gid", "Groups", "Cap", "NoNewPrivs", "Seccomp:", "Cpus_allowed:", "Mems_allowed:")
_LIMITS = sorted({getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")})


def identity() -> list[object]:
    """What a fork cannot take on, or what its imports have already acted on."""
    with open("/proc/self/status") as file:
        status = [line for line in file if line.startswith(_IDENTITY)]
    with open("/proc/self/cgroup") as file:
        groups = file.read()
    spaces = [os.readlink(f"/proc/self/ns/{name}") for name in ("mnt", "net", "pid", "ipc", "uts", "user")]
    limits = [resource.getrlimit(each) for each in (resource.RLIMIT_STACK, resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return [status, groups, spaces, limits, os.getpriority(os.PRIO_PROCESS, 0), os.stat("/").st_ino]


def try_warm(
    argv: Sequence[str], env: dict[str, str], kind: str, on_forked: Callable[[int], None] = lambda pid: None
) -> None:
    """Has the command run warm, and ends as that does. Returns where it is to start afresh."""
    folder = env.get("GPUMATRIX_INNER", "")
    if not (settings := wire.load(f"{folder}/warm")):
        return
    process = tree.site_module("gpumatrix_process")
    process.FOLDER = folder
    try:
        connection, forked = _ask_for_fork(argv, env, kind, settings)
    except (Afresh, OSError, EOFError) as error:
        why = str(error) if isinstance(error, Afresh) else "its server was lost"
        process.tell("starts-afresh", rank=env.get("GPUMATRIX_RANK"), child=os.getpid(), kind=kind, why=why)
        return
    _stand_in(connection, forked, on_forked)


def _ask_for_fork(
    argv: Sequence[str], env: dict[str, str], kind: str, settings: dict[str, Any]
) -> tuple[socket, dict[str, int]]:
    plan = tree.plan_for(settings, kind)
    command = Command(argv, env)
    if identity() != settings["identity"]:
        raise Afresh("its processors, limits or rights are not those of the server")
    if not env.get("PYTHONHASHSEED", "").isdecimal():
        raise Afresh("it draws its own PYTHONHASHSEED")
    descriptors = _inherited_descriptors()
    if descriptors[:3] != [0, 1, 2] or len(descriptors) > wire.MOST_DESCRIPTORS:
        raise Afresh("its descriptors cannot be passed on")
    connection = wire.connect(tree.Tree(settings, command, env).server_for(plan))
    os.umask(umask := os.umask(0))
    request = {
        "what": "fork",
        "details": {"kind": plan.kind, "unfit": plan.why_incomplete},
        "stand_in": os.getpid(),
        "original": command.original,
        "main": command.main,
        "env": env,
        "cwd": os.getcwd(),
        "descriptors": descriptors,
        "umask": umask,
        "limits": {each: resource.getrlimit(each) for each in _LIMITS},
        "blocked": [*map(int, signal.pthread_sigmask(signal.SIG_BLOCK, []))],
        "ignored": [each for each in signal.valid_signals() if signal.getsignal(each) == signal.SIG_IGN],
        "leads_session": os.getsid(0) == os.getpid(),
        "leads_group": os.getpgid(0) == os.getpid(),
        "tracer": settings["agent"],
    }
    wire.send(connection, request, descriptors)
    forked = wire.receive(connection)[0]
    if not isinstance(forked, dict):
        raise Afresh(forked if isinstance(forked, str) else "its server was lost")
    for fd in descriptors:  # or its pipes would stay open when the program closes them
        os.close(fd)
    return connection, forked


def _inherited_descriptors() -> list[int]:
    found = []
    for fd in sorted(map(int, os.listdir("/proc/self/fd"))):
        if os.path.lexists(f"/proc/self/fd/{fd}") and os.get_inheritable(fd):  # the listing's own is closed again
            found.append(fd)
    return found


def _stand_in(connection: socket, forked: dict[str, int], on_forked: Callable[[int], None]) -> None:
    """The parent's signals go straight to the fork. Those that come here are for its process group."""
    import ctypes

    def pass_on(number: int, _: object) -> None:
        try:
            if number == ORPHANED:
                wire.send(connection, "orphaned")
            else:
                os.killpg(forked["group"], number)
        except OSError:
            return

    for number in signal.valid_signals() - _NOT_PASSED_ON:
        signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ORPHANED, 0, 0, 0)
    try:
        on_forked(forked["pid"])
        wire.send(connection, "go")
        status = wire.receive(connection)[0]
    except (OSError, EOFError):  # its keeper was killed
        pass_on(signal.SIGKILL, None)
        status = -signal.SIGKILL
    tree.site_module("gpumatrix_process").end_as(status)


def main() -> None:
    """For a Python parent, which reads from a pipe the pid that it is to know: KIND PIPE PROGRAM..."""
    kind, pipe, *argv = sys.argv[1:]
    os.set_inheritable(int(pipe), False)

    def tell_parent(pid: int) -> None:
        os.write(int(pipe), b"%d" % pid)
        os.close(int(pipe))

    try_warm(argv, dict(os.environ), kind, tell_parent)
    tell_parent(os.getpid())
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    os.execvp(argv[0], argv)
