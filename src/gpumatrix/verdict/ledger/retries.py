"""Counts the retries of single tests in one try, and knows which failures they have put aside."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from gpumatrix.matrix import Launch
from gpumatrix.results import Case, Failure


class Retries:
    """The retries of single tests. As in Maven Surefire, a test's first failure stands until a retry passes."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._counts: Counter[str] = Counter()  # by test
        self._failed_again: set[tuple[int, str | None]] = set()  # attempts and tests
        self.flaky: set[str] = set()

    @property
    def count(self) -> int:
        return self._counts.total()

    def are_left_for(self, test: str) -> bool:
        is_expected = self._launch.waiver("xfail") or self._launch.expects_to_fail(test)
        return self._counts[test] < self._launch.retries and not is_expected

    def use(self, tests: Iterable[str]) -> None:
        self._counts.update(tests)

    def passed(self, failed: Case, again: Case) -> Case:
        self.flaky.add(failed.name)
        return replace(again, flaky=True, message=failed.message)

    def failed_again(self, number: int, test: str) -> None:
        self._failed_again.add((number, test))

    def supersedes(self, number: int, failure: Failure) -> bool:
        return failure.test in self.flaky or (number, failure.test) in self._failed_again
