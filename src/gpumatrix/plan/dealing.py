"""Deals work out evenly: a launch's tests to its parts, and launches to shards."""

import heapq
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TypeVar

T = TypeVar("T")
LEAST_SECONDS = 0.001  # for a test, so that those that take no time are spread too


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
        taken, *_ = deal(self.left, [0, *sorted(waits)[: self._parts_to_come]])
        for test in taken:
            del self.left[test]
        return taken
