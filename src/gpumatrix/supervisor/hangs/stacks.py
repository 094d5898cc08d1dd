"""Takes the native and Python stacks of a launch's processes. Each function yields None when its caller should wait."""

from __future__ import annotations

import math
import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from typing import Generator, Iterable, Iterator, Mapping

from .. import gdb, processes
from ..events import Note, Stack
from ..frameworks.python import PYTHON_SIGNAL
from ..gdb import is_safe_to_pause
from ..launchers import HELPERS
from ..launchers.libraries import loaded_files
from ..output.traces import faulthandler_frames
from ..sanitizers import SANITIZERS
from .wakers import caught_signals

MOST_PROCESSES = 64
SECONDS = 40  # for a debugger
PYTHON_SECONDS = 8  # after which a Python launch goes without its large libraries
LARGE_LIBRARY = 32 << 20  # bytes. gdb takes seconds to read one such as torch's.
MOST_FOR_ONE_GDB = 16
_SHELLS = {"sh", "bash", "dash"}
_WRAPPERS = _SHELLS.union(*(each.helpers for each in SANITIZERS.values()))
_HELPERS = _WRAPPERS | HELPERS
ONLY_STARTS = re.compile(r"/launchers/mpich_inner\.py\0|/inner/start_rank\.py\0|multiprocessing\.resource_tracker")
_LIBC_SOURCE = re.compile(r"sysdeps/|^\./nptl/")
_DUMP_END = re.compile(r"(_run_module_as_main|<module>|\.\.\.|<no Python frame>)\n$")
_PY_SPY = re.compile(r"^    (\S+) \((.*):(\d+)\)$", re.MULTILINE)


def take(
    ranks: dict[int, int | None],
    inner: Mapping[int, int],
    scratch: str,
    folder: str,
    env: dict[str, str],
    is_explained: bool,
) -> Generator[Stack | Note | None, None, None]:
    """Takes and saves the stacks of processes that are about to be ended, and stay stopped.

    `ranks` and `inner` ranks are by pid. Where the hang `is_explained` already, large libraries are not waited for.
    """
    programs = programs_of(ranks)
    # A native program has no other stack than gdb's, so its large libraries are worth waiting for.
    has_python = any(name.startswith("python") for name in programs.values())
    hurry_at = time.monotonic() + (0 if is_explained else PYTHON_SECONDS) if has_python else math.inf
    # A Python that is shutting down has dropped its handler, and the signal would kill it.
    listening = [
        pid for pid in programs if os.path.exists(f"{scratch}/python-{pid}") and PYTHON_SIGNAL in caught_signals(pid)
    ]
    spinning = [pid for pid in ranks if processes.program(pid) not in _HELPERS]  # they would starve the debuggers
    processes.send(set(spinning) - set(listening), signal.SIGSTOP)
    yield from _have_python_dump(listening, scratch)
    processes.send(listening, signal.SIGSTOP)
    spied = _py_spy_commands({pid: programs[pid] for pid in programs if pid not in listening}, f"{scratch}/python", env)
    debugged = _gdb_commands(list(programs), scratch, env)
    is_whole = yield from run_all({**debugged, **spied}, env, hurry_at)
    said = "".join(map(read_output, debugged))
    threads = gdb.threads(said)
    for pid, program in programs.items():
        python = read_output(f"{scratch}/python-{pid}")
        stack = _stack(pid, ranks, inner, threads, python)
        if stack["native"] or python:
            stack["file"] = _save(pid, stack, f"{program}, pid {pid}\n\n{python}\n{_texts(pid, threads)}", folder)
            yield stack
    if not gdb.find(env):
        yield Note(event="note", text=f"{gdb.MISSING}, so there are no native stacks")
        return
    missing = [pid for pid in programs if pid not in threads or not threads[pid].frames]
    for why in dict.fromkeys(_why_no_stack(pid, said, is_whole) for pid in missing):
        yield Note(event="note", text=f"gdb gave no stack for some process; {why}")


