"""What the listeners of Catch2 and doctest share. Both write their XML as the tests run, and we give them a pipe.

A catalogue names their tests, and keeps what a listing has told of them for the jobs that follow.
"""

from __future__ import annotations

import json
import os
import re
from abc import abstractmethod
from collections import Counter
from posixpath import basename
from typing import Iterable, NamedTuple, Sequence

from ..events import Note, Place
from ..loop import Reader
from ..protocol import Job
from .base import Listener, RankContext

_RULE = re.compile(r"^[-=]{79,80}$", re.MULTILINE)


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
        if not job["selection_file"]:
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
        if name_without_place := self._names.get((entry.suite, entry.name, "", 0)):  # as doctest 2.3 lists them
            return name_without_place
        if entry.key not in self._names:
            name = plain = f"{entry.suite}::{entry.name.strip()}" if entry.suite else entry.name.strip()
            while name in self.entries:
                self._uses[plain] += 1
                name = f"{plain} ({self._uses[plain] + 1})"
            self.entries[name], self._names[entry.key] = entry, name
        return self._names[entry.key]


class PartSelection(NamedTuple):
    """The tests of a job's part, divided into those to run and the waived ones."""

    to_run: list[str]
    waived: dict[str, str]  # reasons by test


def part_selection(job: Job) -> PartSelection | None:
    """Reads the job's part. Without one, all tests that its arguments select run."""
    if not job["selection_file"]:
        return None
    with open(job["selection_file"], "rb") as file:
        tests = json.load(file)["tests"]
    waived = {test: reason for test in tests if (reason := why_waived(job, test))}
    return PartSelection([test for test in tests if test not in waived], waived)


def why_waived(job: Job, test: str) -> str | None:
    return next((reason for pattern, reason in job["skip"].items() if re.fullmatch(pattern, test, re.DOTALL)), None)


class XmlListener(Listener):
    test_function: re.Pattern[str]  # as its macros name a test's body

    def __init__(self) -> None:
        self._catalogue: Catalogue | None = None  # a supervisor has one job

    def catalogue(self, job: Job) -> Catalogue:
        """The job's catalogue, which all ranks share so that they agree on the names."""
        self._catalogue = self._catalogue or Catalogue.load(job)
        return self._catalogue

    @abstractmethod
    def heading(self, name: str) -> str:
        """A regular expression for what its console prints above a failure in that test."""

    def own_output(self, log: str, test: str) -> str | None:
        """Nothing marks a test's start, so this is the log up to the test's last failure."""
        entry = self._catalogue.entries.get(test) if self._catalogue else None
        headings = list(re.finditer(self.heading(entry.name.strip()), log)) if entry else []
        if not headings:
            return None
        rule = _RULE.search(log, headings[-1].end())
        return log[: rule.start()] if rule else log

    def test_at(self, frames: Sequence[Place], near: str | None) -> str | None:
        """The last test that is declared above the line of a test's body."""
        bodies = ((file, line) for function, file, line in frames if self.test_function.search(function))
        body_file, body_line = next(bodies, (None, None))
        if not (self._catalogue and body_file and body_line):
            return None
        lines = {
            test: entry.line
            for test, entry in self._catalogue.entries.items()
            if basename(entry.file) == basename(body_file) and entry.line <= body_line
        }
        last = max(lines.values(), default=None)
        tests = [test for test, line in lines.items() if line == last]  # several, for a template
        return tests[0] if len(tests) == 1 else near


def pipe_to(reader: Reader, context: RankContext) -> str:
    """The path of a named pipe. We hold it open, so the rank may open and close it as often as it likes."""
    path = f"{context.scratch}/stream-{context.rank}"
    os.mkfifo(path)
    context.loop.read(os.open(path, os.O_RDWR), reader)
    return path


def output_to(path: str | None, context: RankContext) -> Reader:
    """Ranks would overwrite each other in the user's file, so it is rank 0's, and the others write to their logs."""
    if not path or path == "-" or path.startswith(("%", "/dev/")) or context.rank:
        return context.log
    path = os.path.join(context.job["cwd"], path)
    try:
        open(path, "wb").close()
    except OSError as error:
        context.send(Note(event="note", text=f"{path} was not written: {error.strerror}"))
        return context.log

    def append(data: bytes) -> None:
        with open(path, "ab") as file:
            file.write(data)

    return append


def is_at_prompt(context: RankContext) -> bool:
    """Whether a person debugs this rank."""
    return context.job["prompt"] is not None and context.job["debugged_rank"] == context.rank
