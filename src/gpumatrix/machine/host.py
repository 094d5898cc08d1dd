"""The facts about this machine that planning needs."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpumatrix.machine.gpus import Inventory, discover


@dataclass(frozen=True)
class Host:
    """A machine's cores, memory and GPUs. A cluster has the figures of its smallest node, and the GPUs of all."""

    cores: int
    memory: int  # MiB
    free_memory: int
    inventory: Inventory
    nodes: tuple[str, ...] = ()  # empty unless this is a cluster

    @property
    def title(self) -> str:
        return "this cluster" if self.nodes else "this host"

    def describe(self, kernel: str) -> dict[str, str]:
        """Returns the entries for a record's `machine`."""
        memory = f"{round(self.memory / 1024)} GiB"
        return {"cores": str(self.cores), "memory": memory, "kernel": kernel, "driver": self.inventory.driver or "none"}


def inspect_host() -> Host:
    """Measures this host within the limits of our cgroup, since many runners are containers."""
    meminfo = {
        line.split(":")[0]: int(line.split()[1]) >> 10 for line in Path("/proc/meminfo").read_text().splitlines()
    }
    cores, memory = len(os.sched_getaffinity(0)), meminfo["MemTotal"]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            memory = min(memory, int(Path("/sys/fs/cgroup", name).read_text()) >> 20)
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(1, quota // period))
    return Host(cores, memory, min(memory, meminfo.get("MemAvailable", memory)), discover())


def has_fabric() -> bool:
    """Says whether this host has RDMA devices."""
    return any(Path("/dev/infiniband").glob("uverbs*"))
