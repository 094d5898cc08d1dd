"""Narrows a session to what its last results leave red, for --failed."""

from collections.abc import Sequence
from dataclasses import replace

from gpumatrix.frameworks import globs
from gpumatrix.matrix import Launch, Session
from gpumatrix.plan.options import LAST_SEED
from gpumatrix.results.record import Record
from gpumatrix.results.runs.merging import Entry, owed_tests, standing


def still_owed(session: Session, records: Sequence[Record], today: Record, keeps_seeds: bool) -> Session:
    """It may be left without launches. `records` are its runs, the newest last, and `today` has the code."""
    last_complete = max((number for number, record in enumerate(records) if record.is_complete), default=0)
    entries = standing(records[last_complete:], today)
    red = {name: [entry for entry in each if entry.is_red] for name, each in entries.items()}
    launches = [launch for launch in session.launches if red.get(launch.name)]
    return replace(session, launches=tuple(_narrowed(each, red[each.name], today, keeps_seeds) for each in launches))


def _narrowed(launch: Launch, red: list[Entry], today: Record, keeps_seeds: bool) -> Launch:
    last = max(red, key=lambda entry: entry.record.started)
    if keeps_seeds:
        launch = replace(launch, seeds=tuple(dict.fromkeys(seed for entry in red for seed in _failed_seeds(entry))))
    owed = [owed_tests(entry.launch) for entry in red]
    if None in owed or not launch.framework.streams:
        return launch
    tests = tuple(dict.fromkeys(test for each in owed for test in each or ()))
    if not last.record.has_code_of(today):
        return replace(launch, tests=(*tests, *_tests_for_must_pass(launch, tests, red)))
    met = tuple(pattern for pattern in launch.must_pass if _is_met_without(pattern, tests, last))
    return replace(launch, tests=tests, met_before=met)


def _tests_for_must_pass(launch: Launch, tests: Sequence[str], red: list[Entry]) -> list[str]:
    """A pass on other code meets no `must-pass`, so one test that met each pattern runs again."""
    passed = [case.name for entry in red for case in entry.launch.cases if case.outcome in ("passed", "xfailed")]
    matches = ([test for test in (*tests, *passed) if globs.matches_case(each, test)] for each in launch.must_pass)
    return list(dict.fromkeys(found[0] for found in matches if found and found[0] not in tests))


def _failed_seeds(entry: Entry) -> list[int]:
    """After --repeat, the first with which each test failed."""
    of_tests = [case.failed_seeds[0] for case in entry.launch.cases if case.failed_seeds and case.outcome == "failed"]
    of_failures = [failure.seed for failure in entry.launch.failures if failure.seed]
    seeds = (entry.launch.seed or entry.record.settings.seed, *of_failures, *of_tests)
    return [seed for seed in seeds if 0 < seed <= LAST_SEED]


def _is_met_without(pattern: str, tests: Sequence[str], last: Entry) -> bool:
    """A failed test hides a `must-pass` that is not met, so a run of those tests has to show that."""
    passed = [case.name for case in last.launch.cases if case.outcome in ("passed", "xfailed")]
    if any(globs.matches_case(pattern, test) for test in passed):
        return True
    saw_all = not last.launch.partial and last.record.settings.filter is None
    return not saw_all and not any(globs.matches_case(pattern, test) for test in tests)
