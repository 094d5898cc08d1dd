"""Gives each rank of a launch its own paths, and listens to what it says."""

from __future__ import annotations

import glob
import json
import marshal
import os
import socket
import sys
import tty
from functools import partial
from typing import Callable

from . import processes
from .events import LauncherEnded, RankEnded, RankStarted, RankTakenDown, ReportRead
from .junit import read_report
from .launchers import LAUNCHERS
from .listeners import LISTENERS, Additions, Listening
from .loop import Loop, Reader, by_line
from .protocol import Emitter, Job

HERE = os.path.dirname(os.path.abspath(__file__))


class Ranks:
    def __init__(self, job: Job, scratch: str, loop: Loop, emit: Emitter) -> None:
        self.job, self.scratch, self.loop, self.emit = job, scratch, loop, emit
        self.count = job["ranks"] or 1
        self.wrappers: dict[int, int] = {}  # rank by pid
        self.endings: list[RankTakenDown | RankEnded | LauncherEnded] = []  # not yet announced
        self.old_reports: dict[str, dict[str, int]] = {}
        self._reports: dict[int, str] = {}  # where each rank was told to write its own

    def wrap(self, argv: list[str], env: dict[str, str], output: Callable[[int], Reader]) -> list[str]:
        """The command for the launcher, which starts `argv` with each rank's own settings."""
        self.old_reports = self._junit_files()
        self.loop.listen_at(f"{self.scratch}/control", self._control)
        port = _free_port()
        for rank in range(self.count):
            arguments, variables = self._listen_to(rank, env)
            if self.job["ranks"]:
                variables.update(self._distributed(rank, port))
            terminal = self._terminal(rank, output(rank))
            # The arguments of become_rank in rank.py.
            start = {"argv": argv + arguments, "env": variables, "output": terminal, "supervisor": os.getpid()}
            with open(f"{self.scratch}/start-{rank}", "wb") as file:
                marshal.dump(start, file)
        launcher = self.job["launcher"]
        rank_variable = LAUNCHERS[launcher].rank_variable if launcher and self.job["ranks"] else ""
        return [sys.executable, "-I", "-S", f"{HERE}/rank.py", self.scratch, rank_variable]

    def announce_endings(self) -> None:
        """What any rank said before an ending is passed on before it, so that the first failure comes first."""
        if self.endings:
            endings, self.endings = self.endings, []
            self.loop.drain(rounds=8)
            for ending in endings:
                self.emit.send(ending)

    def processes(self) -> dict[int, int | None]:
        """Every process of the launch but our wrappers, with its rank if it is or descends from one."""
        found: dict[int, int | None] = dict.fromkeys(processes.descendants(os.getpid()))
        for wrapper, rank in self.wrappers.items():
            found.update(dict.fromkeys(processes.descendants(wrapper), rank))
        return {pid: rank for pid, rank in found.items() if pid not in self.wrappers}

    def read_reports(self) -> None:
        reports: list[tuple[int | None, str]] = list(self._reports.items())
        for pattern, files in self._junit_files().items():
            before = self.old_reports.get(pattern, files)
            fresh = sorted(path for path, changed in files.items() if before.get(path) != changed)
            reports += [(None, path) for path in fresh]
            if not fresh:
                self.emit.send(ReportRead(event="report", rank=None, error=f"wrote no report at {pattern}"))
        for rank, path in reports:
            for event in read_report(path):
                self.emit.relay(event, rank)

    def _junit_files(self) -> dict[str, dict[str, int]]:
        """With their change times, so that an earlier run's report is never judged."""
        return {
            pattern: {path: os.stat(path).st_ctime_ns for path in glob.glob(pattern, recursive=True)}
            for pattern in self.job["junit"]
        }

    def _listen_to(self, rank: int, env: dict[str, str]) -> Additions:
        listen = LISTENERS.get(self.job["kind"])
        if not listen:
            return Additions([], {})
        report = self._reports[rank] = f"{self.scratch}/report-{rank}.xml"
        tell = partial(self.emit.relay, rank=rank)
        return listen(Listening(self.job, rank, env, self.scratch, report, self.loop, tell))

    def _distributed(self, rank: int, port: int) -> dict[str, str]:
        variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": self.count, "LOCAL_WORLD_SIZE": self.count}
        settings = {**variables, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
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
                self.emit.send(RankStarted(event="rank-started", rank=said["rank"]))
                return
            self.endings.append(said)
            if said["event"] == "rank-ended":
                running = None

        def on_end() -> None:
            if running is not None:
                self.endings.append(RankEnded(event="rank-ended", rank=running, status=None))

        return by_line(on_line, on_end)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
