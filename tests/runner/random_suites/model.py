"""Says when a verdict may be green, and when it must be. It uses none of gpumatrix's code.

It goes by a suite's faults and by its *journal*, in which the ranks themselves note what each test did on each turn.
"""

from random_suites.scenarios import MAY_FAIL, MUST_FAIL, SUITES, TESTS

FATAL = ("crash", "exit")


def check(scenario, journals, run_codes, report_code):
    """`journals` holds, for the first run and for all runs together, each launch's actions by test and rank."""
    after_first, after_all = journals
    if not scenario.shards and run_codes[0] == 0:
        (suite,) = scenario.suites
        may_be_flaky = suite.retries > 0 and not scenario.fail_flaky
        assert not (why := why_not_green(suite, after_first[suite.name], may_be_flaky)), f"the run is green: {why}"
    if report_code == 0:
        may_be_made_up = scenario.later_runs and len(scenario.suites) == 1  # by a run of the whole launch
        assert scenario.shards != [2] or may_be_made_up, "the report is green without a shard"
        for suite in scenario.suites:
            assert not (why := why_not_green(suite, after_all[suite.name], True)), f"the report is green: {why}"
    if scenario.fail_flaky or scenario.shards == [2]:
        return
    if all(is_healthy(suite, suite.retries) for suite in scenario.suites):
        assert not any(run_codes[: len(scenario.shards) or 1]), "a healthy run is red"
    reruns = len(scenario.later_runs)
    if set(scenario.later_runs) <= {"failed"} and all(
        is_healthy(each, each.retries + reruns) for each in scenario.suites
    ):
        assert report_code == 0, "the report of healthy runs is red"


def why_not_green(suite, journal, may_be_flaky):
    selected = [test for test in TESTS if suite.waivers.get(test) != "skip"]
    if any(test in selected for test in SUITES.get(suite.bad_set_up, ())):
        return "a shared set-up fails"
    for test in selected:
        by_rank = [journal.get((test, rank), []) for rank in range(suite.ranks)]
        if why := _why_test_is_red(suite, test, by_rank, may_be_flaky):
            return f"{test} {why}"
        lasts = {actions[-1] for actions in by_rank if actions}
        if test == suite.spoils_tear_down and lasts.isdisjoint(FATAL):
            return "a shared tear-down fails"
        # What a failed test does to the exit status is its own failure. For CTest, the program is the test.
        is_own = test == MUST_FAIL.get(suite.framework) or (suite.framework == "ctest" and "" in suite.waivers)
        if test == suite.spoils_main and lasts <= {"pass", "skip"} and not is_own:
            return "the check in main fails"
        if test == suite.must_pass and "pass" not in lasts and not _is_waived(suite, test):
            return "must-pass is not met"
    if all(set(actions) <= {"skip"} for actions in journal.values()):
        return "nothing ran"
    return None


def _why_test_is_red(suite, test, by_rank, may_be_flaky):
    if "" in suite.waivers and any(actions and actions[-1] in FATAL for actions in by_rank):
        return None  # which also ends the other ranks
    if not all(by_rank):
        return "has not run on every rank"
    is_marked = test in (MAY_FAIL.get(suite.framework), MUST_FAIL.get(suite.framework))
    excused = {"pass", "skip", *(["fail"] if is_marked or _is_waived(suite, test) else [])}
    for actions in by_rank:
        since_pass = "".join(f" {each}" for each in actions).rpartition(" pass")[2].split()
        if actions[-1] == "signal":
            return "was interrupted"
        unexcused = {*(since_pass if may_be_flaky else actions)} - excused - {"signal"}
        if unexcused and "" not in suite.waivers and not ("fail" in excused and actions[-1] == "fail" and may_be_flaky):
            return f"has not made good its {min(unexcused)}"
    passes_everywhere = all(actions[-1] == "pass" and "fail" not in actions for actions in by_rank)
    if test == MUST_FAIL.get(suite.framework) and passes_everywhere and not _is_waived(suite, test):
        return "passes, although it must fail"
    return None


def _is_waived(suite, test):
    return "xfail" in (suite.waivers.get(test), suite.waivers.get(""))


def is_healthy(suite, second_chances):
    """Says whether each fault has an excuse that is sure to cover it."""
    if suite.bad_set_up or suite.spoils_tear_down or suite.spoils_main or "" in suite.waivers:
        return False
    steady = {test for test in TESTS if suite.turns[test] == ["pass"] and test not in suite.waivers}
    steady -= {*suite.skipped_everywhere, MUST_FAIL.get(suite.framework)}
    if not steady or (suite.must_pass and suite.must_pass not in steady):
        return False
    return all(_is_test_healthy(suite, test, second_chances) for test in TESTS)


def _is_test_healthy(suite, test, second_chances):
    *earlier, last = turns = suite.turns[test]
    if test in suite.skipped_everywhere or suite.waivers.get(test) == "skip":
        return True
    if test == MUST_FAIL.get(suite.framework):
        return turns == ["fail"]
    if test == MAY_FAIL.get(suite.framework) or test in suite.waivers:
        return turns in (["fail"], ["pass"], ["skip"])
    is_flaky = last == "pass" and set(earlier) <= {"fail", *FATAL} and len(earlier) <= second_chances
    return is_flaky or turns == ["skip"]
