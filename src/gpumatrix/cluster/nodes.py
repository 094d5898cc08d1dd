"""The nodes of one run, from the wait for them until they are given back."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from itertools import groupby

from gpumatrix.cluster import faults, slurm, survey
from gpumatrix.cluster.allocation import allocated
from gpumatrix.cluster.crew import NodeAgents
from gpumatrix.cluster.step import Step
from gpumatrix.cluster.survey import Shared, Survey
from gpumatrix.errors import GpumatrixError, Unavailable, from_os_error, listed
from gpumatrix.machine.gpus import Gpu
from gpumatrix.machine.health import Health
from gpumatrix.machine.scheduler import Limits, Scheduler
from gpumatrix.plan import Options
from gpumatrix.results.progress import Listener, Noted
from gpumatrix.runtime.agent import SILENCE_SECONDS, Agent, in_thread
from gpumatrix.runtime.base import Movable
from gpumatrix.runtime.local import agent_command
from gpumatrix.supervisor.agent import PATIENCE
from gpumatrix.supervisor.cleanup import scratch
from gpumatrix.supervisor.protocol import NodeShare, Placement


class Cluster:
    """`host` and `scheduler` are the real ones once `ready` has returned.

    Each node has a warden: an agent outside any container, which answers questions about the node.
    """

    def __init__(self, offer: slurm.Offer, options: Options, listener: Listener) -> None:
        self.offer, self._options, self._emit = offer, options, listener
        self.host = offer.as_host()
        self.scheduler = Scheduler(Limits(0), nodes=())
        self.surveys: dict[str, Survey] = {}
        self._wardens: Mapping[str, Agent] = {}
        self._steps: dict[Agent, Step] = {}
        self._request: asyncio.Future[list[str]] = asyncio.Future()
        self._is_ready = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._diagnosis: asyncio.Task[str] | None = None
        self._on_fault: Callable[[GpumatrixError], None] = lambda _: None

    @asynccontextmanager
    async def opened(self, shared: Sequence[Shared], on_fault: Callable[[GpumatrixError], None]) -> AsyncIterator[None]:
        """It looks at the nodes at once in an allocation, and else after `ask_for`. `on_fault` must end the run."""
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
    async def crew(self, channels: Mapping[str, Movable]) -> AsyncIterator[NodeAgents]:
        """`channels` are by node."""
        variables = _agent_variables()
        commands = {node: channel.command_for_node(variables) for node, channel in channels.items()}
        async with self._agents(commands, {}) as agents:
            yield NodeAgents(agents, self._explain_loss)

    @property
    def has_fabric(self) -> bool:
        return any(facts.has_fabric for facts in self.surveys.values())

    def placement(self, nodes: Sequence[str], ranks: Sequence[int], gpus: Sequence[str]) -> Placement:
        """`ranks` and `gpus` are those of each node."""
        seats = []
        for node, count, visible in zip(nodes, ranks, gpus, strict=True):
            found = self.surveys[node]
            seats.append(
                NodeShare(node=node, address=found.address, interface=found.interface, ranks=count, gpus=visible)
            )
        if len(seats) > 1 and (alone := [seat["node"] for seat in seats if not seat["interface"]]):
            raise Unavailable(
                f"no IPv4 route leads from {listed(alone)} to the other nodes; "
                "check that each node can resolve and reach the others' NodeAddr"
            )
        return Placement(seats=seats, here=0, token="", has_fabric=all(self.surveys[each].has_fabric for each in nodes))

    spread = placement  # old name

    def health(self, gpus: Sequence[Gpu]) -> dict[Gpu, Health]:
        """For a thread."""
        return asyncio.run_coroutine_threadsafe(self._health(gpus), self._loop).result()

    async def _health(self, gpus: Sequence[Gpu]) -> dict[Gpu, Health]:
        by_node = groupby(gpus, key=lambda gpu: gpu.node)
        asking = [survey.health(self._wardens[node], list(own)) for node, own in by_node]
        try:
            return {gpu: state for answer in await asyncio.gather(*asking) for gpu, state in answer.items()}
        except Unavailable:
            if any(warden.lost for warden in self._wardens.values()):
                raise Unavailable(await self._explain_loss()) from None
            raise

    async def _keep(self, shared: Sequence[Shared]) -> None:
        try:
            holding = nullcontext(self.offer) if self.offer.job else allocated(await self._request, self._emit)
            async with holding as self.offer:
                commands = {node.name: agent_command() for node in self.offer.nodes}
                async with self._agents(commands, _agent_variables()) as self._wardens:
                    await self._survey(shared)
                    self._is_ready.set()
                    await asyncio.Future()
        except GpumatrixError as error:
            self._on_fault(error)
        except OSError as error:
            self._on_fault(from_os_error(error))
        except Exception as error:  # nobody awaits this task, so the run would wait for its nodes for ever
            self._on_fault(Unavailable(f"cannot read what Slurm says ({error!r}); report this, with `sinfo -V`"))

    async def _survey(self, shared: Sequence[Shared]) -> None:
        nodes, names = self.offer.nodes, [node.name for node in self.offer.nodes]
        neighbours = survey.neighbours(await in_thread(lambda: slurm.addresses(names)), names)
        witnesses = {each: each.witness() for each in shared}
        paths = list(witnesses.values())
        asking = [survey.survey(self._wardens[node.name], node, neighbours[node.name], paths) for node in nodes]
        self.surveys = dict(zip(names, await asyncio.gather(*asking), strict=True))
        survey.require_shared(witnesses, self.surveys)
        self.host, options = survey.as_one_host(self.surveys), self._options
        self.scheduler = Scheduler(Limits(self.host.free_memory, options.jobs, options.slots), nodes=names)
        self._emit(Noted(f"cluster: Slurm job {self.offer.job}, on {', '.join(names)}"))

    @asynccontextmanager
    async def _agents(
        self, commands: Mapping[str, list[str]], variables: Mapping[str, str]
    ) -> AsyncIterator[dict[str, Agent]]:
        """They start side by side, and end so."""
        agents = {}
        for node in self.offer.nodes:
            step = Step(str(self.offer.job), node, commands[node.name], variables)
            agents[node.name] = Agent(step, is_remote=True)
            self._steps[agents[node.name]] = step
        async with AsyncExitStack() as stack:
            connecting = [stack.enter_async_context(agent.connected()) for agent in agents.values()]
            results = await asyncio.gather(*connecting, return_exceptions=True)
            for agent in agents.values():
                stack.callback(agent.channel.hang_up)
                stack.callback(self._steps.pop, agent)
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
        """Slurm would end the job for the loss of one node too, so the run does not go on without it."""
        loss = next((agent.lost for agent in self._steps if agent.lost), "a node was lost; run again")
        steps = dict(self._steps)
        with suppress(TimeoutError):  # the srun that knows why may be the last to end
            await asyncio.wait_for(asyncio.gather(*(agent.wait_until_lost() for agent in steps)), 1)
        words = "\n".join(step.last_words for step in steps.values())
        job, names = str(self.offer.job), [node.name for node in self.offer.nodes]
        reason = await in_thread(lambda: faults.explain(job, names, loss, words))
        self._on_fault(Unavailable(reason))
        return reason


def _agent_variables() -> dict[str, str]:
    """Agents that work together have one label, so that a job's folders have one path on all nodes."""
    return {scratch.LABEL: os.urandom(4).hex(), PATIENCE: str(SILENCE_SECONDS)}
