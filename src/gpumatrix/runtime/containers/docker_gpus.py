"""The methods by which Docker can give a container its GPUs."""

import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from docker.types import DeviceRequest

from gpumatrix.machine.gpus import Gpu
from gpumatrix.runtime.base import Bind
from gpumatrix.runtime.containers import nvidia

TOOLKIT = "the NVIDIA Container Toolkit"
CDI = "CDI"
DIRECT = nvidia.DIRECT

# What a daemon says, at the container's start, when it has no such method. Any other error is a method that is broken.
_NOT_OFFERED = re.compile(
    r"could not select device driver|unresolvable CDI devices|failed to discover GPU vendor|CDI spec not found"
    r"|Runtime Hook directly"
)


@dataclass(frozen=True)
class GpuAccessMethod:
    name: str | None  # None: the container gets no GPU
    env: Mapping[str, str]
    requests: list[DeviceRequest] | None = None
    devices: list[Path] = field(default_factory=list)
    binds: list[Bind] = field(default_factory=list)


def methods(gpus: Sequence[Gpu], daemon: Mapping[str, Any], library_path: str) -> Iterator[GpuAccessMethod]:
    """Yields the methods to try, best first, for an image with that library path.

    Only trying tells whether a daemon has the Toolkit.
    """
    if not gpus:
        yield GpuAccessMethod(None, nvidia.NO_OTHERS)
        return
    uuids = [gpu.uuid for gpu in gpus]
    by_toolkit = DeviceRequest(device_ids=uuids, capabilities=[["gpu"]])
    # Docker must know of the nodes too, or the next `systemctl daemon-reload` takes them from the container.
    yield GpuAccessMethod(
        TOOLKIT, {"NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}, [by_toolkit], nvidia.device_nodes(gpus)
    )
    if daemon.get("CDISpecDirs"):
        by_cdi = DeviceRequest(driver="cdi", device_ids=[f"nvidia.com/gpu={uuid}" for uuid in uuids])
        yield GpuAccessMethod(CDI, nvidia.NO_OTHERS, [by_cdi])
    access = nvidia.direct_access(gpus)
    env = nvidia.NO_OTHERS | {"LD_LIBRARY_PATH": nvidia.library_path(library_path)}
    yield GpuAccessMethod(DIRECT, env, None, access.devices, access.binds)


def expected_method(gpus: Sequence[Gpu], daemon: Mapping[str, Any]) -> str:
    """Says how containers will get their GPUs, as far as that shows without starting a container."""
    if "nvidia" in daemon.get("Runtimes", {}) or shutil.which("nvidia-container-runtime-hook"):
        return f"containers get GPUs through {TOOLKIT}"
    if any(each["ID"].startswith("nvidia.com/gpu=GPU-") for each in daemon.get("DiscoveredDevices") or []):
        return f"containers get GPUs through {CDI}"
    nvidia.direct_access(gpus)
    return f"has no NVIDIA Container Toolkit; containers get GPUs through {DIRECT}"


def is_not_offered(method: GpuAccessMethod, error: str) -> bool:
    return bool(method.requests and _NOT_OFFERED.search(error))
