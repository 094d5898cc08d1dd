"""Attempts, retries, splits and CTest's tests, from the command line to the record, on a scripted agent."""

import pytest
from scripted import Plain, ScriptedRun, Suite, ctest_test

GTEST = 'gtest = "suite", ranks = 2'
CTEST = 'ctest = "."'
ON_TWO = "mpirun -n 2"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    return ScriptedRun(tmp_path, monkeypatch, capsys)


def outcomes(result):
    cases = result.launches("s")["a"]["cases"]
    return {case["name"]: "flaky" if case.get("flaky") else case["outcome"] for case in cases}


def purposes(result):
    return [attempt["purpose"] for attempt in result.launches("s")["a"]["attempts"]]


def test_a_crash_costs_one_attempt_and_no_other_test(run):
    result = run(GTEST, suite=Suite({"S.a": "passes", "S.b": "crashes", "S.c": "fails", "S.d": "skips"}))
    assert outcomes(result) == {"S.a": "passed", "S.b": "failed", "S.c": "failed", "S.d": "skipped"}
    assert (result.code, purposes(result)) == (1, ["first", "resume", "diagnosis"])
    failures = result.launches("s")["a"]["failures"]
    assert [(each["cause"], each["rank"], each["log"]) for each in failures] == [
        ("crash", 1, "a/rank-1.log"),
        ("assertion", 1, "a/attempt-2/rank-1.log"),
    ]


@pytest.mark.parametrize(
    ("does", "options", "code", "outcome"),
    [
        ("fails passes", (), 0, "flaky"),
        ("crashes fails passes", (), 0, "flaky"),
        ("fails passes", ("--fail-flaky",), 1, "flaky"),
        ("fails fails fails passes", (), 1, "failed"),
        ("fails skips", (), 1, "failed"),
    ],
)
@pytest.mark.parametrize("start", ["whole", "split", "ctest"])
def test_a_retry_is_judged_alike_in_every_kind_of_part(run, start, does, options, code, outcome):
    keys = {"whole": GTEST, "split": f"{GTEST}, split = 2", "ctest": CTEST}[start]
    suite, tests = Suite({"S.a": does, "S.b": "passes"}), [ctest_test("t", f"{ON_TWO} suite")]
    result = run(f"{keys}, retries = 2", *options, ctest=tests, suite=suite)
    prefix = "t::" if start == "ctest" else ""
    assert (result.code, outcomes(result)) == (code, {f"{prefix}S.a": outcome, f"{prefix}S.b": "passed"}), result


@pytest.mark.parametrize("keys", [f"{GTEST}, split = 2", CTEST])
@pytest.mark.parametrize(
    ("demand", "cause"),
    [
        ('must-pass = "*S.a"', None),
        ('must-pass = "*S.z"', "nothing-ran"),
        ('expect = "said"', None),
        ('expect = "no"', "nothing-ran"),
    ],
)
def test_what_a_launch_must_show_is_asked_of_all_its_parts_together(run, keys, demand, cause):
    suite, tests = (
        Suite({"S.a": "passes", "S.b": "passes"}, "said"),
        [ctest_test("t", "suite"), ctest_test("u", "plain")],
    )
    result = run(f"{keys}, {demand}", ctest=tests, suite=suite, plain=Plain(0))
    assert (result.code, result.launches("s")["a"].get("cause")) == (int(bool(cause)), cause), result


def test_a_split_runs_each_test_once_and_keeps_their_order(run):
    suite = Suite({f"S.t{number}": "crashes" if number == 2 else "passes" for number in range(7)})
    result = run(f"{GTEST}, split = 3, diagnose = false", suite=suite)
    assert list(outcomes(result)) == list(suite.tests) and set(suite.turns.values()) == {1}
    assert [name for name, outcome in outcomes(result).items() if outcome != "passed"] == ["S.t2"]


@pytest.mark.parametrize("keys", [GTEST, CTEST])
def test_failed_runs_only_what_is_owed(run, keys):
    suite, plain = Suite({"S.a": "fails passes", "S.b": "passes"}), Plain(0)
    script = {"ctest": [ctest_test("t", "suite"), ctest_test("u", "plain")], "suite": suite, "plain": plain}
    assert [run(keys, *options, **script).code for options in ((), ("--failed",))] == [1, 0]
    assert (suite.turns["S.b"], plain.started) == (2, int(keys == CTEST))  # for gtest, in a confirmation


