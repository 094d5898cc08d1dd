"""Says which of a launch's failed tests a later run has not made good, although it has not failed them either."""

from collections.abc import Mapping, Sequence

from gpumatrix.results.record import Case, LaunchResult


def failed_ranks(red: LaunchResult) -> dict[str, set[int]]:
    """Returns, for each failed test, the ranks that failed it in any of its turns.

    A set-up or a tear-down is no test: it has a case only when it fails.
    """
    ranks = {case.name: case.failed_ranks for case in red.cases if case.outcome == "failed" and case.ranks}
    for failure in red.retried or ():
        if failure.test in ranks and failure.rank is not None:
            ranks[failure.test].add(failure.rank)
    return ranks


def not_made_good(failed: Mapping[str, set[int]], cases: Sequence[Case], must_exist: bool) -> dict[str, Case | None]:
    """Returns each such test with the case that skips it, or with None if it is gone although it `must_exist`."""
    by_name = {case.name: case for case in cases}
    holders = {holder for name in by_name for holder in _holders_of(name)} if failed else set()
    owed: dict[str, Case | None] = {}
    for test, ranks in failed.items():
        case = next((by_name[name] for name in (test, *_holders_of(test)) if name in by_name), None)
        if case is None and must_exist and test not in holders:  # a module is a case only while it cannot be imported
            owed[test] = None
        elif case and case.outcome in ("passed", "skipped") and not case.makes_good(ranks):
            owed[test] = case
    return owed


def _holders_of(test: str) -> list[str]:
    """Returns the names under which the test's file, module, class or program may have a case."""
    return [test[:place] for place, character in enumerate(test) if character in ".:"]
