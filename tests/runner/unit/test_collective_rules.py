"""What is made of torch's collectives and NCCL's counts. e2e/test_collectives.py has real ones."""

import pytest
from made_up_ranks import stream_of
from test_verdict import launch_of

from gpumatrix.supervisor.hangs import nccl
from gpumatrix.verdict.attempt.state import AttemptState
from gpumatrix.verdict.ledger.outcome import outcome_of
from gpumatrix.verdict.stop_rules import stop_rule_for


def joined(rank, timeout=1800):
    member = {"group": 1, "key": "world", "ranks": [0, 1], "number": rank, "is_world": True, "timeout": timeout}
    return {"event": "group-joined", "id": str(rank), "rank": rank, "is_inner": False, **member}


def called(rank, *calls, left=(), has_gap=False):
    """Each call is "NAME TYPE SIZE TEST", and then perhaps the shared step that has made it."""
    kinds = []
    for name, dtype, size, test, *step in map(str.split, calls):
        kinds.append((name, dtype, int(size), test, next(iter(step), None), True, ("f", "t.py", 10 + rank)))
    numbered = [(1, "nccl", index + 1, 0, index) for index in range(len(calls))]
    details = {"kinds": kinds, "calls": numbered, "left": list(left), "has_gap": has_gap}
    return {"event": "collectives", "id": str(rank), "rank": rank, "is_inner": False, **details}


def waits(rank, number, seconds=9):
    wait = {"seconds": seconds, "call": None, "place": None, "pending": [(1, "nccl", number)], "timeout": 1800}
    wait |= {"is_blocked": True, "is_alone": True, "is_watched": False, "is_for_a_message": False}
    return {"event": "waiting", "id": str(rank), "rank": rank, "is_inner": False, "wait": wait}


def state_of(*events, ended=("a", "b"), running=(), timeout=1800):
    tests = []
    for rank in (0, 1):
        tests += [{"event": "tests-started", "rank": rank}, joined(rank, timeout)]
        for test in (*ended, *running):
            tests.append({"event": "test-started", "rank": rank, "test": test})
            ending = {"event": "test-ended", "rank": rank, "test": test, "outcome": "passed"}
            tests += [{**ending, "seconds": 0, "message": ""}] if test in ended else []
    state = AttemptState(launch_of("pytest", 2))
    for line in stream_of([*tests, *events]).splitlines():
        state.feed(line)
    assert state.whole
    return state


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ("all_reduce Float 4 a", "broadcast Float 4 a", "but broadcast of 4 float32 on rank 1 (t.py:11)"),
        ("all_reduce Float 4 a", "all_reduce Int 4 a", "but all_reduce of 4 int32 on rank 1"),
        ("all_reduce Float 4 a", "all_reduce Float 4 b", "but none on rank 1, whose all_reduce in a later test"),
        ("all_reduce Float 1 a", "all_reduce_barrier Float 1 b tear-down", "but barrier on rank 1"),
    ],
)
def test_a_difference_fails_its_test_and_the_later_ones_run_again(first, second, words):
    outcome = outcome_of(state_of(called(0, first), called(1, second)))
    (failure,) = outcome.failures
    assert (failure.test, failure.rank, failure.finding.tool) == ("a", 1, "collectives") and words in failure.message
    assert outcome.unsettled == {"b"}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("all_to_all Float 4 a", "all_to_all Float 9 a"),
        ("all_to_all Int 4 a", "all_to_all Float 0 a"),
        ("all_gather Float 4 a", "_all_gather_base Float 4 a"),
        ("allreduce_coalesced Float 4 a", "all_reduce Float 4 a"),
        ("broadcast Float 4 a set-up", "broadcast Float 4 b set-up"),
    ],
)
def test_some_calls_may_rightly_differ(first, second):
    assert not outcome_of(state_of(called(0, first), called(1, second))).failures


@pytest.mark.parametrize(("timeout", "has_gap", "count"), [(1800, False, 1), (5, False, 0), (1800, True, 0)])
def test_an_unanswered_call_counts_unless_it_may_be_meant_or_its_answer_unseen(timeout, has_gap, count):
    state = state_of(called(0, "all_reduce Float 4 b"), called(1, left=[1], has_gap=has_gap), timeout=timeout)
    assert len(outcome_of(state).failures) == count


@pytest.mark.parametrize(
    ("second", "timeout", "is_stuck"),
    [
        (["broadcast Float 4 a"], 1800, True),
        (["all_reduce Float 8 a"], 1800, True),
        (["broadcast Float 4 a"], 30, False),
        (["all_reduce Float 4 a"], 1800, False),  # behind a long kernel
        ([], 1800, False),  # busy on the host
    ],
)
def test_only_a_wait_that_cannot_end_is_a_deadlock(second, timeout, is_stuck):
    events = [called(0, "all_reduce Float 4 a"), called(1, *second), waits(0, 1), *[waits(1, 1)] * len(second)]
    rule = stop_rule_for(state_of(*events, ended=(), running=["a"], timeout=timeout))
    assert (rule and rule.reason) == ("stuck" if is_stuck else None)


def counts(kind, majority, odd):
    return (
        f"  Communicator ranks have different {kind} operation counts\n"
        f"  31 ranks have launched up to operation {majority}\n"
        f"  Rank 5 has launched up to operation {odd} -- GPU 5 managed by process 705 on node 10.0.0.1\n\n"
    )


@pytest.mark.parametrize(("broadcasts", "calls"), [(4, ("AllReduce", "Broadcast")), (2, ("AllReduce", None))])
def test_nccls_counts_show_a_rank_that_has_parted_from_an_unlisted_majority(broadcasts, calls):
    status = f"#0-0 (6da8) MISMATCH\n{counts('AllReduce', 9, 8)}{counts('Broadcast', 3, broadcasts)}"
    (communicator,) = nccl.counts_in(status)
    assert nccl.mismatch_in(communicator, {705: 5}.get)["calls"] == calls
