"""Adds a run's results to the history, and answers what a run asks of it."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple, Self

from gpumatrix.errors import plural
from gpumatrix.manifest.tables import ProjectTable
from gpumatrix.matrix.sessions import WHOLE_LAUNCH
from gpumatrix.projects import Project
from gpumatrix.results.history.database import Database
from gpumatrix.results.record import Case, LaunchResult, Source
from gpumatrix.store.paths import cache, digest, read_state

PASSED, FAILED, FLAKY = "P", "F", "R"  # the letters for results
RECENT = 40  # how many results of each test are counted
MOST_RESULTS = 1_000_000
MOST_LAUNCHES = 100_000  # how many durations are kept, and how many folders of results
_LONGEST = 1e9  # seconds; anything else is damage

_PLACE_ID = "(SELECT id FROM places WHERE (scope, session, launch, device) = (?, ?, ?, ?))"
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
    "DELETE FROM lapsed WHERE last_run <= ?1",
)
_PASSED_LAST_TIME = f"""
SELECT name FROM tests WHERE place = {_PLACE_ID} AND letters GLOB '*[PpRr]'
AND NOT EXISTS (SELECT 1 FROM lapsed WHERE test = tests.id AND lapsed.last_run = tests.last_run)
"""
_LAPSE = f"INSERT OR REPLACE INTO lapsed SELECT id, last_run FROM tests WHERE place = {_PLACE_ID}"
_NAME_PART_END = re.compile(r"::|[./]")


class LaunchKey(NamedTuple):
    """Identifies a launch on one kind of device. A test's results elsewhere say nothing of it here."""

    session: str
    launch: str
    device: str


class PassDurations(NamedTuple):
    """The seconds that each test of a launch took when it passed."""

    usual: dict[str, float]  # an average in which later runs weigh more
    longest: dict[str, float]


@dataclass(frozen=True)
class RecentResults:
    """One test's recent results, and what they say of it."""

    # A letter for each result, the newest last. A lower-case one ran on the same code as the one before it.
    letters: str
    passed_at: str | None = None  # the code of its last pass: a commit, and "+DIGEST" for uncommitted changes
    passed_on: float | None = None  # Unix time

    @property
    def runs(self) -> int:
        return len(self.letters)

    @property
    def failed(self) -> int:
        return self.letters.upper().count(FAILED)

    @property
    def flaky(self) -> int:
        """Counts the runs in which the test passed only on a retry."""
        return self.letters.upper().count(FLAKY)

    @property
    def flakes(self) -> int:
        """Counts how often the test began to fail by chance. One stretch of failures, on other code, was a bug."""
        stretches = len(re.findall("F+", self.letters.upper()))
        changed_alone = re.search("[PpRr]f|[Ff][pr]", self.letters)
        return self.flaky + (stretches if stretches > 1 or changed_alone else 0)

    def describe(self) -> str:
        """Says what is known of a test that has just failed."""
        if not self.failed and not self.flaky:
            return f"new: {self._last_pass()}"
        text = f"failed {self.failed + self.flaky} of the last {plural(self.runs, 'run')}"
        if self.flaky:
            text += f", and passed a retry in {self.flaky} of them"
        return f"{text}; {self._last_pass()}" if self.letters[-1].upper() == FAILED else text

    def _last_pass(self) -> str:
        if self.passed_on is None:
            return "it has never passed here"
        commit, changed, _ = (self.passed_at or "").partition("+")
        if not commit:
            return f"last passed on {datetime.fromtimestamp(self.passed_on, UTC):%Y-%m-%d %H:%M} UTC"
        return f"last passed at {commit[:7]}{' with uncommitted changes' if changed else ''}"


class _TestResult(NamedTuple):
    test: str
    letter: str
    seconds: float


class _LaunchRun(NamedTuple):
    place: LaunchKey
    code: str
    started: float
    results: list[_TestResult]
    cases: list[Case]
    has_all_tests: bool  # any test without a result has been skipped, or is gone


