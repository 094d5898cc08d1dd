"""The agents of one environment on all nodes. It takes jobs as a single agent does."""

from collections.abc import Awaitable, Callable, Mapping

from gpumatrix.cluster.joint import MultiNodeJob
from gpumatrix.errors import Unavailable
from gpumatrix.runtime.agent import Agent, Watcher
from gpumatrix.supervisor.protocol import STEP, Job


class NodeAgents:
    def __init__(self, agents: Mapping[str, Agent], explain_loss: Callable[[], Awaitable[str]]) -> None:
        """`agents` are by node."""
        self._agents, self._explain_loss = agents, explain_loss

    @property
    def lost(self) -> str | None:
        return next((agent.lost for agent in self._agents.values() if agent.lost), None)

    async def run(self, job: Job, on_line: Callable[[bytes], None], watch: Watcher | None = None) -> None:
        """A step runs on the first of its seats, and without any on the first node."""
        nodes = [seat["node"] for seat in job["spread"]["seats"]] if "spread" in job else list(self._agents)
        try:
            if job["kind"] == STEP:
                step = job.copy()
                step.pop("spread", None)
                await self._agents[nodes[0]].run(step, on_line, watch)
            else:
                await MultiNodeJob(job, [self._agents[node] for node in nodes], on_line).run(watch)
        except* Unavailable:
            pass
        else:
            return
        raise Unavailable(await self._explain_loss())
