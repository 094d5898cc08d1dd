"""Adds a run's results to the history, and answers what a run asks of it."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple, Self

from gpumatrix.manifest.tables import ProjectTable
from gpumatrix.matrix.sessions import WHOLE_LAUNCH
from gpumatrix.projects import Project
from gpumatrix.results.history.database import Database
from gpumatrix.results.history.track import FAILED, FLAKY, PASSED, RECENT, Track
from gpumatrix.results.record import LaunchResult, Source
from gpumatrix.store.paths import cache, digest, read_state

MOST_RESULTS = 1_000_000
MOST_LAUNCHES = 100_000  # whose durations are kept, and sessions whose folders are
_LONGEST = 1e9  # seconds; anything else is damage

PLACE = "(SELECT id FROM places WHERE (scope, session, launch, device) = (?, ?, ?, ?))"
_SUM_UP = f"""
INSERT INTO tests (place, name, letters, last_run, code, seconds, longest, passed_at, passed_on)
VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?6, ?7, ?8)
ON CONFLICT (place, name) DO UPDATE SET
    letters = substr(letters || CASE code WHEN ?5 THEN lower(?3) ELSE ?3 END, -{RECENT}),
    last_run = ?4,
    code = ?5,
    seconds = coalesce((seconds + ?6) / 2, ?6, seconds),
    longest = coalesce(max(longest, ?6), ?6, longest),
    passed_at = coalesce(?7, passed_at),
    passed_on = coalesce(?8, passed_on)
"""
_PRUNE = (
    "DELETE FROM tests WHERE last_run <= ?1 AND place IN (SELECT place FROM runs WHERE id <= ?1)",
    """DELETE FROM places WHERE id IN (SELECT place FROM runs WHERE id <= ?1)
       AND NOT EXISTS (SELECT 1 FROM runs WHERE place = places.id AND id > ?1)""",
    "DELETE FROM results WHERE run <= ?1",
    "DELETE FROM runs WHERE id <= ?1",
)


class Place(NamedTuple):
    """Where a test runs. Its results elsewhere say nothing of it."""

    session: str
    launch: str
    device: str


class Times(NamedTuple):
    """Of the passes of a launch's tests, by test."""

    usual: dict[str, float]  # an average in which later runs weigh more
    longest: dict[str, float]


class _Result(NamedTuple):
    test: str
    letter: str
    seconds: float


class _Run(NamedTuple):
    place: Place
    code: str
    started: float
    results: list[_Result]


