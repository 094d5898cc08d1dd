"""Applies a test's properties to an attempt, as CTest does, but lets none hide a failure that it was not meant for."""

import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from gpumatrix.ctest import expressions
from gpumatrix.ctest.commands import TestCommand
from gpumatrix.ctest.tests import CtestTest
from gpumatrix.results import Case, Failure
from gpumatrix.verdict import proof
from gpumatrix.verdict.attempt.state import AttemptState
from gpumatrix.verdict.blame.deaths import with_log
from gpumatrix.verdict.blame.failures import contradiction
from gpumatrix.verdict.blame.tool_findings import is_from_sanitizer
from gpumatrix.verdict.ledger.outcome import AttemptOutcome
from gpumatrix.verdict.waivers import waived_cases

_FAULTS = {-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGFPE, -signal.SIGILL, -signal.SIGKILL}
_NOT_LOADED = re.compile(r"error while loading shared libraries|gpumatrix: cannot start|No such file or directory")
_TELLS_OF_FAILURE = re.compile(r"fail|error|fatal|abort|except|assert|crash|segm|signal", re.IGNORECASE)


@dataclass(frozen=True)
class ObservedRun:
    """All that CTest would have seen of one start of a test."""

    test: CtestTest
    command: TestCommand
    state: AttemptState
    outputs: Mapping[int | None, str]  # by rank; None is the launcher's

    @cached_property
    def output(self) -> str:
        return "".join(self.outputs.values())

    @property
    def statuses(self) -> dict[int, int]:
        return self.state.exit_statuses

    @property
    def bad_statuses(self) -> set[int]:
        """The ranks' statuses other than 0, or else the launcher's, which tells of MPI_Abort."""
        return (set(self.statuses.values()) - {0}) or {self.state.launcher_status or 0} - {0}

    @property
    def has_died(self) -> bool:
        """Whether a rank has died of a signal that CTest would have seen."""
        return any(status < 0 for status in self.statuses.values()) and not self.command.hides_signals

    def search(self, patterns: Sequence[str]) -> re.Match[str] | None:
        return expressions.search(patterns, self.output)

    def ranks_matching(self, patterns: Sequence[str]) -> list[int]:
        own = {rank: text for rank, text in self.outputs.items() if rank is not None and text}
        return [rank for rank, text in own.items() if expressions.search(patterns, text)]


def review(seen: ObservedRun, outcome: AttemptOutcome) -> AttemptOutcome:
    """Returns the outcome that the test's properties make of the one that its own framework gives."""
    cases = [*outcome.cases, *waived_cases(seen.state.launch)]
    found = _failures_of_program(outcome, cases)
    outcome = replace(outcome, failures=found)
    only_skips = bool(cases) and all(case.outcome == "skipped" for case in cases)
    if (why := _why_skipped(seen)) and not _fails_beside_skip(seen, found):
        has_passes = not found and proof.any_ran(cases)
        return outcome if has_passes else _overruled(outcome, skip_reason=why)
    if only_skips and not found:  # CTest passes it. Here it is no failure either, but no proof that anything ran.
        return _overruled(outcome, skip_reason=cases[0].message)
    if seen.test.will_fail:
        return _inverted(seen, outcome)
    kept = [failure for failure in found if not _is_excused(seen, failure)]
    is_explained = any(failure.cause in ("hang", "crash") for failure in kept)
    if failures := [*kept, *(() if is_explained else _by_expressions(seen))]:
        return _failed(seen, outcome, failures)
    return _overruled(outcome) if found else outcome


def _failures_of_program(outcome: AttemptOutcome, cases: list[Case]) -> list[Failure]:
    """Returns the attempt's failures, or else the one that shows only once all its witnesses are compared."""
    state, found = outcome.state, outcome.failures
    if not found and (odd := contradiction(state, excused=False)):
        found = [odd]
    hidden = proof.hidden_failure(state, found, cases) or (None if found else proof.no_case_ran(state, cases))
    return [hidden] if hidden else found


def _why_skipped(seen: ObservedRun) -> str | None:
    test = seen.test
    if test.skip_code in seen.bad_statuses or (test.skip_code == 0 and not seen.bad_statuses):
        return f"ended with its SKIP_RETURN_CODE, {test.skip_code}"
    if found := seen.search(test.skip_expressions):
        return f"its SKIP_REGULAR_EXPRESSION matches: {expressions.line_of(found)}"
    return None


