"""What is made of events that real ranks give only by chance, or only on a GPU."""

import pytest
from made_up_ranks import stream_of, whole_test
from test_verdict import judge, judge_ledgers, launch_of

from gpumatrix.plan.attempts import Attempt
from gpumatrix.supervisor.launchers import LAUNCHERS
from gpumatrix.verdict.attempt.state import AttemptState
from gpumatrix.verdict.blame.deaths import first_death
from gpumatrix.verdict.blame.diagnoses import diagnose
from gpumatrix.verdict.ledger.ledger import Ledger
from gpumatrix.verdict.ledger.part import Part


def state_of(kind, events, launcher="openmpi"):
    state = AttemptState(launch_of(kind, 1), LAUNCHERS[launcher])
    for line in stream_of(events).splitlines():
        state.feed(line)
    return state


@pytest.mark.parametrize(
    ("error", "has_hydra_seen_a_death", "rank"),
    [
        ("internal_Comm_spawn: Other MPI error, error stack:\nMPID_Comm_accept(430)", False, None),
        ("internal_Barrier: Other MPI error", True, None),
        ("internal_Barrier: Other MPI error", False, 0),
        ("internal_Send: Invalid rank", True, 0),
    ],
)
def test_a_call_that_fails_for_want_of_a_worker_blames_the_worker(error, has_hydra_seen_a_death, rank):
    output = f"Abort(875133967) on node 0 (rank 0 in comm 16): Fatal error in {error}"
    events = [
        {"event": "seen", "name": "abort", "rank": 0, "line": output.splitlines()[0]},
        *[{"event": "seen", "name": "signal", "rank": None, "line": "BAD TERMINATION"}] * has_hydra_seen_a_death,
        {"event": "log", "rank": 0, "file": "rank-0.log", "tail": output},
    ]
    assert first_death(state_of("command", events, "mpich")).failure.rank == rank


@pytest.mark.parametrize(
    ("outcome", "cause", "words"),
    [
        ("passed", None, "on chance"),
        ("skipped", None, "did not run to that point"),
        ("failed", "assertion", "failed in another way"),
        ("failed", "crash", "in a child process"),
    ],
)
def test_a_diagnosis_speaks_of_chance_only_if_the_test_has_passed(outcome, cause, words):
    events = [{**each, "cause": cause} if "cause" in each else each for each in whole_test(0, "t", outcome)]
    assert words in diagnose(Attempt("diagnosis", 1, ["t"], rank=0), state_of("pytest", events))["t"].note


@pytest.mark.parametrize(("seconds", "hangs", "second"), [(5, ["a"], "unfinished"), (90, ["a", "b"], "failed")])
def test_a_resumed_attempt_without_time_is_no_second_hang(seconds, hangs, second):
    ledger = Ledger(Part(launch_of("pytest", 1)))
    attempts = [
        (Attempt("first", 600), ["a", "b"], "deadlock", 30),
        (Attempt("resume", seconds, ["b"]), ["b"], "timeout", seconds),
    ]
    for number, (attempt, tests, reason, end) in enumerate(attempts, start=1):
        events = [
            {"event": "tests-started", "rank": 0},
            {"event": "tests-listed", "rank": 0, "tests": tests},
            {"event": "test-started", "rank": 0, "test": tests[0]},
            {"event": "stopping", "reason": reason, "t": end},
        ]
        ledger.add(attempt, state_of("pytest", events), number, "")
    result = judge_ledgers(ledger)
    assert [(each.cause, each.test) for each in result.failures] == [("hang", test) for test in hangs]
    assert [case.outcome for case in result.cases] == ["failed", second]


def inner_failure(cause, starter="multiprocessing", test="t"):
    process = {"id": "1", "rank": 0, "group": 1, "number": 1, "starter": starter, "program": "", "test": test}
    process |= {"is_shared": False, "has_ended": True, "ended_in": test, "ended_at": 1, "status": -11}
    process |= {"is_killed": False, "is_idle": False, "log": None, "tail": ""}
    failure = {"id": "1", "test": test, "clock": 1, "cause": cause, "message": "", "details": "", "status": -11}
    return [{"event": "inner-process", **process}, {"event": "inner-failure", **failure, "frames": []}]


@pytest.mark.parametrize(("kind", "test"), [("pytest", "t"), ("command", None)])
def test_a_spawned_ranks_crash_explains_a_launcher_that_ends_without_a_word(kind, test):
    events = [{"event": "rank-started", "rank": 0}, *[{"event": "test-started", "rank": 0, "test": test}] * bool(test)]
    events += inner_failure("crash", "MPI_Comm_spawn", test)
    events += [{"event": "launcher-ended", "status": 139}, {"event": "rank-ended", "rank": 0, "status": None}]
    result = judge(state_of(kind, events))
    assert (result.status, result.cause, result.rank) == ("failed", "crash", 1)


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("AssertionError: 1 != 0\nmore", "AssertionError: 1 != 0"),
        ("ChildFailedError: \n=====\nrun.py FAILED\nmore", "ChildFailedError: run.py FAILED"),
        ("RuntimeError: ", "RuntimeError"),
    ],
)
def test_the_tests_own_failure_is_quoted_up_to_its_first_words(message, shown):
    started, problem, ended = whole_test(0, "t", "failed")
    events = [started, *inner_failure("crash"), {**problem, "message": message}, ended]
    assert judge(state_of("pytest", events)).failures[0].message.endswith(f"The test then failed: {shown}")


@pytest.mark.parametrize("end", [{"event": "stopping", "reason": "stuck"}, {"event": "rank-ended", "status": -11}])
def test_a_test_that_is_cut_short_has_its_time(end):
    events = [{"event": "test-started", "rank": 0, "test": "t", "t": 2}, *inner_failure("crash")]
    events += [{**end, "rank": 0, "t": 14}, {"event": "note", "text": "after the stacks", "t": 20}]
    assert [(case.outcome, case.seconds) for case in judge(state_of("pytest", events)).cases] == [("failed", 12)]


@pytest.mark.parametrize(("has_peer_ended", "blamed"), [(False, [("exit", 1), ("hang", 0)]), (True, [("hang", 0)])])
def test_a_deadlock_is_blamed_on_a_spawned_rank_that_has_left_its_peers(has_peer_ended, blamed):
    leaver = {**inner_failure("exit", "MPI_Comm_spawn", None)[0], "status": 0}
    peer = {**leaver, "id": "2", "number": 0, "has_ended": has_peer_ended, "status": 0 if has_peer_ended else None}
    events = [{"event": "rank-started", "rank": 0}, leaver, peer, {"event": "stopping", "reason": "deadlock"}]
    failures = judge(state_of("command", events)).failures
    assert [(each.cause, each.rank or 0) for each in failures] == blamed
