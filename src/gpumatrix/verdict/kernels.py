"""Says which kernels the ranks of a hang were in."""

import re
from collections import defaultdict
from dataclasses import replace

from gpumatrix.results import Failure, Finding, StackGroup
from gpumatrix.verdict.history import History, KernelSighting
from gpumatrix.verdict.names import name_ranks, plain_name, with_place

_NCCL = re.compile(r"nccl(?:Dev|Symk?Dev)?Kernel_(?P<collective>[A-Za-z]+)")


def groups(history: History) -> list[StackGroup]:
    """Ranks that spin in one kernel are on different lines by the moment, so the first speaks for all."""
    found = []
    for name, sightings in _by_kernel(history).items():
        kernel, ranks = sightings[0].kernel, _ranks(sightings)
        summary = f"{_who(history, sightings)} in kernel {with_place(name, kernel.file, kernel.line)}"
        found.append(StackGroup(ranks, summary, files=[each.file for each in sightings]))
    return found


def with_kernels(history: History, hang: Failure) -> Failure:
    """A kernel of NCCL only waits for the other ranks, so the finding is about another, if there is one."""
    collectives: dict[str, list[KernelSighting]] = defaultdict(list)
    others = []
    for name, sightings in _by_kernel(history).items():
        if (nccl := _NCCL.match(name)) and nccl["collective"] != "Generic":
            collectives[nccl["collective"]] += sightings
        elif not nccl:
            others.append((name, sightings[0].kernel))
    if collectives:
        places = ", ".join(f"{_who(history, sightings)} in {name}" for name, sightings in collectives.items())
        hang = replace(hang, message=f"{hang.message}\nNCCL: {places}")
    if not others:
        return hang
    name, kernel = others[0]
    shown = [with_place(f"kernel {name}", kernel.file, kernel.line)]
    finding = Finding("cuda-gdb", "hang", name, kernel.file, kernel.line, shown, on_gpu=True)
    return replace(hang, finding=finding, file=kernel.file, line=kernel.line)


def _by_kernel(history: History) -> dict[str, list[KernelSighting]]:
    alike = defaultdict(list)
    for sighting in sorted(history.kernels, key=lambda each: each.rank or 0):
        alike[plain_name(sighting.kernel.name)].append(sighting)
    return alike


def _ranks(sightings: list[KernelSighting]) -> list[int]:
    return sorted({each.rank for each in sightings if each.rank is not None})


def _who(history: History, sightings: list[KernelSighting]) -> str:
    if ranks := _ranks(sightings):
        return name_ranks(ranks)
    return "workers" if history.launch.has_launcher else "the program"
