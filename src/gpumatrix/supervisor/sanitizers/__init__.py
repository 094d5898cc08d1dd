"""The tools that find faults in a rank, one module each, and the reading of their reports."""

from __future__ import annotations

from .base import ReportReader, Sanitizer
from .compiled import CompiledIn
from .compute_sanitizer import ComputeSanitizer
from .cuda_errors import DeviceAsserts, UncaughtErrors
from .valgrind import Valgrind

_ALL = (*map(ComputeSanitizer, ("memcheck", "racecheck", "initcheck", "synccheck")), Valgrind())
SANITIZERS: dict[str, Sanitizer] = {each.name: each for each in _ALL}  # each is also in protocol.SANITIZER_SLOWDOWNS
FOR_GPU_FAULTS = "memcheck"  # the one that diagnoses them
ALWAYS_READ: tuple[ReportReader, ...] = (CompiledIn(), DeviceAsserts(), UncaughtErrors())