@pytest.mark.parametrize(
    ("properties", "start", "outcome"),
    [
        ({}, 0, "passed"),
        ({}, 3, "failed"),
        ({"WILL_FAIL": True}, 1, "passed"),
        ({"WILL_FAIL": True}, 0, "failed"),
        ({"WILL_FAIL": True}, -11, "failed"),
        ({"SKIP_RETURN_CODE": 77}, 77, "skipped"),
        ({"SKIP_REGULAR_EXPRESSION": ["no GPU"]}, (1, "no GPU"), "skipped"),
        ({"PASS_REGULAR_EXPRESSION": ["done"]}, (1, "done"), "passed"),
        ({"PASS_REGULAR_EXPRESSION": ["done"]}, (0, "other"), "failed"),
        ({"FAIL_REGULAR_EXPRESSION": ["NaN"]}, (0, "NaN"), "failed"),
        ({"DISABLED": True}, 1, "skipped"),
    ],
)
def test_a_property_decides_its_own_test(run, properties, start, outcome):
    tests = [ctest_test("t", "program", **properties), ctest_test("u", "good")]
    result = run(CTEST, ctest=tests, program=Plain(start), good=Plain(0))
    assert (result.code, outcomes(result)) == (int(outcome == "failed"), {"t": outcome, "u": "passed"}), result


@pytest.mark.parametrize(
    ("properties", "starts", "outcome"),
    [
        ({}, (1, 0), "flaky"),
        ({"WILL_FAIL": True}, (0, 1), "flaky"),
        ({"PASS_REGULAR_EXPRESSION": ["done"]}, (0, (0, "done")), "flaky"),
        ({"SKIP_RETURN_CODE": 77}, (1, 77), "failed"),
    ],
)
def test_properties_apply_to_a_retry_too(run, properties, starts, outcome):
    result = run(f"{CTEST}, retries = 1", ctest=[ctest_test("t", "program", **properties)], program=Plain(*starts))
    assert (result.code, outcomes(result)) == (int(outcome == "failed"), {"t": outcome}), result
    assert purposes(result) == ["first", "retry"]


def test_a_test_that_times_out_gets_a_whole_timeout_for_its_retry(run):
    tests = [ctest_test("t", "suite", TIMEOUT=5)]
    suite = Suite({"S.a": "passes", "S.b": "times-out passes"})
    result = run(f"{CTEST}, retries = 1", ctest=tests, suite=suite)
    assert (result.code, outcomes(result)) == (0, {"t::S.a": "passed", "t::S.b": "flaky"}), result


def test_a_failed_set_up_holds_back_only_the_tests_that_need_it(run):
    tests = [
        ctest_test("up", "bad", FIXTURES_SETUP=["f"]),
        ctest_test("uses", "good", FIXTURES_REQUIRED=["f"], DEPENDS=["up"]),
        ctest_test("down", "good", FIXTURES_CLEANUP=["f"], DEPENDS=["uses"]),
    ]
    expected = {"up": "failed", "uses": "unfinished", "down": "passed"}
    result = run(CTEST, ctest=tests, bad=Plain(1), good=Plain(0))
    assert (result.code, outcomes(result)) == (1, expected)
    waived = run(
        CTEST, ctest=tests, waivers='{ test = "up", action = "xfail", reason = "r" }', bad=Plain(1), good=Plain(0)
    )
    assert (waived.code, outcomes(waived)) == (1, expected | {"up": "xfailed"})  # one test still has no result


@pytest.mark.parametrize(
    ("waived", "does", "code"),
    [("t", "crashes", 0), ("t::S.a", "fails", 0), ("t::S.a", "crashes", 1), ("u", "fails", 1)],
)
def test_a_waiver_for_a_case_excuses_only_an_assertion(run, waived, does, code):
    tests, waiver = (
        [ctest_test("t", "suite"), ctest_test("u", "good")],
        f'{{ test = "{waived}", action = "xfail", reason = "r" }}',
    )
    result = run(CTEST, ctest=tests, waivers=waiver, suite=Suite({"S.a": does, "S.b": "passes"}), good=Plain(0))
    assert result.code == code, result


