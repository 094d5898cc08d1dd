"""Nothing stands in for what the manifest names, and a run in which nothing ran is not green."""

import os
import socket
import venv

import pytest
from harness import made_up_gpus

HOST = ("--runtime", "host")
PASSES = 'suites.s.launches = { name = "a", command = "true" }\n'
MIXED = """
    project.cpu = true
    suites.s.launches = [{ name = "host", command = "true" }, { name = "kernel", command = "true", gpus = 1 }]
"""


def statuses(result):
    return result.code, [launch["status"] for launch in result.launches("s").values()]


@pytest.mark.parametrize(
    ("table", "code"), [("", 0), ('image.name = "made-up:1"', 3), ('container.network = "none"', 3)]
)
def test_only_a_plain_project_runs_on_the_host_when_docker_is_down(gpumatrix, project, tmp_path, table, code):
    settings = {"cwd": project(PASSES + table), "env": {"DOCKER_HOST": f"unix://{tmp_path}/none"}}
    result = gpumatrix("run", "s", **settings)
    assert result.code == code and ("--runtime host" in result.stderr) == bool(code), result
    assert gpumatrix("run", "s", *HOST, **settings).code == 0


def test_a_python_without_torch_is_no_stand_in_for_the_stage(gpumatrix, project, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    env = {"PATH": f"{tmp_path}/bare/bin:{os.environ['PATH']}"}
    folder = project(PASSES + 'suites.s.stage = "torch"')
    result = gpumatrix("run", "s", *HOST, "--toolchain", "path", cwd=folder, env=env)
    assert result.code == 3 and 'stage = "torch", and so needs torch and transformers' in result.stderr, result


@pytest.mark.parametrize(("error", "remedy"), [(18, "reboot the host"), (9, "module is not loaded")])
def test_the_cpu_is_no_stand_in_for_a_broken_driver(gpumatrix, project, error, remedy):
    settings = {"cwd": project(MIXED), "gpus": made_up_gpus(1), "env": {"FAKE_NVML_ERROR": error}}
    for options in ((), ("--allow-skips",)):
        result = gpumatrix("run", "s", *HOST, *options, **settings)
        assert statuses(result) == (3, ["passed", "skipped"]) and remedy in result.stderr, result
    assert statuses(gpumatrix("run", "s", *HOST, "--device", "cpu", **settings)) == (0, ["passed", "passed"])


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="this host has a driver")
def test_a_host_without_a_driver_uses_the_cpu(gpumatrix, project):
    result = gpumatrix("run", "s", *HOST, cwd=project(MIXED), gpus=[], env={"FAKE_NVML_ERROR": 12})
    assert statuses(result) == (0, ["passed", "passed"])


def test_device_gpu_runs_the_launches_that_ask_for_none_and_nothing_at_all_is_not_green(gpumatrix, project):
    settings, arguments = {"cwd": project(MIXED), "gpus": []}, ("run", "s", *HOST, "--device", "gpu", "--allow-skips")
    assert statuses(gpumatrix(*arguments, **settings)) == (0, ["passed", "skipped"])
    nothing = gpumatrix(*arguments, "--only", "kernel", **settings)
    assert nothing.code == 3 and "nothing ran" in nothing.stderr, nothing
    assert gpumatrix("report", nothing.out).code == 1


def test_a_run_whose_launches_are_all_waived_is_not_green(gpumatrix, project):
    folder = project(PASSES + 'waivers = [{ action = "skip", reason = "broken" }]')
    assert [gpumatrix(*command, cwd=folder).code for command in (("run", "s", *HOST), ("matrix",))] == [2, 2]


@pytest.mark.parametrize(
    ("key", "said"),
    [("session", "matches no session"), ("launch", "matches no launch"), ("test", "matches no test")],
)
def test_a_waiver_that_matches_nothing_is_named(gpumatrix, project, key, said):
    manifest = 'suites.s.launches = { name = "a", pytest = "test_a.py" }\n'
    manifest += f'waivers = [{{ {key} = "typo", action = "xfail", reason = "flaky" }}]'
    result = gpumatrix("run", "s", *HOST, cwd=project(manifest, test_a_py="def test_a(): pass"))
    assert result.code == 0 and f"'typo' {said}" in result.stdout + result.stderr, result


KNOCK = """
    import os, socket
    socket.create_server((socket.gethostbyname(socket.gethostname()), 0))
    socket.create_connection(("127.0.0.1", int(os.environ["PORT"])), timeout=10)
"""
KNOCKING = """
    project.pass-env = "PORT"
    build.run = "python3 knock.py"
    prepare.p.run = "python3 knock.py"
    suites.s.launches = { name = "a", command = "python3 knock.py", needs = "p" }
"""


def test_only_steps_reach_the_hosts_network_unless_the_manifest_asks(gpumatrix, project, builtin_image):
    with socket.create_server(("127.0.0.1", 0)) as server:
        env = {"PORT": server.getsockname()[1]}
        own = gpumatrix("run", "s", "--runtime", "docker", cwd=project(KNOCKING, knock_py=KNOCK), env=env)
        assert own.code == 1 and 'network = "host"' in own.launches("s")["a"]["failures"][0]["remedy"], own
        assert "ConnectionRefusedError" in own.stdout
        folder = project(KNOCKING + '    container.network = "host"')
        assert gpumatrix("run", "s", "--runtime", "docker", cwd=folder, env=env).code == 0


SPAWN = """
    import sys
    from mpi4py import MPI
    if parent := MPI.Comm.Get_parent():
        parent.send("spawned and heard", 0)
        parent.Disconnect()
    else:
        workers = MPI.COMM_WORLD.Spawn(sys.executable, [__file__], 1)
        print(workers.recv(source=0))
        workers.Disconnect()
"""


def test_a_worker_that_is_spawned_over_ucx_is_reached_in_the_launchs_own_network(gpumatrix, project, builtin_image):
    manifest = """
        [[suites.s.launches]]
        name = "a"
        command = "python3 spawn.py"
        ranks = 1
        env.OMPI_MCA_pml = "ucx"
        expect = "spawned and heard"
        timeout = 60
    """
    result = gpumatrix("run", "s", "--runtime", "docker", cwd=project(manifest, spawn_py=SPAWN))
    assert result.code == 0, result
