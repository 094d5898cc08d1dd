"""What one attempt has settled, and what it leaves for the next."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass

from gpumatrix.errors import TOO_FEW_FILES
from gpumatrix.results import Case, Failure
from gpumatrix.supervisor.launchers import NEEDS_LAUNCHER, mismatch
from gpumatrix.verdict.attempt.state import AttemptState
from gpumatrix.verdict.blame.deaths import LAUNCHER, spawned_crash
from gpumatrix.verdict.blame.failures import failures
from gpumatrix.verdict.blame.names import signal_name
from gpumatrix.verdict.blame.tool_findings import with_findings
from gpumatrix.verdict.ledger.cases import lacking_a_rank, merge
from gpumatrix.verdict.ledger.tainted import TaintedTests, tainted_tests, unchecked_passes

_KILLED = 128 + signal.SIGKILL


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
    unconfirmed: Sequence[str] = ()  # the tests that have passed beside the excused ones; see `confirmation.py`
    skip_reason: str | None = None  # of the whole part
    ignored_framework: bool = False  # the program holds the framework, but did not let it run
    notes: Sequence[str] = ()

    @property
    def tests(self) -> list[str] | None:
        """All tests that the ranks meant to run, if they have told."""
        lists = [rank.listed for rank in self.state.ranks if rank.listed is not None]
        return list(dict.fromkeys(test for listed in lists for test in listed)) if lists else None

    @property
    def tests_met(self) -> list[str]:
        """The tests that finished ranks have met. A report also has those that a global set-up kept from running."""
        if self.state.framework.tells_its_tests:
            return []
        finished = [rank for rank in self.state.ranks if rank.finished_tests]
        return [test for rank in finished for test in (*rank.endings, *rank.passed_over, *rank.reported)]

    @property
    def may_hide_tests(self) -> bool:
        """Whether a listing may show further tests. A program that never came to its tests would not list them."""
        state = self.state
        if self.is_overruled and not self.failures:
            return False
        if state.framework.tells_its_tests or not any(rank.tests_started for rank in state.ranks):
            return False
        if state.framework.selects_from_list and (self.failures or state.has_unexpected_pass):
            return True
        return not any(rank.finished_tests for rank in state.ranks)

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
    culprits, unchecked = _culprits(state, found, lacking), unchecked_passes(state, found)
    cases = [Case(case.name, "unfinished") if case.name in unchecked else case for case in merge(state, found)]
    return AttemptOutcome(
        state, found, cases, (lacking - culprits) | unchecked, culprits, _broken(state, found, culprits)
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


def machine_fault(state: AttemptState) -> str | None:
    launcher = state.launcher
    if state.foreign_library:
        return mismatch(state.foreign_library, state.foreign_to)
    if state.needs_launcher and not state.collectives.groups:
        return NEEDS_LAUNCHER
    for words, why in launcher.refusals.items() if _died_before_any_result(state) else ():
        if any(words in log["tail"] for log in state.logs.values()):
            return why
    if state.refusal:
        tool, why = state.refusal["tool"], state.refusal["why"]
        return f"{tool} cannot check it ({why}); use a version that suits this machine and this program"
    if not state.launch.has_launcher or state.launcher_status == 0:
        return None
    # In a rank's log it may be a test's own doing.
    before_tests = state.framework.streams and not any(rank.tests_started for rank in state.ranks)
    if any(each.rank is LAUNCHER or before_tests for each in state.seen["out-of-files"]):
        return f"{launcher.program} {TOO_FEW_FILES}"
    if state.launcher_status and _was_ended_from_outside(state) and not spawned_crash(state):
        how = f" by {signal_name(-state.launcher_status)}" if state.launcher_status < 0 else ""
        return f"{launcher.program} was ended from outside{how}; see `dmesg`, and run again"
    return None


def _died_before_any_result(state: AttemptState) -> bool:
    return any(map(state.died, state.ranks)) and not any(rank.endings for rank in state.ranks)


def _was_ended_from_outside(state: AttemptState) -> bool:
    if state.launcher_end is None or any(state.seen[marker] for marker in ("abort", "signal", "unfinalized")):
        return False
    order, status = state.launcher_end["order"], state.launcher_end["status"]
    if status < 0:
        return not any(rank.ended and rank.ended["order"] < order and state.died(rank) for rank in state.ranks)
    # It answers a milder signal by ending its ranks, and on a busy host they vanish before they can say so.
    # Where a rank was killed first, it passes that signal on in its status.
    ended_by_it = all(rank.started and (rank.taken_down or rank.status is None) for rank in state.ranks)
    return ended_by_it and status != _KILLED
