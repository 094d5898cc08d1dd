"""Hears what a launch's processes tell of themselves and of their children, and passes it on as events.

The messages come from plugin/site/ and start_rank.py.
"""

from __future__ import annotations

import marshal
import os
import shlex
import signal
import socket
import sys
import time
from collections import Counter
from contextlib import suppress
from itertools import count
from typing import Any, Callable, Dict

from .. import processes
from ..events import CallKind, InnerFailure, Note, Place
from ..frameworks.python import PLUGIN_FOLDER
from ..launchers import LAUNCHERS
from ..loop import server_at
from ..output.own_code import own_path
from ..output.timeline import Moment
from ..output.traces import TraceReader
from ..protocol import INNER_OUT, INNER_RANK, shares_of
from ..ranks import wrapping
from ..ranks.tracker import Ranks
from .logs import InnerLogs
from .process import Process

Message = Dict[str, Any]

START_RANK = os.path.join(os.path.dirname(os.path.abspath(__file__)), "start_rank.py")
SITE_FOLDER = f"{PLUGIN_FOLDER}/site"
SWEEP_SECONDS = 0.2
FILE_CLOCK_LAG = 0.005  # seconds
NOT_RECORDED = "its collectives were not compared: this torch has no flight recorder for them, or that is turned off"
# A launcher or a parent ends the other ranks with these, after the first has failed.
_ASKED_TO_END = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP, -signal.SIGPIPE)
_START_SCRIPT = """#!/bin/sh
case "$*" in *{wrapper}*) exec "$@" ;; esac
GPUMATRIX_INNER={folder} exec {start_rank} "$@"
"""


