"""What a run found: the record, where its source came from, and the merging of many."""

from gpumatrix.results.record import (
    FORMAT,
    Case,
    Cause,
    FailedStep,
    Failure,
    LaunchResult,
    Outcome,
    Record,
    Settings,
    Source,
    StackGroup,
    Status,
    Verdict,
    overall_exit_code,
)
from gpumatrix.results.serial import dump_record, load_record

__all__ = [
    "FORMAT",
    "Case",
    "Cause",
    "FailedStep",
    "Failure",
    "LaunchResult",
    "Outcome",
    "Record",
    "Settings",
    "Source",
    "StackGroup",
    "Status",
    "Verdict",
    "dump_record",
    "load_record",
    "overall_exit_code",
]
