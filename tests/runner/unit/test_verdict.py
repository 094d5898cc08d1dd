"""Properties of the pure verdict, on event streams as the supervisor writes them."""

import re

import pytest
from harness import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_ranks import stream_of

from gpumatrix.manifest import parse_manifest
from gpumatrix.matrix import expand
from gpumatrix.plan.attempts import Attempt
from gpumatrix.supervisor import processes
from gpumatrix.supervisor.launchers import LAUNCHERS
from gpumatrix.verdict.attempt.state import AttemptState
from gpumatrix.verdict.judge import judge_launch
from gpumatrix.verdict.ledger.ledger import Ledger
from gpumatrix.verdict.ledger.part import Part
from gpumatrix.verdict.part_result import judge_part, judge_try
from gpumatrix.verdict.stop_rules import stop_rule_for

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)
KINDS = st.sampled_from(["gtest", "pytest"])


def launch_of(kind, ranks):
    manifest = parse_manifest({"suites": {"s": {"launches": {"name": "a", kind: "t", "ranks": ranks}}}}, "test")
    return expand(manifest)[0].launches[0]


def rank_events(rank, outcomes):
    yield {"event": "rank-started", "rank": rank}
    yield {"event": "tests-started", "rank": rank}
    for number, outcome in enumerate(outcomes):
        test = {"rank": rank, "test": f"S.t{number}"}
        yield {"event": "test-started", **test}
        if outcome == "failed":
            yield {"event": "problem", "cause": "assertion", "message": "no", **test}
        yield {"event": "test-ended", "outcome": outcome, "seconds": 0, "message": "", **test}
    yield {"event": "tests-ended", "rank": rank}
    yield {"event": "rank-ended", "rank": rank, "status": int("failed" in outcomes)}


def events_of(table, random=None):
    """`table` has a row of outcomes for each rank."""
    pending = [list(rank_events(rank, outcomes)) for rank, outcomes in enumerate(table)]
    events = []
    while pending := [each for each in pending if each]:
        events.append((random.choice(pending) if random else pending[0]).pop(0))
    events.append({"event": "launcher-ended", "status": 0})
    for rank, outcomes in enumerate(table):
        for number, outcome in enumerate(outcomes):
            events.append(
                {"event": "case", "rank": rank, "test": f"S.t{number}", "outcome": outcome, "seconds": 0, "message": ""}
            )
        events.append({"event": "report", "rank": rank, "error": None})
    return events


def state_of(kind, ranks, stream):
    state = AttemptState(launch_of(kind, ranks))
    for line in stream.split(b"\n")[:-1]:
        state.feed(line)
    return state


def judge_ledgers(*ledgers):
    return judge_launch(ledgers[0].launch, [judge_part(judge_try(ledger)) for ledger in ledgers])


def judge(state):
    """Judges a launch that had this one attempt."""
    ledger = Ledger(Part(state.launch))
    ledger.add(Attempt("first", state.launch.timeout), state, 1, "")
    return judge_ledgers(ledger)


def add_attempt(ledger, attempt, events, number=None):
    state = AttemptState(ledger.launch)
    for line in stream_of(events).splitlines():
        state.feed(line)
    ledger.add(attempt, state, number or len(ledger.logs) + 1, "")


def tables(outcomes):
    rows = st.integers(1, 4).flatmap(
        lambda tests: st.lists(st.lists(outcomes, min_size=tests, max_size=tests), min_size=1, max_size=4)
    )
    return rows


GREEN = tables(st.just("passed"))


@seeded
@given(KINDS, tables(st.sampled_from(["passed", "passed", "skipped", "failed"])), st.randoms(use_true_random=False))
def test_cases_merge_and_the_first_failure_is_the_cause(kind, table, random):
    events = events_of(table, random)
    result = judge(state_of(kind, len(table), stream_of(events)))
    merged = [
        next(each for each in ("failed", "passed", "skipped") if each in column) for column in zip(*table, strict=True)
    ]
    assert [case.outcome for case in result.cases] == merged
    if first := next((event for event in events if event["event"] == "problem"), None):
        assert (result.status, result.cause, result.rank, result.test) == (
            "failed",
            "assertion",
            first["rank"],
            first["test"],
        )
    else:
        assert (result.status, result.cause) == (("passed", None) if "passed" in merged else ("failed", "nothing-ran"))


