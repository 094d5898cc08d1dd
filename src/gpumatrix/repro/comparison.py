"""Compares the attempts with the record, and words the answer. It touches nothing."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpumatrix.errors import ExitCode
from gpumatrix.reports.summary import Line
from gpumatrix.reports.wording import headline, outcome
from gpumatrix.repro.targets import Target
from gpumatrix.results import Failure, LaunchResult, Record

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
    for launch in () if target.build_only else target.launches:
        # A launch that had only waited for the failed step is no finding while that step still fails.
        if launch.status == "failed" or not (target.step_failed and now.error):
            yield _compare_launch(f"{recorded.session}/{launch.name}", launch, results[launch.name], now, here)


def _compare_steps(recorded: Record, now: Record, here: bool) -> Finding:
    label, detail = f"{recorded.session} before its launches", _first_line(now.error or "")
    if not now.error:
        return Finding(label, PASSED, "every step succeeded", ExitCode.PASSED)
    if now.exit_code != ExitCode.BUILD:
        return Finding(label, UNTESTED, detail, now.exit_code)
    if _gist(now.error) == _gist(recorded.error or ""):
        return Finding(label, REPRODUCED, detail, ExitCode.FAILED)
    return Finding(label, UNTESTED, detail, CANNOT_TEST) if here else Finding(label, DIFFERENT, detail, ExitCode.FAILED)


def _first_line(error: str) -> str:
    return error.partition("\n")[0].removesuffix(":")


def _gist(error: str) -> list[str]:
    """Which step failed and its first complaint, without the folders and numbers that differ between machines."""
    lines = error.partition("\nThe whole log")[0].split("\n")[:2]
    return [re.sub(r"/.*/|\S*/|\d+", "", line[:500]) for line in lines]


def _compare_launch(label: str, recorded: LaunchResult, launch: LaunchResult, now: Record, here: bool) -> Finding:
    cannot_test = CANNOT_TEST if here else ExitCode.ENVIRONMENT
    untested = _not_passed(recorded, launch)
    if untested and launch.cause == "nothing-ran":  # as when the recorded filter names a test that this tree lacks
        return Finding(label, UNTESTED, untested, cannot_test)
    if launch.status == "failed":
        if recorded.failures and any(_is_same(recorded.failures[0], each) for each in launch.failures):
            return Finding(label, REPRODUCED, outcome(launch), ExitCode.FAILED)
        before = _describe(recorded.failures[0]) if recorded.failures else recorded.status
        return Finding(label, DIFFERENT, f"{_describe(launch.failures[0])}; recorded: {before}", ExitCode.FAILED)
    if launch.status == "passed":
        if untested:
            return Finding(label, UNTESTED, f"the launch passed, but {untested}", cannot_test)
        return Finding(label, PASSED, outcome(launch) or "passed", ExitCode.PASSED)
    if launch.status == "skipped":
        return Finding(label, UNTESTED, outcome(launch), ExitCode.ENVIRONMENT if launch.left_out else cannot_test)
    code = CANNOT_TEST if here and now.exit_code == ExitCode.BUILD else now.exit_code
    return Finding(label, UNTESTED, _first_line(now.error or outcome(launch)), code)


def _describe(failure: Failure) -> str:
    return f"{headline(failure)} ({' '.join(failure.message.split())[:100]})"


def _is_same(before: Failure, now: Failure) -> bool:
    """The rank is left aside: which of them fails first is often a race."""
    if (before.cause, before.test) != (now.cause, now.test):
        return False
    if before.cause == "assertion":  # a message may hold addresses, and an edit moves lines
        return before.line == now.line or _first_line(before.message) == _first_line(now.message)
    endings = [re.findall(r"SIG[A-Z]+|status \d+", each.message)[:1] for each in (before, now)]
    return endings[0] == endings[1]


def _not_passed(recorded: LaunchResult, launch: LaunchResult) -> str | None:
    """A test that failed then and did not pass now. Cases without ranks stand for errors outside any test."""
    outcomes = {case.name: case.outcome for case in launch.cases}
    for name in (case.name for case in recorded.cases if case.outcome == "failed" and case.ranks):
        if outcomes.get(name) != "passed":
            return f"{name} {f'was {outcomes[name]}' if name in outcomes else 'is not among its cases'}"
    return None


def _weightiest(findings: Sequence[Finding]) -> Finding:
    return min(findings, key=lambda each: (list(_STYLES).index(each.answer), each.exit_code))


def conclude(findings: Sequence[Finding]) -> tuple[list[Line], int]:
    """A line for each launch, then the answer on a line of its own; and the exit code."""
    by_label = defaultdict(list)
    for finding in findings:
        by_label[finding.label].append(finding)
    lines = [("", "")]
    for label, attempts in by_label.items():
        first = _weightiest(attempts)
        lines.append((f"{label}: {first.answer}: {first.detail}{_rate(attempts)}", ""))
    overall = _weightiest(findings)
    return [*lines, (overall.answer, _STYLES[overall.answer])], int(overall.exit_code)


def _rate(attempts: Sequence[Finding]) -> str:
    counts = Counter(each.answer for each in attempts)
    failed, runs = counts[REPRODUCED] + counts[DIFFERENT], len(attempts) - counts[UNTESTED]
    if len(attempts) == 1 or not runs:
        return ""
    differently = f", {counts[DIFFERENT]} of them differently" if counts[DIFFERENT] else ""
    return f"; failed {failed} of {runs} runs ({failed / runs:.0%}){differently}"
