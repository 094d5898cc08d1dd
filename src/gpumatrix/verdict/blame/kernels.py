"""Says which kernels the ranks of a hang were in."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from gpumatrix.results import Failure, Finding, StackGroup
from gpumatrix.verdict.attempt.state import AttemptState
from gpumatrix.verdict.blame.names import name_ranks, plain_name, with_place

_NCCL = re.compile(r"nccl(?:Dev|Symk?Dev)?Kernel_(?P<collective>[A-Za-z]+)")


class _RunningKernel(NamedTuple):
    rank: int | None  # by which people know its process
    file: str | None
    line: int | None
    output: str  # the file with all that the debugger has said


def groups(state: AttemptState) -> list[StackGroup]:
    """Groups the ranks by their kernel. Those that spin in one are on different lines, so the first speaks for all."""
    found = []
    for name, kernels in _by_kernel(state).items():
        summary = f"{_who(state, kernels)} in kernel {with_place(name, kernels[0].file, kernels[0].line)}"
        found.append(StackGroup(_ranks(kernels), summary, files=[each.output for each in kernels]))
    return found


def with_kernels(state: AttemptState, hang: Failure) -> Failure:
    """Adds the running kernels to a hang.

    A kernel of NCCL only waits for other ranks, so the finding is about another, if there is one.
    """
    collectives: dict[str, list[_RunningKernel]] = defaultdict(list)
    others = []
    for name, kernels in _by_kernel(state).items():
        if not (nccl := _NCCL.match(name)):
            others.append((name, kernels[0]))
        elif nccl["collective"] != "Generic":  # which runs any of them
            collectives[nccl["collective"]] += kernels
    if collectives:
        places = ", ".join(f"{_who(state, kernels)} in {name}" for name, kernels in collectives.items())
        hang = replace(hang, message=f"{hang.message}\nNCCL: {places}")
    if not others:
        return hang
    name, (_, file, line, _) = others[0]
    finding = Finding("cuda-gdb", "hang", name, file, line, [with_place(f"kernel {name}", file, line)], on_gpu=True)
    return replace(hang, finding=finding, file=file, line=line)


def _by_kernel(state: AttemptState) -> dict[str, list[_RunningKernel]]:
    alike = defaultdict(list)
    for process in sorted(state.kernels, key=lambda each: (each["rank"] or 0, each["inner_rank"] or 0)):
        is_own = state.launch.has_launcher and process["inner_rank"] is None
        rank = process["rank"] if is_own else process["inner_rank"]
        for name, file, line in process["running"]:
            alike[plain_name(name)].append(_RunningKernel(rank, file, line, process["file"]))
    return alike


def _ranks(kernels: list[_RunningKernel]) -> list[int]:
    return sorted({each.rank for each in kernels if each.rank is not None})


def _who(state: AttemptState, kernels: list[_RunningKernel]) -> str:
    if ranks := _ranks(kernels):
        return name_ranks(ranks)
    return "workers" if state.launch.has_launcher else "the program"
