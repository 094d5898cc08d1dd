"""Finds the records in a file, a folder, a zip or a GitHub run. A zip is never unpacked."""

import io
import os
import stat
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from gpumatrix.errors import UsageError
from gpumatrix.repro.download import downloaded
from gpumatrix.results import Record, load_record
from gpumatrix.results.runs.earlier import EARLIER, earlier_runs
from gpumatrix.store.limits import LARGEST_RESULTS
from gpumatrix.store.outputs import RESULTS_MARK

RECORD = "run.json"
MOST_BYTES = 512 << 20  # of all records and inner zips together
MOST_MEMBERS = 200_000
MOST_FILES_READ = 10_000
DEEPEST_ZIP = 3


class Found(NamedTuple):
    record: Record
    file: Path  # the run.json, or the zip that holds it


def read_records(given: str) -> list[Found]:
    if "://" in given:
        with downloaded(given) as folder:
            found = list(_Reader().folder(folder))
    elif (path := Path(os.path.expanduser(given))).is_dir():
        found = list(_Reader().folder(path))
    elif path.exists():
        found = list(_Reader().file(path))
    else:
        raise UsageError(f"{given!r} does not exist; give a {RECORD}, a results folder, a zip or a GitHub run's URL")
    if not found:
        raise UsageError(f"{given!r} holds no {RECORD}; give the results of `gpumatrix run`")
    return found


class _Reader:
    """Holds the limits that all files of one record share."""

    def __init__(self) -> None:
        self._bytes, self._members, self._files = MOST_BYTES, MOST_MEMBERS, MOST_FILES_READ

    def folder(self, top: Path) -> Iterator[Found]:
        records: list[Path] = []
        zips: list[Path] = []
        for folder, folders, names in os.walk(top):
            if RECORD in names or RESULTS_MARK in names:
                records += [run / RECORD for run in (Path(folder), *earlier_runs(Path(folder)))]
                folders.clear()  # what lies below is the tests' own output
            elif os.path.basename(folder) == "repro" and Path(folder) != top:
                folders.clear()  # our own earlier attempts
            zips += [Path(folder, name) for name in names if name.endswith(".zip")]
        for path in sorted(records or zips):
            if path.is_file() and not path.is_symlink():
                yield from self.file(path)

    def file(self, path: Path) -> Iterator[Found]:
        with path.open("rb") as file:
            if path.suffix == ".zip" or file.peek(2)[:2] == b"PK":
                records = list(self._zip(file, str(path), 1))
            else:
                records = [load_record(self._read(file, str(path), LARGEST_RESULTS), str(path))]
        yield from (Found(record, path.resolve()) for record in records)

    def _zip(self, file: IO[bytes], origin: str, depth: int) -> Iterator[Record]:
        if depth > DEEPEST_ZIP:
            raise UsageError(f"{origin}: zips are nested more than {DEEPEST_ZIP} deep; give the innermost one")
        try:
            with zipfile.ZipFile(file) as archive:
                for member in self._wanted(archive.infolist(), origin):
                    name, is_zip = f"{origin}/{member.filename}", member.filename.endswith(".zip")
                    with archive.open(member) as inner:
                        content = self._read(inner, name, MOST_BYTES if is_zip else LARGEST_RESULTS)
                    if is_zip:
                        yield from self._zip(io.BytesIO(content), name, depth + 1)
                    else:
                        yield load_record(content, name)
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
            raise UsageError(f"{origin} is cut off or is no readable zip ({error}); fetch it again") from None

    def _wanted(self, members: list[zipfile.ZipInfo], origin: str) -> list[zipfile.ZipInfo]:
        self._members -= len(members)
        if self._members < 0:
            raise UsageError(f"{origin} holds more than {MOST_MEMBERS} files; give one session's {RECORD}")
        paths = {PurePosixPath(member.filename.replace("\\", "/")): member for member in members}
        for path in paths:
            if path.is_absolute() or ".." in path.parts:
                raise UsageError(f"{origin} holds {str(path)!r}, which lies outside its folder; do not use this zip")
        wanted = [paths[path] for path in _outermost_records(paths)]
        wanted = wanted or [member for member in members if member.filename.endswith(".zip")]
        for member in wanted:
            _check_member(member, origin)
        return wanted

    def _read(self, file: IO[bytes], origin: str, limit: int) -> bytes:
        content = file.read(min(limit, self._bytes) + 1)
        self._bytes -= len(content)
        self._files -= 1
        if len(content) > limit:
            raise UsageError(f"{origin} is larger than the limit of {limit >> 20} MiB; gpumatrix did not write it")
        if self._bytes < 0 or self._files < 0:
            limits = f"{MOST_BYTES >> 20} MiB or {MOST_FILES_READ} files"
            raise UsageError(f"{origin}: the records pass the limit of {limits}; give one session's {RECORD}")
        return content


def _outermost_records(paths: Iterable[PurePosixPath]) -> list[PurePosixPath]:
    """As in a folder, the tests' own output and our own earlier attempts are passed over."""
    folders = {path.parent for path in paths if path.name == RECORD}
    folders = {folder for folder in folders if "repro" not in folder.parent.parts} or folders
    sessions = {folder for folder in folders if folders.isdisjoint(folder.parents)}
    earlier = {folder for folder in folders if folder.parent in sessions and EARLIER.fullmatch(folder.name)}
    return [folder / RECORD for folder in sorted(sessions | earlier)]


def _check_member(member: zipfile.ZipInfo, origin: str) -> None:
    if stat.S_ISLNK(member.external_attr >> 16):
        raise UsageError(f"{origin}: {member.filename!r} is a symbolic link; do not use this zip")
    # Python expands bzip2 and LZMA a block at a time, however large that turns out.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UsageError(f"{origin}: {member.filename!r} is not stored or deflated; zip the results again")
