"""Gives a record of the first release the fields that later ones have. That release said these things only in words."""

import re
import signal
from dataclasses import replace

from gpumatrix.errors import ExitCode
from gpumatrix.results import FailedStep, Failure, LaunchResult, Record

_ENDING = re.compile(r"died of (?:(?P<name>SIG\w+)|signal (?P<number>\d{1,3}))|with status (?P<status>\d{1,9})")


def upgraded(record: Record) -> Record:
    if record.axes is not None:
        return record
    axes = {"sm": record.sm, "transport": record.transport, "family": record.family}
    return replace(
        record,
        axes={axis: value for axis, value in axes.items() if value},
        toolchain=_toolchain(record),
        failed_step=_failed_step(record),
        launches=[_with_exit_statuses(launch) for launch in record.launches],
    )


def _with_exit_statuses(launch: LaunchResult) -> LaunchResult:
    return replace(launch, failures=[replace(each, exit_status=_exit_status(each)) for each in launch.failures])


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


def _exit_status(failure: Failure) -> int | None:
    ending = _ENDING.search(failure.message)
    if not ending or failure.cause not in ("crash", "exit"):
        return None
    if ending["status"]:
        return int(ending["status"])
    number = ending["number"] or signal.Signals.__members__.get(ending["name"])
    return -int(number) if number else None
