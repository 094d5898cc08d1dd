"""Takes the sessions that share an environment and a build from nothing to their launches."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import Any

from gpumatrix import sources
from gpumatrix.environment import toolchain
from gpumatrix.errors import BuildFailed, GpumatrixError, Unavailable
from gpumatrix.execution.build import Build
from gpumatrix.execution.context import Context
from gpumatrix.execution.jobs import plain_job
from gpumatrix.execution.launches import LaunchRun
from gpumatrix.execution.prepare import Preparation, requirements
from gpumatrix.execution.session import SessionRun
from gpumatrix.execution.steps import run_step, run_worker
from gpumatrix.execution.workspace import Workspace
from gpumatrix.locks import Lock, whoami
from gpumatrix.matrix import Launch
from gpumatrix.paths import PACKAGE, cache, digest, read_state, write_whole
from gpumatrix.placeholders import fill
from gpumatrix.plan import describe
from gpumatrix.runtime.agent import Agent, in_thread
from gpumatrix.runtime.base import Environment
from gpumatrix.supervisor import probe


class Group:
    def __init__(self, context: Context, sessions: Sequence[SessionRun], workspace: Workspace, agent: Agent) -> None:
        self.context, self.sessions, self.workspace, self.agent = context, sessions, workspace, agent
        self.mpi_version = ""
        self._build, self._preparation = Build(workspace), Preparation(workspace)
        self._failed_steps: dict[str, GpumatrixError] = {}

    @classmethod
    @asynccontextmanager
    async def ready(
        cls, context: Context, sessions: Sequence[SessionRun], providing: asyncio.Lock
    ) -> AsyncIterator["Group"]:
        """With its environment up, its tree built and prepared, and that tree locked against other builds."""
        async with providing:  # groups often share an image
            environment = await _provide(context, sessions)
        gpus = list({gpu: None for session in sessions for gpu in session.plan.gpus})
        with ExitStack() as cleanup:
            workspace = Workspace(context, environment, sessions[0].plan.session, cleanup)
            lock = cleanup.enter_context(Lock(workspace.tree / "build.lock"))
            required = list(requirements(context.project, [session.plan for session in sessions]))
            binds = await in_thread(partial(workspace.binds, [session.folder for session in sessions], required))
            channel = context.runtime.channel(context.project, environment, binds, gpus)
            async with Agent(channel).connected() as agent:
                group = cls(context, sessions, workspace, agent)
                await group._learn_facts()
                await group._bring_up_to_date(lock)
                yield group

    async def run_session(self, session: SessionRun) -> None:
        self._check_built(session)
        async with asyncio.TaskGroup() as tasks:
            for launch in () if self.context.options.build_only or session.error else session.plan.launches:
                tasks.create_task(self._run_launch(session, launch))

    def require_prepared(self, session: SessionRun, launch: Launch) -> None:
        for error in filter(None, map(self._failed_steps.get, self._preparation.labels(session.plan, launch.needs))):
            raise error

    async def _run_launch(self, session: SessionRun, launch: Launch) -> None:
        try:
            self.require_prepared(session, launch)
            await LaunchRun(self.workspace, self.agent, session, launch, self.mpi_version).run()
        except GpumatrixError as error:
            session.fail(error)

    async def _learn_facts(self) -> None:
        context, environment = self.context, self.workspace.environment
        facts = environment.facts or await self._probe()
        self.mpi_version, self.workspace.mpi = facts["tools"].get("mpi", ""), facts["mpi"]
        limits = facts["limits"] if context.runtime.isolated else probe.limits()
        if access := self.agent.channel.gpu_access:
            context.terminal.say_once(f"GPUs: given to the container through {access}")
        for session in self.sessions:
            gpus = {"gpus": describe(session.plan.gpus) or "none"}
            if access and session.plan.gpus:
                gpus["gpu access"] = access
            session.record.machine |= gpus | {"environment": environment.description} | facts["tools"] | limits
            session.record.machine |= {"image": environment.image} if environment.image else {}
            session.record.packages = facts["packages"]
        under_mpirun = any(each.start == "mpirun" for session in self.sessions for each in session.plan.launches)
        if under_mpirun and self.mpi_version in ("", "unknown") and not context.project.manifest.project.path:
            raise Unavailable(
                f"{environment.description} has no Open MPI, which launches with `ranks` need; install it"
            )

    async def _probe(self) -> dict[str, Any]:
        """Once for each environment, and once more with GPUs: parts of Open MPI load only beside the driver."""
        script = (PACKAGE / "supervisor/probe.py").read_text()
        with_gpus = any(session.plan.gpus for session in self.sessions)
        key = digest(self.workspace.environment.id, self.context.project.manifest.container, script, with_gpus)
        if facts := read_state(memo := cache() / "state" / f"facts-{key}.json"):
            return facts
        log = self.sessions[0].folder / "probe.log"
        job = plain_job(log, ["python3", "-c", script])
        job["without_mpi"] = True  # it would take our settings for the environment's own
        await run_step(self.agent, job, "inspecting the environment")
        write_whole(memo, log.read_text().splitlines()[-1])
        log.unlink()
        return dict(json.loads(memo.read_bytes()))

    async def _bring_up_to_date(self, lock: Lock) -> None:
        """Ends with the lock shared. A build takes it alone, and whoever waited then finds the work done."""
        await in_thread(self._scan)
        while not (lock.take(alone=False) and self._is_current()):
            if lock.take(holder=whoami(self.sessions[0].record.session)):
                await self._update()
            else:
                self.context.terminal.say_once(f"waiting for the build tree, which {lock.holder()} is using")
                await asyncio.sleep(0.1)
        lock.sign(whoami(self.sessions[0].record.session))

    def _scan(self) -> None:
        self._build.scan()
        self._scan_steps()

    def _scan_steps(self) -> None:
        plans = [] if self.context.options.build_only else [session.plan for session in self.sessions]
        self._preparation.scan(plans, self._build)

    def _is_current(self) -> bool:
        outdated = [step for step in self._preparation.outdated() if step.label not in self._failed_steps]
        return self._build.mirror.is_current() and self._build.is_current() and not (outdated and self._any_can_run())

    def _any_can_run(self) -> bool:
        return not all(session.error for session in self.sessions)

    async def _update(self) -> None:
        out = self.sessions[0].folder
        await in_thread(self._scan)  # the source may have changed while we waited
        if not self._build.mirror.is_current():
            with self.context.terminal.activity("source") as activity:
                await in_thread(self._build.mirror.update)
                activity.finish("copied")
        if not self._build.is_current():
            await self._build.run(self.agent, out / "build.log", self.mpi_version)
            await in_thread(self._scan_steps)
        for session in self.sessions:
            self._check_built(session)
        for step in self._preparation.outdated() if self._any_can_run() else ():
            try:
                for error in filter(None, map(self._failed_steps.get, (step.label, *step.needs))):
                    raise error
                await self._preparation.run(step, self.agent, out, self.mpi_version)
            except BuildFailed as error:
                self._failed_steps[step.label] = error

    def _check_built(self, session: SessionRun) -> None:
        name = session.plan.session.transport
        if not name or not self.workspace.builds:
            return
        values = self.workspace.on_host | session.plan.session.axes
        for pattern in self.context.project.manifest.transports[name].built:
            if not sources.expand(self.workspace.build, [fill(pattern, values)]):
                session.fail(
                    BuildFailed(
                        f"the build left out transport {name!r}: it made no {fill(pattern, values)}; "
                        "install that transport's library in the environment, then run with --rebuild"
                    )
                )


async def _provide(context: Context, sessions: Sequence[SessionRun]) -> Environment:
    stage = sessions[0].plan.session.table.stage
    on_gpu = any(session.plan.device == "gpu" for session in sessions)
    variant = stage if stage == "cpp" else f"{stage}-{'gpu' if on_gpu else 'cpu'}"
    work = partial(run_worker, context, sessions[0].folder)
    environment = await context.runtime.provide(
        context.project, [each.plan.session for each in sessions], variant, work
    )
    context.terminal.say_once(f"environment: {environment.description}")
    inventory = context.host.inventory
    if on_gpu and environment.pinned and inventory.cuda < toolchain.CUDA:
        raise Unavailable(
            f"driver {inventory.driver} runs CUDA {inventory.cuda}, and the pinned toolchain has {toolchain.CUDA}; "
            "update the driver to 580 or later, or use your own [image] or tools"
        )
    return environment
