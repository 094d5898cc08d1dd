"""Makes the result of one part of a launch from its ledgers: its cases, and the failures that nothing excuses.

A part has one ledger for each *try*. It gets a second try only if it is retried as a whole, as a command is.
"""

import signal
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from posixpath import join

from gpumatrix.plan.attempts import LEAST_SECONDS, why_not_diagnosed
from gpumatrix.results import Case, Failure, StackGroup
from gpumatrix.verdict import proof
from gpumatrix.verdict.blame import explanation, stacks
from gpumatrix.verdict.blame.failures import contradiction, retried_by_framework
from gpumatrix.verdict.blame.tool_findings import is_bare_gpu_fault, is_from_sanitizer
from gpumatrix.verdict.excuses import is_own_failure, is_waived_with_launch
from gpumatrix.verdict.ledger.ledger import Ledger, NotStarted
from gpumatrix.verdict.ledger.outcome import AttemptOutcome
from gpumatrix.verdict.ledger.part import Part
from gpumatrix.verdict.waivers import as_expected, waive_tests

_OWN_FAULTS = (-signal.SIGSEGV, -signal.SIGFPE, -signal.SIGILL)


@dataclass(frozen=True)
class PartResult:
    """What one part, or one try of it, adds to its launch's result. Paths start at the launch's folder."""

    ledger: Ledger  # of the try that counts
    tries: Sequence[Ledger]
    cases: list[Case]
    failures: list[Failure] = field(default_factory=list)
    more_failures: int = 0  # how many `failures` leaves out
    retried: list[Failure] = field(default_factory=list)  # the failures of flaky tests, and those of retries
    stacks: list[StackGroup] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    was_waived: bool = False  # it has failed, as the waiver for the whole part expects

    @property
    def has_passed_a_later_try(self) -> bool:
        return self.ledger is not self.tries[0]


def judge_part(*tries: PartResult) -> PartResult:
    """Makes one result of a part's tries, with the names that its cases have in the launch."""
    result = join_tries(*tries)
    part = result.ledger.part
    if part.name:
        result = _named(result, part.name)
    elif not part.launch.counts_tests and (result.failures or not result.ledger.is_cut_short):
        result = replace(result, cases=[_own_case(result, part.launch.name, result.failures)])
    return _with_part_waiver(result)


def judge_try(ledger: Ledger) -> PartResult:
    """Returns the result of one try, whose cases still have the names that its framework gives them."""
    if not ledger.outcomes:
        why = ledger.not_started
        failures = [Failure("nothing-ran", why.reason, file=why.file, line=why.line, log=why.log)] if why else []
        has_failed = why and why.outcome == "failed"
        return PartResult(ledger, [ledger], ledger.cases(), failures if has_failed else [], notes=ledger.notes)

    observed = ledger.cases() if ledger.launch.counts_tests else []
    retried, _ = explanation.within_bounds(_retried(ledger, observed))
    waived = waive_tests(ledger, observed)
    cases, failures = waived.cases, _unexcused_failures(ledger, waived.expected)
    if not ledger.is_cut_short and not ledger.first.is_overruled:
        hidden = proof.hidden_failure(ledger.first.state, failures, cases)
        failures = [hidden] if hidden else failures
    if failures and failures[0].cause == "nothing-ran":  # the program was not to run them, as when it only lists them
        cases = [case for case in cases if case.outcome != "unfinished"]
    if _is_all_excused(ledger, failures) and not ledger.is_cut_short:
        failures += filter(None, [ledger.confirmations.lack_of_proof()])
    failures += filter(None, [proof.forbidden_transport(ledger)])

    kept, left_out = explanation.within_bounds(failures)
    diagnoses = [each.note for each in ledger.diagnoses.values() if each.note]
    return PartResult(
        ledger,
        [ledger],
        cases,
        failures=explain_all(ledger, kept),
        more_failures=left_out,
        retried=explain_all(ledger, retried),
        stacks=_stacks(ledger) if failures or retried else [],
        notes=[*ledger.notes, *diagnoses, *waived.notes],
    )


def judge_unstarted(part: Part, why: NotStarted | None = None) -> PartResult:
    """Returns the result of a part that gets no attempt. Without a reason, the launch was interrupted."""
    return judge_part(judge_try(Ledger(part, not_started=why)))


def next_try(tries: Sequence[PartResult]) -> Ledger | None:
    """Returns the ledger for another try, if the part is retried as a whole and one could mend its failures."""
    last = tries[-1].ledger
    part, causes = last.part, {failure.cause for failure in tries[-1].failures}
    if not part.is_retried_whole or len(tries) > part.launch.retries or part.launch.waiver("xfail"):
        return None
    if not causes or causes & {"nothing-ran", "transport"} or last.is_cut_short or last.first.ignored_framework:
        return None
    seconds_gone = 0 if part.name else last.progress.seconds
    return Ledger(part, seconds_gone) if part.name or part.launch.timeout - seconds_gone >= LEAST_SECONDS else None


