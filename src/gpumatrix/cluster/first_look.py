"""Finds the nodes to plan for. Where Slurm lists no GPUs, that may take a look at a node."""

import asyncio
from collections.abc import Sequence
from contextlib import nullcontext

from gpumatrix.cluster import survey
from gpumatrix.cluster.agents import agent_on, agent_variables
from gpumatrix.cluster.allocation import allocated
from gpumatrix.cluster.available import AvailableNodes, Node, available_nodes
from gpumatrix.cluster.request import Request, wants_gpus
from gpumatrix.cluster.salloc_words import with_own
from gpumatrix.machine.gpus import Inventory
from gpumatrix.manifest.tables import Manifest
from gpumatrix.matrix import Session
from gpumatrix.plan.options import Options
from gpumatrix.progress import Noted, RunEventHandler
from gpumatrix.runtime.local import agent_command

LOOK_MINUTES = 2


def nodes_to_plan_for(
    manifest: Manifest, sessions: Sequence[Session], options: Options, listener: RunEventHandler
) -> AvailableNodes:
    """A project that can run on the CPU needs another environment there, so its run cannot just hope for GPUs."""
    is_wanted = wants_gpus(manifest, sessions, options)
    available = available_nodes(options.slurm_args, is_wanted)
    if available.lists_gpus or not (is_wanted and manifest.project.cpu and options.device == "auto"):
        return available
    if not available.job:
        listener(Noted("Slurm lists no GPUs, so a short job looks for them; --device gpu or --device cpu saves that"))
    has_gpus = asyncio.run(_has_gpus(available, options.slurm_args, listener))
    return available if has_gpus else available.without_gpus()


async def _has_gpus(available: AvailableNodes, arguments: Sequence[str], listener: RunEventHandler) -> bool:
    """A driver that is installed and broken counts, so that the run does not pass it over."""
    request = Request([*with_own({}, arguments), f"--time={LOOK_MINUTES}"])
    async with nullcontext(available) if available.job else allocated(available.slurm, request, listener) as granted:
        inventories = await asyncio.gather(*(_look(granted, node) for node in granted.nodes))
    return any(each.gpus or each.lost for each in inventories)


async def _look(granted: AvailableNodes, node: Node) -> Inventory:
    async with agent_on(granted, node, agent_command(), agent_variables()) as agent:
        return (await survey.inspect_node(agent, node, granted.lists_gpus)).host.inventory
