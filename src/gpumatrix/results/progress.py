"""What a run says as it goes. `execution/` emits these, and the terminal, or any other listener, shows them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gpumatrix.results.record import Failure, LaunchResult


@dataclass(frozen=True)
class Noted:
    text: str
    once: bool = False  # several sessions may note the same


@dataclass(frozen=True, eq=False)
class ActivityStarted:
    """Something that takes a while. The events that follow refer to this one."""

    label: str
    announce: bool = True  # false for a launch: there are many, and each is shown when it ends


@dataclass(frozen=True)
class ActivityProgressed:
    activity: ActivityStarted
    detail: str


@dataclass(frozen=True)
class ActivityEnded:
    activity: ActivityStarted
    result: str | None  # None: it failed, or another event tells


@dataclass(frozen=True)
class FailureSeen:
    """While its launch goes on."""

    launch: str  # with its session
    failure: Failure


@dataclass(frozen=True)
class LaunchEnded:
    session: str
    result: LaunchResult


@dataclass(frozen=True)
class ShellOpening:
    """From now on the terminal is the user's."""

    commands: Mapping[str, str]  # to paste, by launch; the shell has the first one's variables
    problem: str | None  # why that launch is not ready


@dataclass(frozen=True)
class PromptOpening:
    """From now on the terminal is that rank's debugger's."""

    launch: str  # with its session
    rank: int
    ranks: int
    test: str | None  # the only one that runs


@dataclass(frozen=True)
class OutputSeen:
    """Whole lines of a rank that is followed."""

    launch: str  # with its session
    rank: int | None  # None: the launcher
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
Listener = Callable[[RunEvent], None]