def join_tries(first: PartResult, *later: PartResult) -> PartResult:
    """Joins the results of a part's tries. As in Maven Surefire, the first failures stand until a try passes."""
    if not later:
        return first
    *earlier, last = tries = (first, *later)
    ledgers, all_stacks = [each.ledger for each in tries], [group for each in tries for group in each.stacks]
    failed = {case.name: case for each in reversed(earlier) for case in each.cases if case.outcome == "failed"}
    if not _makes_good(last, earlier):
        again = [failure for each in later for failure in each.failures]
        failures = [*first.failures, *(failure for failure in again if failure.cause == "transport")]
        retried = [*first.retried, *(failure for failure in again if failure.cause != "transport")]
        return replace(first, tries=ledgers, failures=failures, retried=retried, stacks=all_stacks)
    cases = [
        replace(case, flaky=True, message=failed[case.name].message) if case.name in failed else case
        for case in last.cases
    ]
    retried = [*(failure for each in earlier for failure in each.failures), *last.retried]
    return replace(last, tries=ledgers, cases=cases, retried=retried, stacks=all_stacks)


def _makes_good(retry: PartResult, earlier: Sequence[PartResult]) -> bool:
    """Says whether a try has had no failure, has run all its tests, and has passed those that had failed."""
    if retry.failures or retry.ledger.is_cut_short or retry.ledger.first.skip_reason is not None:
        return False
    if retry.ledger.first.is_overruled:  # it has ended as its driver wants it to, so its cases do not count
        return True
    if any(_skips_more(retry, each) for each in earlier):
        return False
    again = {case.name: case for case in retry.cases}
    # A set-up or a tear-down has a case only when it fails, and this try has repeated them all.
    failed = (case for each in earlier for case in each.cases if case.outcome == "failed" and case.ranks)
    are_made_good = all(case.name in again and again[case.name].makes_good(case.failed_ranks) for case in failed)
    return are_made_good and all(case.outcome != "unfinished" for case in retry.cases)


def _skips_more(retry: PartResult, earlier: PartResult) -> bool:
    """Says whether the same test programs of a command now count more skips. One may be the test that had failed."""
    now, then = retry.ledger.first.state.counts, earlier.ledger.first.state.counts
    return not retry.cases and now["summaries"] == then["summaries"] and now["skips"] > then["skips"]


def _retried(ledger: Ledger, cases: list[Case]) -> list[Failure]:
    """Returns the failures that a retry has followed, be it ours or the framework's own."""
    flaky, is_expected = {case.name for case in cases if case.flaky}, ledger.launch.expects_to_fail
    found = []
    for number, outcome in ledger.outcomes.items():
        by_framework = [failure for failure in retried_by_framework(outcome.state) if failure.test in flaky]
        by_us = [failure for failure in ledger.retried_of(number) if not is_expected(failure.test)]
        found += [replace(failure, attempt=number) for failure in by_framework + by_us]
    return found


def _unexcused_failures(ledger: Ledger, expected: set[str]) -> list[Failure]:
    """Returns the failures that no waiver and no retry excuses. An attempt without one must not contradict itself."""
    found: list[Failure] = []
    for number, outcome in ledger.outcomes.items():
        if outcome.state.foreign_library:
            continue
        own = [failure for failure in ledger.failures_of(number) if failure.test not in expected]
        if outcome.state.stop_reason == "cancelled" or (ledger.machine_fault and number == max(ledger.outcomes)):
            own = [failure for failure in own if _is_not_from_outside(failure)]
        elif _is_all_excused(ledger, own) and not _has_explained_ending(outcome, [*own, *ledger.retried_of(number)]):
            own += filter(None, [contradiction(outcome.state, excused=bool(outcome.failures))])
        told = {(failure.likeness, failure.rank) for failure in found}  # an import fails in every attempt
        found += [replace(failure, attempt=number) for failure in own if (failure.likeness, failure.rank) not in told]
    return found


def _is_all_excused(ledger: Ledger, failures: list[Failure]) -> bool:
    """Says whether there are no failures but those that a waiver for the whole launch will cover."""
    return all(is_waived_with_launch(ledger.launch, failure) for failure in failures)


def _is_not_from_outside(failure: Failure) -> bool:
    """Says whether a failure is the test's own, although the ranks were then ended from outside."""
    return failure.cause == "assertion" or failure.exit_status in _OWN_FAULTS


