"""Finds the process whose end brought a launch down, among the others that followed it."""

import re
import signal
from dataclasses import replace
from typing import NamedTuple

from gpumatrix.frameworks.base import Exit
from gpumatrix.frameworks.inner_ranks import blamed_in
from gpumatrix.results import Failure
from gpumatrix.supervisor.events import LogMarker
from gpumatrix.verdict.attempt.rank import Rank
from gpumatrix.verdict.attempt.state import AttemptState, Sighting

LAUNCHER = None  # in place of a rank, for the launcher's own log
# No rank answers the loss of a peer with one of these.
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGKILL}
_SAME_MOMENT = 1  # seconds


class Found(NamedTuple):
    order: int  # in the stream
    failure: Failure


class _Death(NamedTuple):
    order: int
    seconds: float
    rank: int
    status: int | None  # None: it vanished

    @property
    def by_signal(self) -> bool:
        return self.status is not None and self.status < 0

    @property
    def by_fault(self) -> bool:
        return self.status is not None and -self.status in _FAULTS


def first_death(history: AttemptState) -> Found | None:
    deaths = _deaths(history)
    return _abort(history, deaths) or _worker_crash(history, deaths) or _rank_death(history, deaths)


def _deaths(history: AttemptState) -> list[_Death]:
    """The earliest first."""
    deaths = []
    for number, rank in enumerate(history.ranks):
        if rank.ended and not rank.taken_down:
            death = _Death(rank.ended["order"], rank.ended["t"], number, rank.status)
            if history.died(rank) or death.by_signal:
                deaths.append(death)
    return sorted(deaths, key=lambda death: death.order)


def _abort(history: AttemptState, deaths: list[_Death]) -> Found | None:
    for sighting in history.seen["abort"] if history.launch.has_launcher or history.framework.streams else ():
        if _is_a_workers(history, sighting):
            return _blame_aborting_worker(history, sighting)
        number = rank_named(history, "abort", sighting)
        if number is None or sighting.rank not in (None, number):
            continue
        rank = history.ranks[number]
        crashed_before = any(death.by_signal and death.order < sighting.order for death in deaths)
        if crashed_before or _is_only_quoted(sighting, rank):
            continue
        if worker := _worker_behind(history, sighting):
            return worker
        order = min([sighting.order, *(death.order for death in deaths)])
        message = _with_moment(history.started_by.abort_in_words(sighting.line), history, rank)
        return Found(order, Failure("exit", message, number if history.launch.has_launcher else None, rank.test))
    return None


def _is_a_workers(history: AttemptState, abort: Sighting) -> bool:
    return abort.rank is LAUNCHER and history.started_by.is_of_a_worker(abort.line)


def _is_deliberate(history: AttemptState, abort: Sighting) -> bool:
    return history.started_by.abort_in_words(abort.line) == history.started_by.aborted


def _blame_aborting_worker(history: AttemptState, abort: Sighting) -> Found:
    message = f"a spawned worker {history.started_by.abort_in_words(abort.line)}"
    return Found(abort.order, with_launcher_log(history, Failure("exit", message, None, abort.test)))


def _worker_behind(history: AttemptState, abort: Sighting) -> Found | None:
    """A rank's call fails when it loses its worker, and may be heard of first."""
    is_failed_call = not _is_deliberate(history, abort)
    for crash in history.seen["worker-signal"]:
        if crash.rank is LAUNCHER and (is_failed_call or crash.order < abort.order):
            return _blame_worker(history, crash)
    for other in history.seen["abort"]:
        if is_failed_call and _is_a_workers(history, other) and _is_deliberate(history, other):
            return _blame_aborting_worker(history, other)
    return None


def _is_only_quoted(sighting: Sighting, rank: Rank) -> bool:
    """A test may print the launcher's line too, but then its rank goes on."""
    if sighting.rank is None:
        return False
    # Output may be read after the events that followed it, so the test in which it was seen is not enough.
    exited_well = rank.status == 0 and not rank.running
    return rank.finished_tests or sighting.test in rank.endings or exited_well


def _worker_crash(history: AttemptState, deaths: list[_Death]) -> Found | None:
    crash = history.worker_crash()
    if crash is None:
        return None
    if deaths and _is_about_a_rank(history, crash, deaths):
        return None
    return _blame_worker(history, crash)


def _blame_worker(history: AttemptState, crash: Sighting) -> Found:
    message = f"a spawned worker crashed: {' '.join(crash.line.lstrip('=').split())}"
    return Found(crash.order, with_launcher_log(history, Failure("crash", message, None, crash.test)))


