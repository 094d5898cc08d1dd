"""Works out which nodes a run needs, and what to ask salloc for."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpumatrix.cluster.available import HOPED_GPUS, AvailableNodes, Node
from gpumatrix.cluster.salloc_words import with_own
from gpumatrix.manifest.tables import Manifest
from gpumatrix.matrix import Session
from gpumatrix.plan.options import Options
from gpumatrix.plan.placement import Plan
from gpumatrix.plan.work import gpus_needed, prepare_steps

SPARE_MINUTES = 5
PROCESS_MEMORY = 4096  # MiB, which a rank of torch can take with CUDA's libraries
MOST_OF_MEMORY = 0.9  # of a node's; a site may keep the rest for the system


class Request(NamedTuple):
    """The options for salloc."""

    options: list[str]
    with_less_memory: list[str] | None = None  # for a site whose limit is below our guess


def wants_gpus(manifest: Manifest, sessions: Sequence[Session], options: Options) -> bool:
    launches = (launch for session in sessions for launch in session.unwaived)
    return options.device != "cpu" and any(gpus_needed(manifest, launch) for launch in launches)


def request_for(manifest: Manifest, plans: Sequence[Plan], options: Options, available: AvailableNodes) -> Request:
    """Asks for the least allocation in which every launch fits, one after another."""
    launches = [launch for plan in plans for launch in plan.launches]
    nodes, processes = max(each.nodes for each in launches), max(each.processes_per_node for each in launches)
    on_gpus = [launch for plan in plans if plan.device == "gpu" for launch in plan.launches]
    wanted_gpus = max((gpus_needed(manifest, launch) for launch in on_gpus), default=0)
    gpus = min(wanted_gpus, _nth_largest([node.gpus for node in available.nodes], nodes) or wanted_gpus)
    fitting = [node for node in available.nodes if node.gpus >= gpus]
    takes_whole_nodes = bool(gpus) and not available.lists_gpus  # nothing else keeps other jobs off its GPUs
    memory = min((_memory_on(node, processes, gpus, takes_whole_nodes) for node in fitting), default=0)
    declared_memory = max(launch.host_memory for launch in launches)
    needs = {
        "--nodes": nodes,
        "--ntasks-per-node": 1,
        "--cpus-per-task": min(processes, _nth_largest([node.cores for node in fitting], nodes) or 1),
        "--gres": gpus and available.lists_gpus and f"gpu:{gpus}",
        "--exclusive": takes_whole_nodes,
        "--mem": max(memory, declared_memory),
        "--time": min(_minutes(manifest, plans, options), available.most_minutes or math.inf),
        "--no-kill": True,  # so that the job outlives one of its nodes
    }
    return Request(
        with_own(needs, options.slurm_args), with_own(needs | {"--mem": declared_memory}, options.slurm_args)
    )


def _memory_on(node: Node, processes: int, gpus: int, is_whole: bool) -> int:
    """A site's default suits small programs. This is enough for torch, and at least the GPUs' share of the node."""
    for_processes, most = processes * PROCESS_MEMORY, node.memory * MOST_OF_MEMORY
    if not node.memory:
        return for_processes
    share = 1 if is_whole else gpus / node.gpus if 0 < node.gpus < HOPED_GPUS else 0
    return int(min(most, max(for_processes, most * share)))


def _nth_largest(values: list[int], n: int) -> int:
    return sorted(values, reverse=True)[n - 1] if n <= len(values) else 0


def _minutes(manifest: Manifest, plans: Sequence[Plan], options: Options) -> int:
    """Allows enough time for every timeout to pass."""
    seconds = 0.0
    for plan in plans:
        seconds += sum(launch.timeout * len(options.seeds(launch.narrowing.seeds)) for launch in plan.launches)
        steps = [manifest.prepare[name] for name in prepare_steps(manifest, plan.launches)]
        if plan.device == "gpu":
            seconds += sum(step.timeout * len(step.run) * options.timeout_scale for step in steps if step.gpus)
    return math.ceil(seconds / 60) + SPARE_MINUTES
