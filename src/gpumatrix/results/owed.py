"""Narrows a session to what its last results leave red, for --failed."""

from collections.abc import Sequence
from dataclasses import replace

from gpumatrix.frameworks import globs
from gpumatrix.matrix import Launch, Session
from gpumatrix.results.merging import Entry, owed_tests, standing
from gpumatrix.results.record import Record


def still_owed(session: Session, records: Sequence[Record], keeps_seeds: bool) -> Session:
    """It may be left without launches. `records` are its runs, the newest last."""
    entries = standing(records)
    red = {name: [entry for entry in each if entry.is_red] for name, each in entries.items()}
    launches = [_narrowed(launch, red[launch.name], keeps_seeds) for launch in session.launches if red.get(launch.name)]
    return replace(session, launches=tuple(launches))


def _narrowed(launch: Launch, red: list[Entry], keeps_seed: bool) -> Launch:
    last = max(red, key=lambda entry: entry.record.started)
    if keeps_seed:
        launch = replace(launch, seed=last.launch.seed or last.record.settings.seed)
    owed = [owed_tests(entry.launch) for entry in red]
    if None in owed or not launch.framework.streams:
        return launch
    tests = tuple(dict.fromkeys(test for each in owed for test in each or ()))
    met = tuple(pattern for pattern in launch.must_pass if _is_met_without(pattern, tests, last))
    return replace(launch, tests=tests, met_before=met)


def _is_met_without(pattern: str, tests: Sequence[str], last: Entry) -> bool:
    """A failed test hides a `must-pass` that is not met, so a run of those tests has to show that."""
    passed = [case.name for case in last.launch.cases if case.outcome in ("passed", "xfailed")]
    if any(globs.matches_case(pattern, test) for test in passed):
        return True
    saw_all = not last.launch.partial and last.record.settings.filter is None
    return not saw_all and not any(globs.matches_case(pattern, test) for test in tests)
