"""A suite that knows nothing of gpumatrix: mpi4py's own."""

import re
from collections import Counter

import pytest
from harness import ROOT


@pytest.mark.slow
def test_mpi4py_on_four_ranks(gpumatrix, runtime):
    result = gpumatrix("-C", ROOT / "examples/mpi4py", "run", "core", "--runtime", runtime, "--toolchain", "pinned")
    assert result.code == 0, result
    cases = result.launches("core")["objects"]["cases"]
    assert all(sorted(rank for ranks in case["ranks"].values() for rank in ranks) == [0, 1, 2, 3] for case in cases)
    passed = Counter(case["outcome"] for case in cases)["passed"]
    pytest_says = re.search(r"=+ (\d+) passed", (result.out / "core/objects/rank-0.log").read_text())
    assert passed == int(pytest_says[1]) > 200
