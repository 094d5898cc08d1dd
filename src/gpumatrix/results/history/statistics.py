"""Finds the flakiest and the slowest tests of a history."""

import heapq
import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from sqlite3 import Connection

from gpumatrix.results.history.store import FAILED, FLAKY, PASSED, RECENT, RecentResults, RunHistory

_OUTCOMES = {PASSED: "passed", FAILED: "failed", FLAKY: "flaky"}
_CHOSEN = "place IN (SELECT value FROM json_each(?)) AND name != ''"
_TOTALS_OF_TEST = """
SELECT session, launch, device, name, letters, seconds, longest
FROM tests JOIN places ON places.id = place WHERE tests.id = ?
"""
_RESULTS_OF_TEST = f"""
SELECT runs.code, started, outcome, results.seconds
FROM runs CROSS JOIN results ON results.run = runs.id AND results.test = ?1
WHERE runs.place = (SELECT place FROM tests WHERE id = ?1) ORDER BY runs.id DESC LIMIT {RECENT}
"""


@dataclass(frozen=True)
class PastResult:
    commit: str | None
    started: float  # the Unix time at which its launch started
    outcome: str
    seconds: float


@dataclass(frozen=True)
class CaseStatistics:
    session: str
    launch: str
    device: str
    test: str
    runs: int  # only recent runs are counted
    failed: int
    flaky: int  # the runs in which it passed a retry
    seconds: float | None  # how long a pass usually takes
    longest: float | None
    recent: list[PastResult]  # the newest first


@dataclass(frozen=True)
class HistoryStatistics:
    tests: int
    flakiest: list[CaseStatistics]
    slowest: list[CaseStatistics]


def statistics_of(history: RunHistory, launches: Collection[tuple[str, str]], most: int) -> HistoryStatistics:
    """Finds the flakiest and the slowest tests of these launches, each of which is named with its session."""
    return history.database.use(partial(_query_statistics, history.scope, launches, most), HistoryStatistics(0, [], []))


def _query_statistics(
    scope: str, launches: Collection[tuple[str, str]], most: int, connection: Connection
) -> HistoryStatistics:
    connection.execute("BEGIN")  # all answers are of one moment
    places = connection.execute("SELECT id, session, launch FROM places WHERE scope = ?", [scope])
    chosen = [json.dumps([place for place, session, launch in places if (session, launch) in launches])]
    (count,) = connection.execute(f"SELECT count(*) FROM tests WHERE {_CHOSEN}", chosen).fetchone()
    troubled = connection.execute(f"SELECT id, letters FROM tests WHERE {_CHOSEN} AND letters GLOB '*[FfRr]*'", chosen)
    by_test = ((test, RecentResults(str(letters))) for test, letters in troubled)
    scores = ((flakes, flakes / each.runs, -test) for test, each in by_test if (flakes := each.flakes))
    flakiest = [-test for _, _, test in heapq.nlargest(most, scores)]
    query = f"SELECT id FROM tests WHERE {_CHOSEN} AND seconds NOT NULL ORDER BY seconds DESC LIMIT ?"
    slowest = [test for (test,) in connection.execute(query, [*chosen, most])]
    return HistoryStatistics(
        count,
        [_case_statistics(connection, test) for test in flakiest],
        [_case_statistics(connection, test) for test in slowest],
    )


def _case_statistics(connection: Connection, test: int) -> CaseStatistics:
    *names, letters, seconds, longest = connection.execute(_TOTALS_OF_TEST, [test]).fetchone()
    session, launch, device, name = map(str, names)
    counts = RecentResults(str(letters))
    recent = [
        PastResult(str(code).partition("+")[0] or None, float(started), _OUTCOMES.get(outcome, "unknown"), float(time))
        for code, started, outcome, time in connection.execute(_RESULTS_OF_TEST, [test])
    ]
    seconds, longest = (None if each is None else round(float(each), 3) for each in (seconds, longest))
    return CaseStatistics(
        session, launch, device, name, counts.runs, counts.failed, counts.flaky, seconds, longest, recent
    )
