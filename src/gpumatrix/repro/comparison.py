"""Compares the attempts with the record, and words the answer. It touches nothing."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpumatrix.errors import ExitCode
from gpumatrix.reports.terminal.summary import StyledLine
from gpumatrix.reports.wording import headline, outcome
from gpumatrix.repro.targets import Target
from gpumatrix.results import FailedStep, Failure, LaunchResult, Record
from gpumatrix.results.runs.owed import debts_of, unpaid

REPRODUCED, DIFFERENT, UNTESTED, PASSED = "reproduced", "failed differently", "could not be repeated", "not reproduced"
_STYLES = {REPRODUCED: "bold red", DIFFERENT: "bold red", UNTESTED: "bold yellow", PASSED: "bold green"}  # by weight
CANNOT_TEST = 125  # `git bisect run` skips such a commit


@dataclass(frozen=True)
class Comparison:
    """What one repetition showed about one launch, or about the build."""

    label: str
    answer: str
    detail: str
    exit_code: int


def compare(target: Target, now: Record, here: bool) -> Iterator[Comparison]:
    recorded, results = target.record, {launch.name: launch for launch in now.launches}
    if target.step_failed:
        yield _compare_steps(recorded, now, here)
    if target.build_only:
        return
    still_fails = target.step_failed and now.error
    for launch in target.launches:
        # A launch that had only waited for the failed step is not compared while that step still fails.
        if launch.status == "failed" or not still_fails:
            yield _compare_launch(f"{recorded.session}/{launch.name}", launch, results[launch.name], now)


def in_doubt(comparison: Comparison, why: str) -> Comparison:
    """Takes a pass back, since it says nothing where the run differed from the recorded one."""
    if comparison.answer != PASSED:
        return comparison
    return Comparison(comparison.label, UNTESTED, f"it passed, but {why}", ExitCode.ENVIRONMENT)


def _compare_steps(recorded: Record, now: Record, here: bool) -> Comparison:
    label, detail = f"{recorded.session} before its launches", _first_line(now.error or "")
    if not now.error:
        return Comparison(label, PASSED, "every step succeeded", ExitCode.PASSED)
    if now.exit_code != ExitCode.BUILD:
        return Comparison(label, UNTESTED, detail, now.exit_code)
    if now.failed_step and recorded.failed_step and _gist(now.failed_step) == _gist(recorded.failed_step):
        return Comparison(label, REPRODUCED, detail, ExitCode.FAILED)
    if here:
        return Comparison(label, UNTESTED, detail, ExitCode.BUILD)
    return Comparison(label, DIFFERENT, detail, ExitCode.FAILED)


def _first_line(text: str) -> str:
    return text.partition("\n")[0].removesuffix(":")


def _gist(step: FailedStep) -> list[str]:
    """Returns a step's texts without the folders and numbers that differ between machines."""
    return [re.sub(r"/.*/|\S*/|\d+", "", text[:500]) for text in (step.summary, step.complaint)]


def _compare_launch(label: str, recorded: LaunchResult, launch: LaunchResult, now: Record) -> Comparison:
    untested = _not_passed(recorded, launch)
    if untested and launch.cause == "nothing-ran":  # as when the recorded filter names a test that this tree lacks
        return Comparison(label, UNTESTED, untested, ExitCode.ENVIRONMENT)
    if launch.status == "failed":
        return _compare_failures(label, recorded, launch)
    if launch.status == "passed":
        if untested:
            return Comparison(label, UNTESTED, f"the launch passed, but {untested}", ExitCode.ENVIRONMENT)
        return Comparison(label, PASSED, outcome(launch) or "passed", ExitCode.PASSED)
    if launch.status == "skipped":
        return Comparison(label, UNTESTED, outcome(launch), ExitCode.ENVIRONMENT)
    return Comparison(label, UNTESTED, _first_line(now.error or outcome(launch)), now.exit_code)


def _compare_failures(label: str, recorded: LaunchResult, launch: LaunchResult) -> Comparison:
    failures = recorded.failures or recorded.retried  # a flaky launch has only those
    if failures and any(_is_same(failures[0], each) for each in launch.failures):
        return Comparison(label, REPRODUCED, outcome(launch), ExitCode.FAILED)
    before = _describe(failures[0]) if failures else recorded.status
    return Comparison(label, DIFFERENT, f"{_describe(launch.failures[0])}; recorded: {before}", ExitCode.FAILED)


def _describe(failure: Failure) -> str:
    return f"{headline(failure)} ({' '.join(failure.message.split())[:100]})"


def _is_same(before: Failure, now: Failure) -> bool:
    """Compares two failures, leaving the rank aside: which rank fails first is often a race."""
    # The first release gave no name to a failure in the set-up of a suite.
    if before.cause != now.cause or (before.test != now.test and (before.test or before.cause != "assertion")):
        return False
    if before.cause == "assertion":  # a message may hold addresses, and an edit moves lines
        return before.line == now.line or _first_line(before.message) == _first_line(now.message)
    return before.exit_status == now.exit_status


def _not_passed(recorded: LaunchResult, launch: LaunchResult) -> str | None:
    """Names a test that failed then and did not pass now. Cases without ranks stand for errors outside any test."""
    outcomes = {case.name: case.outcome for case in launch.cases}
    owed = unpaid(debts_of(recorded), launch.cases, is_same_code=True)
    for case in recorded.cases:
        if case.outcome != "failed" or not (case.ranks and case.name):
            continue
        if case.name not in outcomes and case.name in owed:
            return f"{case.name} is not among its cases"
        if outcomes.get(case.name, "passed") != "passed":
            return f"{case.name} was {outcomes[case.name]}"
    return None


def _weightiest(comparisons: Sequence[Comparison]) -> Comparison:
    return min(comparisons, key=lambda each: (list(_STYLES).index(each.answer), each.exit_code))


def conclude(comparisons: Sequence[Comparison], here: bool) -> tuple[list[StyledLine], int]:
    """Returns the lines to print, one for each launch and then the answer, and the exit code."""
    by_label = defaultdict(list)
    for comparison in comparisons:
        by_label[comparison.label].append(comparison)
    lines = [("", "")]
    for label, attempts in by_label.items():
        first = _weightiest(attempts)
        lines.append((f"{label}: {first.answer}: {first.detail}{_rate(attempts)}", ""))
    overall = _weightiest(comparisons)
    exit_code = CANNOT_TEST if here and overall.answer == UNTESTED else overall.exit_code
    return [*lines, (overall.answer, _STYLES[overall.answer])], int(exit_code)


def _rate(attempts: Sequence[Comparison]) -> str:
    counts = Counter(each.answer for each in attempts)
    failed, runs = counts[REPRODUCED] + counts[DIFFERENT], len(attempts) - counts[UNTESTED]
    if len(attempts) == 1 or not runs:
        return ""
    differently = f", {counts[DIFFERENT]} of them differently" if counts[DIFFERENT] else ""
    return f"; failed {failed} of {runs} runs ({failed / runs:.0%}){differently}"
