"""NVML's queries that some GPUs, users and drivers have no answer to. pynvml is slow to import, so it comes late."""

from typing import Any

_NOT_SUPPORTED, _NO_PERMISSION = 3, 4  # NVML's numbers for these errors


def handles(uuid: str, is_instance: bool) -> tuple[Any, Any]:
    """A GPU's own, and that of the whole GPU, which answers for its MIG instances."""
    import pynvml

    pynvml.nvmlInit()  # on a cluster's node, nothing has asked NVML before
    handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    whole = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle) if is_instance else handle
    return handle, whole


def memory(handle: Any) -> Any:
    """None where NVML keeps no figure, or shows it only to root. Any other error means a sick GPU."""
    import pynvml

    try:
        return pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value in (_NOT_SUPPORTED, _NO_PERMISSION):
            return None
        raise


def optional(query: str, *arguments: Any) -> Any:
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
