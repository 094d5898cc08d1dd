"""Finds the tests that ran after a rank had become unfit: by a GPU fault, a flood of findings, or falling out of step.

Also those that a sanitizer has not fully checked, since it reports each place only once.
"""

from dataclasses import dataclass
from itertools import islice, takewhile

from gpumatrix.results import Failure
from gpumatrix.supervisor.sanitizers.base import LEAK
from gpumatrix.verdict.attempt.rank import RankState
from gpumatrix.verdict.attempt.state import AttemptState
from gpumatrix.verdict.blame.out_of_step import first_spoiling_test
from gpumatrix.verdict.blame.tool_findings import gpu_error_of, is_from_sanitizer


@dataclass(frozen=True)
class TaintedTests:
    culprits: set[str]
    untainted: set[str]  # the tests that count: those that came before, and the guilty ones
    ranks: list[RankState]  # whose process is ruined

    def is_effect(self, state: AttemptState, failure: Failure) -> bool:
        """Says whether a failure only follows from the fault.

        A process with a ruined context often dies a little later, and takes others along.
        """
        if failure.finding and failure.finding.on_gpu and failure.test is None:
            return False
        if failure.test is not None and failure.test not in self.untainted:
            return True
        if failure.cause == "assertion" or failure.test in self.untainted - self.culprits:
            return False
        return failure.test is None or (failure.cause != "hang" and state.rank_of(failure) in self.ranks)


def tainted_tests(state: AttemptState, failures: list[Failure]) -> TaintedTests | None:
    """Finds the tests that ran on an unfit rank. A rank that dies of its fault at once taints none."""
    first: dict[RankState, str | None] = {}
    for failure in failures:
        rank = state.rank_of(failure)
        if rank and rank not in first and failure.cause == "assertion" and _ruins(state, failure):
            first[rank] = failure.test
    for flood in state.floods:
        first.setdefault(state.ranks[flood["rank"]], flood["test"])
    spoilt = _after_spoiling_test(state)
    if not first or not state.framework.streams:
        return spoilt
    untainted = set.intersection(*(_up_to(state, rank, test) for rank, test in first.items()))
    if spoilt and spoilt.untainted < untainted:
        return spoilt
    if not any(test in untainted for test in first.values()):  # the ranks were out of step
        untainted |= {test for test in first.values() if test}
    return TaintedTests({test for test in first.values() if test and test in untainted}, untainted, list(first))


def _after_spoiling_test(state: AttemptState) -> TaintedTests | None:
    """A last test spoils nothing."""
    if not (test := first_spoiling_test(state)):
        return None
    furthest = max(state.ranks, key=lambda rank: rank.distance)
    earlier = [*takewhile(lambda each: each != test, furthest.endings), test]
    later = {*furthest.endings, *furthest.running} - {*earlier}
    before_later = (where for where, ended in state.ended_before.items() if ended <= len(earlier))
    steps = {where[1] for where in before_later if where[1] and state.came_during[where] not in later}
    if not later and state.stop_reason != "tainted":
        return None
    return TaintedTests({test}, {*earlier, *(steps - later)}, [])


def unchecked_passes(state: AttemptState, failures: list[Failure]) -> set[str]:
    """Returns the tests that have passed on a rank after a finding there that a waiver or a retry may excuse.

    Any of them may have reached the same place in silence. What they did show still counts.
    """
    unchecked: set[str] = set()
    for failure in failures:
        rank, finding = state.rank_of(failure), failure.finding
        if not rank or not finding or not is_from_sanitizer(failure) or finding.on_gpu or finding.kind == LEAK:
            continue
        if failure.test in rank.endings and (state.launch.retries or state.launch.expects_to_fail(failure.test)):
            later = list(rank.endings)[list(rank.endings).index(failure.test) + 1 :]
            unchecked.update(test for test in later if rank.endings[test].outcome == "passed")
    return unchecked - {failure.test for failure in failures}


def _ruins(state: AttemptState, failure: Failure) -> bool:
    """Says whether the failure has ruined the CUDA context. A sanitizer ends only the kernel."""
    return bool(failure.finding and failure.finding.on_gpu and gpu_error_of(state, failure))


def _up_to(state: AttemptState, rank: RankState, test: str | None) -> set[str]:
    """Returns that test, and all that the rank had ended or failed by then."""
    number = state.ranks.index(rank)
    count = state.ended_before.get((number, test))
    if count is None:
        count = list(rank.endings).index(test) if test in rank.endings else len(rank.endings)
    # Failures in the set-up of a suite have names that are no tests.
    earlier = {name for (_, name), ended in state.ended_before.items() if ended <= count and name not in rank.endings}
    return {name for name in (*islice(rank.endings, count), *earlier, test) if name}
