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
    culprits: set[str]  # the tests that have cost others their turn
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
        """All tests that the ranks meant to run, if they have told."""
        lists = [rank.listed for rank in self.state.ranks if rank.listed is not None]
        return list(dict.fromkeys(test for listed in lists for test in listed)) if lists else None

    @property
    def gave_up(self) -> bool:
        """Whether the framework has chosen to stop after a failure."""
        only_assertions = {failure.cause for failure in self.failures} == {"assertion"}
        return only_assertions and any(rank.stopped_early for rank in self.state.ranks)


def outcome_of(state: AttemptState) -> AttemptOutcome:
    found = with_findings(state, failures(state))
    lacking = lacking_a_rank(state)
    if tainted := tainted_tests(state, found):
        return _outcome_of_tainted(state, found, lacking, tainted)
    culprits = _culprits(state, found, lacking)
    return AttemptOutcome(
        state, found, merge(state, found), lacking - culprits, culprits, _broken(state, found, culprits)
    )


def _outcome_of_tainted(
    state: AttemptState, found: list[Failure], lacking: set[str], tainted: TaintedTests
) -> AttemptOutcome:
    """Returns an outcome in which nothing counts that the tainted tests have shown, on any rank."""
    found = [failure for failure in found if not tainted.is_effect(state, failure)]
    cases = [case if case.name in tainted.untainted else Case(case.name, "unfinished") for case in merge(state, found)]
    lacking = lacking | {case.name for case in cases if case.name not in tainted.untainted}
    culprits = _culprits(state, found, lacking) | tainted.culprits
    return AttemptOutcome(
        state, found, cases, lacking - culprits, culprits, _broken(state, found, culprits), is_tainted=True
    )


def _culprits(state: AttemptState, found: list[Failure], lacking: set[str]) -> set[str]:
    """Returns the tests that have cost others their turn.

    A rank that has left its peers behind may fail later tests only for that, so those are not among them.
    """
    culprits = {failure.test for failure in found if failure.cause != "assertion"}
    unlocated = (
        each for each in found if each.test in culprits or (each.test in lacking and state.may_strand(each.test))
    )
    first = next(unlocated, None)
    return {test for test in (*culprits, first and first.test) if test}


def _broken(state: AttemptState, found: list[Failure], culprits: set[str]) -> list[str]:
    suites = []
    for (_, test), (problem, *_) in state.problems.items():
        is_outside_tests = all(test not in rank.endings for rank in state.ranks)
        if "suite" in problem and (test in culprits or is_outside_tests):
            suites.append(problem["suite"])
    for failure in found:
        rank = state.rank_of(failure)
        if failure.cause != "assertion" and rank and rank.setting_up and rank.setting_up["suite"] is not None:
            suites.append(rank.setting_up["suite"])
    return suites