class RunHistory:
    """What is added is stored by `save`, so a run's answers are all of earlier runs."""

    def __init__(self, project: str, note: Callable[[str], None] = lambda _: None, scope: str = "") -> None:
        self.database, self.scope = Database(cache() / "state" / f"history-{project}.sqlite", note), scope
        self._durations_file = cache() / "state" / f"durations-{project}.json"  # of earlier releases
        self._runs: list[_Run] = []
        self._durations: dict[str, float] = {}

    @classmethod
    def of(cls, project: Project, note: Callable[[str], None]) -> Self:
        """Clones of a project share theirs. Projects without a name are told apart by their folders."""
        name = project.manifest.project.name
        return cls(name, note, digest(project.root) if name == ProjectTable().name else "")

    def durations(self) -> dict[str, float]:
        def read(connection: Connection) -> dict[str, float]:
            return _seconds(connection.execute("SELECT key, seconds FROM durations"))

        stored: dict[str, float] = self.database.use(read, {})
        return stored | self._older_durations()

    def _older_durations(self) -> dict[str, float]:
        return _seconds(read_state(self._durations_file).items())

    def times(self, place: Place) -> Times:
        def read(connection: Connection) -> Times:
            query = f"SELECT name, seconds, longest FROM tests WHERE place = {PLACE}"
            rows = connection.execute(query, (self.scope, *place)).fetchall()
            usual = _seconds((name, seconds) for name, seconds, _ in rows)
            return Times(usual, _seconds((name, longest) for name, _, longest in rows))

        return self.database.use(read, Times({}, {}))

    def known_of(self, place: Place, tests: Iterable[str]) -> dict[str, str]:
        """In words, for those that have run before."""
        query = f"SELECT letters, passed_at, passed_on FROM tests WHERE place = {PLACE} AND name = ?"
        wanted = set(tests)

        def read(connection: Connection) -> dict[str, str]:
            known = {}
            for test in wanted:
                for letters, code, time in connection.execute(query, (self.scope, *place, _storable(test))):
                    known[test] = Track(str(letters), str(code or ""), time).describe()
            return known

        return self.database.use(read, {})

    def last_folders(self, source: Path) -> dict[str, list[Path]]:
        """By session: where its last whole run from this source put its results, and the partial runs since."""

        def read(connection: Connection) -> dict[str, list[Path]]:
            folders: dict[str, list[Path]] = {}
            query = "SELECT session, folder FROM folders WHERE source = ?"
            for session, folder in connection.execute(query, [bytes(source)]):
                folders.setdefault(session, []).append(Path(os.fsdecode(folder)))
            return folders

        return self.database.use(read, {})

    def save_folders(self, source: Path, folders: dict[str, Path], whole: Iterable[str]) -> None:
        """`whole` are the sessions of which all has run."""
        outdated = [(bytes(source), session) for session in whole]
        rows = [(bytes(source), session, bytes(folder)) for session, folder in folders.items()]

        def write(connection: Connection) -> None:
            connection.executemany("DELETE FROM folders WHERE (source, session) = (?, ?)", outdated)
            _replace_rows(connection, "folders VALUES (?, ?, ?)", rows)

        self.database.use(write, None)

    def add_duration(self, key: str, seconds: float) -> None:
        self._durations[key] = seconds

    def add(self, place: Place, source: Source, result: LaunchResult, is_whole: bool) -> None:
        """`is_whole`: none of its tests was filtered out, so it tells of the launch too."""
        code = (source.commit or "") + (f"+{source.fingerprint}" if source.fingerprint else "")
        if results := list(_results_of(result, is_whole)):
            self._runs.append(_Run(place, code, result.started or 0, results))

    def save(self) -> None:
        """It takes the durations file over, and then removes it."""
        if not self._runs and not self._durations:
            return
        durations = self._older_durations() | self._durations

        def write(connection: Connection) -> bool:
            connection.execute("BEGIN IMMEDIATE")
            rows = [(_storable(key), seconds) for key, seconds in durations.items()]
            _replace_rows(connection, "durations VALUES (?, ?)", rows)
            (stored,) = connection.execute("SELECT coalesce(max(id), 0) FROM runs").fetchone()
            for run in self._runs:
                stored += len(run.results)
                self._insert(connection, stored, run)
            for statement in _PRUNE:
                connection.execute(statement, [stored - MOST_RESULTS])
            return True

        if self.database.use(write, False):
            self._runs, self._durations = [], {}
            with suppress(OSError):
                self._durations_file.unlink()

    def _insert(self, connection: Connection, number: int, run: _Run) -> None:
        names = (self.scope, *run.place)
        connection.execute("INSERT OR IGNORE INTO places VALUES (NULL, ?, ?, ?, ?)", names)
        (place,) = connection.execute(f"SELECT {PLACE}", names).fetchone()
        connection.execute("INSERT INTO runs VALUES (?, ?, ?, ?)", (number, place, run.code, run.started))
        sums = []
        for test, letter, seconds in run.results:
            of_a_pass = (None, None, None) if letter == FAILED else (seconds, run.code, run.started)
            sums.append((place, test, letter, number, run.code, *of_a_pass))
        connection.executemany(_SUM_UP, sums)
        connection.executemany(
            "INSERT OR REPLACE INTO results SELECT ?, id, ?, ? FROM tests WHERE place = ? AND name = ?",
            [(number, letter, seconds, place, test) for test, letter, seconds in run.results],
        )


def _results_of(result: LaunchResult, is_whole: bool) -> Iterator[_Result]:
    for case in result.cases:
        if case.outcome in ("passed", "failed") and case.name != WHOLE_LAUNCH:
            letter = FLAKY if case.flaky else PASSED if case.outcome == "passed" else FAILED
            yield _Result(_storable(case.name), letter, case.seconds)
    if is_whole and result.status in ("passed", "failed"):
        letter = FAILED if result.status == "failed" else FLAKY if result.retried else PASSED
        yield _Result(WHOLE_LAUNCH, letter, result.work)


def _replace_rows(connection: Connection, into: str, rows: Iterable[tuple[object, ...]]) -> None:
    """A row that is replaced gets a new rowid, so the lowest are those that were written longest ago."""
    table = into.partition(" ")[0]
    connection.executemany(f"INSERT OR REPLACE INTO {into}", rows)
    last_to_go = f"SELECT rowid FROM {table} ORDER BY rowid DESC LIMIT 1 OFFSET {MOST_LAUNCHES}"
    connection.execute(f"DELETE FROM {table} WHERE rowid <= ({last_to_go})")


def _seconds(pairs: Iterable[tuple[str, object]]) -> dict[str, float]:
    return {name: value for name, value in pairs if isinstance(value, int | float) and 0 <= value < _LONGEST}


def _storable(text: str) -> str:
    """SQLite refuses the lone surrogates that stand for bytes in a name."""
    return text.encode(errors="backslashreplace").decode()
