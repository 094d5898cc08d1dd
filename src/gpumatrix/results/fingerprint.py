"""Tells whether two runs had the same code, in git or outside it."""

import json
import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from functools import cache as once
from pathlib import Path
from typing import TypedDict

from gpumatrix.results.record import Source
from gpumatrix.store import sources
from gpumatrix.store.git import git, repository_of, split_paths
from gpumatrix.store.outputs import CODE, is_output, is_results, without_report
from gpumatrix.store.paths import cache, digest, read_state, write_whole

MOST_RUNS = 200  # whose times are kept
# What people and schedulers leave beside the code.
_LEFTOVER = re.compile(r"(\.log|\.swp|~|\.pyc|/nohup\.out|/slurm-[\d_]+\.out)$")
_PROGRAM_TEXT = (*CODE, ".py", ".sh", ".cmake", "CMakeLists.txt", "Makefile", ".toml", ".ini", ".cfg")


def changes_in(top: Path, with_untracked: bool = True) -> tuple[list[str], list[str]]:
    """The tracked files that differ from the commit, and the untracked files that may be code."""
    which = "all" if with_untracked else "no"
    status = split_paths(git(top, "status", "--porcelain", "-z", f"--untracked-files={which}", "--no-renames"))
    tracked = {entry[len("XY ") :] for entry in status if not entry.startswith("??")}
    untracked = [entry[len("XY ") :].removesuffix("/") for entry in status if entry.startswith("??")]
    kept = _without_leftovers(top, [os.path.join(top, name) for name in _outside_outputs(top, untracked)])
    start = os.path.join(top, "")
    return sorted(tracked), sorted({path.removeprefix(start) for path in kept} - tracked)


def hashes_of(top: Path, names: Iterable[str]) -> dict[str, str]:
    """By name. That of a file which is gone is empty."""
    paths = {name: os.path.join(top, name) for name in names}
    index = sources.Scan(paths.values(), ["changes", top]).index
    return {
        name: index[path].content if path in index and not os.path.islink(path) else _hash(path)
        for name, path in paths.items()
    }


def _hash(path: str) -> str:
    if os.path.islink(path):
        return f"link-{digest(os.readlink(path))}"
    if not os.path.exists(os.path.join(path, ".git")):
        return ""
    tracked, untracked = changes_in(Path(path))  # a submodule
    return digest(git(Path(path), "rev-parse", "HEAD"), hashes_of(Path(path), [*tracked, *untracked]))


class Edits:
    """Notices the tracked files that are edited during a run."""

    def __init__(self, folder: Path, source: Source, started: float) -> None:
        self._top = repository_of(folder) if source.commit else None
        self._commit, self._started = source.commit, started
        self._changed_before = (
            changes_in(self._top, with_untracked=False)[0] if self._top and source.fingerprint else []
        )

    def so_far(self) -> list[str]:
        if not self._top:
            return []
        # Against the recorded commit, so that a checkout of another one counts too.
        changed = split_paths(git(self._top, "diff", "--name-only", "--no-renames", "-z", str(self._commit), "--"))
        return sorted(name for name in {*changed, *self._changed_before} if self._is_edited(self._top, name))

    def _is_edited(self, top: Path, name: str) -> bool:
        if not os.path.lexists(top / name):
            return name not in self._changed_before
        return not os.path.isdir(top / name) and os.lstat(top / name).st_ctime >= self._started


def of_folder(folder: Path) -> str:
    """The fingerprint of a project that is not in git."""
    return sources.Scan(sources.files_in([folder]), "project", folder, unless=_Leftovers(folder).has).digest


class _Leftovers:
    """Tells the files that lie beside the code, and are none: logs, and what earlier runs and their launches wrote."""

    def __init__(self, top: Path) -> None:
        self._file = cache() / "state" / f"runs-{digest(top)}.json"
        known = read_state(self._file, _Runs)
        self._times = known.get("times", [])
        self._first = min((started for started, _ in self._times), default=float("inf"))
        self._outputs = [*known.get("outputs", ()), *_redirections(top)]

    def has(self, path: str, changed: int) -> bool:
        """`changed` is the file's change time, in nanoseconds."""
        if path in self._outputs or _LEFTOVER.search(path, len(path) - 40):
            return True
        if changed < self._first or path.endswith(_PROGRAM_TEXT):
            return False
        return any(started <= changed <= ended for started, ended in self._times)

    def note_run(self, launches: tuple[float, float] | None) -> None:
        times = [*self._times, *([[round(each * 1e9) for each in launches]] if launches else [])]
        outputs = list(dict.fromkeys(self._outputs))
        with suppress(OSError):
            write_whole(self._file, json.dumps({"times": times[-MOST_RUNS:], "outputs": outputs[-MOST_RUNS:]}))


class _Runs(TypedDict):
    times: list[tuple[int, int]]  # in which launches could write into the checkout
    outputs: list[str]  # the files to which a run's own output went


def note_run(top: Path, launches: tuple[float, float] | None) -> None:
    """`launches` is the span of time in which they could write into the checkout, if they could."""
    _Leftovers(top).note_run(launches)


def _redirections(top: Path) -> list[str]:
    """The files in the checkout that our output goes to, by `>` or through a program such as tee."""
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


def _without_leftovers(top: Path, paths: list[str]) -> list[str]:
    if not paths:
        return []
    leftovers, kept = _Leftovers(top), []
    for path in paths:
        with suppress(OSError):
            if not leftovers.has(path, os.lstat(path).st_ctime_ns):
                kept.append(path)
    return kept


def _outside_outputs(top: Path, names: list[str]) -> list[str]:
    """Those that are neither gpumatrix's results nor in a build tree or an environment."""

    @once
    def sources_in(folder: str) -> frozenset[str]:
        parent, name = os.path.split(folder)
        if folder and name not in sources_in(parent):
            return frozenset()
        try:
            entries = set(os.listdir(top / folder))
        except OSError:
            return frozenset()
        if folder and (is_results(entries) or is_output(str(top / folder), entries)):
            return frozenset()
        return frozenset(without_report(entries))

    return [name for name in names if os.path.basename(name) in sources_in(os.path.dirname(name))]
