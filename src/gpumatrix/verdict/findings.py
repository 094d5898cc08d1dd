"""Names the line at which a process crashed, by the trace that it left or by a diagnosis."""

import signal
from dataclasses import replace
from posixpath import basename
from typing import NamedTuple

from gpumatrix.plan.attempts import Attempt, Suspect
from gpumatrix.results import Failure, Finding
from gpumatrix.supervisor.events import Trace
from gpumatrix.verdict.deaths import signal_name
from gpumatrix.verdict.history import History
from gpumatrix.verdict.stacks import is_system_function, plain_name

MOST_FRAMES = 5
# A process cannot be stopped at the one, and is only passing on the others.
_FROM_OUTSIDE = {-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP}


class Diagnosis(NamedTuple):
    attempt: int
    finding: Finding | None
    note: str | None


def with_finding(history: History, failure: Failure, diagnosis: Diagnosis | None) -> Failure:
    if failure.cause not in ("crash", "exit"):
        return failure
    finding = _left_behind(history, failure) or (diagnosis and diagnosis.finding)
    if not finding and failure.cause == "crash" and failure.exit_status:
        finding = Finding(kind=signal_name(-failure.exit_status))
    return replace(failure, finding=finding, file=finding.file, line=finding.line) if finding else failure


def suspect(history: History, failure: Failure) -> Suspect | None:
    """Also a rank that exited with an error, since a handler may have turned its signal into that."""
    rank = history.rank_of(failure)
    if failure.cause not in ("crash", "exit") or not failure.test or not rank or not history.framework.streams:
        return None
    if failure.exit_status in (0, *_FROM_OUTSIDE) or _left_behind(history, failure):
        return None
    if failure.test in rank.running:
        seconds = (rank.ended["t"] if rank.ended else history.seconds) - rank.running[failure.test]
    elif failure.test in rank.endings:  # a worker's
        seconds = rank.endings[failure.test].seconds
    else:
        return None
    return Suspect(failure.test, history.ranks.index(rank), seconds)


def diagnose(attempt: Attempt, history: History, number: int) -> dict[str, Diagnosis]:
    """By the test that the attempt has run."""
    (test,) = attempt.tests or ()
    rank = history.ranks[attempt.rank or 0]
    trace = next((each for each in rank.traces if each["tool"] == "gdb"), None)
    finding = None
    if trace and (trace["signal"] or test in rank.running):  # every process exits at some time
        finding = _finding(trace)
        why = "the debugger found no frame of the project's own code"
    elif test in rank.endings:
        why = "that did not happen when it ran alone, so it depends on earlier tests or on chance"
    else:
        why = next(iter(history.notes), "the debugger did not get that far")
    return {test: Diagnosis(number, finding, None if finding else f"no line is known for the end of {test}: {why}")}


def _left_behind(history: History, failure: Failure) -> Finding | None:
    """A log may also hold the traces of other processes, and of earlier tests."""
    rank = history.rank_of(failure)
    traces = rank.traces if rank else history.worker_traces
    if failure.cause == "exit":  # a handler has printed it, and then ended the process
        traces = [each for each in traces if each["tool"] != "faulthandler" and each["is_own"] and rank]
    elif failure.exit_status:
        traces = [each for each in traces if each["signal"] == -failure.exit_status]
    if rank and failure.test in rank.endings:  # a worker's, among those of other workers
        traces = [each for each in traces if each["test"] == failure.test]
    elif history.framework.streams and failure.exit_status:
        traces = [each for each in traces if each["is_own"]]
    return next(filter(None, map(_finding, reversed(traces))), None)


def _finding(trace: Trace) -> Finding | None:
    frames = [(plain_name(function), file, line) for function, file, line in trace["frames"]]
    frames = [each for each in frames if (each[1] or "").endswith(".py") or not is_system_function(each[0])]
    frames = [each for each in frames if each[1]] if frames and frames[0][1] else frames
    if not frames:
        return None
    function, file, line = frames[0]
    shown = [f"{name} ({basename(path)}:{number})" if path else name for name, path, number in frames[:MOST_FRAMES]]
    kind = signal_name(trace["signal"]) if trace["signal"] else "exit"
    return Finding(trace["tool"], kind, function, file, line, shown)
