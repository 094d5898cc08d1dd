"""What one attempt has settled, and what it leaves for the next."""

from dataclasses import dataclass

from gpumatrix.results import Case, Failure
from gpumatrix.verdict.attempt.state import AttemptState
from gpumatrix.verdict.blame.failures import failures
from gpumatrix.verdict.blame.tool_findings import with_findings
from gpumatrix.verdict.ledger.cases import lacking_a_rank, merge
from gpumatrix.verdict.ledger.tainted import TaintedTests, spoilage


@dataclass(frozen=True)
class AttemptOutcome:
    history: AttemptState
    failures: list[Failure]
    cases: list[Case]
    unsettled: set[str]  # of those cases: fresh ranks may judge them otherwise
    guilty: set[str]  # the tests that have cost others their turn
    broken: list[str]  # suites whose set-up has
    is_spoiled: bool = False  # a rank became unfit for tests, so its exit status and its report say nothing

    @property
    def tests(self) -> list[str] | None:
        """All that its ranks meant to run, where they have told."""
        lists = [rank.listed for rank in self.history.ranks if rank.listed is not None]
        return list(dict.fromkeys(test for listed in lists for test in listed)) if lists else None

    @property
    def gave_up(self) -> bool:
        """Its framework has chosen to stop after a failure."""
        only_assertions = {failure.cause for failure in self.failures} == {"assertion"}
        return only_assertions and any(rank.stopped_early for rank in self.history.ranks)


def account_of(history: AttemptState) -> AttemptOutcome:
    found = with_findings(history, failures(history))
    lacking = lacking_a_rank(history)
    if spoiled := spoilage(history, found):
        return _account_of_spoiled(history, found, lacking, spoiled)
    guilty = _guilty(history, found, lacking)
    return AttemptOutcome(
        history, found, merge(history, found), lacking - guilty, guilty, _broken(history, found, guilty)
    )


def _account_of_spoiled(
    history: AttemptState, found: list[Failure], lacking: set[str], spoiled: TaintedTests
) -> AttemptOutcome:
    """Whatever the later tests have shown, on any rank, counts for nothing."""
    found = [failure for failure in found if not spoiled.is_effect(history, failure)]
    cases = [case if case.name in spoiled.spared else Case(case.name, "unfinished") for case in merge(history, found)]
    lacking = lacking | {case.name for case in cases if case.name not in spoiled.spared}
    guilty = _guilty(history, found, lacking) | spoiled.guilty
    return AttemptOutcome(
        history, found, cases, lacking - guilty, guilty, _broken(history, found, guilty), is_spoiled=True
    )


def _guilty(history: AttemptState, found: list[Failure], lacking: set[str]) -> set[str]:
    """A rank that has left its peers behind may fail later tests only for that, so they are not guilty."""
    guilty = {failure.test for failure in found if failure.cause != "assertion"}
    suspects = (
        each for each in found if each.test in guilty or (each.test in lacking and history.may_strand(each.test))
    )
    first = next(suspects, None)
    return {test for test in (*guilty, first and first.test) if test}


def _broken(history: AttemptState, found: list[Failure], guilty: set[str]) -> list[str]:
    suites = []
    for (_, test), (problem, *_) in history.problems.items():
        is_outside_tests = all(test not in rank.endings for rank in history.ranks)
        if "suite" in problem and (test in guilty or is_outside_tests):
            suites.append(problem["suite"])
    for failure in found:
        rank = history.rank_of(failure)
        if failure.cause != "assertion" and rank and rank.setting_up and rank.setting_up["suite"] is not None:
            suites.append(rank.setting_up["suite"])
    return suites
