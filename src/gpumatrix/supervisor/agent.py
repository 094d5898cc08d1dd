"""The environment's one long-lived process. It forks a supervisor for each job, and relays their lines.

In:  `ID JOB` starts a job, `ID stop REASON` ends it early. Closing stdin ends them all, and then the agent.
     `ID type HEX` and `ID size COLUMNS ROWS` are for the terminal of a job that has a prompt.
     `ID debugger PATH` answers a job that wants one; PATH is JSON, and null where there is none.
     `ID peer MESSAGE` is for a job on a cluster: see peers.py. `0 alive` only keeps a node's agent waiting.
Out: `ID EVENT`, `ID closed` after a job's last event, and `0 alive` when there is nothing else to say.
     A supervisor that stays with its job's servers says `closed` itself, so that word comes twice.
"""

from __future__ import annotations

import json
import os
import select
import signal
import sys
import time
import traceback
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import NamedTuple

from . import processes, scratch
from .forward_compatibility import prefer_newer_driver
from .protocol import SILENCE_LIMIT, Job, Lines, write_all
from .supervise import supervise
from .warm.servers import Servers

HEARTBEAT = 2


class ForkedSupervisor(NamedTuple):
    job: bytes
    pid: int
    stdin: int
    lines: Lines
    folders: str  # how the names of its temporary folders start


class AgentServer:
    def __init__(self, cleanup: ExitStack) -> None:
        self.cleanup = cleanup
        self.servers: Servers | None = None  # of warm start, once a job wants that
        self.children: dict[int, ForkedSupervisor] = {}  # by the descriptor of their events
        self.requests = Lines()
        self.listening = True
        self.silence_limit = int(os.environ.pop(SILENCE_LIMIT, 0))
        self.silent_for = 0

    def serve(self) -> None:
        if self.silence_limit:
            signal.signal(signal.SIGTERM, _cut_line)  # a cluster kills what is left as soon as we have ended
            signal.signal(signal.SIGALRM, self.count_silence)
            signal.setitimer(signal.ITIMER_REAL, 1, 1)
        self.say(b"0 alive\n")
        import_module("xml.etree.ElementTree")  # once, and not in each supervisor as its launch ends
        while self.listening or self.children:
            poll = select.poll()
            for fd in self.children:
                poll.register(fd, select.POLLIN)
            if self.listening:
                poll.register(0, select.POLLIN)
            if self.servers:
                poll.register(self.servers.listener, select.POLLIN)
            ready = poll.poll(HEARTBEAT * 1000)
            for fd, _ in ready:
                self.handle(fd)
            # A supervisor that something has stopped could neither keep its timeout nor end its ranks.
            for child in self.children.values():
                if processes.is_stopped(child.pid):
                    processes.send([child.pid], signal.SIGCONT)
            if not ready:
                self.say(b"0 alive\n")
        processes.end_descendants(processes.reap, time.sleep, grace=0)

    def count_silence(self, *_: object) -> None:
        """Counts ticks and not the clock's seconds, so that a suspension of the whole job is no silence."""
        self.silent_for += 1
        if self.silent_for > self.silence_limit:
            _cut_line()

    def handle(self, fd: int) -> None:
        if fd in self.children:
            self.relay(fd)
        elif fd == 0:
            self.take_requests()
        elif self.servers:
            self.servers.start_one()

    def say(self, data: bytes) -> None:
        try:
            write_all(1, data)
        except OSError:
            self.hang_up()

    def hang_up(self) -> None:
        if self.listening:
            self.listening = False
            for child in self.children.values():
                os.close(child.stdin)

    def take_requests(self) -> None:
        if not (data := os.read(0, 1 << 16)):
            self.hang_up()
        if not self.listening:
            return
        self.silent_for = 0
        for line in self.requests.feed(data):
            job, _, request = line.partition(b" ")
            if request.startswith(b"{"):
                self.start(job, json.loads(request))
            else:
                self.pass_on(job, request)
        if self.silence_limit:  # until it has an answer, srun's TCP holds the next request back for 40 ms
            self.say(b"0 alive\n")

    def pass_on(self, job: bytes, request: bytes) -> None:
        for child in self.children.values():
            if child.job == job:
                with suppress(BrokenPipeError):
                    os.write(child.stdin, request + b"\n")

    def start(self, job: bytes, request: Job) -> None:
        if "warm" in request:
            self.servers = self.servers or Servers(self.cleanup)
            request["warm"]["servers"] = self.servers.folder
        (their_stdin, stdin), (events, their_stdout) = os.pipe(), os.pipe()
        if pid := os.fork():
            os.close(their_stdin)
            os.close(their_stdout)
            self.children[events] = ForkedSupervisor(job, pid, stdin, Lines(), scratch.of_job(request, pid))
            return
        try:
            os.dup2(their_stdin, 0)
            os.dup2(their_stdout, 1)
            others = [fd for events_fd, child in self.children.items() for fd in (events_fd, child.stdin)]
            for fd in (their_stdin, stdin, events, their_stdout, *others):
                os.close(fd)
            if self.servers:
                self.servers.leave_to_agent()
            supervise(request)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def relay(self, fd: int) -> None:
        child = self.children[fd]
        if data := os.read(fd, 1 << 18):
            self.say(b"".join(b"%s %s\n" % (child.job, line) for line in child.lines.feed(data)))
            return
        del self.children[fd]
        os.close(fd)
        if self.listening:
            os.close(child.stdin)
        _, status = os.waitpid(child.pid, 0)
        if status:
            # A supervisor that was killed leaves its ranks to us.
            living = [each.pid for each in self.children.values()] + (self.servers.pids if self.servers else [])
            processes.send(processes.descendants(os.getpid(), spare=living), signal.SIGKILL)
        scratch.remove_all(child.folders)  # it may have had no descriptor left to remove them with
        self.say(child.job + b" closed\n")


def _cut_line(*_: object) -> None:
    """A link that is cut closes no pipe. This ends the input, and frees a write that would wait for ever."""
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    os.close(nothing)


def main() -> None:
    if sys.version_info < (3, 8):  # noqa: UP036
        sys.exit(f"Python {sys.version.split()[0]} is too old")
    os.environ.setdefault(scratch.LABEL, os.urandom(4).hex())
    prefer_newer_driver()
    processes.adopt_orphans()
    with ExitStack() as cleanup:
        cleanup.callback(scratch.OpenMpFiles().remove)  # those of warm start's servers
        AgentServer(cleanup).serve()
