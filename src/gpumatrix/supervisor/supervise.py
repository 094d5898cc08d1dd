"""Runs one job from its start until its last process is gone, and says what happened. It judges nothing."""

from __future__ import annotations

import fcntl
import math
import os
import signal
import time
from contextlib import ExitStack, closing, suppress
from itertools import chain

from . import cgroups, coverage_tools, gdb, processes, scratch
from .control import Control
from .events import WITH_KERNELS, WITH_STACKS, Error, Note, ProcessorTime, Started, Stopping, StopReason
from .hangs import kernels, nccl, stacks
from .hangs.watches import Watches
from .inner.registry import InnerProcesses
from .launchers import HELPERS, LAUNCHERS
from .loop import Loop
from .nodes.daemons import Daemons
from .nodes.peers import Message, Peers
from .protocol import LONGEST_TURN_SECONDS, STEP, Emitter, Job, TimeoutSignal, shares_of, write_all
from .ranks import own_steps, torchrun, wrapping
from .ranks.launching import LauncherProcess, job_variables
from .ranks.logs import RankLogs
from .ranks.tracker import Ranks

DEBUGGER_SECONDS = 20  # that a rank's debugger may outlast the launcher
HOLDING_SECONDS = 1.5  # for which a job that `holds_endings` waits for its other ranks


def supervise(job: Job) -> None:
    emit = Emitter(1)
    try:
        with ExitStack() as cleanup:
            supervisor = Supervisor(job, emit, cleanup)
            supervisor.run()
            if supervisor.keeps_servers:
                supervisor.stay_with_servers()
                return
    except OSError as error:
        emit.send(Error(event="error", errno=error.errno, text=error.strerror or str(error), path=error.filename))
    emit.finish()


