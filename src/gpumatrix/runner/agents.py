"""Starts the agents of one workspace. In containers there is one for each network mode, here and on the nodes."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import Self

from gpumatrix.cluster.crew import NodeAgents
from gpumatrix.machine.gpus import Gpu
from gpumatrix.runtime.agent import Agent
from gpumatrix.runtime.base import Bind, Channel, Movable
from gpumatrix.workspace.folders import Workspace


class Agents:
    """Each starts when it is first asked for, so a run with nothing to build starts no container for that."""

    def __init__(self, workspace: Workspace, binds: list[Bind], started: AsyncExitStack) -> None:
        self._workspace, self._binds, self._started = workspace, binds, started
        self._here: dict[str, Agent] = {}  # by network mode
        self._on_nodes: dict[str, NodeAgents] = {}

    @classmethod
    @asynccontextmanager
    async def opened(cls, workspace: Workspace, binds: list[Bind]) -> AsyncIterator[Self]:
        async with AsyncExitStack() as started:
            agents = cls(workspace, binds, started)
            try:
                yield agents
            finally:
                for agent in agents._here.values():  # so that they end side by side
                    agent.channel.hang_up()

    async def here(self, network: str, gpus: Sequence[Gpu]) -> Agent:
        if network not in self._here:
            agent = Agent(self._channel(network, gpus))
            self._here[network] = await self._started.enter_async_context(agent.connected())
        return self._here[network]

    def dismiss(self, spared: Agent) -> None:
        """Ends the other agents on this host, once they have no more to do."""
        for agent in self._here.values():
            if agent is not spared:
                agent.channel.hang_up()

    async def on_nodes(self, network: str, gpus: Sequence[Gpu]) -> NodeAgents:
        cluster = self._workspace.context.cluster
        assert cluster
        if network not in self._on_nodes:
            channels = {}
            for node in cluster.host.nodes:
                channel = self._channel(network, [gpu for gpu in gpus if gpu.node == node])
                assert isinstance(channel, Movable)  # choose_runtime has seen to that
                channels[node] = channel
            self._on_nodes[network] = await self._started.enter_async_context(cluster.crew(channels))
        return self._on_nodes[network]

    def _channel(self, network: str, gpus: Sequence[Gpu]) -> Channel:
        context, project = self._workspace.context, self._workspace.context.project
        manifest = replace(project.manifest, container=replace(project.manifest.container, network=network))
        return context.runtime.channel(
            replace(project, manifest=manifest), self._workspace.environment, self._binds, gpus
        )
