"""What the controller asks a node about itself. Each function runs there, and has JSON for argument and result."""

import fcntl
import json
import os
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from gpumatrix.errors import Unavailable
from gpumatrix.machine.gpus import Gpu, Inventory
from gpumatrix.machine.health import health
from gpumatrix.machine.host import Host, fabric_devices, inspect_host
from gpumatrix.store.locks import Lock

ANSWER = "gpumatrix answer: "
_GET_ADDRESS = 0x8915  # SIOCGIFADDR


def main() -> None:
    functions: dict[str, Callable[..., object]] = {"facts": facts, "health": health_of}
    print(ANSWER + json.dumps(functions[sys.argv[1]](**json.loads(sys.argv[2]))))


def facts(lists_gpus: bool, neighbour: str | None, paths: list[str], lock: str) -> dict[str, Any]:
    host = _with_granted_gpus() if lists_gpus else inspect_host()
    address = _address_towards(neighbour) if neighbour else ""
    return {
        "host": asdict(host),
        "kernel": os.uname().release,
        "address": address,
        "interface": _interface_with(address),
        "has_fabric": bool(fabric_devices()),
        "stamps": {path: stamp(path) for path in paths},
        "lock_problem": _lock_problem(Path(lock)),
    }


def _with_granted_gpus() -> Host:
    """NVML may well list GPUs that Slurm has not granted. A site can keep Slurm from setting CUDA's own variable."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return inspect_host()
    if not (granted := os.environ.get("SLURM_STEP_GPUS")):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return replace(inspect_host(), inventory=Inventory(problems=("Slurm has granted no GPU",)))
    host = inspect_host()
    if len(host.inventory.gpus) <= len(granted.split(",")):  # a cgroup hides the others, and NVML counts anew
        return host
    os.environ["CUDA_VISIBLE_DEVICES"] = granted
    return inspect_host()


def _lock_problem(file: Path) -> str | None:
    if not os.access(file, os.W_OK):  # then the node does not share the cache, which is told elsewhere
        return None
    try:
        with Lock(file) as lock:
            lock.take(alone=False)
    except Unavailable as error:
        return str(error)
    return None


def stamp(path: str) -> int | None:
    """Returns a file's change time, which no copy of it has. It is in seconds, as some file systems keep no more."""
    with suppress(OSError):
        if os.path.isfile(path):
            return int(os.stat(path).st_ctime)
        if os.path.isdir(path):
            return 0
    return None


def health_of(gpus: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [asdict(health(Gpu(**each))) for each in gpus]


def _address_towards(neighbour: str) -> str:
    """Finds this node's own address on the way to another, by the kernel's routes. Nothing is sent."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((neighbour, 9))
        return str(probe.getsockname()[0])
    return ""


def _interface_with(address: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("40s", os.fsencode(name)))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return ""
