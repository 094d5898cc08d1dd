"""Works out which nodes to ask Slurm for, asks for them, and gives them back."""

import asyncio
import math
import os
import re
import shlex
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

from gpumatrix.cluster import slurm
from gpumatrix.errors import GpumatrixError, Unavailable, UsageError
from gpumatrix.manifest.tables import Manifest
from gpumatrix.plan.options import Options
from gpumatrix.plan.placement import Plan
from gpumatrix.plan.work import gpus_needed, prepare_steps
from gpumatrix.progress import Activity, Noted, RunEventHandler, activity
from gpumatrix.runtime.agent import Agent, in_thread
from gpumatrix.runtime.local import LocalChannel
from gpumatrix.runtime.plain_job import run_for_output

QUEUE_LOOK_SECONDS = 15
_HOLDING = 'echo "gpumatrix holds $SLURM_JOB_ID"; exec sleep infinity'
_MISSPELT = re.compile(r"unrecognized option|invalid option|requires an argument|is ambiguous|[Ii]nvalid (--|numeric)")


@asynccontextmanager
async def allocated(options: Sequence[str], listener: RunEventHandler) -> AsyncIterator[slurm.AvailableNodes]:
    """Holds an allocation until the block ends.

    salloc runs under an agent, which outlives even a run that is killed, ends salloc, and so gives the nodes back.
    """
    salloc = _Salloc(options)
    listener(Noted(f"asking Slurm: salloc {shlex.join(options)}"))
    async with Agent(LocalChannel(slurm.environment())).connected() as agent:
        running = asyncio.create_task(salloc.hold(agent))
        try:
            with activity(listener, "allocation", announce=False) as waiting:
                job = await salloc.granted(running, waiting, listener)
                available = await in_thread(slurm.allocation, job)
                waiting.finish(f"job {job}, on {', '.join(node.name for node in available.nodes)}")
            yield available
        finally:
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)
            if ours := salloc.job:  # a salloc that had to be killed has given nothing back
                await in_thread(slurm.cancel, ours)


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


class _Salloc:
    def __init__(self, options: Sequence[str]) -> None:
        self._options = options
        self._output = ""
        self._has_news = asyncio.Event()

    @property
    def job(self) -> str | None:
        found = re.search(r"(?:(?:Pending|Granted) job allocation|^gpumatrix holds) (\d+)$", self._output, re.MULTILINE)
        return found[1] if found else None

    async def hold(self, agent: Agent) -> None:
        def on_output(text: str) -> None:
            self._output += text
            self._has_news.set()

        argv = ["salloc", *self._options, "/bin/sh", "-c", _HOLDING]
        try:
            await run_for_output(agent, argv, 1e9, on_output, os.getcwd())
        finally:
            self._has_news.set()

    async def granted(self, running: asyncio.Task[None], waiting: Activity, listener: RunEventHandler) -> str:
        """Waits until the nodes are granted, and returns the job's id."""
        while not (held := re.search(r"^gpumatrix holds (\d+)$", self._output, re.MULTILINE)):
            if running.done():
                raise self._refusal()
            self._has_news.clear()
            if (pending := self.job) and "Granted job" not in self._output:
                with suppress(Unavailable):  # a busy Slurm may answer the next time
                    why = await in_thread(slurm.why_waiting, pending)
                    listener(Noted(f"allocation: job {pending} waits in the queue", once=True))
                    waiting.show(f"job {pending} waits in the queue: {why}")
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), QUEUE_LOOK_SECONDS)
        return held[1]

    def _refusal(self) -> GpumatrixError:
        lines = [line.removeprefix("salloc: ").removeprefix("error: ") for line in self._output.splitlines()]
        said = "; ".join(lines[-3:]) or "salloc ended without a word"
        if _MISSPELT.search(said):
            return UsageError(f"salloc does not take these options ({said}); correct --slurm-args")
        if "Pending job" in self._output and "has been revoked" in said and "can not be satisfied" not in said:
            return Unavailable(f"the job was cancelled while it waited in Slurm's queue ({said}); run again")
        return Unavailable(f"Slurm granted no nodes ({said}); name a partition, an account or sizes in --slurm-args")


def salloc_options(
    manifest: Manifest, plans: Sequence[Plan], options: Options, available: slurm.AvailableNodes
) -> list[str]:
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
    resources = slurm.option(own, "--gres") or os.environ.get("SALLOC_GRES", "")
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
