"""Hears how each Python process of a launch starts, and of what it imports."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Any, Callable

from .. import processes
from ..events import WarmStarted
from ..protocol import Job
from . import variables, wire
from .plans import OTHER_TESTS, Plans, Step, long_kind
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
        self._unchecked: set[int] = set()  # the forks that have imported some of their server's modules, and not all
        self._proven: set[str] = set()
        self._reasons: dict[int, str] = {}  # by pid: why a process has started afresh
        self._why_fresh: dict[str, None] = {}  # of those that had heavy imports
        self.doubt: str | None = None  # why a process cannot go on warm

    def open(self) -> dict[str, str]:
        """Returns the variables with which the launch's processes take part."""
        if not self._warm:
            return {}
        self._plans.mark_edited()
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
        if not (started_as := self._kinds.get(pid := message["pid"])):
            return
        kind = long_kind(started_as) if message["is_long"] else started_as
        if message["have_all_worked"]:
            self._plans.add(kind, [self._without_secret(step) for step in message["steps"]], message["code"])
        if pid not in self._forks:
            self._why_fresh[self._reasons[pid]] = None
        elif kind == started_as:
            self._proven.add(kind)

    def on_collected(self, _: object, message: dict[str, Any]) -> dict[str, Any]:
        if not (kind := self._kinds.get(pid := message["pid"])):
            return {}
        is_doubted = pid in self._forks and self._plans.has_lost_tests(kind, message["tests"])
        if is_doubted and self.doubt is None:
            self.doubt = OTHER_TESTS
        self._plans.add_tests(kind, message["tests"])
        return {"is_doubted": is_doubted}

    def on_imports_begin(self, _: object, message: dict[str, Any]) -> None:
        # A pool's worker is checked before its first result, and may well be ended without having given one.
        if not self._kinds.get(message["pid"], "pool").startswith("pool"):
            self._unchecked.add(message["pid"])

    def on_imports_end(self, _: object, message: dict[str, Any]) -> dict[str, Any]:
        self._unchecked.discard(pid := message["pid"])
        if file := pid in self._kinds and self._plans.unproved_file(self._kinds[pid], message.get("code", {})):
            self._doubt(pid, f"{file} has not yet run between the imports of a fresh process")
        return {"is_doubted": bool(file)}

    def on_doubt(self, _: object, message: dict[str, Any]) -> None:
        self._doubt(message["fork"], message["why"], message["module"])

    def _doubt(self, fork: int, why: str, module: str | None = None) -> None:
        if self.doubt is None:
            self.doubt = self._hide(why)
            self._plans.note_doubt(self._kinds.get(fork, ""), self.doubt, module)

    def close(self, is_whole: bool, has_passed: bool) -> WarmStarted | None:
        if not self._warm:
            return None
        if self._unchecked and is_whole and has_passed:
            self._doubt(min(self._unchecked), "a process has ended before it came to all that it imported before")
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
        if isinstance(step, str) or step[1] is None:
            return step
        return step if variables.is_harmless(*step) and self._hide(step[1]) == step[1] else step[:1]
