"""Runs one job from its start until its last process is gone, and says what happened. It judges nothing."""

from __future__ import annotations

import fcntl
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from typing import get_args

from . import processes, stacks
from .events import WITH_STACKS, Error, LauncherEnded, LogClosed, Progress, Seen, Sign, Started, Stopping, StopReason
from .launchers import LAUNCHERS
from .logs import Log
from .loop import Loop, Reader
from .protocol import STEP, UNKNOWN_MPI, Emitter, Job
from .ranks import Ranks

# `tests | tee log` must fail when the tests do. Unlike pipefail, this lets `yes | head` pass, and changes no condition.
_CHECK_PIPELINE = """
set -- $? "${PIPESTATUS[@]}"; [ $1 = 0 ] || exit $1
for status; do [ $status = 0 -o $status = 141 ] || exit $status; done"""
_BASH = shutil.which("bash")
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
    """Its path is short, as sockets need."""
    parent = next((each for each in parents if os.access(each, os.W_OK)), None)
    folder = tempfile.mkdtemp(prefix="gm-", dir=parent)
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    return folder


def open_lock(path: str) -> int:
    """For writing where that is allowed, because NFS grants no exclusive lock otherwise."""
    mode = os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY
    return os.open(path, mode | os.O_NOFOLLOW)


class Supervisor:
    def __init__(self, job: Job, emit: Emitter, cleanup: ExitStack) -> None:
        self.job, self.emit, self.cleanup = job, emit, cleanup
        self.loop = Loop()
        self.logs: dict[int | None, Log] = {}  # by rank; None is the launcher's
        self.stop_reason: StopReason | None = None
        self.is_step = job["kind"] == STEP
        self.launcher: subprocess.Popen[bytes] | None = None  # or the program itself, where it is started directly
        self._shown, self._next_look = "", 0.0  # for a step's progress
        self.scratch = scratch_folder(cleanup, "/tmp", "/var/tmp", "/dev/shm")  # an image's /tmp may be root's alone
        self.env = self._environment(scratch_folder(cleanup, "/dev/shm", self.scratch))
        self.ranks = Ranks(job, self.scratch, self.loop, emit)

    def run(self) -> None:
        self._take_control()
        self._hold_locks()
        self.emit.start = time.monotonic()
        try:
            if not self.stop_reason:
                self._start()
                self._follow()
        finally:
            if not processes.end_descendants(self._reap, self._wait_come_what_may):
                text = "a process survived SIGKILL; check the GPU driver"
                self.emit.send(Error(event="error", errno=None, text=text, path=None))
        self.loop.drain(rounds=1000)
        self.ranks.announce_endings()
        self.ranks.read_reports()
        for rank, log in self.logs.items():
            log.close()
            tail = "\n".join(log.last_lines(15))
            self.emit.send(LogClosed(event="log", rank=rank, file=os.path.basename(log.path), tail=tail))

    def _take_control(self) -> None:
        processes.adopt_orphans()
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        if self.job["ranks"] > 100:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
        wake_up, alarm = os.pipe()
        os.set_blocking(alarm, False)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: self._ask_to_stop(b""))
        self.loop.read(wake_up, lambda _: None)
        self.loop.read(0, self._ask_to_stop)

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
        env["PATH"] = os.pathsep.join([*job["path"], env.get("PATH", os.defpath)])
        if not job["launcher"]:
            return env
        launcher = LAUNCHERS[job["launcher"]]
        if shutil.which(launcher.program, path=env["PATH"]) != job["mpi"]["mpirun"]:  # the project brings its own
            job["mpi"] = {**UNKNOWN_MPI, "variables": job["mpi"]["variables"]}
        return {**launcher.settings(job, shared_memory), **env}

    def _program(self) -> list[str]:
        if (command := self.job["shell"]) is None:
            program, *arguments = self.job["argv"]
            no_python3 = program == "python3" and not shutil.which(program, path=self.env["PATH"])
            return [sys.executable if no_python3 else program, *arguments]
        # A shell replaces itself with a lone command, so a death by signal is seen as one.
        if not _BASH:
            return ["/bin/sh", "-c", command]
        if re.search(r"(?<!\|)\|(?!\|)", command):  # a pipeline
            command += _CHECK_PIPELINE
        return [_BASH, "-c", command]

    def _start(self) -> None:
        job, argv = self.job, self._program()
        if not self.is_step:
            argv = self.ranks.wrap(argv, self.env, self._output)
        if job["launcher"] and job["ranks"]:
            argv = LAUNCHERS[job["launcher"]].command(job, argv)
        self.emit.send(Started(event="started", ranks=self.ranks.count))
        ours, theirs = os.pipe()
        self.loop.read(ours, self._output(None))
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

    def _output(self, rank: int | None) -> Reader:
        def on_seen(name: Sign, line: str) -> None:
            self.emit.send(Seen(event="seen", name=name, rank=rank, line=line))

        path = self.job["log"]
        if not self.is_step:
            path += "/launcher.log" if rank is None else f"/rank-{rank}.log"
        self.logs[rank] = Log(path, self.job["watch"], self.job["secrets"], on_seen)
        return self.logs[rank].write

    def _follow(self) -> None:
        deadline = time.monotonic() + self.job["timeout"]
        while self.launcher and self.launcher.returncode is None:
            if time.monotonic() > deadline:
                self.stop_reason = self.stop_reason or "timeout"
            if self.stop_reason:
                self._stop(self.stop_reason)
                return
            self._wait(min(0.25, deadline - time.monotonic()))
            if self.is_step:
                self._show_progress()
            self._reap()

    def _show_progress(self) -> None:
        if time.monotonic() <= self._next_look:
            return
        self._next_look = time.monotonic() + 0.2
        line = "".join(self.logs[None].last_lines(1))
        if line != self._shown:
            self._shown = line
            self.emit.send(Progress(event="progress", line=line))

    def _stop(self, reason: StopReason) -> None:
        self.loop.drain(rounds=8)
        self.ranks.announce_endings()
        self.emit.send(Stopping(event="stopping", reason=reason))
        if self.is_step or reason not in WITH_STACKS:
            return
        for event in stacks.take(self.ranks.processes(), self.scratch, self.job["log"], self.env):
            if self.stop_reason == "cancelled":
                return
            if event:
                self.emit.send(event)
            else:
                time.sleep(0.03)
                self._wait(0)
        # They have told us all they can. Stopped ranks would only keep the launcher waiting.
        processes.send(processes.descendants(os.getpid()), signal.SIGKILL)

    def _wait(self, seconds: float) -> None:
        self.emit.flush()
        self.loop.run_once(seconds)
        self.ranks.announce_endings()

    def _wait_come_what_may(self, seconds: float) -> None:
        with suppress(OSError):  # a full disk must not keep us from ending the ranks
            self._wait(seconds)

    def _reap(self) -> bool:
        def on_exit(pid: int, status: int) -> None:
            if self.launcher and pid == self.launcher.pid:
                self.launcher.returncode = status
                self.ranks.endings.append(LauncherEnded(event="launcher-ended", status=status))

        left = processes.reap(on_exit)
        with suppress(OSError):
            self.ranks.announce_endings()
        return left
