"""The goals for torch's ranks: how soon a fault among them is named, and what the check costs a healthy suite."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.measure import ROOT, Row, gpumatrix, medians, ratio_row, record, seconds_row

PROJECT = ROOT / "tests/runner/fixtures/torch_ranks"
SUITE = """
import pytest, torch, torch.distributed as dist

@pytest.fixture(scope="session", autouse=True)
def world():
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()

@pytest.mark.parametrize("number", range(1000))
def test_collectives(number):
    values = torch.ones(4)
    for _ in range(10):
        dist.all_reduce(values)
    assert values[0] == 4**10
"""
MANIFEST = """
[suites.checked]
stage = "torch"
launches = { name = "a", pytest = "test_a.py", ranks = 4, start = "torchrun" }

[suites.unchecked]
stage = "torch"
launches = { name = "a", pytest = "test_a.py", ranks = 4, start = "torchrun", wrapper = "env -u GPUMATRIX_INNER" }
"""


def inner(scratch: Path) -> Iterator[Row]:
    """On a host with a GPU the ranks use NCCL."""
    for what, launch, faulty, healthy, baseline in (
        ("mismatched collectives", "faults", "fault_kind", "last_but_one", "600 s or more, torch's timeout"),
        ("a worker that raises", "spawned-faults", "raise", "test_last", "the launch's timeout"),
    ):
        run = partial(gpumatrix, "run", "t", "--runtime", "host", "--out", scratch, "--only", launch, cwd=PROJECT)
        start = run("--filter", healthy).seconds
        seconds = run("--filter", faulty, status=1).seconds - start
        backend = "NCCL" if record(scratch, "t")["device"] == "gpu" else "gloo"
        yield seconds_row(f"verdict on {what}, {backend}", seconds, baseline, 15)


def collectives(scratch: Path) -> Iterator[Row]:
    (scratch / "test_a.py").write_text(SUITE)
    (scratch / "gpumatrix.toml").write_text(MANIFEST)
    run = partial(gpumatrix, "run", "--runtime", "host", "--device", "cpu", cwd=scratch)
    ours, without = medians(partial(run, "checked"), partial(run, "unchecked"), rounds=3)
    yield ratio_row("1,000 tests of 10 collectives, 4 ranks", ours.seconds, without.seconds, "without the check", 1.05)