class InnerProcesses:
    def __init__(self, ranks: Ranks, env: dict[str, str]) -> None:
        self._ranks, self._job, self._emit, self._env = ranks, ranks.job, ranks.emit, env
        self._folder = f"{ranks.scratch}/inner"
        self._logs = InnerLogs(ranks)
        self._all: list[Process] = []
        self.by_pid: dict[int, Process] = {}
        self._living: dict[Process, None] = {}
        self._groups: dict[str, int] = {}  # their numbers, by key
        self._starts: Counter[tuple[str, int]] = Counter()  # by a launcher and a number
        self._troubled: set[int | None] = set()
        self._messages: list[tuple[Message, socket.socket]] = []
        self._changed: dict[Process, None] = {}
        self._next_sweep = 0.0
        self._is_stopped = self._has_noted = False
        self.has_wrapped_any = False
        self.debugged: Process | None = None
        # So that the numbers of all nodes differ.
        nodes = len(shares_of(self._job)) or 1
        first = self._job["placement"]["node_index"] + 1 if nodes > 1 else 1
        self._ids, self._group_numbers = count(first, nodes), count(first, nodes)

    def open(self) -> dict[str, str]:
        """Starts to listen. Returns the variables that lead the launch's processes here."""
        os.mkdir(self._folder)
        self._ranks.loop.accept(server_at(f"{self._folder}/socket"), self._serve)
        start_rank = shlex.join([sys.executable, "-I", "-S", START_RANK])
        script = _START_SCRIPT.format(
            wrapper=shlex.quote(self._ranks.wrapper), folder=shlex.quote(self._folder), start_rank=start_rank
        )
        with open(os.open(f"{self._folder}/start", os.O_WRONLY | os.O_CREAT, 0o700), "wb") as file:
            file.write(os.fsencode(script))
        variables = {
            "GPUMATRIX_INNER": self._folder,
            "GPUMATRIX_SITE": SITE_FOLDER,
            "PYTHONPATH": os.pathsep.join(filter(None, (SITE_FOLDER, self._env.get("PYTHONPATH")))),
        }
        if self._job.get("inner_wrapper") or self._job["prompt"]:
            variables["GPUMATRIX_WRAPS_INNER"] = "1"
        if not self._ranks.reporting.listener:
            variables["GPUMATRIX_IS_COMMAND"] = "1"
        if self._job["launcher"]:
            own = LAUNCHERS[self._job["launcher"]].before_each_rank(self._job, f"{self._folder}/start")
            variables.update({name: value for name, value in own.items() if name not in self._env})
        return variables

    def _serve(self, connection: socket.socket) -> None:
        parts: list[bytes] = []

        def read(data: bytes) -> None:
            parts.append(data)
            if not data:
                try:
                    self._messages.append((marshal.loads(b"".join(parts)), connection))
                except (EOFError, ValueError, TypeError):  # its sender was killed in the middle
                    connection.close()

        self._ranks.loop.read(os.dup(connection.fileno()), read)  # the socket stays, for the answer

    @property
    def has_messages(self) -> bool:
        return bool(self._messages)

    def step(self, sweeps: bool = False) -> None:
        """Acts on what has come. The ranks' own events are read first, since they say which test that was in."""
        sweeps = bool(self._living) and (sweeps or time.monotonic() > self._next_sweep)
        if not self._messages and not sweeps:
            return
        ended = [each for each in self._living if not processes.program(each.pid)] if sweeps else []
        self._ranks.loop.drain(rounds=4)
        messages, self._messages = self._messages, []
        for message, connection in sorted(messages, key=lambda each: float(each[0]["clock"])):
            with connection:
                handler: Callable[[Process, Message], Message | None]
                handler = getattr(self, f"_on_{message['what'].replace('-', '_')}")
                answer = handler(self._sender_of(message), message)
                if "wants_answer" in message:
                    with suppress(OSError):
                        connection.setblocking(True)
                        connection.sendall(marshal.dumps(answer or {}, 2))
        if sweeps:
            self._next_sweep = time.monotonic() + SWEEP_SECONDS
        for process in ended:
            if process.is_alive and processes.has_ended(process.pid):
                self._end(process, processes.status_of_zombie(process.pid), time.time())
        self._send_changes()

    def stop(self) -> None:
        """Takes in all that has happened so far. Whatever ends a process from now on is our doing."""
        if not self._is_stopped:
            self._ranks.loop.drain(rounds=64)
            self.step(sweeps=True)
            self._is_stopped = True

    def close(self) -> None:
        self.stop()
        self.step()
        for process in self._all:
            process.close_terminal()
        self._logs.finish(self._all, self._troubled)
        self._changed.update(dict.fromkeys(self._all))
        self._send_changes()
        if self._job["wrappers"] and not self._job["wrappers"][0] and not self.has_wrapped_any:
            self._emit.send(Note(event="note", text="the program started no rank that `wrapper` could wrap"))

    def failed_in_this_test(self, rank: int) -> list[Process]:
        """The processes of that rank that have failed during its present test, and have not gone on."""
        now = self._moment(rank, time.time()).running
        failed = (each for each in self._all if each.rank == rank and each.failed_at is not None)
        return [each for each in failed if set(self._moment(rank, each.failed_at or 0).running) >= set(now)]

    def living(self) -> list[Process]:
        return list(self._living)

    def numbers(self) -> dict[int, int]:
        """Each inner rank's number, by pid."""
        numbers = {each.pid: self._rank_behind(each).number for each in self._living}
        return {pid: number for pid, number in numbers.items() if number is not None}

    # Who is who

    def _sender_of(self, message: Message) -> Process:
        known = self.by_pid.get(message["pid"])
        is_new = not known or (message["what"] == "started" and (known.ended_at or message["clock"]) < message["clock"])
        return known if known and not is_new else self._add(message["pid"], message)

    def _add(self, pid: int, message: Message) -> Process:
        rank = int(message["rank"] or -1)
        rank = rank if rank in self._ranks.own else self._ranks.own[0]
        process = self.by_pid[pid] = Process(str(next(self._ids)), pid, rank, message["clock"])
        moment = self._moment(rank, process.started)
        process.test = moment.test
        process.is_shared = bool(self._ranks.reporting.listener) and (not moment.running or bool(moment.shared_step))
        process.is_inner = pid not in self._ranks.pids.values() and not message.get("is_rank")
        self._all.append(process)
        if process.is_inner:
            self._living[process] = None
        return process

    def _child_of(self, message: Message, is_new: bool = False) -> Process:
        known = self.by_pid.get(message["child"])
        is_stale = known and is_new and known.has_told_its_end and (known.ended_at or 0) < message["clock"] - 60
        return known if known and not is_stale else self._add(message["child"], message)

    def _put_in_group(self, process: Process, key: str, number: int, starter: str) -> None:
        if key not in self._groups:
            self._groups[key] = next(self._group_numbers)
        process.group, process.starter = self._groups[key], starter
        process.number = number if process.number is None else process.number
        self._changed[process] = None

    def _rank_behind(self, process: Process) -> Process:
        """A rank may be a shell or a tool, whose program is then its child."""
        above = process
        for _ in range(4):
            if above.group is not None or above.starter == "multiprocessing" or above.parent not in self.by_pid:
                break
            above = self.by_pid[above.parent]
        return above if above.group is not None else process

    def _moment(self, rank: int, clock: float) -> Moment:
        return self._ranks.reporting.timeline_of(rank).at(clock)

    def _test_of(self, process: Process, clock: float) -> str | None:
        moment = self._moment(process.rank, clock)
        return process.test if process.test in moment.running else moment.test

    # The messages

    def _on_started(self, process: Process, message: Message) -> Message | None:
        process.parent = message["parent"]
        if "outputs" not in message or self._is_stopped:
            return None
        return self._logs.terminal_in_place_of(process, message["outputs"])

    def _on_runs_tests(self, process: Process, message: Message) -> None:
        process.is_inner = False
        self._living.pop(process, None)

    def _on_child(self, parent: Process, message: Message) -> None:
        child = self._child_of(message, is_new=True)
        child.parent, child.program, child.starter = parent.pid, message["program"], message["starter"]
        test, _, phase = (message["phase"] or "").rpartition(" ")
        if test in self._moment(child.rank, child.started).running:
            child.test = test
        child.is_shared |= phase == "(setup)" or (parent.is_inner and parent.is_shared)
        if message["group"]:
            key, number = message["group"]
            self._put_in_group(child, key, number, message["starter"])

    def _on_starting_rank(self, starter: Process, message: Message) -> Message:
        """start_rank.py is about to become a rank, or else to start one as its child."""
        starter.parent, starter.program, starter.is_spawned = (
            message["parent"],
            message["program"],
            message["is_spawned"],
        )
        key = message["key"]
        if message["starter"]:  # Hydra does not tell its jobs apart
            self._starts[key, message["number"]] += 1
            key = f"{key} {self._starts[key, message['number']]}"
        self._put_in_group(starter, key, message["number"], message["starter"] or starter.starter)
        start = self._with_tools(starter, message["number"])
        if message["starter"] and "prompt" not in start:
            # A spawned rank's tool reports in the log of the launch's rank, where findings are looked for.
            is_checked = starter.is_spawned and self._job["ranks"] and self._job["sanitizer"]
            start["copy"] = self._logs.open_terminal(starter, self._ranks.readers[starter.rank] if is_checked else None)
            if is_checked and start["copy"]:
                before, start["env"] = wrapping.sanitizer_words(self._job, starter.rank, self._env, start["copy"])
                start["before"] += before
        return start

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

    def _on_rank_is_child(self, starter: Process, message: Message) -> None:
        """The rank's own process takes over from start_rank.py."""
        self.by_pid[starter.pid] = self._add(starter.pid, {**message, "is_rank": True})
        starter.pid, self.by_pid[message["pid_of_rank"]] = message["pid_of_rank"], starter

    def _on_killing(self, _: Process, message: Message) -> None:
        if (target := self.by_pid.get(message["child"])) and not self._crash_trace(target):
            target.is_killed = True
            self._changed[target] = None

    def _on_child_ended(self, _: Process, message: Message) -> None:
        child = self._child_of(message)
        child.is_awaited |= message.get("is_awaited", False)
        self._end(child, message["status"], message["clock"])

    def _on_aborting(self, _: Process, message: Message) -> None:
        process = self._child_of(message)
        self._ranks.loop.drain(rounds=4)
        last_words = process.output[-4096:].decode(errors="replace")
        words = LAUNCHERS[str(self._job["launcher"])].abort_in_words(last_words)
        self._fail(process, message["clock"], "exit", words, [])

    def _on_raised(self, process: Process, message: Message) -> None:
        frames = self._own_frames(message["frames"])
        if process.is_inner and process.failed_at is None:
            self._fail(process, message["clock"], "assertion", message["message"], frames, details=message["details"])

    def _on_resumed(self, process: Process, message: Message) -> None:
        process = self._rank_behind(process)
        process.failed_at = None
        self._changed[process] = None

    def _on_joined(self, process: Process, message: Message) -> None:
        if not message["is_recorded"] and not self._has_noted:
            self._has_noted = True
            self._emit.send(Note(event="note", text=NOT_RECORDED))
        key, process = message["key"], self._rank_behind(process)
        if process.is_inner:
            key = f"{key} {self._test_of(process, message['clock'])}"
            if process.group is None and message["is_world"]:
                self._put_in_group(process, key, message["number"], process.starter or "subprocess")
            if process.starter != "subprocess":  # each of whose ranks may have been started in another way
                key = f"{key} {process.group}"
            process.number = message["number"]
            self._changed[process] = None
            self._send_changes()
        details = {name: message[name] for name in ("group", "ranks", "number", "is_world", "timeout")}
        self._emit("group-joined", **self._who(process), key=key, **details)

    def _on_collectives(self, process: Process, message: Message) -> None:
        process, calls = self._rank_behind(process), message["calls"]
        timeline = self._ranks.reporting.timeline_of(process.rank)
        kinds: dict[CallKind, int] = {}
        numbered = []
        for group, backend, number, clock, name, dtype, size, is_of_main, place in calls:
            moment = timeline.at(clock)
            test = process.test if process.test in moment.running else moment.test
            kind = (name, dtype, size, test, moment.shared_step, is_of_main, place)
            numbered.append((group, backend, number, clock, kinds.setdefault(kind, len(kinds))))
        own_kinds = [(*kind[:-1], kind[-1] and self._own_place(kind[-1])) for kind in kinds]
        details = {"left": message["left"], "has_gap": message["has_gap"]}
        self._emit("collectives", **self._who(process), kinds=own_kinds, calls=numbered, **details)

    def _on_waiting(self, process: Process, message: Message) -> None:
        process = self._rank_behind(process)
        process.wait = message["wait"]
        if process.wait and process.wait["place"]:
            process.wait["place"] = self._own_place(process.wait["place"])
        self._emit("waiting", **self._who(process), wait=process.wait)

    def _who(self, process: Process) -> Message:
        return {"id": process.id, "rank": process.rank, "is_inner": process.is_inner}

    # Failures

    def _end(self, process: Process, status: int | None, clock: float) -> None:
        """Its status may come later than the news of its end, or never."""
        if self._is_stopped or not process.is_inner or process.has_told_its_end:
            return
        self._ranks.loop.drain(rounds=4)
        if dump := self._crash_trace(process):
            clock = min(clock, os.path.getmtime(self._crash_file(process)) + FILE_CLOCK_LAG)
            self._logs.write(process, dump)
        with suppress(OSError):
            os.unlink(self._crash_file(process))
        if process.is_alive:
            process.ended_at, process.ended_in, process.wait = clock, self._test_of(process, clock), None
            del self._living[process]
            process.close_terminal()
        is_crash = bool(dump) or (status or 0) < 0
        text = process.output.decode(errors="backslashreplace") if is_crash and not process.is_killed else ""
        traces = list(TraceReader(self._job, self._env).read(text, process.rank, None))
        if status is None and dump and traces:
            status = -(traces[-1]["signal"] or 0)
        process.status, process.has_told_its_end = status, status is not None
        self._changed[process] = None
        if process.is_of_mpi and status != 0 and (process.is_killed or not (process.is_awaited or dump)):
            self._blame_leaver(process)  # the launcher has ended it, or it and start_rank.py together
            return
        if not status or process.is_killed or status in _ASKED_TO_END:
            return
        if status < 0:
            frames = next((trace["frames"] for trace in reversed(traces) if trace["frames"]), [])
            self._fail(process, process.ended_at or clock, "crash", "", frames, status)
        elif process.failed_at is None and process.group is not None:
            self._fail(process, process.ended_at or clock, "exit", "", [], status)

    def _blame_leaver(self, victim: Process) -> None:
        """A launcher ends the other ranks also for one that has left with 0."""
        if victim.group not in self._troubled:
            for each in [each for each in self._all if each.group == victim.group and each.status == 0][:1]:
                self._fail(each, each.ended_at or 0, "exit", LAUNCHERS[str(self._job["launcher"])].unfinalized, [], 0)

    def _fail(
        self,
        process: Process,
        clock: float,
        cause: Any,
        message: str,
        frames: list[Place],
        status: int | None = None,
        details: str = "",
    ) -> None:
        process, hide = self._rank_behind(process), self._ranks.reporting.scrubber.hide
        if self._is_stopped or process.is_killed:
            return
        process.failed_at = clock
        self._troubled.add(process.group)
        self._changed[process] = None
        self._send_changes()
        failure = InnerFailure(
            event="inner-failure",
            id=process.id,
            test=self._test_of(process, clock),
            clock=clock,
            cause=cause,
            message=hide(message),
            details=hide(details),
            status=status,
            frames=frames,
        )
        self._emit.send(failure)

    def _crash_file(self, process: Process) -> str:
        return f"{self._folder}/crash-{process.pid}"

    def _crash_trace(self, process: Process) -> bytes:
        with suppress(OSError), open(self._crash_file(process), "rb") as file:
            return file.read(1 << 20)
        return b""

    def _own_frames(self, frames: list[Place]) -> list[Place]:
        return [(function, own, line) for function, file, line in frames if (own := own_path(self._job, file))]

    def _own_place(self, place: Place) -> Place:
        return place[0], own_path(self._job, place[1]) or place[1], place[2]

    def _send_changes(self) -> None:
        """A process that is no rank is worth telling of only once it has failed."""
        changed, self._changed = self._changed, {}
        for process in changed:
            is_notable = process.group is not None or process.failed_at is not None or process.told
            if process.is_inner and is_notable and (event := process.as_event()) != process.told:
                process.told = event
                self._emit.send(event)
