"""Open MPI behind the launcher seam: its command line, its settings and its messages."""

import re
from pathlib import Path

import pytest

from gpumatrix.runtime.plain_job import plain_job
from gpumatrix.supervisor.launchers import LAUNCHERS
from gpumatrix.supervisor.protocol import UNKNOWN_MPI

OPEN_MPI = LAUNCHERS["openmpi"]
WITH_UCX = ["pml/ob1", "pml/ucx", "btl/sm", "btl/smcuda"]
WITHOUT_UCX = ["pml/ob1", "btl/sm", "btl/smcuda"]
OVER_UCX = {"pml": "^cm", "pml_ucx_tls": "cuda_copy", "pml_ucx_devices": "any", "btl": "self,sm,tcp"}
OB1 = {"pml": "ob1", "btl": "self,sm,tcp"}
SMCUDA = {"pml": "ob1", "btl": "self,sm,tcp,smcuda"}
ANY_UCX = {"pml_ucx_tls": "any", "pml_ucx_devices": "any", "btl": "self,sm,tcp"}
CUDA = {"opal_cuda_support": "1"}


def as_variables(parameters):
    return {f"OMPI_MCA_{name}": value for name, value in dict(parameters).items()}


def job(on_gpu=True, cuda=True, components=WITH_UCX, image=(), file=(), env=(), arguments=""):
    found = {"cuda": cuda, "components": components, "variables": as_variables(image), "file": as_variables(file)}
    launch = {"on_gpu": on_gpu, "env": as_variables(env), "mpirun_args": arguments.split(), "ranks": 2}
    return plain_job(Path()) | launch | {"mpi_version": "5.0.10", "mpi": UNKNOWN_MPI | found}


@pytest.mark.parametrize(
    ("given", "ours"),
    [
        (job(on_gpu=False), OB1),
        (job(), OVER_UCX | CUDA),
        (job(cuda=False), OVER_UCX),
        (job(components=WITHOUT_UCX), SMCUDA | CUDA),
        (job(cuda=False, components=["pml/ob1"]), OB1),
        (job(cuda=False, components=[]), {}),
        # conda-forge's file, Debian's, and HPC-X's
        (job(file={"opal_cuda_support": "false", "mpi_cuda_support": "false"}), OVER_UCX | CUDA),
        (job(file={"pml": "^ucx", "btl": "^uct,openib,ofi"}), SMCUDA | CUDA),
        (job(on_gpu=False, file={"btl": "^sm"}), OB1 | {"btl": "self,tcp"}),
        (job(file={"btl": "self"}), CUDA),
        (job(on_gpu=False, file={"btl": "self"}), {}),
        (job(image={"pml": "ucx"}), ANY_UCX | CUDA),
        (job(image={"pml": "ucx", "opal_common_ucx_tls": "rc"}), {"pml_ucx_devices": "any", "btl": OB1["btl"]} | CUDA),
        (job(image={"btl": "^openib", "coll_hcoll_enable": "0"}), OVER_UCX | CUDA | {"btl": None}),
        (job(image={"mpi_cuda_support": "0"}), OVER_UCX),
        (job(env={"pml": "ob1"}), {"btl": SMCUDA["btl"]} | CUDA),
        (job(env={"btl": "self,tcp"}), {"pml": "ob1"} | CUDA),
        (job(on_gpu=False, arguments="--mca pml ucx"), ANY_UCX),
        (job(on_gpu=False, arguments="-x OMPI_MCA_pml=ucx"), ANY_UCX),
        (job(on_gpu=False, env={"pml": "ob1"}, arguments="-x OMPI_MCA_pml=ucx"), ANY_UCX),
        (job(on_gpu=False, env={"pml": "^ucx"}), {"btl": OB1["btl"]}),
    ],
)
def test_the_path_that_mpi_takes(given, ours):
    settings = OPEN_MPI.settings(given, "/dev/shm")
    path = {name: settings.get(f"OMPI_MCA_{name}") for name in OVER_UCX | CUDA}
    assert path == dict.fromkeys(path) | ours


@pytest.mark.parametrize("where", ["image", "file", "env"])
def test_loopback_gives_way_to_a_list_of_excluded_devices(where):
    assert "OMPI_MCA_btl_tcp_if_include" in OPEN_MPI.settings(job(), "/dev/shm")
    assert "OMPI_MCA_btl_tcp_if_include" not in OPEN_MPI.settings(
        job(**{where: {"btl_tcp_if_exclude": "ib0"}}), "/dev/shm"
    )


@pytest.mark.parametrize(("where", "ours"), [("image", False), ("env", False), ("file", True)])
def test_no_flag_of_ours_overrides_a_variable(where, ours):
    given = job(**{where: {"hwloc_base_binding_policy": "core"}})
    assert ("--bind-to" in OPEN_MPI.command(given, ["true"])) == ours
    assert ("PRTE_MCA_hwloc_default_binding_policy" in OPEN_MPI.settings(given, "/dev/shm")) == ours


def test_the_command_line(monkeypatch):
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    assert OPEN_MPI.command(job(), ["a b"]) == ["mpirun", "-n", "2", "--oversubscribe", "--bind-to", "none", "a b"]
    own = ["--bind-to", "core", "--oversubscribe"]
    assert OPEN_MPI.command(job(arguments=" ".join(own)), ["a"]) == ["mpirun", "-n", "2", *own, "a"]
    monkeypatch.setattr("os.geteuid", lambda: 0)
    assert "--allow-run-as-root" in OPEN_MPI.command(job(), ["a"])


def test_open_mpi_4_has_other_names_for_our_settings():
    settings = OPEN_MPI.settings(job(on_gpu=False) | {"mpi_version": "4.1.6"}, "/shm")
    assert (settings["OMPI_MCA_btl"], settings["OMPI_MCA_btl_vader_backing_directory"]) == ("self,vader,tcp", "/shm")
    assert settings["OMPI_MCA_rmaps_base_oversubscribe"] == "1"


@pytest.mark.parametrize(
    ("sign", "line", "rank"),
    [
        ("abort", "MPI_ABORT was invoked on rank 3 in communicator MPI_COMM_WORLD", "3"),
        ("unfinalized", "prterun has exited due to process rank 12 with PID 0 on node a exiting", "12"),
        ("signal", "prterun noticed that process rank 1 with PID 7 on node a exited on signal 11", None),
        ("worker-signal", "[a:7] *** Process received signal ***", None),
    ],
)
def test_each_message_is_one_sign(sign, line, rank):
    found = {name: re.search(pattern, line) for name, (pattern, _) in OPEN_MPI.watched.items()}
    assert [name for name in found if found[name]] == [sign]
    assert found[sign].groupdict().get("rank") == rank
    _, words = OPEN_MPI.watched[sign]
    assert any(word in line for word in words)


def test_the_calls_in_a_stack():
    functions = ["PMPI_Barrier", "MPI_Recv", "ompi_mpi_finalize", "ompi_request_default_wait", "my_MPI_Send"]
    assert list(map(OPEN_MPI.call_of, functions)) == ["MPI_Barrier", "MPI_Recv", "MPI_Finalize", None, None]
