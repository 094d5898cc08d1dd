"""Merges each test's outcomes over the ranks of one attempt."""

from collections import defaultdict
from dataclasses import replace

from gpumatrix.results import Case, Failure
from gpumatrix.results.record import PRECEDENCE
from gpumatrix.verdict.attempt.rank import CaseEnding, RankState
from gpumatrix.verdict.attempt.state import AttemptState

CaseEndings = dict[int | None, CaseEnding]  # of one test, by rank; None is a JUnit file


def merge(state: AttemptState, failures: list[Failure]) -> list[Case]:
    cases = {test: _merged(test, endings) for test, endings in _by_test(state, failures).items()}
    for test in lacking_a_rank(state):
        if cases[test].outcome != "failed":
            cases[test] = replace(cases[test], outcome="unfinished", message="")
    for (_, retried), (first, *_) in state.retried.items():
        if retried in cases and cases[retried].outcome == "passed":
            cases[retried] = replace(cases[retried], flaky=True, message=first["message"])
    for failure in reversed(failures):  # so that the first gives the message
        if failure.test:
            case = cases.get(failure.test) or Case(failure.test, "failed")
            seconds = max(case.seconds, _seconds_until_cut_short(state, failure.test))
            cases[failure.test] = replace(case, outcome="failed", seconds=seconds, message=failure.message, flaky=None)
    _with_inner_ranks(state, cases, failures)
    return list(cases.values())


def lacking_a_rank(state: AttemptState) -> set[str]:
    """Returns the started tests that some rank has not clearly ended, or could not set up."""
    cut_short = [rank for rank in state.ranks if not rank.finished_tests or rank.stopped_early]
    if all(rank.done for rank in state.ranks):  # fresh ranks would be as silent, and that is a failure of its own
        cut_short = [rank for rank in cut_short if not (state.is_silenced(rank) and rank.status == 0)]
    broken = {problem["suite"] for problem, *_ in state.problems.values() if "suite" in problem}
    if not cut_short and not broken:
        return set()
    started = {test for rank in state.ranks for test in (*rank.endings, *rank.running, *rank.passed_over)}
    suite_of = state.framework.suite_of
    failed = {test for _, test in state.problems}
    doubted = {test for rank in cut_short for test in rank.doubts if test not in rank.reported and test not in failed}
    return {
        test
        for test in started
        if suite_of(test) in broken or test in doubted or any(rank.owes(test) for rank in cut_short)
    }


def _seconds_until_cut_short(state: AttemptState, test: str) -> float:
    """Returns how long ranks had been in a test that they never ended. The time for their stacks does not count."""
    seconds = 0.0
    for rank in state.ranks:
        if test in rank.running:
            end = rank.ended or state.stopped
            seconds = max(seconds, (end["t"] if end else state.seconds) - rank.running[test])
    return round(seconds, 3)


def _by_test(state: AttemptState, failures: list[Failure]) -> dict[str, CaseEndings]:
    failed = {(_own_rank(state, failure), failure.test) for failure in failures}
    by_test: dict[str, CaseEndings] = defaultdict(dict)
    for number, rank in [*enumerate(state.ranks), (None, state.files)]:
        for test, ending in _endings(state, rank).items():
            by_test[test][number] = ending._replace(outcome="failed") if (number, test) in failed else ending
    return by_test


def _own_rank(state: AttemptState, failure: Failure) -> int | None:
    if (own := state.inner.own_rank_of(failure)) is not None:
        return own
    return failure.rank if state.launch.has_launcher else 0


def _with_inner_ranks(state: AttemptState, cases: dict[str, Case], failures: list[Failure]) -> None:
    """Gives each case the outcomes of one group of ranks: that of its failure, or else its first largest."""
    groups: dict[str | None, int] = {}
    for group in sorted(state.inner.groups, key=lambda group: -len(state.inner.groups[group])):
        groups.setdefault(state.inner.members(group)[0]["test"], group)
    groups |= {failure.test: failure.group for failure in reversed(failures) if failure.group}
    blamed = {(failure.group, failure.rank, failure.test) for failure in failures}
    for test in cases.keys() & groups.keys():
        ranks: dict[str, list[int]] = {}
        for each in state.inner.members(groups[test]):
            has_ended_well = each["status"] == 0 or (cases[test].outcome != "failed" and not each["is_killed"])
            outcome = "passed" if has_ended_well else "unfinished"
            outcome = "failed" if (groups[test], each["number"], test) in blamed else outcome
            ranks.setdefault("skipped" if cases[test].outcome == "skipped" else outcome, []).append(each["number"] or 0)
        cases[test] = replace(cases[test], inner_ranks={name: sorted(set(each)) for name, each in ranks.items()})


def _endings(state: AttemptState, rank: RankState) -> dict[str, CaseEnding]:
    """Returns the endings in a rank's stream, corrected by its report."""
    endings = rank.endings | dict.fromkeys(rank.running, CaseEnding("unfinished"))
    if not state.framework.report_matches_stream:
        return endings
    for test, reported in rank.reported.items():
        streamed = endings.get(test)
        if streamed is None and state.framework.streams and reported.outcome == "passed":
            continue  # one witness is not enough for a pass
        if streamed and streamed.message:
            reported = reported._replace(message=streamed.message)
        endings[test] = reported
    return endings | dict.fromkeys(rank.passed_over, CaseEnding("unfinished"))


def _merged(test: str, endings: CaseEndings) -> Case:
    ranks: dict[str, list[int]] = {}
    properties: dict[str, str] = {}
    for number, ending in endings.items():
        with_outcome = ranks.setdefault(ending.outcome, [])
        if number is not None:
            with_outcome.append(number)
        if ending.properties:
            properties = ending.properties | properties  # the lowest rank's figures count
    outcome = next(outcome for outcome in PRECEDENCE if outcome in ranks)
    seconds = round(max(ending.seconds for ending in endings.values()), 3)
    reason = ""
    if outcome in ("skipped", "xfailed"):
        reason = next((ending.message for ending in endings.values() if ending.message), "")
    return Case(test, outcome, seconds, ranks, reason, properties)
