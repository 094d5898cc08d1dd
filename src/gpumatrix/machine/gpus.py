"""The host's GPUs, by UUID, as NVML lists them. pynvml is slow to import, so each function imports it."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

LOCAL_NODE = ""  # the name of the one node of a run without a cluster
_NOT_SUPPORTED, _NO_PERMISSION = 3, 4  # NVML's numbers for these errors
_MIG_ENABLED = 1  # NVML's number for that mode
_CONTROL_NODE = "/dev/nvidiactl"


def on_node(node: str, device: str) -> str:
    """Returns the label of a GPU or a slot, as the scheduler and the reports use it."""
    return f"{node}:{device}" if node else device


@dataclass(frozen=True)
class Gpu:
    """A GPU or a MIG instance. One that a cluster has yet to grant has no name and no SM, and suits any launch."""

    uuid: str
    name: str
    sm: str
    memory: int  # MiB; 0 where NVML does not say, as on a GB10, which shares the host's
    node: str = LOCAL_NODE

    @property
    def is_instance(self) -> bool:
        """Says whether this is a MIG instance: a part of a GPU."""
        return self.uuid.startswith("MIG-")

    @property
    def label(self) -> str:
        return on_node(self.node, self.uuid)

    def holds(self, memory: int) -> bool:
        return not self.memory or self.memory >= memory

    def is_model(self, patterns: Sequence[str]) -> bool:
        """Matches the name without case, and with or without the maker's name. Without patterns any GPU matches."""
        if not self.name:
            return True
        names = [self.name.lower(), self.name.lower().removeprefix("nvidia ")]
        return not patterns or any(fnmatchcase(name, pattern.lower()) for name in names for pattern in patterns)

    def runs(self, sm: str | None) -> bool:
        """Says whether code for that SM runs here.

        It runs on later SMs of the same major version too, unless it has an `a` suffix.
        """
        if sm is None or not self.sm:
            return True
        code, own = int(sm.rstrip("af")), int(self.sm)
        if sm.endswith("a"):
            return code == own
        return code // 10 == own // 10 and code <= own

    def __str__(self) -> str:
        if not self.name:
            return "GPU"
        size = f", {self.memory} MiB" if self.memory else ""
        return f"{self.name} (sm_{self.sm}{size})"


def on_each(gpus: Iterable[Gpu], nodes: int = 1) -> int:
    """Counts how many of these GPUs a launch can have on each of so many nodes."""
    counts = sorted(Counter(gpu.node for gpu in gpus).values(), reverse=True)
    return counts[nodes - 1] if nodes <= len(counts) else 0


@dataclass(frozen=True)
class Inventory:
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    cuda: int = 0  # the newest major version that the driver runs
    problems: tuple[str, ...] = ()  # why some GPU is missing from the list
    lost: bool = False  # the driver, or some GPU, does not answer


