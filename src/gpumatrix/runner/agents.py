"""The agents that run a build group's jobs: all on this host, or the build here and the launches on a cluster."""

from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import replace
from functools import cached_property

from gpumatrix.cluster.agents import NodeAgents
from gpumatrix.cluster.nodes import Cluster
from gpumatrix.cluster.request import request_for
from gpumatrix.machine.gpus import Gpu, Inventory
from gpumatrix.machine.host import Host
from gpumatrix.manifest.tables import Manifest
from gpumatrix.matrix import Launch
from gpumatrix.plan.options import Options
from gpumatrix.plan.placement import Plan, place
from gpumatrix.runner.needs import required_paths
from gpumatrix.runner.provision import inspect_environment_on_nodes
from gpumatrix.runner.session import SessionRun
from gpumatrix.runtime.agent import Agent, JobRunner, in_thread
from gpumatrix.runtime.base import Bind, Channel, NodeChannel
from gpumatrix.workspace.folders import Workspace
from gpumatrix.workspace.mounts import binds_for


class AllocationGate:
    """Asks for the nodes once no group has anything left to do without them, so that no GPU idles through a build."""

    def __init__(
        self, cluster: Cluster, manifest: Manifest, options: Options, groups: Sequence[Sequence[SessionRun]]
    ) -> None:
        self.cluster, self._manifest, self._options = cluster, manifest, options
        self._sessions = [session for group in groups for session in group]
        self._building = {group[0] for group in groups}
        self._is_wanted = self._has_asked = False

    def go_on_without(self, group: Sequence[SessionRun]) -> None:
        """Stops waiting for a group that has ended, or that waits for something which may itself need the nodes."""
        self._building.discard(group[0])
        if self._is_wanted and not self._building and not self._has_asked:
            self._has_asked = True
            plans = [session.plan for session in self._sessions if not session.error]
            self.cluster.ask_for(request_for(self._manifest, plans, self._options, self.cluster.available))

    async def wait_for_nodes(self, group: Sequence[SessionRun]) -> None:
        """Waits for the nodes, and gives the group's sessions their final plans."""
        self._is_wanted = True
        self.go_on_without(group)
        await self.cluster.ready()
        for session in group:
            session.take_plan(self._final_plan(session.plan, self.cluster.host))
            session.record_machine(self.cluster.describe())

    def _final_plan(self, hopeful: Plan, host: Host) -> Plan:
        """Plans again, on the device that the session was prepared for and with no launch that it was not."""
        device = "gpu" if hopeful.device == "gpu" else self._options.device
        if hopeful.device != "gpu":
            host = replace(host, inventory=Inventory(problems=host.inventory.problems))
        plan = place(self._manifest, hopeful.session, host, device, self._options.any_gpu)
        return replace(
            hopeful,
            session=plan.session,
            gpus=plan.gpus,
            notes=(*hopeful.notes, *host.inventory.problems) if hopeful.device == "gpu" else hopeful.notes,
            left_out=plan.left_out | hopeful.left_out,
            obstacles=plan.obstacles | hopeful.obstacles,
            has_broken_driver=plan.has_broken_driver,
        )


