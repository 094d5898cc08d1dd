"""Finds the failures that a test runner has printed, in a test whose cases are not followed.

That is one behind a script, or one of Python's with regular expressions. Its exit status stands for all its failures.
"""

import re
from collections.abc import Sequence

from gpumatrix.ctest import expressions

# Each has the words of gtest, pytest and unittest. pytest prints alike for a shared fixture and a test's own.
_SHARED = re.compile(
    r"^\[  FAILED  \] .*: SetUpTestSuite or TearDownTestSuite"
    r"|^_+ ERROR at (setup|teardown) of .*"
    r"|^ERROR: (setUp|tearDown)(Class|Module) .*",
    re.MULTILINE,
)
_NOT_LOADED = re.compile(r"^_+ (ERROR collecting .*) _", re.MULTILINE)
_SUMMARY = re.compile(
    r"^ ?\d+ FAILED TESTS?$|^(=+ )?\d+ failed\b.* in [\d.]+s.*|^FAILED \((failures|errors)=\d+.*", re.MULTILINE
)
_FIRST_REPORT = re.compile(r"^(.*: Failure|=+ FAILURES =+|={70})$", re.MULTILINE)
_COUNT = re.compile(r"(\d+) (?:FAILED|failed)|(?<!expected )(?:failures|errors)=(\d+)")
_OF_OTHERS = re.compile(r"\[ +(?:RUN|OK|PASSED|SKIPPED) +\].*|\d+ (?:passed|skipped).*|skipped=\d+|Ran \d+ tests?.*")


def unexcused_line(output: str, excusing: Sequence[str] | None) -> str | None:
    """Returns the line that tells of a failure which these expressions are not about. None stands for WILL_FAIL."""
    if shared := _SHARED.search(output):
        return shared[0].strip("_ ")
    if excusing is None:
        unloaded = _NOT_LOADED.search(output)
        return unloaded[1] if unloaded else None
    if not (summary := _SUMMARY.search(output)):
        return None
    first = _FIRST_REPORT.search(output, 0, summary.start()) or summary
    is_alone = sum(int(failed or errors) for failed, errors in _COUNT.findall(summary[0])) == 1
    report = output[first.start() : summary.end()] if is_alone else summary[0]
    of_others = "\n".join(_OF_OTHERS.findall(output))
    return None if expressions.tell_apart(excusing, f"{report}\n", f"{of_others}\n") else summary[0].strip("= ")