def _why_no_stack(pid: int, said: str, had_time: bool) -> str:
    """`said` is gdb's output."""
    status = processes.read(pid, "status")
    tracer = re.search(r"^TracerPid:\s*([1-9]\d*)", status, re.MULTILINE)
    if not processes.program(pid) and not re.search(r"^State:\s*[^Z\s]", status, re.MULTILINE):
        return "that process had ended"
    if tracer and processes.parent(int(tracer[1])) != os.getpid():
        return f"{processes.program(int(tracer[1])) or 'another program'} was tracing that process"
    if re.search("ptrace: (Operation not permitted|Permission denied)", said):
        return gdb.yama_limit() or "it was denied permission to ptrace"
    if re.search(r"^State:\s*D", status, re.MULTILINE):
        return "that process was stuck in the kernel"
    if not had_time:
        return "it ran out of time while it read the program and its libraries"
    last_words = [line for line in said.splitlines() if line.strip() and not line.startswith(("#", "[", "Thread "))]
    return f"it said: {last_words[-1][:200]}" if last_words else "it ended without a word"


def sample(
    ranks: dict[int, int | None], inner: Mapping[int, int], scratch: str, env: dict[str, str]
) -> Generator[None, None, list[Stack]]:
    """Takes the stacks of processes that go on. They get no signal, and gdb stops them only where that is safe."""
    programs = programs_of(ranks)
    spied = _py_spy_commands(programs, f"{scratch}/spied", env)
    yield from run_all(spied, env)
    threads = yield from native_threads(
        [pid for pid in programs if f"{scratch}/spied-{pid}" not in spied], scratch, env
    )
    return [_stack(pid, ranks, inner, threads, read_output(f"{scratch}/spied-{pid}")) for pid in programs]


def native_threads(pids: list[int], scratch: str, env: dict[str, str]) -> Generator[None, None, dict[int, gdb.Thread]]:
    """The threads of those among these processes that gdb may stop for a moment."""
    debugged = _gdb_commands([pid for pid in pids if is_safe_to_pause(pid, gdb.find(env) or "")], scratch, env)
    with processes.kept_running(pids):
        yield from run_all(debugged, env)
    return gdb.threads("".join(map(read_output, debugged)))


def programs_of(pids: Iterable[int]) -> dict[int, str]:
    """The processes whose stacks are worth taking, with their programs' names."""
    programs: dict[int, str] = {}
    for pid in pids:
        name = processes.program(pid)
        is_ours = ONLY_STARTS.search(processes.read(pid, "cmdline"))
        if name and name not in _HELPERS and not is_ours and len(programs) < MOST_PROCESSES:
            programs[pid] = name
    return programs


def _have_python_dump(pids: list[int], scratch: str) -> Iterator[None]:
    """Waits until each has written its outermost frame, and nothing since."""
    processes.send(pids, PYTHON_SIGNAL)
    before: list[str] = []
    for _ in range(100):
        yield None
        dumps = [read_output(f"{scratch}/python-{pid}") for pid in pids]
        if dumps == before and all(_DUMP_END.search(dump[-100:]) for dump in dumps):
            return
        before = dumps


def _py_spy_commands(programs: dict[int, str], prefix: str, env: dict[str, str]) -> dict[str, list[str]]:
    """A py-spy command for each Python process, by the file for its output."""
    py_spy = shutil.which("py-spy", path=env["PATH"])
    if not py_spy:
        return {}
    pids = [pid for pid, program in programs.items() if program.startswith("python")]
    return {f"{prefix}-{pid}": [py_spy, "dump", "--nonblocking", "--full-filenames", "--pid", str(pid)] for pid in pids}


def _gdb_commands(pids: list[int], scratch: str, env: dict[str, str]) -> dict[str, list[str]]:
    """The gdb commands that cover these processes, by the file for their output."""
    program = gdb.find(env)
    if not program or not pids:
        return {}
    most = 1 if gdb.is_for_cuda(program) else MOST_FOR_ONE_GDB
    size = min(most, math.ceil(len(pids) / len(os.sched_getaffinity(0))))
    batches = [pids[start : start + size] for start in range(0, len(pids), size)]
    return {
        f"{scratch}/native-{each[0]}": gdb.printing_stacks(program, each, _quick_libraries(each)) for each in batches
    }


