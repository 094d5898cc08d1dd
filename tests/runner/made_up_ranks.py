"""The events that a supervisor would send for ranks whose tests have any faults."""

import tempfile
from dataclasses import dataclass

from gpumatrix.supervisor.protocol import Emitter

HEALTHY = ("passes", "skips")
ENDS_THE_ATTEMPT = ("crashes", "exits", "strands", "deadlocks", "stalls", "times-out")
STOPS = {"strands": "stranded", "deadlocks": "deadlock", "stalls": "test-timeout", "times-out": "timeout"}


@dataclass(frozen=True)
class Behaviour:
    name: str
    does: str
    rank: int
    lead: int  # how many more tests the ranks run that it does not hold up


@dataclass(frozen=True)
class Program:
    kind: str
    ranks: int
    tests: list[Behaviour]
    bad_suites: set[str]  # their set-up crashes


def whole_test(rank, name, outcome="passed"):
    yield {"event": "test-started", "rank": rank, "test": name}
    if outcome == "failed":
        yield {"event": "problem", "rank": rank, "test": name, "cause": "assertion", "message": "no"}
    yield {"event": "test-ended", "rank": rank, "test": name, "outcome": outcome, "seconds": 0, "message": ""}


def outcome_on(rank, test):
    if test.does in ("fails", "strands") and rank == test.rank:
        return "failed"
    return "skipped" if test.does == "skips" else "passed"


def fault(program, test, later, timeout):
    """Ranks that are not held up go on, and fail for want of the others."""
    ranks = range(program.ranks)
    if test.does == "strands":
        ahead = [test.rank]
    else:
        ahead = [rank for rank in ranks if rank != test.rank] if test.lead else []
    for rank in ranks:
        if rank not in ahead:
            yield {"event": "test-started", "rank": rank, "test": test.name}
    if test.does in ("crashes", "exits"):
        yield {"event": "rank-ended", "rank": test.rank, "status": -11 if test.does == "crashes" else 0}
    for rank in ahead:
        yield from whole_test(rank, test.name, outcome_on(rank, test))
        for number, victim in enumerate(later[: test.lead]):
            outcome = "failed" if number and test.does == "strands" else "passed"
            yield from whole_test(rank, victim.name, "skipped" if victim.does == "skips" else outcome)
    yield {"event": "stopping", "reason": STOPS.get(test.does, "died"), "t": timeout if test.does == "times-out" else 1}


def events_of(program, attempt, on_all_ranks):
    ranks = range(program.ranks)
    tests = [test for test in program.tests if attempt.tests is None or test.name in attempt.tests]
    names = [test.name for test in tests]
    if attempt.purpose == "listing":
        yield {"event": "tests-listed", "rank": 0, "tests": names}
        return
    for rank in ranks:
        yield {"event": "tests-started", "rank": rank}
        if program.kind == "pytest":
            yield {"event": "tests-listed", "rank": rank, "tests": names}
    for index, test in enumerate(tests):
        suite = test.name.partition(".")[0]
        if suite in program.bad_suites:
            yield from (
                {"event": "setting-up", "rank": each, "suite": suite, "name": f"{suite}.set-up"} for each in ranks
            )
            yield {"event": "rank-ended", "rank": 0, "status": -11}
            yield {"event": "stopping", "reason": "died"}
            return
        on_all_ranks.update([test.name] if attempt.purpose != "diagnosis" else [])
        if test.does in ENDS_THE_ATTEMPT:
            yield from fault(program, test, tests[index + 1 :], attempt.timeout)
            return
        for rank in ranks:
            yield from whole_test(rank, test.name, outcome_on(rank, test))
    yield from ending(program, tests)


def ending(program, tests):
    for rank in range(program.ranks):
        outcomes = {test.name: outcome_on(rank, test) for test in tests}
        yield {"event": "tests-ended", "rank": rank}
        yield {"event": "rank-ended", "rank": rank, "status": int("failed" in outcomes.values())}
        for name, outcome in outcomes.items():
            yield {"event": "case", "rank": rank, "test": name, "outcome": outcome, "seconds": 0, "message": ""}
        yield {"event": "report", "rank": rank, "error": None}
    yield {"event": "launcher-ended", "status": 0}


def stream_of(events):
    with tempfile.TemporaryFile() as file:
        emit = Emitter(file.fileno())
        emit.start = float("inf")
        for event in events:
            emit(**{"t": 0, **event})
        emit.finish()
        file.seek(0)
        return file.read()