class RunHistory:
    """A project's stored results. What is added is only stored by `save`, so all answers are about earlier runs."""

    def __init__(self, project: str, note: Callable[[str], None] = lambda _: None, scope: str = "") -> None:
        self.database, self.scope = Database(cache() / "state" / f"history-{project}.sqlite", note), scope
        self._durations_file = cache() / "state" / f"durations-{project}.json"  # earlier releases wrote it
        self._runs: list[_LaunchRun] = []
        self._durations: dict[str, float] = {}

    @classmethod
    def of(cls, project: Project, note: Callable[[str], None]) -> Self:
        """Opens the history that a project's clones share. Projects without a name are told apart by their folders."""
        name = project.manifest.project.name
        return cls(name, note, digest(project.root) if name == ProjectTable().name else "")

    def durations(self) -> dict[str, float]:
        def read(connection: Connection) -> dict[str, float]:
            return _seconds(connection.execute("SELECT key, seconds FROM durations"))

        stored: dict[str, float] = self.database.use(read, {})
        own = {key.removeprefix(self._mark): time for key, time in stored.items() if key.startswith(self._mark)}
        return stored | self._older_durations() | (own if self.scope else {})

    @property
    def _mark(self) -> str:
        """Starts the keys of this project's durations. One without a mark counts for every project of this name."""
        return self.scope and f"{self.scope}//"

    def _older_durations(self) -> dict[str, float]:
        return _seconds(read_state(self._durations_file).items())

    def times(self, place: LaunchKey) -> PassDurations:
        def read(connection: Connection) -> PassDurations:
            query = f"SELECT name, seconds, longest FROM tests WHERE place = {_PLACE_ID}"
            rows = connection.execute(query, (self.scope, *place)).fetchall()
            usual = _seconds((name, seconds) for name, seconds, _ in rows)
            return PassDurations(usual, _seconds((name, longest) for name, _, longest in rows))

        return self.database.use(read, PassDurations({}, {}))

    def describe_tests(self, place: LaunchKey, tests: Iterable[str]) -> dict[str, str]:
        """Describes the recent results of each of these tests that has run before."""
        query = f"SELECT letters, passed_at, passed_on FROM tests WHERE place = {_PLACE_ID} AND name = ?"
        wanted = set(tests)

        def read(connection: Connection) -> dict[str, str]:
            known = {}
            for test in wanted:
                for letters, code, time in connection.execute(query, (self.scope, *place, _storable(test))):
                    known[test] = RecentResults(str(letters), str(code or ""), time).describe()
            return known

        return self.database.use(read, {})

    def with_new_skips(self, place: LaunchKey, result: LaunchResult) -> LaunchResult:
        """Returns the result with a mark on each skipped test, or file, that passed last time."""
        skips: dict[str, str] = {}
        if any(case.outcome == "skipped" for case in result.cases):
            skips = self.database.use(lambda connection: self._new_skips(connection, place, result.cases), {})
        if not (counts := Counter(skips.values())):
            return result
        cases = [
            replace(case, passed_last_time=counts[case.name]) if case.name in counts else case for case in result.cases
        ]
        return replace(result, cases=cases)

    def _new_skips(self, connection: Connection, place: LaunchKey, cases: list[Case]) -> dict[str, str]:
        """Returns, for each test that passed last time and is skipped now, the case that says so.

        That is the test itself or, where it has no case, the file, folder or program that it is in.
        """
        skipped = {_storable(case.name): case.name for case in cases if case.outcome == "skipped"}
        if not skipped:
            return {}
        others = {_storable(case.name) for case in cases if case.outcome != "skipped"}
        found = {}
        for (stored,) in connection.execute(_PASSED_LAST_TIME, (self.scope, *place)):
            if (test := str(stored)) not in others:
                names = (test, *(test[: end.start()] for end in _NAME_PART_END.finditer(test)))
                if case := next((skipped[name] for name in names if name in skipped), None):
                    found[test] = case
        return found

    def last_folders(self, source: Path) -> dict[str, list[Path]]:
        """Returns each session's folders of results: of its last whole run from this source, and of later runs."""

        def read(connection: Connection) -> dict[str, list[Path]]:
            folders: dict[str, list[Path]] = {}
            query = "SELECT session, folder FROM folders WHERE source = ?"
            for session, folder in connection.execute(query, [bytes(source)]):
                folders.setdefault(session, []).append(Path(os.fsdecode(folder)))
            return folders

        return self.database.use(read, {})

    def save_folders(self, source: Path, folders: dict[str, Path], whole: Iterable[str]) -> None:
        """Stores where the results went. A session that ran `whole` loses its earlier folders."""
        outdated = [(bytes(source), session) for session in whole]
        rows = [(bytes(source), session, bytes(folder)) for session, folder in folders.items()]

        def write(connection: Connection) -> None:
            connection.executemany("DELETE FROM folders WHERE (source, session) = (?, ?)", outdated)
            _replace_rows(connection, "folders VALUES (?, ?, ?)", rows)

        self.database.use(write, None)

    def add_duration(self, key: str, seconds: float) -> None:
        self._durations[self._mark + key] = seconds

    def add(self, place: LaunchKey, source: Source, result: LaunchResult, is_whole: bool) -> None:
        """Adds the results of a launch's tests, and that of the launch itself unless tests were filtered out."""
        code = (source.commit or "") + (f"+{source.fingerprint}" if source.fingerprint else "")
        results, has_all_tests = list(_results_of(result, is_whole)), is_whole and result.status == "passed"
        if results or result.cases:
            self._runs.append(_LaunchRun(place, code, result.started or 0, results, result.cases, has_all_tests))

    def save(self) -> None:
        """Stores what was added. The durations file of earlier releases is taken over, and then removed."""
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
                if run.results:
                    self._insert(connection, stored, run)
                self._note_lapsed(connection, stored, run)
            for statement in _PRUNE:
                connection.execute(statement, [stored - MOST_RESULTS])
            return True

        if self.database.use(write, False):
            self._runs, self._durations = [], {}
            with suppress(OSError):
                self._durations_file.unlink()

    def _note_lapsed(self, connection: Connection, number: int, run: _LaunchRun) -> None:
        names = (self.scope, *run.place)
        if run.has_all_tests:
            connection.execute(f"{_LAPSE} AND last_run < ?", (*names, number))
        else:
            skips = self._new_skips(connection, run.place, run.cases)
            connection.executemany(f"{_LAPSE} AND name = ?", [(*names, test) for test in skips])

    def _insert(self, connection: Connection, number: int, run: _LaunchRun) -> None:
        names = (self.scope, *run.place)
        connection.execute("INSERT OR IGNORE INTO places VALUES (NULL, ?, ?, ?, ?)", names)
        (place,) = connection.execute(f"SELECT {_PLACE_ID}", names).fetchone()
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


