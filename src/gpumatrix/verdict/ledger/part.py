"""A part of a launch: the tests that one set of ranks is to run."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpumatrix.manifest.tables import Waiver
from gpumatrix.matrix import Launch
from gpumatrix.supervisor.protocol import Job
from gpumatrix.verdict.ledger.outcome import AttemptOutcome


@dataclass(frozen=True, eq=False)
class Part:
    """A whole launch, or one of its splits. A subclass stands for one test of a test driver, such as CTest."""

    launch: Launch  # what its ranks run
    tests: Sequence[str] = ()  # empty: all that the launch selects
    # The driver's name for it. A named part is a case in its own right, with its own timeout.
    name: str | None = None
    folder: str = ""  # for its logs, within the launch's folder
    waiver: Waiver | None = None  # that expects it to fail
    unconfirmed: Sequence[str] = ()  # further tests, which have passed in an earlier run; see `confirmation.py`

    @property
    def is_retried_whole(self) -> bool:
        """Whether a retry is a new *try* of all of it. Otherwise a retry runs only the tests that have failed."""
        return self.name is not None or not self.launch.framework.streams

    def adjust(self, job: Job) -> None:
        """Changes the job in ways for which a launch has no key."""

    def review(self, outcome: AttemptOutcome, folder: str) -> AttemptOutcome:
        """Applies the driver's own rules to an attempt that ran the whole part, and has its logs in that folder."""
        return outcome

    def review_resumed(self, outcome: AttemptOutcome, folder: str) -> AttemptOutcome:
        """Does the same for an attempt that ran only the tests that were left."""
        return outcome

    @property
    def may_excuse_cases(self) -> bool:
        """Whether only its review can tell if a failed case is a failure."""
        return False

    def case_name(self, case: str | None, is_alone: bool) -> str | None:
        """Returns the name that a case of this part has in the launch. None stands for the part itself."""
        return case
