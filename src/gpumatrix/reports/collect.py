"""Finds the records in folders of results, which may come from anywhere."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpumatrix.errors import UsageError
from gpumatrix.results import Record, load_record
from gpumatrix.sources import RESULTS_MARK

LONGEST_TIME = 1e10  # seconds; as a date, the year 2286


@dataclass
class Collection:
    records: list[Record] = field(default_factory=list)  # the newest of each session
    folders: dict[str, Path] = field(default_factory=dict)  # where they lie, by session
    problems: dict[Path, str] = field(default_factory=dict)  # what could not be read, and why


def collect(roots: Sequence[Path]) -> Collection:
    found = Collection()
    read = []
    for folder in {each.resolve(): each for root in roots for each in _session_folders(root, found.problems)}.values():
        try:
            read.append((_read(folder), folder.resolve()))
        except UsageError as error:
            found.problems[folder] = str(error)
    newest: dict[str, Record] = {}
    # A job that is run again leaves its sessions twice. Between equals, the worse result counts.
    for record, folder in sorted(read, key=lambda pair: (pair[0].started, pair[0].exit_code), reverse=True):
        if newest.setdefault(record.session, record) is record:
            found.folders[record.session] = folder
        else:
            newest[record.session].notes.append(f"replaces an earlier run, whose verdict was: {record.verdict}")
    found.records = [newest[name] for name in sorted(newest)]
    return found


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
    cases = [case for launch in record.launches for case in launch.cases]
    times = [record.started, record.seconds, *(case.seconds for case in cases)]
    times += [time for launch in record.launches for time in (launch.started or 0, launch.seconds)]
    if not all(abs(time) < LONGEST_TIME for time in times):
        raise UsageError("run.json holds an impossible time; fetch it again")
    for launch in record.launches:  # so that no report links to a file that did not come along
        launch.logs = [name for name in launch.logs if os.path.isfile(folder / name)]
        for group in launch.stacks:
            group.files = [name for name in group.files if os.path.isfile(folder / name)]
    return record
