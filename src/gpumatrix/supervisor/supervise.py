"""Runs one job from its start until its last process is gone, and says what happened. It judges nothing."""

from __future__ import annotations

import fcntl
import json
import math
import os
import resource
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from itertools import chain
from typing import Iterator, get_args

from . import processes
from .cleanup import scratch
from .cleanup.abandoned import AbandonedFiles
from .cleanup.shared_memory import SharedMemory
from .events import (
    WITH_KERNELS,
    WITH_STACKS,
    DebuggerWanted,
    Error,
    Event,
    LauncherEnded,
    Linked,
    LogMarker,
    Note,
    Progress,
    Seen,
    Started,
    Stopping,
    StopReason,
)
from .hangs import gdb, kernels, stacks
from .hangs.inspector import RankInspector
from .hangs.stalls import StallWatch
from .launchers import HELPERS, LAUNCHERS
from .loop import Loop, Reader, by_line
from .nodes.daemons import Daemons
from .nodes.peers import Message, Peers
from .output import evidence
from .output.findings import Findings
from .output.following import Following
from .output.logs import Log
from .protocol import STEP, UNKNOWN_MPI, Emitter, Job, seats_of
from .ranks import libraries, wrapping
from .ranks.prompt import PromptTerminal
from .ranks.scanner import INTERVAL, ProcessScanner
from .ranks.tracker import Ranks
from .sanitizers import compiled

FILES_FOR_EACH_RANK, OTHER_FILES = 16, 256  # that we, or the launcher, may keep open
DEBUGGER_SECONDS = 20  # that it may outlast the launcher
FETCHING_SECONDS = 300
_STOP_REASONS: dict[bytes, StopReason] = {reason.encode(): reason for reason in get_args(StopReason)}


def supervise(job: Job) -> None:
    emit = Emitter(1)
    try:
        with ExitStack() as cleanup:
            Supervisor(job, emit, cleanup).run()
    except OSError as error:
        emit.send(Error(event="error", errno=error.errno, text=error.strerror or str(error), path=error.filename))
    emit.finish()


def scratch_folder(cleanup: ExitStack, *parents: str) -> str:
    return scratch.make(cleanup, scratch.of_supervisor(os.getpid()), *parents)


def open_lock(path: str) -> int:
    """For writing where that is allowed, because NFS grants no exclusive lock otherwise."""
    mode = os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY
    return os.open(path, mode | os.O_NOFOLLOW)