@seeded
@given(KINDS, GREEN, st.data())
def test_no_cut_off_or_damaged_stream_passes(kind, table, data):
    stream = stream_of(events_of(table))
    start = data.draw(st.integers(0, len(stream) - 1))
    end = data.draw(st.integers(start, len(stream)) | st.sampled_from([start + 1, len(stream)]))
    damaged = stream[:start] + data.draw(st.binary(max_size=3)) + stream[end:]
    assert judge(state_of(kind, len(table), stream)).status == "passed"
    if damaged.replace(b" ", b"").split() != stream.replace(b" ", b"").split():
        assert judge(state_of(kind, len(table), damaged)).status != "passed"


@seeded
@given(KINDS, GREEN, st.data())
def test_no_stream_with_a_line_lost_doubled_or_moved_passes(kind, table, data):
    lines = stream_of(events_of(table)).splitlines(keepends=True)
    changed, places = list(lines), st.integers(0, len(lines) - 1)
    line = changed.pop(data.draw(places)) if data.draw(st.booleans()) else changed[data.draw(places)]
    if data.draw(st.booleans()):
        changed.insert(data.draw(places), line)
    assert (judge(state_of(kind, len(table), b"".join(changed))).status == "passed") == (changed == lines)


@seeded
@given(
    KINDS,
    GREEN,
    st.sampled_from(["tests-started", "tests-ended", "rank-ended", "launcher-ended", "report", "case"]),
    st.data(),
)
def test_no_pass_without_every_witness(kind, table, witness, data):
    """Here the stream itself is whole, but a rank never gave that sign."""
    rank = data.draw(st.integers(0, len(table) - 1))
    events = [each for each in events_of(table) if (each["event"], each.get("rank", rank)) != (witness, rank)]
    assert judge(state_of(kind, len(table), stream_of(events))).status == "failed"


@seeded
@given(KINDS, tables(st.sampled_from(["passed", "skipped"])), st.randoms(use_true_random=False))
def test_a_launch_with_no_failure_is_never_ended_early(kind, table, random):
    state = AttemptState(launch_of(kind, len(table)))
    for line in stream_of(events_of(table, random)).splitlines():
        state.feed(line)
        assert stop_rule_for(state) is None


def test_a_rank_that_lost_its_peer_is_not_blamed_even_if_it_is_heard_first():
    events = [event for rank in (0, 1) for event in list(rank_events(rank, ["passed"]))[:3]]
    events += [
        {"event": "problem", "rank": 0, "test": "S.t0", "cause": "assertion", "message": "Connection reset by peer"},
        {"event": "rank-ended", "rank": 0, "status": -6},
        {"event": "rank-ended", "rank": 1, "status": -11},
    ]
    result = judge(state_of("pytest", 2, stream_of(events)))
    assert [(each.cause, each.rank) for each in result.failures] == [("crash", 1)]


@seeded
@given(st.integers(2, 8))
def test_quoting_mpi_abort_changes_nothing_wherever_the_line_is_read(position):
    events = events_of([["passed", "failed"]])
    events.insert(position, {"event": "seen", "name": "abort", "rank": 0, "line": "MPI_ABORT was invoked on rank 0"})
    result = judge(state_of("pytest", 1, stream_of(events)))
    assert [(each.cause, each.test) for each in result.failures] == [("assertion", "S.t1")]


def test_an_unknown_or_incomplete_event_is_no_progress_and_no_pass():
    for odd in ({"event": "heartbeat", "rank": 0}, {"event": "test-started", "rank": 0}):
        events = events_of([["passed"]])
        events.insert(1, odd)
        state = AttemptState(launch_of("gtest", 1))
        progress = [state.feed(line) for line in stream_of(events).splitlines()]
        assert progress[:3] == [True, False, True]
        assert judge(state).status == "cancelled"


def test_the_verdict_names_no_framework_and_no_mpi():
    names = re.compile("|".join(["gtest", "pytest", "xdist", "torchrun", r"(?<![a-z])o?mpi"]), re.IGNORECASE)
    files = list((ROOT / "src/gpumatrix/verdict").rglob("*.py"))
    assert files and not [line for file in files for line in file.read_text().splitlines() if names.search(line)]


