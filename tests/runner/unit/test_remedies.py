"""A remedy is given for an error, and not for a word that also occurs in one."""

import pytest

from gpumatrix.verdict.blame.remedies import remedy_for


@pytest.mark.parametrize(
    ("text", "is_given"),
    [
        ("there is not enough space for /dev/shm/sm_segment.0", True),
        ("OSError: [Errno 28] No space left on device: '/dev/shm/psm_1'", True),
        ("write(/dev/shm/ucx_1) failed: No space left on device", True),
        ("assert '/dev/shm/x' == 'y'", False),
    ],
)
def test_only_a_lack_of_room_blames_the_size_of_shared_memory(text, is_given):
    assert ("shm-size" in (remedy_for(text) or "")) == is_given