class Supervisor:
    def __init__(self, job: Job, emit: Emitter, cleanup: ExitStack) -> None:
        self.job, self.emit, self.cleanup = job, emit, cleanup
        self.loop = Loop()
        self.logs: dict[int | None, Log] = {}  # by rank; None is the launcher's
        self.findings: dict[int | None, Findings] = {}  # likewise, of a launch
        self.stop_reason: StopReason | None = None
        self.is_step = job["kind"] == STEP
        self.launcher: subprocess.Popen[bytes] | None = None  # or the program itself, where it is started directly
        self._shown = ""  # of a step's output
        self._next_look = 0.0
        self._debuggers: list[str | None] = []  # the answer to our wish for one, once it has come
        self._is_short_of_files = False
        self.peers = Peers(job["spread"], emit) if "spread" in job else None
        self._daemons: Daemons | None = None
        self.scratch = self._folder("", *scratch.PARENTS)
        self.env = self._environment(self._folder("-shm", "/dev/shm", self.scratch))
        self.ranks = Ranks(job, self.scratch, self.loop, emit)
        self.shared_memory = SharedMemory()
        self._abandoned = AbandonedFiles(LAUNCHERS[job["launcher"]].leftovers if job["launcher"] else ())

    def run(self) -> None:
        self._take_control()
        self._hold_locks()
        if self.peers:
            self._join(self.peers)
        self.emit.start = time.monotonic()
        try:
            if not self.stop_reason and not self._is_wound_up() and self._has_its_tools():
                self._start()
                if self.ranks.prompt:
                    self._attend(self.ranks.prompt)
                else:
                    self._follow()
            self._wait_for_peers()
        finally:
            self._end_processes()
        self.loop.drain(rounds=1000)
        self.ranks.announce_endings()
        if self._is_short_of_files and self.job["ranks"] and len(self.ranks.own) != len(self.ranks.pids):
            # A launcher may not say so.
            self.emit.send(Seen(event="seen", name="out-of-files", rank=None, line=""))
        self.ranks.read_reports()
        self._close_logs()

    def _folder(self, suffix: str, *parents: str) -> str:
        if seats_of(self.job):
            return scratch.make_as_named(self.cleanup, scratch.of_job(self.job, os.getpid()) + suffix, *parents)
        return scratch_folder(self.cleanup, *parents)

    def _join(self, peers: Peers) -> None:
        """Waits until every node is ready."""

        def pass_on_all(question: Message) -> None:
            self.loop.drain(rounds=8)
            self.ranks.announce_endings()
            peers.answer(question)

        if peers.is_first and seats_of(self.job):
            scratch.make_as_named(self.cleanup, *reversed(os.path.split(self.ranks.marks)))
        peers.on("ping", pass_on_all)
        peers.get_ready()
        while peers.port is None and not self.stop_reason and not peers.is_wound_up:
            self._wait(0.25)
        self.ranks.port = peers.port

    def _wait_for_peers(self) -> None:
        """To end a process here could take ranks along on a node that has yet to take their stacks."""
        if self.peers and seats_of(self.job):
            self.peers.say_done()
            while not self.peers.may_finish and self.stop_reason != "cancelled":
                self._wait(0.25)

    def _is_wound_up(self) -> bool:
        return self.peers is not None and self.peers.is_wound_up

    def _has_its_tools(self) -> bool:
        if self.job["debugged"] is not None and not self.job["prompt"] and not gdb.find(self.env):
            self.emit.send(Note(event="note", text=gdb.MISSING))
            return False
        return True

    def _end_processes(self) -> None:
        self.shared_memory.notice()
        if not processes.end_descendants(self._reap, self._wait_come_what_may, launchers=HELPERS):
            text = "a process survived SIGKILL; check the GPU driver"
            self.emit.send(Error(event="error", errno=None, text=text, path=None))
        if self.stop_reason or self.ranks.any_killed:
            self.shared_memory.remove()
        self._abandoned.remove()

    def _close_logs(self) -> None:
        for rank, log in self.logs.items():
            for event in evidence.of_log(log, rank, self.ranks, self.env):
                self.emit.send(event)
        for rank, findings in self.findings.items():
            pid = None if rank is None else self.ranks.pids.get(rank)
            findings.close(compiled.diverted(self.env, self.job["cwd"], pid) if pid else ())

    def _take_control(self) -> None:
        processes.adopt_orphans()
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        needed = OTHER_FILES + FILES_FOR_EACH_RANK * (self.job["ranks"] and len(self.ranks.own))
        self._is_short_of_files = hard < needed
        if soft < needed:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, needed), hard))
        wake_up, alarm = os.pipe()
        os.set_blocking(alarm, False)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: self._ask_to_stop(b""))
        self.loop.read(wake_up, lambda _: None)
        self.loop.read(0, by_line(self._take_request, lambda: self._ask_to_stop(b"")))

    def _take_request(self, line: bytes) -> None:
        verb, _, rest = line.partition(b" ")
        if verb == b"stop":
            self._ask_to_stop(rest)
        elif verb == b"peer" and self.peers:
            self.peers.receive(rest)
        elif verb == b"debugger":
            self._debuggers.append(json.loads(rest))
        elif verb == b"type" and self.ranks.prompt:
            self.ranks.prompt.type(bytes.fromhex(rest.decode()))
        elif verb == b"size" and self.ranks.prompt:
            self.ranks.prompt.resize(*map(int, rest.split()))

    def _ask_to_stop(self, reason: bytes) -> None:
        self.stop_reason = _STOP_REASONS.get(reason, "cancelled")

    def _hold_locks(self) -> None:
        """A killed run loses its own locks at once. These keep the next run out until our processes are gone."""
        for path, alone in self.job["holds"]:
            with suppress(FileNotFoundError):
                fd = open_lock(path)
                while not self.stop_reason:
                    with suppress(BlockingIOError):
                        fcntl.flock(fd, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
                        break
                    self._wait(0.05)

    def _environment(self, shared_memory: str) -> dict[str, str]:
        job = self.job
        env = {name: value for name, value in os.environ.items() if not any(fnmatchcase(name, g) for g in job["unset"])}
        env.update(TMPDIR=self.scratch)
        env.update(job["env"])
        if seats := seats_of(job):
            env["CUDA_VISIBLE_DEVICES"] = seats[job["spread"]["here"]]["gpus"]
        env["PATH"] = os.pathsep.join([*job["path"], env.get("PATH", os.defpath)])
        if not job["launcher"]:
            return env
        launcher = LAUNCHERS[job["launcher"]]
        if shutil.which(launcher.program, path=env["PATH"]) != job["mpi"]["mpirun"]:  # the project brings its own
            job["mpi"] = {**UNKNOWN_MPI, "variables": job["mpi"]["variables"]}
        return {**launcher.settings(job, shared_memory), **env}

    def _start(self) -> None:
        job, argv = self.job, wrapping.program(self.job, self.env)
        log = f"{self.scratch}/output"
        if not self.is_step:
            argv = self.ranks.wrap(argv, self.env, self._output, log)
        if job["launcher"] and job["ranks"]:
            argv = LAUNCHERS[job["launcher"]].command(job, argv)
        self.emit.send(Started(event="started", ranks=self.ranks.count))
        os.mkfifo(log)
        self.loop.read(os.open(log, os.O_RDONLY | os.O_NONBLOCK), self._output(None))
        theirs = os.open(log, os.O_WRONLY)
        if self.peers and seats_of(job):
            self._daemons = Daemons(self.peers, self.ranks, self.env, log, self.logs[None])
            if not self.peers.is_first:
                return  # `theirs` keeps the fifo from ending before the daemon has started
            argv[1:1] = LAUNCHERS[str(job["launcher"])].remote_options(job, self._daemons.remote_shell())
        self._start_launcher(argv, theirs)

    def _start_launcher(self, argv: list[str], theirs: int) -> None:
        job = self.job
        try:
            self.launcher = subprocess.Popen(
                argv,
                cwd=job["cwd"],
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=theirs,
                stderr=theirs,
                start_new_session=True,
            )
        except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
            os.write(theirs, os.fsencode(f"gpumatrix: cannot start: {error.filename}: {error.strerror}\n"))
            self.emit.send(LauncherEnded(event="launcher-ended", status=127))
        os.close(theirs)
        if job["ranks"] > 1 and not self.is_step:
            for library in libraries.mpi_of(job, self.env):
                self.emit.send(Linked(event="linked", rank=0, library=library))

    def _output(self, rank: int | None) -> Reader:
        def on_seen(name: LogMarker, line: str) -> None:
            self.emit.send(Seen(event="seen", name=name, rank=rank, line=line))

        job, path, readers = self.job, self.job["log"], []
        if not self.is_step:
            launcher = "launcher" if not self.peers or self.peers.is_first else f"launcher-{self.peers.node}"
            path += f"/{launcher}.log" if rank is None else f"/rank-{rank}.log"
            self.findings[rank] = Findings(job, rank, wrapping.sanitizer_of(job, rank), self.ranks.reporting, self.emit)
            readers.append(self.findings[rank].feed)
        if rank in job["followed"]:
            readers.append(Following(rank, self.emit).feed)
        self.logs[rank] = Log(path, job["watch"], self.ranks.reporting.scrubber, on_seen, job["tallies"], readers)
        return self.logs[rank].write

    def _follow(self) -> None:
        keeps_time = 0 in self.ranks.own and not self.job["prompt"]
        deadline = time.monotonic() + (self.job["timeout"] if keeps_time else math.inf)
        lookout = ProcessScanner(self.ranks)
        inspector = RankInspector(self.ranks, self.env)
        if self.peers:
            inspector.serve(self.peers)
        stalls = None if self.peers else StallWatch(self.job, inspector, self.emit.send)
        try:
            while self._is_running() and not self.stop_reason:
                is_looking = not self.is_step and (inspector.is_looking or lookout.is_looking)
                self._wait(min(INTERVAL if is_looking else 0.25, deadline - time.monotonic()))
                if not self.is_step:
                    lookout.step()
                    inspector.step()
                    if stalls:
                        stalls.step(self.ranks.last_progress)
                self._look_around()
                self._reap()
                if time.monotonic() > deadline:
                    self.stop_reason = self.stop_reason or "timeout"
        finally:
            inspector.release()
        if self.stop_reason and self._is_running():
            self._stop(self.stop_reason)
        self._wait_for_debugger()

    def _attend(self, prompt: PromptTerminal) -> None:
        """For as long as the person's debugger lives, whatever becomes of the other ranks."""
        while not self.stop_reason:
            self._wait(0.1)
            self._look_around()
            self._reap()
            prompt.type()
            pid = self.ranks.pids.get(self.job["debugged"] or 0)
            if not (processes.program(pid) if pid else self._is_running()):
                self._wait(0.1)  # for its status
                return

    def _is_running(self) -> bool:
        if self._is_wound_up():
            return False
        return 0 not in self.ranks.own or (self.launcher is not None and self.launcher.returncode is None)

    def _look_around(self) -> None:
        """Not at every turn of the loop, which a flood of output makes many."""
        if time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + 0.2
            self.shared_memory.notice()
            for findings in self.findings.values():
                findings.tell_settled()
            if self.is_step:
                self._show_progress()

    def _wait_for_debugger(self) -> None:
        """Another rank may have ended the job while it was reading its own."""
        if self.job["debugged"] is None:
            return
        pid = self.ranks.pids.get(self.job["debugged"])
        deadline = time.monotonic() + DEBUGGER_SECONDS
        while pid and processes.program(pid) and time.monotonic() < deadline:
            if self.stop_reason not in (None, "died"):
                return
            self._wait(0.05)

    def _show_progress(self) -> None:
        line = "".join(self.logs[None].last_lines(1))
        if line != self._shown:
            self._shown = line
            self.emit.send(Progress(event="progress", line=line))

    def _stop(self, reason: StopReason) -> None:
        self.loop.drain(rounds=8)
        self.ranks.announce_endings()
        self.emit.send(Stopping(event="stopping", reason=reason))
        if self.is_step or reason not in WITH_STACKS or self.job["lists"] or self.job["debugged"] is not None:
            return
        pids = self.ranks.processes()
        on_host = stacks.take(pids, self.scratch, self.job["log"], self.env)
        for event in chain(on_host, self._kernels(pids) if reason in WITH_KERNELS else ()):
            if self.stop_reason == "cancelled":
                return
            if event:
                self.emit.send(event)
            else:
                time.sleep(0.03)
                self._wait(0)
        self.shared_memory.notice()
        self._wait_for_peers()
        # They have told us all they can. Stopped ranks would only keep the launcher waiting.
        processes.send(processes.descendants(os.getpid()), signal.SIGKILL)

    def _kernels(self, pids: dict[int, int | None]) -> Iterator[Event | None]:
        """A sanitizer has taken the debugger's place on the GPU."""
        if not self.job["on_gpu"] or self.job["checking"] or not (users := kernels.on_gpu(pids)):
            return
        yield DebuggerWanted(event="debugger-wanted")
        deadline = time.monotonic() + FETCHING_SECONDS
        while not self._debuggers and time.monotonic() < deadline:
            yield None
        if self._debuggers and self._debuggers[0]:
            yield from kernels.take(users, self._debuggers[0], self.job, self.env)

    def _wait(self, seconds: float) -> None:
        self.emit.flush()
        has_acted = self.peers is not None and self.peers.step()
        self.loop.run_once(0 if has_acted else seconds)
        self.ranks.announce_endings()

    def _wait_come_what_may(self, seconds: float) -> None:
        with suppress(OSError):  # a full disk must not keep us from ending the ranks
            self._wait(seconds)

    def _reap(self) -> bool:
        def on_exit(pid: int, status: int) -> None:
            if self.launcher and pid == self.launcher.pid:
                self.launcher.returncode = status
                self.ranks.endings.append(LauncherEnded(event="launcher-ended", status=status))
            elif self._daemons:
                self._daemons.note_exit(pid, status)

        left = processes.reap(on_exit)
        with suppress(OSError):
            self.ranks.announce_endings()
        return left
