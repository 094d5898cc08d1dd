"""Tells a launch's flaky failures from the retries of its steady ones."""

from dataclasses import replace

from gpumatrix.errors import plural
from gpumatrix.results import Failure, LaunchResult, Record


def flaky_part(launch: LaunchResult) -> LaunchResult:
    """The launch with only the first failure of each flaky test, and their stacks."""
    flaky = {case.name for case in launch.cases if case.flaky}
    counted = {failure.test for failure in launch.failures}
    failures = [each for each in launch.retried or () if each.test not in counted]
    if launch.status == "failed":
        failures = [each for each in failures if each.test in flaky]
    first = {failure.test: failure.attempt for failure in reversed(failures)}
    failures = [failure for failure in failures if failure.attempt == first[failure.test]]
    attempts = {failure.attempt for failure in failures}
    stacks = [group for group in launch.stacks if group.attempt in attempts]
    return replace(launch, failures=failures, stacks=stacks, more_failures=None)


def flaky_parts(records: list[Record]) -> list[tuple[Record, LaunchResult]]:
    parts = [(record, flaky_part(launch)) for record in records for launch in record.launches if launch.retried]
    return [(record, part) for record, part in parts if part.failures]


def counting_part(launch: LaunchResult) -> LaunchResult:
    """The launch without the stacks of those attempts of which no failure counts."""
    aside = {failure.attempt for failure in launch.retried or ()} - {failure.attempt for failure in launch.failures}
    return replace(launch, stacks=[group for group in launch.stacks if group.attempt not in aside]) if aside else launch


def context_lines(launch: LaunchResult, failure: Failure) -> list[str]:
    """What its retries, its repeats and earlier runs add to a failure."""
    later = {
        each.attempt
        for each in launch.retried or ()
        if each.test == failure.test and each.seed == failure.seed and (each.attempt or 0) > (failure.attempt or 0)
    }
    lines = [f"with seed {failure.seed}"] if failure.seed else []
    if later:
        lines.append(f"failed again in {plural(len(later), 'retry')}")
    return [*lines, failure.history] if failure.history else lines
