"""The host's GPUs, by UUID, and their health. All of it comes from NVML."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")
_SILENT = "does not answer"
LEAST_MEMORY = 512  # MiB: less than this does not hold a CUDA context


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    sm: str
    memory: int  # MiB

    def runs(self, sm: str | None) -> bool:
        """Code for one SM runs on later ones of the same major version; with an `a` suffix, on that one alone."""
        if sm is None:
            return True
        number = int(sm.rstrip("af"))
        return number == int(self.sm) or (not sm.endswith("a") and number < int(self.sm) < number // 10 * 10 + 10)

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.sm}, {self.memory} MiB)"


@dataclass(frozen=True)
class Inventory:
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    cuda: int = 0  # the newest major version that the driver runs
    problems: tuple[str, ...] = ()  # why some GPU is missing from the list
    lost: bool = False  # some GPU does not answer


def discover() -> Inventory:
    """The GPUs that the caller may use."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and not visible.strip():
        return Inventory(problems=("CUDA_VISIBLE_DEVICES is empty",))
    import pynvml

    try:
        pynvml.nvmlInit()
        driver, cuda = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion() // 1000
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return Inventory(problems=(f"no NVIDIA driver answers: {error}",))
    found: list[Gpu | str] = []
    for index in range(count):  # NVML counts in PCI order, as CUDA does with CUDA_DEVICE_ORDER=PCI_BUS_ID
        try:
            found.append(_describe(pynvml.nvmlDeviceGetHandleByIndex(index)))
        except pynvml.NVMLError as error:
            found.append(f"GPU {index} {_SILENT}: {error}")
    if visible is not None:
        found = _visible(found, visible)
    gpus = tuple(dict.fromkeys(each for each in found if isinstance(each, Gpu)))
    problems = tuple(each for each in found if isinstance(each, str))
    return Inventory(gpus, driver, cuda, problems, lost=any(_SILENT in each for each in problems))


def _describe(handle: Any, parent: Any = None) -> Gpu:
    import pynvml

    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(parent or handle)
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total >> 20
    return Gpu(pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), f"{major}{minor}", memory)


def _visible(found: Sequence[Gpu | str], variable: str) -> list[Gpu | str]:
    """Like CUDA, stops at the first entry that names no device."""
    import pynvml

    chosen: list[Gpu | str] = []
    for entry in (each.strip() for each in variable.split(",") if each.strip()):
        matches: list[Gpu | str] = [each for each in found if isinstance(each, Gpu) and each.uuid.startswith(entry)]
        if re.fullmatch(r"[0-9]+", entry):
            matches = list(found[int(entry) : int(entry) + 1])
        elif entry.startswith("MIG-"):
            with suppress(pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetHandleByUUID(entry)
                matches = [_describe(handle, pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle))]
        if len(matches) != 1:
            return [*chosen, f"CUDA_VISIBLE_DEVICES holds {entry!r}, which names no single GPU"]
        chosen += matches
    return chosen


@dataclass(frozen=True)
class Health:
    fault: str | None = None  # lost, or an uncorrected ECC error
    free: int = 0  # MiB
    strangers: str = ""  # who holds the rest

    def complaint(self, needed: int) -> str | None:
        if self.fault or self.free >= max(needed, LEAST_MEMORY) or not self.strangers:
            return self.fault
        return f"has {self.free} MiB free of the {max(needed, LEAST_MEMORY)} needed: {self.strangers}"


def health(gpu: Gpu) -> Health:
    """Ask only while holding the GPU's lock with no launch on it: any process on it is then a stranger's."""
    import pynvml

    def optional(query: Callable[..., T], *arguments: Any) -> T | None:
        try:
            return query(*arguments)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
                raise
            return None

    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        uncorrected = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
        errors = optional(pynvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected)
        processes = optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    except pynvml.NVMLError as error:
        return Health(f"is lost ({error}); reset it or reboot the host")
    if errors:
        return Health(f"has {errors} uncorrected ECC error{'s' * (errors > 1)}; reset it or take it out of service")
    held = ", ".join(f"process {each.pid} holds {(each.usedGpuMemory or 0) >> 20} MiB" for each in processes)
    used = (memory.total - memory.free) >> 20
    # In a container NVML does not list the processes of others. The driver itself keeps well under 2 GiB.
    return Health(None, memory.free >> 20, held or (f"other processes hold {used} MiB" if used > 2048 else ""))
