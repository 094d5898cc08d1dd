"""Gets a launch healthy GPUs from the scheduler."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import NamedTuple

from gpumatrix.errors import Unavailable
from gpumatrix.machine.gpus import Gpu, on_each
from gpumatrix.machine.scheduler import Demand
from gpumatrix.matrix import Launch
from gpumatrix.plan import Plan
from gpumatrix.runner.launch.gpu_use import shares_gpus, usable
from gpumatrix.runtime.agent import in_thread
from gpumatrix.store.locks import Lock
from gpumatrix.workspace.context import Context

HEADROOM = 10  # a launch that needs a tenth of its timeout may get
OVERLOAD = 3  # a third of the cores that it could use


class TooFewHealthy(Unavailable):
    pass


class Reservation(NamedTuple):
    devices: list[str]  # UUIDs, or the names of slots
    gpus: list[Gpu]
    nodes: tuple[str, ...] = ()  # of a cluster


class _Complaint(NamedTuple):
    text: str
    is_fault: bool  # otherwise it may pass


class Claims:
    def __init__(self, context: Context, plan: Plan, launch: Launch, seconds: float | None) -> None:
        """`seconds` is what the launch took when it last passed."""
        self._context, self._launch, self._seconds = context, launch, seconds
        self._label = f"{plan.session.name}/{launch.name}"
        self._candidates = usable(plan, launch)
        self._least = 1 if context.project.manifest.project.share_gpus else launch.gpus_per_node
        self.notes: list[str] = []  # on the GPUs that were passed over

    def demand(self, sets: int = 1) -> Demand:
        """Of one among so many sets of ranks."""
        launch, cores, known = self._launch, self._context.site.cores, self._seconds
        available = on_each(self._candidates, launch.nodes)
        gpus = min(launch.gpus_per_node, available) if self._candidates else launch.gpus_per_node
        load = min(launch.processes_per_node, cores) / cores
        if self._candidates and gpus >= launch.processes_per_node:
            load = 0  # its work is on GPUs of its own
        elif known is not None and known * HEADROOM < launch.timeout:
            load /= OVERLOAD
        size = (launch.timeout if known is None else known) * max(gpus, 1) * launch.nodes
        whole = Demand(self._label, size, gpus, self._candidates, load, launch.host_memory, known or 0)
        whole = replace(whole, nodes=launch.nodes)
        if launch.exclusive:  # with every GPU, so that other runs stay off them too
            return replace(whole, gpus=available or gpus, exclusive=True)
        return whole if sets == 1 else replace(whole, size=size / sets, seconds=0)

    def most_sets(self) -> int:
        """That its `split` allows, and this host can run side by side."""
        launch, room = self._launch, self._context.packer.most_at_once(self.demand())
        if launch.exclusive:
            return 1
        if isinstance(launch.split, int):
            return min(launch.split, room or launch.split)
        if self._context.packer.pool(self.demand()):
            return room or 1
        site = self._context.site
        by_cores = max(1, site.cores // launch.processes_per_node) * (len(site.nodes) or 1) // launch.nodes
        return min(by_cores, room or by_cores)

    @asynccontextmanager
    async def hold(self, sets: int = 1) -> AsyncIterator[Reservation]:
        """A sick GPU is passed over."""
        while True:
            if self.notes and on_each(self._candidates, self._launch.nodes) < self._least:
                raise TooFewHealthy("; ".join(self.notes))
            demand = self.demand(sets)
            async with self._context.packer.shares(demand) as shares:
                devices = [device for share in shares for device in share.devices[: self._launch.gpus_per_node]]
                held = [gpu for gpu in demand.candidates if gpu.label in devices]
                if not (sick := await self._sick(held)):
                    yield Reservation(devices, held, tuple(share.node for share in shares if share.node))
                    return
            self.notes += [f"{gpu.label} {complaint}" for gpu, complaint in sick.items() if gpu in self._candidates]
            self._candidates = tuple(gpu for gpu in self._candidates if gpu not in sick)

    async def _sick(self, held: list[Gpu]) -> dict[Gpu, str]:
        if not held:
            return {}
        if locks := self._context.gpu_locks:
            for gpu in held:  # the ranks of a killed run may still be on their way out
                with Lock(locks.busy_file(gpu.uuid)) as busy:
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
        for gpu, state in self._context.health(held).items():
            if text := state.complaint(self._launch.gpu_memory, shared):
                complaints[gpu] = _Complaint(text, is_fault=bool(state.fault))
        return complaints