def _is_about_a_rank(history: AttemptState, crash: Sighting, deaths: list[_Death]) -> bool:
    first = next((death for death in deaths if death.status is not None), None)
    if first is None:  # a launcher that a program has started may kill it together with our wrapper
        return crash.rank is LAUNCHER
    if crash.rank is not LAUNCHER:  # in the program's own output
        if first.status == -signal.SIGKILL:  # which leaves no line, and is how a launcher may answer a worker's crash
            return False
        traces = history.ranks[first.rank].traces
        if first.by_signal and traces and all(trace["is_own"] for trace in traces):
            return True
    return first.order < crash.order


def _rank_death(history: AttemptState, deaths: list[_Death]) -> Found | None:
    witnessed = [death for death in deaths if death.status is not None]
    if witnessed:
        first = witnessed[0]
        # Ranks that lose a peer abort or exit, and may be heard before it.
        faults = (death for death in witnessed if death.by_fault and death.seconds - first.seconds < _SAME_MOMENT)
        return Found(first.order, _describe(history, next(faults, first)))
    # The launcher's own way of ending ranks makes them vanish, so that is blamed only for want of anything else.
    launcher_failed = (history.launcher_status or 0) > 0
    if launcher_failed and len(deaths) > 1:
        killed = _killed_rank(history)
        deaths = [death for death in deaths if death.rank == killed]
    if not deaths:
        return None
    return Found(deaths[0].order, _describe(history, deaths[0]))


def _killed_rank(history: AttemptState) -> int | None:
    """The one for whose death by SIGKILL the launcher ended the others."""
    for sighting in history.seen["signal"]:
        found = history.started_by.killed.search(sighting.line)
        if found and sighting.rank is LAUNCHER:
            return int(found["rank"])
    return None


def _describe(history: AttemptState, death: _Death) -> Failure:
    rank, log = history.ranks[death.rank], history.logs.get(death.rank)
    who: int | None
    who, status = history.framework.true_exit(Exit(death.rank, death.status), log["tail"] if log else "")
    if not history.launch.has_launcher:
        who, status = _inner_exit(history, status)
    if status is None:
        status = -signal.SIGKILL.value
    if status < 0:
        message = _with_moment(f"died of {signal_name(-status)}", history, rank)
        return Failure("crash", message, who, rank.test, exit_status=status)
    message = _with_moment(f"exited with status {status}", history, rank)
    return Failure("exit", message, who, rank.test, exit_status=status)


def _inner_exit(history: AttemptState, status: int | None) -> tuple[int | None, int | None]:
    """A command may pass on the end of a rank that it has started itself."""
    if history.framework.streams:
        return None, status
    lines = [each.line for sign in ("signal", "abort") for each in history.seen[sign]]
    output = "\n".join([*lines, *(log["tail"] for log in history.logs.values())])
    blamed = blamed_in(output, history.started_by, history.inner_ranks)
    if blamed is None:
        return None, status
    return blamed.rank, status if blamed.status is None else blamed.status


def _with_moment(what: str, history: AttemptState, rank: Rank) -> str:
    if not history.framework.streams:
        return what
    if history.is_silenced(rank):
        return f"{what}, and has told nothing of its tests"
    if rank.setting_up:
        return f"{what} in the set-up of a suite"
    if rank.running:
        return f"{what} in the middle of the test"
    if rank.tests_ended:
        return f"{what} after its last test"
    if rank.last_test:
        return f"{what} between tests, after {rank.last_test}"
    return f"{what} before its first test"


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in tuple(signal.Signals) else f"signal {number}"


def rank_named(history: AttemptState, sign: LogMarker, sighting: Sighting) -> int | None:
    """The rank that a line of the launcher is about, if this launch has it."""
    pattern, _ = history.started_by.watched[sign]
    found = re.search(pattern, sighting.line)
    return int(found["rank"]) if found and int(found["rank"]) < len(history.ranks) else None


def with_launcher_log(history: AttemptState, failure: Failure) -> Failure:
    return with_log(history, failure, [LAUNCHER, 0])


def with_log(history: AttemptState, failure: Failure, choices: list[int | None]) -> Failure:
    """Shows the first of these ranks' logs that is not empty."""
    for rank in choices:
        log = history.logs.get(rank)
        if log and log["tail"]:
            return replace(failure, log=log["file"], log_tail=log["tail"])
    return failure
