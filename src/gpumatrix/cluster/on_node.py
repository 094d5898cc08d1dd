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
from typing import Any

from gpumatrix.machine.gpus import Gpu, Inventory
from gpumatrix.machine.health import health
from gpumatrix.machine.host import has_fabric, inspect_host

ANSWER = "gpumatrix answer: "
_GET_ADDRESS = 0x8915  # SIOCGIFADDR


def main() -> None:
    functions: dict[str, Callable[..., object]] = {"facts": facts, "health": health_of}
    print(ANSWER + json.dumps(functions[sys.argv[1]](**json.loads(sys.argv[2]))))


def facts(has_gpus: bool, neighbour: str | None, paths: list[str]) -> dict[str, Any]:
    # Slurm names the GPUs that it has granted in CUDA_VISIBLE_DEVICES. NVML may well list others too.
    has_gpus = has_gpus and "CUDA_VISIBLE_DEVICES" in os.environ
    if not has_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    host = inspect_host()
    if not has_gpus:
        host = replace(host, inventory=Inventory(problems=("Slurm has granted no GPU",)))
    address = _address_towards(neighbour) if neighbour else ""
    return {
        "host": asdict(host),
        "kernel": os.uname().release,
        "address": address,
        "interface": _interface_with(address),
        "has_fabric": has_fabric(),
        "stamps": {path: stamp(path) for path in paths},
    }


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
