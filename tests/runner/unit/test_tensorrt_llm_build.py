"""What the build script of the `tensorrt-llm` project decides from its machine."""

import importlib
import subprocess
import sys

import pytest
from harness import FIXTURES, ROOT


@pytest.fixture
def build(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docker/tensorrt-llm")
    yield importlib.import_module("build")
    del sys.modules["build"], sys.modules["common"]


@pytest.mark.parametrize(("cores", "gibibytes", "jobs"), [(224, 2000, 224), (64, 64, 16), (8, 2, 1)])
def test_jobs_go_by_cores_and_memory(build, cores, gibibytes, jobs):
    assert build.job_count(cores, gibibytes << 30) == jobs


def test_a_containers_memory_limit_counts(build, monkeypatch, tmp_path):
    (tmp_path / "limited").write_text("1048576\n")
    (tmp_path / "unlimited").write_text("max\n")
    monkeypatch.setattr(build, "CGROUP_LIMITS", [tmp_path / name for name in ("unlimited", "missing", "limited")])
    assert build.memory() == 1 << 20


@pytest.mark.parametrize("folder", [None, "lib64", "targets/sbsa-linux/lib"])
def test_nvrtc_is_linked_dynamically_where_the_toolkit_has_no_static_library(build, monkeypatch, tmp_path, folder):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch(0o755)
    if folder:
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "libnvrtc_static.a").touch()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.chdir(FIXTURES / "miniature_checkout")
    assert ("--nvrtc_dynamic_linking" in build.optional_flags(sys.executable)) == (folder is None)


def test_the_venv_sees_the_packages_of_the_python_that_made_it_even_if_that_is_a_venv(build, monkeypatch, tmp_path):
    monkeypatch.setenv("PIP_CONSTRAINT", "")  # so that it is put back
    python = build.make_venv(tmp_path / "venv")
    found = subprocess.check_output([python, "-c", "import pytest; print(pytest.__file__)"], text=True)
    assert found.strip() == pytest.__file__
