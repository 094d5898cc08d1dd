"""Deals work out evenly: launches to the shards of a run, and a launch's tests to its shards and its parts.

Nothing of the host or its cache has a say in the shards, so that all runners agree.
"""

import heapq
import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median
from typing import TypeVar

from gpumatrix.matrix import Launch, Session
from gpumatrix.matrix.sessions import Spread

MOST_SHARDS = 256
T = TypeVar("T")
MOST_SINGLE_TESTS = 1000  # that are dealt out one by one
LEAST_BUNDLES, BUNDLES_PER_SHARD = 64, 16
TOLERANCE = 1.05  # a shard may be so much longer than its due before a launch is spread further
LEAST_SECONDS = 0.001  # for a test, so that those that take no time are spread too


@dataclass(frozen=True)
class Timing:
    """How long one launch took."""

    seconds: float  # the sum over its parts
    gpus: int = 0  # how many each part held
    tests: dict[str, float] = field(default_factory=dict)  # the seconds of each test, where the launch was split


Timings = Mapping[str, Timing]  # by SESSION/LAUNCH
Fractions = dict[int, float]  # of one launch's time, by shard


@dataclass(frozen=True)
class Division:
    """How a run's launches are divided into shards."""

    number: int  # this runner's shard, from 1
    count: int
    shards: dict[str, dict[str, Fractions]]  # the shards of each launch, by session
    work: str = ""  # a digest of what the launches run, and of the times by which their tests are dealt out

    def own(self, sessions: Sequence[Session]) -> list[Session]:
        """Returns the sessions that have launches in this shard, with only these."""
        narrowed = []
        for session in sessions:
            shards = self.shards[session.name]
            own = [launch for launch in session.launches if self.number in shards[launch.name]]
            if own:
                narrowed.append(replace(session, launches=tuple(self._share(each, shards[each.name]) for each in own)))
        return narrowed

    def _share(self, launch: Launch, fractions: Fractions) -> Launch:
        return launch.narrowed(spread=Spread(self.number, fractions)) if len(fractions) > 1 else launch

    def has_other_shards(self, session: str) -> bool:
        return any(fractions.keys() != {self.number} for fractions in self.shards[session].values())


def most_shards(launch: Launch, count: int, timing: Timing | None = None) -> int:
    """Says over how many of `count` shards a launch may be spread. CTest's tests stay together, for their fixtures."""
    if launch.waiver("skip") or launch.framework.has_own_parts:
        return 1
    most = min(launch.split, count) if isinstance(launch.split, int) else count
    if timing and (times := [max(seconds, LEAST_SECONDS) for seconds in timing.tests.values()]):
        return min(most, math.ceil(math.fsum(times) / max(times)))  # more would wait for the longest test
    return most


def divide(sessions: Sequence[Session], timings: Timings, count: int) -> dict[str, dict[str, Fractions]]:
    """Returns the shards of each launch, by session. The order of the sessions makes no difference."""
    launches = {(session.name, launch.name): launch for session in sessions for launch in session.launches}
    timed = {names: timings.get("/".join(names)) for names in sorted(launches)}
    known = [timing.seconds for timing in timed.values() if timing]
    usual = median(known) if known else None
    weights = {names: _weight(launches[names], timing, usual) for names, timing in timed.items()}
    most = {names: most_shards(launches[names], count, timing) for names, timing in timed.items()}
    # The largest piece that cannot be cut goes first. A launch that may go to all shards fills the gaps at the end.
    pieces = {names: weights[names] / most[names] if most[names] < count else 0 for names in timed}
    due = max([math.fsum(weights.values()) / count, *pieces.values()])
    loads = dict.fromkeys(range(1, count + 1), 0.0)
    shards: dict[str, dict[str, Fractions]] = {session: {} for session, _ in timed}
    for names in sorted(timed, key=lambda each: (-pieces[each], -weights[each])):
        session, launch = names
        shards[session][launch] = _fill_lightest(loads, weights[names], most[names], due * TOLERANCE)
        for number, fraction in shards[session][launch].items():
            loads[number] += fraction * weights[names]
    return shards


