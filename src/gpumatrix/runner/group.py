"""Takes the sessions that share an environment and a build from nothing to their launches."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module

from gpumatrix.errors import GpumatrixError
from gpumatrix.matrix import Launch
from gpumatrix.runner.agents import AllocationGate, GroupAgents, open_agents
from gpumatrix.runner.coverage import SessionCoverage
from gpumatrix.runner.needs import find_unmet_needs
from gpumatrix.runner.provision import inspect_environment, provide_environment
from gpumatrix.runner.session import SessionRun
from gpumatrix.runner.tree_update import TreeUpdate
from gpumatrix.runtime.agent import Agent, in_thread
from gpumatrix.store.locks import Lock
from gpumatrix.workspace.context import RunContext
from gpumatrix.workspace.folders import Workspace


@asynccontextmanager
async def ready_group(
    context: RunContext, sessions: Sequence[SessionRun], providing: asyncio.Lock, gate: AllocationGate | None
) -> AsyncIterator["BuildGroup"]:
    """Provides the sessions' environment, builds and prepares their tree, and keeps other builds out of that tree."""
    async with providing:  # groups often share an image
        environment = await provide_environment(context, sessions)
    with ExitStack() as cleanup:
        workspace = Workspace(context, environment, sessions[0].plan.session, cleanup)
        build_lock = cleanup.enter_context(Lock(workspace.tree / "build.lock"))
        async with open_agents(workspace, sessions, gate) as agents:
            loading = in_thread(import_module, "gpumatrix.runner.launch.run")  # while the agent starts
            agent = await agents.main()
            await loading
            await inspect_environment(workspace, agent, sessions)

            tree = TreeUpdate(workspace, sessions, agents)
            await tree.bring_up_to_date(build_lock)
            agents.end_build()

            unmet_needs = await find_unmet_needs(workspace, agent, sessions)
            group = BuildGroup(workspace, agent, agents, tree, unmet_needs)
            await agents.start_for(group.ready_launches(sessions))
            yield group


@dataclass(frozen=True)
class BuildGroup:
    """Runs the launches of the sessions that share an environment and a build, once both are there."""

    workspace: Workspace
    agent: Agent  # the main one, on this host
    agents: GroupAgents
    _tree: TreeUpdate
    _unmet_needs: Mapping[tuple[SessionRun, str], GpumatrixError]  # by session and launch name

    @property
    def context(self) -> RunContext:
        return self.workspace.context

    async def run_session(self, session: SessionRun) -> None:
        self._tree.check_built(session)
        if self.context.options.build_only:
            self._tree.require_steps(session)
            return
        if session.error:
            return
        if not self.context.options.coverage:
            await self._run_launches(session)
            return
        coverage = SessionCoverage(self.workspace, self.agent, session)
        await coverage.fetch_tools()
        await self._run_launches(session)
        await coverage.write()

    async def _run_launches(self, session: SessionRun) -> None:
        async with asyncio.TaskGroup() as tasks:
            for launch in session.plan.launches:
                task = tasks.create_task(self._run_launch(session, launch))
                if self.context.options.jobs == 1:  # a launch may ask the scheduler late, or once for each of its parts
                    await asyncio.wait([task])

    async def _run_launch(self, session: SessionRun, launch: Launch) -> None:
        from gpumatrix.runner.launch.run import LaunchRun  # see ready_group

        try:
            self.require_ready(session, launch)
            await LaunchRun(self.workspace, self.agents, session, launch).run()
            await in_thread(partial(session.scrub_files, launch.name))
        except GpumatrixError as error:
            session.fail(error)

    def require_prepared(self, session: SessionRun, launch: Launch) -> None:
        self._tree.require_steps(session, launch.needs)

    def require_ready(self, session: SessionRun, launch: Launch) -> None:
        """Raises the error of a prepare step that the launch needs, or says what the environment lacks for it."""
        self.require_prepared(session, launch)
        if unmet := self._unmet_needs.get((session, launch.name)):
            raise unmet

    def ready_launches(self, sessions: Sequence[SessionRun]) -> Iterator[Launch]:
        for session in sessions:
            if not session.error:
                yield from (launch for launch in session.plan.launches if self._is_ready(session, launch))

    def _is_ready(self, session: SessionRun, launch: Launch) -> bool:
        try:
            self.require_ready(session, launch)
        except GpumatrixError:
            return False
        return True
