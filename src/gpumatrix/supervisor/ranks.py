"""Gives each rank of a launch its own paths, and listens to what it says."""

from __future__ import annotations

import glob
import json
import linecache
import marshal
import os
import socket
import sys
import tty
from contextlib import suppress
from typing import Callable

from . import processes, stacks
from .gtest_stream import GtestStream
from .junit import read_report
from .loop import Loop, Reader, by_line
from .protocol import Emitter, Event, Job

HERE = os.path.dirname(os.path.abspath(__file__))


class Ranks:
    def __init__(self, job: Job, scratch: str, loop: Loop, emit: Emitter) -> None:
        self.job, self.scratch, self.loop, self.emit = job, scratch, loop, emit
        self.count = job["ranks"] or 1
        self.wrappers: dict[int, int] = {}  # rank by pid
        self.endings: list[Event] = []
        self.old_reports: dict[str, dict[str, int]] = {}

    def wrap(self, argv: list[str], env: dict[str, str], output: Callable[[int], Reader]) -> list[str]:
        """The command for mpirun, which starts `argv` with each rank's own settings."""
        self.old_reports = self._junit_files()
        self._listen("control", self._control)
        port = _free_port()
        for rank in range(self.count):
            arguments, variables = self._reporting(rank, env)
            if self.job["ranks"]:
                variables.update(self._distributed(rank, port))
            start = (argv + arguments, variables, self._terminal(rank, output(rank)), os.getpid())
            with open(f"{self.scratch}/start-{rank}", "wb") as file:
                marshal.dump(start, file)
        mode = "mpirun" if self.job["ranks"] else "direct"
        return [sys.executable, "-I", "-S", f"{HERE}/rank.py", self.scratch, mode]

    def announce_endings(self) -> None:
        """What any rank said before an ending is passed on before it, so that the first failure comes first."""
        if self.endings:
            endings, self.endings = self.endings, []
            self.loop.drain(rounds=8)
            for ending in endings:
                self.emit(**ending)

    def processes(self) -> dict[int, int | None]:
        """Every process of the launch but our wrappers, with its rank if it is or descends from one."""
        found: dict[int, int | None] = dict.fromkeys(processes.descendants(os.getpid()))
        for wrapper, rank in self.wrappers.items():
            found.update(dict.fromkeys(processes.descendants(wrapper), rank))
        return {pid: rank for pid, rank in found.items() if pid not in self.wrappers}

    def read_reports(self) -> None:
        reports: list[tuple[int | None, str]] = []
        if self.job["kind"] in ("gtest", "pytest"):
            reports = [(rank, f"{self.scratch}/report-{rank}.xml") for rank in range(self.count)]
        for pattern, files in self._junit_files().items():
            fresh = [path for path, state in files.items() if self.old_reports.get(pattern, files).get(path) != state]
            reports += [(None, path) for path in sorted(fresh)]
            if not fresh:
                self.emit("report", rank=None, error=f"wrote no report at {pattern}")
        for rank, path in reports:
            for event in read_report(path):
                self.emit(rank=rank, **event)

    def _junit_files(self) -> dict[str, dict[str, int]]:
        """With their change times, so that an earlier run's report is never judged."""
        return {
            pattern: {path: os.stat(path).st_ctime_ns for path in glob.glob(pattern, recursive=True)}
            for pattern in self.job["junit"]
        }

    def _reporting(self, rank: int, env: dict[str, str]) -> tuple[list[str], dict[str, str]]:
        report = f"{self.scratch}/report-{rank}.xml"
        if self.job["kind"] == "gtest":
            server = socket.socket()
            server.bind(("127.0.0.1", 0))
            self.loop.listen(server, lambda: self._gtest(rank))
            return [f"--gtest_output=xml:{report}", f"--gtest_stream_result_to=127.0.0.1:{server.getsockname()[1]}"], {}
        if self.job["kind"] != "pytest":
            return [], {}
        address = self._listen(f"pytest-{rank}", lambda: by_line(lambda line: self._pytest(rank, line)))
        settings = {
            "socket": address,
            "scratch": self.scratch,
            "supervisor": os.getpid(),
            "signal": stacks.PYTHON_SIGNAL,
            "skip": self.job["skip"],
        }
        variables = {
            "GPUMATRIX_PYTEST": json.dumps(settings),
            "PYTHONPATH": os.pathsep.join(filter(None, (env.get("PYTHONPATH"), f"{HERE}/plugin"))),
        }
        return [
            *("-p", "gpumatrix_pytest", "-o", f"cache_dir={self.scratch}/cache-{rank}", "-o", "junit_family=legacy"),
            *(f"--junitxml={report}", f"--basetemp={self.scratch}/t{rank}"),
        ], variables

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

    def _listen(self, name: str, on_connection: Callable[[], Reader]) -> str:
        server = socket.socket(socket.AF_UNIX)
        server.bind(f"{self.scratch}/{name}")
        self.loop.listen(server, on_connection)
        return f"{self.scratch}/{name}"

    def _gtest(self, rank: int) -> Reader:
        stream = GtestStream(self._source_line)

        def on_line(line: bytes) -> None:
            for event in stream.feed(line):
                self.emit(rank=rank, **event)

        return by_line(on_line)

    def _source_line(self, file: str, line: int) -> str:
        with suppress(SyntaxError, ValueError):  # not UTF-8
            return linecache.getline(os.path.join(self.job["cwd"], file), line)
        return ""

    def _pytest(self, rank: int, line: bytes) -> None:
        with suppress(ValueError):  # a rank may die in the middle of a line
            self.emit(rank=rank, **json.loads(line))

    def _control(self) -> Reader:
        last: Event = {}

        def on_line(line: bytes) -> None:
            last.clear()
            last.update(json.loads(line))
            if last["event"] == "rank-started":
                self.wrappers[last["wrapper"]] = last["rank"]
                self.emit("rank-started", rank=last["rank"])
            else:
                self.endings.append(dict(last))

        def on_end() -> None:
            if last and last["event"] != "rank-ended":
                self.endings.append({"event": "rank-ended", "rank": last["rank"], "status": None})

        return by_line(on_line, on_end)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
