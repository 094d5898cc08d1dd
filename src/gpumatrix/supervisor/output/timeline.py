"""Says which test a rank was in at some moment. Other processes tell of their doings later, and in no order."""

from __future__ import annotations

import time
from bisect import bisect
from typing import NamedTuple

from ..events import SET_UP, TEAR_DOWN, RankEvent


class Moment(NamedTuple):
    running: tuple[str, ...] = ()  # several, where the rank has workers
    shared_step: str | None = None

    @property
    def test(self) -> str | None:
        return self.running[0] if len(self.running) == 1 else None


class Timeline:
    def __init__(self) -> None:
        self._clocks, self._moments = [0.0], [Moment()]

    def follow(self, event: RankEvent, clock: float | None) -> None:
        running, step = self._moments[-1]
        if event["event"] == "test-started":
            running, step = (*running, event["test"]), None
        elif event["event"] == "test-ended":
            running, step = tuple(test for test in running if test != event["test"]), None
        elif event["event"] == "setting-up":
            step = SET_UP if event["suite"] is not None else None
        elif event["event"] == "tearing-down":
            step = TEAR_DOWN if event["name"] else None
        else:
            return
        self._clocks.append(max(clock or time.time(), self._clocks[-1]))
        self._moments.append(Moment(running, step))

    def at(self, clock: float) -> Moment:
        return self._moments[bisect(self._clocks, clock) - 1]
