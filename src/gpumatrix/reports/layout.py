"""Arranges records into the grids and tables of report.html."""

import heapq
from collections import defaultdict
from dataclasses import dataclass, field

from gpumatrix.manifest.tables import AXES
from gpumatrix.results import Case, LaunchResult, Record

MOST_PASSED = 300  # rows of one launch; every case that failed has a row
MOST_FOLDED = 2000
MOST_RANKS = 64
MOST_SLOW = 10


@dataclass
class Matrix:
    columns: list[tuple[str | None, str | None]]  # SM, transport
    spans: dict[str | None, int]  # the number of columns of each SM
    rows: dict[tuple[str, str | None], dict[tuple[str | None, str | None], list[Record]]]  # by suite and `_row_label`


def matrix(records: list[Record]) -> Matrix:
    def order(column: tuple[str | None, str | None]) -> tuple[int, str, str]:
        sm, transport = (value or "" for value in column)
        return len(sm.rstrip("af")), sm, transport  # 90 before 100

    grid = Matrix(sorted({(record.sm, record.transport) for record in records}, key=order), defaultdict(int), {})
    for sm, _ in grid.columns:
        grid.spans[sm] += 1
    for record in records:
        row = grid.rows.setdefault((record.suite or record.session, _row_label(record)), {})
        row.setdefault((record.sm, record.transport), []).append(record)
    return grid


def _row_label(record: Record) -> str | None:
    """Its place on the axes that have no columns."""
    own = [f"{axis}={value}" for axis, value in (record.axes or {}).items() if axis not in AXES]
    return " ".join(filter(None, [record.family, *own])) or None


@dataclass
class CaseGrid:
    ranks: list[int]
    rows: list[tuple[Case, list[str]]]  # with its outcome on each of those ranks
    more_cases: int
    more_ranks: int
    folded: list[tuple[Case, list[str]]] = field(default_factory=list)  # those that were skipped or did not run
    more_folded: int = 0


def case_grid(launch: LaunchResult) -> CaseGrid:
    """Failures first. Where there is no room for all, passed cases with figures and ranks that failed are kept."""
    order = ("failed", "unfinished", "xfailed", "skipped", "passed")
    cases = sorted(launch.cases, key=lambda case: (order.index(case.outcome), not case.properties))
    idle = [case for case in cases if case.outcome in ("unfinished", "skipped")]
    ran = [case for case in cases if case.outcome not in ("unfinished", "skipped")]
    shown = ran[: sum(case.outcome != "passed" for case in ran) + MOST_PASSED]
    seen = _ranks_failed_first(cases)
    ranks = sorted(seen[:MOST_RANKS])

    def row(case: Case) -> tuple[Case, list[str]]:
        outcomes = {rank: outcome for outcome in order for rank in case.ranks.get(outcome, ())}
        return case, [outcomes.get(rank, "absent") for rank in ranks]

    rows, folded = list(map(row, shown)), list(map(row, idle[:MOST_FOLDED]))
    return CaseGrid(ranks, rows, len(ran) - len(shown), len(seen) - len(ranks), folded, len(idle) - len(folded))


def _ranks_failed_first(cases: list[Case]) -> list[int]:
    seen = {rank for case in cases for ranks in case.ranks.values() for rank in ranks}
    failed = {rank for case in cases for rank in case.ranks.get("failed", ())}
    return sorted(seen, key=lambda rank: (rank not in failed, rank))


def slowest(records: list[Record]) -> list[tuple[Record, LaunchResult, Case]]:
    cases = ((record, launch, case) for record in records for launch in record.launches for case in launch.cases)
    return heapq.nlargest(
        MOST_SLOW, (each for each in cases if each[2].seconds >= 0.01), key=lambda each: each[2].seconds
    )
