"""Asks Slurm for nodes, and gives them back."""

import asyncio
import os
import re
import shlex
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from gpumatrix.cluster import slurm
from gpumatrix.errors import GpumatrixError, Unavailable, UsageError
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
