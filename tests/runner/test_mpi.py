"""Open MPI's settings: ours on the CPU and on GPUs, and how they give way to the environment's and the manifest's."""

from pathlib import Path

import pytest
from harness import OWN_IMAGE, made_up_gpus

from gpumatrix.execution.jobs import plain_job
from gpumatrix.supervisor import mpi
from gpumatrix.supervisor.protocol import UNKNOWN_MPI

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
    settings = mpi.settings(given, "/dev/shm")
    path = {name: settings.get(f"OMPI_MCA_{name}") for name in OVER_UCX | CUDA}
    assert path == dict.fromkeys(path) | ours


@pytest.mark.parametrize("where", ["image", "file", "env"])
def test_loopback_gives_way_to_a_list_of_excluded_devices(where):
    assert "OMPI_MCA_btl_tcp_if_include" in mpi.settings(job(), "/dev/shm")
    assert "OMPI_MCA_btl_tcp_if_include" not in mpi.settings(job(**{where: {"btl_tcp_if_exclude": "ib0"}}), "/dev/shm")


@pytest.mark.parametrize(("where", "ours"), [("image", False), ("env", False), ("file", True)])
def test_no_flag_of_ours_overrides_a_variable(where, ours):
    given = job(**{where: {"hwloc_base_binding_policy": "core"}})
    assert ("--bind-to" in mpi.launching(given, ["true"])) == ours
    assert ("PRTE_MCA_hwloc_default_binding_policy" in mpi.settings(given, "/dev/shm")) == ours


LAUNCHES = """
    project.share-gpus = true
    suites.s.launches = [
      { name = "cpu", command = "python3 test_sum.py", ranks = 2 },
      { name = "gpu", command = "python3 test_sum.py", ranks = 2, gpus = 2 },
    ]
"""
SUM = """
    import os
    from mpi4py import MPI
    assert MPI.COMM_WORLD.allreduce(1) == 2
    print(*(os.environ.get(f"OMPI_MCA_{name}") for name in ("pml", "btl", "opal_cuda_support", "mpi_yield_when_idle")))
"""


def seen_by_ranks(result):
    assert result.code == 0, result
    return [(result.out / f"s/{name}/rank-1.log").read_text().splitlines()[-1] for name in ("cpu", "gpu")]


def test_the_built_in_open_mpi_takes_device_buffers_in_gpu_launches(gpumatrix, project, runtime):
    folder = project(LAUNCHES, test_sum_py=SUM)
    result = gpumatrix("run", "s", "--runtime", runtime, "--toolchain", "pinned", cwd=folder, gpus=made_up_gpus(1))
    assert seen_by_ranks(result) == ["ob1 self,sm,tcp None 1", "^cm self,sm,tcp 1 1"]


def test_an_images_own_settings_win(gpumatrix, project, project_images):
    dockerfile = """
        ARG GPUMATRIX_IMAGE
        FROM ${GPUMATRIX_IMAGE}
        ENV OMPI_MCA_mpi_yield_when_idle=0
        RUN echo 'btl = self,sm' >> /opt/gpumatrix/etc/openmpi-mca-params.conf
    """
    folder = project(OWN_IMAGE + LAUNCHES, test_sum_py=SUM, image_txt=dockerfile)
    result = gpumatrix("run", "s", "--runtime", "docker", cwd=folder, gpus=made_up_gpus(1))
    assert seen_by_ranks(result) == ["None None None 0", "None None 1 0"]


def test_an_mpi_that_the_project_brings_is_not_taken_for_the_environments(gpumatrix, project):
    manifest = 'project.path = "{source}"\nsuites.s.launches = { name = "a", command = "env", gpus = 1 }'
    folder = project(manifest)
    (folder / "mpirun").touch(mode=0o755)
    result = gpumatrix("run", "s", "--runtime", "host", "--toolchain", "pinned", cwd=folder, gpus=made_up_gpus(1))
    seen = (result.out / "s/a/rank-0.log").read_text()
    assert "yield_when_idle=1" in seen and "cuda_support" not in seen and "OMPI_MCA_pml" not in seen
