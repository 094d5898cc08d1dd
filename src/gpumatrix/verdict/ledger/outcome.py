"""What one attempt has settled, and what it leaves for the next."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpumatrix.results import Case, Failure
from gpumatrix.verdict.attempt.state import AttemptState
from gpumatrix.verdict.blame.failures import failures
from gpumatrix.verdict.blame.tool_findings import with_findings
from gpumatrix.verdict.ledger.cases import lacking_a_rank, merge
from gpumatrix.verdict.ledger.tainted import TaintedTests, tainted_tests


@dataclass(frozen=True)
class AttemptOutcome:
    state: AttemptState
    failures: list[Failure]
    cases: list[Case]
    unsettled: set[str]  # of those cases: fresh ranks may judge them otherwise
    guilty: set[str]  # the tests that have cost others their turn
    broken: list[str]  # suites whose set-up has
    is_tainted: bool = False  # a rank became unfit for tests, so its exit status and its report say nothing
    # What the review by its part has made of it:
    excused: Sequence[Failure] = ()
    is_overruled: bool = False  # the way in which its ranks ended is no failure
    skip_reason: str | None = None  # of the whole part
    may_be_retried: bool = True
    notes: Sequence[str] = ()

    @property
    def tests(self) -> list[str] | None:
        """All that its ranks meant to run, where they have told."""
        lists = [rank.listed for rank in self.state.ranks if rank.listed is not None]
        return list(dict.fromkeys(test for listed in lists for test in listed)) if lists else None

    @property
    def gave_up(self) -> bool:
        """Its framework has chosen to stop after a failure."""
        only_assertions = {failure.cause for failure in self.failures} == {"assertion"}
        return only_assertions and any(rank.stopped_early for rank in self.state.ranks)


def outcome_of(state: AttemptState) -> AttemptOutcome:
    found = with_findings(state, failures(state))
    lacking = lacking_a_rank(state)
    if tainted := tainted_tests(state, found):
        return _outcome_of_tainted(state, found, lacking, tainted)
    guilty = _guilty(state, found, lacking)
    return AttemptOutcome(state, found, merge(state, found), lacking - guilty, guilty, _broken(state, found, guilty))


def _outcome_of_tainted(
    state: AttemptState, found: list[Failure], lacking: set[str], tainted: TaintedTests
) -> AttemptOutcome:
    """Whatever the later tests have shown, on any rank, counts for nothing."""
    found = [failure for failure in found if not tainted.is_effect(state, failure)]
    cases = [case if case.name in tainted.spared else Case(case.name, "unfinished") for case in merge(state, found)]
    lacking = lacking | {case.name for case in cases if case.name not in tainted.spared}
    guilty = _guilty(state, found, lacking) | tainted.guilty
    return AttemptOutcome(state, found, cases, lacking - guilty, guilty, _broken(state, found, guilty), is_tainted=True)


def _guilty(state: AttemptState, found: list[Failure], lacking: set[str]) -> set[str]:
    """A rank that has left its peers behind may fail later tests only for that, so they are not guilty."""
    guilty = {failure.test for failure in found if failure.cause != "assertion"}
    unlocated = (
        each for each in found if each.test in guilty or (each.test in lacking and state.may_strand(each.test))
    )
    first = next(unlocated, None)
    return {test for test in (*guilty, first and first.test) if test}


def _broken(state: AttemptState, found: list[Failure], guilty: set[str]) -> list[str]:
    suites = []
    for (_, test), (problem, *_) in state.problems.items():
        is_outside_tests = all(test not in rank.endings for rank in state.ranks)
        if "suite" in problem and (test in guilty or is_outside_tests):
            suites.append(problem["suite"])
    for failure in found:
        rank = state.rank_of(failure)
        if failure.cause != "assertion" and rank and rank.setting_up and rank.setting_up["suite"] is not None:
            suites.append(rank.setting_up["suite"])
    return suites
