"""A test that starts ranks of its own is no rank itself."""

import pytest

PINNED = ("--runtime", "host", "--toolchain", "pinned")
RANK = """
    import ctypes, sys, time
    from mpi4py import MPI
    if MPI.COMM_WORLD.rank == 2:
        eval(sys.argv[1])
    MPI.COMM_WORLD.Barrier()
"""
TESTS = """
    import subprocess, sys

    def start(action):
        subprocess.run(["mpiexec", "-n", "3", sys.executable, "rank.py", action], check=True)

    def test_crashes(): start("ctypes.string_at(0)")
    def test_aborts(): start("MPI.COMM_WORLD.Abort(3)")
    def test_hangs(): start("time.sleep(1000)")
    def test_own_mistake(): assert start("None")
"""
SPAWNS = """
    import torch.multiprocessing

    def work(rank):
        assert rank != 1

    def test_spawns():
        torch.multiprocessing.spawn(work, nprocs=2)
"""


@pytest.mark.slow
def test_the_inner_rank_is_named_where_it_is_known_and_none_elsewhere(gpumatrix, project):
    manifest = 'suites.s.launches = { name = "a", pytest = "test_a.py", test-timeout = 12 }'
    result = gpumatrix("run", "s", *PINNED, cwd=project(manifest, test_a_py=TESTS, rank_py=RANK))
    launch = result.launches("s")["a"]
    ranks = {failure["test"].partition("::")[2]: failure.get("rank") for failure in launch["failures"]}
    assert ranks == {"test_crashes": 2, "test_aborts": 2, "test_hangs": None, "test_own_mistake": None}, result
    assert [group["ranks"] for group in launch["stacks"]] == [[0, 1], [2], []], result
    assert "ranks 0, 1 in MPI_Barrier" in result.stdout and "the program in " in result.stdout


@pytest.mark.slow
def test_torch_multiprocessing(gpumatrix, project):
    manifest = 'suites.s = { stage = "torch", modules = "torch", launches = { name = "a", pytest = "test_a.py" } }'
    result = gpumatrix("run", "s", "--device", "cpu", cwd=project(manifest, test_a_py=SPAWNS))
    assert result.launches("s")["a"]["rank"] == 1, result


def test_survivors_that_report_sigterm_are_not_blamed_for_a_crash(gpumatrix, project):
    script = """
        report() {
            echo '<testsuite><testcase name="t"><error message="got SIGTERM"/></testcase></testsuite>' > $1/$RANK.xml
            exit 1
        }
        trap "report $1" TERM
        touch $1/ready-$RANK
        if [ $RANK = 1 ]; then
            until [ -e $1/ready-0 ]; do sleep 0.05; done
            kill -SEGV $$
        fi
        while true; do sleep 1000 & wait; done  # sleep may get its SIGTERM first
    """
    manifest = 'suites.s.launches = { name = "a", command = "bash r.sh {out}", junit = "{out}/*.xml", ranks = 2 }'
    result = gpumatrix("run", "s", *PINNED, cwd=project(manifest, r_sh=script))
    assert (result.out / "s/a/0.xml").exists()
    assert [(each["cause"], each["rank"]) for each in result.launches("s")["a"]["failures"]] == [("crash", 1)], result
