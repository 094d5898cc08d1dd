"""Gets a launch healthy GPUs from the scheduler."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import NamedTuple

from gpumatrix.errors import Unavailable
from gpumatrix.execution.context import Context
from gpumatrix.execution.gpu_use import shares_gpus, usable
from gpumatrix.machine.gpus import Gpu
from gpumatrix.machine.health import health
from gpumatrix.machine.scheduler import Demand
from gpumatrix.matrix import Launch
from gpumatrix.plan import Plan
from gpumatrix.runtime.agent import in_thread
from gpumatrix.store.locks import Lock

HEADROOM = 10  # a launch that needs a tenth of its timeout may get
OVERLOAD = 3  # a third of the cores that it could use


class TooFewHealthy(Unavailable):
    pass


class Holding(NamedTuple):
    devices: list[str]  # UUIDs, or the names of slots
    gpus: list[Gpu]


class _Complaint(NamedTuple):
    text: str
    is_fault: bool  # otherwise it may pass


class Claims:
    def __init__(self, context: Context, plan: Plan, launch: Launch, seconds: float | None) -> None:
        """`seconds` is what the launch took when it last passed."""
        self._context, self._launch, self._seconds = context, launch, seconds
        self._label = f"{plan.session.name}/{launch.name}"
        self._candidates = usable(plan, launch)
        self._least = 1 if context.project.manifest.project.share_gpus else launch.gpus
        self.notes: list[str] = []  # on the GPUs that were passed over

    def demand(self, sets: int = 1) -> Demand:
        """Of one among so many sets of ranks."""
        launch, cores, known = self._launch, self._context.host.cores, self._seconds
        gpus = min(launch.gpus, len(self._candidates)) if self._candidates else launch.gpus
        load = min(launch.processes, cores) / cores
        if self._candidates and gpus >= launch.processes:
            load = 0  # its work is on GPUs of its own
        elif known is not None and known * HEADROOM < launch.timeout:
            load /= OVERLOAD
        size = (launch.timeout if known is None else known) * max(gpus, 1)
        whole = Demand(self._label, size, gpus, self._candidates, load, launch.host_memory, known or 0)
        if launch.exclusive:  # with every GPU, so that other runs stay off them too
            return replace(whole, gpus=len(self._candidates) or gpus, exclusive=True)
        return whole if sets == 1 else replace(whole, size=size / sets, seconds=0)

    def most_sets(self) -> int:
        """That its `split` allows, and this host can run side by side."""
        launch, room = self._launch, self._context.scheduler.most_at_once(self.demand())
        if launch.exclusive:
            return 1
        if isinstance(launch.split, int):
            return min(launch.split, room or launch.split)
        if self._context.scheduler.pool(self.demand()):
            return room or 1
        by_cores = max(1, self._context.host.cores // launch.processes)
        return min(by_cores, room or by_cores)

    @asynccontextmanager
    async def hold(self, sets: int = 1) -> AsyncIterator[Holding]:
        """A sick GPU is passed over."""
        while True:
            if self.notes and len(self._candidates) < self._least:
                raise TooFewHealthy("; ".join(self.notes))
            demand = self.demand(sets)
            async with self._context.scheduler.claim(demand) as claimed:
                devices = claimed[: self._launch.gpus]
                held = [gpu for gpu in demand.candidates if gpu.uuid in devices]
                if not (sick := await self._sick(held)):
                    yield Holding(devices, held)
                    return
            self.notes += [f"{gpu.uuid} {complaint}" for gpu, complaint in sick.items() if gpu in self._candidates]
            self._candidates = tuple(gpu for gpu in self._candidates if gpu not in sick)

    async def _sick(self, held: list[Gpu]) -> dict[Gpu, str]:
        if not held or not self._context.gpu_locks:
            return {}
        for gpu in held:  # the ranks of a killed run may still be on their way out
            with Lock(self._context.gpu_locks.busy_file(gpu.uuid)) as busy:
                while not busy.take():
                    await asyncio.sleep(0.05)
        sick = await in_thread(lambda: self._complaints(held))
        if any(not complaint.is_fault for complaint in sick.values()):
            await asyncio.sleep(1)  # and the driver frees a process's memory a moment after its end
            sick = await in_thread(lambda: self._complaints(held))
        return {gpu: complaint.text for gpu, complaint in sick.items()}

    def _complaints(self, held: list[Gpu]) -> dict[Gpu, _Complaint]:
        shared = shares_gpus(self._launch, len(held))
        complaints = {}
        for gpu in held:
            state = health(gpu)
            if text := state.complaint(self._launch.gpu_memory, shared):
                complaints[gpu] = _Complaint(text, is_fault=bool(state.fault))
        return complaints
