"""The agents on a cluster's nodes: the channel to each, running jobs on them, and why they were lost."""

import re
import subprocess
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress

from gpumatrix.cluster import slurm
from gpumatrix.cluster.joint import MultiNodeJob
from gpumatrix.errors import Unavailable, listed
from gpumatrix.runtime.agent import Agent, JobWatcher
from gpumatrix.runtime.local import ProcessChannel
from gpumatrix.supervisor.processes import GRACE_SECONDS
from gpumatrix.supervisor.protocol import STEP, Job


class SrunChannel(ProcessChannel):
    """The channel to an agent on a node: a step of the Slurm job, whose standard streams srun carries."""

    def __init__(self, job: str, node: slurm.Node, command: Sequence[str], variables: Mapping[str, str]) -> None:
        super().__init__()
        self._job, self._node, self._command, self._variables = job, node, command, variables
        self.last_words = ""  # on stderr, once it is lost
        self._is_lost = False

    def connect(self) -> None:
        # Steps overlap, since a node has an agent for each environment, and each may use all that was granted.
        argv = ["srun", f"--jobid={self._job}", f"--nodelist={self._node.name}", "--nodes=1", "--ntasks=1"]
        argv += ["--overlap", "--whole", "--cpu-bind=none", "--mpi=none", "--mem=0"]
        argv += [f"--gres=gpu:{self._node.gpus}" if self._node.gpus else "--gres=none"]
        argv += ["--job-name=gpumatrix", "--export=ALL", "--chdir=/", "--quiet"]
        self._start([*argv, *self._command], {**slurm.environment(), **self._variables})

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
        name, self.last_words, self._is_lost = self._node.name, stderr, True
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


class NodeAgents:
    """The agents of one environment, by node. Together they take jobs as a single agent does."""

    def __init__(self, agents: Mapping[str, Agent], explain_loss: Callable[[], Awaitable[str]]) -> None:
        self._agents, self._explain_loss = agents, explain_loss

    @property
    def lost(self) -> str | None:
        return next((agent.lost for agent in self._agents.values() if agent.lost), None)

    async def run(self, job: Job, on_line: Callable[[bytes], None], watch: JobWatcher | None = None) -> None:
        """Runs a launch on all of its nodes, and a step on the first. A job without a placement may use any."""
        nodes = [share["node"] for share in job["placement"]["shares"]] if "placement" in job else list(self._agents)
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
        raise Unavailable(await self._explain_loss())


def explain_lost_agents(job: str, nodes: Sequence[str], loss: str, last_words: str) -> str:
    """Finds out whether a node failed, or Slurm ended the job.

    `loss` is how the first agent went, and `last_words` what srun has printed for any.
    """
    try:
        state = slurm.job_state(job)
        if "TIME LIMIT" in last_words or "TIMEOUT" in state or "TimeLimit" in state:
            return f"Slurm job {job} reached its time limit; ask for more with --time, or run fewer sessions at once"
        if "PREEMPT" in last_words or "PREEMPTED" in state:
            return f"Slurm job {job} was preempted; run again"
        if state.startswith("RUNNING"):
            return loss
        # One that is back in service by now shows only in srun's words, or in the job's state.
        failed = sorted({*slurm.failed_nodes(nodes), *re.findall(r"Node failure on (\S+)", last_words)})
        if failed or "NODE_FAIL" in state or "NodeDown" in state:
            which = f"node {listed(failed)}" if failed else "a node"
            return f"{which} failed, and Slurm ended job {job}; see `sinfo -R`, and run again"
    except Unavailable:  # whatever cut off the nodes may have cut off Slurm too
        return loss
    return f"Slurm job {job} was cancelled during the run; run again"
