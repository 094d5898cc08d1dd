"""Says which kernels the ranks of a hang were in."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from gpumatrix.results import Failure, Finding, StackGroup
from gpumatrix.verdict.attempt.state import AttemptState
from gpumatrix.verdict.blame.names import name_ranks, plain_name, with_place

_NCCL = re.compile(r"nccl(?:Dev|Symk?Dev)?Kernel_(?P<collective>[A-Za-z]+)")


class _Sighting(NamedTuple):
    rank: int | None  # by which people know its process
    file: str | None
    line: int | None
    output: str  # the file with all that the debugger has said


def groups(state: AttemptState) -> list[StackGroup]:
    """Ranks that spin in one kernel are on different lines by the moment, so the first speaks for all."""
    found = []
    for name, sightings in _by_kernel(state).items():
        summary = f"{_who(state, sightings)} in kernel {with_place(name, sightings[0].file, sightings[0].line)}"
        found.append(StackGroup(_ranks(sightings), summary, files=[each.output for each in sightings]))
    return found


def with_kernels(state: AttemptState, hang: Failure) -> Failure:
    """A kernel of NCCL only waits for the other ranks, so the finding is about another, if there is one."""
    collectives: dict[str, list[_Sighting]] = defaultdict(list)
    others = []
    for name, sightings in _by_kernel(state).items():
        if not (nccl := _NCCL.match(name)):
            others.append((name, sightings[0]))
        elif nccl["collective"] != "Generic":  # which runs any of them
            collectives[nccl["collective"]] += sightings
    if collectives:
        places = ", ".join(f"{_who(state, sightings)} in {name}" for name, sightings in collectives.items())
        hang = replace(hang, message=f"{hang.message}\nNCCL: {places}")
    if not others:
        return hang
    name, (_, file, line, _) = others[0]
    finding = Finding("cuda-gdb", "hang", name, file, line, [with_place(f"kernel {name}", file, line)], on_gpu=True)
    return replace(hang, finding=finding, file=file, line=line)


def _by_kernel(state: AttemptState) -> dict[str, list[_Sighting]]:
    alike = defaultdict(list)
    for process in sorted(state.kernels, key=lambda each: (each["rank"] or 0, each["inner_rank"] or 0)):
        rank = process["rank"] if state.launch.has_launcher else process["inner_rank"]
        for name, file, line in process["running"]:
            alike[plain_name(name)].append(_Sighting(rank, file, line, process["file"]))
    return alike


def _ranks(sightings: list[_Sighting]) -> list[int]:
    return sorted({each.rank for each in sightings if each.rank is not None})


def _who(state: AttemptState, sightings: list[_Sighting]) -> str:
    if ranks := _ranks(sightings):
        return name_ranks(ranks)
    return "workers" if state.launch.has_launcher else "the program"
