"""Tells when an attempt says nothing about its tests, because the machine or the environment has failed it."""

import signal

from gpumatrix.errors import TOO_FEW_FILES
from gpumatrix.supervisor.launchers import mismatch
from gpumatrix.verdict.attempt.state import AttemptState
from gpumatrix.verdict.blame.deaths import LAUNCHER, signal_name

_KILLED = 128 + signal.SIGKILL


def machine_fault(state: AttemptState) -> str | None:
    launcher = state.launcher
    if state.foreign_library:
        return mismatch(state.foreign_library, state.foreign_to)
    for words, why in launcher.refusals.items() if _died_before_any_result(state) else ():
        if any(words in log["tail"] for log in state.logs.values()):
            return why
    if state.refusal:
        tool, why = state.refusal["tool"], state.refusal["why"]
        return f"{tool} cannot check it ({why}); use a version that suits this machine and this program"
    if not state.launch.has_launcher or state.launcher_status == 0:
        return None
    # In a rank's log it may be a test's own doing.
    before_tests = state.framework.streams and not any(rank.tests_started for rank in state.ranks)
    if any(each.rank is LAUNCHER or before_tests for each in state.seen["out-of-files"]):
        return f"{launcher.program} {TOO_FEW_FILES}"
    if state.launcher_status and _was_ended_from_outside(state):
        how = f" by {signal_name(-state.launcher_status)}" if state.launcher_status < 0 else ""
        return f"{launcher.program} was ended from outside{how}; see `dmesg`, and run again"
    return None


def _died_before_any_result(state: AttemptState) -> bool:
    return any(map(state.died, state.ranks)) and not any(rank.endings for rank in state.ranks)


def _was_ended_from_outside(state: AttemptState) -> bool:
    if state.launcher_end is None or any(state.seen[marker] for marker in ("abort", "signal", "unfinalized")):
        return False
    order, status = state.launcher_end["order"], state.launcher_end["status"]
    if status < 0:
        return not any(rank.ended and rank.ended["order"] < order and state.died(rank) for rank in state.ranks)
    # It answers a milder signal by ending its ranks, and on a busy host they vanish before they can say so.
    # Where a rank was killed first, it passes that signal on in its status.
    ended_by_it = all(rank.started and (rank.taken_down or rank.status is None) for rank in state.ranks)
    return ended_by_it and status != _KILLED
