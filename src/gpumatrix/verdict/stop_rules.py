"""Says when it is pointless to wait longer for an attempt."""

from itertools import islice
from typing import NamedTuple

from gpumatrix.supervisor.events import StopReason
from gpumatrix.verdict.attempt.rank import DONE, RankState
from gpumatrix.verdict.attempt.state import AttemptState
from gpumatrix.verdict.attempt.waits import are_stuck
from gpumatrix.verdict.blame.out_of_step import first_spoiling_test

STRANDED_SECONDS = 10
AFTER_DEATH_SECONDS = 2  # for the other ranks to reach the same test
LAST_WORDS_SECONDS = 0.3  # once they have: a rank that exits may only be answering another's crash
HANDLER_SECONDS = 5  # for a rank that has a fatal signal to print its trace and die


class StopRule(NamedTuple):
    """Stop the attempt for this reason once no rank has made progress for so long."""

    reason: StopReason
    seconds: float


def stop_rule_for(state: AttemptState, wait_scale: float = 1) -> StopRule | None:
    """Returns the rule with the shortest wait among those that apply."""
    if state.foreign_library:
        return StopRule("mismatch", 0)
    if state.deadlocked:
        return StopRule("deadlock", 0)
    if are_stuck(state, wait_scale * state.launch.slowdown):
        return StopRule("stuck", 0)
    if state.refusal or state.floods or _is_past_a_gpu_fault(state) or _is_past_a_spoiling_test(state):
        return StopRule("tainted", 0)
    stranded_seconds = STRANDED_SECONDS * wait_scale
    waits = [_after_death(state, stranded_seconds)]
    if _are_apart(state) and _any_has_failed(state):
        waits.append(StopRule("stranded", stranded_seconds))
    rules = [StopRule(reason, seconds * state.launch.slowdown) for reason, seconds in filter(None, waits)]
    if state.framework.streams and (seconds := state.test_timeout()):
        rules.append(StopRule("test-timeout", seconds))
    return min(rules, key=lambda rule: rule.seconds, default=None)


def _is_past_a_gpu_fault(state: AttemptState) -> bool:
    """Says whether every rank has its result of that test, and the one with the fault has gone on to fail others."""
    for number, test in islice(state.gpu_errors, len(state.ranks)):
        is_over = all(test in rank.endings or rank.done for rank in state.ranks)
        if is_over and not state.ranks[number].done and state.ranks[number].place != ("after", test):
            return True
    return False


def _is_past_a_spoiling_test(state: AttemptState) -> bool:
    """Says whether every rank has its result of that test, and one has gone on to another."""
    if not (test := first_spoiling_test(state)) or not all(test in rank.endings for rank in state.ranks):
        return False
    return any(not rank.done and rank.place != ("after", test) for rank in state.ranks)


def _after_death(state: AttemptState, stranded_seconds: float) -> StopRule | None:
    if dead := [rank for rank in state.ranks if state.died(rank) or _was_killed(rank)]:
        behind = state.rank_behind()
        if not state.framework.streams or (behind and behind.distance < dead[0].distance):
            return StopRule("died", AFTER_DEATH_SECONDS)
        return StopRule("died", 0 if any(map(_was_killed, dead)) else LAST_WORDS_SECONDS)
    if any(rank.dying for rank in state.ranks):
        return StopRule("died", HANDLER_SECONDS)
    if crash := state.worker_crash():
        return StopRule("died", AFTER_DEATH_SECONDS if crash.rank is None else stranded_seconds)
    return None


def _was_killed(rank: RankState) -> bool:
    return rank.ended_by_itself and (rank.status or 0) < 0


def _are_apart(state: AttemptState) -> bool:
    """Says whether the ranks are anywhere but together in one test. Ranks that are all done may still wait."""
    places = {rank.place for rank in state.ranks if not state.is_silenced(rank)}
    return len(places) != 1 or places == {DONE}


def _any_has_failed(state: AttemptState) -> bool:
    has_failed_test = any(state.may_strand(test) for _, test in state.problems)
    return has_failed_test or any(_has_ended_badly(state, rank) for rank in state.ranks)


def _has_ended_badly(state: AttemptState, rank: RankState) -> bool:
    if rank.ended is None or (state.is_silenced(rank) and rank.status == 0):
        return False
    if state.framework.streams and not rank.tests_started:
        return True
    is_for_failed_tests = rank.status in state.framework.failure_statuses and bool(
        state.problems or state.has_unexpected_pass
    )
    return rank.status != 0 and not is_for_failed_tests and not state.has_only_skipped(rank)
