"""Stands in for NVML. FAKE_GPUS names a JSON file of GPUs, which is read on each call, so that a test can change it."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

NVML_ERROR_GPU_IS_LOST = 15
NVML_MEMORY_ERROR_TYPE_UNCORRECTED = 1
NVML_VOLATILE_ECC = 0


class NVMLError(Exception):
    def __init__(self, value):
        super().__init__("GPU is lost" if value == NVML_ERROR_GPU_IS_LOST else "Not Found")
        self.value = value


def _gpus():
    return json.loads(Path(os.environ["FAKE_GPUS"]).read_text())


def _answering(gpu):
    if gpu.get("lost"):
        raise NVMLError(NVML_ERROR_GPU_IS_LOST)
    return gpu


def nvmlInit():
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
    raise NVMLError(6)


def nvmlDeviceGetUUID(gpu):
    return gpu["uuid"]


def nvmlDeviceGetName(gpu):
    return gpu["name"]


def nvmlDeviceGetCudaComputeCapability(gpu):
    return divmod(gpu["sm"], 10)


def nvmlDeviceGetMemoryInfo(gpu):
    return SimpleNamespace(total=gpu["memory"] << 20, free=(gpu["memory"] - gpu.get("held", 0)) << 20)


def nvmlDeviceGetTotalEccErrors(gpu, kind, counter):
    return gpu.get("ecc", 0)


def nvmlDeviceGetComputeRunningProcesses(gpu):
    return [SimpleNamespace(pid=4242, usedGpuMemory=gpu["held"] << 20)] if gpu.get("held") else []
