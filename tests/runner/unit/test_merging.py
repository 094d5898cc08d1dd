"""Several runs of one session: for each launch, the last run that tested it counts."""

import pytest

from gpumatrix.results import Case, Failure, LaunchResult, Record, Settings
from gpumatrix.results.runs.merging import merge
from gpumatrix.results.runs.owed import debts_of, unpaid


def run(exit_code, *launches, filter=None, error=None):
    verdict = {0: "passed", 1: "failed", 4: "failed"}.get(exit_code, "incomplete")
    return Record(
        "s", verdict, exit_code=exit_code, error=error, launches=[*launches], settings=Settings(filter=filter)
    )


def passed(name="a", tests="tu"):
    return LaunchResult(name, 1, "passed", cases=[Case(test, "passed") for test in tests])


def failed(name="a", test="t", cause="assertion", **more):
    cases = [Case(test, "failed", ranks={"failed": [0]})] if test else []
    return LaunchResult(name, 1, "failed", cause=cause, failures=[Failure(cause, "no", test=test)], cases=cases, **more)


def skipped():
    return LaunchResult("a", 1, "passed", cases=[Case("t", "skipped"), Case("t2", "passed")])


def unrun(status, name="a", **more):
    return LaunchResult(name, 1, status, **more)


RED, GREEN = run(1, failed()), run(0, passed())
EMPTY_FILTER = run(1, failed(test=None, cause="nothing-ran"), filter="typo")
UNBUILT = run(4, unrun("skipped"), error="the build failed")
HISTORIES = {
    "another launch passes": ([RED, run(0, passed("b"))], "failed 1 failed passed"),
    "it passes": ([run(1, failed(), passed("b")), GREEN], "passed 0 passed passed"),
    "it fails": ([GREEN, RED], "failed 1 failed"),
    "only built": ([RED, run(0, unrun("skipped"))], "failed 1 failed"),
    "only built, after a pass": ([GREEN, run(0, unrun("skipped"))], "passed 0 passed"),
    "left out": ([RED, run(0, unrun("skipped", left_out=True))], "failed 1 failed"),
    "cancelled": ([RED, run(130, unrun("cancelled"))], "incomplete 130 failed"),
    "cancelled, after a pass": ([GREEN, run(130, unrun("cancelled"))], "incomplete 130 cancelled"),
    "fail-fast": ([run(1, failed(), unrun("cancelled", "b")), GREEN], "incomplete 3 passed cancelled"),
    "a waiver expects it": ([RED, run(0, unrun("skipped", failures=failed().failures))], "passed 0 skipped"),
    "a filter empties it": ([RED, run(0, unrun("skipped"), passed("b"), filter="x")], "failed 1 failed passed"),
    "a filter empties all": ([RED, EMPTY_FILTER, run(0, passed(tests="u"), filter="u")], "failed 1 failed"),
    "a mistyped filter": ([GREEN, EMPTY_FILTER, run(0, passed(tests="u"), filter="u")], "passed 0 passed"),
    "another test passes": ([RED, run(0, passed(tests="u"), filter="u")], "failed 1 failed"),
    "that test passes": ([RED, run(0, passed(tests="t"), filter="t")], "passed 0 passed"),
    "that test skips": ([RED, run(0, skipped(), filter="t*")], "failed 1 failed"),
    "that test skips, under the same filter": (
        [run(1, failed(), filter="t*"), run(0, skipped(), filter="t*")],
        "failed 1 failed",
    ),
    "others may be owed": ([run(1, failed(unlisted=True)), run(0, passed(tests="t"), filter="t")], "failed 1 failed"),
    "that test crashed": ([run(1, failed(cause="crash")), run(0, passed(tests="t"), filter="t")], "failed 1 failed"),
    "one of two is mended": (
        [RED, run(1, failed(test="u"), filter="u"), run(0, passed(tests="t"), filter="t")],
        "failed 1 failed",
    ),
    "the build stays broken": ([GREEN, UNBUILT], "failed 4 skipped"),
    "the build is mended": ([UNBUILT, GREEN], "passed 0 passed"),
    "it still does not fit": (
        [run(3, unrun("skipped", left_out=True)), run(0, passed("b"))],
        "incomplete 3 skipped passed",
    ),
}


@pytest.mark.parametrize(("records", "wanted"), HISTORIES.values(), ids=HISTORIES)
def test_what_counts(records, wanted):
    merged = merge(records, records[-1])
    assert " ".join([merged.verdict, str(merged.exit_code), *(each.status for each in merged.launches)]) == wanted


def test_a_result_of_an_earlier_run_says_so_and_keeps_its_error():
    merged = merge([run(3, unrun("cancelled"), error="GPU-1 is lost"), run(0, passed("b"))], run(0))
    assert merged.error == "GPU-1 is lost" and merged.notes[0].startswith("a is from an earlier run, started 1970")


def cases_of(text):
    """A name in brackets is no test, and so has no ranks."""
    words = [word.split("=") for word in text.split()]
    return [Case(name.strip("()"), outcome, ranks={} if "(" in name else {outcome: [0]}) for name, outcome in words]


@pytest.mark.parametrize(
    ("kind", "before", "shared", "now", "owed"),
    [
        ("gtest", "(A.SetUp)=failed A.a=skipped A.b=skipped", "set-up", "A.a=skipped A.b=skipped", "A.a A.b"),
        ("gtest", "(A.SetUp)=failed A.a=skipped A.b=skipped", "set-up", "A.a=skipped A.b=passed", ""),
        ("gtest", "(A.TearDown)=failed A.a=passed A.b=passed", "tear-down", "A.a=skipped A.b=passed", "A.a"),
        ("gtest", "(A.TearDown)=failed A.a=passed A.b=skipped", "tear-down", "A.a=passed A.b=skipped", ""),
        ("pytest", "(a.py)=failed", "set-up", "a.py=skipped", "a.py"),
        ("pytest", "(a.py)=failed", "set-up", "a.py::t=passed", ""),
        ("unittest", "test_a=failed", "set-up", "package.test_a.A.t=passed", ""),
        ("command", "setUpClass=failed", None, "A.t=passed", ""),
        ("pytest", "t[1]=failed t[2]=passed", None, "t[2]=passed", "t[1]"),
        ("pytest", "t[1]=failed t[2]=passed", None, "t[3]=passed t[2]=passed", ""),
        ("ctest", "g=failed", None, "g::A.a=passed", ""),
    ],
)
def test_what_a_later_run_still_owes(kind, before, shared, now, owed):
    cases = cases_of(before)
    failures = [Failure("assertion", "no", test=cases[0].name, shared=shared)]
    red = LaunchResult("a", 1, "failed", kind=kind, cases=cases, failures=failures)
    assert sorted(unpaid(debts_of(red), cases_of(now), is_same_code=True)) == owed.split()
