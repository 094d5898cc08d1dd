"""Asks cuda-gdb which kernels the ranks of a hang are in. That can block them for good, so they must be about to end.

The driver's core dumps would tell the same, but cannot be had safely. With driver 580, a process that allows them on
request also gets them on exceptions, and its test then passes an illegal address. Turning those off turns both off.
"""

from __future__ import annotations

import re
import signal
import time
from typing import Iterator, Mapping

from .. import gdb, processes
from ..events import DebuggerWanted, Kernels, Note, Place
from ..output.own_code import own_path
from ..protocol import Job
from . import stacks

FETCHING_SECONDS = 300
_ANSWER = re.compile(r"^No CUDA kernels|^ +Kernel +Parent ", re.MULTILINE)
_ROW = re.compile(r"^(\*?) +\d+ +\S+ +\d+ +\d+ +Active +\S+ +\([\d,]+\) +\([\d,]+\) +(\S.*)$", re.MULTILINE)
_PLACE = re.compile(r"^#\d+ .* at (\S.*):(\d+)(?: in .*)?$", re.MULTILINE)


def take(
    ranks: Mapping[int, int | None],
    inner: Mapping[int, int],
    debuggers: list[str | None],
    job: Job,
    env: dict[str, str],
) -> Iterator[DebuggerWanted | Kernels | Note | None]:
    """Asks for cuda-gdb, waits for its path to arrive in `debuggers`, and runs it. `ranks` is by pid.

    Yields None when its caller should wait.
    """
    if not job["on_gpu"] or job["sanitizer"]:  # a sanitizer has taken the debugger's place on the GPU
        return
    on_gpu = {pid: ranks[pid] for pid in stacks.programs_of(ranks) if "/libcuda.so" in processes.read(pid, "maps")}
    if not on_gpu:
        return
    yield DebuggerWanted(event="debugger-wanted")
    deadline = time.monotonic() + FETCHING_SECONDS
    while not debuggers and time.monotonic() < deadline:
        yield None
    if debuggers and debuggers[0]:
        yield from _run_debugger(on_gpu, inner, debuggers[0], job, env)


def _run_debugger(
    ranks: Mapping[int, int | None], inner: Mapping[int, int], debugger: str, job: Job, env: dict[str, str]
) -> Iterator[Kernels | Note | None]:
    processes.send(ranks, signal.SIGCONT)  # the debugger has the process call into the driver
    names = {
        pid: f"stack-{'worker' if rank is None else f'rank-{rank}'}-gpu-pid-{pid}.txt" for pid, rank in ranks.items()
    }
    yield from stacks.run_all({f"{job['log']}/{name}": _command(debugger, pid) for pid, name in names.items()}, env)
    for pid, name in names.items():
        text = stacks.read_output(f"{job['log']}/{name}")
        if _ANSWER.search(text):
            running = kernels_in(text, job)
            yield Kernels(event="kernels", rank=ranks[pid], inner_rank=inner.get(pid), running=running, file=name)
        else:
            yield Note(event="note", text="cuda-gdb did not tell the kernels of some process; see stack-*-gpu-*.txt")


def _command(debugger: str, pid: int) -> list[str]:
    settings = ["set filename-display absolute", "set auto-solib-add off"]  # torch's libraries take seconds to read
    return gdb.batch(debugger, [*settings, f"attach {pid}", "info cuda kernels", "bt 20"])


def kernels_in(text: str, job: Job) -> list[Place]:
    """The kernels that were running. The one in focus comes first, and only it has a stack, and so a line."""
    places = [(file, int(line)) for file, line in _PLACE.findall(text)]
    own = [(path, line) for file, line in places if (path := own_path(job, file))]
    found: list[Place] = []
    for in_focus, name in sorted(_ROW.findall(text), reverse=True):
        found.append((name.strip(), *(own or places)[0]) if in_focus and places else (name.strip(), None, None))
    return found