def _has_explained_ending(outcome: AttemptOutcome, excused: list[Failure]) -> bool:
    """Says whether an excused failure has ended the attempt, so that its exit statuses and reports tell nothing."""
    was_fatal = any(failure.cause != "assertion" and is_from_sanitizer(failure) for failure in outcome.failures)
    was_fatal |= any(failure.cause != "assertion" or outcome.gave_up for failure in excused)
    return was_fatal or outcome.is_overruled or outcome.is_tainted


def explain_all(ledger: Ledger, failures: list[Failure]) -> list[Failure]:
    return explanation.without_repeats([_explain(ledger, failure) for failure in failures])


def _explain(ledger: Ledger, failure: Failure) -> Failure:
    number = failure.attempt or min(ledger.outcomes)
    diagnosis = ledger.diagnoses.get(failure.test or "")
    failure = explanation.explain(ledger.outcomes[number].state, failure, diagnosis)
    if is_bare_gpu_fault(failure):
        why = (diagnosis and diagnosis.why_not_found) or why_not_diagnosed(ledger.launch, ledger.progress, failure.test)
        failure = replace(failure, remedy=f"The kernel is not known: {why}.")
    return replace(failure, attempt=number, log=failure.log and join(ledger.folders[number], failure.log))


def _stacks(ledger: Ledger) -> list[StackGroup]:
    groups = []
    for number, outcome in ledger.outcomes.items():
        blamed = [failure for failure in outcome.failures if failure.test in outcome.culprits] or outcome.failures
        for group in stacks.group(outcome.state, blamed[0].test if blamed else None):
            files = [join(ledger.folders[number], name) for name in group.files]
            groups.append(replace(group, attempt=number, files=files))
    return groups


def _named(result: PartResult, part_name: str) -> PartResult:
    """Puts the part's name before its cases. Whatever belongs to none of them goes to a case with just that name."""
    part, is_alone = result.ledger.part, len(result.cases) == 1

    def name(case: str | None) -> str:
        return part.case_name(case, is_alone) or part_name

    def renamed(failures: Sequence[Failure]) -> list[Failure]:
        return [replace(failure, test=name(failure.test)) for failure in failures]

    cases = {name(case.name): replace(case, name=name(case.name)) for case in result.cases}
    failures, retried = renamed(result.failures), renamed(result.retried)
    own_failures = [failure for failure in failures if failure.test == part_name]
    was_flaky = result.has_passed_a_later_try and any(failure.test == part_name for failure in retried)
    only_case = cases.get(part_name)  # after which the part is named
    has_told_it = only_case and (only_case.outcome == "failed" if own_failures else only_case.flaky)
    if not cases or ((own_failures or was_flaky) and not has_told_it):
        own = _own_case(result, part_name, own_failures)
        cases[part_name] = replace(own, ranks=_ranks_by_outcome(result.ledger, own, own_failures))
    return replace(result, cases=list(cases.values()), failures=failures, retried=retried)


def _own_case(result: PartResult, name: str, failures: list[Failure]) -> Case:
    """Returns the case that stands for the part itself."""
    ledger = result.ledger
    if not ledger.outcomes:
        why = ledger.not_started or NotStarted("unfinished", "not run: the launch was interrupted")
        return Case(name, why.outcome, message=why.reason)
    seconds = round(ledger.first.state.seconds, 3)
    if failures:
        return Case(name, "failed", seconds, message=failures[0].message)
    if ledger.is_cut_short:
        return Case(name, "unfinished", seconds)
    if ledger.first.skip_reason is not None:
        return Case(name, "skipped", seconds, message=ledger.first.skip_reason)
    if result.has_passed_a_later_try:
        return Case(name, "passed", seconds, message=result.retried[0].message, flaky=True)
    return Case(name, "passed", seconds)


def _ranks_by_outcome(ledger: Ledger, case: Case, failures: list[Failure]) -> dict[str, list[int]]:
    if not ledger.outcomes:
        return {} if case.outcome == "unfinished" else {case.outcome: []}
    statuses = ledger.first.state.exit_statuses if ledger.launch.has_launcher else {}
    if not failures:
        return {case.outcome: list(statuses)}
    failed = sorted({failure.rank for failure in failures if failure.rank is not None})
    passed = [rank for rank, status in statuses.items() if status == 0 and rank not in failed]
    return {"failed": failed, "passed": passed} if failed and passed else {"failed": failed}


def _with_part_waiver(result: PartResult) -> PartResult:
    waiver = result.ledger.part.waiver
    if not all(map(is_own_failure, result.failures)):
        return result
    if waiver and result.failures:
        note = f"failed ({result.failures[0].cause}), as a waiver expects: {waiver.reason}"
        cases = [as_expected(case, waiver) for case in result.cases]
        return PartResult(result.ledger, result.tries, cases, notes=[note], was_waived=True)
    if waiver and proof.any_ran(result.cases):
        return replace(result, notes=[*result.notes, f"passed, but a waiver expects it to fail: {waiver.reason}"])
    return result