@pytest.mark.parametrize(
    ("tests", "options"),
    [([], ()), ([ctest_test("t", "good")], ("--filter", "other")), ([ctest_test("t", "good", DISABLED=True)], ())],
)
def test_a_ctest_launch_in_which_nothing_passes_is_red(run, tests, options):
    result = run(CTEST, *options, ctest=tests, good=Plain(0))
    assert (result.code, result.launches("s")["a"]["cause"]) == (1, "nothing-ran"), result


def test_a_retry_is_resumed_like_a_first_try_and_must_run_every_test(run):
    suite = Suite({"S.a": "fails passes", "S.known": "strands", "S.c": "passes"})
    waiver = '{ test = "S.known", action = "xfail", reason = "r" }'
    result = run(f"{CTEST}, retries = 1", ctest=[ctest_test("t", f"{ON_TWO} suite")], waivers=waiver, suite=suite)
    assert (result.code, outcomes(result)) == (0, {"t::S.a": "flaky", "t::S.known": "xfailed", "t::S.c": "passed"})
    assert purposes(result) == ["first", "resume", "retry", "resume", "confirmation"]


def test_a_pass_expression_may_excuse_the_end_of_a_retry(run):
    tests = [ctest_test("t", "suite", PASS_REGULAR_EXPRESSION=["1 FAILED TEST"])]
    suite = Suite({"S.a": "crashes fails"}, " 1 FAILED TEST")
    result = run(f"{CTEST}, retries = 1", ctest=tests, suite=suite)
    assert (result.code, outcomes(result)) == (0, {"t": "flaky"}), result


def test_a_forbidden_line_fails_each_test_that_prints_it_and_is_not_retried(run):
    tests = [ctest_test(name, program) for name, program in (("t", "bad"), ("u", "bad"), ("v", "good"))]
    bad = Plain((0, "BAD"))
    result = run(f'{CTEST}, forbid = "BAD", retries = 1, must-pass = "w"', ctest=tests, bad=bad, good=Plain(0))
    assert (outcomes(result), bad.started) == ({"t": "failed", "u": "failed", "v": "passed"}, 2), result
    causes = [failure["cause"] for failure in result.launches("s")["a"]["failures"]]
    assert causes == ["transport", "transport", "nothing-ran"]


@pytest.mark.parametrize(("starts", "code", "outcome"), [((1, 0), 0, "flaky"), ((1, 2), 1, "failed")])
def test_a_command_is_retried_as_a_whole(run, starts, code, outcome):
    result = run('command = "program", retries = 1', program=Plain(*starts))
    assert (result.code, outcomes(result), purposes(result)) == (code, {"a": outcome}, ["first", "retry"])


def test_a_retry_that_runs_nothing_does_not_take_its_test_out_of_a_filtered_launch(run):
    class Vanishing(Suite):
        def answer(self, job):
            return Plain(0).answer(job) if self.turns else super().answer(job)

    tests = [ctest_test("t", "first"), ctest_test("u", "second")]
    programs = {"first": Vanishing({"S.a": "fails"}), "second": Suite({"S.a": "passes"})}
    result = run(f"{CTEST}, retries = 1", "--filter", "*::S.a", ctest=tests, **programs)
    assert (result.code, outcomes(result)) == (1, {"t::S.a": "failed", "u::S.a": "passed"}), result


@pytest.mark.parametrize("waivers", ["", '{ test = "t", action = "xfail", reason = "r" }'])
def test_neither_a_retry_nor_a_waiver_hides_a_forbidden_line(run, waivers):
    program = Plain((1, "BAD")) if waivers else Plain(1, (0, "BAD"))
    result = run(
        f'{CTEST}, forbid = "BAD", retries = 1', ctest=[ctest_test("t", "program")], waivers=waivers, program=program
    )
    assert [failure["cause"] for failure in result.launches("s")["a"]["failures"]] == ["exit", "transport"], result
