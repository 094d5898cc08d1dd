"""The verdict on one launch."""

from dataclasses import replace
from posixpath import join

from gpumatrix.matrix import Launch
from gpumatrix.plan.attempts import Attempt, why_not_diagnosed
from gpumatrix.results import Case, Failure, LaunchResult, StackGroup, attempt_folder
from gpumatrix.verdict import proof
from gpumatrix.verdict.attempt.state import AttemptState
from gpumatrix.verdict.blame import explanation, stacks
from gpumatrix.verdict.blame.explanation import MOST_FAILURES
from gpumatrix.verdict.blame.failures import contradiction, retried_by_framework
from gpumatrix.verdict.blame.tool_findings import is_a_sanitizers, is_bare_gpu_fault
from gpumatrix.verdict.ledger.ledger import Ledger
from gpumatrix.verdict.ledger.outcome import AttemptOutcome
from gpumatrix.verdict.ledger.totals import Totals
from gpumatrix.verdict.waivers import Waived, as_expected, waive_tests

__all__ = ["MOST_FAILURES", "judge", "judge_launch"]

MOST_FLAKY = 20  # that get a note
ONLY_ITS_STATUS = "only its exit status was seen, and no tests were counted"


def judge(history: AttemptState) -> LaunchResult:
    """Of a launch that had this one attempt."""
    ledger = Ledger(history.launch)
    ledger.add(Attempt("first", history.launch.timeout), history)
    return judge_launch(ledger)


def judge_launch(ledger: Ledger, *others: Ledger) -> LaunchResult:
    """A launch that was split has a ledger for each set of ranks, and is judged as a whole."""
    totals, launch = Totals([ledger, *others]), ledger.launch
    unjudged = LaunchResult(launch.name, launch.ranks, "cancelled", round(totals.seconds, 3), kind=launch.kind)
    if not totals.accounts:
        return replace(unjudged, reason=totals.interruption)
    observed = replace(
        unjudged,
        cases=explanation.with_brief_messages(totals.cases()),
        logs=[join(attempt_folder(number), name) for number, names in totals.logs.items() for name in names],
        notes=_notes(totals),
    )
    retried = _retried(totals, observed.cases)
    waived = waive_tests(totals, [_own_case(totals, retried)] if _is_its_own_case(launch) else observed.cases)
    found = _real_failures(totals, waived)
    if totals.machine_fault or totals.interruption:
        if not found:
            cut_short = replace(observed, reason=totals.machine_fault or totals.interruption)
            return _with_retried(totals, cut_short, retried)
    elif not found and proof.is_waived_whole(launch, waived.cases):
        reason = "; ".join(dict.fromkeys(case.message for case in waived.cases))
        return replace(observed, status="skipped", reason=reason)
    else:
        found = _with_unmet_patterns(totals, _with_hidden_failure(totals, found, waived.cases), waived.cases)
    result = replace(observed, cases=waived.cases, notes=observed.notes + waived.notes)
    if launch.fail_flaky and (flaky := _first_of_flaky(totals, waived.cases, retried)):
        found, retried = found + flaky, _without(retried, flaky)
        result.notes.append("--fail-flaky counts a flaky test as a failure")
    return _with_retried(totals, _failed(totals, result, found) if found else _passed(launch, result), retried)


def _notes(totals: Totals) -> list[str]:
    sanitize = totals.launch.sanitize
    checked = [f"checked by {sanitize}"] if sanitize and not totals.machine_fault else []
    return list(dict.fromkeys([*checked, *totals.notes()]))


def _is_its_own_case(launch: Launch) -> bool:
    """Nothing tells of its tests."""
    return not launch.framework.streams and not launch.junit


def _own_case(totals: Totals, retried: list[Failure]) -> Case:
    (number,) = totals.counting
    case = Case(totals.launch.name, "passed", round(totals.accounts[number].history.seconds, 3))
    is_flaky = number != min(totals.accounts)
    return replace(case, flaky=True, message=retried[0].message) if is_flaky else case


def _retried(totals: Totals, cases: list[Case]) -> list[Failure]:
    """By gpumatrix, or by the framework itself."""
    flaky, is_expected = {case.name for case in cases if case.flaky}, totals.launch.expects_to_fail
    found = []
    for number, account in totals.accounts.items():
        by_framework = [failure for failure in retried_by_framework(account.history) if failure.test in flaky]
        by_us = [failure for failure in totals.ledger_of[number].retried_of(number) if not is_expected(failure.test)]
        found += [replace(failure, attempt=number) for failure in by_framework + by_us]
    return found


def _first_of_flaky(totals: Totals, cases: list[Case], retried: list[Failure]) -> list[Failure]:
    """Of each flaky test, the failures of the first attempt that it failed in."""
    flaky: set[str | None] = {case.name for case in cases if case.flaky}
    if min(totals.accounts) not in totals.counting:  # a program that has passed as a whole
        flaky = {failure.test for failure in retried}
    first = {failure.test: failure.attempt for failure in reversed(retried)}
    return [failure for failure in retried if failure.test in flaky and failure.attempt == first[failure.test]]


def _without(failures: list[Failure], unwanted: list[Failure]) -> list[Failure]:
    places = {(failure.test, failure.attempt) for failure in unwanted}
    return [failure for failure in failures if (failure.test, failure.attempt) not in places]


