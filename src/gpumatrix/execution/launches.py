"""Runs one launch: gets it healthy GPUs, follows its events, and has it judged."""

import asyncio
import shlex
import time
from dataclasses import replace

from gpumatrix import gpus as nvml
from gpumatrix.errors import Unavailable
from gpumatrix.execution.gpu_use import blame_on_environment, blame_on_gpus, gpu_notes, shares_gpus, usable
from gpumatrix.execution.jobs import as_typed, launch_job
from gpumatrix.execution.session import SessionRun
from gpumatrix.execution.steps import supervisor_error
from gpumatrix.execution.workspace import Workspace
from gpumatrix.gpus import Gpu
from gpumatrix.locks import Lock
from gpumatrix.matrix import Launch
from gpumatrix.plan import plural
from gpumatrix.reports.terminal import Activity
from gpumatrix.results import LaunchResult
from gpumatrix.runtime.agent import Agent, Running, in_thread
from gpumatrix.scheduler import Demand
from gpumatrix.supervisor.protocol import Job
from gpumatrix.verdict import History, judge

HEADROOM = 10  # a launch that needs a tenth of its timeout may get
OVERLOAD = 3  # a third of the cores that it could use


class LaunchRun:
    def __init__(
        self, workspace: Workspace, agent: Agent, session: SessionRun, launch: Launch, mpi_version: str
    ) -> None:
        self.workspace, self.context, self.agent, self.session = workspace, workspace.context, agent, session
        self.launch = replace(launch, timeout=launch.timeout * self.context.options.timeout_scale)
        self.plan, self.mpi_version = session.plan, mpi_version
        self.label = f"{self.plan.session.name}/{launch.name}"
        self.notes: list[str] = []

    async def run(self) -> None:
        """A sick GPU is passed over. If too few are left, the launch is left out."""
        launch = self.launch
        candidates = usable(self.plan, launch)
        least = 1 if self.context.project.manifest.project.share_gpus else launch.gpus
        while not self.notes or len(candidates) >= least:
            async with self.context.scheduler.claim(self._demand(candidates)) as devices:
                held = [gpu for gpu in candidates if gpu.uuid in devices]
                if not (sick := await self._sick(held)):
                    await self._run_on(devices, held)
                    return
            self.notes += [f"{gpu.uuid} {complaint}" for gpu, complaint in sick.items()]
            candidates = tuple(gpu for gpu in candidates if gpu not in sick)
        self.session.lose_to_gpu(launch, "; ".join(self.notes))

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
        needed, shared = self.launch.gpu_memory, shares_gpus(self.launch, len(held))
        for wait in (0, 1):  # and the driver frees a process's memory a moment after its end
            await asyncio.sleep(wait)
            states = await in_thread(lambda: {gpu: nvml.health(gpu) for gpu in held})
            sick = {gpu: text for gpu, state in states.items() if (text := state.complaint(needed, shared))}
            if all(states[gpu].fault for gpu in sick):
                break
        return sick

    async def _run_on(self, devices: list[str], held: list[Gpu]) -> None:
        out = self.session.folder / self.launch.name
        out.mkdir(exist_ok=True)
        job = launch_job(self.workspace, self.plan, self.launch, out, self.mpi_version, [gpu.uuid for gpu in held])
        history, started = History(self.launch), time.time()
        with self.context.terminal.activity(self.label, announce=False) as activity:
            try:
                await self._follow(job, history, activity)
            finally:
                result = judge(history)
                result.started, result.gpus = started, devices
                self._describe(result, job, held)
                self.session.results[result.name] = result
        for event in history.other["error"]:
            raise supervisor_error(event)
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

    def _describe(self, result: LaunchResult, job: Job, held: list[Gpu]) -> None:
        """Adds what the events do not know, and takes out what is secret."""
        hide = self.context.secrets.hide
        result.command, result.env = hide(as_typed(job)), self.context.secrets.hide_env(job["env"])
        result.rerun = self._rerun_command()
        result.notes = [*self.notes, *gpu_notes(self.launch, held, job), *map(hide, result.notes)]
        result.test = result.test and hide(result.test)
        result.logs = [f"{result.name}/{name}" for name in result.logs]
        for group in result.stacks:
            group.summary = hide(group.summary)
            group.files = [f"{result.name}/{name}" for name in group.files]
        for failure in result.failures:
            failure.message, failure.details = hide(failure.message), hide(failure.details)
            failure.log_tail, failure.test = hide(failure.log_tail), failure.test and hide(failure.test)
            failure.log = failure.log and f"{result.name}/{failure.log}"
            failure.file = failure.file and self.workspace.relative(failure.file)
        for case in result.cases:
            case.name, case.message = hide(case.name), case.message and hide(case.message)
            case.properties = {name: hide(value) for name, value in case.properties.items()}

    def _rerun_command(self) -> str:
        options, session = self.context.options, self.plan.session.name
        start = ["nox", "-s", session, "--"] if options.by_nox else ["gpumatrix", "run", session]
        words = [*start, *options.project_arguments, "--only", self.launch.name, "--seed", str(options.seed)]
        given = {
            "--runtime": options.runtime,
            "--device": options.device != "auto" and options.device,
            "--toolchain": options.toolchain != "auto" and options.toolchain,
            "--timeout-scale": options.timeout_scale != 1 and options.timeout_scale,
        }
        words += [word for name, value in given.items() if value for word in (name, str(value))]
        words += [f"--filter={options.filter}"] if options.filter else []
        words += [f"--env={name}={value}" for name, value in self.context.secrets.hide_env(options.env).items()]
        return shlex.join(words)