@pytest.mark.parametrize(
    ("named", "ending", "expected"),
    [
        (2, "exited on\nsignal 9 (Killed).", ("crash", 2)),  # Open MPI 5
        (1, "exited on signal 9 (Killed).", ("crash", 1)),  # Open MPI 4.1
        (2, "exited on\nsignal 11 (Segmentation fault).", ("exit", None)),  # a rank's own fault has a witness
        (7, "exited on\nsignal 9 (Killed).", ("exit", None)),  # a spawned worker
    ],
)
def test_of_ranks_that_all_vanish_the_launcher_names_the_one_that_was_killed(named, ending, expected):
    """On a busy host, the launcher kills the other ranks before they can say that it is ending them."""
    events = [event for rank in range(3) for event in list(rank_events(rank, ["passed"]))[:3]]
    events += [{"event": "rank-ended", "rank": rank, "status": None} for rank in range(3)]
    line = f"mpirun noticed that process rank {named} with PID 186 on node host {ending}"
    events.append({"event": "seen", "name": "signal", "rank": None, "line": line})
    events.append({"event": "launcher-ended", "status": 137})
    result = judge(state_of("gtest", 3, stream_of(events)))
    assert (result.cause, result.rank) == expected
    assert result.test == "S.t0"


FAILED_CALL = "Abort(472480783) on node 0 (rank 0 in comm 16): Fatal error in internal_Comm_spawn"
ABORT = "Abort(0) on node 0 (rank 0 in comm 0): application called MPI_Abort"


@pytest.mark.parametrize(
    ("ranks_line", "workers_sign", "workers_line", "blamed", "words"),
    [
        (FAILED_CALL, "abort", ABORT, None, "a spawned worker called MPI_Abort"),
        (FAILED_CALL, "worker-signal", "[vm:7:0:7] Caught signal 11 ", None, "a spawned worker crashed"),
        (FAILED_CALL, "abort", FAILED_CALL, 0, "made an MPI call that failed"),
        (ABORT, "abort", ABORT, 0, "called MPI_Abort"),
    ],
)
def test_a_call_that_has_lost_its_worker_may_be_heard_first(ranks_line, workers_sign, workers_line, blamed, words):
    events = list(rank_events(0, ["passed"]))[:3]
    events.append({"event": "seen", "name": "abort", "rank": 0, "line": ranks_line})
    events.append({"event": "seen", "name": workers_sign, "rank": None, "line": workers_line})
    events += [{"event": "rank-ended", "rank": 0, "status": -9}, {"event": "launcher-ended", "status": 9}]
    state = AttemptState(launch_of("gtest", 1), LAUNCHERS["mpich"])
    for line in stream_of(events).splitlines():
        state.feed(line)
    failure = judge(state).failures[0]
    assert failure.rank == blamed and failure.message.startswith(words)


@pytest.mark.parametrize(("status", "expected"), [(1, "cancelled"), (137, "failed")])
def test_ranks_that_vanish_without_a_word_from_the_launcher_were_ended_with_it(status, expected):
    events = [event for rank in range(2) for event in list(rank_events(rank, ["passed"]))[:3]]
    events += [{"event": "rank-taken-down", "rank": 0}]
    events += [{"event": "rank-ended", "rank": rank, "status": None} for rank in range(2)]
    events.append({"event": "launcher-ended", "status": status})
    assert judge(state_of("gtest", 2, stream_of(events))).status == expected


def test_a_workers_crash_that_is_read_before_the_start_of_its_test_still_names_it():
    events = [
        {"event": "seen", "name": "signal", "rank": None, "line": "exited on signal 11"},
        {"event": "tests-started", "rank": 0},
        {"event": "test-started", "rank": 0, "test": "S.spawns"},
        {"event": "stopping", "reason": "died"},
    ]
    result = judge(state_of("gtest", 1, stream_of(events)))
    assert (result.cause, result.test) == ("crash", "S.spawns")


def test_a_wrapper_is_told_to_end_before_its_rank(monkeypatch):
    sent, left = [], iter([True, False])
    monkeypatch.setattr(processes, "descendants", lambda _: [7, 9, 8])
    monkeypatch.setattr(processes, "program", lambda _: "rank")
    monkeypatch.setattr(processes, "send", lambda pids, *_: sent.extend(pids))
    assert processes.end_descendants(lambda: next(left), lambda _: None)
    assert sent == [7, 9, 8]
