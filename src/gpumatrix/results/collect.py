"""Finds the records in folders of results, which may come from anywhere."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpumatrix.errors import UsageError
from gpumatrix.results import Record, load_record
from gpumatrix.store.sources import RESULTS_MARK

LONGEST_TIME = 1e10  # seconds; as a date, the year 2286


@dataclass
class Collection:
    records: list[Record] = field(default_factory=list)  # the newest of each session
    folders: dict[str, Path] = field(default_factory=dict)  # where they lie, by session
    problems: dict[Path, str] = field(default_factory=dict)  # what could not be read, and why


def collect(roots: Sequence[Path]) -> Collection:
    found = Collection()
    newest: dict[str, Record] = {}
    # A job that is run again leaves its sessions twice. Between equals, the worse result counts.
    read = _read_all(roots, found.problems)
    for folder in sorted(read, key=lambda folder: (read[folder].started, read[folder].exit_code), reverse=True):
        record = read[folder]
        if later := newest.get(record.session):
            later.notes.append(f"replaces an earlier run, whose verdict was: {record.verdict}")
        else:
            newest[record.session] = record
            found.folders[record.session] = folder
    found.records = [newest[name] for name in sorted(newest)]
    return found


def _read_all(roots: Sequence[Path], problems: dict[Path, str]) -> dict[Path, Record]:
    """By folder, each once however many roots lead to it."""
    folders = {folder.resolve(): folder for root in roots for folder in _session_folders(root, problems)}
    records = {}
    for resolved, folder in folders.items():
        try:
            records[resolved] = _read(folder)
        except UsageError as error:
            problems[folder] = str(error)
    return records


def _session_folders(root: Path, problems: dict[Path, str]) -> Iterator[Path]:
    def note(error: OSError) -> None:
        problems[Path(error.filename)] = f"cannot be searched ({error.strerror}); name a folder of results"

    for folder, subfolders, files in os.walk(root, onerror=note):
        if "run.json" in files or RESULTS_MARK in files:
            subfolders.clear()  # what lies below was written by the tests
            yield Path(folder)
        elif os.path.basename(folder) == "repro" and Path(folder) != root:
            subfolders.clear()  # these attempts are newer than the run, but hold only some of its launches


def _read(folder: Path) -> Record:
    if not (folder / "run.json").is_file():
        raise UsageError("holds no run.json: its run was killed, or has not ended")
    try:
        record = load_record((folder / "run.json").read_bytes(), "run.json")
    except OSError as error:
        raise UsageError(f"run.json cannot be read ({error.strerror})") from None
    if not all(abs(time) < LONGEST_TIME for time in _times(record)):
        raise UsageError("run.json holds an impossible time; fetch it again")
    for launch in record.launches:  # so that no report links to a file that did not come along
        launch.logs = _existing(folder, launch.logs)
        for group in launch.stacks:
            group.files = _existing(folder, group.files)
    return record


def _times(record: Record) -> Iterator[float]:
    yield from (record.started, record.seconds)
    for launch in record.launches:
        yield from (launch.started or 0, launch.seconds)
        yield from (case.seconds for case in launch.cases)


def _existing(folder: Path, names: list[str]) -> list[str]:
    return [name for name in names if os.path.isfile(folder / name)]
