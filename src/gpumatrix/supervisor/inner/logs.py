"""Gives each inner rank a log of its own. What it prints still goes where it would have gone."""

from __future__ import annotations

import os
import tty
from contextlib import suppress
from typing import Any, Iterable

from ..loop import Reader
from ..output.logs import Log, last_lines
from ..output.traces import without_traces
from ..ranks.tracker import Ranks
from .process import KEPT_OUTPUT, Process

MOST_LOGS = 200  # of the groups in which nothing has failed
TAIL_LINES = 15


class InnerLogs:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._job = ranks, ranks.job
        self._of_ranks: dict[str, int] = {}  # the launch's rank, by the path of a terminal that leads to its log

    def terminal_in_place_of(self, process: Process, outputs: list[str]) -> dict[str, Any]:
        """Answers a rank that asks for a terminal. Output that the test captures is left alone."""
        self._of_ranks.update(self._ranks.terminals)
        descriptors = [fd for fd, path in enumerate(outputs, 1) if path in self._of_ranks]
        if not descriptors or process.terminal is not None:
            return {}
        rank = self._of_ranks[outputs[descriptors[0] - 1]]
        if not (path := self.open_terminal(process, self._ranks.readers[rank], rank)):
            return {}
        self._of_ranks[path] = rank
        return {"terminal": path, "descriptors": descriptors}

    def open_terminal(self, process: Process, also: Reader | None = None, rank: int | None = None) -> str | None:
        """Opens a terminal that leads to the process's log, and returns its path."""

        def read(data: bytes) -> None:
            if data:
                self.write(process, data)
            else:
                self._of_ranks.pop(path, None)
                self._close(process)
            if data and also:
                also(data)

        try:
            ours, process.terminal = os.openpty()
        except OSError:
            return None
        tty.setraw(process.terminal)
        path = os.ttyname(process.terminal)
        self._ranks.loop.read(ours, read, is_first=rank is not None)
        return path

    def write(self, process: Process, data: bytes) -> None:
        if not process.log:
            process.log = Log(self._path(process), {}, self._ranks.reporting.scrubber, lambda marker, line: None)
        process.log.write(data)
        process.output = (process.output + data[-KEPT_OUTPUT:])[-KEPT_OUTPUT:]

    def finish(self, processes: Iterable[Process], troubled: set[int | None]) -> None:
        """Gives the logs their names. `troubled` has the groups in which something has failed."""
        room = MOST_LOGS
        for process in processes:
            self._close(process)
            if not os.path.exists(path := self._path(process)):
                continue
            room -= process.group not in troubled
            if room < 0 and process.group not in troubled:
                os.unlink(path)
                continue
            is_rank = process.group is not None
            name = f"group-{process.group}-rank-{process.number}.log" if is_rank else f"process-{process.id}.log"
            process.log_name = f"{process.id}-{name}" if os.path.exists(f"{self._job['log']}/{name}") else name
            os.rename(path, f"{self._job['log']}/{process.log_name}")

    def _close(self, process: Process) -> None:
        if process.log:
            with suppress(OSError):
                process.log.close()
            process.log = None
            text = self._ranks.reporting.scrubber.hide(process.output.decode(errors="backslashreplace"))
            process.tail = "\n".join(last_lines(without_traces(text), TAIL_LINES))

    def _path(self, process: Process) -> str:
        return f"{self._job['log']}/inner-{process.id}.log"
