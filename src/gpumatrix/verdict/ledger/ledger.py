"""Adds up the attempts of one try of a part, so that each of its tests has one result."""

from collections.abc import Sequence
from dataclasses import replace
from posixpath import join
from typing import NamedTuple

from gpumatrix.plan.attempts import Attempt, PartProgress, why_not_resumed
from gpumatrix.results import Case, Failure, Outcome
from gpumatrix.verdict.attempt.out_of_time import has_run_out_of_time
from gpumatrix.verdict.attempt.state import AttemptState
from gpumatrix.verdict.blame import diagnoses
from gpumatrix.verdict.blame.diagnoses import Diagnosis
from gpumatrix.verdict.excuses import is_retryable, is_waived
from gpumatrix.verdict.ledger.confirmation import Confirmations
from gpumatrix.verdict.ledger.outcome import AttemptOutcome, machine_fault, outcome_of
from gpumatrix.verdict.ledger.part import Part
from gpumatrix.verdict.ledger.results import CaseResults
from gpumatrix.verdict.ledger.retries import Retries

NO_SET_UP = "not run: the set-up of its suite failed"
INTERRUPTED = "the run was interrupted"


class NotStarted(NamedTuple):
    """Why a part gets no attempt, and the outcome that this gives it."""

    outcome: Outcome
    reason: str
    file: str | None = None
    line: int | None = None
    log: str | None = None
    is_noted: bool = False  # the reason is also a note of the launch
    is_interruption: bool = False  # so the launch can have no verdict but a failure


