"""GPUs that are not plain ones: without a memory figure, cut into MIG instances, or in another compute mode."""

import pytest
from harness import made_up_gpus

HOST = ("--runtime", "host")
SHOW = 'command = "echo $CUDA_VISIBLE_DEVICES"'


def mig(first=0, slots=(1, None, 3)):
    instances = [gi and {"uuid": f"MIG-{first}{gi}", "name": "Made-up MIG", "memory": 9000, "gi": gi} for gi in slots]
    return made_up_gpus(1, first=first, mig=instances)


def test_a_gpu_without_a_memory_figure_is_healthy(gpumatrix, project):
    settings = {
        "cwd": project(f'suites.s.launches = {{ name = "a", {SHOW}, gpus = 1, gpu-memory = 30000 }}'),
        "gpus": made_up_gpus(1, sm=121, memory=None, held=100),
    }
    result, doctor = gpumatrix("run", "s", *HOST, **settings), gpumatrix("doctor", **settings)
    assert result.code == 0 and result.record("s")["machine"]["gpus"] == "1 x Made-up 121 (sm_121)", result
    assert "lost" not in doctor.stdout and "does not answer" not in doctor.stdout, doctor


def test_a_gpu_whose_memory_query_fails_is_sick(gpumatrix, project):
    folder = project(f'suites.s.launches = {{ name = "a", {SHOW}, gpus = 1 }}')
    result = gpumatrix("run", "s", *HOST, cwd=folder, gpus=made_up_gpus(1, broken=True))
    assert result.code == 3 and "does not answer: Unknown Error" in result.stderr, result


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, "MIG-01,MIG-03,MIG-11,MIG-13"), ("1", "MIG-11,MIG-13"), ("GPU-0000,MIG-13", "MIG-01,MIG-03,MIG-13")],
)
def test_a_gpu_in_mig_mode_stands_for_its_instances(gpumatrix, project, visible, expected):
    folder = project(f'project.share-gpus = true\nsuites.s.launches = {{ name = "a", {SHOW}, gpus = 8 }}')
    result = gpumatrix("run", "s", *HOST, cwd=folder, gpus=mig() + mig(1), env={"CUDA_VISIBLE_DEVICES": visible})
    assert result.code == 0 and (result.out / "s/a/rank-0.log").read_text().strip() == expected, result
    assert "neither NCCL nor CUDA IPC" in result.stdout


def test_a_launch_on_several_gpus_gets_whole_ones(gpumatrix, project):
    launches = ", ".join(f'{{ name = "on-{gpus}", {SHOW}, gpus = {gpus} }}' for gpus in (1, 2))
    folder = project(f"suites.s.launches = [{launches}]")
    result = gpumatrix("run", "s", *HOST, cwd=folder, gpus=mig() + made_up_gpus(2, first=1))
    assert [each["gpus"] for each in result.launches("s").values()] == [["MIG-01"], ["GPU-0001", "GPU-0002"]]


def test_mig_mode_without_an_instance(gpumatrix, project):
    folder = project(f'suites.s.launches = {{ name = "a", {SHOW}, gpus = 1 }}')
    result = gpumatrix("run", "s", *HOST, cwd=folder, gpus=mig(slots=()))
    assert result.code == 3 and "has no instance; create one" in result.stderr, result


BUSY = 'command = "echo all CUDA-capable devices are busy or unavailable; false"'


@pytest.mark.parametrize(
    ("launch", "state", "code", "message"),
    [
        (f"{SHOW}, ranks = 2, gpus = 2", {"mode": "exclusive"}, 0, ""),
        (f'{SHOW}, ranks = 3, gpus = 2, start = "direct"', {"mode": "exclusive"}, 0, ""),
        (f"{SHOW}, gpus = 4", {"mode": "exclusive"}, 0, ""),
        (f"{SHOW}, ranks = 4, gpus = 2", {"mode": "exclusive"}, 3, "ranks cannot share it; run `nvidia-smi"),
        (f"{SHOW}, ranks = 4, gpus = 4", {"mode": "exclusive"}, 3, "ranks cannot share it; run `nvidia-smi"),
        (f"{SHOW}, gpus = 1", {"mode": "exclusive", "held": 500}, 3, "is taken: process 4242"),
        (f"{BUSY}, gpus = 1", {"mode": "exclusive"}, 3, "refused a second process"),
        (f"{BUSY}, gpus = 1", {}, 1, ""),
        (f"{SHOW}, gpus = 1", {"mode": "prohibited"}, 3, "prohibited compute mode; run `nvidia-smi"),
    ],
)
def test_compute_modes(gpumatrix, project, launch, state, code, message):
    folder = project(f'project.share-gpus = true\nsuites.s.launches = {{ name = "a", {launch} }}')
    result = gpumatrix("run", "s", *HOST, cwd=folder, gpus=made_up_gpus(2, **state))
    assert result.code == code and message in result.stderr, result


def test_ranks_share_an_exclusive_gpu_through_mps_or_move_to_another(gpumatrix, project, tmp_path):
    folder = project(f'suites.s.launches = {{ name = "a", {SHOW}, ranks = 2, gpus = 1 }}')
    gpus = made_up_gpus(1, mode="exclusive") + made_up_gpus(1, first=1)

    def used():
        result = gpumatrix("run", "s", *HOST, cwd=folder, gpus=gpus, env={"CUDA_MPS_PIPE_DIRECTORY": tmp_path})
        return result.code, result.launches("s")["a"]["gpus"]

    assert used() == (0, ["GPU-0001"])
    (tmp_path / "control").touch()
    assert used() == (0, ["GPU-0000"])
    project(f'suites.s.launches = {{ name = "a", {BUSY}, ranks = 2, gpus = 1 }}')  # the ranks did not reach MPS
    assert used() == (3, ["GPU-0000"])


@pytest.mark.parametrize(("share", "seen"), [("true", "gpumatrix-5 lo"), ("false", "")])
def test_nccl_keeps_nvlink_unless_the_manifest_shares_gpus(gpumatrix, project, share, seen):
    launch = '{ name = "a", command = "echo $NCCL_HOSTID $NCCL_SOCKET_IFNAME", ranks = 6, gpus = 4 }'
    folder = project(f"project.share-gpus = {share}\nsuites.s.launches = {launch}")
    result = gpumatrix("run", "s", *HOST, cwd=folder, gpus=made_up_gpus(4))
    assert (result.out / "s/a/rank-5.log").read_text().strip() == seen
    assert ("NCCL used neither NVLink" in result.stdout) == bool(seen), result
