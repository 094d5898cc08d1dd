"""Retries, against made-up ranks whose tests go wrong a given number of times."""

from collections import Counter
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st
from made_up_ranks import HEALTHY, events_of
from test_next_attempt import programs
from test_verdict import add_attempt, judge_ledgers, launch_of, seeded

from gpumatrix.plan.attempts import next_attempt
from gpumatrix.verdict.ledger.ledger import Ledger
from gpumatrix.verdict.ledger.part import Part


@seeded
@given(programs(), st.lists(st.integers(1, 4), min_size=12, max_size=12), st.integers(0, 3), st.booleans())
def test_a_test_is_flaky_if_it_has_a_turn_left_and_otherwise_red(program, bad_turns, retries, fail_flaky):
    tests = [replace(each, does=each.does.replace("times-out", "fails")) for each in program.tests]
    bad = {test.name: 0 if test.does in HEALTHY else turns for test, turns in zip(tests, bad_turns, strict=False)}
    launch = replace(launch_of(program.kind, program.ranks), retries=retries, fail_flaky=fail_flaky, test_timeout=5)
    ledger, turns = Ledger(Part(launch)), Counter()
    while attempt := next_attempt(launch, ledger.progress):
        assert len(ledger.progress.made) < 5 * len(tests) + 5, "the attempts do not end"
        now = [replace(each, does="passes") if 0 < bad[each.name] <= turns[each.name] else each for each in tests]
        counted = Counter() if attempt.purpose == "confirmation" else turns
        add_attempt(ledger, attempt, events_of(replace(program, tests=now, bad_suites=set()), attempt, counted))
    result = judge_ledgers(ledger)

    flaky, red = {name for name in bad if 0 < bad[name] <= retries}, {name for name in bad if bad[name] > retries}
    assert turns == {name: min(count, retries) + 1 for name, count in bad.items()}
    assert {case.name for case in result.cases if case.flaky and case.outcome == "passed"} == flaky
    assert {case.name for case in result.cases if case.outcome == "failed"} == red
    assert {failure.test for failure in result.failures if failure.test} == red | (flaky if fail_flaky else set())
    assert flaky <= {failure.test for failure in (*result.failures, *(result.retried or ()))}
    is_green = not red and not (flaky and fail_flaky) and any(test.does != "skips" for test in tests)
    assert result.status == ("passed" if is_green else "failed"), result.failures
