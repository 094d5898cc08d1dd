"""Runs one launch: gets it healthy GPUs, makes its attempts, and has it judged."""

import asyncio
import time
from dataclasses import replace
from typing import NamedTuple

from gpumatrix._released import once_took
from gpumatrix.environment import tools
from gpumatrix.errors import GpumatrixError, Unavailable
from gpumatrix.execution.attempts import Attempts
from gpumatrix.execution.circumstances import Circumstances
from gpumatrix.execution.gpu_use import blame_on_environment, blame_on_gpus, gpu_notes, shares_gpus, usable
from gpumatrix.execution.jobs import launch_job
from gpumatrix.execution.own_reports import write_own_reports
from gpumatrix.execution.session import SessionRun
from gpumatrix.execution.toolbox import Toolbox
from gpumatrix.execution.workspace import Workspace
from gpumatrix.execution.wrappers import Wrapping, tool_notes
from gpumatrix.machine.gpus import Gpu
from gpumatrix.machine.health import health
from gpumatrix.machine.scheduler import Demand
from gpumatrix.matrix import Launch
from gpumatrix.results import LaunchResult
from gpumatrix.runtime.agent import Agent, in_thread
from gpumatrix.store.locks import Lock
from gpumatrix.supervisor.protocol import Checking, Job
from gpumatrix.verdict import judge_launch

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
        job = launch_job(workspace, self.plan, launch, session.folder / launch.name, [])
        self.toolbox = Toolbox(workspace, agent, job, session.folder)
        self.wrapping = Wrapping(launch, workspace.values | self.plan.session.axes)
        self._checking: Checking | None = None

    async def run(self) -> None:
        """A sick GPU is passed over. If too few are left, the launch is left out."""
        await self._find_tools()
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

    async def _find_tools(self) -> None:
        """Before it holds any GPU, since they may have to be fetched."""
        await self._find_wrapper()
        if self.launch.sanitize:
            self._checking = await self.toolbox.checking(self.launch.sanitize)

    async def _find_wrapper(self) -> None:
        if self.launch.wrapper:
            (program, *_), *_ = self.wrapping.words(str(self.session.folder / self.launch.name))
            path = await self.toolbox.require(program)
            self.wrapping = replace(self.wrapping, program=path if program in tools.PINS else None)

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
        job["checking"] = self._checking
        notes = [*self.notes, *gpu_notes(self.launch, held, job), *tool_notes(self.launch, self.context.options, job)]
        circumstances = Circumstances(self.workspace, self.plan.session.name, job, time.time(), devices, notes)
        attempts = Attempts(self.workspace, self.agent, self.label, self.launch, job, self.toolbox, self.wrapping)
        error = None
        try:
            with self.context.activity(self.label, announce=False) as activity:
                await attempts.make_all(activity)
        except GpumatrixError as lost:
            error = lost
        finally:
            result = circumstances.describe(judge_launch(attempts.ledger), attempts.results)
            self.session.results[result.name] = result
        if result.failures and (blame := await self._blame(result, held, job)):
            self.session.lose_to_gpu(self.launch, blame)
            return
        self._conclude(result, attempts, error)

    def _conclude(self, result: LaunchResult, attempts: Attempts, error: GpumatrixError | None) -> None:
        """Failures that came before a fault of the machine still count."""
        if fault := attempts.ledger.machine_fault:
            error = Unavailable(f"{self.label}: {fault}")
        if error:
            self.session.fail(error)
        if error and result.status == "cancelled":
            self.session.results[result.name] = replace(result, cases=[] if fault else result.cases)
            return
        if result.status == "passed" and self.context.options.filter is None and not self.launch.sanitize:
            self.context.durations.record(f"{self.label}/{self.plan.device}", result.seconds)
        result.notes += write_own_reports(self.workspace, self.session, result, attempts.wanted_reports)
        self.session.finish_launch(result)

    async def _blame(self, result: LaunchResult, held: list[Gpu], job: Job) -> str | None:
        """Why the failure is the machine's, if it is."""
        if not (self.workspace.tree / "busy").exists():
            return f"the cache was deleted during the run ({self.workspace.tree}); run again"
        if not held or self.agent.lost:
            return None
        on_gpus = await in_thread(lambda: blame_on_gpus(result, held))
        return on_gpus or await blame_on_environment(result, self.agent, job)
