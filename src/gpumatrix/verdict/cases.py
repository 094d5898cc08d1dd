"""Merges each test's outcomes over the ranks."""

from gpumatrix.results import Case, Failure, Outcome
from gpumatrix.verdict.history import Ending, History, Rank

# A case fails if any rank failed it, and otherwise passes if some rank passed it.
_PRECEDENCE: tuple[Outcome, ...] = ("failed", "passed", "unfinished", "skipped")


def merge(history: History, failures: list[Failure]) -> list[Case]:
    cases: dict[str, Case] = {}
    failed = {(failure.rank, failure.test) for failure in failures}
    for number, rank in [*enumerate(history.ranks), (None, history.files)]:
        for test, ending in _endings(history, rank).items():
            case = cases.setdefault(test, Case(test, "skipped"))
            outcome = "failed" if (number, test) in failed else ending.outcome
            case.ranks.setdefault(outcome, []).extend([] if number is None else [number])
            case.seconds = round(max(case.seconds, ending.seconds), 3)
            case.message = case.message or (ending.message if outcome == "skipped" else "")
            case.properties = (ending.properties or {}) | case.properties
    for case in cases.values():
        case.outcome = next(outcome for outcome in _PRECEDENCE if outcome in case.ranks)
        case.message = case.message if case.outcome == "skipped" else ""
    for failure in reversed(failures):
        if failure.test:
            case = cases.setdefault(failure.test, Case(failure.test, "failed"))
            case.outcome, case.message = "failed", failure.message
    return list(cases.values())


def _endings(history: History, rank: Rank) -> dict[str, Ending]:
    endings = rank.endings | dict.fromkeys(rank.running, Ending("unfinished"))
    if history.launch.kind == "pytest":
        return endings
    for test, reported in rank.reported.items():
        streamed = endings.get(test)
        if streamed is None and history.launch.kind == "gtest" and reported.outcome == "passed":
            continue  # one witness is not enough for a pass
        endings[test] = reported._replace(message=streamed.message) if streamed and streamed.message else reported
    return endings
