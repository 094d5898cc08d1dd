"""Compares the attempts with the record, and words the answer. It touches nothing."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpumatrix.errors import ExitCode
from gpumatrix.reports.summary import Line
from gpumatrix.reports.wording import headline, outcome
from gpumatrix.repro.targets import Target
from gpumatrix.results import FailedStep, Failure, LaunchResult, Record

REPRODUCED, DIFFERENT, UNTESTED, PASSED = "reproduced", "failed differently", "could not be repeated", "not reproduced"
_STYLES = {REPRODUCED: "bold red", DIFFERENT: "bold red", UNTESTED: "bold yellow", PASSED: "bold green"}  # by weight
CANNOT_TEST = 125  # `git bisect run` skips such a commit


@dataclass(frozen=True)
class Finding:
    """What one attempt showed about one launch, or about the build."""

    label: str
    answer: str
    detail: str
    exit_code: int


def compare(target: Target, now: Record, here: bool) -> Iterator[Finding]:
    recorded, results = target.record, {launch.name: launch for launch in now.launches}
    if target.step_failed:
        yield _compare_steps(recorded, now, here)
    if target.build_only:
        return
    still_fails = target.step_failed and now.error
    for launch in target.launches:
        # A launch that had only waited for the failed step is no finding while that step still fails.
        if launch.status == "failed" or not still_fails:
            yield _compare_launch(f"{recorded.session}/{launch.name}", launch, results[launch.name], now)


def in_doubt(finding: Finding, why: str) -> Finding:
    """A pass says nothing where the run differed from the recorded one."""
    if finding.answer != PASSED:
        return finding
    return Finding(finding.label, UNTESTED, f"it passed, but {why}", ExitCode.ENVIRONMENT)


def _compare_steps(recorded: Record, now: Record, here: bool) -> Finding:
    label, detail = f"{recorded.session} before its launches", _first_line(now.error or "")
    if not now.error:
        return Finding(label, PASSED, "every step succeeded", ExitCode.PASSED)
    if now.exit_code != ExitCode.BUILD:
        return Finding(label, UNTESTED, detail, now.exit_code)
    if now.failed_step and recorded.failed_step and _gist(now.failed_step) == _gist(recorded.failed_step):
        return Finding(label, REPRODUCED, detail, ExitCode.FAILED)
    if here:
        return Finding(label, UNTESTED, detail, ExitCode.BUILD)
    return Finding(label, DIFFERENT, detail, ExitCode.FAILED)


def _first_line(text: str) -> str:
    return text.partition("\n")[0].removesuffix(":")


def _gist(step: FailedStep) -> list[str]:
    """Without the folders and numbers that differ between machines."""
    return [re.sub(r"/.*/|\S*/|\d+", "", text[:500]) for text in (step.summary, step.complaint)]


def _compare_launch(label: str, recorded: LaunchResult, launch: LaunchResult, now: Record) -> Finding:
    untested = _not_passed(recorded, launch)
    if untested and launch.cause == "nothing-ran":  # as when the recorded filter names a test that this tree lacks
        return Finding(label, UNTESTED, untested, ExitCode.ENVIRONMENT)
    if launch.status == "failed":
        return _compare_failures(label, recorded, launch)
    if launch.status == "passed":
        if untested:
            return Finding(label, UNTESTED, f"the launch passed, but {untested}", ExitCode.ENVIRONMENT)
        return Finding(label, PASSED, outcome(launch) or "passed", ExitCode.PASSED)
    if launch.status == "skipped":
        return Finding(label, UNTESTED, outcome(launch), ExitCode.ENVIRONMENT)
    return Finding(label, UNTESTED, _first_line(now.error or outcome(launch)), now.exit_code)


def _compare_failures(label: str, recorded: LaunchResult, launch: LaunchResult) -> Finding:
    failures = recorded.failures or recorded.retried  # a flaky launch has only those
    if failures and any(_is_same(failures[0], each) for each in launch.failures):
        return Finding(label, REPRODUCED, outcome(launch), ExitCode.FAILED)
    before = _describe(failures[0]) if failures else recorded.status
    return Finding(label, DIFFERENT, f"{_describe(launch.failures[0])}; recorded: {before}", ExitCode.FAILED)


def _describe(failure: Failure) -> str:
    return f"{headline(failure)} ({' '.join(failure.message.split())[:100]})"


def _is_same(before: Failure, now: Failure) -> bool:
    """The rank is left aside: which of them fails first is often a race."""
    # The first release gave no name to a failure in the set-up of a suite.
    if before.cause != now.cause or (before.test != now.test and (before.test or before.cause != "assertion")):
        return False
    if before.cause == "assertion":  # a message may hold addresses, and an edit moves lines
        return before.line == now.line or _first_line(before.message) == _first_line(now.message)
    return before.exit_status == now.exit_status


def _not_passed(recorded: LaunchResult, launch: LaunchResult) -> str | None:
    """A test that failed then and did not pass now. Cases without ranks stand for errors outside any test."""
    outcomes = {case.name: case.outcome for case in launch.cases}
    for case in recorded.cases:
        if case.outcome != "failed" or not (case.ranks and case.name):
            continue
        if case.name not in outcomes:
            return f"{case.name} is not among its cases"
        if outcomes[case.name] != "passed":
            return f"{case.name} was {outcomes[case.name]}"
    return None


def _weightiest(findings: Sequence[Finding]) -> Finding:
    return min(findings, key=lambda each: (list(_STYLES).index(each.answer), each.exit_code))


def conclude(findings: Sequence[Finding], here: bool) -> tuple[list[Line], int]:
    """A line for each launch, then the answer on a line of its own; and the exit code."""
    by_label = defaultdict(list)
    for finding in findings:
        by_label[finding.label].append(finding)
    lines = [("", "")]
    for label, attempts in by_label.items():
        first = _weightiest(attempts)
        lines.append((f"{label}: {first.answer}: {first.detail}{_rate(attempts)}", ""))
    overall = _weightiest(findings)
    exit_code = CANNOT_TEST if here and overall.answer == UNTESTED else overall.exit_code
    return [*lines, (overall.answer, _STYLES[overall.answer])], int(exit_code)


def _rate(attempts: Sequence[Finding]) -> str:
    counts = Counter(each.answer for each in attempts)
    failed, runs = counts[REPRODUCED] + counts[DIFFERENT], len(attempts) - counts[UNTESTED]
    if len(attempts) == 1 or not runs:
        return ""
    differently = f", {counts[DIFFERENT]} of them differently" if counts[DIFFERENT] else ""
    return f"; failed {failed} of {runs} runs ({failed / runs:.0%}){differently}"
