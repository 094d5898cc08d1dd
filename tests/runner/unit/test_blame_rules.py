"""What is made of events that real ranks give only by chance, or only on a GPU."""

import pytest
from made_up_ranks import stream_of, whole_test
from test_verdict import judge_ledgers, launch_of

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
