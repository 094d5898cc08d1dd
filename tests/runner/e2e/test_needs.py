"""An environment that lacks a launcher or a module stops only the launches that need it, with exit 3."""

import os

import pytest

from gpumatrix.environment.toolchain import install_conda
from gpumatrix.store.paths import cache

HOST = ("--runtime", "host")
WITH_AND_WITHOUT = """
    prepare.ranked = { run = "true", ranks = 2 }
    suites.s.launches = [
      { name = "ours", command = "true", ranks = 2 },
      { name = "prepared", command = "true", needs = "ranked" },
      { name = "own", OWN, ranks = 2, start = "direct" },
    ]
"""


def check_only_our_mpirun_is_refused(gpumatrix, folder, tools):
    settings = {"cwd": folder, "env": {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}}
    result = gpumatrix("run", "s", *HOST, **settings)
    assert (result.code, result.record("s")["toolchain"]) == (3, "path"), result
    assert [launch["status"] for launch in result.launches("s").values()] == ["cancelled", "cancelled", "passed"]
    assert f"{tools}/mpirun, in the tools on PATH, belongs to MPICH; use --toolchain pinned, or put" in result.stderr
    assert gpumatrix("run", "s", "--only", "own", *HOST, **settings).code == 0


@pytest.mark.parametrize("path", ["", 'project.path = "{build}/bin"'])
def test_another_mpi_on_path_is_not_swapped_for_ours(gpumatrix, project, tmp_path, path):
    (tmp_path / "mpirun").write_text("#!/bin/sh\necho 'HYDRA build details:'\n")
    (tmp_path / "mpirun").chmod(0o755)
    folder = project(path + WITH_AND_WITHOUT.replace("OWN", 'command = "mpirun --version | grep HYDRA"'))
    check_only_our_mpirun_is_refused(gpumatrix, folder, tmp_path)


@pytest.mark.slow
def test_a_real_mpich_runs_the_launches_that_start_their_own_ranks(gpumatrix, project):
    tools = cache() / "projects/faults/mpich-tools"
    if not (tools / "bin/pytest").exists():
        install_conda(["python=3.12.11", "mpich=4.3.1", "mpi4py=4.1.0", "pytest=8.3.4"], tools, tools)
    folder = project(
        WITH_AND_WITHOUT.replace("OWN", 'pytest = "test_a.py"'),
        test_a_py="""
            import subprocess, sys
            def test_two_ranks():
                check = "from mpi4py import MPI; assert (MPI.get_vendor()[0], MPI.COMM_WORLD.size) == ('MPICH', 2)"
                subprocess.check_call(["mpiexec", "-n", "2", sys.executable, "-c", check])
        """,
    )
    check_only_our_mpirun_is_refused(gpumatrix, folder, tools / "bin")


MODULES = """
    build.run = "echo > {build}/from_build.py"
    prepare.fetch.run = "mkdir -p {prepared}/fetched && echo > {prepared}/fetched/__init__.py"
    prepare.namesake = { run = "touch {prepared}/fetched/nowhere_at_all.py", needs = "fetch" }
    [suites.lacking]
    modules = ["json", "nowhere_at_all"]
    launches = { name = "a", command = "python3 -c 'import nowhere_at_all'", needs = "namesake" }
    [suites.provided]
    modules = ["from_build", "fetched", "beside"]
    env = { PYTHONPATH = "{build}:{prepared}" }
    launches = { name = "a", command = "python3 -c 'import from_build, fetched, beside'", needs = "fetch" }
    [suites.late]
    modules = "from_build"
    launches = { name = "a", command = "cd {build} && python3 -c 'import from_build'" }
"""


def check_modules(result):
    codes = [result.record(session)["exit_code"] for session in ("lacking", "provided", "late")]
    assert codes == [3, 0, 0] and "suite 'lacking' lists nowhere_at_all in `modules`" in result.stderr, result


def test_missing_modules_are_the_environments_fault_and_a_project_may_provide_them(gpumatrix, project, runtime):
    check_modules(gpumatrix("run", "*", "--runtime", runtime, cwd=project(MODULES, beside_py="")))


def test_the_tools_on_path_are_asked_for_modules_after_the_build(gpumatrix, project):
    check_modules(gpumatrix("run", "*", *HOST, "--toolchain", "path", cwd=project(MODULES, beside_py="")))
