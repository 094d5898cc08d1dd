"""Runs one launch with a rank under a debugger, at the caller's terminal."""

import asyncio
import json
import os
from contextlib import suppress
from dataclasses import dataclass, replace

from gpumatrix.errors import Unavailable, UsageError, plural
from gpumatrix.execution.attempts import TICK, show_output
from gpumatrix.execution.group import Group
from gpumatrix.execution.jobs import launch_job
from gpumatrix.execution.keyboard import passed_to
from gpumatrix.execution.launches import LaunchRun
from gpumatrix.execution.session import SessionRun
from gpumatrix.execution.steps import supervisor_error
from gpumatrix.machine.gpus import Gpu
from gpumatrix.matrix import Launch, Session
from gpumatrix.results import Failure
from gpumatrix.results.progress import FailureSeen, Noted, PromptOpening
from gpumatrix.runtime.agent import Running
from gpumatrix.supervisor.protocol import Job, Part, Prompt, write_all
from gpumatrix.verdict import History


@dataclass(frozen=True)
class Debugged:
    rank: int = 0
    test: str | None = None  # None: all that the launch selects


def to_debug(session: Session, debugged: Debugged) -> Session:
    """With its one launch, whatever a waiver says, and without a sanitizer, which would fight the debugger."""
    launch, *others = session.launches
    if others:
        names = ", ".join(each.name for each in session.launches[:20])
        raise UsageError(f"{session.name} has {len(session.launches)} launches ({names}); choose one with --only")
    if not launch.has_launcher and debugged.rank:
        raise UsageError(f"launch {launch.name!r} is started directly, as one process; leave --rank out")
    if debugged.rank >= launch.ranks:
        raise UsageError(f"launch {launch.name!r} has {plural(launch.ranks, 'rank')}; choose a --rank below that")
    return replace(session, launches=(replace(launch, sanitize=None, waivers=()),))


async def open_debugger(group: Group, session: SessionRun, debugged: Debugged) -> int | None:
    """On the session's one launch. Returns the debugger's status; None where no GPU was fit for it."""
    (launch,) = session.plan.launches
    group.require_ready(session, launch)
    run = _DebugRun(group, session, launch, debugged)
    await run.run()
    return run.status


class _DebugRun(LaunchRun):
    def __init__(self, group: Group, session: SessionRun, launch: Launch, debugged: Debugged) -> None:
        super().__init__(group.workspace, group.agent, session, launch)
        self._debugged, self._debugger = debugged, ""
        self.status: int | None = None

    async def _find_tools(self) -> None:
        """cuda-gdb also debugs a program without a GPU, and it is the smaller one to fetch."""
        await self._find_wrapper()
        on_gpu = self.plan.device == "gpu" and self.launch.gpus
        plain = None if on_gpu else await self.toolbox.find("gdb")
        self._debugger = plain or await self.toolbox.require("cuda-gdb")

    async def _run_on(self, devices: list[str], held: list[Gpu]) -> None:
        job, history = self._job(held), History(self.launch, self.workspace.launcher)
        rank, test = self._debugged.rank, self._debugged.test
        self.context.emit(PromptOpening(self.label, rank, self.launch.ranks if job["ranks"] else 1, test))

        def on_line(line: bytes) -> None:
            history.feed(line)
            for echo in history.take_echoes():
                if echo["event"] == "screen":
                    with suppress(OSError):  # a closed terminal also ends the input, and so the debugger
                        write_all(1, bytes.fromhex(echo["data"]))
                else:
                    show_output(self.context, self.label, echo)

        async def watch(running: Running) -> None:
            with passed_to(running):
                await self._tell_of_others(history)

        await self.agent.run(job, on_line, watch)
        if history.errors:
            raise supervisor_error(history.errors[0])
        if not history.ranks[rank].started:
            tail = history.logs[None]["tail"] if None in history.logs else ""
            raise Unavailable(f"{self.label}: rank {rank} did not start; run the launch to see why\n{tail}".strip())
        self.status = abs(history.ranks[rank].status or 0)

    def _job(self, held: list[Gpu]) -> Job:
        out = self.session.folder / self.launch.name
        out.mkdir(exist_ok=True)
        job = launch_job(self.workspace, self.plan, self.launch, out, [gpu.uuid for gpu in held])
        job["wrappers"] = self.wrapping.words(str(out))
        job["debugged"] = self._debugged.rank
        job["prompt"] = Prompt(debugger=self._debugger, term=os.environ.get("TERM", "dumb"))
        if self._debugged.test:
            (out / ".part.json").write_text(json.dumps(Part(tests=[self._debugged.test], others=[], broken=[])))
            job["part"] = str(out / ".part.json")
        return job

    async def _tell_of_others(self, history: History) -> None:
        """The person would otherwise wait for a rank that is gone."""
        others = {number: rank for number, rank in enumerate(history.ranks) if number != self._debugged.rank}
        hide = self.context.secrets.hide
        while True:
            await asyncio.sleep(TICK)
            for (number, test), (problem, *_) in history.problems.items():
                if number in others:  # the terminal shows each test once
                    failure = Failure(problem["cause"], hide(problem["message"]), number, test and hide(test))
                    self.context.emit(FailureSeen(self.label, failure))
            for number, rank in others.items():
                if history.died(rank):
                    self.context.emit(Noted(f"{self.label}: rank {number} has ended with its work undone", once=True))