def _quick_libraries(pids: list[int]) -> list[str] | None:
    """The names of the libraries that gdb is to read first, or None where none is large."""
    sizes = {}
    for path in {path for pid in pids for path in loaded_files(pid)}:
        with suppress(OSError):
            sizes[path] = os.path.getsize(path)
    quick = {os.path.basename(path) for path, size in sizes.items() if size < LARGE_LIBRARY}
    return sorted(quick) if any(".so" in path and size >= LARGE_LIBRARY for path, size in sizes.items()) else None


def _stack(
    pid: int, ranks: Mapping[int, int | None], inner: Mapping[int, int], threads: dict[int, gdb.Thread], python: str
) -> Stack:
    native = []
    for frame in threads[pid].frames if pid in threads else []:
        place = f"{frame.file}:{frame.line}" if frame.file else frame.library
        native.append([frame.function, "libc" if _LIBC_SOURCE.search(place) else os.path.basename(place)])
    stack = Stack(event="stack", rank=ranks[pid], file=None, native=native, python=_main_python_thread(python))
    stack["is_child"] = has_ancestor(pid, ranks)
    if pid in inner:
        stack["inner_rank"] = inner[pid]
    return stack


def has_ancestor(pid: int, among: Mapping[int, object]) -> bool:
    """Whether some program of the launch has started this process. A shell or a sanitizer does not count."""
    while (pid := processes.parent(pid)) in among:
        if processes.program(pid) not in _WRAPPERS:
            return True
    return False


def _texts(pid: int, threads: dict[int, gdb.Thread]) -> str:
    """The backtraces of all threads of a process, the main one first."""
    own = sorted(processes.threads(pid), key=lambda thread: thread != pid)
    return "\n".join(threads[thread].text for thread in own if thread in threads)


def _save(pid: int, stack: Stack, text: str, folder: str) -> str:
    rank = stack.get("inner_rank", stack["rank"])
    name = f"stack-{'worker' if rank is None else f'rank-{rank}'}-pid-{pid}.txt"
    with open(f"{folder}/{name}", "w", encoding="utf-8") as file:
        file.write(text)
    return name


def read_output(path: str) -> str:
    with suppress(OSError), open(path, encoding="utf-8", errors="backslashreplace") as file:
        return file.read(1 << 25)
    return ""


def run_all(
    commands: dict[str, list[str]], env: dict[str, str], hurry_at: float = math.inf
) -> Generator[None, None, bool]:
    """Runs commands, each by the file for its output, and says whether all have ended in time.

    From `hurry_at` on, a gdb that has printed its first stacks is not waited for.
    """
    waiting, deadline = list(commands.items()), time.monotonic() + SECONDS
    running: dict[str, subprocess.Popen[bytes]] = {}
    try:
        while (waiting or running) and time.monotonic() < deadline:
            if waiting and len(running) < 8:
                path, argv = waiting.pop(0)
                with open(path, "wb") as file:
                    running[path] = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=env)
            else:
                yield None
            running = {path: each for path, each in running.items() if each.poll() is None}
            if (
                not waiting
                and time.monotonic() > hurry_at
                and all(gdb.PASS_DONE in read_output(path) for path in running)
            ):
                break
    finally:
        for each in running.values():
            each.terminate()
    return not waiting and not running


def _main_python_thread(text: str) -> list[list[str]]:
    """The main thread's frames as [function, place], innermost first. faulthandler prints it last, py-spy first."""
    _, _, last_thread = text.strip().rpartition("\n\n")
    if found := faulthandler_frames(last_thread):
        return [[function, f"{file}:{line}"] for function, file, line in found]
    _, _, threads = text.partition("\nThread ")
    first_thread, _, _ = threads.partition("\nThread ")
    return [[function, f"{file}:{line}"] for function, file, line in _PY_SPY.findall(first_thread)]
