"""What a run found: the record, where its source came from, and the merging of many."""

from gpumatrix.results.record import (
    FORMAT,
    AttemptResult,
    Case,
    Cause,
    FailedStep,
    Failure,
    Finding,
    LaunchResult,
    Outcome,
    Record,
    Settings,
    Source,
    StackGroup,
    Status,
    Verdict,
    attempt_folder,
    overall_exit_code,
)
from gpumatrix.results.serial import dump_record, load_record

__all__ = [
    "FORMAT",
    "AttemptResult",
    "Case",
    "Cause",
    "FailedStep",
    "Failure",
    "Finding",
    "LaunchResult",
    "Outcome",
    "Record",
    "Settings",
    "Source",
    "StackGroup",
    "Status",
    "Verdict",
    "attempt_folder",
    "dump_record",
    "load_record",
    "overall_exit_code",
]
