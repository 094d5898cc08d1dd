"""The facts about this machine that planning needs."""

import os
from dataclasses import dataclass
from pathlib import Path

from gpumatrix.machine.gpus import Inventory, discover
from gpumatrix.supervisor import cgroups

DEVICES = Path("/dev")
_ADAPTERS = ("infiniband/uverbs*", "hfi1_[0-9]*", "cxi[0-9]*")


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
    cores, memory = min(cores, cgroups.core_limit() or cores), min(memory, cgroups.memory_limit() or memory)
    return Host(cores, memory, min(memory, meminfo.get("MemAvailable", memory)), discover())


def fabric_devices() -> list[Path]:
    """Lists this host's RDMA devices: of InfiniBand, RoCE, EFA, Omni-Path or Slingshot."""
    if not (adapters := [node for pattern in _ADAPTERS for node in sorted(DEVICES.glob(pattern))]):
        return []
    return [*adapters, *DEVICES.glob("infiniband/rdma_cm")]
