"""The history's SQLite file. Whatever is wrong with it costs a note, and never a run."""

import os
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
WAIT_SECONDS = 10  # how long to wait for another run's transaction

_SCHEMA = """
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS places (
    id INTEGER PRIMARY KEY, scope TEXT, session TEXT, launch TEXT, device TEXT, UNIQUE (scope, session, launch, device)
);
-- A run of one launch. Its id is the number of results that had been stored by its end.
CREATE TABLE IF NOT EXISTS runs (id INTEGER PRIMARY KEY, place INTEGER, code TEXT, started REAL);
CREATE INDEX IF NOT EXISTS runs_by_place ON runs (place);
CREATE TABLE IF NOT EXISTS results (
    run INTEGER, test INTEGER, outcome TEXT, seconds REAL, PRIMARY KEY (run, test)
) WITHOUT ROWID;
-- Sums up each test's results, so that no question has to go through them all. The name '' is the whole launch.
CREATE TABLE IF NOT EXISTS tests (
    id INTEGER PRIMARY KEY, place INTEGER, name TEXT, letters TEXT, last_run INTEGER, code TEXT,
    seconds REAL, longest REAL, passed_at TEXT, passed_on REAL, UNIQUE (place, name)
);
-- The tests that have been skipped, or were gone, since their result in `last_run`.
CREATE TABLE IF NOT EXISTS lapsed (test INTEGER PRIMARY KEY, last_run INTEGER);
CREATE TABLE IF NOT EXISTS durations (key TEXT UNIQUE, seconds REAL);
CREATE TABLE IF NOT EXISTS folders (source BLOB, session TEXT, folder BLOB, UNIQUE (source, session, folder));
PRAGMA user_version = 2;
COMMIT;
"""
# These errors say nothing against the file's content.
_MACHINE_ERRORS = (
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR),
    *(sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM),
)
_VALUE_ERRORS = (TypeError, ValueError, OverflowError, IndexError)


class Database:
    """Opens the file for one transaction at a time, with SQLite's default journal, as WAL does not work on NFS."""

    def __init__(self, path: Path, note: Callable[[str], None]) -> None:
        self.path, self._note = path, note
        self._is_usable = True

    def use(self, work: Callable[[sqlite3.Connection], T], otherwise: T) -> T:
        """Runs `work` in one transaction. After damage it runs again, on a new and empty file."""
        for _ in range(2):
            if not self._is_usable:
                break
            inode = self._inode()
            try:
                return self._transact(work)
            except (sqlite3.Error, OSError, *_VALUE_ERRORS) as error:
                self._recover(error, inode)
        return otherwise

    def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self.path, WAIT_SECONDS)) as connection, connection:
            if connection.execute("PRAGMA user_version").fetchone() < (2,):
                connection.executescript(_SCHEMA)
            return work(connection)

    def _inode(self) -> int | None:
        with suppress(OSError):
            return self.path.stat().st_ino
        return None

    def _recover(self, error: Exception, inode: int | None) -> None:
        if inode is not None and inode != self._inode():  # another run has just set it aside
            return
        if isinstance(error, OSError) or getattr(error, "sqlite_errorcode", 0) & 0xFF in _MACHINE_ERRORS:
            self._give_up(error)
            return
        aside = self.path.with_name(f"{self.path.name}.damaged")
        try:
            os.replace(self.path, aside)
        except FileNotFoundError:
            return
        except OSError as refusal:
            self._give_up(refusal)
            return
        self._note(f"the history was damaged ({error!s:.100}), so it starts anew; the old file is set aside as {aside}")

    def _give_up(self, error: Exception) -> None:
        self._is_usable = False
        self._note(f"the history in {self.path} cannot be used now ({error}); going on without it")
