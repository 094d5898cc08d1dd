"""The goals for spending runner time well: splits, shards and the history."""

import random
import sys
import tomllib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.measure import (
    HOST,
    ROOT,
    Cost,
    Row,
    added_row,
    gpumatrix,
    medians,
    own_cache,
    ratio_row,
    record,
    run,
    seconds_row,
)
from gpumatrix.results import Case, LaunchResult, Source
from gpumatrix.results.history import LaunchKey, RunHistory

RUNS, TESTS = 100, 10_000  # of the full history


def split(scratch: Path) -> Iterator[Row]:
    arguments = ("-C", ROOT / "benchmarks/uneven", "run", "uneven", *HOST, "--slots", 8, "--out", scratch / "out")
    env = own_cache(scratch / "cache")
    _, second = (gpumatrix(*arguments, env=env) for _ in range(2))
    (launch,) = record(scratch / "out", "uneven")["launches"]
    limit = sum(case["seconds"] for case in launch["cases"]) / 4
    yield ratio_row("a `split` launch on 2 of 8 slots, second run", second.seconds, limit, "the limit", 1.15)


def shards(scratch: Path) -> Iterator[Row]:
    project = ROOT / "benchmarks/packing"
    launches = tomllib.loads((project / "gpumatrix.toml").read_text())["suites"]["pack"]["launches"]
    # No division is quicker than its longest launch. With that one alone, the others fit beside it.
    best = max(int(launch["command"].split()[1]) for launch in launches)

    def run_shard(name: str, number: int, *options: object) -> float:
        arguments = ("-C", project, "run", "pack", "--runtime", "host", "--device", "cpu", "--slots", 8, *options)
        env = {"GPUMATRIX_CACHE": str(scratch / f"cache-{name}-{number}")}
        return gpumatrix(*arguments, "--shard", f"{number}/4", "--out", scratch / name / str(number), env=env).seconds

    for number in range(1, 5):
        run_shard("first", number)
    gpumatrix("report", scratch / "first", "--out", scratch)
    slowest = max(run_shard("second", number, "--timings", scratch / "timings.json") for number in range(1, 5))
    yield ratio_row("the slowest of 4 shards, with timings", slowest, best, "the best division", 1.1)


def fill_history() -> None:
    """One result in a hundred is a failure, so a third of the tests have failed lately."""
    chance = random.Random(1)
    for number in range(RUNS):
        cases = [
            Case(f"All/Many.Passes/{test}", "failed" if chance.random() < 0.01 else "passed", chance.random())
            for test in range(TESTS)
        ]
        stored = RunHistory("cases", sys.exit)
        result = LaunchResult("a", 8, "failed", started=number + 1, cases=cases)
        stored.add(LaunchKey("many", "a", "cpu"), Source(commit=f"{number:040x}"), result, is_whole=False)
        stored.save()


def history(scratch: Path) -> Iterator[Row]:
    full, empty = own_cache(scratch / "full"), own_cache(scratch / "empty")
    run(sys.executable, "-c", "from benchmarks.sharing import fill_history; fill_history()", env=full)
    project = ("-C", ROOT / "benchmarks/cases")
    (asking,) = medians(partial(gpumatrix, *project, "history", env=full))

    # With the limits from the history, so that the run reads it as well as writes it.
    arguments = (*project, "run", "many", *HOST, "--env=CASES=1000", "--test-timeout=auto", "--out", scratch / "out")

    def run_with_empty() -> Cost:
        (scratch / "empty/state/history-cases.sqlite").unlink(missing_ok=True)
        return gpumatrix(*arguments, env=empty)

    with_full, with_empty = medians(partial(gpumatrix, *arguments, env=full), run_with_empty, rounds=15)
    what = f"{RUNS * TESTS:,} results"
    yield added_row(
        f"a warm run, with {what} in the history", with_full.seconds, with_empty.seconds, "an empty one", 0.2
    )
    yield seconds_row(f"`history`, with {what}", asking.seconds, "", 1)