def _fails_beside_skip(seen: ObservedRun, failures: list[Failure]) -> bool:
    """Says whether the test has a failure that its skip does not explain, such as another rank's."""
    if any(failure.cause not in ("exit", "nothing-ran") for failure in failures):
        return True
    skipping = seen.ranks_matching(seen.test.skip_expressions)
    fine = {0, seen.test.skip_code, *(seen.statuses.get(rank) for rank in skipping)}
    has_witness = seen.test.skip_code in seen.bad_statuses or any(rank in seen.statuses for rank in skipping)
    return has_witness and not fine.issuperset(seen.statuses.values())


def _is_fatal(seen: ObservedRun, failure: Failure) -> bool:
    """Says whether the failure is one that no property excuses."""
    if failure.cause in ("hang", "transport") or (is_from_sanitizer(failure) and seen.state.launch.sanitize):
        return True
    tails = "\n".join(log["tail"] for log in seen.state.logs.values())
    return seen.has_died or (failure.exit_status in (126, 127) and _NOT_LOADED.search(tails) is not None)


def _inverted(seen: ObservedRun, outcome: AttemptOutcome) -> AttemptOutcome:
    if fatal := [failure for failure in outcome.failures if _is_fatal(seen, failure)]:
        return _failed(seen, outcome, fatal)
    if _by_expressions(seen) or (seen.bad_statuses and not seen.test.pass_expressions):
        return _overruled(outcome)
    return _failed(seen, outcome, [_own_failure(seen, "passed, although it has WILL_FAIL")])


def _is_excused(seen: ObservedRun, failure: Failure) -> bool:
    """Says whether a pass expression excuses the failure. It stands in for the exit status."""
    patterns = seen.test.pass_expressions
    found = _pass_match(seen)
    if not found or _is_fatal(seen, failure) or failure.cause == "nothing-ran":
        return False
    expects_failure = _TELLS_OF_FAILURE.search(found[0]) is not None
    if failure.cause == "assertion" or failure.exit_status in _FAULTS:
        return expects_failure and not re.search(r"pass|\b(0|no) (\w+ )?(fail|error)", found[0], re.IGNORECASE)
    matching = seen.ranks_matching(patterns)
    speaks_for_others = any(seen.statuses.get(rank) == 0 for rank in matching) and failure.rank not in matching
    return expects_failure or not speaks_for_others


def _pass_match(seen: ObservedRun) -> re.Match[str] | None:
    """Returns a match of a pass expression. Under CTest any rank may print first or last, which matters to ^ and $."""
    texts = [seen.output, *filter(None, seen.outputs.values())]
    return next(filter(None, (expressions.search(seen.test.pass_expressions, text) for text in texts)), None)


def _by_expressions(seen: ObservedRun) -> list[Failure]:
    test = seen.test
    if found := seen.search(test.fail_expressions):
        message = f"printed what its FAIL_REGULAR_EXPRESSION forbids: {expressions.line_of(found)}"
        ranks = seen.ranks_matching(test.fail_expressions)
        return [_own_failure(seen, message, ranks[0] if ranks and seen.command.ranks else None)]
    if test.pass_expressions and not _pass_match(seen):
        wanted = " or ".join(map(repr, test.pass_expressions))
        return [_own_failure(seen, f"nothing that it printed matches its PASS_REGULAR_EXPRESSION, {wanted}")]
    return []


def _own_failure(seen: ObservedRun, message: str, rank: int | None = None) -> Failure:
    failure = Failure("assertion", message, rank, file=seen.test.file, line=seen.test.line)
    return with_log(seen.state, failure, [rank or 0, None])


def _overruled(outcome: AttemptOutcome, skip_reason: str | None = None) -> AttemptOutcome:
    """Excuses all failures of the attempt. Its cases go with them, unless they are all skips."""
    cases = outcome.cases if all(case.outcome == "skipped" for case in outcome.cases) else []
    return AttemptOutcome(
        outcome.state, [], cases, set(), set(), [], excused=outcome.failures, is_overruled=True, skip_reason=skip_reason
    )


def _failed(seen: ObservedRun, outcome: AttemptOutcome, failures: list[Failure]) -> AttemptOutcome:
    is_expected = all(seen.state.launch.expects_to_fail(failure.test) for failure in failures)
    notes = ["CTest would not have called it failed"] if _ctest_accepts(seen) and not is_expected else []
    return replace(outcome, failures=failures, notes=notes)


def _ctest_accepts(seen: ObservedRun) -> bool:
    if seen.has_died or seen.state.stop_reason not in (None, "died") or seen.state.launch.sanitize:
        return False
    succeeds = not _by_expressions(seen) and bool(seen.test.pass_expressions or not seen.bad_statuses)
    return _why_skipped(seen) is not None or succeeds != seen.test.will_fail
