"""The tests use real mpirun, real containers and real binaries.

They have a cache of their own beside the user's, gpumatrix-tests, in which toolchains and builds last between runs.

GPUMATRIX_TEST_RUNTIMES=host leaves Docker out. So does a machine where Docker does not answer, except in CI.
"""

import compileall
import os
import shutil
import textwrap
from functools import cache

import later_slurm
import pytest
from harness import Gpumatrix, wait_until
from miniature import Miniature
from slurm import Slurm, why_no_slurm

import docker
from gpumatrix.environment.conda.toolchain import install_conda, install_on_host
from gpumatrix.environment.images.docker_client import connect
from gpumatrix.environment.images.recipes import built_in
from gpumatrix.errors import Unavailable
from gpumatrix.store import paths
from gpumatrix.store.locks import entry_lock


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist's workers inherit it
        os.environ["GPUMATRIX_CACHE"] = f"{paths.cache()}-tests"
        # As pip does on installing. Where Python may write no bytecode, each run would otherwise compile it all.
        compileall.compile_dir(paths.PACKAGE, quiet=1)


@cache
def why_no_docker():
    if "docker" not in os.environ.get("GPUMATRIX_TEST_RUNTIMES", "docker"):
        return "GPUMATRIX_TEST_RUNTIMES leaves Docker out"
    try:
        connect()
    except Unavailable as error:
        if os.environ.get("CI"):
            raise
        return str(error)
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow_in_docker") and item.callspec.params["runtime"] == "docker":
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def needs_docker():
    if reason := why_no_docker():
        pytest.skip(reason)


@pytest.fixture(params=["hosts-slurm", pytest.param("later-slurm", marks=pytest.mark.slow)])
def new_slurm(request, tmp_path_factory):
    """Starts a two-node Slurm. Its nodes see the tests' temporary folders."""
    if reason := why_no_slurm():
        assert not os.environ.get("CI"), reason
        pytest.skip(reason)
    install_on_host("cpp")  # the cluster has no network
    started, packages = [], later_slurm.installed() if request.param == "later-slurm" else None

    def start(gpus=0, **settings):
        started.append(Slurm([tmp_path_factory.getbasetemp()], gpus, packages, **settings))
        wait_until(started[-1].is_ready)
        return started[-1]

    yield start
    for each in started:
        each.stop()


@pytest.fixture(scope="session")
def apptainer_path(tmp_path_factory):
    """A PATH that has it, once it has the built-in image."""
    folder, scratch = paths.cache() / "tools/test-apptainer", tmp_path_factory.mktemp("apptainer")
    path = f"{os.environ['PATH']}:{folder}/bin"
    with entry_lock(folder) as lock:
        lock.wait()
        if not shutil.which("apptainer", path=path):
            install_conda(["apptainer=1.4.5"], folder, folder)
    (scratch / "gpumatrix.toml").write_text('suites.s.launches = [{ name = "a", command = "true" }]')
    result = Gpumatrix(scratch)("run", "s", "--runtime", "apptainer", env={"PATH": path})
    assert result.code == 0, result
    return path


@pytest.fixture
def slurm(new_slurm):
    return new_slurm()


@pytest.fixture(scope="session", params=["host", "docker"])
def runtime(request):
    if request.param == "docker":
        request.getfixturevalue("builtin_image")
    return request.param


@pytest.fixture
def gpumatrix(tmp_path_factory):
    runner = Gpumatrix(tmp_path_factory.mktemp("gpumatrix"))
    yield runner
    runner.end_all()


@pytest.fixture
def project(tmp_path):
    """Writes a manifest, and further files by keyword (`test_a_py` is test_a.py); returns the folder."""

    def write(manifest, **files):
        folder = tmp_path / "my próject"
        folder.mkdir(exist_ok=True)
        for name, text in {"gpumatrix_toml": manifest, **files}.items():
            (folder / ".".join(name.rsplit("_", 1))).write_text(textwrap.dedent(text))
        return folder

    return write


@pytest.fixture
def new_miniature(gpumatrix, tmp_path):
    """Makes the test's one copy of the miniature TensorRT-LLM checkout."""
    made = []

    def make(options=(), env=None):
        made.append(Miniature(gpumatrix, tmp_path, options, env))
        return made[0]

    yield make
    for miniature in made:
        miniature.remove_trees()


@pytest.fixture(scope="session")
def builtin_image(needs_docker, tmp_path_factory):
    """Its tag, once it is built."""
    folder = tmp_path_factory.mktemp("image")
    (folder / "gpumatrix.toml").write_text('suites.s.launches = [{ name = "a", command = "true" }]')
    result = Gpumatrix(folder)("run", "s", "--runtime", "docker")
    assert result.code == 0, result
    return built_in("cpp")[-1].tag


@pytest.fixture
def project_images(builtin_image):
    """Removes the images of the project named `throw-away`."""
    yield
    client = docker.from_env()
    for image in client.images.list(f"gpumatrix-project-throw-away-{os.getpid()}"):
        for tag in image.tags:
            client.images.remove(tag)


@pytest.fixture(scope="session", autouse=True)
def remove_our_build_trees(tmp_path_factory):
    yield
    for link in paths.cache().glob("trees/*/checkout"):
        if link.is_symlink() and link.readlink().is_relative_to(tmp_path_factory.getbasetemp()):
            shutil.rmtree(link.parent, ignore_errors=True)
            link.parent.with_name(f"{link.parent.name}.lock").unlink(missing_ok=True)
