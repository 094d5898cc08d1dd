"""The one function that turns all that became of a session into its verdict and exit code."""

import copy
import signal

import pytest

from gpumatrix.errors import BuildFailed, Unavailable
from gpumatrix.manifest import parse_manifest
from gpumatrix.matrix import expand
from gpumatrix.plan.options import Options
from gpumatrix.plan.placement import Plan
from gpumatrix.results import Case, Failure, LaunchResult
from gpumatrix.verdict.session import SessionFacts, judge_session

LAUNCHES = [{"name": name, "pytest": "t"} for name in "ab"]
(SESSION,) = expand(parse_manifest({"suites": {"s": {"launches": LAUNCHES}}}, "test"))
FULL_DISK = Unavailable("the disk is full")


def passed(name):
    return LaunchResult(name, 1, "passed", cases=[Case("t", "passed")])


def failed(name, cause="assertion"):
    cases = [] if cause == "nothing-ran" else [Case("t", "failed")]
    return LaunchResult(name, 1, "failed", cause=cause, failures=[Failure(cause, "no")], cases=cases)


def judged(*results, left_out=(), options=None, **facts):
    plan = Plan(SESSION, "cpu", left_out=dict.fromkeys(left_out, "needs 8 GPUs"))
    before = copy.deepcopy(results)
    verdict = judge_session(plan, options or Options(), SessionFacts({each.name: each for each in results}, **facts))
    assert results == before
    return verdict


def in_short(verdict):
    return " ".join([verdict.verdict, str(verdict.exit_code), *(launch.status for launch in verdict.launches)])


@pytest.mark.parametrize(
    ("results", "facts", "wanted"),
    [
        ([passed("a"), passed("b")], {}, "passed 0 passed passed"),
        ([passed("a"), failed("b")], {}, "failed 1 passed failed"),
        ([passed("a")], {}, "incomplete 3 passed cancelled"),
        ([failed("a")], {}, "failed 1 failed cancelled"),
        ([passed("a")], {"left_out": "b"}, "incomplete 3 passed skipped"),
        ([passed("a")], {"left_out": "b", "options": Options(allow_skips=True)}, "passed 0 passed skipped"),
        ([], {"left_out": "ab", "options": Options(allow_skips=True)}, "incomplete 0 skipped skipped"),
        ([], {"error": BuildFailed("no")}, "failed 4 cancelled cancelled"),
        ([failed("a")], {"signal": signal.SIGINT}, "incomplete 130 failed cancelled"),
        ([passed("a"), passed("b")], {"write_error": FULL_DISK}, "incomplete 3 passed passed"),
    ],
)
def test_the_verdict_and_the_exit_code(results, facts, wanted):
    assert in_short(judged(*results, **facts)) == wanted


def test_a_filter_may_empty_some_launches_but_not_all():
    filtered = Options(filter="t")
    assert in_short(judged(passed("a"), failed("b", "nothing-ran"), options=filtered)) == "passed 0 passed skipped"
    assert in_short(judged(passed("a"), failed("b", "nothing-ran"))) == "failed 1 passed failed"
    empty = [failed(name, "nothing-ran") for name in "ab"]
    assert in_short(judged(*empty, options=filtered)) == "failed 1 failed failed"


def test_a_fault_of_the_machine_is_no_verdict_on_the_tests():
    verdict = judged(passed("a"), failed("b"), machine_faults={"b": "GPU-1 is lost"}, error=Unavailable("lost"))
    lost = verdict.launches[1]
    assert in_short(verdict) == "incomplete 3 passed cancelled"
    assert (lost.reason, lost.cause, lost.cases) == ("GPU-1 is lost", None, [])


def test_a_failed_test_counts_before_a_fault_of_the_machine_which_is_still_told():
    sick = {"machine_faults": {"b": "GPU-1 is lost"}, "error": Unavailable("GPU-1 is lost")}
    verdict = judged(failed("a"), **sick)
    assert (in_short(verdict), str(verdict.error)) == ("failed 1 failed cancelled", "GPU-1 is lost")
    assert judged(failed("a"), error=BuildFailed("no")).exit_code == 4
    assert judged(failed("a", "nothing-ran"), options=Options(filter="t"), **sick).exit_code == 3


def test_a_launch_that_never_started_says_why():
    assert judged(failed("a"), why_cancelled="--fail-fast").launches[1].reason == "--fail-fast"
    assert judged(error=BuildFailed("no")).launches[1].reason == "an error kept it from running"
