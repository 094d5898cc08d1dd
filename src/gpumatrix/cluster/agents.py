"""The agents on a cluster's nodes: the channel to each, starting one, and running jobs on them."""

import os
import subprocess
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from gpumatrix.cluster.available import AvailableNodes, Node
from gpumatrix.cluster.joint import MultiNodeJob
from gpumatrix.cluster.slurm import PATIENCE_SECONDS, Slurm, is_busy
from gpumatrix.errors import Unavailable
from gpumatrix.runtime.agent import Agent, JobWatcher, in_thread
from gpumatrix.runtime.base import SILENCE_SECONDS
from gpumatrix.runtime.local import ProcessChannel
from gpumatrix.supervisor import scratch
from gpumatrix.supervisor.processes import GRACE_SECONDS
from gpumatrix.supervisor.protocol import SILENCE_LIMIT, STEP, Job


class SrunChannel(ProcessChannel):
    """The channel to an agent on a node: a step of the Slurm job, whose standard streams srun carries."""

    def __init__(
        self, slurm: Slurm, job: str, node: Node, command: Sequence[str], variables: Mapping[str, str]
    ) -> None:
        super().__init__()
        self._slurm, self._job, self.node, self._command, self._variables = slurm, job, node, command, variables
        self.last_words = ""  # on stderr, once it is lost
        self._is_lost = False

    def connect(self) -> None:
        self._start([*self.node.srun(self._job), *self._command], {**self._slurm.environment(), **self._variables})

    async def is_suspended(self) -> bool:
        """Says whether Slurm has stopped the job, or had until a moment ago."""
        return await in_thread(self._slurm.was_suspended_within, self._job, SILENCE_SECONDS)

    def dispose(self) -> None:
        # srun waits for ever for a node that is gone. On SIGTERM it has Slurm kill the step.
        if not self._process:
            return
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1 if self._is_lost else GRACE_SECONDS + 5)
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._process.kill()
        self._process.wait()

    def explain_loss(self, stderr: str, greeted: bool) -> str:
        name, self.last_words, self._is_lost = self.node.name, stderr, True
        said = " ".join(stderr.split())[-400:] or "it ended without a word"
        if greeted:
            return f"node {name} was lost during the run ({said}); see `scontrol show node {name}`, and run again"
        if "No such file or directory" in stderr or "No module named" in stderr:
            return (
                f"node {name} cannot start gpumatrix ({said}); "
                "install gpumatrix, its Python and any container engine where the nodes see them too"
            )
        return f"gpumatrix cannot start on node {name} ({said}); try `srun --jobid={self._job} -w {name} hostname`"

    def interact(self, argv: list[str], cwd: str, env: dict[str, str]) -> int:
        raise Unavailable("gpumatrix opens no shell on a node; start it there with `srun --pty`")


@asynccontextmanager
async def agent_on(
    granted: AvailableNodes,
    node: Node,
    command: Sequence[str],
    variables: Mapping[str, str],
    on_start: Callable[[Agent, SrunChannel], None] = lambda *_: None,
) -> AsyncIterator[Agent]:
    """Runs an agent on a node of the job. It starts one again while Slurm's controller is too busy for that."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    async with AsyncExitStack() as stack:
        while True:
            channel = SrunChannel(granted.slurm, str(granted.job), node, command, variables)
            agent = Agent(channel, is_remote=True, is_suspended=channel.is_suspended)
            on_start(agent, channel)
            try:
                await stack.enter_async_context(agent.connected())
                break
            except Unavailable:
                if not is_busy(channel.last_words) or time.monotonic() > deadline:
                    raise
        yield agent


def agent_variables() -> dict[str, str]:
    """Gives agents that work together one label, so that a job's folders have one path on all nodes."""
    return {scratch.LABEL: os.urandom(4).hex(), SILENCE_LIMIT: str(SILENCE_SECONDS)}


class NodeAgents:
    """The agents of one environment, by node. Together they take jobs as a single agent does."""

    def __init__(self, agents: Mapping[str, Agent], explain_loss: Callable[[str], Awaitable[Unavailable]]) -> None:
        self._agents, self._explain_loss = agents, explain_loss

    @property
    def lost(self) -> str | None:
        losses = [agent.lost for agent in self._agents.values()]
        return losses[0] if all(losses) else None

    async def run(self, job: Job, on_line: Callable[[bytes], None], watch: JobWatcher | None = None) -> None:
        """Runs a launch on all of its nodes, and a step on the first. A job without a placement may use any."""
        if "placement" in job:
            nodes = [share["node"] for share in job["placement"]["shares"]]
        else:
            nodes = sorted(self._agents, key=lambda node: bool(self._agents[node].lost))
        try:
            if job["framework"] == STEP:
                step = job.copy()
                step.pop("placement", None)
                await self._agents[nodes[0]].run(step, on_line, watch)
            else:
                await MultiNodeJob(job, [self._agents[node] for node in nodes], on_line).run(watch)
        except* Unavailable:
            pass
        else:
            return
        raise await self._explain_loss(next((node for node in nodes if self._agents[node].lost), nodes[0]))
