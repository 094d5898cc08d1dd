"""A pytest suite under torchrun, as a plain command."""

import pytest

MANIFEST = """
    [suites.s]
    stage = "torch"
    modules = "torch"
    family = ["passes", "fails", "crashes", "skips"]

    [[suites.s.launches]]
    name = "a"
    command = "torchrun --standalone --nproc-per-node 2 --no-python sh rank.sh {out} {family}"
    junit = "{out}/rank-*.xml"
"""
RANK = 'exec python3 -m pytest -p no:cacheprovider --junitxml="$1/rank-$RANK.xml" -k "test_$2" test_a.py'
TESTS = """
    import os, signal, pytest

    def test_passes():
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        dist.destroy_process_group()
        assert total == 2

    def test_fails():
        assert os.environ["RANK"] != "1"

    def test_crashes():
        if os.environ["RANK"] == "1":
            signal.raise_signal(signal.SIGSEGV)

    def test_skips():
        pytest.skip("needs 8 GPUs")
"""


@pytest.mark.slow
def test_a_suite_under_torchrun(gpumatrix, project):
    result = gpumatrix("run", "s-*", "--device", "cpu", cwd=project(MANIFEST, rank_sh=RANK, test_a_py=TESTS))
    passes, fails, crashes, skips = (
        result.launches(f"s-{each}")["a"] for each in ("passes", "fails", "crashes", "skips")
    )
    assert (passes["status"], skips.get("cause")) == ("passed", "nothing-ran"), result
    assert (fails["cause"], fails["test"], fails["rank"]) == ("assertion", "test_a.test_fails", 1), result
    assert (crashes["cause"], crashes["rank"]) == ("crash", 1), result