def _results_of(result: LaunchResult, is_whole: bool) -> Iterator[_TestResult]:
    for case in result.cases:
        if case.outcome in ("passed", "failed") and case.name != WHOLE_LAUNCH:
            letter = FLAKY if case.flaky else PASSED if case.outcome == "passed" else FAILED
            yield _TestResult(_storable(case.name), letter, case.seconds)
    if is_whole and result.status in ("passed", "failed"):
        letter = FAILED if result.status == "failed" else FLAKY if result.retried else PASSED
        yield _TestResult(WHOLE_LAUNCH, letter, result.work)


def _replace_rows(connection: Connection, into: str, rows: Iterable[tuple[object, ...]]) -> None:
    """Writes rows and drops the oldest, which have the lowest rowids since a replaced row gets a new one."""
    table = into.partition(" ")[0]
    connection.executemany(f"INSERT OR REPLACE INTO {into}", rows)
    last_to_go = f"SELECT rowid FROM {table} ORDER BY rowid DESC LIMIT 1 OFFSET {MOST_LAUNCHES}"
    connection.execute(f"DELETE FROM {table} WHERE rowid <= ({last_to_go})")


def _seconds(pairs: Iterable[tuple[str, object]]) -> dict[str, float]:
    return {name: value for name, value in pairs if isinstance(value, int | float) and 0 <= value < _LONGEST}


def _storable(text: str) -> str:
    """Escapes the lone surrogates that stand for bytes in a name, which SQLite refuses."""
    return text.encode(errors="backslashreplace").decode()
