"""Gives a record of the first release the fields that later ones have. That release said these things only in words."""

import re
import signal
from dataclasses import replace

from gpumatrix.errors import ExitCode
from gpumatrix.results import FailedStep, Failure, Record

_ENDING = re.compile(r"(?P<signal>SIG[A-Z]+\d?)|status (?P<status>\d{1,9})")


def upgraded(record: Record) -> Record:
    if record.axes is not None:
        return record
    axes = {"sm": record.sm, "transport": record.transport, "family": record.family}
    return replace(
        record,
        axes={axis: value for axis, value in axes.items() if value},
        toolchain=_toolchain(record),
        failed_step=_failed_step(record),
        launches=[
            replace(launch, failures=[_with_exit_status(failure) for failure in launch.failures])
            for launch in record.launches
        ],
    )


def _toolchain(record: Record) -> str | None:
    description = record.machine.get("environment", "")
    if description.startswith("the pinned toolchain"):
        return "pinned"
    return "path" if description.startswith("the tools on PATH") else None


def _failed_step(record: Record) -> FailedStep | None:
    if record.exit_code != ExitCode.BUILD:
        return None
    summary, *excerpt = (record.error or "").partition("\nThe whole log")[0].split("\n")
    if summary.startswith("prepare step"):
        kind = "prepare"
    else:
        kind = "build" if summary.startswith("the build") else "environment"
    return FailedStep(kind, summary.removesuffix(":"), excerpt[0].removeprefix("  ") if excerpt else "")


def _with_exit_status(failure: Failure) -> Failure:
    ending = _ENDING.search(failure.message)
    if not ending or failure.cause not in ("crash", "exit"):
        return failure
    if ending["status"]:
        return replace(failure, exit_status=int(ending["status"]))
    number = signal.Signals.__members__.get(ending["signal"])
    return replace(failure, exit_status=-number if number else None)
