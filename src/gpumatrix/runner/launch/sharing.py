"""Decides whether a launch may run beside others on its GPUs, and measures the memory that it needs for that."""

import asyncio
import math
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from textwrap import shorten

from gpumatrix.machine.gpus import Gpu
from gpumatrix.machine.health import LEAST_MEMORY, free_memory
from gpumatrix.machine.sharing import GpuShare
from gpumatrix.matrix import Launch
from gpumatrix.results import Failure, LaunchResult
from gpumatrix.runner.launch.past_results import PastResults
from gpumatrix.runtime.agent import in_thread
from gpumatrix.verdict.blame.reasons import reason_of
from gpumatrix.verdict.blame.remedies import OUT_OF_MEMORY
from gpumatrix.workspace.context import RunContext

SAMPLE_SECONDS = 0.1
MARGIN = 1.25  # on the memory that a launch was seen to use
QUOTED = 100  # characters of an error, in a note
_SHORTAGE = re.compile(
    rf"{OUT_OF_MEMORY}|_ALLOC_FAILED|CUDA error:? 2\b|Address already in use|EADDRINUSE", re.IGNORECASE
)


class GpuSharing:
    """Follows one launch over all its reservations."""

    def __init__(self, context: RunContext, launch: Launch, past: PastResults) -> None:
        self._launch, self._past = launch, past
        is_plain = not (launch.sanitize or launch.wrapper or launch.framework.has_own_parts) and launch.split == 1
        is_once = len(context.options.seeds(launch.narrowing.seeds)) == 1
        is_wanted = context.project.manifest.project.share_gpus and not (launch.own_gpus or launch.exclusive)
        self._applies = is_wanted and is_plain and is_once and not context.cluster
        self._must_be_alone = False
        self._shares: list[GpuShare] = []
        self._peak = self._gpus = 0  # the most MiB on one GPU, and how many GPUs it has held

    @property
    def neighbours(self) -> list[str]:
        return sorted({label for share in self._shares for label in share.neighbours})

    def share(self, label: str, gpus: int, load: float) -> GpuShare | None:
        """Returns what it needs beside others on so many GPUs, or None if it is to have them alone."""
        launch = self._launch
        peak = self._past.peak_memory(gpus) if self._applies and not self._must_be_alone else None
        if not peak or not self._past.can_be_slowed_down:
            return None
        contexts = LEAST_MEMORY * math.ceil(launch.processes_per_node / gpus)
        return GpuShare(label, max(math.ceil(peak * MARGIN), contexts, launch.gpu_memory), load)

    def start_over_alone(self) -> None:
        self._must_be_alone, self._shares, self._peak = True, [], 0

    @asynccontextmanager
    async def following(self, share: GpuShare | None, free_before: Mapping[Gpu, int | None]) -> AsyncIterator[None]:
        """Measures the launch's memory during the block, for as long as it is alone."""
        self._shares += [share] if share else []
        known = {gpu: free for gpu, free in free_before.items() if free is not None}
        if not self._applies or not known:
            yield
            return
        self._gpus = len(free_before)
        sampling = asyncio.create_task(self._sample(known))
        try:
            yield
        finally:
            sampling.cancel()

    async def _sample(self, free_before: Mapping[Gpu, int]) -> None:
        while not self.neighbours:
            free = await in_thread(lambda: {gpu: free_memory(gpu) for gpu in free_before})
            self._peak = max(self._peak, 1, *(free_before[gpu] - now for gpu, now in free.items() if now is not None))
            await asyncio.sleep(SAMPLE_SECONDS)

    def remember(self, result: LaunchResult, is_whole: bool) -> None:
        """A launch that has failed beside others is measured again, alone. One that looks at free memory stays so."""
        has_passed = result.status == "passed"
        if (self.neighbours and not has_passed) or (self._gpus and _skip_for_memory(result)):
            self._past.keep_peak_memory(self._gpus, 0)
        elif self._peak and not self.neighbours and has_passed and is_whole:
            self._past.keep_peak_memory(self._gpus, self._peak)


def first_shortage(result: LaunchResult) -> str | None:
    """Returns the line about a shortage with which the launch's failures began, on any rank.

    A failure that came before it is the launch's own, and no second run may hide it. Those that a retry has made good
    are looked at only if there are no others.
    """
    if not (failures := result.failures or result.retried):
        return _skip_for_memory(result)
    places = {case.name: place for place, case in enumerate(result.cases)}
    flaky = {case.name for case in result.cases if case.flaky}  # --fail-flaky puts their failures last
    first = min(
        (failures[0], *(each for each in result.failures if each.test in flaky)),
        key=lambda each: (each.attempt or 0, places.get(each.test or "", len(places))),
    )
    first_by_rank: dict[object, Failure] = {}
    for failure in failures:
        if (failure.test, failure.attempt) == (first.test, first.attempt):
            first_by_rank.setdefault((failure.group, failure.rank), failure)
    return next(filter(None, map(_shortage_in, first_by_rank.values())), None)


def _skip_for_memory(result: LaunchResult) -> str | None:
    reasons = (case.message or "" for case in result.cases if case.outcome == "skipped")
    return next((reason.splitlines()[0] for reason in reasons if "memory" in reason.lower()), None)


def _shortage_in(failure: Failure) -> str | None:
    """Returns the line that shows a lack of memory, or of a port, which another launch may have taken."""
    return next(
        (shorten(line, QUOTED, placeholder=" ...") for line in reason_of(failure) if _SHORTAGE.search(line)), None
    )
