"""Open MPI's settings: ours on the CPU and on GPUs, and how they give way to the environment's and the manifest's."""

import pytest
from harness import OWN_IMAGE, made_up_gpus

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


@pytest.mark.slow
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
