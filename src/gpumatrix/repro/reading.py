"""Finds the records in a file, a folder, a zip or a GitHub run. A zip is never unpacked."""

import io
import os
import re
import shutil
import stat
import subprocess
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from gpumatrix.errors import Unavailable, UsageError
from gpumatrix.results import Record, load_record
from gpumatrix.results.runs.earlier import EARLIER, earlier_runs
from gpumatrix.store.limits import LARGEST_RESULTS
from gpumatrix.store.outputs import RESULTS_MARK

RECORD = "run.json"
MOST_BYTES = 512 << 20  # of all records and inner zips together
MOST_MEMBERS = 200_000
MOST_FILES_READ = 10_000
DEEPEST_ZIP = 3
LARGEST_DOWNLOAD = 4 << 30
# As gpu.yml names them, and as the default of --out suggests. Others may be large, and gh stops at one that is no zip.
_OURS = ("*-results-*-attempt-*", "gpumatrix-results*")
_BY_HAND = "download the artifact's zip from the run's page and give that"
_RUN = re.compile(r"https://([\w.-]+)/(\w[\w.-]*/[\w.-]+)/actions/runs/([0-9]+)(?:[/?#].*)?")


class FoundRecord(NamedTuple):
    record: Record
    file: Path  # the run.json, or the zip that holds it


def read_records(given: str) -> list[FoundRecord]:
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
    """Reads records, within the limits that all of their files share."""

    def __init__(self) -> None:
        self._bytes, self._members, self._files = MOST_BYTES, MOST_MEMBERS, MOST_FILES_READ

    def folder(self, top: Path) -> Iterator[FoundRecord]:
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

    def file(self, path: Path) -> Iterator[FoundRecord]:
        with path.open("rb") as file:
            if path.suffix == ".zip" or file.peek(2)[:2] == b"PK":
                records = list(self._zip(file, str(path), 1))
            else:
                records = [load_record(self._read(file, str(path), LARGEST_RESULTS), str(path))]
        yield from (FoundRecord(record, path.resolve()) for record in records)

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
    """Picks the records of a zip. As in a folder, the tests' own output and earlier repetitions are passed over."""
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


@contextmanager
def downloaded(url: str) -> Iterator[Path]:
    """Fetches the artifacts of a GitHub Actions run with `gh`, which holds the user's login."""
    if not (found := _RUN.fullmatch(url)):
        raise UsageError(f"{url!r} is no run's URL; it reads https://github.com/OWNER/REPO/actions/runs/NUMBER")
    host, repository, run = found.groups()
    # gh would send GH_ENTERPRISE_TOKEN to whichever host a link names.
    if host not in ("github.com", os.environ.get("GH_HOST")):
        raise UsageError(f"{host!r} is not github.com; if it is your GitHub server, set GH_HOST={host}")
    if not shutil.which("gh"):
        raise Unavailable(f"a run's URL needs GitHub's `gh` command; install it, or {_BY_HAND}")
    command = ["gh", "run", "download", run, "--repo", f"{host}/{repository}"]
    with tempfile.TemporaryDirectory(prefix="gpumatrix-") as folder:
        problem = _download([*command, *(f"--pattern={each}" for each in _OURS)], Path(folder))
        if problem and "no artifact matches" in problem:  # a workflow of the user's own chose another name
            problem = _download(command, Path(folder))
        if problem:
            raise Unavailable(f"gh could not download run {run}: {problem}; check `gh auth status`, or {_BY_HAND}")
        yield Path(folder)


def _download(command: list[str], folder: Path) -> str | None:
    """Runs gh, and returns its complaint if it fails."""
    with tempfile.TemporaryFile() as log:
        if not (status := _run_within_limit([*command, "--dir", str(folder)], folder, log.fileno())):
            return None
        log.seek(0)
        return log.read().decode(errors="replace").strip()[-500:] or f"it exited with {status}"


def _run_within_limit(command: list[str], folder: Path, log: int) -> int:
    """Runs gh, and ends it once the folder is too large: it unpacks what it downloads, with no limit."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process:
        try:
            while _size(folder) <= LARGEST_DOWNLOAD:
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(0.2)
        finally:
            process.kill()
    raise UsageError(f"the run's artifacts are larger than {LARGEST_DOWNLOAD >> 30} GiB; {_BY_HAND}")


def _size(top: Path) -> int:
    total = 0
    for folder, _, names in os.walk(top):
        with suppress(OSError):
            total += sum(max(4096, os.lstat(os.path.join(folder, name)).st_size) for name in names)
    return total
