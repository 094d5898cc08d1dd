"""Hears how each Python process of a launch starts, and of what it imports."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Any, Callable

from .. import processes
from ..events import WarmStarted
from ..protocol import Job
from . import wire
from .plans import Plans, Step
from .servers import RUN
from .stand_in import identity

MOST_REASONS = 5


class WarmStarts:
    def __init__(self, job: Job, folder: str, hide_secrets: Callable[[str], str]) -> None:
        self._job, self._warm, self._folder, self._hide = job, job.get("warm"), folder, hide_secrets
        node = job["placement"]["node_index"] if "placement" in job else 0
        self._plans_folder = f"{self._warm['plans']}-{node}" if self._warm else ""
        self._plans = Plans(self._plans_folder)
        self._kinds: dict[int, str] = {}  # by pid
        self._forks: set[int] = set()
        self._proven: set[str] = set()
        self._reasons: dict[int, str] = {}  # by pid: why a process has started afresh
        self._why_fresh: dict[str, None] = {}  # of those that had heavy imports
        self.doubt: str | None = None  # why a process cannot go on warm

    def open(self) -> dict[str, str]:
        """Returns the variables with which the launch's processes take part."""
        if not self._warm:
            return {}
        os.mkfifo(f"{self._folder}/lifeline")
        os.open(f"{self._folder}/lifeline", os.O_RDWR)  # until this process ends
        settings = {
            **self._warm,
            "plans": self._plans_folder,
            "own": tuple(self._job["user_code"]["origins"]),
            "identity": identity(),
            "agent": os.getppid(),
            "stand_in": [sys.executable, "-I", "-S", RUN, "stand_in"],
        }
        wire.save(f"{self._folder}/warm", settings)
        return {"GPUMATRIX_WARM": "1"}

    def on_starts_afresh(self, _: object, message: dict[str, Any]) -> None:
        self._kinds[message["child"]] = message["kind"]
        self._reasons[message["child"]] = message["why"]

    def on_forked(self, message: dict[str, Any]) -> None:
        self._kinds[message["fork"]] = message["kind"]
        self._forks.add(message["fork"])
        self._why_fresh.update(dict.fromkeys(message["unfit"]))
        processes.adopt(message["fork"], message["pid"], message["keeper"])
        with suppress(OSError):
            os.symlink(str(message["pid"]), f"{self._folder}/stand-in-{message['fork']}")

    def on_imports(self, _: object, message: dict[str, Any]) -> None:
        if kind := self._kinds.get(pid := message["pid"]):
            self._plans.add(kind, [self._without_secret(step) for step in message["steps"]])
            if pid in self._forks:
                self._proven.add(kind)
            else:
                self._why_fresh[self._reasons[pid]] = None

    def on_doubt(self, _: object, message: dict[str, Any]) -> None:
        if self.doubt is None:
            self.doubt = self._hide(message["why"])
            self._plans.note_doubt(self._kinds.get(message["fork"], ""), self.doubt)

    def close(self, is_whole: bool) -> WarmStarted | None:
        if not self._warm:
            return None
        if not self.doubt:
            self._plans.save(is_whole and self._warm["runs_all_tests"], self._proven)
        reasons = [self.doubt] if self.doubt else list(self._why_fresh)[:MOST_REASONS]
        return WarmStarted(event="warm-started", forks=len(self._forks), is_void=bool(self.doubt), why_fresh=reasons)

    def processor_seconds(self) -> float:
        """What the forks have used, which are not among this process's descendants."""
        with suppress(OSError), open(f"{self._folder}/{wire.PROCESSOR_TIME}") as file:
            return sum(map(float, file))
        return 0

    def _without_secret(self, step: Step) -> Step:
        return step if isinstance(step, str) or self._hide(str(step[1])) == str(step[1]) else step[:1]