def discover() -> Inventory:
    """Finds the GPUs that the caller may use."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and not visible.strip():
        return Inventory(problems=("CUDA_VISIBLE_DEVICES is empty",))
    import pynvml

    try:
        pynvml.nvmlInit()
        driver, cuda = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion() // 1000
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND and not os.path.exists(_CONTROL_NODE):
            return Inventory(problems=(f"no NVIDIA driver answers: {error}",))
        return Inventory(problems=(f"the NVIDIA driver is installed, but does not answer: {error}",), lost=True)
    # NVML counts in PCI order, as CUDA does with CUDA_DEVICE_ORDER=PCI_BUS_ID.
    cards = [_card(index) for index in range(count)]
    if visible is not None:
        cards = _visible(cards, visible)
    gpus = tuple(dict.fromkeys(gpu for card in cards for gpu in card.gpus))
    problems = tuple(card.problem for card in cards if card.problem)
    return Inventory(gpus, driver, cuda, problems, lost=any(card.lost for card in cards))


@dataclass(frozen=True)
class _Card:
    uuid: str
    gpus: Sequence[Gpu] = ()  # itself, or its MIG instances
    problem: str | None = None  # why it has none
    lost: bool = False


def _card(index: int) -> _Card:
    import pynvml

    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        current_mode, _ = nvml_optional("nvmlDeviceGetMigMode", handle) or (0, 0)
        if current_mode != _MIG_ENABLED:
            return _Card(uuid, [_describe(handle)])
        slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
        handles = [nvml_optional("nvmlDeviceGetMigDeviceHandleByIndex", handle, slot) for slot in slots]
        instances = [_describe(each, handle) for each in handles if each is not None]
    except pynvml.NVMLError as error:
        return _Card("", problem=f"GPU {index} does not answer: {error}", lost=True)
    if instances:
        return _Card(uuid, instances)
    empty = f"GPU {index} is in MIG mode and has no instance; create one with `nvidia-smi mig`, or turn MIG off"
    return _Card(uuid, problem=empty)


def _describe(handle: Any, parent: Any = None) -> Gpu:
    import pynvml

    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(parent or handle)
    memory = nvml_memory(handle)
    size = memory.total >> 20 if memory else 0
    return Gpu(pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), f"{major}{minor}", size)


def _visible(cards: Sequence[_Card], variable: str) -> list[_Card]:
    """Applies CUDA_VISIBLE_DEVICES, in which a GPU in MIG mode stands for its instances.

    Like CUDA, it stops at the first entry that names no device.
    """
    chosen: list[_Card] = []
    for entry in filter(None, map(str.strip, variable.split(","))):
        matches = _named(entry, cards)
        if len(matches) != 1:
            return [*chosen, _Card("", problem=f"CUDA_VISIBLE_DEVICES holds {entry!r}, which names no single GPU")]
        chosen += matches
    return chosen


def _named(entry: str, cards: Sequence[_Card]) -> Sequence[_Card]:
    """Finds the cards that an index, or the start of a UUID, names."""
    import pynvml

    if re.fullmatch(r"[0-9]+", entry):
        index = int(entry)
        return [cards[index]] if index < len(cards) else []
    if not entry.startswith("MIG-"):
        return [card for card in cards if card.uuid.startswith(entry)]
    with suppress(pynvml.NVMLError):  # NVML also knows the older spelling, MIG-GPU-UUID/1/0
        entry = pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByUUID(entry))
    return [_Card(gpu.uuid, [gpu]) for card in cards for gpu in card.gpus if gpu.uuid.startswith(entry)]


@dataclass(frozen=True)
class Address:
    """Where the driver keeps a GPU."""

    minor: int  # of /dev/nvidiaN
    instance: tuple[int, int] | None = None  # the ids of a GPU instance and of its compute instance


def address(gpu: Gpu) -> Address | None:
    """Finds a GPU's address; None where GPUs have no device nodes of their own, as under WSL."""
    import pynvml

    try:
        handle, whole = nvml_handles(gpu)
        if (minor := nvml_optional("nvmlDeviceGetMinorNumber", whole)) is None:
            return None
        if not gpu.is_instance:
            return Address(minor)
        ids = pynvml.nvmlDeviceGetGpuInstanceId(handle), pynvml.nvmlDeviceGetComputeInstanceId(handle)
        return Address(minor, ids)
    except pynvml.NVMLError:
        return None


def nvml_handles(gpu: Gpu) -> tuple[Any, Any]:
    """Returns a GPU's own handle, and that of the whole GPU, which answers for its MIG instances."""
    import pynvml

    pynvml.nvmlInit()  # on a cluster's node, nothing has asked NVML before
    handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
    whole = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle) if gpu.is_instance else handle
    return handle, whole


def nvml_memory(handle: Any) -> Any:
    """Returns a GPU's memory figures; None where NVML keeps none, or shows them only to root.

    Any other error means a sick GPU.
    """
    import pynvml

    try:
        return pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value in (_NOT_SUPPORTED, _NO_PERMISSION):
            return None
        raise


def nvml_optional(query: str, *arguments: Any) -> Any:
    """Makes a query; returns None where this GPU, user or NVML has no answer. A lost GPU is still an error."""
    import pynvml

    if not hasattr(pynvml, query):
        return None
    try:
        return getattr(pynvml, query)(*arguments)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        return None
