"""The main job, and the rest of the reference project's C++ sessions."""

import re
import shutil
import socket
import subprocess
import sys

import pytest
from harness import ROOT, containers_of, git, processes_with

from gpumatrix.environment.conda import toolchain

NOX = [sys.executable, "-m", "nox"]


def launches_of(result, session):
    return [(each["name"], each["ranks"], each["status"]) for each in result.launches(session).values()]


def status():
    return git(ROOT, "status", "--porcelain") if (ROOT / ".git").exists() else None


@pytest.mark.xdist_group("reference")
def test_the_main_job(gpumatrix, runtime, tmp_path):
    """As the README gives it. For the host, Docker is put out of reach."""
    env = {"CUDA_VISIBLE_DEVICES": ""} | ({"DOCKER_HOST": f"unix://{tmp_path}/none"} if runtime == "host" else {})
    before = status()
    result = gpumatrix("-s", "disagg-90-ucx", "--", program=NOX, cwd=ROOT, env=env)
    assert result.code == 0 and result.record("disagg-90-ucx")["runtime"] == runtime, result
    assert [ranks for _, ranks, _ in launches_of(result, "disagg-90-ucx")] == [2, 4, 8, 4, 6, 8, 7, 7, 4]
    assert list(result.launches("disagg-90-ucx"))[-2:] == ["spawn", "python"]
    assert "not TensorRT-LLM" in result.stdout.splitlines()[0] and "sm_90 compiled, not executed" in result.stdout
    assert status() == before and not processes_with("build/kvcacheTest")


@pytest.mark.xdist_group("reference")
@pytest.mark.slow
def test_the_other_sm_90_sessions(gpumatrix, builtin_image):
    started = gpumatrix.start("run", "disagg-90-mpi", "simple-90-*", "--runtime", "docker", "--device", "cpu")
    result = started.finish()
    assert result.code == 0 and not containers_of(started), result
    assert [ranks for _, ranks, _ in launches_of(result, "simple-90-mpi")] == [4, 2, 8, 2]
    assert "packed_transfer_GBps" in result.stdout


@pytest.mark.xdist_group("reference")
def test_a_transport_that_cannot_work_is_red(gpumatrix):
    result = gpumatrix(
        "run", "disagg-90-ucx", "--runtime", "host", "--only", "symmetric-*", "--env", "UCX_TLS=nonsense"
    )
    launches = result.launches("disagg-90-ucx").values()
    assert (result.code, [launch.get("cause") for launch in launches]) == (1, ["assertion"] * 3), result
    for launch in launches:
        assert all("ucp_init failed: No such device" in failure["message"] for failure in launch["failures"]), result


@pytest.mark.xdist_group("reference")
@pytest.mark.slow
def test_the_sessions_for_two_nodes_on_one_host(gpumatrix):
    assert gpumatrix("run", "multinode-90-ucx", "--runtime", "host").code == 3

    result = gpumatrix("run", "multinode-90-*", "--runtime", "host", "--one-host")
    assert result.code == 0, result
    for session in ("multinode-90-mpi", "multinode-90-ucx"):
        assert [ranks for _, ranks, _ in launches_of(result, session)] == [2, 4, 2]
        cases = {case["name"]: case for case in result.launches(session)["bandwidth"]["cases"]}
        figures = cases["Bandwidth.OneLargeRequest"]["properties"]
        assert figures["context_host"] == figures["generation_host"] == socket.gethostname()


@pytest.mark.xdist_group("reference")
def test_two_nodes_that_are_really_one_host_are_red(gpumatrix):
    as_on_two_nodes = ("--one-host", "--env", "LOCAL_WORLD_SIZE=1")
    result = gpumatrix("run", "multinode-90-ucx", "--runtime", "host", "--only", "bandwidth", *as_on_two_nodes)
    failures = result.launches("multinode-90-ucx")["bandwidth"]["failures"]
    assert result.code == 1 and {failure["test"] for failure in failures} == {"Hosts.EachSideHasItsOwn"}, result
    assert "no byte would leave the host" in failures[0]["message"]


def test_nox_lists_the_matrix_with_the_standard_library_alone(gpumatrix, tmp_path):
    for name in ("docker", "rich", "jinja2", "msgspec", "rattler", "pynvml"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")

    def selected(*arguments):
        result = gpumatrix(*arguments, program=NOX, cwd=ROOT, env={"PYTHONPATH": tmp_path})
        assert result.code == 0 and "- tests" in result.stdout, result
        return re.findall(r"^\* (\S+)", result.stdout, re.MULTILINE)

    assert selected() == []
    everything = gpumatrix("list").stdout.split()
    assert selected("-l", "-t", "sm90") == [name for name in everything if "-90" in name]
    assert selected("-l", "-t", "llama") == [name for name in everything if name.endswith("-llama")]


@pytest.fixture
def copy(tmp_path):
    """The working tree, as a repository of its own."""
    for name in git(ROOT, "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).exists():
            (tmp_path / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "copy" / name)
    for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "copy"]):
        git(tmp_path / "copy", *arguments)
    return tmp_path / "copy"


@pytest.mark.slow
def test_an_off_by_one_in_the_resharding_is_red(gpumatrix, copy):
    layout = copy / "tests/reference/cpp/kvcache/layout.cpp"
    layout.write_text(layout.read_text().replace("std::min(a.end, b.end)}", "std::min(a.end, b.end) - 1}"))
    result = gpumatrix("run", "disagg-90-ucx", cwd=copy)
    assert result.code == 1 and {each["cause"] for each in result.launches("disagg-90-ucx").values()} == {
        "assertion"
    }, result


@pytest.mark.slow
@pytest.mark.parametrize("sm", [80, 86, 89, 90, 100, 103, 120])
def test_a_build_holds_code_for_its_sm_alone(gpumatrix, project, sm):
    pinned = ("--runtime", "host", "--toolchain", "pinned", "--device", "cpu")
    result = gpumatrix("run", f"simple-{sm}-mpi", "--only", "utilities", *pinned)
    library = result.launches(f"simple-{sm}-mpi")["utilities"]["env"]["KVCACHE_LIBRARY"]
    cuobjdump = toolchain.prefix("cpp") / "bin/cuobjdump"
    listing = subprocess.run([cuobjdump, "--list-elf", "--list-ptx", library], capture_output=True, text=True).stdout
    assert set(re.findall(r"sm_\w+\.\w+", listing)) == {f"sm_{sm}.cubin"}


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_outside_the_checkout(gpumatrix, copy, tmp_path, origin):
    requirement = f"git+file://{copy}"
    if origin == "wheel":
        subprocess.check_call([sys.executable, "-m", "build", "--outdir", tmp_path / "dist", copy])
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    subprocess.check_call([sys.executable, "-m", "venv", tmp_path / "venv"])
    subprocess.check_call([tmp_path / "venv/bin/pip", "install", "--quiet", requirement])
    shutil.rmtree(copy)
    (empty := tmp_path / "empty").mkdir()
    settings = {"program": [tmp_path / "venv/bin/gpumatrix"], "cwd": empty}
    result = gpumatrix("run", "disagg-90-ucx", **settings)
    assert result.code == 0 and result.record("disagg-90-ucx")["source"]["kind"] == "bundled", result
    assert gpumatrix("init", "--kind", "cmake", **settings).code == 0
