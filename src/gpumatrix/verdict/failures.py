"""Finds what went wrong in a launch, and puts the first failure first."""

import re
import signal
from collections.abc import Iterator
from typing import NamedTuple

from gpumatrix.results import Failure
from gpumatrix.verdict.history import Event, History, Rank

LAST = 1 << 62
_PEER_LOST = re.compile(r"Connection (reset|closed) by (remote )?peer|remote process exited|MPI_ERR_PROC_|Broken pipe")
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGKILL}
_SHELL_SIGNALS = {128 + number for number in (*_FAULTS, signal.SIGABRT)}
_TORCHRUN = re.compile(r"Root Cause.*?rank\s*: (\d+).*?exitcode\s*: (-?\d+)", re.DOTALL)


class Found(NamedTuple):
    order: int
    failure: Failure


def failures(history: History) -> list[Failure]:
    assertions = list(_assertions(history))
    death = _first_death(history)
    # Losing a peer is an effect, although it may be reported before its cause.
    causes = [each for each in assertions if not _PEER_LOST.search(each.failure.message)]
    explained = death or any(not history.launch.expects_to_fail(each.failure.test) for each in causes)
    found = [*(causes if explained else assertions), *([death] if death else [])]
    if death and history.launch.kind == "command" and death.failure.cause == "exit":
        for each in assertions:  # a JUnit file does not say which rank wrote it
            each.failure.rank = death.failure.rank if len(assertions) == 1 else None
    if history.stopped and history.stopped["reason"] == "timeout":
        found.append(Found(LAST, _hang(history)))
    return [each.failure for each in sorted(found, key=lambda each: each.order)]


def _assertions(history: History) -> Iterator[Found]:
    """From the streams and from the reports: either witness is enough."""
    several = history.launch.workers is not None
    for (number, test), problems in history.problems.items():
        reported = history.ranks[number].reported.get(test or "")
        if history.launch.kind == "gtest" and reported and reported.outcome == "skipped":
            continue  # the stream cannot always tell a skip from a failure; the report can
        first, message = problems[0], "\n".join(each["message"] for each in problems)
        failure = Failure(first["cause"], message, None if several else number, test)
        failure.file, failure.line, failure.details = first.get("file"), first.get("line"), first.get("details", "")
        yield Found(first["order"], failure)
    streamed = {number for number, _ in history.problems}
    for who, rank in [*enumerate(history.ranks), (None, history.files)]:
        # pytest's report spells names differently from its stream, so there it only has to agree as a whole.
        if history.launch.kind == "pytest" and who in streamed:
            continue
        for test, ending in rank.reported.items():
            if ending.outcome == "failed" and (who, test) not in history.problems:
                yield Found(0 if who is None else LAST - 1, Failure("assertion", ending.message or "failed", who, test))


def _first_death(history: History) -> Found | None:
    deaths = [
        (rank.ended, number)
        for number, rank in enumerate(history.ranks)
        if rank.ended and not rank.taken_down and (history.died(rank) or (rank.ended["status"] or 0) < 0)
    ]
    deaths.sort(key=lambda each: each[0]["order"])
    if aborted := _aborted(history, deaths):
        return aborted
    # mpirun's own way of ending ranks can look like this, so a rank that vanished is blamed only for want of another.
    witnessed = [each for each in deaths if each[0]["status"] is not None]
    crash = history.worker_crash()
    if crash and (witnessed or not deaths) and all(each["order"] > crash["order"] for each, _ in witnessed):
        message = f"a spawned worker crashed: {' '.join(crash['line'].split())}"
        return Found(crash["order"], Failure("crash", message, None, crash["test"]))
    if not deaths or (not witnessed and history.launcher and (history.launcher["status"] or 0) > 0 and len(deaths) > 1):
        return None
    first, number = (witnessed or deaths)[0]
    # Ranks that lose a peer abort or exit, and may be heard first. None answers with a fault of its own.
    faults = [each for each in witnessed if -each[0]["status"] in _FAULTS and each[0]["t"] - first["t"] < 1]
    ending, number = faults[0] if faults else (first, number)
    return Found(first["order"], _death(history, number, ending["status"]))


