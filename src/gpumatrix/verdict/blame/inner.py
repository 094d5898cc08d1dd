"""Explains a failed or stuck test by a process that it has started. Such a process fails no test by itself."""

import re
import signal
from dataclasses import replace
from posixpath import basename

from gpumatrix.results import Failure, Finding
from gpumatrix.supervisor import events
from gpumatrix.verdict.attempt.state import AttemptState
from gpumatrix.verdict.blame.names import call_chain, signal_name, with_place

CONNECTION_LOST = re.compile(r"Connection (reset|closed) by (remote )?peer|remote process exited|Broken pipe")
SAME_MOMENT = 1  # seconds
LONGEST_EFFECT = 200  # characters
# No rank answers the loss of a peer with one of these.
FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGKILL}


def first_failure(state: AttemptState, test: str | None, rank: int | None = None) -> events.InnerFailure | None:
    """Returns the failure that the others in that test have followed, among the processes of one of our ranks."""
    by_id = state.inner.by_id
    found = [each for each in state.inner.failures.get(test, ()) if rank in (None, by_id[each["id"]]["rank"])]
    # A plain child's exception is its parent's business, as long as the parent hears of it.
    found = [each for each in found if by_id[each["id"]]["group"] is not None or each["cause"] == "crash"]
    if not found:
        return None
    own = [each for each in found if not _has_lost_a_peer(state, each)]
    first = min(own or found, key=lambda each: each["clock"])
    faults = (each for each in own if -(each["status"] or 0) in FAULTS and each["clock"] - first["clock"] < SAME_MOMENT)
    if first["cause"] != "assertion":
        return next(faults, first)
    return first if own else _leaver_before(state, first) or first


def explained(state: AttemptState, failure: Failure, is_stuck: bool = False) -> Failure:
    """Returns the inner failure behind this one, or else this one. What the test itself has said stays."""
    outer = state.rank_of(failure)
    cause = first_failure(state, failure.test, state.ranks.index(outer) if outer and not is_stuck else None)
    if not cause and is_stuck and state.stop_reason == "deadlock":
        cause = _leaver_before_deadlock(state, failure.test)
    if not cause or (not is_stuck and not _fits(state, failure, cause)):
        return failure
    process = state.inner.by_id[cause["id"]]
    words = cause["message"] or _how_it_ended(cause["status"])
    lines = [words, f"({_who(state, process)})"]
    if is_stuck:
        lines.append("The test then waited in vain.")
    elif state.framework.streams and failure.cause == "assertion" and words.splitlines()[0] not in failure.message:
        place = f" at {basename(failure.file)}:{failure.line}" if failure.file else ""
        lines.append(f"The test then failed{place}: {_headline(failure.message)}".rstrip(": "))
    frames = call_chain(cause["frames"])
    _, file, line = frames[0] if frames else (None, failure.file, failure.line)
    finding = None
    if cause["cause"] == "crash":
        function, shown = frames[0][0] if frames else None, [with_place(*frame) for frame in frames]
        kind = signal_name(-(cause["status"] or 0))
        finding = Finding("trace", kind, function, file, line, shown) if frames else Finding(kind=kind)
    return replace(
        failure,
        cause="exit" if cause["cause"] == "assertion" and failure.cause in ("exit", "crash") else cause["cause"],
        message="\n".join(lines),
        rank=failure.rank if process["group"] is None else process["number"],
        group=process["group"],
        file=file,
        line=line,
        details="\n".join(filter(None, [failure.details, cause["details"]])),
        exit_status=cause["status"],
        finding=finding,
        log=process["log"] if process["tail"] else None,
        log_tail=process["tail"],
    )


def has_spoilt_later_tests(state: AttemptState, test: str, process_id: str) -> bool:
    """Says whether later tests may use the failed process or its peers."""
    peers = state.inner.peers(state.inner.by_id[process_id])
    return any(each["is_shared"] or each["test"] != test or each["ended_in"] != test for each in peers)


def _fits(state: AttemptState, failure: Failure, cause: events.InnerFailure) -> bool:
    """A command goes on after many a child's end, so only a rank explains it, or a signal that it has passed on."""
    process = state.inner.by_id[cause["id"]]
    if state.framework.streams:
        # The launcher, or its library, ends the parent of a spawned rank that has died.
        has_own_fault = -(failure.exit_status or 0) in FAULTS - {signal.SIGKILL}
        is_from_launcher = process["starter"] == events.SPAWNER and failure.cause != "hang" and not has_own_fault
        return failure.cause == "assertion" or is_from_launcher
    return process["group"] is not None or failure.exit_status == cause["status"]


def _has_lost_a_peer(state: AttemptState, failure: events.InnerFailure) -> bool:
    return bool(CONNECTION_LOST.search(failure["message"]) or state.launcher.peer_lost.search(failure["message"]))


def _leaver_before(state: AttemptState, effect: events.InnerFailure) -> events.InnerFailure | None:
    """Blames the rank that has ended without a fault, while another still needed it."""
    peers = state.inner.peers(state.inner.by_id[effect["id"]])
    failed = {each["id"] for each in state.inner.failures[effect["test"]]}
    gone = [each for each in peers if each["id"] not in failed and each["status"] == 0]
    if not gone:
        return None
    first = min(gone, key=lambda each: each["ended_at"] or 0)
    message = f"ended while rank {state.inner.by_id[effect['id']]['number']} still needed it"
    return {**effect, "id": first["id"], "cause": "exit", "status": 0, "message": message}


def _leaver_before_deadlock(state: AttemptState, test: str | None) -> events.InnerFailure | None:
    """A launcher does not always notice that a rank which it has spawned is gone."""
    spawned = (each for each in state.inner.by_id.values() if each["starter"] == events.SPAWNER)
    for leaver in sorted((each for each in spawned if each["status"] == 0), key=lambda each: each["ended_at"] or 0):
        if waiter := next((each for each in state.inner.peers(leaver) if not each["has_ended"]), None):
            return events.InnerFailure(
                event="inner-failure",
                id=leaver["id"],
                test=test,
                clock=leaver["ended_at"] or 0,
                cause="exit",
                message=f"ended while rank {waiter['number']} still waited",
                details="",
                status=0,
                frames=[],
            )
    return None


def _headline(message: str) -> str:
    """Returns the first line, and the next too if the first has only an exception's type."""
    first, *rest = [line.strip() for line in message.splitlines() if re.search(r"\w", line)] or [""]
    return " ".join([first, *rest[:1]] if first.endswith(":") else [first])[:LONGEST_EFFECT]


def _how_it_ended(status: int | None) -> str:
    return f"died of {signal_name(-status)}" if status and status < 0 else f"exited with status {status}"


def _who(state: AttemptState, process: events.InnerProcess) -> str:
    if process["group"] is None:
        return f"the child process `{process['program'] or 'python'}`"
    return f"rank {process['number']} of the {len(state.inner.peers(process))} that {process['starter']} started"
