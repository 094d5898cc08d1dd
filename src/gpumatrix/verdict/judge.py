"""The verdict on one launch."""

from dataclasses import replace
from posixpath import join
from typing import NamedTuple

from gpumatrix.matrix import Launch
from gpumatrix.plan.attempts import Attempt, why_not_diagnosed
from gpumatrix.results import Case, Failure, LaunchResult, StackGroup, attempt_folder
from gpumatrix.verdict import explanation, proof, stacks
from gpumatrix.verdict.account import Account
from gpumatrix.verdict.explanation import MOST_FAILURES
from gpumatrix.verdict.failures import contradiction
from gpumatrix.verdict.history import History
from gpumatrix.verdict.ledger import Ledger
from gpumatrix.verdict.tool_findings import is_a_sanitizers, is_bare_gpu_fault
from gpumatrix.verdict.waivers import Waived, as_expected, waive_tests

__all__ = ["MOST_FAILURES", "judge", "judge_launch"]

MOST_FLAKY = 20  # that get a note
ONLY_ITS_STATUS = "only its exit status was seen, and no tests were counted"


class _Found(NamedTuple):
    attempt: int
    failure: Failure


def judge(history: History) -> LaunchResult:
    """Of a launch that had this one attempt."""
    ledger = Ledger(history.launch)
    ledger.add(Attempt("first", history.launch.timeout), history)
    return judge_launch(ledger)


def judge_launch(ledger: Ledger) -> LaunchResult:
    launch = ledger.launch
    unjudged = LaunchResult(launch.name, launch.ranks, "cancelled", round(ledger.standing.seconds, 3), kind=launch.kind)
    if not ledger.accounts:
        return replace(unjudged, reason=ledger.interruption)
    observed = replace(
        unjudged,
        cases=explanation.with_brief_messages(ledger.cases()),
        logs=[join(attempt_folder(number), name) for number, names in ledger.logs.items() for name in names],
    )
    observed.notes = _notes(ledger, observed.cases)
    if ledger.accounts[1].history.stop_reason == "cancelled":
        return replace(observed, reason=ledger.interruption)
    cases = [Case(launch.name, "passed", observed.seconds)] if _is_its_own_case(launch) else observed.cases
    waived = waive_tests(ledger, cases)
    with_waivers = replace(observed, cases=waived.cases, notes=observed.notes + waived.notes)
    found = _real_failures(ledger, waived)
    if ledger.machine_fault or ledger.interruption:
        if not found:
            return replace(observed, reason=ledger.machine_fault or ledger.interruption)
    else:
        found = _with_hidden_failure(ledger, found, waived.cases)
    return _failed(ledger, with_waivers, found) if found else _passed(launch, with_waivers)


def _notes(ledger: Ledger, cases: list[Case]) -> list[str]:
    checked = [f"checked by {ledger.launch.sanitize}"] if ledger.launch.sanitize and not ledger.machine_fault else []
    notes = [*checked, *ledger.notes, *(each.note for each in ledger.diagnoses.values() if each.note)]
    for case in [case for case in cases if case.flaky][:MOST_FLAKY]:
        notes.append(
            f"{case.name} is flaky: it passed when it was run again, after: {case.message.partition(chr(10))[0]}"
        )
    return list(dict.fromkeys(notes))


def _is_its_own_case(launch: Launch) -> bool:
    """Nothing tells of its tests."""
    return not launch.framework.streams and not launch.junit


def _real_failures(ledger: Ledger, waived: Waived) -> list[_Found]:
    """Of each attempt: those that no waiver expects; or else whatever its witnesses disagree on."""
    found = []
    for number, account in ledger.accounts.items():
        history = account.history
        if history.stop_reason == "cancelled" or history.foreign_library:
            continue
        own = [failure for failure in ledger.failures_of(number) if failure.test not in waived.expected]
        if ledger.machine_fault and number == max(ledger.accounts):  # its ranks were ended for that
            own = [failure for failure in own if failure.cause == "assertion"]
        elif (
            not own and not _was_disturbed(account) and (odd := contradiction(history, excused=bool(account.failures)))
        ):
            own = [odd]
        found += [_Found(number, failure) for failure in own]
    return found


