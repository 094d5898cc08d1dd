"""One line of help for errors that are well known."""

import re

from gpumatrix.errors import find_remedy
from gpumatrix.frameworks import FRAMEWORKS
from gpumatrix.supervisor import launchers
from gpumatrix.supervisor.launchers.base import KILLED, Launcher

OUT_OF_MEMORY = (
    r"CUDA (error: )?out of memory|cudaErrorMemoryAllocation|OutOfMemoryError|CUDA_ERROR_OUT_OF_MEMORY|out of memory"
)
_NO_ROOM = "(No space left|[Nn]ot enough)"

_REMEDIES = {
    r"no kernel image": "The binary has no code for this GPU: run the session of its SM (`gpumatrix doctor` shows it).",
    r"Duplicate GPU": (
        "NCCL found two ranks on one GPU: raise `gpus`, or set `share-gpus`, which gives each rank its own NCCL_HOSTID."
    ),
    r"invalid device ordinal|cudaErrorInvalidDevice\b|CUDA_ERROR_INVALID_DEVICE\b": (
        "A rank chose a GPU that the launch does not have. Where ranks share GPUs, LOCAL_RANK goes past the last one: "
        "use LOCAL_RANK % device count, or raise `gpus`."
    ),
    OUT_OF_MEMORY: "Memory ran out: declare `gpu-memory` or more `gpus`, and look for other users of the GPU.",
    rf"/dev/shm.*{_NO_ROOM}|{_NO_ROOM}.*/dev/shm|SIGBUS|Bus error|shared memory segment": (
        "/dev/shm may be too small: raise `shm-size` under [container], or enlarge it on the host."
    ),
    KILLED: "The host's memory may have run out: see `dmesg`, and declare `host-memory`.",
    r"driver version is insufficient": (
        "The NVIDIA driver is older than this CUDA: set `cuda = 12` under [environment], update the driver, "
        "or use an older image."
    ),
}
# These may be mere warnings, or effects, so they count last.
_VAGUER_REMEDIES = {
    r"RLIMIT_MEMLOCK|max locked memory": "The locked-memory limit is too low for RDMA: set `ulimit -l unlimited`.",
    r"gpumatrix: cannot start": "Check the launch's program and `cwd`, and that the build or the image provides them.",
    r"Read-only file system": 'The source is read-only: write under {out}, or set source = "writable" in [project].',
}

_NO_NETWORK = re.compile(
    r"Network is unreachable|Connection refused|failure in name resolution|Name or service not known|Could not resolve"
    r"|No address associated|No route to host|Cannot assign requested address|NameResolutionError|ConnectionRefused"
    r"|(Failed to|[Cc]ouldn't|[Cc]ould not) connect|ENETUNREACH|ECONNREFUSED|EAI_AGAIN|[Nn]o valid IP address"
    r"|tcp/lo - no route"
)
NETWORK_REMEDY = (
    "In a container, a launch has a network of its own, and reaches neither the host nor the internet. "
    'Fetch what it needs in a prepare step, or set network = "host" under [container].'
)


def lacks_network(text: str) -> bool:
    return _NO_NETWORK.search(text) is not None


def remedy_for(text: str, launcher: Launcher = launchers.DEFAULT) -> str | None:
    remedies = {**_REMEDIES, **launcher.remedies}
    for framework in FRAMEWORKS.values():  # a shell command may run any of them
        remedies.update(framework.remedies)
    return find_remedy(remedies | _VAGUER_REMEDIES, text)
