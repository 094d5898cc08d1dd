"""Takes the sessions that share an environment and a build from nothing to their launches."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial

from gpumatrix.errors import GpumatrixError
from gpumatrix.machine.gpus import Gpu
from gpumatrix.matrix import Launch
from gpumatrix.runner.agents import Agents
from gpumatrix.runner.launch.repeats import LaunchRun
from gpumatrix.runner.needs import Modules, require_launcher, require_mpi_settings
from gpumatrix.runner.on_cluster import AllocationGate
from gpumatrix.runner.provision import learn_facts, learn_facts_of_nodes, provide
from gpumatrix.runner.requirements import requirements
from gpumatrix.runner.session import SessionRun
from gpumatrix.runner.tree_update import TreeUpdate
from gpumatrix.runtime.agent import Agent, JobRunner, in_thread
from gpumatrix.store.locks import Lock
from gpumatrix.workspace.context import RunContext
from gpumatrix.workspace.folders import Workspace


class Group:
    def __init__(
        self,
        sessions: Sequence[SessionRun],
        workspace: Workspace,
        agents: Agents,
        agent: Agent,
        muster: AllocationGate | None,
    ) -> None:
        """`agent` is that of the launches on this host. On a cluster it only builds."""
        self.context, self.sessions, self.workspace, self.agent = workspace.context, sessions, workspace, agent
        self._agents, self._muster = agents, muster
        self._on_nodes: dict[str, JobRunner] = {}  # the agents of the launches on a cluster, by network mode
        self._has_nodes = False
        self._upkeep = TreeUpdate(workspace, sessions, self)
        self._unmet: dict[tuple[str, str], GpumatrixError] = {}  # by session and launch: what the environment lacks

    @classmethod
    @asynccontextmanager
    async def ready(
        cls,
        context: RunContext,
        sessions: Sequence[SessionRun],
        providing: asyncio.Lock,
        muster: AllocationGate | None = None,
    ) -> AsyncIterator["Group"]:
        """With its environment up, its tree built and prepared, and that tree locked against other builds."""
        async with providing:  # groups often share an image
            environment = await provide(context, sessions)
        plans = [session.plan for session in sessions]
        with ExitStack() as cleanup:
            workspace = Workspace(context, environment, plans[0].session, cleanup)
            lock = cleanup.enter_context(Lock(workspace.tree / "build.lock"))
            required = list(requirements(context.project, plans))
            binds = await in_thread(partial(workspace.binds, [session.folder for session in sessions], required))
            async with Agents.opened(workspace, binds) as agents:
                only_builds = muster or context.options.build_only
                network = workspace.step_network if only_builds else workspace.network_for(nodes=1)
                agent = await agents.here(network, _gpus_of(sessions))
                await learn_facts(workspace, agent, sessions)
                group = cls(sessions, workspace, agents, agent, muster)
                await group._upkeep.bring_up_to_date(lock)
                agents.dismiss(spared=agent)
                await group._find_unmet_needs()
                if muster and (launches := group._ready_launches()):
                    await group._start_on_nodes(launches)
                yield group

    @property
    def awaits_nodes(self) -> bool:
        return self._muster is not None and not self._has_nodes

    async def builder(self) -> Agent:
        return await self._agents.here(self.workspace.step_network, _gpus_of(self.sessions))

    async def with_gpus(self) -> JobRunner:
        if not self._muster:
            return await self.builder()
        await self._get_nodes()
        return await self._crew(self.workspace.step_network)

    def stand_back(self) -> None:
        if self._muster:
            self._muster.go_on_without(self.sessions)

    async def _get_nodes(self) -> None:
        if self._muster and not self._has_nodes:
            self._has_nodes = True
            await self._muster.settle(self.sessions)

    async def _start_on_nodes(self, launches: Sequence[Launch]) -> None:
        await self._get_nodes()
        for launch in launches:
            await self._crew(self.workspace.network_for(launch.nodes))

    async def _crew(self, network: str) -> JobRunner:
        is_first = not self._on_nodes
        self._on_nodes[network] = await self._agents.on_nodes(network, _gpus_of(self.sessions))
        if is_first:
            await learn_facts_of_nodes(self.workspace, self._on_nodes[network], self.sessions)
        return self._on_nodes[network]

    def runner_for(self, launch: Launch) -> JobRunner:
        """For a launch that is ready."""
        return self._on_nodes[self.workspace.network_for(launch.nodes)] if self._muster else self.agent

    def _ready_launches(self) -> list[Launch]:
        ready = []
        for session in self.sessions:
            for launch in () if session.error else session.plan.launches:
                with suppress(GpumatrixError):
                    self.require_ready(session, launch)
                    ready.append(launch)
        return ready

    async def run_session(self, session: SessionRun) -> None:
        self._upkeep.check_built(session)
        if self.context.options.build_only:
            self._upkeep.require_steps(session)
        if self.context.options.build_only or session.error:
            return
        async with asyncio.TaskGroup() as tasks:
            for launch in session.plan.launches:
                tasks.create_task(self._run_launch(session, launch))

    def require_prepared(self, session: SessionRun, launch: Launch) -> None:
        self._upkeep.require_steps(session, launch.needs)

    def require_ready(self, session: SessionRun, launch: Launch) -> None:
        self.require_prepared(session, launch)
        if unmet := self._unmet.get((session.record.session, launch.name)):
            raise unmet

    async def _run_launch(self, session: SessionRun, launch: Launch) -> None:
        try:
            self.require_ready(session, launch)
            await LaunchRun(self.workspace, self.runner_for(launch), session, launch).run()
            await in_thread(partial(session.scrub_files, launch.name))
        except GpumatrixError as error:
            session.fail(error)

    async def _find_unmet_needs(self) -> None:
        """Only now, since the build and the prepare steps may have provided them."""
        if self.context.options.build_only:
            return
        modules = Modules(self.workspace, self.agent)
        for session in self.sessions:
            plan = session.plan
            prepared = self.workspace.prepared_of(plan)
            for launch in plan.launches:
                try:
                    if launch.has_launcher:
                        require_launcher(self.workspace, launch.env | plan.env, prepared)
                    require_mpi_settings(self.workspace, launch.env | plan.env)
                    await modules.require(session, launch)
                except GpumatrixError as error:
                    self._unmet[session.record.session, launch.name] = error


def _gpus_of(sessions: Sequence[SessionRun]) -> list[Gpu]:
    return list(dict.fromkeys(gpu for session in sessions for gpu in session.plan.gpus))
