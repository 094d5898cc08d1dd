"""Deals work out evenly: launches to the shards of a run, and a launch's tests to its parts.

Nothing of the host or its cache has a say in the shards, so that all runners agree.
"""

import heapq
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median
from typing import TypeVar

from gpumatrix.matrix import Launch, Session

MOST_SHARDS = 256
T = TypeVar("T")
MOST_SINGLE_TESTS = 1000  # that are dealt out one by one
LEAST_BUNDLES = 64
LEAST_SECONDS = 0.001  # for a test, so that those that take no time are spread too


@dataclass(frozen=True)
class Timing:
    """How long one launch took."""

    seconds: float  # the sum over its parts
    gpus: int = 0  # how many each part held
    tests: dict[str, float] = field(default_factory=dict)  # the seconds of each test, where the launch was split


Timings = Mapping[str, Timing]  # by SESSION/LAUNCH


@dataclass(frozen=True)
class Division:
    """How a run's launches are divided into shards."""

    number: int  # this runner's shard, from 1
    count: int
    shards: dict[str, dict[str, int]]  # the shard of each launch, by session
    work: str = ""  # a digest of what the launches run

    def own(self, sessions: Sequence[Session]) -> list[Session]:
        """Returns the sessions that have launches in this shard, with only these."""
        narrowed = []
        for session in sessions:
            shards = self.shards[session.name]
            if launches := tuple(launch for launch in session.launches if shards[launch.name] == self.number):
                narrowed.append(replace(session, launches=launches))
        return narrowed


def divide(sessions: Sequence[Session], timings: Timings, count: int) -> dict[str, dict[str, int]]:
    """Returns the shard of each launch, by session. The order of the sessions makes no difference."""
    launches = {(session.name, launch.name): launch for session in sessions for launch in session.launches}
    timed = {names: timings.get("/".join(names)) for names in sorted(launches)}
    known = [timing.seconds for timing in timed.values() if timing]
    usual = median(known) if known else None
    weights = {names: _weight(launches[names], timing, usual) for names, timing in timed.items()}
    shards: dict[str, dict[str, int]] = {session: {} for session, _ in timed}
    for number, pile in enumerate(deal(weights, [0] * count), 1):
        for session, launch in pile:
            shards[session][launch] = number
    return shards


def _weight(launch: Launch, timing: Timing | None, usual_seconds: float | None) -> float:
    if launch.waiver("skip"):
        return 0
    timing = timing or Timing(launch.timeout if usual_seconds is None else usual_seconds, launch.gpus)
    return max(timing.seconds, LEAST_SECONDS) * max(timing.gpus, 1)


def deal(weights: Mapping[T, float], head_starts: Sequence[float]) -> list[list[T]]:
    """Deals out items, the heaviest first, each to the lightest pile.

    Ties go by order, and each pile keeps that order.
    """
    loads = [(load, number) for number, load in enumerate(head_starts)]
    heapq.heapify(loads)
    pile_of = {}
    for item in sorted(weights, key=lambda each: -weights[each]):
        load, number = loads[0]
        pile_of[item] = number
        heapq.heapreplace(loads, (load + weights[item], number))
    piles: list[list[T]] = [[] for _ in head_starts]
    for item in weights:
        piles[pile_of[item]].append(item)
    return piles


class WorkQueue:
    """The tests of a launch that no part has taken yet. Each part takes its share once, when it has got its GPUs."""

    def __init__(self, tests: Sequence[str], times: Mapping[str, float], seconds: float, parts: int) -> None:
        """Weighs the tests by their times.

        One without a time counts as average, and `seconds` is a guess for all together.
        """
        known = [times[test] for test in tests if test in times]
        usual = fmean(known) if known else seconds / len(tests)
        self.left = {test: max(times.get(test, usual), LEAST_SECONDS) for test in tests}
        self._parts_to_come = parts

    def take(self, waits: Sequence[float]) -> list[str]:
        """Takes the tests for one part.

        It leaves so much for the parts that can start after `waits` that all end together.
        """
        self._parts_to_come -= 1
        bundles = {bundle: sum(map(self.left.__getitem__, bundle)) for bundle in _bundles(self.left)}
        pile, *_ = deal(bundles, [0, *sorted(waits)[: self._parts_to_come]])
        chosen = {test for bundle in pile for test in bundle}
        taken = [test for test in self.left if test in chosen]
        for test in taken:
            del self.left[test]
        return taken


def _bundles(weights: Mapping[str, float]) -> list[tuple[str, ...]]:
    """Groups many tests by the starts of their names.

    A few globs then select a part. A framework compares each test with each pattern of its filter.
    """
    if len(weights) <= MOST_SINGLE_TESTS:
        return [(test,) for test in weights]
    heaviest, bundles, waiting = sum(weights.values()) / LEAST_BUNDLES, [], [tuple(weights)]
    while waiting:
        bundle = waiting.pop()
        length = len(os.path.commonprefix([test.lower() for test in bundle])) + 1  # noqa: RUF071
        branches = defaultdict(list)
        for test in bundle:
            branches[test.lower()[:length]].append(test)
        if len(branches) == 1 or sum(map(weights.__getitem__, bundle)) <= heaviest:
            bundles.append(bundle)
        else:
            waiting += map(tuple, branches.values())
    return bundles
