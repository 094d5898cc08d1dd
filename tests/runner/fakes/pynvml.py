"""Stands in for NVML. FAKE_GPUS names a JSON file of GPUs, which is read on each call, so that a test can change it."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

NVML_ERROR_NOT_SUPPORTED = 3
NVML_ERROR_NO_PERMISSION = 4
NVML_ERROR_NOT_FOUND = 6
NVML_ERROR_GPU_IS_LOST = 15
NVML_MEMORY_ERROR_TYPE_UNCORRECTED = 1
NVML_VOLATILE_ECC = 0


class NVMLError(Exception):
    def __init__(self, value):
        super().__init__(
            {
                3: "Not Supported",
                4: "Insufficient Permissions",
                6: "Not Found",
                15: "GPU is lost",
                999: "Unknown Error",
            }[value]
        )
        self.value = value


def _gpus():
    return json.loads(Path(os.environ["FAKE_GPUS"]).read_text())


def _answering(gpu):
    if gpu.get("lost"):
        raise NVMLError(NVML_ERROR_GPU_IS_LOST)
    return gpu


def nvmlInit():
    if devices := os.environ.get("FAKE_DEVICES"):
        from gpumatrix.runtime import nvidia

        nvidia.DEVICES, nvidia.MIG_MINORS = Path(devices), Path(devices, "mig-minors")
    if os.environ.get("FAKE_GPUS_REACH_DOCKER"):
        return
    # A real daemon refuses made-up GPUs, so ask it for none, and note what would have been asked.
    import docker

    create = docker.APIClient.create_host_config

    def without_gpus(self, device_requests=None, **settings):
        Path(os.environ["FAKE_GPUS"]).with_suffix(".requested").write_text(json.dumps(device_requests))
        return create(self, **settings)

    docker.APIClient.create_host_config = without_gpus


def nvmlSystemGetDriverVersion():
    return "580.0"


def nvmlSystemGetCudaDriverVersion():
    return 13000


def nvmlDeviceGetCount():
    return len(_gpus())


def nvmlDeviceGetHandleByIndex(index):
    return _answering(_gpus()[index])


def nvmlDeviceGetHandleByUUID(uuid):
    for gpu in _gpus():
        if gpu["uuid"] == uuid:
            return _answering(gpu)
        for instance in _instances(gpu):
            if instance and instance["uuid"] == uuid:
                return instance
    raise NVMLError(NVML_ERROR_NOT_FOUND)


def _instances(gpu):
    """By slot; an empty one is None."""
    return [each and {**each, "parent": gpu} for each in gpu.get("mig", [])]


def _whole(gpu):
    if "parent" in gpu:
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
    return gpu


def nvmlDeviceGetMigMode(gpu):
    if "mig" not in gpu:
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
    return [1, 1]


def nvmlDeviceGetMaxMigDeviceCount(gpu):
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(gpu, slot):
    if instance := dict(enumerate(_instances(gpu))).get(slot):
        return instance
    raise NVMLError(NVML_ERROR_NOT_FOUND)


def nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance):
    return instance["parent"]


def nvmlDeviceGetGpuInstanceId(instance):
    return instance["gi"]


def nvmlDeviceGetComputeInstanceId(instance):
    return 0


def nvmlDeviceGetMinorNumber(gpu):
    if "minor" not in _whole(gpu):
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
    return gpu["minor"]


def nvmlDeviceGetComputeMode(gpu):
    return {"default": 0, "prohibited": 2, "exclusive": 3}[_whole(gpu).get("mode", "default")]


def nvmlDeviceGetUUID(gpu):
    return gpu["uuid"]


def nvmlDeviceGetName(gpu):
    return gpu["name"]


def nvmlDeviceGetCudaComputeCapability(gpu):
    return divmod(_whole(gpu)["sm"], 10)


def nvmlDeviceGetMemoryInfo(gpu):
    if "mig" in gpu:
        raise NVMLError(NVML_ERROR_NO_PERMISSION)
    if gpu.get("broken"):
        raise NVMLError(999)
    if gpu["memory"] is None:
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
    return SimpleNamespace(total=gpu["memory"] << 20, free=(gpu["memory"] - gpu.get("held", 0)) << 20)


def nvmlDeviceGetTotalEccErrors(gpu, kind, counter):
    return gpu.get("ecc", 0)


def nvmlDeviceGetComputeRunningProcesses(gpu):
    return [SimpleNamespace(pid=4242, usedGpuMemory=gpu["held"] << 20)] if gpu.get("held") else []
