"""Tells whether two runs had the same code, in git or outside it."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache as once
from pathlib import Path

from gpumatrix.store import sources
from gpumatrix.store.git import git, split_paths
from gpumatrix.store.outputs import CODE, is_output, is_results, without_report
from gpumatrix.store.paths import cache, digest, read_state, write_whole

MOST_RUNS = 200  # whose times are kept
# What people and schedulers leave beside the code.
_LEFTOVERS = (".log", ".out", ".swp", "~", ".pyc")
_PROGRAM_TEXT = (*CODE, ".py", ".sh", ".cmake", "CMakeLists.txt", "Makefile", ".toml", ".ini", ".cfg")


def changes_in(top: Path) -> tuple[list[str], list[str]]:
    """The tracked files that differ from the commit, and the untracked files that may be code."""
    status = split_paths(git(top, "status", "--porcelain", "-z", "--untracked-files=all", "--no-renames"))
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


def of_folder(folder: Path) -> str:
    """The fingerprint of a project that is not in git."""
    return sources.Scan(_without_leftovers(folder, sources.files_in([folder])), "project", folder).digest


def note_run(top: Path, started: float, ended: float) -> None:
    """What is written into the checkout meanwhile is its launches' output, and not a change of the code."""
    with suppress(OSError):
        write_whole(_runs_file(top), json.dumps({"runs": [*_runs(top), (started, ended)][-MOST_RUNS:]}))


def _runs_file(top: Path) -> Path:
    return cache() / "state" / f"runs-{digest(top)}.json"


def _runs(top: Path) -> list[tuple[float, float]]:
    return list(read_state(_runs_file(top), dict[str, list[tuple[float, float]]]).get("runs", ()))


def _without_leftovers(top: Path, paths: Iterable[str]) -> list[str]:
    runs = _runs(top)
    first = min((started for started, _ in runs), default=float("inf"))

    def is_from_a_run(path: str) -> bool:
        try:
            written = os.lstat(path).st_mtime
        except OSError:
            return False
        return written >= first and any(started <= written <= ended for started, ended in runs)

    kept = (path for path in paths if not path.endswith(_LEFTOVERS))
    return [path for path in kept if not runs or path.endswith(_PROGRAM_TEXT) or not is_from_a_run(path)]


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
