"""Gives each rank of a launch its own paths, and follows its process."""

from __future__ import annotations

import json
import marshal
import os
import signal
import sys
import time
import tty
from contextlib import ExitStack
from typing import Callable, NamedTuple

from .. import preload, processes
from ..events import LauncherEnded, Note, RankEnded, RankStarted, RankTakenDown
from ..launchers import HELPERS, LAUNCHERS
from ..launchers.torchrun import RANK_VARIABLE
from ..loop import Loop, Reader, by_line, server_at
from ..output import endings
from ..output.reporting import Reporting
from ..plugin import gpumatrix_ports
from ..protocol import Emitter, Job, Placement, own_ranks, own_share, shares_of
from ..sanitizers.compiled_options import CompiledOptions
from ..sanitizers.report_files import ReportFiles
from . import torchrun, wrapping
from .wrapping import PromptTerminal

_WRAPPER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "wrapper.py")


class RankReaders(NamedTuple):
    """What adds to a rank's log."""

    output: Reader
    stdout: Reader  # for a job that parts stderr
    reporter: Reader  # for what a framework's reporter has sent us, in place of printing it


_UNREAD = RankReaders(lambda _: None, lambda _: None, lambda _: None)


class Ranks:
    def __init__(self, job: Job, scratch: str, loop: Loop, emit: Emitter, cleanup: ExitStack) -> None:
        self.job, self.scratch, self.loop, self.emit = job, scratch, loop, emit
        self._cleanup = cleanup
        self.count = job["ranks"] or 1
        self.own = own_ranks(job)  # on a cluster, other nodes may have the rest
        self.reporting = Reporting(job, scratch, loop, emit)
        is_prompt_here = job["prompt"] and (job["debugged_rank"] or 0) in self.own
        self.prompt = PromptTerminal(loop, emit) if is_prompt_here else None
        self.wrapper = _WRAPPER
        self.terminals: dict[str, int] = {}  # each rank's, by its path
        self.readers: dict[int, Reader] = {}  # which add to the ranks' logs
        self.wrappers: dict[int, int] = {}  # rank by pid
        self._starters: set[int] = set()  # the wrappers' parents, and what else only starts ranks
        self.pids: dict[int, int] = {}  # by rank
        self.report_files: dict[int, ReportFiles] = {}  # of compiled-in sanitizers, by rank
        self._last_start = 0.0
        self.any_ended_badly = self.any_killed = self.has_launcher_failed = False
        self.endings: list[RankTakenDown | RankEnded | LauncherEnded] = []  # not yet announced

    def wrap(
        self,
        argv: list[str],
        env: dict[str, str],
        open_log: Callable[[int], RankReaders],
        fifo: str,
        port: int | None,
    ) -> list[str]:
        """The command that starts `argv` with each rank's own settings, for the launcher, which writes to `fifo`.

        `port` is for MASTER_PORT, where another node has chosen it.
        """
        self.reporting.begin()
        self.loop.listen(server_at(f"{self.scratch}/control"), self._control)
        has_mpirun = self.job["ranks"] and not self.job.get("without_mpirun")
        launcher = LAUNCHERS[self.job["launcher"]] if self.job["launcher"] and has_mpirun else None
        shared = launcher.rank_settings(self.job, env, self.scratch) if launcher else {}
        stand_ins = (
            LAUNCHERS[self.job["launcher"]].stand_ins(self.job, env, self.scratch) if self.job["launcher"] else None
        )
        if stand_ins:
            argv = wrapping.with_stand_ins(argv, stand_ins.scripts)
            shared.update(stand_ins.variables)
        sanitizers = CompiledOptions(self.job, env, self.scratch)
        if stand_ins or sanitizers.has_death_tests or self.job.get("notes_endings") or "GPUMATRIX_COVERAGE" in env:
            shared.update(preload.variables(self.job, env, self.scratch, self._cleanup))
        if stand_ins and "LD_PRELOAD" in shared:  # spawned ranks get the launcher's variables
            env["LD_PRELOAD"] = shared["LD_PRELOAD"]
        if sanitizers.has_death_tests and "LD_PRELOAD" not in shared:
            self.emit.send(Note(event="note", text=f"{preload.MISSING}, so a death test's report counts as a finding"))
        shared.update(wrapping.shared_variables(self.job, env, sanitizers))
        if shares_of(self.job):  # the launcher brings the first node's variables to all ranks
            names = ["CUDA_VISIBLE_DEVICES", "NCCL_RAS_ADDR", *(launcher.interface_variables if launcher else ())]
            shared.update({name: env[name] for name in names if name in env})
            shared.update(
                {name: value for name, value in _interfaces(self.job["placement"]).items() if name not in env}
            )
        port = port or gpumatrix_ports.reserve()
        for rank in self.own:
            prompt = self.prompt if rank == self.job["debugged_rank"] else None
            readers = _UNREAD if prompt else open_log(rank)
            errors = None
            if self.job.get("parts_stderr") and not prompt:
                errors = self._terminal(f"errors-{rank}", readers.output)
            terminal = prompt.path if prompt else self._terminal(f"output-{rank}", readers.stdout)
            self.terminals[terminal], self.readers[rank] = rank, readers.stdout
            arguments, variables = self.reporting.listen_to(rank, env, readers.reporter)
            # The arguments of become_rank in wrapper.py.
            start = wrapping.start(self.job, argv, rank, env, self.scratch, terminal)
            start["argv"] += arguments
            start["env"].update({**shared, **sanitizers.variables(rank), **variables, **self._distributed(rank, port)})
            if self.job.get("notes_endings"):
                start["env"].update(endings.variables(self.job, self.scratch, rank))
            start.update(output=terminal, errors=errors, supervisor=os.getpid(), links=sanitizers.links(rank))
            start["warm"] = "warm" in self.job
            self.report_files[rank] = sanitizers.report_files(rank)
            with open(f"{self.scratch}/start-{rank}", "wb") as file:
                marshal.dump(start, file)
        wrapper = [sys.executable, "-I", "-S", _WRAPPER, self.scratch]
        if not launcher:
            return [*wrapper, RANK_VARIABLE if self.job["ranks"] else ""]
        return [*launcher.shim(self.shared_folder, fifo), *wrapper, launcher.rank_variable]

    @property
    def shared_folder(self) -> str:
        """A folder that all ranks share, on any node."""
        return f"{self.job['log']}/.{self.job['placement']['token']}" if shares_of(self.job) else self.scratch

    def add_starter(self, pid: int) -> None:
        self._starters.add(pid)

    def note_fork(self, stand_in: int, fork: int) -> None:
        self.pids.update({rank: fork for rank, pid in self.pids.items() if pid == stand_in})

    def announce_endings(self) -> None:
        """What any rank said before an ending is passed on before it, so that the first failure comes first."""
        if self.endings:
            unannounced, self.endings = self.endings, []
            self.loop.drain(rounds=8)
            for ending in unannounced:
                self.emit.send(ending)

    def processes(self) -> dict[int, int | None]:
        """Every process but our wrappers and their parents, with its rank if it is or descends from one."""
        parents = processes.parents()
        found: dict[int, int | None] = {}
        for pid in processes.descendants(os.getpid(), known=parents):
            found[pid] = self.wrappers.get(pid, found.get(parents[pid]))
        return {pid: rank for pid, rank in found.items() if pid not in self.wrappers and pid not in self._starters}

    def end_our_debuggers(self) -> None:
        """Kills those that a look has left attached, as on a busy host. No other could attach to their ranks."""
        debuggers = [pid for pid, rank in self.processes().items() if rank is None and _is_our_debugger(pid)]
        processes.send(debuggers, signal.SIGKILL)
        deadline = time.monotonic() + 5
        while any(map(processes.program, debuggers)) and time.monotonic() < deadline:
            time.sleep(0.01)

    def living_pids(self) -> list[int]:
        return [pid for pid in self.pids.values() if processes.program(pid)]

    def are_alone(self) -> bool:
        """Whether all have started, and the launch has no other process but the launcher's."""
        for pid, rank in self.processes().items():
            program = processes.program(pid)
            is_ours = rank is None and (program in HELPERS or _is_our_debugger(pid))
            if program and pid not in self.pids.values() and not is_ours:
                return False
        return len(self.pids) == len(self.own)

    @property
    def last_progress(self) -> float:
        """When a rank last started, or started or ended a test."""
        return max(self._last_start, self.reporting.last_progress)

    def _distributed(self, rank: int, port: int) -> dict[str, str]:
        shares = shares_of(self.job)
        settings: dict[str, object] = {RANK_VARIABLE: rank, "MASTER_PORT": port}
        settings["MASTER_ADDR"] = shares[0]["address"] if shares else "127.0.0.1"
        if self.job.get("without_mpirun"):
            settings.update(torchrun.variables(self.job, rank))
        if self.job["ranks"]:
            settings.update(RANK=rank, WORLD_SIZE=self.count)
            settings.update(LOCAL_RANK=self.own.index(rank), LOCAL_WORLD_SIZE=len(self.own))
        if self.job["shares_gpu"]:
            # NCCL refuses two ranks on one GPU unless it takes them for two hosts.
            settings["NCCL_HOSTID"] = f"gpumatrix-{rank}"
        if self.job["shares_gpu"] and not shares:
            settings["NCCL_SOCKET_IFNAME"] = os.environ.get("NCCL_SOCKET_IFNAME", "lo")
        return {name: str(value) for name, value in settings.items() if name not in self.job["env"]}

    def _terminal(self, name: str, reader: Reader) -> str:
        """Opens a terminal for a rank.

        There C's stdout is flushed by line, as under mpirun, so a crash loses no output.
        """
        try:
            ours, theirs = os.openpty()
            tty.setraw(theirs)
            path = os.ttyname(theirs)
        except OSError:
            path = f"{self.scratch}/{name}"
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
                self._starters.add(said["parent"])
                self.pids[said["rank"]] = processes.fork_behind(said["pid"])
                self._last_start = time.monotonic()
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


def _interfaces(placement: Placement) -> dict[str, str]:
    """Keeps each library to the interface that is known to reach the other nodes. Another may drop packets."""
    name = own_share(placement)["interface"]
    settings = {"NCCL_SOCKET_IFNAME": f"={name}", "GLOO_SOCKET_IFNAME": name}  # without `=`, NCCL takes it as a prefix
    return settings if placement["has_fabric"] else {**settings, "UCX_NET_DEVICES": name, "FI_TCP_IFACE": name}


def _is_our_debugger(pid: int) -> bool:
    return "gdb" in (processes.program(pid) or "") and processes.parent(pid) == os.getpid()
