"""The host's GPUs, by UUID, and their health. All of it comes from NVML."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_SILENT = "does not answer"
LEAST_MEMORY = 512  # MiB: less than this does not hold a CUDA context
EXCLUSIVE = "is in exclusive compute mode"
EXCLUSIVE_REMEDY = "run `nvidia-smi --compute-mode=DEFAULT` as root, or give each rank a GPU of its own"
_MIG_ENABLED, _PROHIBITED, _EXCLUSIVE = 1, 2, 3  # NVML's numbers for the MIG mode and the compute modes
_NOT_SUPPORTED, _NO_PERMISSION = 3, 4  # and for two of its errors


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    sm: str
    memory: int  # MiB; 0 where NVML does not say, as on a GB10, which shares the host's

    @property
    def is_instance(self) -> bool:
        """It is a MIG instance: a part of a GPU."""
        return self.uuid.startswith("MIG-")

    def holds(self, memory: int) -> bool:
        return not self.memory or self.memory >= memory

    def runs(self, sm: str | None) -> bool:
        """Code for one SM runs on later ones of the same major version; with an `a` suffix, on that one alone."""
        if sm is None:
            return True
        number = int(sm.rstrip("af"))
        return number == int(self.sm) or (not sm.endswith("a") and number < int(self.sm) < number // 10 * 10 + 10)

    def __str__(self) -> str:
        size = f", {self.memory} MiB" if self.memory else ""
        return f"{self.name} (sm_{self.sm}{size})"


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
    # NVML counts in PCI order, as CUDA does with CUDA_DEVICE_ORDER=PCI_BUS_ID.
    cards = [_card(index) for index in range(count)]
    found = [each for card in cards for each in card.offers] if visible is None else _visible(cards, visible)
    gpus = tuple(dict.fromkeys(each for each in found if isinstance(each, Gpu)))
    problems = tuple(each for each in found if isinstance(each, str))
    return Inventory(gpus, driver, cuda, problems, lost=any(_SILENT in each for each in problems))


@dataclass(frozen=True)
class _Card:
    uuid: str
    offers: Sequence[Gpu | str]  # itself, or its MIG instances, or why it has nothing


def _card(index: int) -> _Card:
    import pynvml

    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        current_mode, _ = _optional("nvmlDeviceGetMigMode", handle) or (0, 0)
        if current_mode != _MIG_ENABLED:
            return _Card(uuid, [_describe(handle)])
        slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
        handles = [_optional("nvmlDeviceGetMigDeviceHandleByIndex", handle, slot) for slot in slots]
        instances = [_describe(each, handle) for each in handles if each is not None]
    except pynvml.NVMLError as error:
        return _Card("", [f"GPU {index} {_SILENT}: {error}"])
    empty = f"GPU {index} is in MIG mode and has no instance; create one with `nvidia-smi mig`, or turn MIG off"
    return _Card(uuid, instances or [empty])


def _describe(handle: Any, parent: Any = None) -> Gpu:
    import pynvml

    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(parent or handle)
    memory = _memory(handle)
    size = memory.total >> 20 if memory else 0
    return Gpu(pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), f"{major}{minor}", size)


def _memory(handle: Any) -> Any:
    """None where NVML keeps no figure, or shows it only to root. Any other error means a sick GPU."""
    import pynvml

    try:
        return pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value in (_NOT_SUPPORTED, _NO_PERMISSION):
            return None
        raise


def _optional(query: str, *arguments: Any) -> Any:
    """None where this GPU, this user or this NVML has no answer. A lost GPU is still an error."""
    import pynvml

    if not hasattr(pynvml, query):
        return None
    try:
        return getattr(pynvml, query)(*arguments)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        return None


def _visible(cards: Sequence[_Card], variable: str) -> list[Gpu | str]:
    """Like CUDA, stops at the first entry that names no device. A GPU in MIG mode stands for its instances."""
    chosen: list[Gpu | str] = []
    for entry in (each.strip() for each in variable.split(",") if each.strip()):
        if re.fullmatch(r"[0-9]+", entry):
            matches = [card.offers for card in cards[int(entry) : int(entry) + 1]]
        elif entry.startswith("MIG-"):
            matches = [[instance] for instance in _instances_named(entry, cards)]
        else:
            matches = [card.offers for card in cards if card.uuid.startswith(entry)]
        if len(matches) != 1:
            return [*chosen, f"CUDA_VISIBLE_DEVICES holds {entry!r}, which names no single GPU"]
        chosen += matches[0]
    return chosen


def _instances_named(entry: str, cards: Sequence[_Card]) -> list[Gpu]:
    import pynvml

    with suppress(pynvml.NVMLError):  # NVML also knows the older spelling, MIG-GPU-UUID/1/0
        entry = pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByUUID(entry))
    return [each for card in cards for each in card.offers if isinstance(each, Gpu) and each.uuid.startswith(entry)]


def _handles(gpu: Gpu) -> tuple[Any, Any]:
    """Its own, and that of the whole GPU, which answers for its instances."""
    import pynvml

    handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
    return handle, pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle) if gpu.is_instance else handle


@dataclass(frozen=True)
class Address:
    """Where the driver keeps a GPU."""

    minor: int  # of /dev/nvidiaN
    instance: tuple[int, int] | None = None  # the ids of a GPU instance and of its compute instance


def address(gpu: Gpu) -> Address | None:
    """None where GPUs have no device nodes of their own, as under WSL."""
    import pynvml

    try:
        handle, whole = _handles(gpu)
        if (minor := _optional("nvmlDeviceGetMinorNumber", whole)) is None:
            return None
        if not gpu.is_instance:
            return Address(minor)
        ids = pynvml.nvmlDeviceGetGpuInstanceId(handle), pynvml.nvmlDeviceGetComputeInstanceId(handle)
        return Address(minor, ids)
    except pynvml.NVMLError:
        return None


@dataclass(frozen=True)
class Health:
    fault: str | None = None  # lost, an uncorrected ECC error, or closed to all programs
    free: int | None = 0  # MiB; None where NVML does not say
    strangers: str = ""  # who holds the rest
    exclusive: bool = False  # its compute mode
    mps: bool = False  # an MPS daemon runs, through which ranks may share it all the same

    @property
    def takes_one_process(self) -> bool:
        return self.exclusive and not self.mps

    def complaint(self, needed: int, shared: bool = False) -> str | None:
        """`shared`: several of the launch's processes will use it."""
        if self.fault:
            return self.fault
        if self.takes_one_process and shared:
            return f"{EXCLUSIVE}, so ranks cannot share it; {EXCLUSIVE_REMEDY}"
        if self.takes_one_process and self.strangers:
            return f"{EXCLUSIVE}, and is taken: {self.strangers}"
        needed = max(needed, LEAST_MEMORY)
        if self.strangers and self.free is not None and self.free < needed:
            return f"has {self.free} MiB free of the {needed} needed: {self.strangers}"
        return None


