"""A deadlock is a proof, so a call that something could still end is none."""

import pytest
from harness import FIXTURES

PROJECT = FIXTURES / "slow_calls"
OPTIONS = ("--runtime", "host", "--toolchain", "pinned", "--jobs", 5, "--slots", 1, "--env", "WAIT=12")
BRIEF_WAITS = {"GPUMATRIX_WAIT_SCALE": "0.15"}


def test_a_wait_that_an_alarm_ends_is_green(gpumatrix):
    result = gpumatrix(
        "-C", PROJECT, "run", "healthy-openmpi", "--only", "alarm", *OPTIONS, "--env", "WAIT=7", env=BRIEF_WAITS
    )
    assert result.code == 0, result


@pytest.mark.slow
@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
def test_slow_calls_are_green_and_their_deadlocked_twins_end_early(gpumatrix, mpi):
    result = gpumatrix("-C", PROJECT, "run", f"*-{mpi}", *OPTIONS, env=BRIEF_WAITS)
    assert result.record(f"healthy-{mpi}")["verdict"] == "passed", result
    for launch in result.launches(f"deadlocked-{mpi}").values():
        assert launch["failures"][0]["message"].startswith("deadlock"), result