def _fill_lightest(loads: Mapping[int, float], weight: float, most: int, limit: float) -> Fractions:
    """Spreads a weight over the lightest shards, so that they end together. It takes more only to keep the limit."""
    first, *others = sorted(loads, key=loads.__getitem__)
    chosen, level = [first], loads[first] + weight
    for number in others[: most - 1]:
        if level <= max(limit, loads[number] * TOLERANCE):
            break
        chosen.append(number)
        level += (loads[number] - level) / len(chosen)
    if len(chosen) == 1:
        return {first: 1.0}
    return {number: round((level - loads[number]) / weight, 6) for number in sorted(chosen)}


def share_of(listed: Sequence[str], times: Mapping[str, float], spread: Spread) -> list[str]:
    """Returns the tests that fall to this runner. Other runners may list the same tests in another order."""
    weights = _weighed(sorted(listed), times, len(listed))
    total, largest = math.fsum(weights.values()), max(spread.fractions.values())
    head_starts = [(largest - fraction) * total for fraction in spread.fractions.values()]
    own = _deal_tests(weights, head_starts, BUNDLES_PER_SHARD * len(head_starts))[
        list(spread.fractions).index(spread.own)
    ]
    return [test for test in listed if test in own]


def _weight(launch: Launch, timing: Timing | None, usual_seconds: float | None) -> float:
    if launch.waiver("skip"):
        return 0
    guess = launch.timeout if usual_seconds is None else usual_seconds
    timing = timing or Timing(launch.expected_time or guess, launch.gpus)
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
        self.left = _weighed(tests, times, seconds)
        self._parts_to_come = parts

    def take(self, waits: Sequence[float]) -> list[str]:
        """Takes the tests for one part.

        It leaves so much for the parts that can start after `waits` that all end together.
        """
        self._parts_to_come -= 1
        chosen, *_ = _deal_tests(self.left, [0, *sorted(waits)[: self._parts_to_come]])
        taken = [test for test in self.left if test in chosen]
        for test in taken:
            del self.left[test]
        return taken


def _weighed(tests: Sequence[str], times: Mapping[str, float], seconds: float) -> dict[str, float]:
    """Weighs tests by their times. One without a time counts as average, and `seconds` is a guess for all together."""
    known = [times[test] for test in tests if test in times]
    usual = fmean(known) if known else seconds / len(tests)
    return {test: max(times.get(test, usual), LEAST_SECONDS) for test in tests}


def _deal_tests(weights: Mapping[str, float], head_starts: Sequence[float], least_bundles: int = 0) -> list[set[str]]:
    bundles = _bundles(weights, max(least_bundles, LEAST_BUNDLES))
    piles = deal({bundle: math.fsum(map(weights.__getitem__, bundle)) for bundle in bundles}, head_starts)
    return [{test for bundle in pile for test in bundle} for pile in piles]


def _bundles(weights: Mapping[str, float], least: int) -> list[tuple[str, ...]]:
    """Groups many tests by the starts of their names.

    A few globs then select a part. A framework compares each test with each pattern of its filter.
    """
    if len(weights) <= MOST_SINGLE_TESTS:
        return [(test,) for test in weights]
    heaviest, bundles, waiting = math.fsum(weights.values()) / least, [], [tuple(weights)]
    while waiting:
        bundle = waiting.pop()
        length = len(os.path.commonprefix([test.lower() for test in bundle])) + 1  # noqa: RUF071
        branches = defaultdict(list)
        for test in bundle:
            branches[test.lower()[:length]].append(test)
        if len(branches) == 1 or math.fsum(map(weights.__getitem__, bundle)) <= heaviest:
            bundles.append(bundle)
        else:
            waiting += map(tuple, branches.values())
    return bundles
