"""Decides when to look at the ranks of a launch in which no test starts or ends, and what the looks prove.

A host is a cluster of one node. There the supervisor runs the StallWatch, and asks its own RankInspector.
On a cluster the controller runs it, because only the controller knows whether any node makes progress.
"""

from __future__ import annotations

import math
import time
from typing import Any, Callable, Generator, Literal, Protocol

from ..events import Deadlocked, StackSnapshot
from ..frameworks import LISTENERS
from ..protocol import Job, shares_of

FIRST_LOOK_SECONDS = 15  # each interval is twice the last
FIRST_ROLL_CALL_SECONDS = 1  # likewise
LONGEST_INTERVAL_SECONDS = 240
SHOW_STACKS_SECONDS = 60

# `stacks` is answered with the stacks of a node's processes, `blocked` and `still-blocked` with the state of its ranks.
# `gone` asks whether all its ranks have ended, and `joining` whether one is in MPI_Init.
StallQuestion = Literal["stacks", "blocked", "still-blocked", "gone", "joining"]
MOVING = "moving"
BLOCKED = "blocked"
LEAVING = "leaving"  # the ranks are in MPI's last call, or gone


class Inspectors(Protocol):
    """The RankInspectors of all of a job's nodes."""

    def ask(self, question: StallQuestion) -> Generator[None, None, list[Any]]:
        """Yields until every node has answered. A node whose supervisor has ended answers None."""

    def end_look(self) -> None:
        """Ends the look, so that no debugger stays attached."""


class StallWatch:
    def __init__(self, job: Job, inspectors: Inspectors, report: Callable[[StackSnapshot | Deadlocked], None]) -> None:
        self._job, self._inspectors, self._report = job, inspectors, report
        self._scale = job["wait_scale"]
        self._look: Generator[None, None, None] | None = None
        self._restart(time.monotonic())

    def _restart(self, quiet_since: float) -> None:
        self._quiet_since = quiet_since
        self._next_look = FIRST_LOOK_SECONDS * self._scale  # in seconds of quiet
        self._next_roll_call = FIRST_ROLL_CALL_SECONDS if shares_of(self._job) else math.inf
        self._may_show_stacks = _stacks_are_worth_showing(self._job)

    @property
    def is_looking(self) -> bool:
        return self._look is not None

    def step(self, last_progress: float) -> None:
        """Does a little, and never waits. `last_progress` is when a rank last started, or started or ended a test."""
        if last_progress > self._quiet_since:
            self.close()
            self._restart(last_progress)
        if self._look is None and self._quiet >= self._next_look:
            self._next_look = self._quiet + min(self._next_look, LONGEST_INTERVAL_SECONDS * self._scale)
            self._look = self._look_at_ranks()
        if self._look is None and self._quiet >= self._next_roll_call:
            self._next_roll_call = self._quiet + min(self._next_roll_call, LONGEST_INTERVAL_SECONDS)
            self._look = self._call_roll()
        if self._look and next(self._look, True):
            self.close()

    def close(self) -> None:
        if self._look:
            self._look.close()
            self._look = None
            self._inspectors.end_look()

    @property
    def _quiet(self) -> float:
        return time.monotonic() - self._quiet_since

    def _look_at_ranks(self) -> Generator[None, None, None]:
        if self._may_show_stacks and self._quiet >= SHOW_STACKS_SECONDS * self._scale:
            self._may_show_stacks = False
            answers = yield from self._inspectors.ask("stacks")
            stacks = [stack for answer in answers for stack in answer or ()]
            self._report(StackSnapshot(event="stack-snapshot", quiet=self._quiet, stacks=stacks))
        if _can_prove_deadlock(self._job) and (yield from self._is_deadlocked()):
            self._report(Deadlocked(event="deadlocked"))

    def _call_roll(self) -> Generator[None, None, None]:
        """No rank leaves MPI_Init before all have entered it. Open MPI misses a whole node whose ranks never do."""
        if not _can_prove_deadlock(self._job) or not any((yield from self._inspectors.ask("gone"))):
            return
        if not any((yield from self._inspectors.ask("joining"))):
            return
        self._report(Deadlocked(event="deadlocked"))

    def _is_deadlocked(self) -> Generator[None, None, bool]:
        """Every node must prove its ranks blocked, and none may have moved by the time of the last proof."""
        if not _all_wait((yield from self._inspectors.ask("blocked"))):
            return False
        return _all_wait((yield from self._inspectors.ask("still-blocked")))


def _all_wait(states: list[str | None]) -> bool:
    return BLOCKED in states and all(state in (BLOCKED, LEAVING) for state in states)


def _stacks_are_worth_showing(job: Job) -> bool:
    """A plain command may be busy with tests that we do not hear of."""
    return job["framework"] in LISTENERS or bool(job["ranks"])


def _can_prove_deadlock(job: Job) -> bool:
    """The proof needs a debugger of our own on every rank."""
    return bool(job["launcher"] and job["ranks"]) and job["debugged_rank"] is None and not job["sanitizer"]
