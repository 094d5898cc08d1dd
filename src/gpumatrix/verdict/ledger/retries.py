"""Counts the retries of single tests in one try, and knows which failures they have put aside."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from gpumatrix.matrix import Launch
from gpumatrix.results import Case, Failure
from gpumatrix.verdict.excuses import is_retryable


class Retries:
    """The retries of single tests. As in Maven Surefire, a test's first failure stands until a retry passes."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._counts: Counter[str] = Counter()  # by test
        self._failed_ranks: dict[str, set[int]] = defaultdict(set)  # by test, over all its turns
        self._failed_again: set[tuple[int, str | None]] = set()  # attempts and tests
        self.flaky: dict[str | None, int] = {}  # the attempt that has made good each test's failures

    def used_by(self, tests: Iterable[str]) -> int:
        return sum(self._counts[test] for test in tests)

    def are_left_for(self, test: str) -> bool:
        is_expected = self._launch.waiver("xfail") or self._launch.waiver_for(test)
        return self._counts[test] < self._launch.retries and not is_expected

    def use(self, tests: Iterable[str]) -> None:
        self._counts.update(tests)

    def judge(self, failed: Case, again: Case, number: int) -> Case:
        """Returns a failed test's case after its retry, which was the attempt with that number."""
        self.use([failed.name])
        failed_ranks = self._failed_ranks[failed.name]
        failed_ranks |= failed.failed_ranks | again.failed_ranks
        if again.makes_good(failed_ranks):
            self.flaky[failed.name] = number
            return replace(again, flaky=True, message=failed.message)
        self._failed_again.add((number, failed.name))
        return failed

    def supersedes(self, number: int, failure: Failure) -> bool:
        is_made_good = number < self.flaky.get(failure.test, 0)
        return is_retryable(failure) and (is_made_good or (number, failure.test) in self._failed_again)
