"""Keeps count of a launch's retries, and knows which failures they have put aside."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from gpumatrix.matrix import Launch
from gpumatrix.results import Case, Failure
from gpumatrix.verdict.blame.failures import contradiction
from gpumatrix.verdict.ledger.outcome import AttemptOutcome


class Retries:
    """The retries of one part. As in Maven Surefire, a test's first failure stands until a retry passes."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._counts: Counter[str] = Counter()  # by test
        self._failed_again: set[tuple[int, str | None]] = set()  # attempts and tests
        self.flaky: set[str] = set()
        self.superseded: set[int] = set()  # of a program whose tests cannot be chosen

    @property
    def count(self) -> int:
        return self._counts.total()

    def are_left_for(self, test: str) -> bool:
        is_expected = self._launch.waiver("xfail") or self._launch.expects_to_fail(test)
        return self._counts[test] < self._launch.retries and not is_expected

    def are_left_for_program(self, failures: list[Failure], last: AttemptOutcome) -> bool:
        """Says whether a part that is retried as a whole gets another try for these failures."""
        is_hopeless = last.state.said_it_ran_nothing or last.state.seen["forbid"] or not last.may_be_retried
        return bool(self._unexpected(failures)) and not is_hopeless and self.are_left_for(self._launch.name)

    def use(self, tests: Iterable[str]) -> None:
        self._counts.update(tests)

    def passed(self, failed: Case, again: Case) -> Case:
        self.flaky.add(failed.name)
        return replace(again, flaky=True, message=failed.message)

    def failed_again(self, number: int, test: str) -> None:
        self._failed_again.add((number, test))

    def supersedes(self, number: int, failure: Failure) -> bool:
        return number in self.superseded or failure.test in self.flaky or (number, failure.test) in self._failed_again

    def is_clean_retry(self, earlier: Iterable[AttemptOutcome], again: AttemptOutcome) -> bool:
        """Says whether a retry of a whole part has had no failure, and has passed every test that had failed."""
        state = again.state
        if self._unexpected(again.failures) or again.skip_reason is not None:
            return False
        if again.is_overruled:
            return True
        if state.stopped or state.said_it_ran_nothing or contradiction(state, excused=bool(again.failures)):
            return False
        passed = {case.name for case in again.cases if case.outcome == "passed"}
        failed = {failure.test for each in earlier for failure in self._unexpected(each.failures) if failure.test}
        set_ups = {case.name for each in earlier for case in each.cases if not case.ranks and state.framework.streams}
        return failed - set_ups <= passed

    def _unexpected(self, failures: list[Failure]) -> list[Failure]:
        return [failure for failure in failures if not self._launch.expects_to_fail(failure.test)]
