"""The nodes of one run, from the wait for them until they are given back."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from itertools import groupby

from gpumatrix.cluster import slurm, survey
from gpumatrix.cluster.agents import NodeAgents, SrunChannel, explain_lost_agents
from gpumatrix.cluster.allocation import allocated
from gpumatrix.cluster.survey import NodeFacts, SharedFolder
from gpumatrix.errors import GpumatrixError, Unavailable, from_os_error, listed
from gpumatrix.machine.gpus import Gpu
from gpumatrix.machine.health import Health
from gpumatrix.machine.scheduler import Limits, Scheduler
from gpumatrix.plan.options import Options
from gpumatrix.progress import Noted, RunEventHandler
from gpumatrix.runtime.agent import Agent, in_thread
from gpumatrix.runtime.base import SILENCE_SECONDS, NodeChannel
from gpumatrix.runtime.local import agent_command
from gpumatrix.supervisor import scratch
from gpumatrix.supervisor.agent import SILENCE_LIMIT
from gpumatrix.supervisor.protocol import NodeShare, Placement


class Cluster:
    """A cluster as a place to run jobs. `host` and `scheduler` are the real ones once `ready` has returned.

    Each node has an inspector: an agent outside any container, which answers questions about the node.
    """

    def __init__(self, available: slurm.AvailableNodes, options: Options, listener: RunEventHandler) -> None:
        self.available, self._options, self._emit = available, options, listener
        self.host = available.as_host()
        self.scheduler = Scheduler(Limits(0), nodes=())
        self.node_facts: dict[str, NodeFacts] = {}
        self._inspectors: Mapping[str, Agent] = {}
        self._channels: dict[Agent, SrunChannel] = {}
        self._request: asyncio.Future[list[str]] = asyncio.Future()
        self._is_ready = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._diagnosis: asyncio.Task[str] | None = None
        self._on_fault: Callable[[GpumatrixError], None] = lambda _: None

    @asynccontextmanager
    async def opened(
        self, shared: Sequence[SharedFolder], on_fault: Callable[[GpumatrixError], None]
    ) -> AsyncIterator[None]:
        """Keeps the nodes until the block ends: from now on in an allocation, and else from `ask_for` on.

        `on_fault` must end the run.
        """
        self._on_fault = on_fault
        keeper = asyncio.create_task(self._keep(shared))
        try:
            yield
        finally:
            keeper.cancel()
            await asyncio.wait([keeper])

    def ask_for(self, salloc_options: list[str]) -> None:
        self._request.set_result(salloc_options)

    async def ready(self) -> None:
        await self._is_ready.wait()

    @asynccontextmanager
    async def start_agents(self, channels: Mapping[str, NodeChannel]) -> AsyncIterator[NodeAgents]:
        """Starts an agent on each node, as that node's channel says."""
        variables = _agent_variables()
        commands = {node: channel.command_for_node(variables) for node, channel in channels.items()}
        async with self._agents(commands, {}) as agents:
            yield NodeAgents(agents, self._explain_loss)

    @property
    def has_fabric(self) -> bool:
        return any(facts.has_fabric for facts in self.node_facts.values())

    def describe(self) -> dict[str, str]:
        """Returns the entries for a record's `machine`."""
        kernels = ", ".join(dict.fromkeys(facts.kernel for facts in self.node_facts.values()))
        job = {"cluster": f"Slurm job {self.available.job}", "nodes": ", ".join(self.host.nodes)}
        return self.host.describe(kernels) | job

    def placement(self, nodes: Sequence[str], ranks: Sequence[int], gpus: Sequence[str]) -> Placement:
        """Describes where a job runs, given the number of ranks and the visible GPUs on each of its nodes."""
        shares = []
        for node, count, visible in zip(nodes, ranks, gpus, strict=True):
            found = self.node_facts[node]
            shares.append(
                NodeShare(node=node, address=found.address, interface=found.interface, ranks=count, gpus=visible)
            )
        if len(shares) > 1 and (alone := [share["node"] for share in shares if not share["interface"]]):
            raise Unavailable(
                f"no IPv4 route leads from {listed(alone)} to the other nodes; "
                "check that each node can resolve and reach the others' NodeAddr"
            )
        has_fabric = all(self.node_facts[node].has_fabric for node in nodes)
        return Placement(shares=shares, node_index=0, token="", has_fabric=has_fabric)

    def health(self, gpus: Sequence[Gpu]) -> dict[Gpu, Health]:
        """Asks the nodes about each GPU. The call blocks, so make it in a thread."""
        return asyncio.run_coroutine_threadsafe(self._health(gpus), self._loop).result()

    async def _health(self, gpus: Sequence[Gpu]) -> dict[Gpu, Health]:
        by_node = groupby(gpus, key=lambda gpu: gpu.node)
        asking = [survey.health(self._inspectors[node], list(own)) for node, own in by_node]
        try:
            return {gpu: state for answer in await asyncio.gather(*asking) for gpu, state in answer.items()}
        except Unavailable:
            if any(inspector.lost for inspector in self._inspectors.values()):
                raise Unavailable(await self._explain_loss()) from None
            raise

    async def _keep(self, shared: Sequence[SharedFolder]) -> None:
        try:
            allocation = (
                nullcontext(self.available) if self.available.job else allocated(await self._request, self._emit)
            )
            async with allocation as self.available:
                commands = {node.name: agent_command() for node in self.available.nodes}
                async with self._agents(commands, _agent_variables()) as self._inspectors:
                    await self._inspect_nodes(shared)
                    self._is_ready.set()
                    await asyncio.Future()
        except GpumatrixError as error:
            self._on_fault(error)
        except OSError as error:
            self._on_fault(from_os_error(error))
        except Exception as error:  # nobody awaits this task, so the run would wait for its nodes for ever
            self._on_fault(Unavailable(f"cannot read what Slurm says ({error!r}); report this, with `sinfo -V`"))

    async def _inspect_nodes(self, shared: Sequence[SharedFolder]) -> None:
        nodes, names = self.available.nodes, [node.name for node in self.available.nodes]
        neighbours = survey.neighbours(await in_thread(slurm.addresses, names), names)
        witnesses = {each: each.witness() for each in shared}
        paths = list(witnesses.values())
        asking = [
            survey.inspect_node(self._inspectors[node.name], node, neighbours[node.name], paths) for node in nodes
        ]
        self.node_facts = dict(zip(names, await asyncio.gather(*asking), strict=True))
        survey.require_shared(witnesses, self.node_facts)
        self.host, options = survey.as_one_host(self.node_facts), self._options
        self.scheduler = Scheduler(Limits(self.host.free_memory, options.jobs, options.slots), nodes=names)
        self._emit(Noted(f"cluster: Slurm job {self.available.job}, on {', '.join(names)}"))

    @asynccontextmanager
    async def _agents(
        self, commands: Mapping[str, list[str]], variables: Mapping[str, str]
    ) -> AsyncIterator[dict[str, Agent]]:
        """Runs an agent on each node. They start side by side, and end so."""
        agents = {}
        for node in self.available.nodes:
            channel = SrunChannel(str(self.available.job), node, commands[node.name], variables)
            agents[node.name] = Agent(channel, is_remote=True)
            self._channels[agents[node.name]] = channel
        async with AsyncExitStack() as stack:
            connecting = [stack.enter_async_context(agent.connected()) for agent in agents.values()]
            results = await asyncio.gather(*connecting, return_exceptions=True)
            for agent in agents.values():
                stack.callback(agent.channel.hang_up)
                stack.callback(self._channels.pop, agent)
            for result in results:
                if isinstance(result, BaseException):
                    raise Unavailable(await self._explain_loss()) if isinstance(result, Unavailable) else result
            for agent in agents.values():
                stack.callback(asyncio.create_task(self._watch(agent)).cancel)
            yield agents

    async def _watch(self, agent: Agent) -> None:
        await agent.wait_until_lost()
        await self._explain_loss()

    async def _explain_loss(self) -> str:
        self._diagnosis = self._diagnosis or asyncio.create_task(self._diagnose())
        return await asyncio.shield(self._diagnosis)

    async def _diagnose(self) -> str:
        """Finds out why an agent was lost, and ends the run: Slurm too would end the job for one lost node."""
        loss = next((agent.lost for agent in self._channels if agent.lost), "a node was lost; run again")
        channels = dict(self._channels)
        with suppress(TimeoutError):  # the srun that knows why may be the last to end
            await asyncio.wait_for(asyncio.gather(*(agent.wait_until_lost() for agent in channels)), 1)
        words = "\n".join(channel.last_words for channel in channels.values())
        job, names = str(self.available.job), [node.name for node in self.available.nodes]
        reason = await in_thread(explain_lost_agents, job, names, loss, words)
        self._on_fault(Unavailable(reason))
        return reason


def _agent_variables() -> dict[str, str]:
    """Gives agents that work together one label, so that a job's folders have one path on all nodes."""
    return {scratch.LABEL: os.urandom(4).hex(), SILENCE_LIMIT: str(SILENCE_SECONDS)}
