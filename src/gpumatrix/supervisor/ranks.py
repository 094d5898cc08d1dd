"""Gives each rank of a launch its own paths, and listens to what it says."""

from __future__ import annotations

import glob
import json
import marshal
import os
import sys
import time
import tty
from functools import partial
from typing import Any, Callable

from . import gdb, processes, stacks
from .events import (
    LauncherEnded,
    RankEnded,
    RankEvent,
    RankStarted,
    RankTakenDown,
    ReportEvent,
    ReportRead,
    TestsListed,
)
from .junit import read_report
from .launchers import LAUNCHERS
from .listeners import LISTENERS, Additions, Listening
from .loop import Loop, Reader, by_line
from .plugin import gpumatrix_ports
from .protocol import Emitter, Job

HERE = os.path.dirname(os.path.abspath(__file__))
MOST_TROUBLED = 200  # failed tests of one rank whose own output is looked for
LISTED_AT_ONCE = 1000


class Ranks:
    def __init__(self, job: Job, scratch: str, loop: Loop, emit: Emitter) -> None:
        self.job, self.scratch, self.loop, self.emit = job, scratch, loop, emit
        self.count = job["ranks"] or 1
        self.listener = LISTENERS.get(job["kind"])
        self.wrappers: dict[int, int] = {}  # rank by pid
        self.pids: dict[int, int] = {}  # by rank
        self.progressed = time.monotonic()  # when a rank last started, or started or ended a test
        self.any_ended_badly = self.any_killed = False
        self.endings: list[RankTakenDown | RankEnded | LauncherEnded] = []  # not yet announced
        self.old_reports: dict[str, dict[str, int]] = {}
        self._listening: list[Listening] = []
        self._failed: list[dict[str, None]] = [{} for _ in range(self.count)]  # each rank's tests
        self._running: list[dict[str, None]] = [{} for _ in range(self.count)]

    def wrap(self, argv: list[str], env: dict[str, str], output: Callable[[int], Reader]) -> list[str]:
        """The command for the launcher, which starts `argv` with each rank's own settings."""
        self.old_reports = self._junit_files()
        self.loop.listen_at(f"{self.scratch}/control", self._control)
        launcher = LAUNCHERS[self.job["launcher"]] if self.job["launcher"] and self.job["ranks"] else None
        shared = launcher.rank_settings(self.job, env, self.scratch) if launcher else {}
        port = gpumatrix_ports.reserve()
        for rank in range(self.count):
            arguments, variables = self._listen_to(rank, env)
            # The arguments of become_rank in rank.py.
            start = {
                "argv": argv + arguments,
                "env": {**shared, **variables, **self._distributed(rank, port)},
                "output": self._terminal(rank, output(rank)),
                "supervisor": os.getpid(),
            }
            if rank == self.job["debugged"] and (debugger := gdb.find(env)):
                start.update(argv=self._under(debugger, argv + arguments), apart=True)
            with open(f"{self.scratch}/start-{rank}", "wb") as file:
                marshal.dump(start, file)
        return [sys.executable, "-I", "-S", f"{HERE}/rank.py", self.scratch, launcher.rank_variable if launcher else ""]

    def _under(self, debugger: str, argv: list[str]) -> list[str]:
        dumps_python = self.listener and self.listener.dumps_python
        then = ["delete", f"signal SIG{stacks.PYTHON_SIGNAL}"] if dumps_python else []
        return ["env", "SHELL=/bin/sh", *gdb.until_fault(debugger, argv, then)]

    def announce_endings(self) -> None:
        """What any rank said before an ending is passed on before it, so that the first failure comes first."""
        if self.endings:
            endings, self.endings = self.endings, []
            self.loop.drain(rounds=8)
            for ending in endings:
                self.emit.send(ending)

    def processes(self) -> dict[int, int | None]:
        """Every process of the launch but our wrappers, with its rank if it is or descends from one."""
        parents = processes.parents()
        found: dict[int, int | None] = {}
        for pid in processes.descendants(os.getpid(), known=parents):
            found[pid] = self.wrappers.get(pid, found.get(parents[pid]))
        return {pid: rank for pid, rank in found.items() if pid not in self.wrappers}

    def lone_pids(self) -> list[int]:
        """Those of the living ranks, if all have started and the launch has no other process but the launcher's."""
        ours = {*LAUNCHERS[str(self.job["launcher"])].helpers, None}
        living = [pid for pid in self.pids.values() if processes.program(pid)]
        for pid, rank in self.processes().items():
            is_ours = rank is None and (processes.program(pid) in ours or _is_our_debugger(pid))
            if pid not in living and not is_ours and processes.program(pid):
                return []
        return living if len(self.pids) == self.count else []

    def troubled_tests(self, rank: int) -> list[str]:
        return list({**self._failed[rank], **self._running[rank]})

    @property
    def had_trouble(self) -> bool:
        return self.any_ended_badly or any(self._failed) or any(self._running)

    def read_list(self) -> None:
        """Every rank has listed its tests, and the first speaks for all."""
        tests = self.listener.listed(self._listening[0]) if self.listener and self._listening else []
        for start in range(0, len(tests), LISTED_AT_ONCE):
            self.emit.send(TestsListed(event="tests-listed", rank=0, tests=tests[start : start + LISTED_AT_ONCE]))

    def read_reports(self) -> None:
        reports: list[tuple[int | None, str]] = [(each.rank, each.report) for each in self._listening]
        for pattern, files in self._junit_files().items():
            before = self.old_reports.get(pattern, files)
            fresh = sorted(path for path, changed in files.items() if before.get(path) != changed)
            reports += [(None, path) for path in fresh]
            if not fresh:
                self.emit.send(ReportRead(event="report", rank=None, error=f"wrote no report at {pattern}"))
        for rank, path in reports:
            for event in read_report(path):
                self._relay(event, rank)
                self.any_ended_badly |= event.get("outcome") == "failed"

    def _junit_files(self) -> dict[str, dict[str, int]]:
        """With their change times, so that an earlier run's report is never judged."""
        return {
            pattern: {path: os.stat(path).st_ctime_ns for path in glob.glob(pattern, recursive=True)}
            for pattern in self.job["junit"]
        }

    def _listen_to(self, rank: int, env: dict[str, str]) -> Additions:
        if not self.listener:
            return Additions([], {})
        report = f"{self.scratch}/report-{rank}.xml"
        self._listening.append(
            Listening(self.job, rank, env, self.scratch, report, self.loop, partial(self._tell, rank))
        )
        return self.listener.listen(self._listening[-1])

    def _tell(self, rank: int, event: RankEvent) -> None:
        self._relay(event, rank)
        if event["event"] == "test-started":
            self._running[rank][event["test"]] = None
        elif event["event"] == "test-ended":
            self._running[rank].pop(event["test"], None)
        elif event["event"] == "problem" and event["test"] and len(self._failed[rank]) < MOST_TROUBLED:
            self._failed[rank][event["test"]] = None
        if event["event"] in ("tests-started", "test-started", "test-ended"):
            self.progressed = time.monotonic()

    def _relay(self, event: RankEvent | ReportEvent, rank: int | None) -> None:
        """Secrets go before a report cuts these texts short, and a secret with them."""
        texts: Any = event
        for key in ("message", "details", "output"):
            for secret in self.job["secrets"] if texts.get(key) else ():
                texts[key] = texts[key].replace(secret, "***")
        self.emit.relay(event, rank)

    def _distributed(self, rank: int, port: int) -> dict[str, str]:
        settings = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        if self.job["ranks"]:
            settings.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=self.count, LOCAL_WORLD_SIZE=self.count)
        if self.job["shares_gpu"]:
            # NCCL refuses two ranks on one GPU unless it takes them for two hosts.
            settings["NCCL_HOSTID"] = f"gpumatrix-{rank}"
            settings["NCCL_SOCKET_IFNAME"] = os.environ.get("NCCL_SOCKET_IFNAME", "lo")
        return {name: str(value) for name, value in settings.items() if name not in self.job["env"]}

    def _terminal(self, rank: int, reader: Reader) -> str:
        """On a terminal C's stdout is flushed by line, as under bare mpirun, so a crash loses no output."""
        try:
            ours, theirs = os.openpty()
            tty.setraw(theirs)
            path = os.ttyname(theirs)
        except OSError:
            path = f"{self.scratch}/output-{rank}"
            os.mkfifo(path)
            ours = os.open(path, os.O_RDWR)
        self.loop.read(ours, reader)
        return path

    def _control(self) -> Reader:
        """Reads what one rank's wrapper says."""
        running: int | None = None  # its rank, from its start until its end

        def on_line(line: bytes) -> None:
            nonlocal running
            said = json.loads(line)
            if said["event"] == "rank-started":
                running = said["rank"]
                self.wrappers[said["wrapper"]] = said["rank"]
                self.pids[said["rank"]] = said["pid"]
                self.progressed = time.monotonic()
                self.emit.send(RankStarted(event="rank-started", rank=said["rank"]))
                return
            self.endings.append(said)
            if said["event"] == "rank-ended":
                running = None
                self.any_ended_badly |= said["status"] != 0
                self.any_killed |= said["status"] < 0

        def on_end() -> None:
            if running is not None:
                self.any_ended_badly = self.any_killed = True
                self.endings.append(RankEnded(event="rank-ended", rank=running, status=None))

        return by_line(on_line, on_end)


def _is_our_debugger(pid: int) -> bool:
    return "gdb" in (processes.program(pid) or "") and processes.parent(pid) == os.getpid()
