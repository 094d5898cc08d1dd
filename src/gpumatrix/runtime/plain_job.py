"""The job that all others start from: a step with nothing special about it."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from gpumatrix.errors import UsageError
from gpumatrix.runtime.agent import Agent
from gpumatrix.supervisor import launchers
from gpumatrix.supervisor.protocol import STEP, UNKNOWN_MPI, Job, UserCode
from gpumatrix.verdict.attempt.stream import decode


def plain_job(log: Path, argv: Sequence[str] = (), shell: str | None = None, secrets: Sequence[str] = ()) -> Job:
    return Job(
        framework=STEP,
        argv=list(argv),
        shell=shell,
        guarded_shell=None,
        cwd="/",
        env={},
        unset=[],
        path=[],
        launcher=launchers.DEFAULT.name,
        ranks=0,
        mpirun_args=[],
        mpi_version="",
        mpi=UNKNOWN_MPI,
        on_gpu=False,
        shares_gpu=False,
        timeout=6 * 3600,
        wait_scale=_wait_scale(),
        log=str(log),
        markers={},
        counters={},
        needs_summary=False,
        junit=[],
        expected_failures=[],
        selection_file=None,
        catalogue_file="",
        list_only=False,
        debugged_rank=None,
        prompt=None,
        sanitizer=None,
        wrappers=[],
        followed_ranks=[],
        user_code=UserCode(folders=[], tree="/", origins={}),
        skip={},
        secrets=list(secrets),
        locks=[],
    )


async def run_for_output(
    agent: Agent, argv: Sequence[str], timeout: float, on_output: Callable[[str], None], cwd: str = "/"
) -> None:
    """Runs a command without a log. Its output comes over the channel, so no folder needs to be shared."""

    def on_line(line: bytes) -> None:
        event = decode(line)
        if event and event["event"] == "output":
            on_output(event["text"])

    job = plain_job(Path(os.devnull), argv)
    job["launcher"], job["followed_ranks"], job["timeout"], job["cwd"] = None, [None], timeout, cwd
    await agent.run(job, on_line)


def _wait_scale() -> float:
    text = os.environ.get("GPUMATRIX_WAIT_SCALE", "1")
    try:
        scale = float(text)
    except ValueError:
        scale = math.nan
    if not 0 < scale < math.inf:
        raise UsageError(f"GPUMATRIX_WAIT_SCALE is {text!r}; set it to a positive number, such as 0.5, or unset it")
    return scale
