"""report.html: one file that needs nothing else, for one session or many."""

import base64
import hashlib
import heapq
import os
import shlex
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path, PurePosixPath
from urllib.parse import quote

import jinja2
from jinja2.bccache import Bucket

from gpumatrix import __version__
from gpumatrix.manifest.tables import AXES
from gpumatrix.reports import failures, github, wording
from gpumatrix.reports.html import timeline
from gpumatrix.results import Case, LaunchResult, Record
from gpumatrix.store import paths

TEMPLATES = Path(__file__).with_name("templates")
MOST_PASSED = 300  # rows of one launch; every case that failed has a row
MOST_FOLDED = 2000  # rows of cases that were skipped or did not run
MOST_RANKS = 64
MOST_SLOW = 10


def render(records: list[Record], folders: Mapping[str, str] | None = None, out: Path | None = None) -> str:
    """Returns the page for these sessions.

    `folders` lead from the page to each session's results. By default, the page of one session lies among them.
    `out` is the page's own folder, from which its commands get their paths.
    """
    if folders is None:
        folders = {records[0].session: "."} if len(records) == 1 else {}
    targets = [each for record in records for each in (record, *record.launches)]
    anchors = {id(each): f"n{number}" for number, each in enumerate(targets)}
    return template().render(
        records=records,
        folders=folders,
        command_paths={name: os.path.relpath(out / folder) for name, folder in folders.items()} if out else {},
        run_url=github.run_url(),
        anchor=lambda each: anchors[id(each)],
        style=_asset("report.css"),
        script=_asset("report.js"),
    )


def _link(folder: str | None, name: str) -> str | None:
    """Links to a file only if it is in its session's folder, since a record may come from anywhere."""
    path = PurePosixPath(name)
    if folder is None or path.is_absolute() or ".." in path.parts:
        return None
    return quote(str(folder / path), errors="replace")


@cache
def _asset(name: str) -> dict[str, str]:
    """Returns an asset's text, and the hash by which the page's security policy allows it."""
    text = (TEMPLATES / name).read_text(encoding="utf-8")
    return {"text": text, "hash": base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}


class _CompiledTemplates(jinja2.FileSystemBytecodeCache):
    """Caches the compiled template, as compiling takes far longer than rendering. A broken cache only costs time."""

    def load_bytecode(self, bucket: Bucket) -> None:
        with suppress(Exception):  # unpickling a damaged file may raise anything
            super().load_bytecode(bucket)

    def dump_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError):
            Path(self.directory).mkdir(parents=True, exist_ok=True)
            super().dump_bytecode(bucket)


@cache
def template() -> jinja2.Template:
    compiled = _CompiledTemplates(str(paths.cache() / "state"), f"template-{__version__}-{jinja2.__version__}-%s")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        bytecode_cache=compiled,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: wording.printable(value) if type(value) is str else value,
    )
    environment.globals |= {"failures": failures, "wording": wording, "link": _link, "timeline_of": timeline.timeline}
    environment.globals |= {"session_grid": _session_grid, "case_grid": _case_grid, "slowest_cases": _slowest_cases}
    environment.filters |= {
        "duration": wording.duration,
        "quoted": shlex.quote,
        "date": lambda time: datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%d %H:%M UTC"),
    }
    return environment.get_template("report.html.jinja")


@dataclass
class _SessionGrid:
    columns: list[tuple[str | None, str | None]]  # SM, transport
    spans: dict[str | None, int]  # the number of columns of each SM
    rows: dict[tuple[str, str | None], dict[tuple[str | None, str | None], list[Record]]]  # by suite and `_row_label`


def _session_grid(records: list[Record]) -> _SessionGrid:
    def order(column: tuple[str | None, str | None]) -> tuple[int, str, str]:
        sm, transport = (value or "" for value in column)
        return len(sm.rstrip("af")), sm, transport  # 90 before 100

    columns = sorted({(record.sm, record.transport) for record in records}, key=order)
    grid = _SessionGrid(columns, Counter(sm for sm, _ in columns), {})
    for record in records:
        row = grid.rows.setdefault((record.suite or record.session, _row_label(record)), {})
        row.setdefault((record.sm, record.transport), []).append(record)
    return grid


def _row_label(record: Record) -> str | None:
    """Names a session's values on the axes that have no columns."""
    own = [f"{axis}={value}" for axis, value in (record.axes or {}).items() if axis not in AXES]
    return " ".join(filter(None, [record.family, *own])) or None


@dataclass
class _CaseGrid:
    ranks: list[tuple[int, bool]]  # each with whether a test has started it
    rows: list[tuple[Case, list[str]]]  # each case with its outcome on each of those ranks
    more_cases: int
    more_ranks: int
    folded: list[tuple[Case, list[str]]]  # the cases that were skipped or did not run
    more_folded: int


def _case_grid(launch: LaunchResult) -> _CaseGrid:
    """Lays out a launch's cases, failures first. Where room is short, cases with figures and failed ranks stay."""
    order = ("failed", "unfinished", "xfailed", "skipped", "passed")
    cases = sorted(
        launch.cases, key=lambda case: (order.index(case.outcome), not (case.properties or case.passed_last_time))
    )
    idle = [case for case in cases if case.outcome in ("unfinished", "skipped")]
    ran = [case for case in cases if case.outcome not in ("unfinished", "skipped")]
    shown = ran[: sum(case.outcome != "passed" for case in ran) + MOST_PASSED]
    seen = _ranks_failed_first(cases)
    ranks = sorted(seen[:MOST_RANKS], key=lambda column: column[::-1])

    def row(case: Case) -> tuple[Case, list[str]]:
        outcomes = _by_column(case)
        return case, [outcomes.get(column, "absent") for column in ranks]

    rows, folded = list(map(row, shown)), list(map(row, idle[:MOST_FOLDED]))
    return _CaseGrid(ranks, rows, len(ran) - len(shown), len(seen) - len(ranks), folded, len(idle) - len(folded))


def _by_column(case: Case) -> dict[tuple[int, bool], str]:
    kinds = {False: case.ranks, True: case.inner_ranks or {}}
    return {
        (rank, is_inner): outcome
        for is_inner, by_outcome in kinds.items()
        for outcome, ranks in by_outcome.items()
        for rank in ranks
    }


def _ranks_failed_first(cases: list[Case]) -> list[tuple[int, bool]]:
    outcomes = {each for case in cases for each in _by_column(case).items()}
    return sorted({column for column, _ in outcomes}, key=lambda column: ((column, "failed") not in outcomes, column))


def _slowest_cases(records: list[Record]) -> list[tuple[Record, LaunchResult, Case]]:
    cases = ((record, launch, case) for record in records for launch in record.launches for case in launch.cases)
    return heapq.nlargest(
        MOST_SLOW, (each for each in cases if each[2].seconds >= 0.01), key=lambda each: each[2].seconds
    )
