"""Adds up a launch's attempts, so that each of its tests has one result."""

from dataclasses import replace

from gpumatrix.matrix import Launch
from gpumatrix.plan.attempts import Attempt, Standing, Suspect, why_not_resumed
from gpumatrix.results import Case, Failure
from gpumatrix.verdict import findings
from gpumatrix.verdict.account import Account, account_of
from gpumatrix.verdict.findings import Diagnosis
from gpumatrix.verdict.history import History
from gpumatrix.verdict.machine import machine_fault

NO_SET_UP = "not run: the set-up of its suite failed"


class Ledger:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.standing = Standing()
        self.accounts: dict[int, Account] = {}  # by the attempt's number, from 1
        self.diagnoses: dict[str, Diagnosis] = {}  # by test
        self.logs: dict[int, list[str]] = {}  # by attempt
        self.notes: list[str] = []
        self.interruption: str | None = None
        self.machine_fault: str | None = None
        self.tests: dict[str, None] = {}  # all that the launch selects, as far as they are known
        self.lacks_list = False  # tests may have been lost whose names are not known
        self._cases: dict[str, tuple[int, Case]] = {}  # with the attempt that gave each
        self._settled: set[str] = set()
        self._without_set_up: set[str] = set()

    @property
    def next_number(self) -> int:
        return len(self.logs) + 1

    def add(self, attempt: Attempt, history: History) -> None:
        before, number = self.standing, self.next_number
        self.standing = replace(before, made=[*before.made, attempt], seconds=before.seconds + history.seconds)
        if attempt.purpose != "listing":
            self.logs[number] = sorted(log["file"] for log in history.logs.values())
        is_sound = history.whole and not history.errors
        if not is_sound or history.stop_reason == "cancelled":
            self.interruption = "the run was interrupted" if is_sound else "its events were cut off or damaged"
            self.standing = replace(self.standing, is_over=True)
        if not is_sound:
            return
        if attempt.purpose == "listing":
            self._take_list(history)
        elif attempt.purpose == "diagnosis":
            self.diagnoses.update(findings.diagnose(attempt, history))
        else:
            self._take_results(attempt, account_of(history), number)

    def forgo(self, attempt: Attempt, why: str) -> None:
        """A diagnosis whose tool cannot be had."""
        self.standing = replace(self.standing, made=[*self.standing.made, attempt])
        self.diagnoses.update(dict.fromkeys(attempt.tests or (), Diagnosis(why_not_found=why)))

    def _take_list(self, history: History) -> None:
        self.tests = history.ranks[0].listed or self.tests
        self.lacks_list = not self.tests
        if self.lacks_list:
            self.notes.append("the program did not list its tests, so those that never ran are not known")
        self.standing = replace(self.standing, needs_listing=False)
        self._update_left(list(self.tests))

    def _take_results(self, attempt: Attempt, account: Account, number: int) -> None:
        history, told = account.history, account.tests
        self.accounts[number] = account
        self.notes += history.notes
        for case in account.cases:
            self._take_case(case, number, is_settled=case.name not in account.unsettled)
        if attempt.tests is None:
            self.tests = dict.fromkeys(_met(history) if told is None else told)
        elif attempt.broken and told is not None:  # the framework has left out what needs those suites
            self._without_set_up |= set(attempt.tests or ()) - set(told)
        self.machine_fault = machine_fault(history)
        self.standing = replace(
            self.standing,
            needs_listing=attempt.tests is None and _hides_tests(history),
            gave_up=account.gave_up,
            broken=list(dict.fromkeys([*self.standing.broken, *account.broken])),
            suspects=[*self.standing.suspects, *_suspects(account)],
            is_over=self.standing.is_over or self.machine_fault is not None,
        )
        self._update_left(list(attempt.tests or self.tests))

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

    def _update_left(self, wanted: list[str]) -> None:
        """`wanted` are the tests that the last run was to give a result."""
        left = [test for test in wanted if test not in self._settled]
        if broken := set(self.standing.broken):
            self._without_set_up.update(test for test in left if self.launch.framework.suite_of(test) in broken)
        left = [test for test in left if test not in self._without_set_up]
        self.standing = replace(self.standing, left=left, gained=len(left) < len(wanted))

    def failures_of(self, number: int) -> list[Failure]:
        """Without those whose test a later attempt has judged."""
        found = self.accounts[number].failures
        return [failure for failure in found if not failure.test or self._cases[failure.test][0] <= number]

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


def _met(history: History) -> list[str]:
    """A rank that has finished has met every test. Its report also has those that a global set-up kept from running."""
    if history.framework.tells_its_tests:
        return []
    finished = [rank for rank in history.ranks if rank.finished_tests]
    return [test for rank in finished for test in (*rank.endings, *rank.reported)]


def _hides_tests(history: History) -> bool:
    """A program that never came to its tests would not come to listing them either."""
    if history.framework.tells_its_tests or not any(rank.tests_started for rank in history.ranks):
        return False
    return not any(rank.finished_tests for rank in history.ranks)


def _suspects(account: Account) -> list[Suspect]:
    suspects = (findings.suspect(account.history, failure) for failure in account.failures)
    return [suspect for suspect in suspects if suspect]
