"""Finds the records in folders of results, which may come from anywhere."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gpumatrix.errors import UsageError
from gpumatrix.results import Record
from gpumatrix.results.runs.earlier import earlier_runs
from gpumatrix.results.runs.merging import merge, prefix_files, standing
from gpumatrix.results.runs.shards import find_gaps, with_gaps
from gpumatrix.results.serial import read_record
from gpumatrix.store.outputs import RESULTS_MARK

LONGEST_TIME = 1e10  # seconds; as a date, the year 2286


@dataclass
class Collection:
    records: list[Record] = field(default_factory=list)  # one for each session, merged from its runs
    folders: dict[str, Path] = field(default_factory=dict)  # by session: where the names of its logs start
    problems: dict[Path, str] = field(default_factory=dict)  # what could not be read, and why
    lost: dict[str, str] = field(default_factory=dict)  # the sessions whose shards are all missing, and which those are


class _Run(NamedTuple):
    record: Record
    folder: Path  # the session's, where the names of its logs start


def collect(roots: Sequence[Path]) -> Collection:
    found = Collection()
    runs = defaultdict(list)
    newest = {}  # by project
    # Between runs that started together, the worse result counts.
    for run in sorted(_read_all(roots, found.problems), key=lambda run: (run.record.started, run.record.exit_code)):
        runs[run.record.session].append(run)
        newest[_project(run.record)] = run.record
    _tell_projects_apart(runs)
    gaps = defaultdict(list)
    for gap in find_gaps([run.record for of_session in runs.values() for run in of_session]):
        gaps[gap.session].append(gap)
    for session in sorted(runs):
        current = newest[_project(runs[session][-1].record)]
        found.folders[session] = _share_a_folder(runs[session], current)
        found.records.append(with_gaps(merge([run.record for run in runs[session]], current), gaps.pop(session, [])))
    found.lost = {session: "\n".join(gap.why for gap in of_session) for session, of_session in sorted(gaps.items())}
    return found


def runs_in(folder: Path) -> list[Record]:
    """Of one session's folder, the oldest first. Raises UsageError where its last run cannot be read."""
    records = []
    for run in earlier_runs(folder):
        with suppress(UsageError):
            records.append(_read(run, folder))
    return [*records, _read(folder, folder)]


def _tell_projects_apart(runs: dict[str, list[_Run]]) -> None:
    """Another project's session of the same name replaces no result. The newest keeps the name."""
    for session, of_session in list(runs.items()):
        newest = of_session[-1].record.source
        for run in list(of_session):
            source = run.record.source
            if (source.project, source.subfolder) != (newest.project, newest.subfolder):
                run.record.session = f"{session} ({os.path.join(source.project, source.subfolder).rstrip('/')})"
                runs[run.record.session].append(run)
                runs[session] = [each for each in runs[session] if each is not run]


def _project(record: Record) -> tuple[object, ...]:
    return record.source.project, record.source.subfolder, record.settings.package


def _share_a_folder(runs: list[_Run], current: Record) -> Path:
    """Makes the names of the logs start at the nearest folder that holds all runs which still count."""
    shown = {id(entries[-1].record) for entries in standing([run.record for run in runs], current).values()}
    counting = [run for run in runs if id(run.record) in shown or run is runs[-1]]
    shared = Path(os.path.commonpath([run.folder for run in counting]))
    for record, folder in counting:
        for launch in record.launches:
            prefix_files(launch, str(folder.relative_to(shared)))
    return shared


def _read_all(roots: Sequence[Path], problems: dict[Path, str]) -> Iterator[_Run]:
    """Each once, however many roots lead to it."""
    folders = {folder.resolve(): folder for root in roots for folder in _session_folders(root, problems)}
    for resolved, folder in folders.items():
        for run in (*earlier_runs(folder), folder):
            try:
                yield _Run(_read(run, folder), resolved)
            except UsageError as error:
                problems[run] = str(error)


def _session_folders(root: Path, problems: dict[Path, str]) -> Iterator[Path]:
    def note(error: OSError) -> None:
        problems[Path(error.filename)] = f"cannot be searched ({error.strerror}); name a folder of results"

    for folder, subfolders, files in os.walk(root, onerror=note):
        if "run.json" in files or RESULTS_MARK in files:
            subfolders.clear()  # what lies below was written by the tests
            yield Path(folder)
        elif os.path.basename(folder) == "repro" and Path(folder) != root:
            subfolders.clear()  # these attempts are newer than the run, but hold only some of its launches


def _read(run: Path, folder: Path) -> Record:
    """`run` is the session's folder, or that of an earlier run in it."""
    if not (run / "run.json").is_file():
        raise UsageError("holds no run.json: its run was killed, or has not ended")
    record = read_record(run / "run.json")
    if not all(abs(time) < LONGEST_TIME for time in _times(record)):
        raise UsageError("run.json holds an impossible time; fetch it again")
    for launch in record.launches:
        if run != folder and os.path.isdir(run / launch.name):
            prefix_files(launch, run.name)
        # No report may link to a file that did not come along.
        launch.logs = _existing(folder, launch.logs)
        for group in launch.stacks:
            group.files = _existing(folder, group.files)
    return record


def _times(record: Record) -> Iterator[float]:
    yield from (record.started, record.seconds)
    for launch in record.launches:
        yield from (launch.started or 0, launch.seconds, launch.repeats or 0)
        yield from (case.seconds for case in launch.cases)
        yield from (time for attempt in launch.attempts or () for time in (attempt.started, attempt.seconds))


def _existing(folder: Path, names: list[str]) -> list[str]:
    return [name for name in names if os.path.isfile(folder / name)]
