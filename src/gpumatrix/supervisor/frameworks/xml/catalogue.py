"""Names the tests of Catch2 and doctest, and keeps what a listing has told of them for the jobs that follow."""

from __future__ import annotations

import json
import re
from collections import Counter
from typing import Iterable, NamedTuple

from ...protocol import Job


class DeclaredTest(NamedTuple):
    """A test, as its framework describes it."""

    name: str
    file: str
    line: int
    suite: str = ""
    tags: str = ""
    is_skipped: bool = False  # by its own declaration

    @property
    def key(self) -> tuple[str, str, str, int]:
        return self.suite, self.name, self.file, self.line


class Catalogue:
    """The tests of a program, each under a name of its own.

    Both frameworks let tests share a name. The second is `name (2)`, also in a job that runs it alone.
    """

    def __init__(self, entries: Iterable[DeclaredTest] = ()) -> None:
        self.entries: dict[str, DeclaredTest] = {}  # by our name, in the order in which they run
        self._names: dict[tuple[str, str, str, int], str] = {}
        self._uses: Counter[str] = Counter()
        for entry in entries:
            self.name_of(entry)

    @classmethod
    def load(cls, job: Job) -> Catalogue:
        """Reads what a listing has saved, if the job is to run a part of that. Otherwise the catalogue is empty."""
        if not job["part_file"]:
            return cls()
        try:
            with open(job["catalogue_file"], "rb") as file:
                return cls(DeclaredTest(*fields) for fields in json.load(file))
        except FileNotFoundError:
            return cls()

    def save(self, job: Job) -> None:
        if self.entries:
            with open(job["catalogue_file"], "w", encoding="utf-8") as file:
                json.dump(list(self.entries.values()), file)

    def name_of(self, entry: DeclaredTest) -> str:
        if entry.key not in self._names:
            name = plain = f"{entry.suite}::{entry.name.strip()}" if entry.suite else entry.name.strip()
            while name in self.entries:
                self._uses[plain] += 1
                name = f"{plain} ({self._uses[plain] + 1})"
            self.entries[name], self._names[entry.key] = entry, name
        return self._names[entry.key]


class PartSelection(NamedTuple):
    """What becomes of a job's part."""

    to_run: list[str]
    waived: dict[str, str]  # reasons by test


def part_selection(job: Job) -> PartSelection | None:
    """Divides the job's part into tests to run and waived ones. Without a part, all that its arguments select run."""
    if not job["part_file"]:
        return None
    with open(job["part_file"], "rb") as file:
        tests = json.load(file)["tests"]
    waived = {test: reason for test in tests if (reason := why_waived(job, test))}
    return PartSelection([test for test in tests if test not in waived], waived)


def why_waived(job: Job, test: str) -> str | None:
    return next((reason for pattern, reason in job["skip"].items() if re.fullmatch(pattern, test, re.DOTALL)), None)