def _real_failures(totals: Totals, waived: Waived) -> list[Failure]:
    """Of each attempt: those that no waiver expects and no retry has put aside; or else what its witnesses dispute."""
    found = []
    for number in totals.counting:
        ledger, account = totals.ledger_of[number], totals.accounts[number]
        if account.history.stop_reason == "cancelled" or account.history.foreign_library:
            continue
        own = [failure for failure in ledger.failures_of(number) if failure.test not in waived.expected]
        if ledger.machine_fault and number == max(ledger.accounts):  # its ranks were ended for that
            own = [failure for failure in own if failure.cause == "assertion"]
        elif not own and not _was_disturbed(account, ledger.retried_of(number)):
            odd = contradiction(account.history, excused=bool(account.failures))
            own = [odd] if odd else []
        found += [replace(failure, attempt=number) for failure in own]
    return found


def _was_disturbed(account: AttemptOutcome, retried: list[Failure]) -> bool:
    """A failure that does not count has ended the attempt, so its exit statuses and reports say nothing."""
    was_fatal = any(failure.cause != "assertion" and is_a_sanitizers(failure) for failure in account.failures)
    was_fatal |= any(failure.cause != "assertion" or account.gave_up for failure in retried)
    return was_fatal or (account.is_spoiled and bool(account.failures))


def _with_hidden_failure(totals: Totals, found: list[Failure], cases: list[Case]) -> list[Failure]:
    counting = totals.counting
    histories = [totals.accounts[number].history for number in counting]
    empty = proof.said_it_ran_nothing(histories[0])
    if empty and all(failure.cause == "exit" for failure in found):
        return [replace(empty, attempt=counting[0])]
    put_aside = [account.history for number, account in totals.accounts.items() if number not in counting]
    if found:  # a run of only the failed tests might not print it again
        forbidden = proof.forbidden_transport([*put_aside, *histories])
        return [*found, replace(forbidden, attempt=counting[0])] if forbidden else found
    hidden = (
        _silent_failure(cases)
        or proof.left_in_the_middle(histories[0])
        or proof.nothing_ran(histories, cases)
        or proof.forbidden_transport(put_aside)
        or proof.wrong_transport(histories)
    )
    return [replace(hidden, attempt=counting[0])] if hidden else []


def _with_unmet_patterns(totals: Totals, found: list[Failure], cases: list[Case]) -> list[Failure]:
    """Where every test is known and has a result, no other failure is the reason that a pattern is unmet."""
    number = totals.counting[0]
    is_listed = any(rank.listed for rank in totals.accounts[number].history.ranks)
    if not (found and is_listed) or any(case.outcome == "unfinished" for case in cases):
        return found
    if all(case.outcome == "skipped" for case in cases):  # one failure has said it all
        return found
    said = {failure.message for failure in found}
    unmet = proof.unmet_patterns(totals.launch, cases)
    return found + [replace(failure, attempt=number) for failure in unmet if failure.message not in said]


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


def _failed(totals: Totals, unjudged: LaunchResult, found: list[Failure]) -> LaunchResult:
    launch = totals.launch
    kept, left_out = explanation.within_bounds(found)
    first = kept[0]
    cases = unjudged.cases
    if _is_its_own_case(launch):
        if not (cases[0].flaky and first.attempt not in totals.counting):
            cases = [Case(launch.name, "failed", cases[0].seconds, message=first.message)]
    elif first.cause == "nothing-ran":  # the program was not to run them, as when it only lists them
        cases = [case for case in cases if case.outcome != "unfinished"]
    explained = replace(unjudged, cases=cases, failures=_explained(totals, kept), more_failures=left_out or None)
    if waiver := launch.waiver("xfail"):
        reason = f"failed ({first.cause}), as a waiver expects: {waiver.reason}"
        return replace(explained, status="skipped", reason=reason, cases=[as_expected(case, waiver) for case in cases])
    return replace(explained, status="failed", cause=first.cause, rank=first.rank, test=first.test)


def _with_retried(totals: Totals, result: LaunchResult, retried: list[Failure]) -> LaunchResult:
    """They are explained like any failure, and have their stacks."""
    if not result.failures and not retried:
        return result
    kept, _ = explanation.within_bounds(retried)
    flaky = [case for case in result.cases if case.flaky][:MOST_FLAKY]
    return replace(
        result,
        retried=_explained(totals, kept) or None,
        stacks=[group for number in totals.accounts for group in _stacks(totals.accounts[number], number)],
        notes=[*result.notes, *map(_note_on_flaky, flaky)],
    )


def _note_on_flaky(case: Case) -> str:
    first_line = case.message.partition("\n")[0]
    return f"{case.name} is flaky: it passed when it was run again, after: {first_line}"


def _explained(totals: Totals, failures: list[Failure]) -> list[Failure]:
    return explanation.without_repeats([_explain(totals, failure) for failure in failures])


def _explain(totals: Totals, failure: Failure) -> Failure:
    number = failure.attempt or 1
    ledger = totals.ledger_of[number]
    diagnosis = ledger.diagnoses.get(failure.test or "")
    failure = explanation.explain(ledger.accounts[number].history, failure, diagnosis)
    if is_bare_gpu_fault(failure):
        why = (diagnosis and diagnosis.why_not_found) or why_not_diagnosed(ledger.launch, ledger.standing, failure.test)
        failure = replace(failure, remedy=f"The kernel is not known: {why}.")
    return replace(failure, log=failure.log and join(attempt_folder(number), failure.log))


def _stacks(account: AttemptOutcome, number: int) -> list[StackGroup]:
    blamed = [failure for failure in account.failures if failure.test in account.guilty] or account.failures
    groups = stacks.group(account.history, blamed[0].test if blamed else None)
    folder = attempt_folder(number)
    return [replace(each, attempt=number, files=[join(folder, name) for name in each.files]) for each in groups]