def health(gpu: Gpu) -> Health:
    """Ask only while holding the GPU's lock with no launch on it: any process on it is then a stranger's."""
    import pynvml

    try:
        handle, whole = _handles(gpu)
        memory = _memory(handle)
        uncorrected = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
        errors = _optional("nvmlDeviceGetTotalEccErrors", whole, *uncorrected)
        processes = _optional("nvmlDeviceGetComputeRunningProcesses", handle) or []
        mode = _optional("nvmlDeviceGetComputeMode", whole)
    except pynvml.NVMLError as error:
        return Health(f"is lost ({error}); reset it or reboot the host")
    if errors:
        return Health(f"has {errors} uncorrected ECC error{'s' * (errors > 1)}; reset it or take it out of service")
    if mode == _PROHIBITED:
        return Health("is in prohibited compute mode; run `nvidia-smi --compute-mode=DEFAULT` as root")
    strangers = ", ".join(f"process {each.pid} holds {(each.usedGpuMemory or 0) >> 20} MiB" for each in processes)
    used = (memory.total - memory.free) >> 20 if memory else 0
    # In a container NVML does not list the processes of others. The driver itself keeps well under 2 GiB.
    if not strangers and used > 2048:
        strangers = f"other processes hold {used} MiB"
    return Health(None, memory.free >> 20 if memory else None, strangers, mode == _EXCLUSIVE, _mps_is_running())


def _mps_is_running() -> bool:
    return os.path.exists(os.path.join(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control"))
