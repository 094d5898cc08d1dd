"""What the listeners of Catch2 and doctest share. Both write their XML as the tests run, and we give them a pipe."""

from __future__ import annotations

import re
from abc import abstractmethod
from posixpath import basename
from typing import Sequence

from ...protocol import Job
from ...sanitizers.base import Frame
from ..base import Listener
from .catalogue import Catalogue

_RULE = re.compile(r"^[-=]{79,80}$", re.MULTILINE)


class XmlListener(Listener):
    test_function: re.Pattern[str]  # as its macros name a test's body

    def __init__(self) -> None:
        self._catalogue: Catalogue | None = None  # a supervisor has one job

    def catalogue(self, job: Job) -> Catalogue:
        """One for all ranks, so that they agree on the names."""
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

    def test_at(self, frames: Sequence[Frame], near: str | None) -> str | None:
        """The last that is declared above the line of a test's body."""
        body = next((frame for frame in frames if self.test_function.search(frame.function)), None)
        if not (self._catalogue and body and body.file and body.line):
            return None
        lines = {
            test: entry.line
            for test, entry in self._catalogue.entries.items()
            if basename(entry.file) == basename(body.file) and entry.line <= body.line
        }
        last = max(lines.values(), default=None)
        tests = [test for test, line in lines.items() if line == last]  # several, for a template
        return tests[0] if len(tests) == 1 else near
