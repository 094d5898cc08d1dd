"""Makes failures of what sanitizers have found, and names the GPU faults among the other failures."""

import signal
from dataclasses import replace

from gpumatrix.results import Failure, Finding
from gpumatrix.supervisor import events
from gpumatrix.supervisor.sanitizers import SANITIZERS, cuda_errors
from gpumatrix.supervisor.sanitizers.base import NOTHING_TO_CHECK
from gpumatrix.verdict.attempt.gpu_errors import fatal_error_in
from gpumatrix.verdict.attempt.state import AttemptState
from gpumatrix.verdict.blame.names import call_chain, plain_name, with_place


def with_findings(state: AttemptState, failures: list[Failure]) -> list[Failure]:
    """Adds the sanitizers' findings to the failures. Each comes before those of its test, which it may have caused."""
    failures = [_as_gpu_fault(state, failure) for failure in failures]
    for found in state.findings:
        if found["is_failure"]:
            _add(state, found, failures)
    return failures


def failure_of_server(found: events.FindingReported, starter: str, log: str) -> Failure:
    """Makes a failure of a finding in what a test has left running. Any later test may have caused it."""
    text = f"in a server that {starter} had left running: {found['tool']}: {found['text']}"
    return located(Failure("assertion", text, log=log), found)


def is_from_sanitizer(failure: Failure) -> bool:
    return failure.finding is not None and failure.finding.tool in (*SANITIZERS, *events.COMPILED_IN)


def had_nothing_to_check(state: AttemptState) -> bool:
    """Says whether the sanitizer has said so of every rank."""
    return len({note for note in state.notes if NOTHING_TO_CHECK in note}) >= len(state.ranks)


def is_bare_gpu_fault(failure: Failure) -> bool:
    """Says whether the failure is a GPU fault of which only the kind is known."""
    return failure.finding is not None and failure.finding.tool == cuda_errors.TOOL and not failure.finding.frames


def gpu_error_of(state: AttemptState, failure: Failure) -> str | None:
    """Returns the kind of fatal CUDA error behind a failure.

    Many programs print it, and then fail in their own words.
    """
    if failure.cause not in ("assertion", "crash", "exit"):
        return None
    number = _number(state, failure)
    if number is not None and failure.cause == "assertion" and (kind := state.gpu_errors.get((number, failure.test))):
        return kind
    output = state.output_of(failure)
    if output is None and failure.cause != "assertion":
        log = state.logs.get(number)
        output = log["tail"] if log else None
    kind = fatal_error_in(f"{failure.message}\n{output or ''}", state.framework)
    return kind or next((each["kind"] for each in _told(state, failure) if each["test"] == failure.test), None)


def finding_of(found: events.FindingReported) -> Finding:
    on_host = call_chain(found["frames"])
    shown = [with_place(*frame) for frame in on_host]
    if found["kernel"]:
        name, file, line = found["kernel"]
        kernel = None if name.startswith("__assert") else plain_name(name) or None
        shown.insert(0, with_place(f"kernel {kernel}" if kernel else "a kernel", file, line))
        return Finding(found["tool"], found["kind"], kernel, *(found["place"] or (file, line)), shown, on_gpu=True)
    function = next((name for name, _, _ in on_host[:1] if name), None)
    file, line = found["place"] or (None, None)
    if file and not shown:
        shown = [with_place("", file, line)]
    return Finding(found["tool"], found["kind"], function, file, line, shown)


def located(failure: Failure, found: events.FindingReported, kind: str | None = None) -> Failure:
    """Gives a failure its finding. It keeps its own place if the finding has none in the user's code."""
    finding = finding_of(found)
    file, line = found["place"] or (failure.file, failure.line)
    return replace(failure, finding=replace(finding, kind=kind or finding.kind), file=file, line=line)


def _as_gpu_fault(state: AttemptState, failure: Failure) -> Failure:
    kind = gpu_error_of(state, failure)
    if kind is None:
        return failure
    failure = _without_watchdog(state, failure)
    asserts = [each for each in _told(state, failure) if each["kernel"]]
    if kind == cuda_errors.DEVICE_ASSERT and asserts:
        found = next((each for each in asserts if each["test"] == failure.test), asserts[-1])
        return replace(located(failure, found), message=f"{failure.message}\n{found['text']}")
    return replace(failure, finding=Finding(cuda_errors.TOOL, kind, on_gpu=True))


def _without_watchdog(state: AttemptState, failure: Failure) -> Failure:
    """Treats an abort by torch's watchdog as the test's own error, since it is a race which of them meets it first."""
    has_failed = (_number(state, failure), failure.test) in state.problems
    if failure.cause != "crash" or not failure.test or has_failed:
        return failure
    for found in _told(state, failure):
        if "watchdog thread terminated" in found["text"]:
            return replace(failure, cause="assertion", message=found["text"], exit_status=None)
    return failure


def _told(state: AttemptState, failure: Failure) -> list[events.FindingReported]:
    """Returns what CUDA has said on the failure's rank."""
    number = _number(state, failure)
    return [each for each in state.findings if each["tool"] == cuda_errors.TOOL and each["rank"] == number]


def _add(state: AttemptState, found: events.FindingReported, failures: list[Failure]) -> None:
    text = f"{found['tool']}: {found['text']}"
    of_its_test = [index for index, failure in enumerate(failures) if failure.test == found["test"]]
    for index in of_its_test:
        failure = failures[index]
        if _number(state, failure) != found["rank"]:
            continue
        told = failure.finding
        if told and told.tool == cuda_errors.TOOL and told.kind == found["kind"] and told.frames:
            return  # CUDA has told it too, and with its line
        if _explains(found, failure):
            failures[index] = replace(located(failure, found), message=f"{text}\n{failure.message}")
            return
    rank = found["rank"] if state.launch.has_launcher else None
    later = (index for index in of_its_test if not is_from_sanitizer(failures[index]))
    place = next(later, None)
    if place is None:
        place = _place_by_test(state, found, failures)
    failures.insert(place, located(Failure("assertion", text, rank, found["test"]), found))


def _explains(found: events.FindingReported, failure: Failure) -> bool:
    """Says whether the failure is only the way in which the finding has shown."""
    if is_bare_gpu_fault(failure):
        return found["kernel"] is not None
    has_ended_it = failure.cause == "exit" or failure.exit_status == -signal.SIGABRT
    return has_ended_it and bool(failure.exit_status) and not failure.finding and found["tool"] in events.COMPILED_IN


def _place_by_test(state: AttemptState, found: events.FindingReported, failures: list[Failure]) -> int:
    """Returns the finding's place in the list: before the failures of later tests, whenever it was reported."""
    rank = state.ranks[found["rank"] or 0]
    if not failures or found["test"] not in rank.endings:
        return len(failures)
    order = {test: number for number, test in enumerate(rank.endings)}
    own = order[found["test"]]
    later = (index for index, failure in enumerate(failures) if order.get(failure.test or "", own + 1) > own)
    return next(later, len(failures))


def _number(state: AttemptState, failure: Failure) -> int | None:
    rank = state.rank_of(failure)
    return state.ranks.index(rank) if rank else None