class Supervisor:
    def __init__(self, job: Job, emit: Emitter, cleanup: ExitStack) -> None:
        processes.adopt_orphans()
        self.job, self.emit, self.cleanup = job, emit, cleanup
        self.is_step = job["framework"] == STEP
        self.loop = Loop()
        self.scratch = scratch.make(cleanup, job, "", *scratch.PARENTS)
        self.env = job_variables(job, self.scratch, scratch.make(cleanup, job, "-shm", "/dev/shm", self.scratch))
        self.ranks = Ranks(job, self.scratch, self.loop, emit, cleanup)
        self.logs = RankLogs(self.ranks, self.env)
        self.inner = InnerProcesses(self.ranks, self.env)
        self.launch_env = dict(self.env)  # our own tools go without what follows a launch's processes
        self.launcher = LauncherProcess(self.ranks, self.launch_env)
        self.peers = Peers(job["placement"], emit) if "placement" in job else None
        self.daemons: Daemons | None = None
        self.shared_memory = scratch.SharedMemory()
        self.abandoned = scratch.AbandonedFiles(LAUNCHERS[job["launcher"]].leftovers if job["launcher"] else ())
        self.of_openmp = scratch.OpenMpFiles()
        self.control = Control(self.loop, self.peers, self.ranks.prompt)
        self.keeps_servers = False
        self._exclusive_locks: list[int] = []
        self._next_news = 0.0
        self._earlier_kills = cgroups.kills_for_memory()
        self._held_until = math.inf

    def run(self) -> None:
        self._hold_locks()
        if self.peers:
            self._join(self.peers)
        self.emit.start = time.monotonic()
        try:
            if self._may_start():
                self._start()
                if self.ranks.prompt:
                    self._follow_prompt(self.ranks.prompt)
                else:
                    self._follow()
                    self._stop_if_asked()
                    self._wait_for_debugger()
            self._wait_for_peers()
            self.keeps_servers = self._has_left_servers()
        finally:
            if not self.keeps_servers:
                self._end_processes()
        self._read_results()

    def stay_with_servers(self) -> None:
        """Closes the job, and ends what it has left running only when its lease does, or the run."""
        for fd in self._exclusive_locks:
            os.close(fd)
        with closing(self.logs.open_for_servers()) as output, open(self.job["server_lease"], "rb") as lease:
            self.emit.finish()
            try:
                write_all(1, b"closed\n")
                while self._reap() and not self.control.has_hung_up and not _take_lock(lease.fileno(), False):
                    self._wait(0.05)
                    output.note_findings()
            finally:
                self._end_processes()
                self.loop.drain(1000)

    # Before the start

    def _hold_locks(self) -> None:
        """A killed run loses its own locks at once. These keep the next run out until our processes are gone."""
        for path, is_exclusive in self.job["locks"]:
            # Opened for writing where that is allowed, because NFS grants no exclusive lock otherwise.
            mode = os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY
            with suppress(FileNotFoundError):
                fd = os.open(path, mode | os.O_NOFOLLOW)
                if is_exclusive:
                    self._exclusive_locks.append(fd)
                while not self.control.stop_reason and not _take_lock(fd, is_exclusive):
                    self._wait(0.05)

    def _join(self, peers: Peers) -> None:
        """Waits until every node is ready."""

        def on_ping(question: Message) -> None:
            self._catch_up()
            peers.answer(question)

        if peers.is_first and shares_of(self.job):
            scratch.make_at(self.cleanup, self.ranks.shared_folder)
        peers.on("ping", on_ping)
        peers.get_ready()
        while peers.port is None and not self.control.stop_reason and not peers.is_wound_up:
            self._wait(0.25)

    def _may_start(self) -> bool:
        if self.control.stop_reason or self._is_over_elsewhere():
            return False
        if self.job["debugged_rank"] is not None and not self.job["prompt"] and not gdb.find(self.env):
            self.emit.send(Note(event="note", text=gdb.MISSING))
            return False
        return True

    # While the job runs

    def _start(self) -> None:
        job, argv, fifo = self.job, wrapping.program(self.job, self.env), f"{self.scratch}/output"
        if not self.is_step:
            self.launch_env.update(self.inner.open(), **nccl.variables(job, self.env))
            port = self.peers.port if self.peers else None
            argv = self.ranks.wrap(argv, self.launch_env, self.logs.open_rank, fifo, port)
        self.emit.send(Started(event="started", ranks=self.ranks.count))
        os.mkfifo(fifo)
        self.loop.read(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), self.logs.open(None))
        output = os.open(fifo, os.O_WRONLY)
        if self.peers and shares_of(job):
            self.daemons = Daemons(self.peers, self.ranks, self.launch_env, fifo, self.logs.of_launcher)
            if not self.peers.is_first:
                return  # `output` keeps the fifo from ending before the daemon has started
        remote_shell = self.daemons.remote_shell() if self.daemons else ""
        if job.get("without_mpirun"):
            argv = torchrun.command(job, argv, remote_shell)
        elif job["launcher"] and job["ranks"]:
            argv = LAUNCHERS[job["launcher"]].command(job, argv)
            argv[1:1] = LAUNCHERS[job["launcher"]].remote_options(job, remote_shell) if remote_shell else []
        with processes.bound_to(job.get("processors")):
            self.launcher.start(argv, output)
        if job["ranks"] > 1 and not self.is_step:
            self.launcher.report_libraries()

    def _follow(self) -> None:
        """Waits until the job ends, or is to be stopped."""
        keeps_time = 0 in self.ranks.own and not self.job["prompt"]
        deadline = time.monotonic() + (self.job["timeout"] if keeps_time else math.inf)
        last_turn = time.monotonic()
        with closing(Watches(self.ranks, self.inner, self.peers, self.env, self.launch_env)) as watches:
            while self._is_running() and not self.control.stop_reason:
                self._wait(min(watches.interval, deadline - time.monotonic()))
                if not self.is_step:
                    watches.step()
                if self.inner.warm.doubt:
                    self.control.stop_reason = self.control.stop_reason or "doubt"
                self._gather_news()
                self._reap()
                if self.job.get("holds_endings"):
                    self._release_endings()
                if keeps_time and self.logs.later_deadline:
                    deadline, self.logs.later_deadline = self.logs.later_deadline, None
                now = time.monotonic()
                suspended, last_turn = max(0, now - last_turn - LONGEST_TURN_SECONDS), now
                deadline += suspended
                self.emit.start += suspended
                if now > deadline:
                    self.control.time_out()

    def _follow_prompt(self, prompt: wrapping.PromptTerminal) -> None:
        """Waits for as long as the person's debugger lives, whatever becomes of the other ranks."""
        while not self.control.stop_reason:
            self._wait(0.1)
            self._gather_news()
            self._reap()
            prompt.type()
            pid = self.inner.starts.debugged.pid if self.inner.starts.debugged else None
            pid = pid if self.job["debugged_rank"] is None else self.ranks.pids.get(self.job["debugged_rank"])
            if not (processes.program(pid) if pid else self._is_running()):
                self._wait(0.1)  # for its status
                return

    def _release_endings(self) -> None:
        """Lets the wrappers of the ranks that are gone exit. mpirun answers that by ending the other ranks."""
        ranks = self.ranks
        waiting = [pid for pid, rank in ranks.wrappers.items() if not processes.parent(ranks.pids[rank])]
        if waiting:
            self._held_until = min(self._held_until, time.monotonic() + HOLDING_SECONDS)
        if len(waiting) == len(ranks.own) or time.monotonic() > self._held_until:
            processes.send(set(waiting) & set(processes.descendants(os.getpid())), signal.SIGUSR1)

    def _gather_news(self) -> None:
        """Acts only five times a second, because a flood of output makes the loop turn very often."""
        if time.monotonic() > self._next_news:
            self._next_news = time.monotonic() + 0.2
            self.shared_memory.notice()
            self.logs.send_news()

    # At the end

    def _stop_if_asked(self) -> None:
        reason = self.control.stop_reason
        if not reason or not self._is_running():
            return
        self._catch_up()
        self.inner.stop()
        self.emit.send(Stopping(event="stopping", reason=reason))
        runs_tests = not self.is_step and not self.job["list_only"]
        if reason in WITH_STACKS and runs_tests and self.job["debugged_rank"] is None:
            self._take_stacks_and_kill(reason)

    def _take_stacks_and_kill(self, reason: StopReason) -> None:
        self.ranks.end_our_debuggers()
        pids, inner = self.ranks.processes(), self.inner.numbers()
        on_host = stacks.take(pids, inner, self.scratch, self.job["log"], self.env, is_explained=reason == "stuck")
        # cuda-gdb takes most of a minute for torch's workers, and the later tests wait for it.
        has_a_cause = reason == "stuck" and (inner or any(map(self.inner.failed_in_this_test, self.ranks.own)))
        needs_kernels = reason in WITH_KERNELS and not has_a_cause
        on_gpu = kernels.take(pids, inner, self.control.debuggers, self.job, self.env) if needs_kernels else ()
        for event in chain(on_host, on_gpu):
            if self.control.stop_reason == "cancelled":
                return
            if event:
                self.emit.send(event)
            else:
                time.sleep(0.03)
                self._wait(0)
        self.shared_memory.notice()
        self._wait_for_peers()
        if reason == "timeout" and "timeout_signal" in self.job:
            self._ask_ranks_to_end(self.job["timeout_signal"])
        if "GPUMATRIX_COVERAGE" in self.env:
            coverage_tools.save_counters()
        # They have told us all they can. Stopped ranks would only keep the launcher waiting.
        processes.send(processes.descendants(os.getpid()), signal.SIGKILL)

    def _ask_ranks_to_end(self, how: TimeoutSignal) -> None:
        processes.send(self.ranks.living_pids(), signal.Signals[how["name"]])
        processes.send(processes.descendants(os.getpid()), signal.SIGCONT)
        deadline = time.monotonic() + how["seconds"]
        while self.ranks.living_pids() and time.monotonic() < deadline and self.control.stop_reason != "cancelled":
            self._wait(0.05)

    def _has_left_servers(self) -> bool:
        is_for_results = not self.job["list_only"] and self.job["debugged_rank"] is None
        return "server_lease" in self.job and is_for_results and not self.control.stop_reason and self._reap()

    def _wait_for_debugger(self) -> None:
        """Another rank may have ended the job while the debugger was reading its own."""
        if self.job["debugged_rank"] is None:
            return
        pid = self.ranks.pids.get(self.job["debugged_rank"])
        deadline = time.monotonic() + DEBUGGER_SECONDS
        while pid and processes.program(pid) and time.monotonic() < deadline:
            if self.control.stop_reason not in (None, "died"):
                return
            self._wait(0.05)

    def _wait_for_peers(self) -> None:
        """To end a process here could take ranks along on a node that has yet to take their stacks."""
        if self.peers and shares_of(self.job):
            self.peers.say_done()
            while not self.peers.may_finish and self.control.stop_reason != "cancelled":
                self._wait(0.25)

    def _end_processes(self) -> None:
        def wait(seconds: float) -> None:
            with suppress(OSError):  # a full disk must not keep us from ending the ranks
                self._wait(seconds)

        with suppress(OSError):
            self.inner.stop()
        self.shared_memory.notice()
        if not processes.end_descendants(self._reap, wait, launchers=HELPERS):
            text = "a process survived SIGKILL; check the GPU driver"
            self.emit.send(Error(event="error", errno=None, text=text, path=None))
        if "placement" in self.job:
            own_steps.cancel(self.job["placement"], self.env, self.scratch)
        if self.control.stop_reason or self.ranks.any_killed:
            self.shared_memory.remove()
        self.abandoned.remove()
        self.of_openmp.remove()

    def _read_results(self) -> None:
        self._catch_up(rounds=1000)
        self.launcher.report_lack_of_files()
        self._report_kills_for_memory()
        if not self.job["list_only"]:
            self.ranks.reporting.read_reports()
        elif 0 in self.ranks.own:
            self.ranks.reporting.read_list()
        self.inner.close()
        is_whole = not self.control.stop_reason and not self.ranks.any_killed
        has_passed = not self.ranks.any_ended_badly and not self.ranks.reporting.had_trouble
        if warm := self.inner.warm.close(is_whole, has_passed):
            self.emit.send(warm)
        if not self.is_step:
            seconds = sum(os.times()[:4]) + self.inner.warm.processor_seconds()
            self.emit.send(ProcessorTime(event="processor-time", seconds=round(seconds, 3)))
        self.logs.close()

    def _report_kills_for_memory(self) -> None:
        if self.ranks.any_ended_badly and cgroups.kills_for_memory() > self._earlier_kills:
            limit = cgroups.memory_limit()
            text = "the kernel killed a process for lack of memory" + (
                f", at the limit of {limit} MiB" if limit else ""
            )
            self.emit.send(Note(event="note", text=f"{text}; declare the launch's `host-memory`"))

    # Throughout

    def _is_running(self) -> bool:
        return not self._is_over_elsewhere() and (0 not in self.ranks.own or self.launcher.is_running)

    def _is_over_elsewhere(self) -> bool:
        return self.peers is not None and self.peers.is_wound_up

    def _wait(self, seconds: float) -> None:
        self.emit.flush()
        has_acted = self.peers is not None and self.peers.step()
        self.loop.run_once(0 if has_acted or self.inner.has_messages else seconds)
        self.inner.step()
        self.ranks.announce_endings()

    def _catch_up(self, rounds: int = 8) -> None:
        """Passes on what the ranks have said so far."""
        self.loop.drain(rounds)
        self.inner.step()
        self.ranks.announce_endings()

    def _reap(self) -> bool:
        """Collects the children that have ended; says whether any is left."""

        def on_exit(pid: int, status: int) -> None:
            self.launcher.note_exit(pid, status)
            if self.daemons:
                self.daemons.note_exit(pid, status)

        any_left = processes.reap(on_exit)
        with suppress(OSError):
            self.ranks.announce_endings()
        return any_left


def _take_lock(fd: int, is_exclusive: bool) -> bool:
    try:
        fcntl.flock(fd, (fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
