"""Tells the files that lie beside the code and are none: logs, and what earlier runs and their launches wrote."""

import json
import os
import re
import stat
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from gpumatrix.store.outputs import CODE
from gpumatrix.store.paths import cache, digest, read_state, write_whole

MOST_RUNS = 200  # how many runs are remembered
PROGRAM_TEXT = (*CODE, ".py", ".sh", ".cmake", "CMakeLists.txt", "Makefile", ".toml", ".ini", ".cfg")
# What people, schedulers, crashes and profilers leave beside the code.
_LOG = re.compile(r"(\.(log|swp|pyc|gcda|nsys-rep)|~|/(nohup\.out|slurm-[\d_]+\.out|core(\.\d+)?|\.coverage[^/]*))$")


class _PastRuns(TypedDict):
    times: list[tuple[int, int]]  # the spans in which launches could write into the checkout
    outputs: list[str]  # the files to which a run's own output went


class NonCodeFiles:
    """Recognises the files of one checkout that are no code, from their names and from what earlier runs noted."""

    def __init__(self, top: Path) -> None:
        self._file = cache() / "state" / f"runs-{digest(top)}.json"
        known = read_state(self._file, _PastRuns)
        self._times = known.get("times", [])
        self._first = min((started for started, _ in self._times), default=float("inf"))
        self._outputs = [*known.get("outputs", ()), *_redirections(top)]

    def is_output(self, path: str) -> bool:
        """Says whether the output of this run, or of an earlier one, went to the file."""
        return path in self._outputs

    def is_log(self, path: str) -> bool:
        return self.is_output(path) or bool(_LOG.search(path, path.rfind("/")))

    def includes(self, path: str, changed: int) -> bool:
        """Decides whether a file is no code, given its change time in nanoseconds."""
        if self.is_log(path):
            return True
        if changed < self._first or path.endswith(PROGRAM_TEXT):
            return False
        return any(started <= changed <= ended for started, ended in self._times)

    def note_run(self, launches: tuple[float, float] | None) -> None:
        """Remembers where this run's output went, and when its launches could write here, if they could."""
        times = [*self._times, *([[round(each * 1e9) for each in launches]] if launches else [])]
        outputs = list(dict.fromkeys(self._outputs))
        with suppress(OSError):
            write_whole(self._file, json.dumps({"times": times[-MOST_RUNS:], "outputs": outputs[-MOST_RUNS:]}))


def _redirections(top: Path) -> list[str]:
    """Returns the files in the checkout that our output goes to, by `>` or through a program such as tee."""
    ours = {_target(f"/proc/self/fd/{number}") for number in (1, 2)}
    files = set(ours)
    if any(each.startswith("pipe:") for each in ours):
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            if _target(f"/proc/{pid}/fd/0") in ours - {""}:
                with suppress(OSError):
                    descriptors = list(Path(f"/proc/{pid}/fd").iterdir())
                    files |= {_target(str(each)) for each in descriptors if each.lstat().st_mode & stat.S_IWUSR}
    return sorted(each for each in files if each.startswith(os.path.join(top, "")))


def _target(link: str) -> str:
    with suppress(OSError):
        return os.readlink(link)
    return ""
