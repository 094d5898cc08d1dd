"""Joins the options that a run needs of salloc with the user's own."""

import os
import re
from collections.abc import Mapping, Sequence

from gpumatrix.cluster.slurm import option

_GPU_OPTIONS = ("--gpus", "-G", "SALLOC_GPUS")
# Ours is left out where the user gives one of these, or sets such a variable.
_REPLACED_BY = {
    "--nodes": ("--nodes", "-N"),
    "--ntasks-per-node": ("--ntasks", "-n"),
    "--cpus-per-task": ("--cpus-per-", "-c", "--ntasks", "-n", "SALLOC_CPUS_PER_GPU"),
    "--gres": ("--gres=", "SALLOC_GRES=", *_GPU_OPTIONS),
    "--exclusive": ("--exclusive", "--oversubscribe", "-s", "SALLOC_EXCLUSIVE"),
    "--mem": ("--mem=", "--mem-per-", "SALLOC_MEM_PER_"),
    "--time": ("--time=", "-t", "SALLOC_TIMELIMIT"),
    "--no-kill": ("--no-kill", "-k", "SALLOC_NO_KILL"),
    "--job-name": ("--job-name", "-J"),
}


def with_own(needs: Mapping[str, object], own: Sequence[str]) -> list[str]:
    """The user's options come last, and count. A need that is True is a flag, and a false one is left out."""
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
            ours.append(name if value is True else f"{name}={value}")
    return [*ours, *own]
