"""Hears of the start of each process, and gives an inner rank its terminal and its tools."""

from __future__ import annotations

import os
from collections import Counter

from ..protocol import INNER_OUT, INNER_RANK
from ..ranks import wrapping
from ..ranks.tracker import Ranks
from .logs import InnerLogs
from .process import Process
from .table import Message, ProcessTable


class InnerStarts:
    def __init__(self, ranks: Ranks, table: ProcessTable, logs: InnerLogs, env: dict[str, str]) -> None:
        self._ranks, self._job, self._table, self._logs, self._env = ranks, ranks.job, table, logs, env
        self._starts: Counter[tuple[str, int]] = Counter()  # by a launcher's job and a rank
        self.has_wrapped_any = False
        self.debugged: Process | None = None

    def on_started(self, process: Process, message: Message) -> Message | None:
        process.parent, process.is_python = message["parent"], True
        return self._logs.terminal_in_place_of(process, message["outputs"]) if "outputs" in message else None

    def on_runs_tests(self, process: Process, message: Message) -> None:
        process.is_inner = False
        self._table.living.pop(process, None)

    def on_child(self, parent: Process, message: Message) -> None:
        child = self._table.child_in(message)
        child.parent, child.program, child.starter = parent.pid, message["program"], message["starter"]
        test, _, phase = (message["phase"] or "").rpartition(" ")
        if test in self._table.moment(child, child.started).running:
            child.test = test
        child.is_shared |= phase == "(setup)" or (parent.is_inner and parent.is_shared)
        if message["group"]:
            key, number = message["group"]
            self._table.put_in_group(child, key, number, message["starter"])

    def on_starting_rank(self, process: Process, message: Message) -> Message:
        """start_rank.py is about to become a rank. For an MPI launcher it starts one as its child."""
        process.parent, process.program = message["parent"], message["program"]
        key, number, launcher = message["key"], message["number"], message["starter"]
        if launcher:  # Hydra does not tell its jobs apart
            self._starts[key, number] += 1
            key = f"{key} {self._starts[key, number]}"
        self._table.put_in_group(process, key, number, launcher or process.starter)
        start = self._with_tools(process, number)
        if not launcher or "prompt" in start:
            return start
        # A sanitizer follows a rank's children, but not what mpirun spawns for it. Findings must reach the rank's log.
        needs_sanitizer = process.is_spawned and self._job["ranks"] and self._job["sanitizer"]
        start["copy"] = self._logs.open_terminal(
            process, self._ranks.readers[process.rank] if needs_sanitizer else None
        )
        if needs_sanitizer and start["copy"]:
            before, start["env"] = wrapping.sanitizer_words(self._job, process.rank, self._env, start["copy"])
            start["before"] += before
        return start

    def on_rank_is_child(self, process: Process, message: Message) -> None:
        """The rank's own process takes over from start_rank.py."""
        self._table.add(process.pid, message, is_inner=False)
        process.pid = message["pid_of_rank"]
        self._table.by_pid[process.pid] = process

    def _with_tools(self, process: Process, number: int) -> Message:
        """The words and variables with which a rank is to start: those of the debugger, or else of the wrapper."""
        prompt = self._job["prompt"]
        if prompt and prompt["inner_rank"] == number and self._ranks.prompt and not self.debugged:
            self.debugged = process
            return {**wrapping.inner_rank_at_prompt(prompt), "prompt": self._ranks.prompt.path}
        words, out = self._job.get("inner_wrapper", []), f"{self._job['log']}/group-{process.group}"
        if any(INNER_OUT in word for word in words):
            os.makedirs(out, exist_ok=True)
        self.has_wrapped_any |= bool(words)
        return {"before": [word.replace(INNER_RANK, str(number)).replace(INNER_OUT, out) for word in words]}
