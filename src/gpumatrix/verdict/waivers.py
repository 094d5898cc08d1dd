"""What waivers make of a launch's cases and failures."""

from dataclasses import replace
from typing import NamedTuple

from gpumatrix.frameworks import globs
from gpumatrix.manifest.tables import Waiver
from gpumatrix.matrix import Launch
from gpumatrix.results import Case, Failure
from gpumatrix.verdict.history import History


class Waived(NamedTuple):
    cases: list[Case]
    failures: list[Failure]  # those that no waiver expects
    notes: list[str]


def waive_tests(history: History, cases: list[Case], failures: list[Failure]) -> Waived:
    launch = history.launch
    cases = [*cases, *_stand_ins(launch)]
    notes = _notes_on_skips(launch, cases)
    expectable = _expectable(history, cases, failures)
    judged = []
    expected: set[str | None] = set()
    for case in cases:
        waiver = launch.expects_to_fail(case.name)
        if waiver and case.outcome == "passed":
            notes.append(f"{case.name} passed, but a waiver expects it to fail: {waiver.reason}")
        elif waiver and case.outcome == "failed" and case.name in expectable:
            notes.append(f"{case.name} failed, as a waiver expects: {waiver.reason}")
            expected.add(case.name)
            case = as_expected(case, waiver)
        judged.append(case)
    return Waived(judged, [failure for failure in failures if failure.test not in expected], notes)


def _expectable(history: History, cases: list[Case], failures: list[Failure]) -> set[str]:
    """Only an assertion can be expected: a crash or a hang loses other tests."""
    if history.stopped:
        return set()
    return {case.name for case in cases} - {failure.test for failure in failures if failure.cause != "assertion"}


def as_expected(case: Case, waiver: Waiver) -> Case:
    if case.outcome != "failed":
        return case
    return replace(case, outcome="xfailed", message=f"expected to fail: {waiver.reason}")


def _stand_ins(launch: Launch) -> list[Case]:
    """Where the framework never sees a waived test, the waiver's glob stands in for it."""
    if launch.framework.reports_waived_tests:
        return []
    return [Case(glob, "skipped", message=f"waived: {reason}") for glob, reason in launch.skipped_tests.items()]


def _notes_on_skips(launch: Launch, cases: list[Case]) -> list[str]:
    return [
        f"{glob} is skipped by a waiver: {reason}"
        for glob, reason in launch.skipped_tests.items()
        if any(globs.matches_case(glob, case.name) for case in cases)
    ]
