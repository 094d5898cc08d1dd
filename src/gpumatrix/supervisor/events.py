"""All that a supervisor can say of a job, and the reasons for which it stops one. Each event is a line of JSON."""

from __future__ import annotations

from typing import Literal, TypedDict, Union

StopReason = Literal[
    "timeout",  # the job's
    "stranded",  # a rank has failed, and the others wait for it in vain
    "died",  # a rank or a worker has ended with its work undone
    "cancelled",  # the run is ending
]
WITH_STACKS: tuple[StopReason, ...] = ("timeout", "stranded")

TestOutcome = Literal["passed", "failed", "skipped"]

# Lines of the output that are the only witness of something.
Sign = Literal[
    # The launcher's
    "signal",  # a process that it started died of one
    "worker-signal",  # a process is dying of one
    "abort",  # a rank has ended the whole job
    "unfinalized",  # a rank left the job without saying so
    # A framework's
    "no-tests",
    "some-tests",
    # The manifest's
    "evidence",
    "forbid",
    "expect",
]


class _Event(TypedDict, total=False):
    t: float  # seconds since the job's start, added on sending
    order: int  # its place in the stream, added on receiving


class _FromRank(_Event, total=False):
    rank: int  # the supervisor adds it, where the rank does not


class _FromReport(_Event, total=False):
    rank: int | None  # None: a JUnit file that the command wrote


class _WithFigures(TypedDict, total=False):
    properties: dict[str, str]


# The job as a whole


class Started(_Event):
    event: Literal["started"]
    ranks: int


class Progress(_Event):
    """The last line of a step's output has changed."""

    event: Literal["progress"]
    line: str


class Seen(_Event):
    """The first line of a log that matches one of the job's patterns."""

    event: Literal["seen"]
    name: Sign
    rank: int | None  # None: the launcher's log
    line: str


class LauncherEnded(_Event):
    event: Literal["launcher-ended"]
    status: int  # negative: a signal


class Stopping(_Event):
    """Whatever the ranks do after this is our doing."""

    event: Literal["stopping"]
    reason: StopReason


class Stack(_Event):
    """Of one process's main thread. A frame is [function, place], and the innermost comes first."""

    event: Literal["stack"]
    rank: int | None  # None: a spawned worker
    file: str
    native: list[list[str]]
    python: list[list[str]]


class Note(_Event):
    event: Literal["note"]
    text: str


class LogClosed(_Event):
    event: Literal["log"]
    rank: int | None
    file: str
    tail: str


class Error(_Event):
    """The supervisor itself has failed."""

    event: Literal["error"]
    errno: int | None
    text: str
    path: str | None


class End(_Event):
    """The last event. A stream without it, or with another checksum, cannot pass."""

    event: Literal["end"]
    checksum: int  # CRC-32 of all lines before


# A rank's process


class RankStarted(_FromRank):
    event: Literal["rank-started"]


class RankTakenDown(_FromRank):
    """The launcher has sent it a signal."""

    event: Literal["rank-taken-down"]


class RankEnded(_FromRank):
    event: Literal["rank-ended"]
    status: int | None  # negative: a signal; None: it vanished, with its wrapper


# A rank's tests, as they run


class TestsStarted(_FromRank):
    event: Literal["tests-started"]


class TestStarted(_FromRank):
    event: Literal["test-started"]
    test: str


class _ProblemDetails(_FromRank, total=False):
    file: str | None
    line: int | None
    details: str  # a traceback
    status: int | None  # of a worker process that died


class Problem(_ProblemDetails):
    event: Literal["problem"]
    cause: Literal["assertion", "crash", "exit"]
    test: str | None
    message: str


class Acquitted(_FromRank):
    """What looked like this test's problem was a skip."""

    event: Literal["acquitted"]
    test: str | None


class TestEnded(_FromRank, _WithFigures):
    event: Literal["test-ended"]
    test: str
    outcome: TestOutcome
    seconds: float
    message: str


class _Counted(_FromRank, total=False):
    collected: int  # the tests that it meant to run


class TestsEnded(_Counted):
    event: Literal["tests-ended"]


# The XML reports, after the ranks have ended


class CaseReported(_FromReport, _WithFigures):
    event: Literal["case"]
    test: str
    outcome: TestOutcome
    seconds: float
    message: str


class ReportRead(_FromReport):
    event: Literal["report"]
    error: str | None


ProcessEvent = Union[RankStarted, RankTakenDown, RankEnded]
TestEvent = Union[TestsStarted, TestStarted, Problem, Acquitted, TestEnded, TestsEnded]
ReportEvent = Union[CaseReported, ReportRead]
JobEvent = Union[Started, Progress, Seen, LauncherEnded, Stopping, Stack, Note, LogClosed, Error, End]
Event = Union[JobEvent, ProcessEvent, TestEvent, ReportEvent]
