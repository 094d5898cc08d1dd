"""Finds what a build or a launch has written into the user's checkout, where gpumatrix may remove nothing."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from gpumatrix.store.outputs import is_output, is_results
from gpumatrix.store.paths import cache

_BINARY = (b"\x7fELF", b"!<arch>")


def binaries_since(checkout: Path, moment: int, in_build_trees: bool) -> Iterator[str]:
    """Yields the binaries that were written after a moment, in nanoseconds.

    Other files may be the user's own edits, and other build trees an editor's.
    """
    return (path for path in in_folders_changed_since(checkout, moment, in_build_trees) if _is_new_binary(path, moment))


def in_folders_changed_since(checkout: Path, moment: int, in_build_trees: bool = False) -> Iterator[str]:
    """The files of each folder that has gained or lost an entry. An empty folder stands for itself."""
    our_cache = str(cache())
    for folder, folders, files in os.walk(checkout):
        entries = {*folders, *files}
        is_skipped = is_output(folder, entries) and not (in_build_trees and "CMakeFiles" in entries)
        if folder != str(checkout) and (is_skipped or is_results(entries) or folder == our_cache):
            folders.clear()
            continue
        folders[:] = set(folders) - {".git", "__pycache__"}
        with suppress(OSError):
            if os.stat(folder).st_mtime_ns >= moment:
                yield from [os.path.join(folder, name) for name in files] if entries else [folder]


def _is_new_binary(path: str, moment: int) -> bool:
    with suppress(OSError):
        if os.path.isfile(path) and os.lstat(path).st_mtime_ns >= moment:
            with open(path, "rb") as file:
                return file.read(8).startswith(_BINARY)
    return False


def backdate(binaries: Iterable[str], checkout: Path) -> None:
    """Makes these binaries look old, so that the build tool makes them again."""
    for path in binaries:
        with suppress(OSError):
            if Path(path).resolve().is_relative_to(checkout) and _is_new_binary(path, 0):
                os.utime(path, (1, 1))
