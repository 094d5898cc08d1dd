"""Tells whether a file that came or went changes what the code includes.

Build tools watch the headers that a compiler found, and not the places where it looked in vain.

ninja's log is read here because both other ways cost too much. `ninja -t deps` needs the environment's ninja, and
prints each header again for every object. And since a header may have any name, emptying the tree for each would mean a
whole build for any new file.
"""

import os
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from gpumatrix.store.outputs import CODE, COMPILED
from gpumatrix.store.paths import walk
from gpumatrix.store.sources import Changes

_NINJA_RECORD = ".ninja_deps"
_DIRECTIVE = re.compile(rb"^[ \t]*#[ \t]*(\w+)((?:.*\\\r?\n)*.*)", re.MULTILINE)
_QUOTED = re.compile(rb'[<"]([^<>"\n]+)[>"]')
_LARGEST_SEARCHED = 4 << 20  # larger code is generated data


def may_resolve_otherwise(changes: Changes, trees: Sequence[Path]) -> bool:
    """Whether a file that came or went may change what untouched code includes. `trees` hold what was built."""
    came_or_went = _header_names(changes.came_or_went)
    if not came_or_went:
        return False
    records = list(_dependency_records(trees))
    included = {name for record in records for name in _names_in_record(record)}
    if included & _header_names(changes.added):
        return True
    # ninja's record has every header that was found, so only a test such as __has_include can have another answer.
    told_by_record = {b"include"} if any(record.name == _NINJA_RECORD for record in records) else set()
    code = _unchanged_code(changes)
    return any(came_or_went.intersection(_names_in_directives(path, told_by_record)) for path in code)


def are_recorded(trees: Sequence[Path]) -> bool:
    """Whether the build tool keeps track of the headers that were included."""
    return any(_dependency_records(trees))


def are_included(changes: Changes) -> bool:
    """Whether any code includes one of the edited files."""
    edited = {os.fsencode(os.path.basename(path)) for path in changes.edited}
    code = _unchanged_code(changes)
    return any(edited.intersection(_names_in_directives(path, set())) for path in code)


def _header_names(paths: Iterable[str]) -> set[bytes]:
    """The names that may be headers', which can have any suffix or none."""
    return {os.fsencode(os.path.basename(path)) for path in paths if not path.endswith(COMPILED)}


def _unchanged_code(changes: Changes) -> list[str]:
    small = (path for path, file in changes.unchanged.items() if file.size <= _LARGEST_SEARCHED)
    return [path for path in small if path.removesuffix(".in").endswith(CODE)]


def _dependency_records(trees: Iterable[Path]) -> Iterator[Path]:
    for tree in trees:
        for folder, _, names in walk(tree):
            yield from (Path(folder, name) for name in names if name == _NINJA_RECORD or name.endswith(".d"))


def _names_in_record(record: Path) -> set[bytes]:
    data = _read(record)
    paths = _ninja_paths(data) if record.name == _NINJA_RECORD else re.findall(rb"(?:\\ |\S)+", data)
    return {os.path.basename(path).replace(b"\\ ", b" ") for path in paths}


def _ninja_paths(data: bytes) -> Iterator[bytes]:
    """Yields the paths in ninja's log of dependencies.

    After the file's header, each entry has its size. With the top bit clear, a padded path and a checksum follow.
    """
    position = len(b"# ninjadeps\n") + 4
    while position + 4 <= len(data):
        (word,) = struct.unpack_from("=I", data, position)
        start = position + 4
        position = start + (word & 0x7FFFFFFF)
        if not word >> 31:
            yield data[start : position - 4].rstrip(b"\0")


def _names_in_directives(path: str, without: set[bytes]) -> Iterator[bytes]:
    for directive, text in _DIRECTIVE.findall(_read(Path(path))):
        if directive not in without:
            yield from map(os.path.basename, _QUOTED.findall(text))


def _read(path: Path) -> bytes:
    with suppress(OSError):
        return path.read_bytes()
    return b""
