"""Decides what a launch does next. An attempt is one start of its ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gpumatrix.matrix import Launch

MOST_DIAGNOSES = 3
DIAGNOSED_WITHIN = 60  # seconds from a test's start to its crash
DIAGNOSIS_SECONDS = 180  # for that, and for the debugger
LISTING_SECONDS = 30
LEAST_SECONDS = 1  # that an attempt is worth starting for

# A listing is no attempt of the record's: it runs no test.
Purpose = Literal["first", "listing", "resume", "retry", "confirmation", "diagnosis"]
FOR_RESULTS = ("first", "resume", "retry", "confirmation")


@dataclass(frozen=True)
class Attempt:
    purpose: Purpose
    timeout: float
    tests: Sequence[str] | None = None  # None: all that the launch selects
    broken: Sequence[str] = ()  # suites whose set-up has failed
    rank: int | None = None  # to run under the debugger, or
    sanitizer: str | None = None  # under this


class UnlocatedFault(NamedTuple):
    """A process's end in a test, or a GPU fault, of which no source line is known."""

    test: str
    rank: int
    seconds: float  # after the test's start
    sanitizer: str | None = None  # that can find it, where the debugger cannot


@dataclass(frozen=True)
class PartProgress:
    """What the attempts so far have come to."""

    made: Sequence[Attempt] = ()
    seconds: float = 0
    needs_listing: bool = False  # tests may be left whose names nobody has told
    left: Sequence[str] = ()  # the tests that have no result, and may get one
    gained: bool = False  # the last run of tests has made them fewer
    gave_up: bool = False  # its framework chose to stop
    broken: Sequence[str] = ()
    unlocated: Sequence[UnlocatedFault] = ()
    is_over: bool = False  # the last attempt was cancelled, or the machine has failed it
    to_retry: Sequence[str] = ()
    to_confirm: Sequence[str] = ()  # empty while a failure has no excuse
    only_flaky: bool = False  # tests have failed, and each has passed a retry


def next_attempt(launch: Launch, progress: PartProgress, diagnoses_elsewhere: int = 0) -> Attempt | None:
    """Results come first, then second chances, then explanations. Each set of ranks of a launch has its `progress`."""
    time_left = launch.timeout - progress.seconds
    if progress.is_over and progress.made:
        return None
    if not progress.made and not progress.left and launch.skipped_tests and launch.framework.selects_from_list:
        return Attempt("listing", launch.timeout / 2)
    if all(each.purpose == "listing" for each in progress.made):
        return Attempt("first", time_left, progress.left or None)
    if progress.needs_listing:  # also past the timeout, so that the tests that never ran are known
        return Attempt("listing", LISTING_SECONDS)
    if progress.left and not why_not_resumed(launch, progress):
        return Attempt("resume", time_left, progress.left, progress.broken)
    if progress.to_confirm and not progress.left:  # its tests have fitted the timeout once, and need not do so twice
        return Attempt("confirmation", launch.timeout, progress.to_confirm)
    if time_left < LEAST_SECONDS:
        return None
    if progress.to_retry:
        return Attempt("retry", time_left, progress.to_retry)
    return _next_diagnosis(progress, time_left, diagnoses_elsewhere) if launch.diagnose else None


def _next_diagnosis(progress: PartProgress, time_left: float, elsewhere: int) -> Attempt | None:
    diagnosed = [test for each in progress.made if each.purpose == "diagnosis" for test in each.tests or ()]
    for suspect in progress.unlocated if len(diagnosed) + elsewhere < MOST_DIAGNOSES else ():
        if suspect.test not in diagnosed and suspect.seconds <= DIAGNOSED_WITHIN:
            timeout = min(time_left, DIAGNOSIS_SECONDS)
            return Attempt("diagnosis", timeout, [suspect.test], rank=suspect.rank, sanitizer=suspect.sanitizer)
    return None


def why_not_diagnosed(launch: Launch, progress: PartProgress, test: str | None) -> str:
    suspect = next((each for each in progress.unlocated if each.test == test), None)
    if not launch.diagnose:
        return "diagnosing is turned off"
    if not launch.framework.streams:
        return "a program without a test framework is not run a second time"
    if suspect is None:
        return "it lies in no test that could be run again alone"
    if suspect.seconds > DIAGNOSED_WITHIN:
        return f"it came more than {DIAGNOSED_WITHIN} s after its test's start"
    if progress.is_over:
        return "the launch was interrupted"
    if launch.timeout - progress.seconds < LEAST_SECONDS:
        return "the launch's timeout had passed"
    return f"a launch has at most {MOST_DIAGNOSES} diagnoses"


def why_not_resumed(launch: Launch, progress: PartProgress) -> str | None:
    if progress.is_over:
        return "the launch was interrupted"
    if launch.timeout - progress.seconds < LEAST_SECONDS:
        return "the launch's timeout had passed"
    if progress.gave_up and not progress.only_flaky:
        return "the test framework stopped early"
    if not launch.resume and not (launch.resumes_if_flaky and progress.only_flaky):
        return "resuming is turned off"
    return None if progress.gained else "the last attempt gave no new result"
