"""Chooses which of a launch's failures the reports show, and tells the flaky ones from those that count."""

from collections import Counter, defaultdict
from dataclasses import replace

from gpumatrix.results import Failure, LaunchResult, Record
from gpumatrix.verdict.blame.names import name_nodes


def failed_launches(record: Record) -> list[LaunchResult]:
    return [launch for launch in record.launches if launch.status == "failed"]


def distinct_failures(launch: LaunchResult) -> list[tuple[Failure, list[int]]]:
    """Merges the failures of a test at one place on several ranks into one, which comes with those ranks."""
    grouped: dict[object, tuple[Failure, list[int]]] = {}
    nodes: dict[object, list[str]] = defaultdict(list)
    for failure in launch.failures:
        first, ranks = grouped.setdefault(failure.likeness, (replace(failure), []))
        if failure.rank is not None:
            ranks.append(failure.rank)
        if failure.node:
            seen = nodes[failure.likeness]
            seen.append(failure.node)
            first.node = name_nodes(range(len(seen)), seen)
    return list(grouped.values())


def leading_failures(launch: LaunchResult, most: int) -> tuple[list[tuple[Failure, list[int]]], int]:
    """Returns the first few assertions and the first few other failures in their order, and the number left out."""
    failures = distinct_failures(launch)
    counts: Counter[bool] = Counter()
    shown = []
    for failure, ranks in failures:
        counts[failure.cause == "assertion"] += 1
        if counts[failure.cause == "assertion"] <= most:
            shown.append((failure, ranks))
    return shown, len(failures) - len(shown) + (launch.more_failures or 0)


def _only_flaky(launch: LaunchResult) -> LaunchResult:
    """Returns the launch with only the first failure of each flaky test, and their stacks."""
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


def flaky_launches(records: list[Record]) -> list[tuple[Record, LaunchResult]]:
    retried = [(record, _only_flaky(launch)) for record in records for launch in record.launches if launch.retried]
    return [(record, launch) for record, launch in retried if launch.failures]


def without_retried_stacks(launch: LaunchResult) -> LaunchResult:
    """Returns the launch without the stacks of those attempts of which no failure counts."""
    aside = {failure.attempt for failure in launch.retried or ()} - {failure.attempt for failure in launch.failures}
    return replace(launch, stacks=[group for group in launch.stacks if group.attempt not in aside]) if aside else launch
