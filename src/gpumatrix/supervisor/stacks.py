"""Takes the native and Python stacks of a launch's processes."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from typing import Iterable, Iterator

from . import processes, yama
from .events import Note, Stack
from .launchers import LAUNCHERS

PYTHON_SIGNAL = signal.SIGRTMIN + 7  # the pytest plugin dumps its stacks on it
MOST_PROCESSES = 64
SECONDS = 40
_HELPERS = {"sh", "bash", "dash"}.union(*(launcher.helpers for launcher in LAUNCHERS.values()))
_THREADS = "--- all threads ---"
_NATIVE = re.compile(r"^#\d+\s+(?:0x\w+ in )?(.+?) \([^()]*\)(?: at (\S.*:\d+)| from (\S.*))?$", re.MULTILINE)
_LIBC_SOURCE = re.compile(r"sysdeps/|^\./nptl/")
_FAULTHANDLER = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_DUMP_END = re.compile(r"(_run_module_as_main|<module>|\.\.\.|<no Python frame>)\n$")
_PY_SPY = re.compile(r"^    (\S+) \((.*):(\d+)\)$", re.MULTILINE)


def take(ranks: dict[int, int | None], scratch: str, folder: str, env: dict[str, str]) -> Iterator[Stack | Note | None]:
    """Yields an event for each stack, and None whenever the caller should wait a moment. `ranks` is by pid."""
    programs = _programs(ranks)
    listening = [pid for pid in programs if os.path.exists(f"{scratch}/python-{pid}") and _catches(pid, PYTHON_SIGNAL)]
    yield from _have_python_dump(listening, scratch)
    processes.send(programs, signal.SIGSTOP)  # spinning ranks would starve the debuggers
    gdb = shutil.which("gdb", path=env["PATH"]) or shutil.which("cuda-gdb", path=env["PATH"])
    commands = {f"{scratch}/native-{pid}": _gdb(gdb, pid) for pid in programs} if gdb else {}
    commands.update(_py_spy_commands(programs, listening, scratch, env))
    yield from _run_all(commands, env)
    stacks = [_collect(pid, program, ranks[pid], scratch, folder) for pid, program in programs.items()]
    yield from filter(None, stacks)
    if note := _why_incomplete(stacks, gdb):
        yield Note(event="note", text=note)


def _why_incomplete(stacks: list[Stack | None], gdb: str | None) -> str | None:
    if not gdb:
        return "gdb is not installed in this environment, so there are no native stacks"
    if all(stack and stack["native"] for stack in stacks):
        return None
    return f"gdb gave no stack for some process; {yama.limit() or 'it needs permission to ptrace'}"


def _programs(pids: Iterable[int]) -> dict[int, str]:
    """The processes whose stacks are worth taking, with their programs' names."""
    programs: dict[int, str] = {}
    for pid in pids:
        name = _program(pid)
        if name and name not in _HELPERS and len(programs) < MOST_PROCESSES:
            programs[pid] = name
    return programs


def _have_python_dump(pids: list[int], scratch: str) -> Iterator[None]:
    """Waits until each has written its outermost frame, and nothing since."""
    processes.send(pids, PYTHON_SIGNAL)
    before: list[str] = []
    for _ in range(100):
        yield None
        dumps = [_read(f"{scratch}/python-{pid}") for pid in pids]
        if dumps == before and all(_DUMP_END.search(dump[-100:]) for dump in dumps):
            return
        before = dumps


def _py_spy_commands(
    programs: dict[int, str], dumped: list[int], scratch: str, env: dict[str, str]
) -> dict[str, list[str]]:
    """For each Python that has not dumped its own stack, by the file for its output."""
    py_spy = shutil.which("py-spy", path=env["PATH"])
    if not py_spy:
        return {}
    pids = [pid for pid, program in programs.items() if program.startswith("python") and pid not in dumped]
    return {f"{scratch}/python-{pid}": [py_spy, "dump", "--nonblocking", "--pid", str(pid)] for pid in pids}


def _collect(pid: int, program: str, rank: int | None, scratch: str, folder: str) -> Stack | None:
    """Puts a process's two stacks into one file among the results."""
    native, python = _read(f"{scratch}/native-{pid}"), _read(f"{scratch}/python-{pid}")
    if not native and not python:
        return None
    who = "worker" if rank is None else f"rank-{rank}"
    name = f"stack-{who}-pid-{pid}.txt"
    with open(f"{folder}/{name}", "w", encoding="utf-8") as file:
        file.write(f"{program}, pid {pid}\n\n{python}\n{native}")
    return Stack(event="stack", rank=rank, file=name, native=_native_frames(native), python=_python(python))


def _program(pid: int) -> str | None:
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    except OSError:
        return None


def _catches(pid: int, number: int) -> bool:
    """A Python that is shutting down has dropped its handler, and the signal would kill it."""
    mask = re.search(r"^SigCgt:\s*(\w+)", _read(f"/proc/{pid}/status"), re.MULTILINE)
    return not mask or bool(int(mask[1], 16) >> (number - 1) & 1)


def _read(path: str) -> str:
    with suppress(OSError), open(path, encoding="utf-8", errors="backslashreplace") as file:
        return file.read(1 << 21)
    return ""


def _gdb(gdb: str, pid: int) -> list[str]:
    # Arguments are left out because they may hold secrets.
    settings = ["set auto-load off", "set debuginfod enabled off", "set print frame-arguments presence", "set width 0"]
    commands = ["bt 200", f"echo {_THREADS}\\n", "thread apply all bt 200"]
    return [
        *(gdb, "-nx", "-batch", "-p", str(pid)),
        *(word for setting in settings for word in ("-iex", setting)),
        *(word for command in commands for word in ("-ex", command)),
    ]


def _run_all(commands: dict[str, list[str]], env: dict[str, str]) -> Iterator[None]:
    waiting, deadline = list(commands.items()), time.monotonic() + SECONDS
    running: list[subprocess.Popen[bytes]] = []
    while (waiting or running) and time.monotonic() < deadline:
        if waiting and len(running) < 8:
            path, argv = waiting.pop(0)
            with open(path, "wb") as file:
                running.append(subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=env))
        else:
            yield None
        running = [each for each in running if each.poll() is None]


def _native_frames(text: str) -> list[list[str]]:
    """The main thread as [function, place], innermost first. The place is file:line where that is known."""
    main_thread, _, _ = text.partition(_THREADS)
    frames = []
    for function, line, library in _NATIVE.findall(main_thread):
        place = "libc" if _LIBC_SOURCE.search(line) else line or library
        frames.append([function[:1000], os.path.basename(place)])
    return frames


def _python(text: str) -> list[list[str]]:
    """Likewise. faulthandler prints the main thread last, py-spy first."""
    _, _, last_thread = text.strip().rpartition("\n\n")
    if found := _FAULTHANDLER.findall(last_thread):
        return [[function, f"{file}:{line}"] for file, line, function in found]
    _, _, threads = text.partition("\nThread ")
    first_thread, _, _ = threads.partition("\nThread ")
    return [[function, f"{file}:{line}"] for function, file, line in _PY_SPY.findall(first_thread)]
