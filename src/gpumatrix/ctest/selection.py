"""Chooses among CTest's tests, adds the fixtures that those need, and says in which order they may start."""

from collections.abc import Collection, Iterable, Sequence

from gpumatrix.ctest import expressions
from gpumatrix.ctest.tests import SEPARATOR, CtestTest, within
from gpumatrix.frameworks import globs

_LABEL = "label:"

Chosen = dict[CtestTest, tuple[str, ...]]  # with the filters for its cases


def choose(tests: Sequence[CtestTest], filters: str | None) -> Chosen:
    """Returns the tests that meet every line of `filters`."""
    chosen: Chosen = {test: () for test in tests if not test.belongs_to_launch}
    for line in (filters or "").splitlines():
        selected = _selected(tests, line)
        chosen = {test: (*cases, *selected[test]) for test, cases in chosen.items() if test in selected}
    return chosen


def _selected(tests: Sequence[CtestTest], text: str) -> Chosen:
    if text.startswith(_LABEL):
        wanted = text.removeprefix(_LABEL)
        return {test: () for test in tests if any(_selects(wanted, label) for label in test.labels)}
    if SEPARATOR in text and (named := [test for test in tests if test.name == text]):  # as in a `rerun:` line
        return dict.fromkeys(named, ())
    selected: Chosen = {}
    for test in tests:
        if _selects(text, test.name):
            selected[test] = ()
        elif (case := within(text, test)) is not None:
            selected[test] = (case,)
    return selected


def _selects(text: str, name: str) -> bool:
    """Matches a name as `ctest -R` would, or as a glob, which is also how a name from a report is taken literally."""
    return globs.matches(text, name) or expressions.search([text], name) is not None


def with_fixtures(tests: Sequence[CtestTest], chosen: Chosen) -> Chosen:
    """Adds the fixtures that the chosen tests need and what belongs to the launch, and keeps the order of `tests`."""
    chosen = chosen | {test: () for test in tests if test.belongs_to_launch}
    fixtures: set[str] = set()
    while new := {fixture for test in chosen for fixture in test.requires} - fixtures:
        fixtures |= new
        chosen |= {test: () for test in tests if (test.sets_up | test.cleans_up) & new}
    return {test: chosen[test] for test in tests if test in chosen}


def in_order(tests: Collection[CtestTest]) -> list[CtestTest]:
    """Orders tests as CTest runs them one at a time: the costliest first, and each after those that it depends on."""
    by_name = {test.name: test for test in tests}
    ordered: list[CtestTest] = []
    seen: set[CtestTest] = set()
    by_cost = sorted(tests, key=lambda test: -test.cost)
    pending = [(test, False) for test in reversed(by_cost)]
    while pending:
        test, is_due = pending.pop()
        if is_due:
            ordered.append(test)
        elif test not in seen:
            seen.add(test)
            pending.append((test, True))
            pending += [(by_name[name], False) for name in reversed(test.after) if name in by_name]
    return ordered


def next_to_start(waiting: Iterable[CtestTest], running: Collection[CtestTest]) -> CtestTest | None:
    """Returns the first waiting test that may start beside the running ones."""
    if any(test.is_serial for test in running):
        return None
    ahead = {test.name for test in running}
    locked = {lock for test in running for lock in test.locks}
    for test in waiting:
        if ahead.isdisjoint(test.after) and locked.isdisjoint(test.locks) and not (test.is_serial and running):
            return test
        ahead.add(test.name)
    return None
