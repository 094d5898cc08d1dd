"""Deals work out evenly: a launch's tests to sets of ranks, and launches to shards."""

import heapq
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TypeVar

T = TypeVar("T")
LEAST_SECONDS = 0.001  # for a test, so that those that take no time are spread too


def deal(weights: Mapping[T, float], head_starts: Sequence[float]) -> list[list[T]]:
    """The heaviest first, each to the pile that is lightest then. Ties go by order, and each pile keeps that order."""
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


class Deck:
    """The tests of a launch that no set of ranks has taken yet. Each set draws once, when it has got its GPUs."""

    def __init__(self, tests: Sequence[str], times: Mapping[str, float], seconds: float, sets: int) -> None:
        """A test without a time counts as an average one. `seconds` is a guess for all of them, where none has one."""
        known = [times[test] for test in tests if test in times]
        usual = fmean(known) if known else seconds / len(tests)
        self.left = {test: max(times.get(test, usual), LEAST_SECONDS) for test in tests}
        self._sets_to_come = sets

    def draw(self, waits: Sequence[float]) -> list[str]:
        """`waits` are the seconds until further sets could start. So much is left for them that all end together."""
        self._sets_to_come -= 1
        drawn, *_ = deal(self.left, [0, *sorted(waits)[: self._sets_to_come]])
        for test in drawn:
            del self.left[test]
        return drawn
