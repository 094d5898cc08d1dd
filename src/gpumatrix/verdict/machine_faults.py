"""Tells the failures that a GPU's fault cannot have caused from those that it may have."""

import re
from dataclasses import replace
from itertools import takewhile

from gpumatrix.results import Case, Failure
from gpumatrix.verdict.part_result import PartResult

_OF_GPU = re.compile(
    r"\bECC\b|\bXid\b|(cuda|nccl|cublas|cudnn|nvml|gpu).{0,40}(error|fail|out of memory)", re.IGNORECASE
)


def before_gpu_trouble(result: PartResult, blame: str) -> PartResult | None:
    """Returns the result with only the failures of tests before the first sign of trouble, if it has both.

    Without such a sign nothing tells when the fault came, and any wrong number may be its doing.
    """
    earlier = list(takewhile(lambda failure: not _shows_trouble(failure), result.failures))
    if len(earlier) == len(result.failures):
        return None
    earlier = [failure for failure in earlier if failure.test not in (None, result.failures[len(earlier)].test)]
    if not (tests := {failure.test for failure in earlier}):
        return None
    cases = [
        Case(case.name, "unfinished", message=f"no verdict: {blame}")
        if case.outcome == "failed" and case.name not in tests
        else case
        for case in result.cases
    ]
    return replace(result, cases=cases, failures=earlier, more_failures=0, stacks=[])


def _shows_trouble(failure: Failure) -> bool:
    is_on_gpu = failure.finding and failure.finding.on_gpu
    return bool(failure.cause != "assertion" or is_on_gpu or _OF_GPU.search(f"{failure.message}\n{failure.log_tail}"))
