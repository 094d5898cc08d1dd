"""Works out what to ask Slurm for."""

import math
import os
import re
from collections.abc import Mapping, Sequence

from gpumatrix.cluster.slurm import AvailableNodes, option
from gpumatrix.manifest.tables import Manifest
from gpumatrix.plan import Options, Plan, gpus_needed, prepare_steps

SPARE_MINUTES = 5
_GPU_OPTIONS = ("--gpus", "-G", "SALLOC_GPUS")

# Ours is left out where the user gives one of these, or sets such a variable.
_REPLACED_BY = {
    "--nodes": ("--nodes", "-N"),
    "--ntasks-per-node": ("--ntasks", "-n"),
    "--cpus-per-task": ("--cpus-per-", "-c", "--ntasks", "-n", "SALLOC_CPUS_PER_GPU"),
    "--gres": ("--gres=", "SALLOC_GRES=", *_GPU_OPTIONS),
    "--mem": ("--mem=", "--mem-per-", "SALLOC_MEM_PER_"),
    "--time": ("--time=", "-t", "SALLOC_TIMELIMIT"),
    "--job-name": ("--job-name", "-J"),
}


def salloc_options(manifest: Manifest, plans: Sequence[Plan], options: Options, available: AvailableNodes) -> list[str]:
    """Asks for the least allocation in which every launch fits, one after another."""
    launches = [launch for plan in plans for launch in plan.launches]
    nodes = max(launch.nodes for launch in launches)
    on_gpus = [launch for plan in plans if plan.device == "gpu" for launch in plan.launches]
    wanted_gpus = max((gpus_needed(manifest, launch) for launch in on_gpus), default=0)
    gpus = min(wanted_gpus, _nth_largest([node.gpus for node in available.nodes], nodes) or wanted_gpus)
    cores = _nth_largest([node.cores for node in available.nodes if node.gpus >= gpus], nodes) or 1
    needs = {
        "--nodes": nodes,
        "--ntasks-per-node": 1,
        "--cpus-per-task": min(cores, max(launch.processes_per_node for launch in launches)),
        "--gres": gpus and f"gpu:{gpus}",
        "--mem": max(launch.host_memory for launch in launches),
        "--time": min(_minutes(manifest, plans, options), available.most_minutes or math.inf),
    }
    return with_own(needs, options.slurm_args)


def with_own(needs: Mapping[str, object], own: Sequence[str]) -> list[str]:
    """Joins our options with the user's own, which come last and count."""
    given = [f"{word}=" for word in (*own, *(name for name in os.environ if name.startswith("SALLOC_")))]
    resources = option(own, "--gres") or os.environ.get("SALLOC_GRES", "")
    says_gpus = re.search(r"\b(gpu|shard|mps|none)\b", resources) or any(
        word.startswith(_GPU_OPTIONS) for word in given
    )
    if resources and needs.get("--gres") and not says_gpus:  # such as a local disk, which is wanted beside the GPUs
        own = [*own, f"--gres={resources},{needs['--gres']}"]
    ours = []
    for name, value in {**needs, "--job-name": "gpumatrix"}.items():
        if value and not any(word.startswith(_REPLACED_BY[name]) for word in given):
            ours.append(f"{name}={value}")
    return [*ours, *own]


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
