"""Has cuda-gdb read the dumps that the ranks of a hang have left, and deletes them."""

import asyncio
from pathlib import Path

from gpumatrix.errors import GpumatrixError
from gpumatrix.execution.steps import StepFailed
from gpumatrix.execution.toolbox import Toolbox
from gpumatrix.supervisor import events, gpu_dumps
from gpumatrix.supervisor.protocol import Job
from gpumatrix.verdict.history import History, KernelSighting

MOST_AT_ONCE = 8


async def read_dumps(history: History, toolbox: Toolbox, job: Job) -> None:
    """What they show goes into the history; so does a note, if they cannot be read."""
    try:
        debugger = await toolbox.require("cuda-gdb")
        for start in range(0, len(history.dumps), MOST_AT_ONCE):
            some = history.dumps[start : start + MOST_AT_ONCE]
            await asyncio.gather(*(_read(dump, debugger, history, toolbox, job) for dump in some))
    except GpumatrixError as error:
        history.notes.append(f"the ranks' kernels are not known: {str(error).partition(chr(10))[0]}")


def remove_dumps(folder: Path) -> None:
    for dump in folder.glob(".gpu-dump-*"):
        dump.unlink()


async def _read(dump: events.Dumped, debugger: str, history: History, toolbox: Toolbox, job: Job) -> None:
    try:
        text = await toolbox.output(gpu_dumps.reading(debugger, dump["file"]), cwd=job["log"])
    except StepFailed as error:  # also where the rank was in no kernel, and so has no stack there
        text = error.output
    rank = dump["rank"] if history.launch.has_launcher else dump["inner_rank"]
    name = f"stack-{'gpu' if rank is None else f'rank-{rank}-gpu'}-pid-{dump['pid']}.txt"
    Path(job["log"], name).write_text(text)
    history.kernels += [KernelSighting(rank, kernel, name) for kernel in gpu_dumps.kernels(text, job)]
