"""Keeps the result that counts for each test of one try."""

from gpumatrix.results import Case


class CaseResults:
    def __init__(self) -> None:
        self.cases: dict[str, Case] = {}  # by name
        self.settled: set[str] = set()  # the tests whose result only a retry or a confirmation can change
        self._attempts: dict[str, int] = {}  # the number of the one that gave each its result

    def has_failed(self, test: str) -> bool:
        return test in self.cases and self.cases[test].outcome == "failed"

    def is_from(self, test: str, attempt: int) -> bool:
        return self._attempts.get(test) == attempt

    def take(self, case: Case, attempt: int, is_settled: bool) -> None:
        """Takes a first result. A failure that is not settled stands until fresh ranks have passed the test."""
        if case.name in self.settled:
            return
        if is_settled:
            self.settled.add(case.name)
        if self.has_failed(case.name) and case.outcome != "failed":
            is_made_good = case.outcome == "xfailed" or case.makes_good(self.cases[case.name].failed_ranks)
            if not (is_settled and is_made_good):
                return
        self.cases[case.name], self._attempts[case.name] = case, attempt

    def replace(self, case: Case, attempt: int | None = None) -> None:
        """Settles a test anew. Without a number, the result stays with the attempt that gave the old one."""
        self.cases[case.name] = case
        self._attempts[case.name] = attempt or self._attempts[case.name]
        self.settled.add(case.name)
