"""Passes on what plugin/site/gpumatrix_collectives.py tells, with the test that each call was made in."""

from __future__ import annotations

import time
from typing import Any

from .. import processes, sleep
from ..events import Note, Place
from ..output.own_code import own_path
from ..protocol import SHORT_WAIT_SECONDS
from ..ranks.tracker import Ranks
from .process import Process
from .table import Message, ProcessTable

NOT_RECORDED = "its collectives were not compared: this torch has no flight recorder for them, or that is turned off"


class CollectiveRelay:
    def __init__(self, ranks: Ranks, table: ProcessTable) -> None:
        self._job, self._emit, self._table = ranks.job, ranks.emit, table
        self._has_noted = False
        self._scopes: dict[Process, str] = {}
        self._parents_wake_at: dict[int, float] = {}  # by pid

    def on_joined(self, process: Process, message: Message) -> None:
        """The workers of one test may use the same store as those of the next."""
        if not message["is_recorded"] and not self._has_noted:
            self._has_noted = True
            self._emit.send(Note(event="note", text=NOT_RECORDED))
        key, process = message["key"], self._table.rank_behind(process)
        if process.is_inner:
            if message["is_world"]:
                self._scopes[process] = self._scope_of(process, message)
            key += self._scopes.get(process, "")
            if process.group is None:
                self._table.put_in_group(process, key, message["number"], "subprocess")
            process.number = message["number"]
            self._table.note_change(process)
            self._table.send_changes()
        details = {name: message[name] for name in ("group", "ranks", "number", "is_world", "timeout")}
        self._emit("group-joined", **_who(process), key=key, **details)

    def _scope_of(self, process: Process, message: Message) -> str:
        """What else the ranks of its world have in common. They may have been started in different ways."""
        test = self._table.test_of(process, message["clock"])
        if process.group is None or process.starter == "subprocess":
            return f" {test}"
        started = sum(each.group == process.group for each in self._table.all)
        is_alone = started == 1 and process.starter == "multiprocessing"
        return "" if is_alone else f" {test} {process.group}"

    def on_collectives(self, process: Process, message: Message) -> None:
        process = self._table.rank_behind(process)
        kinds: dict[tuple[Any, ...], int] = {}  # each a CallKind, but with the callers for its place
        calls = []
        for group, backend, number, clock, name, dtype, size, is_of_main, callers in message["calls"]:
            moment = self._table.moment(process, clock)
            kind = (name, dtype, size, moment.test or process.test, moment.shared_step, is_of_main, callers)
            calls.append((group, backend, number, clock, kinds.setdefault(kind, len(kinds))))
        places = {callers: self._place(callers) for callers in {kind[-1] for kind in kinds}}
        own_kinds = [(*kind[:-1], places[kind[-1]]) for kind in kinds]
        details = {"left": message["left"], "has_gap": message["has_gap"]}
        self._emit("collectives", **_who(process), kinds=own_kinds, calls=calls, **details)

    def on_waiting(self, process: Process, message: Message) -> None:
        process.wait = message["wait"]
        if process.wait:
            process.wait["place"] = self._place(message["callers"])
            process.wait["is_watched"] = process.wait["seconds"] < SHORT_WAIT_SECONDS and self._parent_wakes(process)
        self._emit("waiting", **_who(self._table.rank_behind(process)), wait=process.wait)

    def _parent_wakes(self, process: Process) -> bool:
        """Whether its parent works, or waits with a short limit, and may then end it or give it its peer."""
        if not process.is_inner:
            return False
        limit = sleep.seconds_left(process.parent, process.parent)
        is_at_work = processes.read(process.parent, "syscall").startswith("running")
        if is_at_work or sleep.POLLING_SECONDS < limit <= SHORT_WAIT_SECONDS:
            self._parents_wake_at[process.parent] = time.monotonic() + limit + sleep.POLLING_SECONDS
        return time.monotonic() < self._parents_wake_at.get(process.parent, 0)

    def _place(self, callers: tuple[Place, ...]) -> Place | None:
        """The innermost in the user's own code. A library may lie anywhere, as after an editable install."""
        for function, file, line in callers:
            if own := own_path(self._job, file):
                return function, own, line
        return callers[-1] if callers else None


def _who(process: Process) -> Message:
    return {"id": process.id, "rank": process.rank, "is_inner": process.is_inner}
