"""Finds the tests that ran after a rank had become unfit: by a GPU fault, or by a flood of findings."""

from dataclasses import dataclass
from itertools import islice

from gpumatrix.results import Failure
from gpumatrix.verdict.attempt.rank import Rank
from gpumatrix.verdict.attempt.state import AttemptState
from gpumatrix.verdict.blame.tool_findings import gpu_error_of


@dataclass(frozen=True)
class TaintedTests:
    guilty: set[str]
    spared: set[str]  # the tests that count: those that came before, and the guilty ones
    ranks: list[Rank]

    def is_effect(self, history: AttemptState, failure: Failure) -> bool:
        """A process whose context is ruined often dies of it a little later, and takes others along."""
        if failure.finding and failure.finding.on_gpu and failure.test is None:
            return False
        if failure.test is not None and failure.test not in self.spared:
            return True
        if failure.cause == "assertion" or failure.test in self.spared - self.guilty:
            return False
        return failure.test is None or (failure.cause != "hang" and history.rank_of(failure) in self.ranks)


def spoilage(history: AttemptState, failures: list[Failure]) -> TaintedTests | None:
    """A rank that dies of its fault at once spoils nothing: it runs no further test."""
    first: dict[Rank, str | None] = {}
    for failure in failures:
        rank = history.rank_of(failure)
        if rank and rank not in first and failure.cause == "assertion" and _ruins(history, failure):
            first[rank] = failure.test
    for flood in history.floods:
        first.setdefault(history.ranks[flood["rank"]], flood["test"])
    if not first or not history.framework.streams:
        return None
    spared = set.intersection(*(_up_to(history, rank, test) for rank, test in first.items()))
    if not any(test in spared for test in first.values()):  # the ranks were out of step
        spared |= {test for test in first.values() if test}
    return TaintedTests({test for test in first.values() if test and test in spared}, spared, list(first))


def _ruins(history: AttemptState, failure: Failure) -> bool:
    """A sanitizer ends only the kernel, unless the test has seen an error too."""
    return bool(failure.finding and failure.finding.on_gpu and gpu_error_of(history, failure))


def _up_to(history: AttemptState, rank: Rank, test: str | None) -> set[str]:
    """That test, and all that the rank had ended or failed by then."""
    number = history.ranks.index(rank)
    count = history.ended_before.get((number, test))
    if count is None:
        count = list(rank.endings).index(test) if test in rank.endings else len(rank.endings)
    # Failures in the set-up of a suite have names that are no tests.
    earlier = {name for (_, name), ended in history.ended_before.items() if ended <= count and name not in rank.endings}
    return {name for name in (*islice(rank.endings, count), *earlier, test) if name}
