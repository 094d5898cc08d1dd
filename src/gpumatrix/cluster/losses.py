"""Finds out why a node's agent was lost, and whether the job goes on without it."""

import re
from typing import NamedTuple

from gpumatrix.cluster.slurm import Slurm
from gpumatrix.errors import Unavailable, listed

_FOR_MEMORY = re.compile(r"Out Of Memory|oom[-_]kill event|[Ee]xceeded (\w+ )*memory limit")


class NodeLost(Unavailable):
    """A launch cannot go on, or cannot start, for want of a node."""


class Loss(NamedTuple):
    reason: str
    ends_job: bool


def explain_loss(slurm: Slurm, job: str, nodes: list[str], node: str, loss: str, last_words: str) -> Loss:
    """`loss` is how the agent of `node` went, and `last_words` what srun has printed for any of the job's `nodes`."""
    try:
        status = slurm.status(job)
        # One that is back in service by now shows only in srun's words, or in the job's state.
        failed = sorted({*slurm.failed_nodes(), *re.findall(r"Node failure on (\S+)", last_words)} & set(nodes))
    except Unavailable:  # whatever cut off the node may have cut off Slurm too
        return Loss(loss, False)
    is_over = status.state not in ("RUNNING", "SUSPENDED")
    if "TIME LIMIT" in last_words or status.state == "TIMEOUT" or status.reason == "TimeLimit":
        return Loss(f"Slurm job {job} reached its time limit; ask for more with --time, or run fewer sessions", True)
    if "PREEMPT" in last_words or status.is_preempted:
        return Loss(f"Slurm job {job} was preempted; run again", True)
    if _FOR_MEMORY.search(last_words) or status.state == "OUT_OF_MEMORY":
        remedy = "declare the launches' `host-memory`, or ask for more with --mem"
        return Loss(f"Slurm killed job {job} on node {node} for using too much memory; {remedy}", is_over)
    if not is_over:
        return Loss(f"node {node} failed; see `sinfo -R`, and run again" if node in failed else loss, False)
    if failed or status.state == "NODE_FAIL" or status.reason == "NodeDown":
        which = f"node {listed(failed)}" if failed else "a node"
        return Loss(f"{which} failed, and Slurm ended job {job}; see `sinfo -R`, and run again", True)
    return Loss(f"Slurm job {job} was cancelled during the run; run again", True)
