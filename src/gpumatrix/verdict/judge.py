"""The verdict on one launch."""

from dataclasses import replace

from gpumatrix.matrix import Launch
from gpumatrix.results import Case, Failure, LaunchResult
from gpumatrix.verdict import proof, stacks
from gpumatrix.verdict.cases import merge
from gpumatrix.verdict.deaths import LAUNCHER, with_log
from gpumatrix.verdict.failures import contradiction, failures
from gpumatrix.verdict.history import History
from gpumatrix.verdict.remedies import remedy_for
from gpumatrix.verdict.waivers import as_expected, waive_tests

MOST_FAILURES = 200  # that are kept with their texts; every failed case is kept


def judge(history: History) -> LaunchResult:
    launch = history.launch
    unjudged = LaunchResult(launch.name, launch.ranks, "cancelled", round(history.seconds, 3), kind=launch.kind)
    if not history.whole or history.errors:
        return replace(unjudged, reason="its events were cut off or damaged")
    found = failures(history)
    observed = replace(
        unjudged,
        cases=merge(history, found),
        logs=sorted(log["file"] for log in history.logs.values()),
        notes=list(dict.fromkeys(history.notes)),
    )
    if history.stop_reason == "cancelled":
        return replace(observed, reason="the run was interrupted")
    cases = [Case(launch.name, "passed", observed.seconds)] if _is_its_own_case(launch) else observed.cases
    waived = waive_tests(history, cases, found)
    with_waivers = replace(observed, cases=waived.cases, notes=observed.notes + waived.notes)
    excused = len(waived.failures) < len(found)
    if real := _with_hidden_failures(history, waived.failures, waived.cases, excused):
        return _failed(history, with_waivers, real)
    return _passed(launch, with_waivers)


def _is_its_own_case(launch: Launch) -> bool:
    """Nothing tells of its tests."""
    return not launch.framework.streams and not launch.junit


def _with_hidden_failures(history: History, found: list[Failure], cases: list[Case], excused: bool) -> list[Failure]:
    empty = proof.said_it_ran_nothing(history)
    if empty and all(failure.cause == "exit" for failure in found):
        return [empty]
    if found:
        return found[:MOST_FAILURES]
    hidden = (
        _silent_failure(cases)
        or contradiction(history, excused)
        or proof.nothing_ran(history, cases)
        or proof.wrong_transport(history)
    )
    return [hidden] if hidden else []


def _silent_failure(cases: list[Case]) -> Failure | None:
    case = next((case for case in cases if case.outcome == "failed"), None)
    if case is None:
        return None
    rank = next(iter(case.ranks["failed"]), None)
    return Failure("assertion", "failed without a message", rank, case.name)


def _passed(launch: Launch, unjudged: LaunchResult) -> LaunchResult:
    waiver = launch.waiver("xfail")
    surprise = [f"passed, but a waiver expects it to fail: {waiver.reason}"] if waiver else []
    return replace(unjudged, status="passed", notes=unjudged.notes + surprise)


def _failed(history: History, unjudged: LaunchResult, found: list[Failure]) -> LaunchResult:
    launch, first = history.launch, found[0]
    cases = unjudged.cases
    if _is_its_own_case(launch):
        cases = [Case(launch.name, "failed", unjudged.seconds, message=first.message)]
    test = history.current_test() if first.cause == "hang" else first.test
    explained = replace(
        unjudged, failures=[_explain(history, each) for each in found], stacks=stacks.group(history, test)
    )
    if waiver := launch.waiver("xfail"):
        reason = f"failed ({first.cause}), as a waiver expects: {waiver.reason}"
        return replace(explained, status="skipped", reason=reason, cases=[as_expected(case, waiver) for case in cases])
    return replace(explained, status="failed", cause=first.cause, rank=first.rank, test=first.test, cases=cases)


def _explain(history: History, failure: Failure) -> Failure:
    if not failure.log:
        failure = with_log(history, failure, [failure.rank or 0, 0, LAUNCHER])
    return replace(failure, remedy=remedy_for(f"{failure.message}\n{failure.log_tail}", history.started_by))
