"""Tells a resumed attempt that hangs from one for which the earlier attempts have left too little time."""

from gpumatrix.plan.attempts import Attempt
from gpumatrix.verdict.attempt.state import AttemptState

STUCK_SECONDS = 60


def has_run_out_of_time(attempt: Attempt, state: AttemptState) -> bool:
    """Says whether the timeout has only cut the attempt short, and left some test without a result."""
    rank = state.rank_behind()
    if attempt.purpose != "resume" or not state.stopped or state.stop_reason != "timeout" or not rank:
        return False
    if all(test in rank.endings for test in attempt.tests or ()):
        return False
    stuck_since = min(rank.running.values(), default=sum(ending.seconds for ending in rank.endings.values()))
    return state.stopped["t"] - stuck_since < (state.test_timeout() or min(STUCK_SECONDS, state.launch.timeout / 2))
