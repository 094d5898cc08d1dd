"""Keeps count of the memory of the GPUs that several launches of one run use at once."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(eq=False)
class GpuShare:
    """What a launch needs in order to run beside others on its GPUs, and whom it has met there."""

    label: str
    memory: int  # MiB on each GPU
    load: float  # the fraction of the host's cores
    joined: set[str] = field(default_factory=set)  # the GPUs that another launch had before it
    neighbours: set[str] = field(default_factory=set)  # their labels


class SharedGpus:
    def __init__(self) -> None:
        self._memory: dict[str, int] = {}  # by GPU: the MiB that were free before its first share
        self._shares: dict[str, list[GpuShare]] = defaultdict(list)

    def offer(self, gpu: str, free_memory: int) -> None:
        """Lets others join the share that has this GPU."""
        self._memory[gpu] = free_memory

    def with_room_for(self, share: GpuShare, gpus: Iterable[str]) -> list[str]:
        """Returns those of the GPUs on offer that have enough memory left, the emptiest first."""
        left = {gpu: self._memory[gpu] - self._taken(gpu) for gpu in gpus if gpu in self._memory}
        return sorted((gpu for gpu in left if left[gpu] >= share.memory), key=lambda gpu: -left[gpu])

    def add(self, share: GpuShare, gpu: str) -> None:
        for other in self._shares[gpu]:
            share.joined.add(gpu)
            share.neighbours.add(other.label)
            other.neighbours.add(share.label)
        self._shares[gpu].append(share)

    def remove(self, share: GpuShare, gpu: str) -> None:
        self._shares[gpu].remove(share)
        if not self._shares[gpu]:
            self._memory.pop(gpu, None)

    def is_in_use(self, gpu: str) -> bool:
        return bool(self._shares[gpu])

    def _taken(self, gpu: str) -> int:
        return sum(share.memory for share in self._shares[gpu])
