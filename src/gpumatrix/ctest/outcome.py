"""Judges a test by its properties, as CTest does, but lets none of them hide a failure that it was not meant for."""

import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from gpumatrix.ctest import expressions
from gpumatrix.ctest.commands import Command
from gpumatrix.ctest.tests import Test
from gpumatrix.results import Failure, LaunchResult, Status
from gpumatrix.verdict import AttemptState
from gpumatrix.verdict.blame.deaths import with_log
from gpumatrix.verdict.blame.tool_findings import is_a_sanitizers

_FAULTS = {-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGFPE, -signal.SIGILL, -signal.SIGKILL}
_NOT_LOADED = re.compile(r"error while loading shared libraries|gpumatrix: cannot start|No such file or directory")
_TELLS_OF_FAILURE = re.compile(r"fail|error|fatal|abort|except|assert|crash|segm|signal", re.IGNORECASE)


@dataclass(frozen=True)
class Observed:
    """A test's first attempt, which is all that CTest would have seen."""

    test: Test
    command: Command
    history: AttemptState
    outputs: Mapping[int | None, str]  # by rank; None is the launcher's

    @cached_property
    def output(self) -> str:
        return "".join(self.outputs.values())

    @cached_property
    def statuses(self) -> dict[int, int]:
        """Of the ranks that ended by themselves."""
        ended = {number: rank.status for number, rank in enumerate(self.history.ranks) if rank.ended_by_itself}
        return {number: status for number, status in ended.items() if status is not None}

    @property
    def bad_statuses(self) -> set[int]:
        """The launcher's tells of MPI_Abort."""
        return (set(self.statuses.values()) - {0}) or {self.history.launcher_status or 0} - {0}

    @property
    def has_died(self) -> bool:
        """Of a signal, and CTest would have seen that."""
        return any(status < 0 for status in self.statuses.values()) and not self.command.hides_signals

    def search(self, patterns: Sequence[str]) -> re.Match[str] | None:
        return expressions.search(patterns, self.output)

    def ranks_matching(self, patterns: Sequence[str]) -> list[int]:
        own = {rank: text for rank, text in self.outputs.items() if rank is not None and text}
        return [rank for rank, text in own.items() if expressions.search(patterns, text)]


def judged(seen: Observed, result: LaunchResult) -> LaunchResult:
    """`result` is what the member's own framework has made of it."""
    if result.status == "cancelled":
        return result
    test = seen.test
    if (why := _why_skipped(seen)) and not _fails_beside_skip(seen, result.failures):
        has_passes = result.status == "passed" and seen.history.framework.streams
        return result if has_passes else _without_failures(result, "skipped", why)
    if _all_skipped(result):
        return _without_failures(result, "skipped", result.cases[0].message)
    if test.will_fail:
        return _inverted(seen, result)
    standing = [failure for failure in result.failures if not _is_excused(seen, failure)]
    is_explained = any(failure.cause in ("hang", "crash") for failure in standing)
    failures = [*standing, *(() if is_explained else _by_expressions(seen))]
    if not failures:
        return _without_failures(result, "passed") if result.failures else result
    return _failed(seen, result, failures)


def _why_skipped(seen: Observed) -> str | None:
    test = seen.test
    if test.skip_code in seen.bad_statuses or (test.skip_code == 0 and not seen.bad_statuses):
        return f"ended with its SKIP_RETURN_CODE, {test.skip_code}"
    if found := seen.search(test.skip_expressions):
        return f"its SKIP_REGULAR_EXPRESSION matches: {expressions.line_of(found)}"
    return None


def _fails_beside_skip(seen: Observed, failures: list[Failure]) -> bool:
    """Whether it has a failure that the skip does not explain, such as another rank's."""
    if any(failure.cause not in ("exit", "nothing-ran") for failure in failures):
        return True
    skipping = seen.ranks_matching(seen.test.skip_expressions)
    fine = {0, seen.test.skip_code, *(seen.statuses.get(rank) for rank in skipping)}
    has_witness = seen.test.skip_code in seen.bad_statuses or any(rank in seen.statuses for rank in skipping)
    return has_witness and not fine.issuperset(seen.statuses.values())


def _all_skipped(result: LaunchResult) -> bool:
    """CTest passes such a test. Here it is no failure either, but no proof that anything ran."""
    only_skips = bool(result.cases) and all(case.outcome == "skipped" for case in result.cases)
    return only_skips and all(failure.cause == "nothing-ran" for failure in result.failures)


def _is_fatal(seen: Observed, failure: Failure) -> bool:
    """No property excuses it."""
    if failure.cause in ("hang", "transport") or (is_a_sanitizers(failure) and seen.history.launch.sanitize):
        return True
    return seen.has_died or (failure.exit_status in (126, 127) and _NOT_LOADED.search(failure.log_tail) is not None)


def _inverted(seen: Observed, result: LaunchResult) -> LaunchResult:
    if fatal := [failure for failure in result.failures if _is_fatal(seen, failure)]:
        return _failed(seen, result, fatal)
    if _by_expressions(seen) or (seen.bad_statuses and not seen.test.pass_expressions):
        return _without_failures(result, "passed")
    return _failed(seen, result, [_own_failure(seen, "passed, although it has WILL_FAIL")])


def _is_excused(seen: Observed, failure: Failure) -> bool:
    """A pass expression stands in for the exit status."""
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


def _pass_match(seen: Observed) -> re.Match[str] | None:
    """Under CTest any rank's output may come first or last, which matters to ^ and $."""
    texts = [seen.output, *filter(None, seen.outputs.values())]
    return next(filter(None, (expressions.search(seen.test.pass_expressions, text) for text in texts)), None)


def _by_expressions(seen: Observed) -> list[Failure]:
    test = seen.test
    if found := seen.search(test.fail_expressions):
        message = f"printed what its FAIL_REGULAR_EXPRESSION forbids: {expressions.line_of(found)}"
        ranks = seen.ranks_matching(test.fail_expressions)
        return [_own_failure(seen, message, ranks[0] if ranks and seen.command.ranks else None)]
    if test.pass_expressions and not _pass_match(seen):
        wanted = " or ".join(map(repr, test.pass_expressions))
        return [_own_failure(seen, f"nothing that it printed matches its PASS_REGULAR_EXPRESSION, {wanted}")]
    return []


def _own_failure(seen: Observed, message: str, rank: int | None = None) -> Failure:
    failure = Failure("assertion", message, rank, file=seen.test.file, line=seen.test.line)
    return with_log(seen.history, failure, [rank or 0, None])


def _without_failures(result: LaunchResult, status: Status, reason: str | None = None) -> LaunchResult:
    """Its cases go with them, unless they are all skips."""
    cases = result.cases if all(case.outcome == "skipped" for case in result.cases) else []
    return replace(result, status=status, reason=reason, failures=[], stacks=[], cases=cases)


def _failed(seen: Observed, result: LaunchResult, failures: list[Failure]) -> LaunchResult:
    notes = ["CTest would not have called it failed"] if _ctest_accepts(seen) else []
    return replace(result, status="failed", failures=failures, notes=result.notes + notes)


def _ctest_accepts(seen: Observed) -> bool:
    if seen.has_died or seen.history.stop_reason not in (None, "died") or seen.history.launch.sanitize:
        return False
    succeeds = not _by_expressions(seen) and bool(seen.test.pass_expressions or not seen.bad_statuses)
    return _why_skipped(seen) is not None or succeeds != seen.test.will_fail
