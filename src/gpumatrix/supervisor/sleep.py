"""Says for how long the kernel will let a thread sleep, by the system call that it is in."""

from __future__ import annotations

import math
import os
import re
import struct
import time
from contextlib import suppress

from . import processes

POLLING_SECONDS = 2  # a thread that wakes sooner only looks whether it has work
# By processor: the calls without a time limit, then those with the place of one in milliseconds, or of a timespec.
_CALLS: dict[str, tuple[set[int], dict[int, int], dict[int, int]]] = {
    "x86_64": (
        {0, 19, 34, 43, 45, 47, 61, 130, 247, 288},
        {7: 2, 232: 3, 281: 3},
        {23: 4, 35: 0, 202: 3, 230: 2, 270: 4, 271: 2},
    ),
    "aarch64": ({63, 65, 95, 133, 202, 207, 212, 242, 260}, {22: 3}, {72: 4, 73: 2, 98: 3, 101: 0, 115: 2}),
}
_UNLIMITED, _IN_MILLISECONDS, _IN_TIMESPEC = _CALLS.get(os.uname().machine, (set(), {}, {}))


def seconds_left(pid: int, thread: int) -> float:
    """Infinite for a wait without a limit, and 0 for a thread that runs, or of which nothing is known."""
    number, *words = processes.read(pid, f"task/{thread}/syscall").split() or [""]
    if not number.isdigit() or len(words) < 6:
        return 0
    call, arguments = int(number), [int(word, 16) for word in words]
    if call in _IN_MILLISECONDS:
        milliseconds = arguments[_IN_MILLISECONDS[call]] & 0xFFFFFFFF
        return math.inf if milliseconds >> 31 else milliseconds / 1000
    if call in _IN_TIMESPEC:
        address = arguments[_IN_TIMESPEC[call]]
        return _until(pid, address) if address else math.inf
    return math.inf if call in _UNLIMITED else 0


def _until(pid: int, address: int) -> float:
    """Reads a span of time, or a moment on either clock. In doubt it takes the shortest that this may mean."""
    with suppress(OSError, struct.error), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        (seconds,) = struct.unpack("q", os.pread(memory.fileno(), 8, address))
        return float(min(seconds + 1 - now for now in (0, time.monotonic(), time.time()) if seconds + 2 >= now))
    return 0


def wake_ups(pid: int, thread: int) -> int:
    return sum(map(int, re.findall(r"ctxt_switches:\s*(\d+)", processes.read(pid, f"task/{thread}/status"))))


def cpu_seconds(pid: int) -> float:
    fields = processes.read(pid, "stat").rpartition(")")[2].split()
    return sum(map(int, fields[11:13])) / os.sysconf("SC_CLK_TCK")
