"""One test's recent results, and what they say of it."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime

from gpumatrix.errors import plural

RECENT = 40  # results of each test that are counted
PASSED, FAILED, FLAKY = "P", "F", "R"
WORDS = {PASSED: "passed", FAILED: "failed", FLAKY: "flaky"}


@dataclass(frozen=True)
class Track:
    # A letter for each result, the newest last. A small one ran on the same code as the one before it.
    letters: str
    passed_at: str | None = None  # the code of its last pass: a commit, and "+DIGEST" for uncommitted changes
    passed_on: float | None = None  # Unix time

    @property
    def runs(self) -> int:
        return len(self.letters)

    @property
    def failed(self) -> int:
        return self.letters.upper().count(FAILED)

    @property
    def flaky(self) -> int:
        """The runs in which it passed only on a retry."""
        return self.letters.upper().count(FLAKY)

    @property
    def flakes(self) -> int:
        """How often it has begun to fail by chance. One stretch of failures, on other code, was a bug."""
        stretches = len(re.findall("F+", self.letters.upper()))
        changed_alone = re.search("[PpRr]f|[Ff][pr]", self.letters)
        return self.flaky + (stretches if stretches > 1 or changed_alone else 0)

    def describe(self) -> str:
        """For a test that has just failed."""
        if not self.failed and not self.flaky:
            return f"new: {self._last_pass()}"
        text = f"failed {self.failed + self.flaky} of the last {plural(self.runs, 'run')}"
        if self.flaky:
            text += f", and passed a retry in {self.flaky} of them"
        return f"{text}; {self._last_pass()}" if self.letters[-1].upper() == FAILED else text

    def _last_pass(self) -> str:
        if self.passed_on is None:
            return "it has never passed here"
        commit, changed, _ = (self.passed_at or "").partition("+")
        if not commit:
            return f"last passed on {datetime.fromtimestamp(self.passed_on, UTC):%Y-%m-%d %H:%M} UTC"
        return f"last passed at {commit[:7]}{' with uncommitted changes' if changed else ''}"
