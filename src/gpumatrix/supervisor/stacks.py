"""Takes the native and Python stacks of a launch's processes."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from typing import Iterator

from . import processes, yama
from .protocol import Event

PYTHON_SIGNAL = signal.SIGRTMIN + 7  # the pytest plugin dumps its stacks on it
MOST_PROCESSES = 64
SECONDS = 40
_HELPERS = {"mpirun", "mpiexec", "orterun", "orted", "prte", "prted", "prterun", "sh", "bash", "dash"}
_THREADS = "--- all threads ---"
_NATIVE = re.compile(r"^#\d+\s+(?:0x\w+ in )?(.+?) \([^()]*\)(?: at (\S.*:\d+)| from (\S.*))?$", re.MULTILINE)
_FAULTHANDLER = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_DUMP_END = re.compile(r"(_run_module_as_main|<module>|\.\.\.|<no Python frame>)\n$")
_PY_SPY = re.compile(r"^    (\S+) \((.*):(\d+)\)$", re.MULTILINE)


def take(ranks: dict[int, int | None], scratch: str, folder: str, env: dict[str, str]) -> Iterator[Event | None]:
    """Yields an event for each stack, and None whenever the caller should wait a moment. `ranks` is by pid."""
    programs = {pid: name for pid in ranks if (name := _program(pid)) and name not in _HELPERS}
    pids = list(programs)[:MOST_PROCESSES]
    listening = [pid for pid in pids if os.path.exists(f"{scratch}/python-{pid}") and _catches(pid, PYTHON_SIGNAL)]
    processes.send(listening, PYTHON_SIGNAL)
    dumps: list[str] = []
    for _ in range(100):  # until each has written its outermost frame, and nothing since
        yield None
        before, dumps = dumps, [_read(f"{scratch}/python-{pid}") for pid in listening]
        if dumps == before and all(_DUMP_END.search(dump[-100:]) for dump in dumps):
            break
    processes.send(pids, signal.SIGSTOP)  # spinning ranks would starve the debuggers
    gdb = shutil.which("gdb", path=env["PATH"]) or shutil.which("cuda-gdb", path=env["PATH"])
    py_spy = shutil.which("py-spy", path=env["PATH"])
    commands = {f"{scratch}/native-{pid}": _gdb(gdb, pid) for pid in pids if gdb}
    for pid in pids:
        if py_spy and programs[pid].startswith("python") and pid not in listening:
            commands[f"{scratch}/python-{pid}"] = [py_spy, "dump", "--nonblocking", "--pid", str(pid)]
    yield from _run_all(commands, env)
    if not gdb:
        yield {"event": "note", "text": "gdb is not installed in this environment, so there are no native stacks"}
    for pid in pids:
        native, python = _read(f"{scratch}/native-{pid}"), _read(f"{scratch}/python-{pid}")
        frames = _native_frames(native)
        if gdb and not frames:
            why = yama.limit() or "it needs permission to ptrace"
            yield {"event": "note", "text": f"gdb gave no stack for some process; {why}"}
        if native or python:
            name = f"stack-{'worker' if ranks[pid] is None else f'rank-{ranks[pid]}'}-pid-{pid}.txt"
            with open(f"{folder}/{name}", "w", encoding="utf-8") as file:
                file.write(f"{programs[pid]}, pid {pid}\n\n{python}\n{native}")
            yield {"event": "stack", "rank": ranks[pid], "file": name, "native": frames, "python": _python(python)}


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
    found = _NATIVE.findall(text.partition(_THREADS)[0])
    places = ("libc" if re.search(r"sysdeps/|^\./nptl/", line) else line or library for _, line, library in found)
    return [[frame[0][:1000], os.path.basename(place)] for frame, place in zip(found, places)]


def _python(text: str) -> list[list[str]]:
    # faulthandler prints the main thread last, py-spy first.
    main = _FAULTHANDLER.findall(text.strip().rpartition("\n\n")[2])
    frames = [[function, f"{file}:{line}"] for file, line, function in main]
    spied = _PY_SPY.findall(text.partition("\nThread ")[2].partition("\nThread ")[0])
    return frames or [[function, f"{file}:{line}"] for function, file, line in spied]
