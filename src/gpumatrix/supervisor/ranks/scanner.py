"""Watches a launch's processes for what cannot be learnt once they are gone."""

from __future__ import annotations

import math
import os
import re
import time

from .. import processes
from ..events import Linked
from ..launchers import HELPERS, LAUNCHERS, libraries
from ..launchers.base import Launcher
from .tracker import Ranks

INTERVAL = 0.02  # seconds; MPI_Init takes longer
REST = 30  # times as long as a look has taken, so that a host with many processes pays little
LOADING_SECONDS = 2  # for the libraries that MPI's needs


class ProcessScanner:
    """Finds the MPI library that each job loads, also one that a program starts by itself."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._job = ranks, ranks.job
        self._parents: dict[int, int] = {}
        self._inner: dict[int, tuple[Launcher, int]] = {}  # with its rank, by pid
        self._code_sizes: dict[int, list[str]] = {}
        self._reported: set[tuple[str, str]] = set()
        self._next_look = 0.0
        has_mpirun = self._job["launcher"] and not self._job.get("without_mpirun")
        self._last_look = math.inf if has_mpirun and self._job["ranks"] != 1 and 0 in ranks.own else 0

    @property
    def is_looking(self) -> bool:
        return time.monotonic() < self._last_look

    def step(self) -> None:
        if not self.is_looking or time.monotonic() < self._next_look:
            return
        start = time.process_time()
        is_first = not self._parents
        self._parents = processes.parents(self._parents)
        self._code_sizes = {pid: size for pid, size in self._code_sizes.items() if pid in self._parents}
        if self._job["ranks"]:
            self._look_at_our_job()
        else:
            self._look_at_inner_jobs()
        if not is_first:  # that one reads every process of the host, and a rest after it would miss a short job
            self._next_look = time.monotonic() + min(1, REST * (time.process_time() - start))

    def _look_at_our_job(self) -> None:
        if 0 in self._ranks.pids and self._job["launcher"]:
            self._report_libraries(self._ranks.pids[0], LAUNCHERS[self._job["launcher"]])
        if self._reported:
            self._last_look = min(self._last_look, time.monotonic() + LOADING_SECONDS)

    def _look_at_inner_jobs(self) -> None:
        self._inner = {pid: each for pid, each in self._inner.items() if pid in self._parents}
        for pid in processes.descendants(os.getpid(), known=self._parents):
            if pid not in self._inner:
                self._identify(pid)
        for pid, (launcher, rank) in self._inner.items():
            if rank == 1:  # a job of one rank works with any library
                self._report_libraries(pid, launcher)

    def _identify(self, pid: int) -> None:
        starter = processes.program(self._parents[pid])
        for launcher in LAUNCHERS.values():
            rank = launcher.rank_of(processes.variables(pid)) if starter in launcher.helpers else None
            if rank is not None:
                self._inner[pid] = launcher, rank

    def _report_libraries(self, rank_pid: int, launcher: Launcher) -> None:
        """Reports the MPI libraries of a rank and its children, except those of a job that it starts by itself."""
        family = [rank_pid, *processes.descendants(rank_pid, known=self._parents)]
        helpers = [pid for pid in family if processes.program(pid) in HELPERS]
        if rank_pid in helpers:
            return
        for pid in filter(self._has_new_code, [rank_pid, *processes.descendants(rank_pid, helpers, self._parents)]):
            for library in libraries.mpi_in(pid, self._job, launcher):
                if (library, launcher.name) not in self._reported:
                    self._reported.add((library, launcher.name))
                    self._ranks.emit.send(Linked(event="linked", rank=0, library=library, launcher=launcher.name))

    def _has_new_code(self, pid: int) -> bool:
        """Whether a process has loaded more, which is many times quicker to learn than what it has loaded."""
        before = self._code_sizes.get(pid)
        self._code_sizes[pid] = re.findall(r"VmLib:.*", processes.read(pid, "status"))
        return before != self._code_sizes[pid]
