"""Tells whether the project's code that runs between a process's imports is still what a fresh process has run.

One module can change another, as by registering an operator. In a fork such a change shows before the module is
imported. So code that runs before the last import might pass warm only, and it must have run fresh once.
"""

from __future__ import annotations

import ast
import zlib
from contextlib import suppress
from typing import Dict, Iterable, Mapping, Tuple

# By path: a checksum of the file, the signatures of its head and of all of it, and whether all of it counts.
OwnCode = Dict[str, Tuple[int, int, int, bool]]
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Signatures:
    """A file's signature covers what runs when it is imported. Its head ends with its last import."""

    def __init__(self, is_exact: bool = False) -> None:
        """With `is_exact`, every byte counts."""
        self._is_exact = is_exact
        self._checksums: dict[str, int | None] = {}
        self._by_checksum: dict[int, tuple[int, int]] = {}

    def of_files(self, files: Mapping[str, bool], known: OwnCode) -> OwnCode:
        """`files` says of each whether all of it counts. Those that are gone are left out."""
        self._by_checksum.update({checksum: (head, whole) for checksum, head, whole, _ in known.values()})
        found = {}
        for path, is_whole in files.items():
            if (checksum := self._read(path)) is not None:
                found[path] = (checksum, *self._by_checksum[checksum], is_whole)
        return found

    def first_change(self, files: Mapping[str, bool], known: OwnCode) -> str | None:
        """The first of these files whose signature is not among the known ones."""
        accepted = {signature for entry in known.values() for signature in entry[1:3]}
        for path, (_, head, whole, is_whole) in self.of_files(files, known).items():
            if (whole if is_whole else head) not in accepted:
                return path
        return None

    def _read(self, path: str) -> int | None:
        if path not in self._checksums:
            self._checksums[path] = None
            with suppress(OSError), open(path, "rb") as file:
                self._checksums[path] = checksum = zlib.crc32(source := file.read())
                if checksum not in self._by_checksum:
                    self._by_checksum[checksum] = (not self._is_exact and _signatures(source)) or (checksum, checksum)
        return self._checksums[path]


def _signatures(source: bytes) -> tuple[int, int] | None:
    try:
        statements = _without_bodies(ast.parse(source).body)
    except (SyntaxError, ValueError, RecursionError):  # an extension, or a later Python's code
        return None
    texts = [ast.dump(each) for each in statements]
    end = max((index + 1 for index, each in enumerate(statements) if _has_import(each)), default=0)
    return zlib.crc32(str(texts[:end]).encode()), zlib.crc32(str(texts).encode())


def _without_bodies(statements: Iterable[ast.stmt]) -> list[ast.stmt]:
    """Leaves out plain values and texts, and the bodies of the functions that import nothing."""
    kept = []
    for each in statements:
        if isinstance(each, ast.ClassDef):
            each.body = _without_bodies(each.body)
        elif isinstance(each, _FUNCTIONS) and not _has_import(each):
            each.body = []
        if _has_import(each) or any(
            isinstance(node, (ast.Attribute, ast.Call, ast.Subscript)) for node in ast.walk(each)
        ):
            kept.append(each)
    return kept


def _has_import(statement: ast.stmt) -> bool:
    return any(isinstance(node, (ast.Import, ast.ImportFrom)) for node in ast.walk(statement))
