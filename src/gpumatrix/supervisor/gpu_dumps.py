"""Has the GPU's driver dump what a hung rank runs there, and reads what cuda-gdb says of such a dump.

A dump breaks the running kernel, so it is only for ranks that are being ended.
"""

from __future__ import annotations

import glob
import os
import re
import shutil
import signal
import time
from contextlib import suppress
from typing import Iterator, Mapping, NamedTuple

from . import gdb, processes, stacks
from .events import Dumped, Finding
from .own_code import own_path
from .protocol import Job

START_SECONDS, SECONDS = 5, 40
_SKIPPED = ("nonrelocated_elf_images", "global_memory", "shared_memory", "local_memory", "constbank_memory", "abort")
_KERNEL_ROW = re.compile(r"^(\*?) +\d+ +\S+ +\d+ +\d+ +Active +\S+ +\([\d,]+\) +\([\d,]+\) +(\S.*)$", re.MULTILINE)
_PLACE = re.compile(r"^#\d+ .* at (\S.*):(\d+)(?: in .*)?$", re.MULTILINE)


class Kernel(NamedTuple):
    name: str
    file: str | None = None
    line: int | None = None


def variables(env: Mapping[str, str], scratch: str) -> dict[str, str]:
    """None where the user has settings for dumps."""
    if any(re.match(r"CUDA_\w*COREDUMP", name) for name in env):
        return {}
    return {
        "CUDA_ENABLE_USER_TRIGGERED_COREDUMP": "1",
        # The other turns this on unless it is set. The driver then swallows an illegal address, and the test passes.
        "CUDA_ENABLE_COREDUMP_ON_EXCEPTION": "0",
        "CUDA_COREDUMP_PIPE": f"{scratch}/gpu-pipe-%p",
        "CUDA_COREDUMP_FILE": f"{scratch}/gpu-dump-%p",
        "CUDA_COREDUMP_GENERATION_FLAGS": ",".join(f"skip_{part}" for part in _SKIPPED),
    }


def take(ranks: Mapping[int, int | None], scratch: str, folder: str) -> Iterator[Dumped | None]:
    """Of the processes that use a GPU. `ranks` is by pid. Yields None when its caller should wait."""
    pids = [pid for pid in ranks if _ask(f"{scratch}/gpu-pipe-{pid}")]
    processes.send(pids, signal.SIGCONT)  # all at once: the end of one kernel may release another
    start = time.monotonic()
    while pids and time.monotonic() - start < SECONDS:
        yield None
        for pid in list(pids):
            path = f"{scratch}/gpu-dump-{pid}"
            if os.path.exists(path) and os.path.getsize(path) and not _is_open(pid, path):
                pids.remove(pid)
                processes.send([pid], signal.SIGSTOP)
                shutil.move(path, f"{folder}/.gpu-dump-{pid}")
                inner = stacks.inner_rank_of(pid)
                yield Dumped(event="dumped", rank=ranks[pid], inner_rank=inner, pid=pid, file=f".gpu-dump-{pid}")
            elif not os.path.exists(path) and time.monotonic() - start > START_SECONDS:
                pids.remove(pid)


def unasked(ranks: Mapping[int, int], scratch: str) -> Iterator[Finding]:
    """A driver that dumps on an exception all the same may hide that from the program. `ranks` is by pid."""
    for path in glob.glob(f"{glob.escape(scratch)}/gpu-dump-*"):
        yield Finding(
            event="finding",
            rank=ranks.get(int(path.rpartition("-")[2])),
            test=None,
            tool="the driver",
            kind="GPU exception",
            text="it dumped a kernel on an exception; set CUDA_ENABLE_USER_TRIGGERED_COREDUMP=0 to see the error",
            is_failure=True,
            kernel=None,
            frames=[],
            place=None,
        )


def _ask(pipe: str) -> bool:
    with suppress(OSError):
        fd = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
        try:
            return bool(os.write(fd, bytes(1 << 20)))
        finally:
            os.close(fd)
    return False


def _is_open(pid: int, path: str) -> bool:
    return any(os.path.realpath(fd) == path for fd in glob.glob(f"/proc/{pid}/fd/*"))


def reading(debugger: str, dump: str) -> list[str]:
    """The command. `dump` is a name without spaces."""
    return gdb.batch(debugger, ["set filename-display absolute", f"target cudacore {dump}", "info cuda kernels", "bt"])


def kernels(text: str, job: Job) -> list[Kernel]:
    """Those that were running. The stack, and so the line, is that of the first."""
    places = [(file, int(line)) for file, line in _PLACE.findall(text)]
    own = [(path, line) for file, line in places if (path := own_path(job, file))]
    found = []
    for in_focus, name in sorted(_KERNEL_ROW.findall(text), reverse=True):
        found.append(Kernel(name.strip(), *(own or places)[0]) if in_focus and places else Kernel(name.strip()))
    return found
