"""Knows which process is which, and tells the controller of those that matter."""

from __future__ import annotations

from itertools import count
from typing import Any, Dict

from ..output.timeline import Moment
from ..protocol import shares_of
from ..ranks.tracker import Ranks
from .process import Process

Message = Dict[str, Any]  # from plugin/site/ or start_rank.py: `what`, the sender's `pid` and `rank`, `clock`, and more

PID_REUSE_SECONDS = 60  # a parent tells of its child's start sooner than this after that child's end


class ProcessTable:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.all: list[Process] = []
        self.by_pid: dict[int, Process] = {}
        self.living: dict[Process, None] = {}  # the inner ones
        self._groups: dict[str, int] = {}  # their numbers, by key
        self._changed: dict[Process, None] = {}
        # So that the numbers of all nodes differ.
        nodes = len(shares_of(ranks.job)) or 1
        first = ranks.job["placement"]["node_index"] + 1 if nodes > 1 else 1
        self._ids, self._group_numbers = count(first, nodes), count(first, nodes)

    def sender_of(self, message: Message) -> Process:
        known, clock = self.by_pid.get(message["pid"]), message["clock"]
        is_new = not known or (message["what"] == "started" and (known.ended_at or clock) < clock)
        return known if known and not is_new else self.add(message["pid"], message)

    def child_in(self, message: Message) -> Process:
        known, clock = self.by_pid.get(message["child"]), message["clock"]
        is_new = not known or (message["what"] == "child" and (known.ended_at or clock) < clock - PID_REUSE_SECONDS)
        return known if known and not is_new else self.add(message["child"], message)

    def add(self, pid: int, message: Message, is_inner: bool = True) -> Process:
        """A spawned rank descends from none of the launch's, and counts for the first."""
        rank = int(message["rank"] or -1)
        rank = rank if rank in self._ranks.own else self._ranks.own[0]
        process = self.by_pid[pid] = Process(str(next(self._ids)), pid, rank, message["clock"])
        moment = self.moment(process, process.started)
        process.test = moment.test
        process.is_shared = bool(self._ranks.reporting.listener) and (not moment.running or bool(moment.shared_step))
        process.is_inner = is_inner and pid not in self._ranks.pids.values()
        self.all.append(process)
        if process.is_inner:
            self.living[process] = None
        return process

    def put_in_group(self, process: Process, key: str, number: int, starter: str) -> None:
        if key not in self._groups:
            self._groups[key] = next(self._group_numbers)
        process.group, process.starter = self._groups[key], starter
        process.number = number if process.number is None else process.number
        self.note_change(process)

    def rank_behind(self, process: Process) -> Process:
        """A rank may be a shell or a tool, whose program is then its child."""
        parent = self.by_pid.get(process.parent)
        is_its_program = process.group is None and parent and parent.group is not None and not parent.is_python
        return parent if parent and is_its_program else process

    def moment(self, process: Process, clock: float) -> Moment:
        return self._ranks.reporting.timeline_of(process.rank).at(clock)

    def test_of(self, process: Process, clock: float) -> str | None:
        """Where several tests run at once, only the one that has started the process can be its own."""
        moment = self.moment(process, clock)
        return process.test if process.test in moment.running else moment.test

    def note_change(self, process: Process) -> None:
        self._changed[process] = None

    def send_changes(self) -> None:
        """A process that is no rank is worth telling of only once it has failed."""
        changed, self._changed = self._changed, {}
        for process in changed:
            is_notable = process.group is not None or process.failed_at is not None or process.told
            if process.is_inner and is_notable and (event := process.as_event()) != process.told:
                process.told = event
                self._ranks.emit.send(event)
