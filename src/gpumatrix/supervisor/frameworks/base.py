"""What the supervisor must know of a test framework, and how a listener shortens the filter that it writes."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from bisect import bisect
from types import MappingProxyType
from typing import Callable, Iterable, Mapping, NamedTuple, Sequence

from ..events import Place, RankEvent
from ..loop import Loop, Reader
from ..protocol import Job

LONGEST_ARGUMENT = 100_000  # bytes; Linux allows 128 KiB


class RankContext(NamedTuple):
    """What a listener has to work with, for one rank."""

    job: Job
    rank: int
    env: dict[str, str]  # that of every rank
    scratch: str  # a folder that the ranks share
    report: str  # where the rank is to write its JUnit XML
    loop: Loop
    send: Callable[[RankEvent], None]
    log: Reader  # adds to the rank's log


class CommandAdditions(NamedTuple):
    """What a listener adds to a rank's command."""

    arguments: list[str]
    variables: dict[str, str]


class Listener(ABC):
    banners: re.Pattern[str]  # the framework's lines in a log that say nothing of a failure
    dumps_python = False  # its ranks write their Python stacks on python.PYTHON_SIGNAL
    marks: tuple[str, ...] = ()  # words of its lines in a log that name a test as it starts, or say that none runs
    stopping_at_failures: Mapping[str, str] = MappingProxyType({})  # variables for a rank under a debugger

    def command(self, job: Job) -> list[str]:
        """The job's `argv`, without the options that `listen` gives anew."""
        return job["argv"]

    @abstractmethod
    def listen(self, context: RankContext) -> CommandAdditions:
        """Has a rank report its tests.

        Also narrows it to the job's `selection_file`, or has it only list where the job is `list_only`.
        """

    def listed(self, context: RankContext) -> list[str]:
        """The tests that a rank would have run, after a listing. Only for ranks that do not send them."""
        return []

    def own_output(self, log: str, test: str) -> str | None:
        """What a rank printed during a test; None where the log does not show that."""
        return None

    def marked_test(self, mark: str, started: Mapping[str, int], otherwise: str | None) -> str | None:
        """The test that runs after that line. `started` has each test's place in their order."""
        return otherwise

    def test_in_stack(self, functions: list[str], started: Mapping[str, int], near: str | None) -> str | None:
        """The test whose own code is among these. Where several share that code, the last up to `near`."""
        return None

    def test_at(self, frames: Sequence[Place], near: str | None) -> str | None:
        """The test whose code is at these files and lines, for functions that are not named after their tests."""
        return None


def distinguishing_lengths(wanted: Iterable[str], others: Iterable[str]) -> dict[str, int]:
    """The length of each other name's shortest start with which no wanted name starts."""
    in_order = sorted(wanted)
    lengths = {}
    for name in others:
        place = bisect(in_order, name)
        neighbours = in_order[max(0, place - 1) : place + 1]
        shared = max((len(os.path.commonprefix([name, each])) for each in neighbours), default=0)  # noqa: RUF071
        lengths[name] = shared + 1
    return lengths


def glob_for(name: str, length: int) -> str:
    return name if length >= len(name) else f"{name[:length]}*"
