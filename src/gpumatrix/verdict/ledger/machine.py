"""Tells when an attempt says nothing about its tests, because the machine or the environment has failed it."""

import signal

from gpumatrix.errors import TOO_FEW_FILES
from gpumatrix.supervisor.launchers import mismatch
from gpumatrix.verdict.attempt.state import AttemptState
from gpumatrix.verdict.blame.deaths import LAUNCHER, signal_name

_KILLED = 128 + signal.SIGKILL


def machine_fault(history: AttemptState) -> str | None:
    launcher = history.started_by
    if history.foreign_library:
        return mismatch(history.foreign_library, history.foreign_to)
    for words, why in launcher.refusals.items() if _died_before_any_result(history) else ():
        if any(words in log["tail"] for log in history.logs.values()):
            return why
    if history.refusal:
        tool, why = history.refusal["tool"], history.refusal["why"]
        return f"{tool} cannot check it ({why}); use a version that suits this machine and this program"
    if not history.launch.has_launcher or history.launcher_status == 0:
        return None
    # In a rank's log it may be a test's own doing.
    before_tests = history.framework.streams and not any(rank.tests_started for rank in history.ranks)
    if any(each.rank is LAUNCHER or before_tests for each in history.seen["out-of-files"]):
        return f"{launcher.program} {TOO_FEW_FILES}"
    if history.launcher_status and _was_ended_from_outside(history):
        how = f" by {signal_name(-history.launcher_status)}" if history.launcher_status < 0 else ""
        return f"{launcher.program} was ended from outside{how}; see `dmesg`, and run again"
    return None


def _died_before_any_result(history: AttemptState) -> bool:
    return any(map(history.died, history.ranks)) and not any(rank.endings for rank in history.ranks)


def _was_ended_from_outside(history: AttemptState) -> bool:
    if history.launcher is None or any(history.seen[sign] for sign in ("abort", "signal", "unfinalized")):
        return False
    order, status = history.launcher["order"], history.launcher["status"]
    if status < 0:
        return not any(rank.ended and rank.ended["order"] < order and history.died(rank) for rank in history.ranks)
    # It answers a milder signal by ending its ranks, and on a busy host they vanish before they can say so.
    # Where a rank was killed first, it passes that signal on in its status.
    ended_by_it = all(rank.started and (rank.taken_down or rank.status is None) for rank in history.ranks)
    return ended_by_it and status != _KILLED