class Ledger:
    """The attempts of one try of a part. Their numbers count over the whole launch, from 1."""

    def __init__(self, part: Part, seconds: float = 0, not_started: NotStarted | None = None) -> None:
        """Starts with so many `seconds` of the part's timeout gone."""
        self.part, self.launch, self.not_started = part, part.launch, not_started
        self.progress = PartProgress(left=list(part.tests), seconds=seconds)
        self.seconds = seconds  # of all its attempts
        self.outcomes: dict[int, AttemptOutcome] = {}  # by attempt, of those that ran tests
        self.folders: dict[int, str] = {}  # by attempt, within the launch's folder
        self.logs: dict[int, list[str]] = {}  # likewise
        self.diagnoses: dict[str, Diagnosis] = {}  # by test
        self.notes = [not_started.reason] if not_started and not_started.is_noted else []
        self.interruption: str | None = None
        self.machine_fault: str | None = None
        self.tests = dict.fromkeys(part.tests)  # all that it is to run, as far as they are known
        self.lacks_list = False  # tests may have been lost whose names are not known
        self.confirmations = Confirmations(part.unconfirmed)
        self._retries = Retries(self.launch)
        self._results = CaseResults()
        self._without_set_up: set[str] = set()
        self._set_ups: dict[str, str] = {}  # by suite: the case that stands for its failed set-up

    @property
    def first(self) -> AttemptOutcome:
        return next(iter(self.outcomes.values()))

    @property
    def is_cut_short(self) -> bool:
        if self.not_started:
            return self.not_started.is_interruption
        return bool(self.interruption or self.machine_fault or not self.outcomes)

    @property
    def knows_its_tests(self) -> bool:
        return bool(self.tests) and not self.progress.needs_listing and not self.lacks_list

    def add(self, attempt: Attempt, state: AttemptState, number: int, folder: str) -> None:
        before = self.progress
        self.seconds += state.seconds
        seconds = 0 if attempt.purpose == "confirmation" else state.seconds  # which has a timeout of its own
        self.progress = replace(before, made=[*before.made, attempt], seconds=before.seconds + seconds)
        if attempt.purpose != "listing":
            self.folders[number] = folder
            of_inner = filter(None, (each["log"] for each in state.inner.by_id.values()))
            files = [*sorted(log["file"] for log in state.logs.values()), *of_inner]
            self.logs[number] = [join(folder, file) for file in files]
        is_sound = state.whole and not state.errors
        if not is_sound or state.stop_reason == "cancelled":
            self.interrupt(INTERRUPTED if is_sound else "its events were cut off or damaged")
        if not is_sound:
            return
        if attempt.purpose == "listing":
            self._take_list(state)
        elif attempt.purpose == "diagnosis":
            self.diagnoses.update(diagnoses.diagnose(attempt, state))
        else:
            state.is_out_of_time = has_run_out_of_time(attempt, state)
            self._take_outcome(attempt, self._reviewed(state, number, attempt.purpose != "first"), number)
        self._update_confirmation()

    def _reviewed(self, state: AttemptState, number: int, is_resumed: bool = False) -> AttemptOutcome:
        outcome = outcome_of(state)
        is_cut_short = state.stop_reason == "cancelled" or machine_fault(state)
        review = self.part.review_resumed if is_resumed else self.part.review
        return outcome if is_cut_short else review(outcome, self.folders[number])

    def interrupt(self, why: str = INTERRUPTED) -> None:
        self.interruption = why
        self.progress = replace(self.progress, is_over=True)

    def skip_diagnosis(self, attempt: Attempt, why: str) -> None:
        """Notes a diagnosis whose tool cannot be had."""
        self.progress = replace(self.progress, made=[*self.progress.made, attempt])
        self.diagnoses.update(dict.fromkeys(attempt.tests or (), Diagnosis(why_not_found=why)))

    def _take_list(self, state: AttemptState) -> None:
        if state.ranks[0].listed and self.launch.framework.selects_from_list:
            self._judge_again(state.ranks[0].listed)
        self.tests = (state.ranks[0].listed or {}) | self.tests
        self.lacks_list = not self.tests or (bool(self.outcomes) and not state.ranks[0].listed)
        if self.lacks_list:
            self.notes.append("the program did not list its tests, so those that never ran are not known")
        self.progress = replace(self.progress, needs_listing=False)
        self._update_left(list(self.tests))
        self._update_retries()

    def _judge_again(self, listed: dict[str, None]) -> None:
        """Judges the first attempt anew with the list. A rank that stopped at a failed test owes the rest of it."""
        for number, outcome in self.outcomes.items():  # at most the first
            for rank in outcome.state.ranks:
                if rank.finished_tests and rank.has_just_failed:
                    rank.listed = listed
            self.outcomes[number] = self._reviewed(outcome.state, number)
            self._results, self.confirmations = CaseResults(), Confirmations(())
            self._take_cases(self.outcomes[number], number)
            self.confirmations.take(self.outcomes[number], listed)
            self.progress = replace(self.progress, gave_up=self.outcomes[number].gave_up)

    def _take_outcome(self, attempt: Attempt, outcome: AttemptOutcome, number: int) -> None:
        self.outcomes[number] = outcome
        self.notes += [*outcome.state.notes, *outcome.notes, *self._notes_on_unselected(attempt, outcome)]
        self.machine_fault = machine_fault(outcome.state)
        suspects = (diagnoses.suspect(outcome.state, failure) for failure in outcome.failures)
        self.progress = replace(
            self.progress,
            unlocated=[*self.progress.unlocated, *filter(None, suspects)],
            is_over=self.progress.is_over or self.machine_fault is not None,
        )
        retries_before = self._retries.used_by(attempt.tests or ())
        if attempt.purpose == "retry":
            self._take_retry(attempt.tests or (), outcome, number)
        elif attempt.purpose == "confirmation":
            self._take_confirmation(attempt.tests or (), outcome, number)
        else:
            self._take_results(attempt, outcome, number)
        if attempt.purpose == "retry" and self._retries.used_by(attempt.tests or ()) == retries_before:
            self.progress = replace(self.progress, to_retry=())  # the next would give no result either
        else:
            self._update_retries()

    def _notes_on_unselected(self, attempt: Attempt, outcome: AttemptOutcome) -> list[str]:
        if not (why := self.launch.framework.if_unselected):
            return []
        chosen = attempt.tests and set(attempt.tests)
        for test in (*outcome.state.ranks[0].endings, *outcome.state.ranks[0].running):
            is_skipped = (waiver := self.launch.waiver_for(test)) and waiver.action == "skip"
            if is_skipped or (chosen and test not in chosen and test in self.tests):
                return [f"tests ran that were to be left out, because {why}"]
        return []

    def _take_results(self, attempt: Attempt, outcome: AttemptOutcome, number: int) -> None:
        told = outcome.tests
        self._take_cases(outcome, number)
        if outcome.is_overruled and not outcome.failures:
            self.tests = {}  # it has ended as it was meant to, and owes no test
        elif attempt.tests is None:
            self.tests = dict.fromkeys(outcome.tests_met if told is None else told)
        elif attempt.broken and told is not None:  # the framework has left out what needs those suites
            self._without_set_up |= set(attempt.tests or ()) - set(told)
        new = [test for test in told or () if test not in self.tests] if attempt.tests else []  # no listing had them
        self.tests.update(dict.fromkeys(new))
        self.confirmations.take(outcome, attempt.tests or (case.name for case in outcome.cases))
        self.progress = replace(
            self.progress,
            needs_listing=attempt.tests is None and outcome.may_hide_tests,
            gave_up=outcome.gave_up,
            broken=list(dict.fromkeys([*self.progress.broken, *outcome.broken])),
        )
        self._update_left(list(self.tests and (attempt.tests or self.tests)), new)

    def _take_cases(self, outcome: AttemptOutcome, number: int) -> None:
        suite_of = self.launch.framework.suite_of
        for case in outcome.cases:
            had_failed = self._results.has_failed(case.name)
            self._results.take(case, number, is_settled=case.name not in outcome.unsettled)
            if had_failed and not self._results.has_failed(case.name):
                self.notes.append(f"{case.name} failed while its ranks were out of step, but not with fresh ranks")
            is_outside_tests = case.outcome == "failed" and not case.ranks
            if is_outside_tests and (suite := suite_of(case.name)) and suite in outcome.broken:
                self._set_ups.setdefault(suite, case.name)

    def _take_retry(self, tests: Sequence[str], outcome: AttemptOutcome, number: int) -> None:
        """The tests that had lacked their set-up get their first result here, or are left to be resumed."""
        failed = {test for test in tests if self._results.has_failed(test)}
        revived = self._without_set_up.intersection(tests)
        self._without_set_up -= revived
        self._retries.use(revived)
        for case in outcome.cases:
            if case.name in failed and case.name not in outcome.unsettled:
                self._take_second_result(case, number)
        self._judge_set_ups(outcome, number)
        self.confirmations.take(
            outcome, (test for test in tests if test not in failed or not self._results.has_failed(test))
        )
        self._take_cases(replace(outcome, cases=[case for case in outcome.cases if case.name not in failed]), number)
        self.progress = replace(self.progress, broken=outcome.broken)
        self._update_left(list(self.tests))

    def _take_second_result(self, again: Case, number: int) -> None:
        self._results.replace(self._retries.judge(self._results.cases[again.name], again, number))

    def _take_confirmation(self, tests: Sequence[str], outcome: AttemptOutcome, number: int) -> None:
        """Its tests keep their results, unless they fail now."""
        wanted = set(tests)
        for case in outcome.cases:
            if (
                case.outcome == "failed"
                and case.name not in outcome.unsettled
                and not self._results.has_failed(case.name)
            ):
                self._results.replace(case, number)
                self.tests.update({case.name: None} if case.name in wanted else {})
        self.confirmations.take(outcome, tests)
        self.confirmations.is_hopeless = wanted <= self.confirmations.unconfirmed.keys()

    def _update_confirmation(self) -> None:
        is_due = self.confirmations.unconfirmed and not self.confirmations.is_hopeless and self._is_excused()
        self.progress = replace(self.progress, to_confirm=list(self.confirmations.unconfirmed) if is_due else ())

    def _is_excused(self) -> bool:
        """Says whether tests have run, and each failure among them has an excuse."""
        if not self.outcomes or self.part.waiver or self.lacks_list or (self.launch.fail_flaky and self._retries.flaky):
            return False
        return all(is_waived(self.launch, each) for number in self.outcomes for each in self.failures_of(number))

    def _judge_set_ups(self, outcome: AttemptOutcome, number: int) -> None:
        """A set-up has passed where some test of its suite has."""
        suite_of = self.launch.framework.suite_of
        working = {suite_of(case.name) for case in outcome.cases if case.outcome == "passed"}
        for suite, name in self._set_ups.items():
            if self._results.has_failed(name) and (suite in outcome.broken or suite in working):
                self._take_second_result(Case(name, "failed" if suite in outcome.broken else "passed"), number)

    def _update_left(self, wanted: list[str], new: Sequence[str] = ()) -> None:
        """Notes which of the tests that the last attempt was to run, or has found `new`, still lack a result.

        New ones are no gain, since each start may find more.
        """
        left = [test for test in (*wanted, *new) if test not in self._results.settled]
        if broken := set(self.progress.broken):
            self._without_set_up.update(test for test in left if self.launch.framework.suite_of(test) in broken)
        left = [test for test in left if test not in self._without_set_up]
        self.progress = replace(self.progress, left=left, gained=len(left) < len(wanted))

    def _update_retries(self) -> None:
        if not self.launch.retries or self.part.is_retried_whole:
            return
        red = [test for test in self.tests if self._results.has_failed(test) or test in self._without_set_up]
        hopeless = {
            each.test for outcome in self.outcomes.values() for each in outcome.failures if not is_retryable(each)
        }
        to_retry = [test for test in red if self._retries.are_left_for(test) and test not in hopeless]
        any_stands = any(map(self.failures_of, self.outcomes))
        only_flaky = bool(self._retries.flaky) and not any_stands
        self.progress = replace(self.progress, to_retry=to_retry if any_stands else (), only_flaky=only_flaky)

    def failures_of(self, number: int) -> list[Failure]:
        """Returns the failures of an attempt that count against the launch."""
        return [each for each in self._judged_failures(number) if not self._retries.supersedes(number, each)]

    def retried_of(self, number: int) -> list[Failure]:
        """Returns the failures of an attempt whose tests have passed since, or that came in a retry."""
        return [each for each in self._judged_failures(number) if self._retries.supersedes(number, each)]

    def _judged_failures(self, number: int) -> list[Failure]:
        """Returns an attempt's failures, less those of ranks out of step in a test that another attempt has judged."""
        outcome = self.outcomes[number]
        overruled = {test for test in outcome.unsettled if not self._results.is_from(test, number)}
        return [failure for failure in outcome.failures if failure.test not in overruled]

    def cases(self) -> list[Case]:
        """Returns all cases, also those that never ran."""
        cases = dict(self._results.cases)
        for test in self.tests:
            cases.setdefault(test, Case(test, "unfinished"))
        why = why_not_resumed(self.launch, self.progress) or "the launch was interrupted"
        for name, case in cases.items():
            if case.outcome == "unfinished" and name in self._without_set_up:
                cases[name] = replace(case, message=NO_SET_UP)
            elif case.outcome == "unfinished":
                cases[name] = replace(case, message=f"{'cut short' if case.ranks else 'not run'}: {why}")
        return list(cases.values())
