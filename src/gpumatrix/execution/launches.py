"""Runs one launch: gets it healthy GPUs, follows its events, and has it judged."""

import asyncio
import time
from typing import NamedTuple

from gpumatrix._released import once_took
from gpumatrix.errors import Unavailable, plural
from gpumatrix.execution.circumstances import Circumstances
from gpumatrix.execution.context import Activity
from gpumatrix.execution.gpu_use import blame_on_environment, blame_on_gpus, gpu_notes, shares_gpus, usable
from gpumatrix.execution.jobs import launch_job
from gpumatrix.execution.session import SessionRun
from gpumatrix.execution.steps import supervisor_error
from gpumatrix.execution.workspace import Workspace
from gpumatrix.machine.gpus import Gpu
from gpumatrix.machine.health import health
from gpumatrix.machine.scheduler import Demand
from gpumatrix.matrix import Launch
from gpumatrix.results import LaunchResult
from gpumatrix.runtime.agent import Agent, Running, in_thread
from gpumatrix.store.locks import Lock
from gpumatrix.supervisor.protocol import Job
from gpumatrix.verdict import History, judge

HEADROOM = 10  # a launch that needs a tenth of its timeout may get
OVERLOAD = 3  # a third of the cores that it could use


class _Complaint(NamedTuple):
    text: str
    is_fault: bool  # otherwise it may pass


class LaunchRun:
    @once_took("mpi_version", 5)
    def __init__(self, workspace: Workspace, agent: Agent, session: SessionRun, launch: Launch) -> None:
        self.workspace, self.context, self.agent, self.session = workspace, workspace.context, agent, session
        self.plan, self.launch = session.plan, launch
        self.label = f"{self.plan.session.name}/{launch.name}"
        self.notes: list[str] = []

    async def run(self) -> None:
        """A sick GPU is passed over. If too few are left, the launch is left out."""
        launch = self.launch
        candidates = usable(self.plan, launch)
        least = 1 if self.context.project.manifest.project.share_gpus else launch.gpus
        while True:
            async with self.context.scheduler.claim(self._demand(candidates)) as devices:
                held = [gpu for gpu in candidates if gpu.uuid in devices]
                if not (sick := await self._sick(held)):
                    await self._run_on(devices, held)
                    return
            self.notes += [f"{gpu.uuid} {complaint}" for gpu, complaint in sick.items()]
            candidates = tuple(gpu for gpu in candidates if gpu not in sick)
            if len(candidates) < least:
                self.session.lose_to_gpu(launch, "; ".join(self.notes))
                return

    def _demand(self, candidates: tuple[Gpu, ...]) -> Demand:
        launch, cores = self.launch, self.context.host.cores
        known = self.context.durations.get(f"{self.label}/{self.plan.device}")
        gpus = min(launch.gpus, len(candidates)) if candidates else launch.gpus
        load = min(launch.processes, cores) / cores
        if candidates and gpus >= launch.processes:
            load = 0  # its work is on GPUs of its own
        elif known is not None and known * HEADROOM < launch.timeout:
            load /= OVERLOAD
        size = (launch.timeout if known is None else known) * max(gpus, 1)
        return Demand(self.label, size, gpus, candidates, load, launch.host_memory)

    async def _sick(self, held: list[Gpu]) -> dict[Gpu, str]:
        if not held or not self.context.gpu_locks:
            return {}
        for gpu in held:  # the ranks of a killed run may still be on their way out
            with Lock(self.context.gpu_locks.busy_file(gpu.uuid)) as busy:
                while not busy.take():
                    await asyncio.sleep(0.05)
        sick = await in_thread(lambda: self._complaints(held))
        if any(not complaint.is_fault for complaint in sick.values()):
            await asyncio.sleep(1)  # and the driver frees a process's memory a moment after its end
            sick = await in_thread(lambda: self._complaints(held))
        return {gpu: complaint.text for gpu, complaint in sick.items()}

    def _complaints(self, held: list[Gpu]) -> dict[Gpu, _Complaint]:
        shared = shares_gpus(self.launch, len(held))
        complaints = {}
        for gpu in held:
            state = health(gpu)
            if text := state.complaint(self.launch.gpu_memory, shared):
                complaints[gpu] = _Complaint(text, is_fault=bool(state.fault))
        return complaints

    async def _run_on(self, devices: list[str], held: list[Gpu]) -> None:
        out = self.session.folder / self.launch.name
        out.mkdir(exist_ok=True)
        job = launch_job(self.workspace, self.plan, self.launch, out, [gpu.uuid for gpu in held])
        notes = [*self.notes, *gpu_notes(self.launch, held, job)]
        circumstances = Circumstances(self.workspace, self.plan.session.name, job, time.time(), devices, notes)
        history = History(self.launch, self.workspace.launcher)
        with self.context.activity(self.label, announce=False) as activity:
            try:
                await self._follow(job, history, activity)
            finally:
                result = circumstances.describe(judge(history))
                self.session.results[result.name] = result
        if history.errors:
            raise supervisor_error(history.errors[0])
        if result.status == "cancelled":
            raise Unavailable(f"the supervisor of {self.label} was killed from outside; see `dmesg`, and run again")
        if result.failures and held and (blame := await self._blame(result, held, job)):
            self.session.lose_to_gpu(self.launch, blame)
            return
        if result.status == "passed" and self.context.options.filter is None:
            self.context.durations.record(f"{self.label}/{self.plan.device}", result.seconds)
        self.session.finish_launch(result)

    async def _blame(self, result: LaunchResult, held: list[Gpu], job: Job) -> str | None:
        """Why the failure is the machine's, if it is."""
        on_gpus = await in_thread(lambda: blame_on_gpus(result, held))
        return on_gpus or await blame_on_environment(result, self.agent, job)

    async def _follow(self, job: Job, history: History, activity: Activity) -> None:
        """Every quarter of a second, asks the history whether the launch is still worth waiting for."""
        progressed = time.monotonic()

        def on_line(line: bytes) -> None:
            nonlocal progressed
            if history.feed(line):
                progressed = time.monotonic()

        async def watch(running: Running) -> None:
            while not history.stopped:
                await asyncio.sleep(0.25)
                done = max(len(rank.endings) for rank in history.ranks)
                activity.show(f"{plural(self.launch.ranks, 'rank')}, {done} done  {history.current_test() or ''}")
                if (patience := history.patience()) and time.monotonic() - progressed >= patience.seconds:
                    running.stop(patience.reason)
                    break
            activity.show("ending the ranks")

        await self.agent.run(job, on_line, watch)
