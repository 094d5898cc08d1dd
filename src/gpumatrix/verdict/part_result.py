"""Makes the result of one part of a launch from its ledger: its cases, and the failures that nothing excuses."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from posixpath import join

from gpumatrix.plan.attempts import why_not_diagnosed
from gpumatrix.results import Case, Failure, StackGroup
from gpumatrix.verdict import proof
from gpumatrix.verdict.blame import explanation, stacks
from gpumatrix.verdict.blame.failures import contradiction, retried_by_framework
from gpumatrix.verdict.blame.tool_findings import is_bare_gpu_fault, is_from_sanitizer
from gpumatrix.verdict.ledger.ledger import Ledger
from gpumatrix.verdict.ledger.outcome import AttemptOutcome
from gpumatrix.verdict.waivers import as_expected, waive_tests


@dataclass(frozen=True)
class PartResult:
    """What one part adds to its launch's result. Names and paths are those that the launch's record has."""

    ledger: Ledger
    cases: list[Case]
    failures: list[Failure] = field(default_factory=list)
    more_failures: int = 0  # how many `failures` leaves out
    retried: list[Failure] = field(default_factory=list)  # the failures of flaky tests, and those of retries
    stacks: list[StackGroup] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    forbidden: Failure | None = None  # a line that the transport forbids
    was_waived: bool = False  # it has failed, as the waiver for the whole part expects


def judge_part(ledger: Ledger) -> PartResult:
    result = _from_attempts(ledger) if ledger.outcomes else _without_attempts(ledger)
    return _with_part_waiver(result)


def _without_attempts(ledger: Ledger) -> PartResult:
    name = ledger.part.name
    if not (why := ledger.not_started):
        own = [Case(name, "unfinished", message="not run: the launch was interrupted")] if name else []
        return PartResult(ledger, own or ledger.cases(), notes=ledger.notes)
    ranks: dict[str, list[int]] = {} if why.outcome == "unfinished" else {why.outcome: []}
    cases = [Case(name, why.outcome, ranks=ranks, message=why.reason)] if name else []
    failure = Failure("nothing-ran", why.reason, test=name, file=why.file, line=why.line, log=why.log)
    return PartResult(ledger, cases, [failure] if why.outcome == "failed" else [], notes=ledger.notes)


def _from_attempts(ledger: Ledger) -> PartResult:
    observed = ledger.cases() if ledger.launch.counts_tests else []
    retried = _retried(ledger, observed)
    waived = waive_tests(ledger, observed)
    cases, failures = waived.cases, _unexcused_failures(ledger, waived.expected)
    if not ledger.is_cut_short:
        failures = _with_hidden_failure(ledger, failures, cases)
    if failures and failures[0].cause == "nothing-ran":  # the program was not to run them, as when it only lists them
        cases = [case for case in cases if case.outcome != "unfinished"]

    kept, left_out = explanation.within_bounds(failures)
    kept_retried, _ = explanation.within_bounds(retried)
    forbidden = proof.forbidden_transport(ledger)
    diagnoses = [each.note for each in ledger.diagnoses.values() if each.note]
    result = PartResult(
        ledger,
        cases,
        failures=explain_all(ledger, kept),
        more_failures=left_out,
        retried=explain_all(ledger, kept_retried),
        stacks=_stacks(ledger) if failures or retried else [],
        notes=[*ledger.notes, *diagnoses, *waived.notes],
        forbidden=forbidden and _explain(ledger, forbidden),
    )
    if ledger.part.name:
        return _named(result, ledger.part.name)
    if ledger.launch.counts_tests or (ledger.is_cut_short and not failures):
        return result
    return replace(result, cases=[_own_case(result, ledger.launch.name, kept, retried)])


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
    found = []
    for number in ledger.counting:
        outcome = ledger.outcomes[number]
        if outcome.state.stop_reason == "cancelled" or outcome.state.foreign_library:
            continue
        own = [failure for failure in ledger.failures_of(number) if failure.test not in expected]
        if ledger.machine_fault and number == max(ledger.outcomes):  # its ranks were ended for that
            own = [failure for failure in own if failure.cause == "assertion"]
        elif not own and not _has_explained_ending(outcome, ledger.retried_of(number)):
            odd = contradiction(outcome.state, excused=bool(outcome.failures))
            own = [odd] if odd else []
        found += [replace(failure, attempt=number) for failure in own]
    return found


def _has_explained_ending(outcome: AttemptOutcome, retried: list[Failure]) -> bool:
    """Says whether an excused failure has ended the attempt, so that its exit statuses and reports tell nothing."""
    was_fatal = any(failure.cause != "assertion" and is_from_sanitizer(failure) for failure in outcome.failures)
    was_fatal |= any(failure.cause != "assertion" or outcome.gave_up for failure in retried)
    return was_fatal or outcome.is_overruled or (outcome.is_tainted and bool(outcome.failures))


def _with_hidden_failure(ledger: Ledger, found: list[Failure], cases: list[Case]) -> list[Failure]:
    number = ledger.counting[0]
    outcome = ledger.outcomes[number]
    hidden = None if outcome.is_overruled else proof.hidden_failure(outcome.state, found, cases)
    return [replace(hidden, attempt=number)] if hidden else found


def explain_all(ledger: Ledger, failures: list[Failure]) -> list[Failure]:
    return explanation.without_repeats([_explain(ledger, failure) for failure in failures])


def _explain(ledger: Ledger, failure: Failure) -> Failure:
    number = failure.attempt or ledger.counting[0]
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
    own_retried = [failure for failure in retried if failure.test == part_name]
    namesake = cases.get(part_name)
    is_told = namesake is not None and (namesake.outcome == "failed" or namesake.flaky)
    has_own_result = own_failures or (own_retried and result.ledger.has_passed_a_retry)
    if not cases or (has_own_result and not is_told):
        own = _own_case(result, part_name, own_failures, own_retried)
        cases[part_name] = replace(own, ranks=_ranks_by_outcome(result.ledger, own, own_failures))
    forbidden = result.forbidden and replace(result.forbidden, test=part_name)
    return replace(result, cases=list(cases.values()), failures=failures, retried=retried, forbidden=forbidden)


def _own_case(result: PartResult, name: str, failures: list[Failure], retried: list[Failure]) -> Case:
    """Returns the case that stands for the part itself."""
    ledger = result.ledger
    outcome = ledger.outcomes[ledger.counting[0]]
    seconds = round(outcome.state.seconds, 3)
    if failures:
        return Case(name, "failed", seconds, message=failures[0].message)
    if ledger.is_cut_short:
        return Case(name, "unfinished", seconds)
    if outcome.skip_reason is not None:
        return Case(name, "skipped", seconds, message=outcome.skip_reason)
    if ledger.has_passed_a_retry:
        return Case(name, "passed", seconds, message=retried[0].message, flaky=True)
    return Case(name, "passed", seconds)


def _ranks_by_outcome(ledger: Ledger, case: Case, failures: list[Failure]) -> dict[str, list[int]]:
    statuses = ledger.outcomes[ledger.counting[0]].state.exit_statuses if ledger.launch.has_launcher else {}
    if not failures:
        return {case.outcome: list(statuses)}
    failed = sorted({failure.rank for failure in failures if failure.rank is not None})
    passed = [rank for rank, status in statuses.items() if status == 0 and rank not in failed]
    return {"failed": failed, "passed": passed} if failed and passed else {"failed": failed}


def _with_part_waiver(result: PartResult) -> PartResult:
    waiver = result.ledger.part.waiver
    if waiver and result.failures:
        note = f"failed ({result.failures[0].cause}), as a waiver expects: {waiver.reason}"
        cases = [as_expected(case, waiver) for case in result.cases]
        return PartResult(result.ledger, cases, notes=[note], forbidden=result.forbidden, was_waived=True)
    if waiver and proof.any_ran(result.cases):
        return replace(result, notes=[*result.notes, f"passed, but a waiver expects it to fail: {waiver.reason}"])
    return result
