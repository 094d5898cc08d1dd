"""CMake keeps the first value of every option and the first answer of every check, until its cache is removed."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from gpumatrix.execution.changes import Changes
from gpumatrix.store.outputs import CODE
from gpumatrix.store.paths import remove

CACHE = "CMakeCache.txt"
_CMAKE_FILE = re.compile(r"(CMakeLists\.txt|\.cmake(\.in)?|CMake(User)?Presets\.json)$")
_SOURCE = re.compile(rb"^CMAKE_HOME_DIRECTORY:INTERNAL=(.*)$", re.MULTILINE)
_REGENERATION = re.compile(rb"^build build\.ninja.*: RERUN_CMAKE .*$", re.MULTILINE)


def find(folders: Iterable[Path], sources: Sequence[str]) -> list[Path]:
    """The trees in these folders that were configured from the project, whose paths are `sources`."""
    trees = []
    for top in folders:
        for folder, subfolders, names in os.walk(top):
            if CACHE in names and "CMakeFiles" in subfolders and _is_made_from(Path(folder), sources):
                trees.append(Path(folder))
            subfolders[:] = set(subfolders) - {".git", "CMakeFiles", "site-packages"}
    return trees


def _is_made_from(tree: Path, sources: Sequence[str]) -> bool:
    found = _SOURCE.search(_read(tree / CACHE))
    return found is not None and any(Path(os.fsdecode(found[1])).is_relative_to(source) for source in sources)


def is_outdated(tree: Path, changes: Changes) -> bool:
    """Code that came or went counts too: globs, `find_path` and `check_include_file` look for it."""
    if any(map(_CMAKE_FILE.search, changes.paths)) or any(path.endswith(CODE) for path in changes.came_or_went):
        return True
    # CMake lists what else it read, such as an included file of another name.
    listed = b" ".join([*_REGENERATION.findall(_read(tree / "build.ninja")), _read(tree / "CMakeFiles/Makefile.cmake")])
    names = set(re.findall(rb'/([^/\s"]+)(?![^\s"])', listed))
    return any(os.fsencode(os.path.basename(path)) in names for path in changes.paths)


def unconfigure(tree: Path, objects_too: bool = False) -> None:
    """The build files go too: they would run CMake by themselves, and without the options that it was given."""
    for name in ("build.ninja", "Makefile", CACHE, *(["CMakeFiles"] if objects_too else [])):
        with suppress(FileNotFoundError):
            remove(tree / name)


def _read(path: Path) -> bytes:
    with suppress(OSError):
        return path.read_bytes()
    return b""