def _was_disturbed(account: Account) -> bool:
    """A failure that a waiver expects has ended the attempt, so its exit statuses and reports say nothing."""
    was_fatal = any(failure.cause != "assertion" and is_a_sanitizers(failure) for failure in account.failures)
    return was_fatal or (account.is_spoiled and bool(account.failures))


def _with_hidden_failure(ledger: Ledger, found: list[_Found], cases: list[Case]) -> list[_Found]:
    histories = [account.history for account in ledger.accounts.values()]
    empty = proof.said_it_ran_nothing(histories[0])
    if empty and all(each.failure.cause == "exit" for each in found):
        return [_Found(1, empty)]
    if found:
        return found
    hidden = (
        _silent_failure(cases)
        or proof.left_in_the_middle(histories[0])
        or proof.nothing_ran(histories, cases)
        or proof.wrong_transport(histories)
    )
    return [_Found(1, hidden)] if hidden else []


def _silent_failure(cases: list[Case]) -> Failure | None:
    case = next((case for case in cases if case.outcome == "failed"), None)
    if case is None:
        return None
    rank = next(iter(case.ranks.get("failed", ())), None)
    return Failure("assertion", "failed without a message", rank, case.name)


def _passed(launch: Launch, unjudged: LaunchResult) -> LaunchResult:
    waiver = launch.waiver("xfail")
    surprise = [f"passed, but a waiver expects it to fail: {waiver.reason}"] if waiver else []
    reason = ONLY_ITS_STATUS if _is_its_own_case(launch) else None
    return replace(unjudged, status="passed", reason=reason, notes=unjudged.notes + surprise)


def _failed(ledger: Ledger, unjudged: LaunchResult, found: list[_Found]) -> LaunchResult:
    launch = ledger.launch
    kept, left_out = explanation.within_bounds([replace(failure, attempt=number) for number, failure in found])
    first = kept[0]
    cases = unjudged.cases
    if _is_its_own_case(launch):
        cases = [Case(launch.name, "failed", unjudged.seconds, message=first.message)]
    elif first.cause == "nothing-ran":  # the program was not to run them, as when it only lists them
        cases = [case for case in cases if case.outcome != "unfinished"]
    explained = replace(
        unjudged,
        cases=cases,
        failures=explanation.without_repeats([_explain(ledger, failure) for failure in kept]),
        more_failures=left_out or None,
        stacks=[group for number in ledger.accounts for group in _stacks(ledger, number)],
    )
    if waiver := launch.waiver("xfail"):
        reason = f"failed ({first.cause}), as a waiver expects: {waiver.reason}"
        return replace(explained, status="skipped", reason=reason, cases=[as_expected(case, waiver) for case in cases])
    return replace(explained, status="failed", cause=first.cause, rank=first.rank, test=first.test)


def _explain(ledger: Ledger, failure: Failure) -> Failure:
    number = failure.attempt or 1
    diagnosis = ledger.diagnoses.get(failure.test or "")
    failure = explanation.explain(ledger.accounts[number].history, failure, diagnosis)
    if is_bare_gpu_fault(failure):
        why = (diagnosis and diagnosis.why_not_found) or why_not_diagnosed(ledger.launch, ledger.standing, failure.test)
        failure = replace(failure, remedy=f"The kernel is not known: {why}.")
    return replace(failure, log=failure.log and join(attempt_folder(number), failure.log))


def _stacks(ledger: Ledger, number: int) -> list[StackGroup]:
    account = ledger.accounts[number]
    blamed = [failure for failure in account.failures if failure.test in account.guilty] or account.failures
    groups = stacks.group(account.history, blamed[0].test if blamed else None)
    folder = attempt_folder(number)
    return [replace(each, attempt=number, files=[join(folder, name) for name in each.files]) for each in groups]
