"""Says which failures each kind of excuse can cover. Whatever it covers is one test's own failure.

No excuse covers a shared set-up or tear-down, which is a failure of its own, or a launch's lack of proof. An exit
status that excused failures may explain must be shown to be theirs: see `ledger/confirmation.py`.
"""

from gpumatrix.matrix import Launch
from gpumatrix.results import Failure
from gpumatrix.supervisor.events import TEAR_DOWN
from gpumatrix.verdict.blame.tool_findings import is_from_sanitizer

_LACK_OF_PROOF = ("nothing-ran", "transport")


def is_own_failure(failure: Failure) -> bool:
    """Says whether a test has failed by itself, in whatever way. A waiver for a whole program covers that."""
    return failure.cause not in _LACK_OF_PROOF and not failure.shared


def is_excusable(failure: Failure) -> bool:
    """Says whether a test's own declaration, such as WILL_FAIL, can cover the failure."""
    return is_own_failure(failure) and failure.cause in ("assertion", "exit") and not failure.finding


def is_waivable(failure: Failure) -> bool:
    """Says whether an `xfail` waiver that names the failure's test can cover it."""
    return is_own_failure(failure) and (failure.cause == "assertion" or is_from_sanitizer(failure))


def is_waived(launch: Launch, failure: Failure) -> bool:
    """Says whether one of the launch's waivers covers the failure."""
    return is_waived_with_launch(launch, failure) or bool(is_waivable(failure) and launch.waiver_for(failure.test))


def is_waived_with_launch(launch: Launch, failure: Failure) -> bool:
    """Says whether an `xfail` waiver for the whole launch covers the failure. A command is its own one test."""
    is_of_a_test = failure.test is not None or not launch.framework.streams
    return is_of_a_test and is_own_failure(failure) and launch.waiver("xfail") is not None


def is_retryable(failure: Failure) -> bool:
    """Says whether a later pass of the failure's test makes it good.

    That pass has repeated the test's set-up. A tear-down may fail for what other tests have done.
    """
    return failure.cause not in _LACK_OF_PROOF and failure.shared != TEAR_DOWN
