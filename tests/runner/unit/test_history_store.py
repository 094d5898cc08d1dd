"""What the history keeps, and what it makes of a test's results."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from gpumatrix.matrix.sessions import AutoTimeout
from gpumatrix.results import Case, LaunchResult, Source
from gpumatrix.results.history import LaunchKey, RunHistory, database, store

PLACE = LaunchKey("s", "a", "cpu")


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("GPUMATRIX_CACHE", str(tmp_path))


def save(cases, place=PLACE, note=pytest.fail):
    history = RunHistory("p", note)
    history.add(place, Source(commit="a1b2c3d4" * 5), LaunchResult("a", 1, "passed", started=1, cases=cases), False)
    history.save()
    return history


@pytest.mark.parametrize(
    ("letters", "flakes", "says"),
    [
        ("PPP", 0, "new: last passed at a1b2c3d"),
        ("PFFP", 0, "failed 2 of the last 4 runs"),
        ("PFf", 0, "failed 2 of the last 3 runs; last passed at a1b2c3d"),
        ("PFp", 1, "failed 1 of the last 3 runs"),
        ("PFPFP", 2, "failed 2 of the last 5 runs"),
        ("PRP", 1, "failed 1 of the last 3 runs, and passed a retry in 1 of them"),
    ],
)
def test_a_bug_that_was_mended_is_no_flake(letters, flakes, says):
    results = store.RecentResults(letters, "a1b2c3d4" * 5, 1)
    assert (results.flakes, results.describe()) == (flakes, says)


def test_it_counts_the_last_40_runs_and_keeps_the_longest_pass():
    for number in range(45):
        history = save([Case("t\udcff", "failed" if number % 10 == 0 else "passed", 100 - number)])
    assert history.describe_tests(PLACE, ["t\udcff", "other"]) == {"t\udcff": "failed 4 of the last 40 runs"}
    assert list(history.times(PLACE).longest.values()) == [99]
    assert history.times(PLACE._replace(device="gpu")) == ({}, {})


def test_it_is_bounded_also_where_names_change(monkeypatch):
    monkeypatch.setattr(store, "MOST_RESULTS", 100)
    for run in range(50):
        history = save([Case(f"t{run}-{number}", "passed") for number in range(10)], PLACE._replace(launch=f"l{run}"))
    with closing(sqlite3.connect(history.database.path)) as connection:
        sizes = [
            connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0]
            for table in ("results", "tests", "runs", "places")
        ]
    assert sizes == [100, 100, 10, 10] and len(history.times(PLACE._replace(launch="l49")).usual) == 10


def test_one_that_another_run_holds_is_not_taken_for_damaged(monkeypatch):
    monkeypatch.setattr(database, "WAIT_SECONDS", 0.01)
    path, notes = save([Case("t", "passed", 2)]).database.path, []
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        save([Case("t", "passed", 9)], note=notes.append)
    assert len(notes) == 1 and "locked" in notes[0] and RunHistory("p").times(PLACE).longest == {"t": 2}


def test_an_automatic_timeout_is_a_minute_and_five_times_the_longest_pass():
    auto = AutoTimeout(2, {"quick": 1, "slow": 100})
    assert [auto.seconds(tests) for tests in (["quick"], ["quick", "slow"], ["quick", "new"])] == [130, 1120, None]


def test_a_history_of_format_1_opens_whole_and_takes_new_results():
    history = RunHistory("p", pytest.fail)
    history.database.path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(history.database.path)) as connection:
        connection.executescript((Path(__file__).parents[1] / "fixtures/data/history-1.sql").read_text())
        stored = set(connection.iterdump())
    assert history.times(PLACE).longest == {"steady": 2, "broken": 3}
    with closing(sqlite3.connect(history.database.path)) as connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (2,) and stored < set(connection.iterdump())

    skipped = LaunchResult("a", 1, "passed", cases=[Case("steady", "skipped"), Case("broken", "skipped")])
    assert [case.name for case in history.with_new_skips(PLACE, skipped).cases if case.passed_last_time] == ["steady"]
    history = save([Case("steady", "skipped"), Case("broken", "passed")])
    assert history.describe_tests(PLACE, ["broken"]) == {"broken": "failed 1 of the last 3 runs"}
