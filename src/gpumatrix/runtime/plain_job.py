"""The job that all others start from: a step with nothing special about it."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

from gpumatrix.errors import UsageError
from gpumatrix.supervisor import launchers
from gpumatrix.supervisor.protocol import STEP, UNKNOWN_MPI, Code, Job


def plain_job(log: Path, argv: Sequence[str] = (), shell: str | None = None, secrets: Sequence[str] = ()) -> Job:
    return Job(
        kind=STEP,
        argv=list(argv),
        shell=shell,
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
        watch={},
        tallies={},
        junit=[],
        part=None,
        catalogue="",
        lists=False,
        debugged=None,
        prompt=None,
        checking=None,
        wrappers=[],
        followed=[],
        code=Code(folders=[], tree="/", origins={}),
        skip={},
        secrets=list(secrets),
        holds=[],
    )


def _wait_scale() -> float:
    text = os.environ.get("GPUMATRIX_WAIT_SCALE", "1")
    try:
        scale = float(text)
    except ValueError:
        scale = math.nan
    if not 0 < scale < math.inf:
        raise UsageError(f"GPUMATRIX_WAIT_SCALE is {text!r}; set it to a positive number, such as 0.5, or unset it")
    return scale
