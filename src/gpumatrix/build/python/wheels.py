"""Reads a wheel that was built from the project's source."""

import os
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from email.parser import BytesParser
from pathlib import Path

from gpumatrix.errors import UsageError, suggest
from gpumatrix.store.outputs import CODE
from gpumatrix.store.pins import python_name

_METADATA = re.compile(r"[^/]+\.(dist-info|data)/")
_MODULE = re.compile(r"(\.py[ic]?|\.(cpython-[\w-]+|abi3)\.so)$")


@dataclass(frozen=True)
class Wheel:
    name: str
    line: str  # asks pip for it, with its extras
    requires: tuple[str, ...]
    modules: tuple[str, ...]  # the top-level ones
    with_built_data: tuple[str, ...]  # of those, the packages into which the build has put libraries or data
    origins: dict[str, str]  # by top-level file or folder: the one in the source that it came from


def read_wheel(file: Path, extras: Sequence[str], source_files: Sequence[str]) -> Wheel:
    with zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        path = next(name for name in names if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
        metadata = BytesParser().parsebytes(archive.read(path), headersonly=True)
    name = python_name(metadata["Name"])
    known = [python_name(each) for each in metadata.get_all("Provides-Extra", [])]
    for extra in extras:
        if python_name(extra) not in known:  # pip would only warn
            raise UsageError(f"environment.install: {name} has no extra {extra!r}; {suggest(extra, known)}")
    files = [each for each in names if not _METADATA.match(each) and not each.endswith("/")]
    return Wheel(
        name,
        line=f"{name}[{','.join(extras)}] @ {file.as_uri()}",
        requires=tuple(sorted(metadata.get_all("Requires-Dist", []))),
        modules=_top_modules(files),
        with_built_data=_top_modules(_built_data(files, source_files)),
        origins=_origins(files, source_files),
    )


def _top_modules(files: Sequence[str]) -> tuple[str, ...]:
    return tuple(sorted({re.split(r"[./]", each)[0] for each in files}))


def _built_data(files: Sequence[str], source_files: Sequence[str]) -> list[str]:
    """A library counts even where an earlier build has left one in the source."""
    in_source = {os.path.basename(path) for path in source_files if not path.endswith(".so")}
    data = [each for each in files if "/" in each and not _MODULE.search(each) and not each.endswith(CODE)]
    return [each for each in data if os.path.basename(each) not in in_source]


def _origins(files: Sequence[str], source_files: Sequence[str]) -> dict[str, str]:
    """By the first Python file of each that the source has too."""
    candidates = sorted((path for path in source_files if path.endswith(".py")), key=len)
    origins = {}
    for file in files:
        top = file.partition("/")[0]
        if top in origins or not file.endswith(".py"):
            continue
        if original := next((path for path in candidates if path.endswith(f"/{file}")), None):
            origins[top] = original.removesuffix(file) + top
    return origins