class GroupAgents:
    """Gives each job of a build group its agent on this host. In containers there is one for each network mode.

    An agent starts when it is first asked for, so a run with nothing to build starts no container for that.
    """

    def __init__(
        self, workspace: Workspace, sessions: Sequence[SessionRun], binds: list[Bind], cleanup: AsyncExitStack
    ) -> None:
        self._workspace, self._sessions, self._binds, self._cleanup = workspace, sessions, binds, cleanup
        self._local: dict[str, Agent] = {}  # by network mode
        self.awaits_nodes = False

    async def main(self) -> Agent:
        """Returns the agent on this host that outlasts the build, and answers questions about the environment."""
        return await self._local_agent(self._main_network)

    async def for_build(self) -> Agent:
        return await self._local_agent(self._workspace.step_network)

    async def for_gpu_steps(self) -> JobRunner:
        return await self.for_build()

    async def start_for(self, launches: Iterable[Launch]) -> None:
        """Starts the agents of these launches. On this host they use the main one, so there is none to start."""

    def for_launch(self, launch: Launch) -> JobRunner:
        """Returns the agent that `start_for` has started for the launch."""
        return self._local[self._main_network]

    def for_attempt(self, launch: Launch, gpus: Sequence[Gpu]) -> AbstractAsyncContextManager[JobRunner]:
        """Each attempt of an `isolated` launch gets a new container, which has only its GPUs."""
        if launch.isolated and (network := self._workspace.network_apart):
            return Agent(self._channel(network, gpus)).connected()
        return nullcontext(self.for_launch(launch))

    def wait_for_another_run(self) -> None:
        """Says that the group is held up by another run, so that nothing of this run waits for it."""

    def end_build(self) -> None:
        for network, agent in self._local.items():
            if network != self._main_network:
                agent.channel.hang_up()

    def hang_up(self) -> None:
        """Tells all agents on this host to end, so that they do so side by side."""
        for agent in self._local.values():
            agent.channel.hang_up()

    @cached_property
    def _main_network(self) -> str:
        workspace = self._workspace
        only_builds = workspace.context.options.build_only or workspace.context.cluster
        return workspace.step_network if only_builds else workspace.network_for(nodes=1)

    @property
    def _gpus(self) -> list[Gpu]:
        return list(dict.fromkeys(gpu for session in self._sessions for gpu in session.plan.gpus))

    async def _local_agent(self, network: str) -> Agent:
        if network not in self._local:
            agent = Agent(self._channel(network, self._gpus))
            self._local[network] = await self._cleanup.enter_async_context(agent.connected())
        return self._local[network]

    def _channel(self, network: str, gpus: Sequence[Gpu]) -> Channel:
        context, project = self._workspace.context, self._workspace.context.project
        manifest = replace(project.manifest, container=replace(project.manifest.container, network=network))
        return context.runtime.channel(
            replace(project, manifest=manifest), self._workspace.environment, self._binds, gpus
        )


class ClusterGroupAgents(GroupAgents):
    """Builds on this host, and gives the launches and the steps with GPUs agents on the cluster's nodes."""

    def __init__(
        self,
        workspace: Workspace,
        sessions: Sequence[SessionRun],
        binds: list[Bind],
        cleanup: AsyncExitStack,
        gate: AllocationGate,
    ) -> None:
        super().__init__(workspace, sessions, binds, cleanup)
        self._gate = gate
        self._on_nodes: dict[str, NodeAgents] = {}  # by network mode
        self.awaits_nodes = True

    async def for_gpu_steps(self) -> JobRunner:
        await self._wait_for_nodes()
        return await self._node_agents(self._workspace.step_network)

    async def start_for(self, launches: Iterable[Launch]) -> None:
        for launch in list(launches):  # as they are now: the nodes bring the sessions new plans
            await self._wait_for_nodes()  # first, since the network mode depends on their RDMA devices
            await self._node_agents(self._workspace.network_for(launch.nodes))

    def for_launch(self, launch: Launch) -> JobRunner:
        return self._on_nodes[self._workspace.network_for(launch.nodes)]

    def wait_for_another_run(self) -> None:
        self._gate.go_on_without(self._sessions)

    async def _wait_for_nodes(self) -> None:
        if self.awaits_nodes:
            self.awaits_nodes = False
            await self._gate.wait_for_nodes(self._sessions)

    async def _node_agents(self, network: str) -> NodeAgents:
        if network not in self._on_nodes:
            cluster = self._gate.cluster
            channels = {node: self._node_channel(network, node) for node in cluster.host.nodes}
            self._on_nodes[network] = await self._cleanup.enter_async_context(cluster.start_agents(channels))
            if len(self._on_nodes) == 1:
                await inspect_environment_on_nodes(self._workspace, self._on_nodes[network], self._sessions)
        return self._on_nodes[network]

    def _node_channel(self, network: str, node: str) -> NodeChannel:
        channel = self._channel(network, [gpu for gpu in self._gpus if gpu.node == node])
        assert isinstance(channel, NodeChannel)  # choose_runtime has seen to that
        return channel


@asynccontextmanager
async def open_agents(
    workspace: Workspace, sessions: Sequence[SessionRun], gate: AllocationGate | None
) -> AsyncIterator[GroupAgents]:
    """Yields a group's agents, and ends those that were started. A run on a cluster has a gate."""
    required = list(required_paths(workspace.context.project, [session.plan for session in sessions]))
    binds = await in_thread(lambda: binds_for(workspace, [session.folder for session in sessions], required))
    async with AsyncExitStack() as cleanup:
        arguments = (workspace, sessions, binds, cleanup)
        agents = ClusterGroupAgents(*arguments, gate) if gate else GroupAgents(*arguments)
        try:
            yield agents
        finally:
            agents.hang_up()
