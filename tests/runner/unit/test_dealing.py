"""Shards and splits cover every test exactly once."""

from collections import Counter
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st
from made_up_ranks import events_of
from test_next_attempt import expected_outcomes, programs
from test_verdict import add_attempt, judge_ledgers, launch_of, seeded

from gpumatrix.machine.scheduler import Limits, ResourceRequest, Scheduler
from gpumatrix.manifest import parse_manifest
from gpumatrix.matrix import expand
from gpumatrix.plan.attempts import next_attempt
from gpumatrix.plan.shards import Division, Timing, WorkQueue, deal, divide, share_of
from gpumatrix.verdict.ledger.ledger import Ledger
from gpumatrix.verdict.ledger.part import Part

SECONDS = st.floats(0, 1000)
SPLITS = st.sampled_from([1, 1, 2, 3, "auto"])


@st.composite
def suites(draw):
    """The sessions, each launch's tests, and timings of some launches and of one that is gone."""
    tables = {
        f"s{suite}": {
            "launches": [
                {"name": f"l{number}", "gtest": "t", "gpus": draw(st.integers(0, 8)), "split": draw(SPLITS)}
                for number in range(draw(st.integers(1, 5)))
            ]
        }
        for suite in range(draw(st.integers(1, 4)))
    }
    sessions = expand(parse_manifest({"suites": tables}, "test"))
    labels = [f"{session.name}/{launch.name}" for session in sessions for launch in session.launches]
    tests = {label: [f"S.t{number}" for number in range(draw(st.integers(1, 12)))] for label in labels}
    timings = st.builds(Timing, SECONDS, st.integers(0, 8), st.dictionaries(st.sampled_from(["S.t0", "S.t3"]), SECONDS))
    return sessions, tests, draw(st.dictionaries(st.sampled_from([*labels, "gone/l0"]), timings))


def drawn(queue, draw_waits):
    """As the sets of a launch do: each draws when it gets its GPUs, until nothing is left."""
    piles = []
    while queue.left:
        piles.append(queue.take(draw_waits()))
    return piles


@seeded
@given(suites(), st.integers(1, 9), st.integers(1, 6), st.data())
def test_shards_and_splits_cover_every_test_exactly_once(suite, count, sets, data):
    sessions, tests, timings = suite
    ran = Counter()
    for number in range(1, count + 1):
        named = data.draw(st.permutations(sessions))  # each runner may name them in its own order
        for session in Division(number, count, divide(named, timings, count)).own(named):
            for launch in session.launches:
                label = f"{session.name}/{launch.name}"
                own, times = data.draw(st.permutations(tests[label])), timings.get(label, Timing(0)).tests
                if spread := launch.narrowing.spread:
                    assert launch.split == "auto" or len(spread.fractions) <= launch.split
                    own = share_of(own, times, spread)
                if not own:
                    continue
                queue = WorkQueue(own, times, launch.timeout, sets)
                piles = drawn(queue, lambda: data.draw(st.lists(SECONDS, max_size=8)))
                assert len(piles) <= sets and all(piles)
                ran.update((label, test) for pile in piles for test in pile)
    assert ran == {(label, test): 1 for label, names in tests.items() for test in names}


@seeded
@given(programs(), st.integers(2, 4))
def test_a_split_launch_has_the_results_of_a_whole_one_whatever_its_faults(program, sets):
    program = replace(
        program, tests=[replace(each, does=each.does.replace("times-out", "fails")) for each in program.tests]
    )
    launch = replace(launch_of(program.kind, program.ranks), test_timeout=5)
    names = [test.name for test in program.tests]
    ledgers = [Ledger(Part(launch, pile)) for pile in drawn(WorkQueue(names, {}, 1, sets), lambda: [0] * sets)]
    on_all_ranks, number = Counter(), 0
    for ledger in ledgers:
        while attempt := next_attempt(launch, ledger.progress):
            number += 1
            add_attempt(ledger, attempt, events_of(program, attempt, on_all_ranks), number)
    result, wanted = judge_ledgers(*ledgers), expected_outcomes(program, resume=True)
    outcomes = [(case.name, case.outcome) for case in result.cases if case.name in wanted]
    assert sorted(name for name, _ in outcomes) == sorted(names)
    assert all(outcome == wanted[name] for name, outcome in outcomes if wanted[name])
    assert on_all_ranks == {name: 1 for name, outcome in wanted.items() if outcome}
    assert (result.status == "passed") == (set(wanted.values()) in ({"passed"}, {"passed", "skipped"}))


@seeded
@given(st.lists(SECONDS, min_size=1, max_size=40), st.integers(1, 8))
def test_no_pile_is_more_than_one_item_ahead(weights, count):
    piles = deal(dict(enumerate(weights)), [0] * count)
    loads = [sum(weights[item] for item in pile) for pile in piles]
    heaviest = piles[loads.index(max(loads))]
    assert max(loads) - min(weights[item] for item in heaviest) <= min(loads) + 1e-6


def test_a_set_leaves_less_for_one_that_will_start_later():
    times = {f"t{number}": 10 for number in range(10)}
    assert [len(WorkQueue(list(times), times, 0, 2).take(waits)) for waits in ([0], [40], [500], [])] == [5, 7, 10, 10]


def test_the_room_for_sets():
    def room(limits, **demand):
        return Scheduler(limits, None, print).most_at_once(ResourceRequest("a", 1, **demand))

    assert room(Limits(100, slots=8), gpus=3) == 2
    assert room(Limits(100, slots=2), gpus=4) == 1
    assert room(Limits(100, slots=8), gpus=1, memory=30) == 3
    assert room(Limits(100, jobs=2, slots=8), gpus=1) == 2
    assert room(Limits(100), gpus=1) is None
