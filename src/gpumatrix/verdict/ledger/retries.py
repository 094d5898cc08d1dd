"""Keeps count of a launch's retries, and knows which failures they have put aside."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from gpumatrix.matrix import Launch
from gpumatrix.results import Case, Failure
from gpumatrix.verdict import proof
from gpumatrix.verdict.blame.failures import contradiction
from gpumatrix.verdict.ledger.outcome import AttemptOutcome


class Retries:
    """As in Maven Surefire, a test's first failure stands until a retry passes. The later ones are only kept."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._counts: Counter[str] = Counter()  # by test
        self._failed_again: set[tuple[int, str | None]] = set()  # attempts and tests
        self.flaky: set[str] = set()
        self.attempts_aside: set[int] = set()  # of a program whose tests cannot be chosen

    @property
    def count(self) -> int:
        return self._counts.total()

    def are_left_for(self, test: str) -> bool:
        is_expected = self._launch.waiver("xfail") or self._launch.expects_to_fail(test)
        return self._counts[test] < self._launch.retries and not is_expected

    def are_left_for_program(self, last: AttemptOutcome) -> bool:
        ran_nothing = proof.said_it_ran_nothing(last.history) or last.history.seen["forbid"]
        return bool(self._unexpected(last)) and not ran_nothing and self.are_left_for(self._launch.name)

    def use(self, tests: Iterable[str]) -> None:
        self._counts.update(tests)

    def passed(self, failed: Case, again: Case) -> Case:
        self.flaky.add(failed.name)
        return replace(again, flaky=True, message=failed.message)

    def failed_again(self, number: int, test: str) -> None:
        self._failed_again.add((number, test))

    def puts_aside(self, number: int, failure: Failure) -> bool:
        return (
            number in self.attempts_aside or failure.test in self.flaky or (number, failure.test) in self._failed_again
        )

    def makes_good(self, first: AttemptOutcome, again: AttemptOutcome) -> bool:
        """For a program that is retried as a whole: nothing has failed now, and what failed then has passed."""
        history = again.history
        if self._unexpected(again) or history.stopped or contradiction(history, excused=False):
            return False
        passed = {case.name for case in again.cases if case.outcome == "passed"}
        failed = {failure.test for failure in self._unexpected(first) if failure.test}
        return failed <= passed and not proof.said_it_ran_nothing(history)

    def _unexpected(self, account: AttemptOutcome) -> list[Failure]:
        return [failure for failure in account.failures if not self._launch.expects_to_fail(failure.test)]
