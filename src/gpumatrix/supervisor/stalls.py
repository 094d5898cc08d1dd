"""Looks at the ranks of a launch in which no test has started or ended for a while."""

from __future__ import annotations

import time
from typing import Generator

from . import deadlock, stacks
from .events import Deadlocked, Whereabouts
from .launchers import LAUNCHERS
from .ranks import Ranks

FIRST_LOOK = 15  # seconds; each interval is twice the last
LONGEST_INTERVAL = 240
TELL_WHERE = 60


class StallWatch:
    def __init__(self, ranks: Ranks, env: dict[str, str]) -> None:
        self._ranks, self._env = ranks, env
        self._since = ranks.progressed
        self._next_look: float = FIRST_LOOK
        self._told_where = False
        self._look: Generator[None, None, None] | None = None

    @property
    def is_looking(self) -> bool:
        return self._look is not None

    def step(self) -> None:
        """Does a little, and never waits for the ranks."""
        if self._since != self._ranks.progressed:
            self.close()
            self._since, self._next_look, self._told_where = self._ranks.progressed, FIRST_LOOK, False
        if self._look is None and self._quiet >= self._next_look:
            self._next_look = self._quiet + min(self._next_look, LONGEST_INTERVAL)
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
        # A plain command may be busy with tests that we do not hear of.
        if self._quiet >= TELL_WHERE and not self._told_where and (ranks.reporting.listener or job["ranks"]):
            self._told_where = True
            yield from self._telling_where()
        is_plain = job["debugged"] is None and not job["checking"]
        if job["launcher"] and job["ranks"] and is_plain and (pids := ranks.lone_pids()):
            for proven in deadlock.prove(pids, LAUNCHERS[job["launcher"]], ranks.scratch, self._env):
                if proven and ranks.lone_pids():
                    ranks.emit.send(Deadlocked(event="deadlocked"))
                yield None

    def _telling_where(self) -> Generator[None, None, None]:
        found = []
        for stack in stacks.glance(self._ranks.processes(), self._ranks.scratch, self._env):
            if stack:
                found.append(stack)
            else:
                yield None
        self._ranks.emit.send(Whereabouts(event="whereabouts", quiet=self._quiet, stacks=found))
