import pytest

from gpumatrix.results import AttemptResult, LaunchResult
from gpumatrix.runner.launch.cores import CoreUse


@pytest.mark.parametrize(
    ("busy", "can_be_slowed_down", "reserved"),
    [(0, True, 6), (5.9, True, 6), (4.5, True, 3), (0.1, True, 2), (0.1, False, 6), (14, True, 14)],
)
def test_only_a_launch_that_leaves_cores_idle_gets_fewer(busy, can_be_slowed_down, reserved):
    assert CoreUse(busy, 1).to_reserve(6, can_be_slowed_down) == reserved


def test_a_launch_is_measured_only_with_all_its_cores_and_again_once_it_has_grown():
    known = CoreUse(1, 10)
    assert known.after(CoreUse(2, 12), had_all_cores=True) == CoreUse(2, 12)
    assert known.after(CoreUse(0.5, 12), had_all_cores=False) == known
    assert known.after(CoreUse(), had_all_cores=True) == known
    assert known.after(CoreUse(0.5, 30), had_all_cores=False).to_reserve(4, True) == 4


def test_the_use_is_that_of_all_fresh_attempts():
    attempts = [AttemptResult("first", 0, 1, processor_seconds=4), AttemptResult("resume", 1, 3, processor_seconds=4)]
    attempts.append(AttemptResult("resume", 4, 5, processor_seconds=1, warm=True))
    assert CoreUse.of(LaunchResult("a", 4, "passed", attempts=attempts)) == CoreUse(2, 8)
