"""The events that tell of a run's progress. The runner emits them, and usually the terminal shows them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from gpumatrix.results.record import Failure, LaunchResult


@dataclass(frozen=True)
class Noted:
    text: str
    once: bool = False  # show it once, even if several sessions note it


@dataclass(frozen=True, eq=False)
class ActivityStarted:
    """Something has started that takes a while, such as a build. Its later events refer to this one."""

    label: str
    announce: bool = True  # false for a launch: there are many, and each is shown when it ends


@dataclass(frozen=True)
class ActivityProgressed:
    activity: ActivityStarted
    detail: str


@dataclass(frozen=True)
class ActivityEnded:
    activity: ActivityStarted
    result: str | None  # None if it failed, or if another event gives the result


@dataclass(frozen=True)
class FailureSeen:
    """A failure was seen while its launch is still running."""

    launch: str  # SESSION/LAUNCH
    failure: Failure


@dataclass(frozen=True)
class LaunchEnded:
    session: str
    result: LaunchResult


@dataclass(frozen=True)
class ShellOpening:
    """A shell is about to open, and takes over the terminal."""

    commands: Mapping[str, str]  # each launch's command, to paste; the shell has the first one's variables
    problem: str | None  # why that launch is not ready


@dataclass(frozen=True)
class PromptOpening:
    """A rank's debugger is about to prompt, and takes over the terminal."""

    launch: str  # SESSION/LAUNCH
    rank: int
    ranks: int | None  # None: the program starts that rank by itself
    test: str | None  # the only test that runs, if one was chosen


@dataclass(frozen=True)
class OutputSeen:
    """A rank that the user follows has printed whole lines."""

    launch: str  # SESSION/LAUNCH
    rank: int | None  # None for the launcher
    text: str


RunEvent = (
    Noted
    | ActivityStarted
    | ActivityProgressed
    | ActivityEnded
    | FailureSeen
    | OutputSeen
    | LaunchEnded
    | ShellOpening
    | PromptOpening
)
RunEventHandler = Callable[[RunEvent], None]


class Activity:
    """Reports the progress and the result of something that takes a while."""

    def __init__(self, started: ActivityStarted, listener: RunEventHandler) -> None:
        self._started, self._listener = started, listener
        self.result: str | None = None

    def show(self, detail: str) -> None:
        self._listener(ActivityProgressed(self._started, detail))

    def finish(self, result: str) -> None:
        self.result = result


@contextmanager
def activity(listener: RunEventHandler, label: str, announce: bool = True) -> Iterator[Activity]:
    started = ActivityStarted(label, announce)
    running = Activity(started, listener)
    listener(started)
    try:
        yield running
    finally:
        listener(ActivityEnded(started, running.result))
