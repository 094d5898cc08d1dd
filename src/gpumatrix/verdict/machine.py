"""Tells when an attempt says nothing about its tests, because the machine or the environment has failed it."""

from gpumatrix.errors import TOO_FEW_FILES
from gpumatrix.results import Failure
from gpumatrix.verdict.deaths import LAUNCHER, signal_name
from gpumatrix.verdict.history import History


def machine_fault(history: History, found: list[Failure]) -> str | None:
    launcher = history.started_by
    if history.foreign_library:
        return (
            f"the program uses {history.foreign_library}, which is not {launcher.title}'s library, so each rank was "
            f"a job of its own; build it with the environment's {launcher.title}"
        )
    if not history.launch.has_launcher or history.launcher_status == 0:
        return None
    # In a rank's log it may be a test's own doing.
    before_tests = history.framework.streams and not any(rank.tests_started for rank in history.ranks)
    if any(each.rank is LAUNCHER or before_tests for each in history.seen["out-of-files"]):
        return f"{launcher.program} {TOO_FEW_FILES}"
    if history.launcher_status and _was_ended_from_outside(history, found):
        how = f" by {signal_name(-history.launcher_status)}" if history.launcher_status < 0 else ""
        return f"{launcher.program} was ended from outside{how}; see `dmesg`, and run again"
    return None


def _was_ended_from_outside(history: History, found: list[Failure]) -> bool:
    if history.launcher is None or any(history.seen[sign] for sign in ("abort", "signal", "unfinalized")):
        return False
    order = history.launcher["order"]
    if any(rank.ended and rank.ended["order"] < order and history.died(rank) for rank in history.ranks):
        return False
    if history.launcher["status"] < 0:
        return True
    # It answers a milder signal by ending its ranks.
    return all(rank.taken_down for rank in history.ranks) and all(each.cause == "assertion" for each in found)
