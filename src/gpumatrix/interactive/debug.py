"""Runs one launch with a rank under a debugger, at the caller's terminal."""

import asyncio
import json
import os
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

from gpumatrix.errors import Unavailable, UsageError, plural
from gpumatrix.interactive.keyboard import passed_to
from gpumatrix.matrix import Launch, Session
from gpumatrix.results import Failure
from gpumatrix.results.progress import FailureSeen, Noted, PromptOpening
from gpumatrix.runner.group import Group
from gpumatrix.runner.launch.attempts import TICK, show_output
from gpumatrix.runner.launch.claims import Reservation, TooFewHealthy
from gpumatrix.runner.launch.context import LaunchContext
from gpumatrix.runner.launch.ctest.one_test import one_test
from gpumatrix.runner.session import SessionRun
from gpumatrix.runtime.agent import Controls
from gpumatrix.supervisor.protocol import Job, Part, Prompt, write_all
from gpumatrix.verdict import AttemptState
from gpumatrix.workspace.steps import supervisor_error


@dataclass(frozen=True)
class Debugged:
    rank: int = 0
    test: str | None = None  # None: all that the launch selects
    is_recorded: bool = False  # so its rank may be one that the program has started itself


def to_debug(session: Session, debugged: Debugged) -> Session:
    """With its one launch, whatever a waiver says, and without a sanitizer, which would fight the debugger."""
    launch, *others = session.launches
    if others:
        names = ", ".join(each.name for each in session.launches[:20])
        raise UsageError(f"{session.name} has {len(session.launches)} launches ({names}); choose one with --only")
    if not launch.framework.has_members:
        _with_own_rank(launch, debugged)
    return replace(session, launches=(replace(launch, sanitize=None, waivers=()),))


def _with_own_rank(launch: Launch, debugged: Debugged) -> Debugged:
    if not launch.has_launcher and debugged.is_recorded:
        return replace(debugged, rank=0)
    if not launch.has_launcher and debugged.rank:
        raise UsageError(f"launch {launch.name!r} is started directly, as one process; leave --rank out")
    if debugged.rank >= launch.ranks:
        raise UsageError(f"launch {launch.name!r} has {plural(launch.ranks, 'rank')}; choose a --rank below that")
    return debugged


async def open_debugger(group: Group, session: SessionRun, debugged: Debugged) -> int | None:
    """On the session's one launch. Returns the debugger's status; None where no GPU was fit for it."""
    if not session.plan.launches:  # it does not fit the nodes that were granted
        return None
    (launch,) = session.plan.launches
    group.require_ready(session, launch)
    kit = LaunchContext(group.workspace, group.runner_for(launch), session, replace(launch, sanitize=None))
    await kit.find_tools()
    debugger = await _find_debugger(kit)
    try:
        ready = one_test(kit, debugged.test) if launch.framework.has_members else nullcontext((kit, debugged.test))
        async with ready as (kit, test), kit.claims.hold() as holding:
            debugged = _with_own_rank(kit.launch, replace(debugged, test=test))
            return await _DebugRun(kit, debugged, debugger).run_on(holding)
    except TooFewHealthy as error:
        session.lose_to_gpu(launch, str(error))
        return None


async def _find_debugger(kit: LaunchContext) -> str:
    """cuda-gdb also debugs a program without a GPU, and it is the smaller one to fetch."""
    on_gpu = kit.session.plan.device == "gpu" and kit.launch.gpus
    plain = None if on_gpu else await kit.toolbox.find("gdb")
    return plain or await kit.toolbox.require("cuda-gdb")


class _DebugRun:
    def __init__(self, kit: LaunchContext, debugged: Debugged, debugger: str) -> None:
        self._kit, self._debugged, self._debugger = kit, debugged, debugger
        self.context, self.label, self.launch = kit.context, kit.label, kit.launch

    async def run_on(self, holding: Reservation) -> int:
        job, history = self._job(holding), AttemptState(self.launch, self._kit.workspace.launcher)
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

        async def watch(running: Controls) -> None:
            with passed_to(running):
                await self._tell_of_others(history)

        await self._kit.agent.run(job, on_line, watch)
        if history.errors:
            raise supervisor_error(history.errors[0])
        if not history.ranks[rank].started:
            tail = history.logs[None]["tail"] if None in history.logs else ""
            raise Unavailable(f"{self.label}: rank {rank} did not start; run the launch to see why\n{tail}".strip())
        return abs(history.ranks[rank].status or 0)

    def _job(self, holding: Reservation) -> Job:
        job, out = self._kit.job(holding), self._kit.folder
        job["wrappers"] = self._kit.wrapping.words(str(out))
        job["debugged"] = self._debugged.rank
        job["prompt"] = Prompt(debugger=self._debugger, term=os.environ.get("TERM", "dumb"))
        if self._debugged.test:
            (out / ".part.json").write_text(json.dumps(Part(tests=[self._debugged.test], others=[], broken=[])))
            job["part"] = str(out / ".part.json")
        return job

    async def _tell_of_others(self, history: AttemptState) -> None:
        """The person would otherwise wait for a rank that is gone."""
        others = {number: rank for number, rank in enumerate(history.ranks) if number != self._debugged.rank}
        while True:
            await asyncio.sleep(TICK)
            for (number, test), (problem, *_) in history.problems.items():
                if number in others:  # the terminal shows each test once
                    failure = Failure(problem["cause"], problem["message"], number, test)
                    self.context.emit(FailureSeen(self.label, failure))
            for number, rank in others.items():
                if history.died(rank):
                    self.context.emit(Noted(f"{self.label}: rank {number} has ended with its work undone", once=True))
