"""The lines of `doctor`, and those that a host and a cluster's nodes have in common."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from gpumatrix.environment.conda import toolchain
from gpumatrix.machine.gpus import Gpu, Inventory
from gpumatrix.machine.health import Health


class Finding(NamedTuple):
    level: Literal["ok", "note", "problem"]
    subject: str
    text: str


def of_gpu(gpu: Gpu, state: Health) -> Iterator[Finding]:
    if state.fault:
        yield Finding("problem", "GPU", f"{gpu} {gpu.label} {state.fault}")
    elif state.strangers:
        yield Finding("note", "GPU", f"{gpu} {gpu.label} {state.strangers}")
    else:
        yield Finding("ok", "GPU", f"{gpu} {gpu.label}")
    if state.takes_one_process:
        yield Finding("note", "GPU", f"{gpu.label} {state.complaint(0, shared=True)}")


def of_driver(inventory: Inventory, cuda: int) -> Finding:
    if inventory.cuda < cuda:
        problem = f"{inventory.driver} is too old for the built-in image's CUDA {cuda}"
        return Finding("note", "driver", f"{problem}; {toolchain.driver_remedy(inventory.cuda)}")
    return Finding("ok", "driver", f"{inventory.driver}, CUDA {inventory.cuda}")