def _aborted(history: History, deaths: list[tuple[Event, int]]) -> Found | None:
    for event in history.seen["abort"]:
        number = int(re.findall(r"on rank (\d+)", event["line"])[0])
        if number >= len(history.ranks) or event["rank"] not in (None, number):
            continue
        rank = history.ranks[number]
        crashed_before = any((each["status"] or 0) < 0 and each["order"] < event["order"] for each, _ in deaths)
        # A test may print this line too, but then the rank goes on.
        # Output may be read after the events that followed it, so the test in which it was seen is not enough.
        exited_well = rank.ended and rank.ended["status"] == 0 and not rank.running
        went_on = rank.finished_tests or event["test"] in rank.endings or exited_well
        if not crashed_before and not (went_on and event["rank"] is not None):
            order = min([event["order"], *(each["order"] for each, _ in deaths)])
            return Found(order, Failure("exit", f"called MPI_Abort {_when(history, rank)}".strip(), number, rank.test))
    return None


def _death(history: History, number: int, status: int | None) -> Failure:
    rank, who = history.ranks[number], number
    if history.launch.kind == "command":
        tail = "".join(each["tail"] for each in history.other["log"] if each["rank"] == number)
        if worker := _TORCHRUN.search(tail):
            who, status = int(worker[1]), int(worker[2])
        elif status in _SHELL_SIGNALS:
            status = 128 - (status or 0)
    if status is not None and status >= 0:
        return Failure("exit", f"exited with status {status} {_when(history, rank)}".strip(), who, rank.test)
    return Failure("crash", f"died of {_signal_name(-(status or -9))} {_when(history, rank)}".strip(), who, rank.test)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in tuple(signal.Signals) else f"signal {number}"


def _when(history: History, rank: Rank) -> str:
    if history.launch.kind == "command":
        return ""
    if rank.running:
        return "in the middle of the test"
    if rank.tests_ended:
        return "after its last test"
    return f"between tests, after {rank.last_test}" if rank.last_test else "before its first test"


def _hang(history: History) -> Failure:
    unfinished = [number for number, rank in enumerate(history.ranks) if rank.place[0] != "done"]
    alone = unfinished[0] if len(unfinished) == 1 and history.launch.start == "mpirun" else None
    message = f"still running at the timeout of {history.launch.timeout:g} s"
    return Failure("hang", message, alone, history.current_test())


def contradiction(history: History, excused: bool) -> Failure | None:
    """With no failure in sight, the exit statuses, streams and reports must still agree that all went well.

    `excused`: a waived test failed, which explains an exit status of 1.
    """
    tested = history.launch.kind != "command"
    ran_nothing = tested and not any(rank.endings or rank.running for rank in history.ranks)
    # pytest exits with 5 when it collects nothing; gtest answers an unknown flag with its help and 0.
    if ran_nothing and all(rank.ended and rank.ended["status"] in (0, 5) for rank in history.ranks):
        return None
    fine = (0, 1) if excused else (0,)
    for number, rank in enumerate(history.ranks):
        if rank.ended and not rank.taken_down and (problem := _rank_contradiction(history, rank, fine)):
            return Failure("exit", problem, number, rank.test)
    status = history.launcher["status"] if history.launcher else None
    if status == 0 and all(rank.ended and not rank.taken_down for rank in history.ranks):
        return None
    if status is None:
        return Failure("exit", "some ranks never finished", None, history.current_test())
    if status < 0:
        return Failure("crash", f"the launcher died of {_signal_name(-status)}", None, history.current_test())
    for event in history.seen["unfinalized"]:
        number = int(re.findall(r"process rank (\d+)", event["line"])[0])
        message = "exited without MPI_Finalize, the launcher says"
        return Failure("exit", message, number if number < len(history.ranks) else None)
    return Failure("exit", f"the launcher exited with status {status}", None, history.current_test())


def _rank_contradiction(history: History, rank: Rank, fine: tuple[int, ...]) -> str | None:
    status = rank.ended and rank.ended["status"]
    if history.launch.kind == "command" or status is None:
        return None
    if not rank.tests_started:
        return f"exited with status {status} before its first test"
    if len(rank.endings) < rank.collected:
        return f"stopped after {len(rank.endings)} of its {rank.collected} tests, with status {status}"
    if status not in fine:
        return f"exited with status {status}, although none of its tests failed"
    if rank.report_error:
        return f"finished its tests but {rank.report_error}"
    passed = {test for test, ending in rank.endings.items() if ending.outcome == "passed"}
    confirmed = {test for test, ending in rank.reported.items() if ending.outcome == "passed"}
    if not passed <= rank.reported.keys() if history.launch.kind == "gtest" else passed and not confirmed:
        return "its report lacks tests that it said had passed"
    return None
