"""What waivers make of a launch's cases and failures."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gpumatrix.frameworks import globs
from gpumatrix.manifest.tables import Waiver
from gpumatrix.matrix import Launch, expand
from gpumatrix.projects import Project
from gpumatrix.results import Case, Record
from gpumatrix.verdict.excuses import is_waivable
from gpumatrix.verdict.ledger.ledger import Ledger


class Waived(NamedTuple):
    cases: list[Case]
    expected: set[str]  # the tests that have failed as a waiver expects
    notes: list[str]


def waive_tests(ledger: Ledger, cases: list[Case]) -> Waived:
    launch = ledger.launch
    cases = [*cases, *waived_cases(launch)]
    notes = _notes_on_skips(launch, cases)
    inexcusable = _inexcusable(ledger, cases)
    judged = []
    expected: set[str] = set()
    for case in cases:
        waiver = launch.waiver_for(case.name) if case.outcome in ("passed", "failed") else None
        if waiver and waiver.action == "xfail" and case.outcome == "passed":
            notes.append(f"{case.name} passed, but a waiver expects it to fail: {waiver.reason}")
        elif waiver and case.outcome == "failed" and case.name not in inexcusable:
            notes.append(f"{case.name} failed, as a waiver expects: {waiver.reason}")
            expected.add(case.name)
            case = as_expected(case, waiver)
        judged.append(case)
    return Waived(judged, expected, notes)


def _inexcusable(ledger: Ledger, cases: list[Case]) -> set[str | None]:
    """Returns the tests that no waiver can excuse: for the kind of their failure, or as it has cost others a result."""
    outcomes = ledger.outcomes.values()
    tests = {failure.test for each in outcomes for failure in each.failures if not is_waivable(failure)}
    if ledger.lacks_list:
        tests.update(failure.test for each in outcomes for failure in each.failures)
    elif any(case.outcome == "unfinished" for case in cases):
        tests.update(test for each in outcomes for test in each.culprits)
    return tests


def as_expected(case: Case, waiver: Waiver) -> Case:
    if case.outcome != "failed":
        return case
    return replace(case, outcome="xfailed", message=f"expected to fail: {waiver.reason}")


def waived_cases(launch: Launch) -> list[Case]:
    """Returns a skipped case for each waiver whose tests the framework never sees. The waiver's glob is its name."""
    if launch.framework.reports_waived_tests:
        return []
    return [Case(glob, "skipped", message=f"waived: {reason}") for glob, reason in launch.skipped_tests.items()]


def _notes_on_skips(launch: Launch, cases: list[Case]) -> list[str]:
    return [
        f"{glob} is skipped by a waiver: {reason}"
        for glob, reason in launch.skipped_tests.items()
        if any(globs.matches_case(glob, case.name) for case in cases)
    ]


def idle_test_waivers(project: Project, records: Sequence[Record]) -> list[Waiver]:
    """Returns the waivers that match no test, although all the launches that they cover have run whole."""
    whole = {
        (record.session, launch.name): launch
        for record in records
        for launch in record.launches
        if launch.status == "passed" and launch.has_all_tests and record.settings.filter is None
    }
    covered = defaultdict(list)
    for session in expand(project.manifest) if any(waiver.test for waiver in project.own_waivers) else ():
        for launch in session.launches:
            for waiver in launch.waivers:
                covered[waiver].append(whole.get((session.name, launch.name)))
    return [
        waiver
        for waiver, results in covered.items()
        if waiver.test
        and waiver in project.own_waivers
        and all(
            result and not any(globs.matches_case(waiver.test, case.name) for case in result.cases)
            for result in results
        )
    ]
