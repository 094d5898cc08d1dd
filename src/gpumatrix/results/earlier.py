"""What a session's folder keeps of earlier runs, when a run repeats only a part of the session.

Each has a folder `earlier@N`, which no launch can be called, with its run.json and the logs of its steps. A launch's
folder moves there only when a later run needs the place.
"""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from gpumatrix.errors import UsageError
from gpumatrix.results.merging import standing
from gpumatrix.results.record import Record
from gpumatrix.results.serial import load_record
from gpumatrix.store.paths import open_up, remove

RECORD = "run.json"
_FOLDER = re.compile(r"earlier@([0-9]{1,9})")


def earlier_runs(folder: Path) -> list[Path]:
    """The oldest first."""
    found = [each for each in map(_FOLDER.fullmatch, os.listdir(folder)) if each]
    runs = [folder / each[0] for each in sorted(found, key=lambda each: int(each[1]))]
    return [run for run in runs if run.is_dir() and not run.is_symlink()]


def set_aside(folder: Path, launches: Collection[str]) -> None:
    """Makes room for a run of these launches. The folders of the others stay where they are.

    An earlier run is removed once it makes no difference to what counts.
    """
    _move_last_run(folder)
    records = _readable(earlier_runs(folder))
    for name in launches:
        if os.path.lexists(folder / name):
            _move_launch(folder / name, records)
    for run in list(records):
        others = {each: record for each, record in records.items() if each != run}
        if _counting(others) == _counting(records):
            remove(run)
            records = others


def _counting(records: dict[Path, Record]) -> set[int]:
    """The identities of the results that still count, and of the records that tell which shards there are."""
    runs = list(records.values())
    entries = [entry for of_launch in standing(runs).values() for entry in of_launch]
    results = {id(each.launch) for entry in entries for each in (entry, *entry.earlier)}
    sharded = [(run.shard, run) for run in runs if run.shard]
    shards = {shard.number: id(run) for shard, run in sharded if shard.division == sharded[-1][0].division}
    return results.union(shards.values())


def _move_last_run(folder: Path) -> None:
    for name in ("junit.xml", "report.html"):
        (folder / name).unlink(missing_ok=True)
    step_logs = [path for path in folder.glob("*.log") if path.is_file()]
    if not (folder / RECORD).exists():  # it was killed
        for path in step_logs:
            path.unlink()
        return
    numbers = [int(run.name.partition("@")[2]) for run in earlier_runs(folder)]
    run = folder / f"earlier@{max(numbers, default=0) + 1}"
    run.mkdir()
    for path in (folder / RECORD, *step_logs):
        path.rename(run / path.name)


def _readable(runs: list[Path]) -> dict[Path, Record]:
    """The others stay as they are, for `report` to complain of."""
    records = {}
    for run in runs:
        with suppress(OSError, UsageError):
            records[run] = load_record((run / RECORD).read_bytes(), RECORD)
    return records


def _move_launch(path: Path, records: dict[Path, Record]) -> None:
    runs = [run for run, record in records.items() if any(launch.name == path.name for launch in record.launches)]
    if runs and not os.path.lexists(runs[-1] / path.name):
        open_up(path)  # a folder's entry for its parent is written when it moves
        path.rename(runs[-1] / path.name)
    else:
        remove(path)
