"""Merges each test's outcomes over the ranks of one attempt."""

from collections import defaultdict
from dataclasses import replace

from gpumatrix.results import Case, Failure, Outcome
from gpumatrix.verdict.attempt.rank import Ending, Rank
from gpumatrix.verdict.attempt.state import AttemptState

# A case fails if any rank failed it, and otherwise passes if some rank passed it and none is still to run it.
_PRECEDENCE: tuple[Outcome, ...] = ("failed", "unfinished", "xfailed", "passed", "skipped")

Endings = dict[int | None, Ending]  # of one test, by rank; None is a JUnit file


def merge(history: AttemptState, failures: list[Failure]) -> list[Case]:
    cases = {test: _merged(test, endings) for test, endings in _by_test(history, failures).items()}
    for test in lacking_a_rank(history):
        if cases[test].outcome != "failed":
            cases[test] = replace(cases[test], outcome="unfinished", message="")
    for (_, retried), (first, *_) in history.retried.items():
        if retried in cases and cases[retried].outcome == "passed":
            cases[retried] = replace(cases[retried], flaky=True, message=first["message"])
    for failure in reversed(failures):  # so that the first gives the message
        if failure.test:
            case = cases.get(failure.test) or Case(failure.test, "failed")
            cases[failure.test] = replace(case, outcome="failed", message=failure.message, flaky=None)
    return list(cases.values())


def worse(first: Case, second: Case) -> Case:
    """Of two results of one test."""
    return min(first, second, key=lambda case: (_PRECEDENCE.index(case.outcome), not case.flaky))


def lacking_a_rank(history: AttemptState) -> set[str]:
    """The tests that some rank has started, and that it or another has not ended clearly, or could not set up."""
    cut_short = [rank for rank in history.ranks if not rank.finished_tests or rank.stopped_early]
    cut_short = [rank for rank in cut_short if not history.has_passed_silently(rank)]
    broken = {problem["suite"] for problem, *_ in history.problems.values() if "suite" in problem}
    if not cut_short and not broken:
        return set()
    started = {test for rank in history.ranks for test in (*rank.endings, *rank.running, *rank.passed_over)}
    suite_of = history.framework.suite_of
    failed = {test for _, test in history.problems}
    doubted = {test for rank in cut_short for test in rank.doubts if test not in rank.reported and test not in failed}
    return {
        test
        for test in started
        if suite_of(test) in broken or test in doubted or any(rank.owes(test) for rank in cut_short)
    }


def _by_test(history: AttemptState, failures: list[Failure]) -> dict[str, Endings]:
    failed = {(failure.rank if history.launch.has_launcher else 0, failure.test) for failure in failures}
    by_test: dict[str, Endings] = defaultdict(dict)
    for number, rank in [*enumerate(history.ranks), (None, history.files)]:
        for test, ending in _endings(history, rank).items():
            by_test[test][number] = ending._replace(outcome="failed") if (number, test) in failed else ending
    return by_test


def _endings(history: AttemptState, rank: Rank) -> dict[str, Ending]:
    """By the rank's stream, corrected by its report."""
    endings = rank.endings | dict.fromkeys(rank.running, Ending("unfinished"))
    if not history.framework.report_matches_stream:
        return endings
    for test, reported in rank.reported.items():
        streamed = endings.get(test)
        if streamed is None and history.framework.streams and reported.outcome == "passed":
            continue  # one witness is not enough for a pass
        if streamed and streamed.message:
            reported = reported._replace(message=streamed.message)
        endings[test] = reported
    return endings | dict.fromkeys(rank.passed_over, Ending("unfinished"))


def _merged(test: str, endings: Endings) -> Case:
    ranks: dict[str, list[int]] = {}
    properties: dict[str, str] = {}
    for number, ending in endings.items():
        with_outcome = ranks.setdefault(ending.outcome, [])
        if number is not None:
            with_outcome.append(number)
        if ending.properties:
            properties = ending.properties | properties  # the lowest rank's figures count
    outcome = next(outcome for outcome in _PRECEDENCE if outcome in ranks)
    seconds = round(max(ending.seconds for ending in endings.values()), 3)
    reason = ""
    if outcome in ("skipped", "xfailed"):
        reason = next((ending.message for ending in endings.values() if ending.message), "")
    return Case(test, outcome, seconds, ranks, reason, properties)
