"""The verdict on one launch, from the results of its parts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from gpumatrix.errors import plural
from gpumatrix.matrix import Launch
from gpumatrix.results import Case, Failure, LaunchResult
from gpumatrix.results.record import CHECKED_BY, worse
from gpumatrix.verdict import proof
from gpumatrix.verdict.blame import explanation
from gpumatrix.verdict.blame.tool_findings import had_nothing_to_check
from gpumatrix.verdict.excuses import is_waived_with_launch
from gpumatrix.verdict.part_result import PartResult, explain_all
from gpumatrix.verdict.waivers import as_expected

MOST_FLAKY = 20  # tests that get a note
MOST_NOTES = 40  # of named parts
MOST_NAMES = 3  # before one note
ONLY_ITS_STATUS = "only its exit status was seen, and no tests were counted"


def judge_launch(launch: Launch, parts: Sequence[PartResult], order: Sequence[str] = ()) -> LaunchResult:
    """Judges a launch as a whole, however many parts it has. Its cases come in the given order, if there is one."""
    observed = _observed(launch, parts, order)
    failures = [failure for part in parts for failure in part.failures]
    retried = [failure for part in parts for failure in part.retried]
    if cut_short := [ledger for part in parts for ledger in part.tries if ledger.is_cut_short]:
        if not failures:
            reasons = [*(each.machine_fault for each in cut_short), *(each.interruption for each in cut_short)]
            return _with_retried(replace(observed, reason=next(filter(None, reasons), None)), retried)
    elif launch.narrowing.spread:  # the rest is judged over all shares; see `shares.py`
        failures += [] if failures else proof.lacking_results(observed.cases)
    elif not failures and proof.is_waived_whole(launch, observed.cases):
        reason = "; ".join(dict.fromkeys(case.message for case in observed.cases))
        return replace(observed, status="skipped", reason=reason)
    else:
        failures += _unproved(launch, parts, observed.cases, has_failed=bool(failures))

    if owed := proof.still_owed(launch, observed.cases):
        failures += owed
        observed = replace(observed, cases=_failed_again(launch, observed.cases, owed))
    if launch.fail_flaky and (flaky := [failure for part in parts for failure in _first_flaky_failures(part)]):
        counted = set(map(id, flaky))
        failures, retried = failures + flaky, [failure for failure in retried if id(failure) not in counted]
        observed = replace(observed, notes=[*observed.notes, "--fail-flaky counts a flaky test as a failure"])
    left_out = sum(part.more_failures for part in parts)
    if not failures:
        return _with_retried(_passed(launch, observed), retried)
    observed = _with_unfinished_checks(observed, parts)
    if launch.counts_tests and all(is_waived_with_launch(launch, failure) for failure in failures):
        failures += proof.lacking_results(observed.cases, is_unlisted=bool(observed.unlisted))
    return _with_retried(_failed(launch, observed, failures, left_out), retried)


def _failed_again(launch: Launch, cases: list[Case], failures: list[Failure]) -> list[Case]:
    """Keeps the tests failed that --failed has not seen pass, on the ranks that had failed them."""
    by_name = {case.name: case for case in cases}
    for failure in failures:
        test = failure.test or ""
        ranks = {"failed": sorted(launch.narrowing.debts[test].ranks)}
        by_name[test] = Case(test, "failed", ranks=ranks, message=failure.message)
    return list(by_name.values())


def _with_unfinished_checks(result: LaunchResult, parts: Sequence[PartResult]) -> LaunchResult:
    """Notes what a later run of only the failed tests would still owe. A named part always runs again as a whole."""
    ledgers = [part.ledger for part in parts if not part.ledger.part.is_retried_whole]
    is_unlisted = any(not ledger.knows_its_tests for ledger in ledgers)
    is_unconfirmed = any(each.confirmations.unconfirmed and each.confirmations.may_hide_a_check for each in ledgers)
    return replace(result, unlisted=is_unlisted or None, unconfirmed=is_unconfirmed or None)


def _observed(launch: Launch, parts: Sequence[PartResult], order: Sequence[str]) -> LaunchResult:
    """Returns what the parts have shown, without a verdict."""
    ledgers = [ledger for part in parts for ledger in part.tries]
    ran = [ledger for ledger in ledgers if ledger.outcomes]
    logs = dict(sorted(each for ledger in ledgers for each in ledger.logs.items()))
    is_checked = launch.sanitize and ran and not any(ledger.machine_fault for ledger in ran)
    is_checked = is_checked and not all(
        had_nothing_to_check(each.state) for ledger in ran for each in ledger.outcomes.values()
    )
    return LaunchResult(
        launch.name,
        max((ledger.launch.ranks for ledger in ran), default=launch.ranks),
        "cancelled",
        round(max(ledger.seconds for ledger in ledgers), 3),
        kind=launch.kind,
        cases=explanation.with_brief_messages(_cases(parts, order)),
        stacks=sorted((group for part in parts for group in part.stacks), key=lambda group: group.attempt or 0),
        notes=[*([f"{CHECKED_BY} {launch.sanitize}"] if is_checked else []), *_notes(parts)],
        logs=[log for of_attempt in logs.values() for log in of_attempt],
        has_evidence=proof.has_evidence(launch, ledgers),
    )


def _cases(parts: Sequence[PartResult], order: Sequence[str]) -> list[Case]:
    """Merges the parts' cases. What is no test, such as a set-up or a file that skips itself, may come from each."""
    cases: dict[str, Case] = {}
    for part in parts:
        for case in part.cases:
            cases[case.name] = worse(cases[case.name], case) if case.name in cases else case
    places = {test: number for number, test in enumerate(order)}
    return sorted(cases.values(), key=lambda case: places.get(case.name, len(places)))


