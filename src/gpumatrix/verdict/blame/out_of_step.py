"""Finds the first test after which the ranks, or the processes that they have started, are unfit for further tests."""

from gpumatrix.verdict.attempt.state import AttemptState
from gpumatrix.verdict.blame import collectives, inner


def first_spoiling_test(state: AttemptState) -> str | None:
    if not state.framework.streams or state.launch.workers:
        return None
    failed = {test for _, test in state.problems}
    tests = {*_with_different_collectives(state, failed)}
    if state.launch.resume:  # otherwise the later tests would get no result at all
        tests |= {*_left_by_some(state), *_with_lost_processes(state, failed)}
    if not tests:
        return None
    furthest = max(state.ranks, key=lambda rank: rank.distance)
    return next((test for test in (*furthest.endings, *furthest.running) if test in tests), None)


def _left_by_some(state: AttemptState) -> set[str | None]:
    """Returns the failed tests that not all ranks have left at the same place. They may owe each other messages."""
    spoilt = set()
    for test in {test for number, test in state.left_early if (number, test) in state.problems}:
        if all(test in rank.endings for rank in state.ranks):
            exits = (state.left_early.get((number, test)) for number in range(len(state.ranks)))
            if len({left and left["place"] for left in exits}) > 1:
                spoilt.add(test)
    return spoilt


def _with_lost_processes(state: AttemptState, failed: set[str | None]) -> set[str | None]:
    causes = ((test, inner.first_failure(state, test)) for test in failed & state.inner.failures.keys())
    return {test for test, cause in causes if test and cause and inner.has_spoilt_later_tests(state, test, cause["id"])}


def _with_different_collectives(state: AttemptState, failed: set[str | None]) -> set[str | None]:
    spoilt = set()
    for test, difference in collectives.differences(state, failed):
        member = next(iter(difference.calls))
        if not member.is_inner or (test and inner.has_spoilt_later_tests(state, test, member.id)):
            spoilt.add(test)
    return spoilt
