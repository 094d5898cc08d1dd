"""Starts a Python child warm, and lets its parent treat it as its own.

The real child is a stand-in (warm/stand_in.py). The parent gets the pid of the server's fork, so signals and /proc are
right by themselves. Only the calls that need a real child are led to the stand-in.
"""

from __future__ import annotations

import os

# Bound before a test can put mocks in their place.
from os import close, getcwd, pipe, read, readlink
from os.path import basename, exists

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from gpumatrix.supervisor.plugin.site import gpumatrix_imports as imports
    from gpumatrix.supervisor.plugin.site import gpumatrix_process as process
    from gpumatrix.supervisor.plugin.site.gpumatrix_hooks import around
else:
    import gpumatrix_imports as imports
    import gpumatrix_process as process
    from gpumatrix_hooks import around

__tracebackhide__ = True  # for pytest
_stand_ins: dict[int, int] = {}  # by the pid of a fork that has not been waited for


def install() -> None:
    for name in ("waitpid", "wait4"):
        around(os, name, _wait_for)
    for name in ("wait", "wait3"):
        around(os, name, lambda wait, *given, **options: _of_fork(wait(*given, **options)))
    for name in ("kill", "killpg"):
        around(os, name, _kill)
    around(os, "waitid", _waitid)
    around(os, "pidfd_open", lambda open, pid, *rest, **options: open(_stand_ins.get(pid, pid), *rest, **options))
    around(os, "getppid", lambda _: process.parent())
    os.register_at_fork(after_in_child=_stand_ins.clear)


def kind_of(starter: str, cwd: str | None = None) -> str:
    """Processes of one kind are expected to import the same: the same start, in the same file of tests."""
    file = process.variable("PYTEST_CURRENT_TEST", "").partition("::")[0]
    return process.short_name(f"{file} {cwd or getcwd()} {starter}")


def kind_of_command(words: list[str], cwd: str | None = None) -> str:
    is_python = basename(words[0]).startswith("python")
    main = next((word for word in words[1:] if not word.startswith("-")), "") if is_python else ""
    return kind_of(f"{words[0]} {main[:500]}", cwd)


def start(kind: str, argv: list[Any], spawn: Callable[[list[Any], list[int]], int]) -> int:
    """Returns the pid that the parent is to know. `spawn` starts a command, and passes it these descriptors too."""
    if not (settings := imports.settings()):
        return spawn(argv, [])
    if settings["why_not"] or not exists(f"{settings['plans']}/{kind}"):
        why = settings["why_not"] or "no earlier run has shown what it imports"
        process.tell("starts-afresh", child=(pid := spawn(argv, [])), kind=kind, why=why)
        return pid
    ours, theirs = pipe()
    try:
        try:
            stand_in = spawn([*settings["stand_in"], kind, str(theirs), *argv], [theirs])
        finally:
            close(theirs)
        pid = int(read(ours, 32) or stand_in)
    finally:
        close(ours)
    if pid != stand_in:
        _stand_ins[pid] = stand_in
    return pid


def _wait_for(wait: Callable[..., tuple[int, ...]], pid: int, *rest: Any, **options: Any) -> tuple[int, ...]:
    stand_in = _stand_ins.get(abs(pid)) if isinstance(pid, int) else None
    return _of_fork(wait(pid if stand_in is None else stand_in, *rest, **options))


def _of_fork(result: tuple[int, ...], is_collected: bool = True) -> tuple[int, ...]:
    for fork, stand_in in list(_stand_ins.items()):
        if stand_in == result[0]:
            if is_collected:
                _stand_ins.pop(fork, None)
            return (fork, *result[1:])
    return result


def _waitid(wait: Callable[..., Any], kind: int, number: int, flags: int) -> Any:
    result = wait(kind, _stand_ins.get(number, number) if kind in (os.P_PID, os.P_PGID) else number, flags)
    return result and os.waitid_result(_of_fork(tuple(result), is_collected=not flags & os.WNOWAIT))


def _kill(kill: Callable[[int, int], None], pid: int, signal: int) -> None:
    try:
        kill(pid, signal)
    except ProcessLookupError:
        if abs(pid) not in _stand_ins:  # a child that has ended is there until it is waited for
            raise


def adapt_psutil(module: Any) -> None:
    """Shows each fork in its stand-in's place."""

    def ppid(original: Callable[[Any], int], self: Any) -> int:
        stand_in = _stand_in_for(self.pid)
        return (stand_in and process.parent_of(stand_in)) or original(self)

    def ppid_map(original: Callable[[], dict[int, int]]) -> dict[int, int]:
        parents = original()
        for pid in list(parents):
            if (stand_in := _stand_in_for(pid)) in parents:
                parents[pid] = parents.pop(stand_in)
        return parents

    if hasattr(module, "Process"):
        around(module.Process, "ppid", ppid)
        around(module, "ppid_map", ppid_map)


def _stand_in_for(pid: int) -> int:
    try:
        return int(readlink(f"{process.FOLDER}/stand-in-{pid}"))
    except OSError:
        return 0
