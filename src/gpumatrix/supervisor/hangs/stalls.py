"""Looks at the ranks of a launch in which no test has started or ended for a while."""

from __future__ import annotations

import time
from typing import Generator

from ..events import Deadlocked, StackSnapshot
from ..frameworks import LISTENERS
from ..launchers import LAUNCHERS
from ..protocol import Job
from ..ranks.tracker import Ranks
from . import deadlock, stacks

FIRST_LOOK = 15  # seconds; each interval is twice the last
LONGEST_INTERVAL = 240
TELL_WHERE = 60


def is_worth_telling(job: Job) -> bool:
    """Where its processes are. A plain command may be busy with tests that we do not hear of."""
    return job["kind"] in LISTENERS or bool(job["ranks"])


def may_prove(job: Job) -> bool:
    """A deadlock. That needs a debugger of our own on every rank."""
    return bool(job["launcher"] and job["ranks"]) and job["debugged"] is None and not job["checking"]


class StallWatch:
    def __init__(self, ranks: Ranks, env: dict[str, str]) -> None:
        self._ranks, self._env = ranks, env
        self._since = ranks.progressed
        self._scale = ranks.job["wait_scale"]
        self._next_look = FIRST_LOOK * self._scale
        self._told_where = False
        self._look: Generator[None, None, None] | None = None

    @property
    def is_looking(self) -> bool:
        return self._look is not None

    def step(self) -> None:
        """Does a little, and never waits for the ranks."""
        if self._since != self._ranks.progressed:
            self.close()
            self._since, self._next_look, self._told_where = self._ranks.progressed, FIRST_LOOK * self._scale, False
        if self._look is None and self._quiet >= self._next_look:
            self._next_look = self._quiet + min(self._next_look, LONGEST_INTERVAL * self._scale)
            self._look = self._looking()
        if self._look and next(self._look, True):
            self._look = None

    def close(self) -> None:
        if self._look:
            self._look.close()
            self._look = None

    @property
    def _quiet(self) -> float:
        return time.monotonic() - self._since

    def _looking(self) -> Generator[None, None, None]:
        ranks, job = self._ranks, self._ranks.job
        if self._quiet >= TELL_WHERE * self._scale and not self._told_where and is_worth_telling(job):
            self._told_where = True
            yield from self._telling_where()
        if job["launcher"] and may_prove(job) and (pids := ranks.lone_pids()):
            for proven in deadlock.prove(pids, LAUNCHERS[job["launcher"]], ranks.scratch, self._env, self._scale):
                if proven and ranks.lone_pids():
                    ranks.emit.send(Deadlocked(event="deadlocked"))
                yield None

    def _telling_where(self) -> Generator[None, None, None]:
        found = yield from stacks.glance_at_all(self._ranks.processes(), self._ranks.scratch, self._env)
        self._ranks.emit.send(StackSnapshot(event="whereabouts", quiet=self._quiet, stacks=found))
