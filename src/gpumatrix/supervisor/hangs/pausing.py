"""Tells whether a debugger may stop a process for a moment without the process noticing."""

from __future__ import annotations

import os
import re
import struct
from contextlib import suppress

from .. import processes
from ..launchers import LAUNCHERS
from . import gdb

# Where the kernel has a thread wait in a call that may fail with EINTR after a stop.
_EASILY_WOKEN = re.compile(r"epoll|ep_poll|sigtimedwait|semtimedop|sk_wait|skb_|unix_stream|accept|wait_woken|aio")
_STACK_WORDS = 64  # which hold the address of the system call's caller


class Libraries:
    """What a process has loaded, by address."""

    def __init__(self, pid: int) -> None:
        code = re.findall(r"^(\w+)-(\w+) ..x. \S+ \S+ \S+ +(.+)$", processes.read(pid, "maps"), re.MULTILINE)
        self._ranges = [(range(int(start, 16), int(end, 16)), os.path.basename(path)) for start, end, path in code]

    def has_at(self, address: int, *libraries: re.Pattern[str]) -> bool:
        name = next((name for addresses, name in self._ranges if address in addresses), "")
        return any(each.match(name) for each in libraries)


def is_safe_to_pause(pid: int, debugger: str) -> bool:
    if gdb.is_for_cuda(debugger) and "/libcuda.so" in processes.read(pid, "maps"):
        return False
    # MPI's own threads are always in such a call, and simply make it again.
    threads = [
        each for each in processes.threads(pid) if _EASILY_WOKEN.search(processes.read(pid, f"task/{each}/wchan"))
    ]
    libraries, of_mpi = Libraries(pid), [launcher.own_libraries for launcher in LAUNCHERS.values()]
    return all(any(libraries.has_at(word, *of_mpi) for word in _top_of_stack(pid, thread)) for thread in threads)


def _top_of_stack(pid: int, thread: int) -> tuple[int, ...]:
    with suppress(OSError, ValueError, struct.error), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        *_, stack_pointer, _ = processes.read(pid, f"task/{thread}/syscall").split()
        return struct.unpack(f"{_STACK_WORDS}Q", os.pread(memory.fileno(), 8 * _STACK_WORDS, int(stack_pointer, 16)))
    return ()