def _notes(parts: Sequence[PartResult]) -> list[str]:
    """Returns each note once. Those of named parts start with the names of the parts that they concern."""
    names_by_note: dict[str, list[str]] = defaultdict(list)
    for part in parts:
        for note in dict.fromkeys(part.notes):
            names_by_note[note] += filter(None, [part.ledger.part.name])
    notes = [note for note, names in names_by_note.items() if not names]
    named = [(note, names) for note, names in names_by_note.items() if names]
    for note, names in named[:MOST_NOTES]:
        more = f" and {len(names) - MOST_NAMES} more" if len(names) > MOST_NAMES else ""
        notes.append(f"{', '.join(names[:MOST_NAMES])}{more}: {note}")
    if len(named) > MOST_NOTES:
        notes.append(f"and {plural(len(named) - MOST_NOTES, 'more note')}")
    return notes


def _unproved(launch: Launch, parts: Sequence[PartResult], cases: list[Case], has_failed: bool) -> list[Failure]:
    """Returns what the launch as a whole has failed to show. After a failure, only what that failure cannot explain."""
    ledgers = [part.ledger for part in parts]
    if has_failed:
        failures = proof.unmet_despite_failures(launch, ledgers, cases)
    else:
        failures = proof.lacking_tests(launch, ledgers, cases) or proof.lacking_evidence(launch, ledgers)
    first = ledgers[0]  # its log explains them, unless each part is a program of its own
    return explain_all(first, failures) if first.outcomes and not first.part.name else failures


def _first_flaky_failures(part: PartResult) -> list[Failure]:
    """Returns, for each flaky test, the failures of the first attempt in which it failed."""
    flaky: set[str | None] = {case.name for case in part.cases if case.flaky}
    if part.has_passed_a_later_try:
        flaky = {failure.test for failure in part.retried}
    first = {failure.test: failure.attempt for failure in reversed(part.retried)}
    return [failure for failure in part.retried if failure.test in flaky and failure.attempt == first[failure.test]]


def _passed(launch: Launch, observed: LaunchResult) -> LaunchResult:
    waiver, spread = launch.waiver("xfail"), launch.narrowing.spread
    if spread and not proof.any_ran(observed.cases):
        return replace(observed, status="skipped", reason=f"no case passed: {proof.describe_skips(observed.cases)}")
    where = f" in shard {spread.own}" if spread else ""
    surprise = [f"passed{where}, but a waiver expects it to fail: {waiver.reason}"] if waiver else []
    reason = None if launch.counts_tests else ONLY_ITS_STATUS
    return replace(observed, status="passed", reason=reason, notes=observed.notes + surprise)


def _failed(launch: Launch, observed: LaunchResult, failures: list[Failure], left_out: int) -> LaunchResult:
    kept, more = explanation.within_bounds(sorted(failures, key=lambda each: is_waived_with_launch(launch, each)))
    first, cases = kept[0], observed.cases
    if not launch.counts_tests:
        is_only_flaky = all(case.flaky and case.message == first.message for case in cases)
        cases = cases if is_only_flaky else [Case(launch.name, "failed", cases[0].seconds, message=first.message)]
    elif first.cause == "nothing-ran" and not first.test and not launch.framework.has_own_parts:
        cases = [case for case in cases if case.outcome != "unfinished"]  # the program was not to run them
    result = replace(observed, cases=cases, failures=kept, more_failures=left_out + more or None)
    waiver = launch.waiver("xfail")
    if waiver and all(is_waived_with_launch(launch, failure) for failure in failures):
        reason = f"failed ({first.cause}), as a waiver expects: {waiver.reason}"
        return replace(result, status="skipped", reason=reason, cases=[as_expected(case, waiver) for case in cases])
    return replace(result, status="failed", cause=first.cause, rank=first.rank, test=first.test)


def _with_retried(result: LaunchResult, retried: list[Failure]) -> LaunchResult:
    kept, _ = explanation.within_bounds(retried)
    flaky = [case for case in result.cases if case.flaky][:MOST_FLAKY]
    return replace(result, retried=kept or None, notes=[*result.notes, *map(_note_on_flaky, flaky)])


def _note_on_flaky(case: Case) -> str:
    first_line = case.message.partition("\n")[0]
    return f"{case.name} is flaky: it passed when it was run again, after: {first_line}"
