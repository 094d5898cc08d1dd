"""Reads the limits that this process's cgroups put on it, in either version of them. Slurm's lie above our own."""

from __future__ import annotations

import os
import re
from contextlib import suppress

ROOT, MEMBERSHIP = "/sys/fs/cgroup", "/proc/self/cgroup"
_NO_LIMIT = 1 << 60  # bytes; version 1 has no word for that


def memory_limit() -> int | None:
    """In MiB."""
    texts = _read("memory", "memory.max", "memory.limit_in_bytes")
    return min((int(text) >> 20 for text in texts if text.isdecimal() and int(text) < _NO_LIMIT), default=None)


def core_limit() -> int | None:
    quotas = (text.split() for text in _read("cpu", "cpu.max"))
    return min((max(1, int(quota) // int(period)) for quota, period in quotas if quota != "max"), default=None)


def kills_for_memory() -> int:
    """Counts the processes of our own cgroup that the kernel has killed for lack of memory."""
    texts = _read("memory", "memory.events", "memory.oom_control")
    found = re.search(r"^oom_kill (\d+)", texts[0], re.MULTILINE) if texts else None
    return int(found[1]) if found else 0


def _read(controller: str, *names: str) -> list[str]:
    """Reads these files in our own cgroup, and then in each above it. A container may see only the top one."""
    texts = []
    for top, path in _memberships(controller):
        parts = [part for part in path.split("/") if part]
        for depth in range(len(parts), -1, -1):
            for name in names:
                with suppress(OSError), open(os.path.join(top, *parts[:depth], name)) as file:
                    texts.append(file.read().strip())
    return texts


def _memberships(controller: str) -> list[tuple[str, str]]:
    """Lists the top folder and our own path, for each hierarchy that may have the controller."""
    try:
        with open(MEMBERSHIP) as file:
            rows = [line.rstrip("\n").split(":", 2) for line in file]
    except OSError:
        return []
    return [(os.path.join(ROOT, own), path) for _, own, path in rows if not own or controller in own.split(",")]
