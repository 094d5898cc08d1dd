"""Reading and asking Slurm, and Pyxis' options, with programs that answer as Slurm's have."""

import os

import pytest

from gpumatrix.cluster.available import HOPED_GPUS, Node, allocation, available_nodes
from gpumatrix.cluster.pyxis import take_image
from gpumatrix.cluster.request import request_for
from gpumatrix.cluster.salloc_words import with_own
from gpumatrix.cluster.slurm import Slurm, option
from gpumatrix.errors import UsageError
from gpumatrix.matrix import expand
from gpumatrix.plan.options import Options
from gpumatrix.plan.placement import plan_session
from gpumatrix.projects import load_project

NODES = """cpu1|cpu*|64|9000|(null)|infinite|idle
g1|gpu|32|90000|gpu:h100:4(S:0-1)|1:00:00|mixed
g2|gpu|32|90000|gpu:a:2(S:0),gpu:b:2(S:1)|1:00:00|allocated
g3|gpu|32|90000|gpu:8|1:00:00|drained"""


@pytest.fixture(autouse=True)
def outside_any_job(monkeypatch):
    for name in [name for name in os.environ if "SLURM" in name or name.startswith(("SALLOC_", "PYXIS_"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def programs(monkeypatch, tmp_path):
    """Puts shell scripts on PATH."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def write(**scripts):
        for name, script in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)

    return write


def test_an_allocation_is_read_node_by_node(programs):
    details = """JobId=7 JobName=x
   JOB_GRES=gpu:h100:5
     Nodes=a[1-2] CPU_IDs=0-3,8 Mem=4000 GRES=gpu:h100:2(IDX:0,3),nic:1(IDX:0),tmpfs(CNT:10G)
     Nodes=b CPU_IDs=5 Mem=0 GRES=
     Nodes=c CPU_IDs=5 Mem=0 GRES=shard:3(0/4,3/4)

JobId=70 ArrayJobId=7 ArrayTaskId=0 JobName=x
     Nodes=sibling CPU_IDs=0 Mem=0 GRES="""
    programs(scontrol=f"if [ $2 = hostnames ]; then echo a1; echo a2; else echo '{details}'; fi")
    assert allocation(Slurm(), "7").nodes == (
        Node("a1", 5, 4000, 2, "gpu:h100:2,nic:1,tmpfs:10G"),
        Node("a2", 5, 4000, 2, "gpu:h100:2,nic:1,tmpfs:10G"),
        Node("b", 1, 0, 0, "none"),
        Node("c", 1, 0, HOPED_GPUS, "shard:3"),
    )


@pytest.fixture
def asked(programs, project):
    """salloc's options for these launches."""
    programs(sinfo=f"echo '{NODES}'", srun="exit 1")

    def ask(launch, *own):
        folder = project(f"project = {{ cpu = true, share-gpus = true }}\nsuites.s.launches = [{launch}]")
        manifest, options, nodes = load_project(folder).manifest, Options(slurm_args=own), available_nodes(own, True)
        plans = [plan_session(manifest, session, nodes.as_host(), options) for session in expand(manifest)]
        return " ".join(request_for(manifest, plans, options, nodes).options).replace(
            " --no-kill --job-name=gpumatrix", ""
        )

    return ask


def test_slurm_is_asked_for_what_the_plan_needs_and_can_get(asked):
    launch = '{ name = "a", command = "x", ranks = 16, gpus = 16, nodes = 2, timeout = 9000, host-memory = 85000 }'
    assert (
        asked(launch, "-pgpu")
        == "--nodes=2 --ntasks-per-node=1 --cpus-per-task=8 --gres=gpu:4 --mem=85000 --time=60 -pgpu"
    )
    assert asked(launch, "--partition", "gpu", "--gpus-per-node=h100:4", "-N3", "-t", "5", "--mem", "1G") == (
        "--ntasks-per-node=1 --cpus-per-task=8 --partition gpu --gpus-per-node=h100:4 -N3 -t 5 --mem 1G"
    )
    small = '{ name = "a", command = "x", ranks = 2, gpus = 2 }'
    assert asked(small) == "--nodes=1 --ntasks-per-node=1 --cpus-per-task=2 --exclusive --mem=8100 --time=10"
    assert "--gres=gpu:2 --mem=40500 " in asked(small, "-pgpu")


@pytest.mark.parametrize(
    ("own", "variable", "resources"),
    [
        ([], "SALLOC_GRES_FLAGS=enforce-binding", "gpu:4"),
        (["--gres=tmpfs:10G"], "", "tmpfs:10G,gpu:4"),
        ([], "SALLOC_GRES=tmpfs:10G", "tmpfs:10G,gpu:4"),
        (["--gres", "tmpfs:10G,gpu:h100:2"], "", "tmpfs:10G,gpu:h100:2"),
        (["--gres=tmpfs:10G", "--gpus=2"], "", "tmpfs:10G"),
        ([], "SALLOC_GRES=gpu:1", None),
    ],
)
def test_our_gpus_give_way_only_to_the_users_gpus(monkeypatch, own, variable, resources):
    if variable:
        monkeypatch.setenv(*variable.split("="))
    assert option(with_own({"--gres": "gpu:4"}, own), "--gres") == resources


@pytest.mark.parametrize(
    ("own", "variables"),
    [
        (["-M", "far"], {}),
        (["--clusters=far"], {"SLURM_CLUSTERS": "near"}),
        ([], {"SLURM_CLUSTERS": "far"}),
        (["-Mnear"], {"SLURM_JOB_ID": "7", "SLURM_WORKING_CLUSTER": "far:[10.0.0.1]:6817:10752"}),
    ],
)
def test_every_command_goes_to_the_jobs_cluster(monkeypatch, programs, tmp_path, own, variables):
    for name, value in {**variables, "SLURM_SACK_SOCKET": "/run/far"}.items():
        monkeypatch.setenv(name, value)
    programs(scancel=f"echo $SLURM_CLUSTERS $SLURM_SACK_SOCKET > {tmp_path}/said", sinfo="echo CLUSTER: far; echo n1")
    slurm = Slurm.chosen_by(own)
    slurm.cancel("7")
    assert (tmp_path / "said").read_text() == "far /run/far\n" and slurm.describe_nodes("%N") == [["n1"]]


def test_several_clusters_are_refused():
    with pytest.raises(UsageError, match="several clusters"):
        Slurm.chosen_by(["-M", "near,far"])


@pytest.mark.parametrize(
    ("own", "variables"),
    [
        (
            ["-N2", "--container-image", "nvcr.io#a/b:1", "--no-container-mount-home"],
            {"PYXIS_CONTAINER_IMAGE": "other"},
        ),
        (["--container-image=nvcr.io#a/b:1", "-N2"], {}),
        (["-N2"], {"PYXIS_CONTAINER_IMAGE": "nvcr.io#a/b:1", "PYXIS_CONTAINER_MOUNT_HOME": "0", "PYXIS_VERSION": "1"}),
        (["-N2"], {"SLURM_SPANK__SLURM_SPANK_OPTION_pyxis_container_image": "nvcr.io#a/b:1"}),
        (["-N2"], {"_SLURM_SPANK_OPTION_pyxis_container_image": "nvcr.io#a/b:1", "PYXIS_CONTAINER_IMAGE": "other"}),
    ],
)
def test_the_image_of_pyxis_is_taken_from_slurm(monkeypatch, own, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert take_image(own) == ("nvcr.io#a/b:1", ["-N2"])
    assert not [name for name in Slurm().environment() if "pyxis" in name.lower() and name in variables]


@pytest.mark.parametrize(
    ("own", "variable", "words"),
    [
        (["--container-name=kept"], "", "--container-name; leave it out"),
        (["--container", "/bundle"], "", "--container; leave it out"),
        (["--container-image"], "", "has no value"),
        ([], "_SLURM_SPANK_OPTION_pyxis_container_mounts", "--container-mounts; unset _SLURM.*`mounts`"),
        ([], "PYXIS_CONTAINER_REMAP_ROOT", "--container-remap-root; unset PYXIS"),
    ],
)
def test_the_other_options_of_pyxis_are_refused_by_name(monkeypatch, own, variable, words):
    monkeypatch.setenv(variable or "OTHER", "1")
    with pytest.raises(UsageError, match=words):
        take_image(own)
