"""Adds up the attempts of one set of ranks, so that each of its tests has one result."""

from collections.abc import Sequence
from dataclasses import replace

from gpumatrix.matrix import Launch
from gpumatrix.plan.attempts import Attempt, PartProgress, Suspect, why_not_resumed
from gpumatrix.results import Case, Failure
from gpumatrix.verdict.attempt.state import AttemptState
from gpumatrix.verdict.blame import findings
from gpumatrix.verdict.blame.findings import Diagnosis
from gpumatrix.verdict.blame.names import name_ranks
from gpumatrix.verdict.ledger.machine import machine_fault
from gpumatrix.verdict.ledger.outcome import AttemptOutcome, account_of
from gpumatrix.verdict.ledger.retries import Retries

NO_SET_UP = "not run: the set-up of its suite failed"
INTERRUPTED = "the run was interrupted"


class Ledger:
    def __init__(self, launch: Launch, tests: Sequence[str] = (), seconds: float = 0) -> None:
        """`tests` are those that it was dealt, if it is not to run all. `seconds` of the timeout are gone already."""
        self.launch = launch
        self.standing = PartProgress(left=list(tests), seconds=seconds)
        self.accounts: dict[int, AttemptOutcome] = {}  # by the attempt's number, from 1
        self.diagnoses: dict[str, Diagnosis] = {}  # by test
        self.logs: dict[int, list[str]] = {}  # by attempt
        self.notes: list[str] = []
        self.interruption: str | None = None
        self.machine_fault: str | None = None
        self.tests = dict.fromkeys(tests)  # all that it is to run, as far as they are known
        self.lacks_list = False  # tests may have been lost whose names are not known
        self.retries = Retries(launch)
        self._cases: dict[str, tuple[int, Case]] = {}  # with the attempt that gave each
        self._settled: set[str] = set()
        self._without_set_up: set[str] = set()
        self._set_ups: dict[str, str] = {}  # by suite: the case that stands for its failed set-up

    @property
    def next_number(self) -> int:
        return max(self.logs, default=0) + 1

    def add(self, attempt: Attempt, history: AttemptState, number: int | None = None) -> None:
        """`number` is for a launch with several ledgers, which count their attempts together."""
        before, number = self.standing, number or self.next_number
        self.standing = replace(before, made=[*before.made, attempt], seconds=before.seconds + history.seconds)
        if attempt.purpose != "listing":
            self.logs[number] = sorted(log["file"] for log in history.logs.values())
        is_sound = history.whole and not history.errors
        if not is_sound or history.stop_reason == "cancelled":
            self.interrupt(INTERRUPTED if is_sound else "its events were cut off or damaged")
        if not is_sound:
            return
        if attempt.purpose == "listing":
            self._take_list(history)
        elif attempt.purpose == "diagnosis":
            self.diagnoses.update(findings.diagnose(attempt, history))
        else:
            self._take_account(attempt, account_of(history), number)

    def interrupt(self, why: str = INTERRUPTED) -> None:
        self.interruption = why
        self.standing = replace(self.standing, is_over=True)

    def forgo(self, attempt: Attempt, why: str) -> None:
        """A diagnosis whose tool cannot be had."""
        self.standing = replace(self.standing, made=[*self.standing.made, attempt])
        self.diagnoses.update(dict.fromkeys(attempt.tests or (), Diagnosis(why_not_found=why)))

    def _take_list(self, history: AttemptState) -> None:
        if history.ranks[0].listed and self.launch.framework.selects_from_list:
            self._judge_again(history.ranks[0].listed)
        self.tests = history.ranks[0].listed or self.tests
        self.lacks_list = not self.tests
        if self.lacks_list:
            self.notes.append("the program did not list its tests, so those that never ran are not known")
        self.standing = replace(self.standing, needs_listing=False)
        self._update_left(list(self.tests))
        self._update_retries()

    def _judge_again(self, listed: dict[str, None]) -> None:
        """A rank whose last test failed may have stopped for that, and then owes the rest of the list."""
        for number, account in self.accounts.items():  # at most the first
            for rank in account.history.ranks:
                if rank.finished_tests and rank.has_just_failed:
                    rank.listed = listed
            self.accounts[number] = account_of(account.history)
            self._cases, self._settled = {}, set()
            self._take_cases(self.accounts[number], number)
            self.standing = replace(self.standing, gave_up=self.accounts[number].gave_up)

    def _take_account(self, attempt: Attempt, account: AttemptOutcome, number: int) -> None:
        self.accounts[number] = account
        self.notes += [*account.history.notes, *_notes_on_silence(account.history)]
        self.machine_fault = machine_fault(account.history)
        self.standing = replace(
            self.standing,
            suspects=[*self.standing.suspects, *_suspects(account)],
            is_over=self.standing.is_over or self.machine_fault is not None,
        )
        retries_before = self.retries.count
        if attempt.purpose != "retry":
            self._take_results(attempt, account, number)
        elif attempt.tests is None:
            self._take_retry_of_program(account, number)
        else:
            self._take_retry(attempt.tests, account, number)
        if attempt.purpose == "retry" and self.retries.count == retries_before:  # nor would the next give a result
            self.standing = replace(self.standing, to_retry=())
        else:
            self._update_retries()

    def _take_results(self, attempt: Attempt, account: AttemptOutcome, number: int) -> None:
        history, told = account.history, account.tests
        self._take_cases(account, number)
        if attempt.tests is None:
            self.tests = dict.fromkeys(_met(history) if told is None else told)
        elif attempt.broken and told is not None:  # the framework has left out what needs those suites
            self._without_set_up |= set(attempt.tests or ()) - set(told)
        self.standing = replace(
            self.standing,
            needs_listing=attempt.tests is None and _hides_tests(account),
            gave_up=account.gave_up,
            broken=list(dict.fromkeys([*self.standing.broken, *account.broken])),
        )
        self._update_left(list(attempt.tests or self.tests))

    def _take_cases(self, account: AttemptOutcome, number: int) -> None:
        suite_of = self.launch.framework.suite_of
        for case in account.cases:
            self._take_case(case, number, is_settled=case.name not in account.unsettled)
            is_outside_tests = case.outcome == "failed" and not case.ranks
            if is_outside_tests and (suite := suite_of(case.name)) and suite in account.broken:
                self._set_ups.setdefault(suite, case.name)

    def _take_case(self, case: Case, number: int, is_settled: bool) -> None:
        """A failure that is not settled stands until something better is known."""
        if case.name in self._settled:
            return
        _, before = self._cases.get(case.name, (number, case))
        if is_settled and before.outcome == "failed" != case.outcome:
            self.notes.append(f"{case.name} failed while its ranks were out of step, but not with fresh ranks")
        if is_settled or case.outcome == "failed" or before.outcome != "failed":
            self._cases[case.name] = (number, case)
        if is_settled:
            self._settled.add(case.name)

    def _take_retry(self, tests: Sequence[str], account: AttemptOutcome, number: int) -> None:
        """The tests that had lacked their set-up get their first result here, or are left to be resumed."""
        failed = {test for test in tests if self._has_failed(test)}
        revived = self._without_set_up.intersection(tests)
        self._without_set_up -= revived
        self.retries.use(revived)
        for case in account.cases:
            if case.name in failed and case.name not in account.unsettled:
                self._take_second_result(case, number)
        self._judge_set_ups(account, number)
        self._take_cases(replace(account, cases=[case for case in account.cases if case.name not in failed]), number)
        self.standing = replace(self.standing, broken=account.broken)
        self._update_left(list(self.tests))

    def _take_second_result(self, again: Case, number: int) -> None:
        first_number, first = self._cases[again.name]
        self.retries.use([again.name])
        self._settled.add(again.name)
        if again.outcome == "passed":
            self._cases[again.name] = (first_number, self.retries.passed(first, again))
        else:
            self.retries.failed_again(number, again.name)

    def _judge_set_ups(self, account: AttemptOutcome, number: int) -> None:
        """A set-up has passed where some test of its suite has."""
        suite_of = self.launch.framework.suite_of
        working = {suite_of(case.name) for case in account.cases if case.outcome == "passed"}
        for suite, name in self._set_ups.items():
            if self._has_failed(name) and (suite in account.broken or suite in working):
                self._take_second_result(Case(name, "failed" if suite in account.broken else "passed"), number)

    def _take_retry_of_program(self, account: AttemptOutcome, number: int) -> None:
        """One attempt counts: the one that passes, or else the first."""
        first = next(iter(self.accounts.values()))
        self.retries.use([self.launch.name])
        if self.standing.is_over or not self.retries.makes_good(first, account):
            self.retries.attempts_aside.add(number)
            return
        self.retries.attempts_aside = set(self.accounts) - {number}
        failed = {case.name: case for each in self.accounts.values() for case in each.cases if case.outcome == "failed"}
        self._cases = {}
        for case in account.cases:
            is_flaky = case.name in failed and case.outcome == "passed"
            self._cases[case.name] = (number, self.retries.passed(failed[case.name], case) if is_flaky else case)
        self.tests = {}

    def _has_failed(self, test: str) -> bool:
        return test in self._cases and self._cases[test][1].outcome == "failed"

    def _update_left(self, wanted: list[str]) -> None:
        """`wanted` are the tests that the last run was to give a result."""
        left = [test for test in wanted if test not in self._settled]
        if broken := set(self.standing.broken):
            self._without_set_up.update(test for test in left if self.launch.framework.suite_of(test) in broken)
        left = [test for test in left if test not in self._without_set_up]
        self.standing = replace(self.standing, left=left, gained=len(left) < len(wanted))

    def _update_retries(self) -> None:
        if not self.launch.retries:
            return
        if not self.launch.framework.streams:
            is_due = self.retries.are_left_for_program(self.accounts[max(self.accounts)])
            self.standing = replace(self.standing, to_retry=None if is_due else ())
            return
        red = [test for test in self.tests if self._has_failed(test) or test in self._without_set_up]
        to_retry = [test for test in red if self.retries.are_left_for(test)]
        any_stands = any(map(self.failures_of, self.accounts))
        only_flaky = bool(self.retries.flaky) and not any_stands
        self.standing = replace(self.standing, to_retry=to_retry if any_stands else (), only_flaky=only_flaky)

    def failures_of(self, number: int) -> list[Failure]:
        """Those that count against the launch."""
        return [each for each in self._judged_failures(number) if not self.retries.puts_aside(number, each)]

    def retried_of(self, number: int) -> list[Failure]:
        """Those of tests that have passed since, and those of retries."""
        return [each for each in self._judged_failures(number) if self.retries.puts_aside(number, each)]

    def _judged_failures(self, number: int) -> list[Failure]:
        """Without those of ranks that were out of step, where another attempt has judged the test."""
        account = self.accounts[number]
        if number in self.retries.attempts_aside:
            return account.failures
        overruled = {test for test in account.unsettled if self._cases[test][0] != number}
        return [failure for failure in account.failures if failure.test not in overruled]

    def cases(self) -> list[Case]:
        """Also those that never ran."""
        cases = {name: case for name, (_, case) in self._cases.items()}
        for test in self.tests:
            cases.setdefault(test, Case(test, "unfinished"))
        why = why_not_resumed(self.launch, self.standing) or "the launch was interrupted"
        for name, case in cases.items():
            if case.outcome == "unfinished" and name in self._without_set_up:
                cases[name] = replace(case, message=NO_SET_UP)
            elif case.outcome == "unfinished":
                cases[name] = replace(case, message=f"{'cut short' if case.ranks else 'not run'}: {why}")
        return list(cases.values())


def _met(history: AttemptState) -> list[str]:
    """A rank that has finished has met every test. Its report also has those that a global set-up kept from running."""
    if history.framework.tells_its_tests:
        return []
    finished = [rank for rank in history.ranks if rank.finished_tests]
    return [test for rank in finished for test in (*rank.endings, *rank.passed_over, *rank.reported)]


def _hides_tests(account: AttemptOutcome) -> bool:
    """A program that never came to its tests would not come to listing them either."""
    history = account.history
    if history.framework.tells_its_tests or not any(rank.tests_started for rank in history.ranks):
        return False
    if history.framework.selects_from_list and account.failures:
        return True
    return not any(rank.finished_tests for rank in history.ranks)


def _notes_on_silence(history: AttemptState) -> list[str]:
    silent = [number for number, rank in enumerate(history.ranks) if history.has_passed_silently(rank)]
    if not silent:
        return []
    return [f"only the exit status was seen of {name_ranks(silent)}, on which the program reports no tests"]


def _suspects(account: AttemptOutcome) -> list[Suspect]:
    suspects = (findings.suspect(account.history, failure) for failure in account.failures)
    return [suspect for suspect in suspects if suspect]
