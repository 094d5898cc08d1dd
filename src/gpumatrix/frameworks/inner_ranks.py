"""Finds the rank that a test blames, where the test has started ranks of its own."""

import re
import signal
from collections.abc import Mapping
from typing import TYPE_CHECKING

from gpumatrix.frameworks.base import Exit

if TYPE_CHECKING:
    from gpumatrix.supervisor.launchers.base import Launcher

TORCHRUN = re.compile(r"Root Cause.*?rank\s*: (?P<rank>\d+).*?exitcode\s*: (?P<status>-?\d+)", re.DOTALL)
_TORCH_SPAWN = re.compile(r"[Pp]rocess (?P<rank>\d+) terminated with (signal (?P<name>SIG\w+)|exit code|the following)")
_DUMPED_CORE = 0x80  # a wait status has this bit beside its signal


def blamed_in(output: str, launcher: "Launcher", by_pid: Mapping[int, int] | None = None) -> Exit | None:
    """The rank that the output blames, with its status if that is told. `by_pid` has the ranks of known processes."""
    if found := TORCHRUN.search(output):
        return Exit(int(found["rank"]), int(found["status"]))
    if found := _TORCH_SPAWN.search(output):
        known = signal.Signals.__members__.get(found["name"] or "")
        return Exit(int(found["rank"]), -known.value if known else None)
    for pattern in launcher.blames:
        if found := pattern.search(output):
            said = found.groupdict()
            rank = int(said["rank"]) if "rank" in said else (by_pid or {}).get(int(said.get("pid", 0)))
            if rank is not None or "signal" in said:
                return Exit(rank, -(int(said["signal"]) & ~_DUMPED_CORE) if "signal" in said else None)
    return None
