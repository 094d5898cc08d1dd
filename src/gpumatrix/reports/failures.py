"""Chooses which of a launch's failures the reports show, and tells the flaky ones from those that count."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from gpumatrix.results import Failure, LaunchResult, Record, StackGroup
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
    """Returns the first few assertions, hangs and other failures in their order, and the number left out."""
    failures = distinct_failures(launch)
    counts: Counter[str] = Counter()
    shown = []
    for failure, ranks in failures:
        kind = failure.cause if failure.cause in ("assertion", "hang") else "other"
        counts[kind] += 1
        if counts[kind] <= most:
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


def stacks_under(launch: LaunchResult, failures: Sequence[Failure]) -> list[list[StackGroup]]:
    """Returns the stacks to show under each of these failures. Those of other failures are left out."""
    under: list[list[StackGroup]] = [[] for _ in failures]
    if not any(group.attempt == failure.attempt for group in launch.stacks for failure in failures):
        return under
    places = {(failure.attempt, failure.test): number for number, failure in enumerate(failures)}
    for attempt, stopper in _stoppers(launch).items():
        if (place := places.get((attempt, stopper.test))) is not None:
            under[place] = [group for group in launch.stacks if group.attempt == attempt]
    return under


def other_stacks(launch: LaunchResult, shown: Sequence[Failure]) -> list[tuple[Failure | None, list[StackGroup]]]:
    """Returns the stacks that `stacks_under` leaves out, less those of retried failures, each with its failure."""
    stoppers, places = _stoppers(launch), {(failure.attempt, failure.test) for failure in shown}
    retried = {failure.attempt for failure in launch.retried or ()} - {failure.attempt for failure in launch.failures}
    others = []
    for attempt, groups in groupby(launch.stacks, key=lambda group: group.attempt):
        stopper = stoppers.get(attempt)
        if attempt not in retried and not (stopper and (attempt, stopper.test) in places):
            others.append((stopper, list(groups)))
    return others


def _stoppers(launch: LaunchResult) -> dict[int | None, Failure]:
    """Returns the failure that stopped each attempt with stacks: a hang, else a death, else the last assertion."""
    by_attempt: dict[int | None, list[Failure]] = {group.attempt: [] for group in launch.stacks}
    for failure in (*launch.failures, *(launch.retried or ())):
        by_attempt.get(failure.attempt, []).append(failure)
    stoppers = {}
    for attempt, failures in by_attempt.items():
        hangs = [each for each in failures if each.cause == "hang"]
        if candidates := hangs or [each for each in failures if each.cause != "assertion"] or failures[-1:]:
            stoppers[attempt] = candidates[0]
    return stoppers
