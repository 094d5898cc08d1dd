"""Says what a red launch's tests owe, and which of those debts a later run has neither paid nor failed anew."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from gpumatrix.frameworks import FRAMEWORKS
from gpumatrix.matrix.sessions import Debt
from gpumatrix.results.record import Case, LaunchResult
from gpumatrix.supervisor.events import TEAR_DOWN


def debts_of(red: LaunchResult) -> dict[str, Debt]:
    """Returns the debts by test. The tests behind a shared step owe for it: it has a case only when it fails."""
    debts = _of_shared_steps(red)
    ranks = {case.name: case.failed_ranks for case in red.cases if case.outcome == "failed"}
    for failure in red.retried or ():
        if failure.test in ranks and failure.rank is not None:
            ranks[failure.test].add(failure.rank)
    # A module that cannot be imported is a case too, and so is much else in a command's JUnit file.
    are_followed = red.kind in FRAMEWORKS and FRAMEWORKS[red.kind].streams
    tests = {case.name for case in red.cases if case.ranks and are_followed}
    tests -= {failure.test for failure in red.failures if failure.shared}
    by_function = _by_function(red.cases)
    for name, failed in ranks.items():
        debts[name] = Debt(frozenset(failed), namesakes=by_function[_function_of(name)] if name in tests else None)
    return debts


def _of_shared_steps(red: LaunchResult) -> dict[str, Debt]:
    debts: dict[str, Debt] = {}
    for step, kind in {each.test: each.shared for each in red.failures if each.shared and each.test}.items():
        if kind == TEAR_DOWN:  # any test that ran may be what makes it fail
            passed = (case for case in red.cases if case.outcome == "passed")
            debts |= {case.name: Debt(frozenset(case.ranks.get("passed", ())), step) for case in passed}
        elif suite := step.rpartition(".")[0]:
            # The suite's tests were skipped or left out for this step, and one pass shows it mended.
            behind = frozenset(
                case.name for case in red.cases if case.name.startswith(f"{suite}.") and case.name != step
            )
            debts = dict.fromkeys(behind, Debt(frozenset(), step, behind)) | debts
    return debts


def unpaid(debts: Mapping[str, Debt], cases: Sequence[Case], is_same_code: bool) -> dict[str, Case | None]:
    """Returns each test that still owes, with the case that skips it, or with None if it is gone on the same code."""
    if not debts:
        return {}
    by_name, by_function, present = {case.name: case for case in cases}, _by_function(cases), names_and_holders(cases)
    ran = {case.name for case in cases if case.outcome != "skipped"}
    owed: dict[str, Case | None] = {}
    for test, debt in debts.items():
        case = next((by_name[name] for name in (test, *_holders_of(test)) if name in by_name), None)
        if case and case.outcome in ("passed", "skipped") and not case.makes_good(set(debt.ranks)):
            owed |= {test: case} if ran.isdisjoint(debt.alternatives) else {}
        elif not case and is_same_code and debt.namesakes is not None and test not in present:
            has_new_name = by_function[_function_of(test)] - debt.namesakes  # as where a parameter's id is a time
            owed |= {} if has_new_name else {test: None}
    return owed


def names_and_holders(cases: Sequence[Case]) -> set[str]:
    return {name for case in cases for name in (case.name, *_holders_of(case.name))}


def _holders_of(test: str) -> list[str]:
    """Returns the names under which the test's file, module, class or program may have a case."""
    return [test[:place] for place, character in enumerate(test) if character in ".:"]


def _function_of(test: str) -> str:
    return test.partition("[")[0]


def _by_function(cases: Sequence[Case]) -> dict[str, frozenset[str]]:
    names = defaultdict(set)
    for case in cases:
        names[_function_of(case.name)].add(case.name)
    return defaultdict(frozenset, {function: frozenset(each) for function, each in names.items()})
