"""Gives launches their nodes and GPUs: the largest first, and whatever else fits beside it.

A host is a cluster of one node. Only there can other runs want the same GPUs, so only there are they locked.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from gpumatrix.machine.gpus import LOCAL_NODE, Gpu, on_node
from gpumatrix.machine.locks import GpuLocks
from gpumatrix.machine.sharing import GpuShare, SharedGpus
from gpumatrix.store.locks import whoami

POLL_SECONDS = 0.05  # only while another run is in the way: our own launches wake us
_FULL = 1.001  # the load of all cores, with room for rounding


@dataclass(frozen=True)
class ResourceRequest:
    """What a launch or a step needs in order to start. `gpus`, `load` and `memory` count for each of its nodes."""

    label: str
    size: float  # seconds x GPUs; the largest request is served first
    gpus: int = 0
    candidates: tuple[Gpu, ...] = ()  # the GPUs that would do; empty on the CPU, where `gpus` counts slots
    load: float = 0  # the fraction of a node's cores
    memory: int = 0  # MiB of a node's main memory
    seconds: float = 0  # the expected duration; 0 where that is not known
    exclusive: bool = False  # nothing else of this run may go on beside it
    nodes: int = 1
    only_on: str | None = None  # the one node that will do
    share: GpuShare | None = None  # where too few GPUs are idle, it may join others that have one


class NodeGrant(NamedTuple):
    """What a request has got of one node."""

    node: str
    devices: list[str]  # the labels of GPUs or slots


@dataclass(frozen=True)
class Limits:
    memory: int  # MiB on each node
    jobs: int | None = None  # on all nodes together
    slots: int | None = None  # on each node; they stand in for GPUs on the CPU, and are then the only limit

    def run_has_room(self, request: ResourceRequest, running: Collection[ResourceRequest]) -> bool:
        if self.jobs and len(running) >= self.jobs:
            return False
        return not any(request.exclusive or other.exclusive for other in running)

    def node_has_room(self, request: ResourceRequest, running: Collection[ResourceRequest]) -> bool:
        # An idle node takes any request, so that one which is larger than the node runs alone.
        if not running or (self.slots and not request.candidates):
            return True
        if request.load and request.load + sum(other.load for other in running) > _FULL:
            return False
        return not request.memory or request.memory + sum(other.memory for other in running) <= self.memory


@dataclass(eq=False)
class _QueueEntry:
    request: ResourceRequest
    pools: dict[str, list[str]]  # the devices that would do, by node
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    grants: list[NodeGrant] = field(default_factory=list)
    refusal: Exception | None = None


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        locks: GpuLocks | None = None,
        note: Callable[[str], None] = lambda _: None,
        nodes: Sequence[str] = (LOCAL_NODE,),
    ) -> None:
        self._limits, self._locks, self._note = limits, locks, note
        self._waiting: list[_QueueEntry] = []
        self._running: list[ResourceRequest] = []
        self._running_on: dict[str, list[ResourceRequest]] = {node: [] for node in nodes}
        self._busy_until: dict[str, float] = {}  # the expected end of each device's use, by the monotonic clock
        self._other_runs: dict[str, str] = {}  # by GPU: who had it, or was next in line for it, at the last look
        self._shared = SharedGpus()
        self._timer: asyncio.TimerHandle | None = None
        self._last_note = ""
        self._closed: set[str] = set()  # nodes
        self._refusal: Exception | None = None

    @asynccontextmanager
    async def reserve(self, request: ResourceRequest) -> AsyncIterator[list[NodeGrant]]:
        """Waits until the request is met, and holds what it got until the block ends."""
        entry = _QueueEntry(request, self._pools(request))
        self._waiting.append(entry)
        self._dispatch_in(0)
        try:
            await entry.granted.wait()
            if entry.refusal:
                raise entry.refusal
            yield entry.grants
        finally:
            self._withdraw(entry)
            self._dispatch_in(0)

    def close(self, node: str) -> None:
        """Puts nothing more on a node."""
        self._closed.add(node)

    def refuse_unmeetable(self, error: Exception) -> None:
        """From now on, a request that the open nodes can never meet raises this."""
        self._refusal = error
        self._dispatch_in(0)

    def offer(self, gpu: str, free_memory: int) -> None:
        """Lets other shares onto a GPU. Its first holder calls this, once it has found the GPU healthy."""
        self._shared.offer(gpu, free_memory)
        self._dispatch_in(0)

    def pool(self, request: ResourceRequest) -> list[str]:
        """Lists the GPUs or slots from which the request is served."""
        return [device for devices in self._pools(request).values() for device in devices]

    def most_at_once(self, request: ResourceRequest) -> int | None:
        """Counts how many such requests can be met side by side. Returns None where only the cores limit them."""
        bounds = [self._limits.jobs]
        if pools := self._pools(request):
            places = sum(len(devices) // self._devices_needed(request) for devices in pools.values())
            bounds.append(max(1, places // request.nodes))
        if request.memory:
            on_each_node = max(1, self._limits.memory // request.memory)
            bounds.append(on_each_node * len(self._running_on) // request.nodes)
        return min(filter(None, bounds), default=None)

    def waits(self, request: ResourceRequest, without: Collection[str]) -> list[float] | None:
        """Guesses, hopefully, the seconds until each further such request is met; None where it needs no device."""
        if not (pools := self._pools(request)):
            return None
        now, needed = time.monotonic(), self._devices_needed(request)
        waits = []
        for devices in pools.values():
            ours = [device for device in devices if device not in without and device not in self._other_runs]
            free_in = sorted(max(0, self._busy_until.get(device, 0) - now) for device in ours)
            waits += free_in[needed - 1 :: needed]
        return sorted(waits)[request.nodes - 1 :: request.nodes]

    def _pools(self, request: ResourceRequest) -> dict[str, list[str]]:
        pools = defaultdict(list)
        for gpu in request.candidates:
            pools[gpu.node].append(gpu.label)
        if request.gpus and not request.candidates and self._limits.slots:
            for node in self._running_on:
                pools[node] = [on_node(node, f"slot-{number}") for number in range(self._limits.slots)]
        return dict(pools)

    def _devices_needed(self, request: ResourceRequest) -> int:
        return request.gpus if request.candidates else min(request.gpus, self._limits.slots or 0)

    def _dispatch_in(self, seconds: float) -> None:
        # Never at once: requests that are made together must be ordered together.
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._dispatch)

    def _dispatch(self) -> None:
        if self._limits.jobs != 1:  # one job at a time keeps the order of the manifest
            self._waiting.sort(key=lambda entry: -entry.request.size)
        locked = self._lock_wanted_gpus()
        blocked: list[ResourceRequest] = []  # only by other runs
        for entry in self._waiting:
            nodes = self._nodes_with_room(entry.request)
            if self._refusal and not self._can_be_met(entry):
                entry.refusal = self._refusal
                entry.granted.set()
            elif grants := self._place(entry, nodes):
                self._grant(entry, grants)
            elif nodes and any(gpu.label in self._other_runs for gpu in entry.request.candidates):
                blocked.append(entry.request)
        self._waiting = [entry for entry in self._waiting if not entry.granted.is_set()]
        if self._locks:
            self._locks.release(locked.difference(self._busy_until))
            self._queue_behind_other_runs(self._locks, blocked)

    def _nodes_with_room(self, request: ResourceRequest) -> list[str]:
        if not self._limits.run_has_room(request, self._running):
            return []
        nodes = self._open_nodes(request)
        return [node for node in nodes if self._limits.node_has_room(request, self._running_on[node])]

    def _open_nodes(self, request: ResourceRequest) -> list[str]:
        return [node for node in self._running_on if request.only_on in (None, node) and node not in self._closed]

    def _can_be_met(self, entry: _QueueEntry) -> bool:
        request, needed = entry.request, self._devices_needed(entry.request)
        return sum(len(entry.pools.get(node, ())) >= needed for node in self._open_nodes(request)) >= request.nodes

    def _place(self, entry: _QueueEntry, nodes: Sequence[str]) -> list[NodeGrant]:
        """Chooses the nodes with the fewest free devices, so that large launches find room; among those the idlest."""
        request, needed = entry.request, self._devices_needed(entry.request)
        free = {node: self._free(entry.pools.get(node, ())) for node in nodes}
        if request.share and LOCAL_NODE in free and len(free[LOCAL_NODE]) < needed:
            joinable = self._joinable(request.share, entry.pools[LOCAL_NODE])
            free[LOCAL_NODE] = [*free[LOCAL_NODE], *joinable][:needed]
        fitting = [node for node in nodes if len(free[node]) >= needed]
        if len(fitting) < request.nodes:
            return []
        best = sorted(fitting, key=lambda node: (len(free[node]), self._load_on(node)))[: request.nodes]
        return [NodeGrant(node, _pick_devices(request, free[node], needed)) for node in fitting if node in best]

    def _free(self, devices: Iterable[str]) -> list[str]:
        return [device for device in devices if device not in self._busy_until and device not in self._other_runs]

    def _joinable(self, share: GpuShare, gpus: Iterable[str]) -> list[str]:
        """With GPUs of their own, launches are too few to crowd the cores. With shared ones they are not."""
        loads = (other.share.load if other.share else other.load for other in self._running)
        if share.load + sum(loads) > _FULL:
            return []
        return self._shared.with_room_for(share, (gpu for gpu in gpus if gpu not in self._other_runs))

    def _load_on(self, node: str) -> float:
        return sum(request.load for request in self._running_on[node])

    def _grant(self, entry: _QueueEntry, grants: list[NodeGrant]) -> None:
        request, entry.grants = entry.request, grants
        entry.granted.set()
        self._running.append(request)
        for node, devices in grants:
            self._running_on[node].append(request)
            for device in devices:
                self._busy_until[device] = max(self._busy_until.get(device, 0), time.monotonic() + request.seconds)
                if request.share:
                    self._shared.add(request.share, device)
            if self._locks and request.candidates:
                self._locks.leave_queue()  # having had a turn, we go to the back of it
                self._locks.sign(devices, whoami(request.label))

    def _withdraw(self, entry: _QueueEntry) -> None:
        if not entry.granted.is_set():
            self._waiting.remove(entry)
        if not entry.grants:
            return
        self._running.remove(entry.request)
        for node, devices in entry.grants:
            self._running_on[node].remove(entry.request)
            for device in devices:
                if entry.request.share:
                    self._shared.remove(entry.request.share, device)
            idle = [device for device in devices if not self._shared.is_in_use(device)]
            for device in idle:
                del self._busy_until[device]
            if self._locks and entry.request.candidates:
                self._locks.release(idle)

    def _lock_wanted_gpus(self) -> set[str]:
        """Locks every GPU that a waiting request could use, and notes which of them other runs have."""
        if not self._locks:
            return set()
        wanted = {
            gpu.label
            for entry in self._waiting
            for gpu in entry.request.candidates
            if gpu.label not in self._busy_until or (entry.request.share and self._shared.is_in_use(gpu.label))
        }
        self._other_runs = self._locks.take(wanted)
        return wanted.difference(self._other_runs)

    def _queue_behind_other_runs(self, locks: GpuLocks, blocked: list[ResourceRequest]) -> None:
        if not blocked:
            locks.leave_queue()
            return
        self._dispatch_in(POLL_SECONDS)
        first = blocked[0]
        locks.join_queue({gpu.label for request in blocked for gpu in request.candidates}, whoami(first.label))
        others = sorted({self._other_runs[gpu.label] for gpu in first.candidates if gpu.label in self._other_runs})
        message = f"{first.label} waits for GPUs, behind {', '.join(others)}"
        if message != self._last_note:
            self._last_note = message
            self._note(message)


def _pick_devices(request: ResourceRequest, free: list[str], count: int) -> list[str]:
    """Prefers GPUs of one model, and the smallest that will do. Slots are all alike."""
    if not request.candidates:
        return free[:count]
    usable = sorted((gpu for gpu in request.candidates if gpu.label in free), key=lambda gpu: (gpu.memory, gpu.name))
    by_model = [list(same) for _, same in groupby(usable, key=lambda gpu: gpu.name)]
    chosen = next((gpus for gpus in by_model if len(gpus) >= count), usable)
    return [gpu.label for gpu in chosen[:count]]
