"""Tells the folders that tools made, such as build trees and environments, from source folders that a tool ran in."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from gpumatrix.store.git import git, split_paths

COMPILED = (".c", ".cc", ".cpp", ".cxx", ".c++", ".cu")
CODE = (*COMPILED, ".h", ".hh", ".hpp", ".hxx", ".h++", ".cuh", ".inc", ".inl", ".ipp", ".tpp", ".tcc", ".def")
RESULTS_MARK = ".gpumatrix-results"
SESSION_FILES = frozenset({"run.json", "junit.xml", "report.html"})
REPORT_FILES = frozenset({"timings.json", "junit.xml", "report.html"})

_TOOL_FOLDERS = {".nox", ".tox", ".hypothesis", "node_modules", "CMakeFiles", "conda-meta"}
# Each mark counts only beside one of these. Alone, it has strayed there.
_MARKS = {"CMakeCache.txt": {"CMakeFiles"}, "pyvenv.cfg": {"bin", "lib"}, "conda-meta": {"bin", "lib"}}
_PROJECT_FILES = {"CMakeLists.txt", "meson.build", "pyproject.toml", "setup.py"}
_CACHE_SIGNATURE = b"Signature: 8a477f597d28d172789f06886806bc55"


def is_results(entries: Collection[str]) -> bool:
    """Whether these are the entries of a session's results. A CI artifact may have lost the hidden mark."""
    return RESULTS_MARK in entries or all(name in entries for name in SESSION_FILES)


def without_report(files: Collection[str]) -> Collection[str]:
    """The files of a folder, less those that `report` has written there."""
    return set(files) - REPORT_FILES if REPORT_FILES.issubset(files) else files


def is_made_by_tool(folder: str, entries: Collection[str]) -> bool:
    """Whether the folder is a build tree, an environment, a cache or a session's results."""
    return is_results(entries) or is_output(folder, entries)


def is_output(folder: str, entries: Collection[str]) -> bool:
    if os.path.basename(folder) in _TOOL_FOLDERS:
        return True
    if not _PROJECT_FILES.isdisjoint(entries):
        return False
    if any(mark in entries and not company.isdisjoint(entries) for mark, company in _MARKS.items()):
        return True
    return "CACHEDIR.TAG" in entries and _is_tagged(folder)


def _is_tagged(folder: str) -> bool:
    with suppress(OSError), Path(folder, "CACHEDIR.TAG").open("rb") as tag:
        return tag.read(len(_CACHE_SIGNATURE)) == _CACHE_SIGNATURE
    return False


def sources_among_output(folder: str, entries: Collection[str]) -> list[str]:
    """Lists the source files in a tool's folder: those that git knows, or else its code if some is right in it."""
    if tracked := split_paths(git(Path(folder), "ls-files", "-z", "--recurse-submodules")):
        untracked = split_paths(git(Path(folder), "ls-files", "-z", "--others", "--exclude-standard"))
        return [os.path.join(folder, name) for name in tracked + untracked]
    if not any(name.endswith(COMPILED) for name in entries):
        return []
    is_ignored = git(Path(folder), "check-ignore", "--quiet", ".") is not None
    return [] if is_ignored else _code_in(folder)


def _code_in(top: str) -> list[str]:
    found = []
    for folder, folders, files in os.walk(top):
        folders[:] = sorted(set(folders) - _TOOL_FOLDERS)
        found += [os.path.join(folder, name) for name in sorted(files) if name.endswith(CODE)]
    return found
