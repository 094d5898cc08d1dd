"""The ledger and the choice of the next attempt, against made-up ranks with any faults."""

from collections import Counter
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_ranks import ENDS_THE_ATTEMPT, HEALTHY, Behaviour, Program, ending, events_of, whole_test
from test_verdict import add_attempt, judge_ledgers, launch_of

from gpumatrix.manifest.tables import Waiver
from gpumatrix.plan.attempts import MOST_DIAGNOSES, next_attempt, why_not_diagnosed
from gpumatrix.verdict.ledger.ledger import Ledger
from gpumatrix.verdict.ledger.part import Part


@st.composite
def programs(draw):
    kind, ranks = draw(st.sampled_from(["gtest", "pytest"])), draw(st.integers(2, 4))
    actions = st.sampled_from([*HEALTHY, "passes", "passes", "fails", *ENDS_THE_ATTEMPT])
    tests = [
        Behaviour(f"S{number // 3}.t{number}", draw(actions), draw(st.integers(0, ranks - 1)), draw(st.integers(0, 2)))
        for number in range(draw(st.integers(1, 12)))
    ]
    bad_suites = draw(st.sets(st.sampled_from(["S0", "S1", "S2"]), max_size=1)) if kind == "gtest" else set()
    return Program(kind, ranks, tests, bad_suites)


def run(program, resume=True):
    launch = replace(launch_of(program.kind, program.ranks), resume=resume, test_timeout=5)
    ledger, on_all_ranks = Ledger(Part(launch)), Counter()
    while attempt := next_attempt(launch, ledger.progress):
        assert len(ledger.progress.made) <= len(program.tests) + 1 + MOST_DIAGNOSES, "the attempts do not end"
        assert attempt.purpose == "listing" or ledger.progress.seconds + attempt.timeout <= launch.timeout
        add_attempt(ledger, attempt, events_of(program, attempt, on_all_ranks))
    return judge_ledgers(ledger), on_all_ranks, ledger.progress.made


def expected_outcomes(program, resume):
    """None for a test that lost its turn: a rank that went on may have failed it."""
    outcomes, is_over = {}, False
    for test in program.tests:
        suite = test.name.partition(".")[0]
        if is_over:
            outcomes[test.name] = None
        elif suite in program.bad_suites:
            outcomes[test.name], is_over = None, not resume
        else:
            outcomes[test.name] = {"passes": "passed", "skips": "skipped"}.get(test.does, "failed")
            is_over = test.does == "times-out" or (test.does in ENDS_THE_ATTEMPT and not resume)
    return outcomes


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(programs(), st.booleans())
def test_for_any_faults_every_test_ends_with_one_result_and_the_attempts_end(program, resume):
    result, on_all_ranks, made = run(program, resume)
    wanted = expected_outcomes(program, resume)
    cases = [case for case in result.cases if not case.name.endswith("set-up")]
    assert sorted(case.name for case in cases) == sorted(wanted)
    for case in cases:
        assert case.outcome in ([wanted[case.name]] if wanted[case.name] else ["unfinished", "failed"]), case
    assert on_all_ranks == {name: 1 for name, outcome in wanted.items() if outcome}
    assert {case.name for case in result.cases if case.outcome == "failed"} == {
        failure.test for failure in result.failures if failure.test
    }
    is_green = set(wanted.values()) in ({"passed"}, {"passed", "skipped"})
    assert result.status == ("passed" if is_green else "failed")
    assert len(made) == 1 or not is_green
    assert sum(attempt.purpose == "diagnosis" for attempt in made) <= MOST_DIAGNOSES


def test_a_program_that_ignores_the_selection_is_not_started_for_ever():
    program = Program("gtest", 2, [Behaviour("S.a", "crashes", 0, 0), Behaviour("S.b", "passes", 0, 0)], set())
    launch = replace(launch_of("gtest", 2), diagnose=False)
    ledger = Ledger(Part(launch))
    while attempt := next_attempt(launch, ledger.progress):
        add_attempt(ledger, attempt, events_of(program, replace(attempt, tests=None), Counter()))
    assert [attempt.purpose for attempt in ledger.progress.made] == ["first", "listing", "resume"]
    assert judge_ledgers(ledger).cases[1].message == "not run: the last attempt gave no new result"


def waived_launch(*attempts):
    """S.known is expected to fail. Each attempt gets the next list of events."""
    launch = replace(launch_of("gtest", 2), waivers=(Waiver("xfail", "known", test="S.known"),))
    ledger = Ledger(Part(launch))
    for events in attempts:
        add_attempt(
            ledger,
            next_attempt(launch, ledger.progress),
            [{"event": "tests-started", "rank": rank} for rank in (0, 1)] + events,
        )
    assert next_attempt(launch, ledger.progress) is None
    return judge_ledgers(ledger)


STRANDED = {"event": "stopping", "reason": "stranded"}


def test_an_expected_failure_is_not_excused_while_later_tests_may_be_lost():
    first = [*whole_test(0, "S.a"), *whole_test(1, "S.a"), *whole_test(0, "S.known", "failed")]
    first += [{"event": "test-started", "rank": 1, "test": "S.known"}, STRANDED]
    healthy = [Behaviour("S.a", "passes", 0, 0)]
    alone = [*whole_test(0, "S.a"), *whole_test(1, "S.a"), *ending(Program("gtest", 2, healthy, set()), healthy)]
    alone[:0] = [{"event": "tests-started", "rank": rank} for rank in (0, 1)]
    listing = [{"event": "tests-listed", "rank": 0, "tests": ["S.a", "S.known"]}]
    assert waived_launch(first, listing, alone).status == "passed"
    assert waived_launch(first, []).status == "failed"


def test_an_expected_failure_that_holds_up_no_rank_takes_no_blame_from_a_real_one():
    names = ["S.a", "S.known", "S.b"]
    first = [{"event": "test-started", "rank": 1, "test": "S.a"}, *whole_test(0, "S.a")]
    first += [*whole_test(0, "S.known", "failed"), *whole_test(0, "S.b", "failed"), STRANDED]
    healthy = [Behaviour(name, "passes", 0, 0) for name in names[:2]]
    again = [event for test in healthy for rank in (0, 1) for event in whole_test(rank, test.name)]
    again += ending(Program("gtest", 2, healthy, set()), healthy)
    result = waived_launch(first, [{"event": "tests-listed", "rank": 0, "tests": names}], again)
    assert (result.status, result.test) == ("failed", "S.b")
    assert "S.known failed while its ranks were out of step, but not with fresh ranks" in result.notes


def test_a_plain_program_says_why_its_kernel_is_not_looked_for():
    launch = launch_of("command", 2)
    assert "without a test framework" in why_not_diagnosed(launch, Ledger(Part(launch)).progress, None)
