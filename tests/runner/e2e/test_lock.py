"""`gpumatrix lock`, and the versions that `repro` takes."""

import json
from types import SimpleNamespace

import pytest
from harness import Gpumatrix, git
from wheels import make_wheel

PINNED = ("--runtime", "host", "--toolchain", "pinned")
# It fails with the first version of what gm-a needs, and passes with the second.
MANIFEST = """
environment.requirements = ["requirements.txt"]
suites.s.launches = [{ name = "a", command = "python3 -c 'import gm_b; assert gm_b.VERSION == str(2.0)'" }]
"""


def start(scratch):
    folder, index = scratch / "project", scratch / "private-index"
    folder.mkdir()
    (folder / "gpumatrix.toml").write_text(MANIFEST)
    (folder / "requirements.txt").write_text(f"--no-index\n--find-links {index.as_uri()}\ngm-a\n")
    make_wheel(index, "gm-a", requires=["gm-b"])
    make_wheel(index, "gm-b")
    return folder, index


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    """A lock, a run after a newer version has come out, and one after the requirements have changed."""
    gpumatrix = Gpumatrix(tmp_path_factory.mktemp("lock"))
    folder, index = start(gpumatrix.scratch)
    locking = gpumatrix("lock", "-C", folder)
    assert locking.code == 0, locking
    make_wheel(index, "gm-b", "2.0")
    run = gpumatrix("run", "s", "-C", folder, *PINNED)
    with (folder / "requirements.txt").open("a") as file:
        file.write("gm-c\n")
    stale = gpumatrix("run", "s", "-C", folder, *PINNED)
    return SimpleNamespace(text=(folder / "gpumatrix.lock").read_text(), run=run, stale=stale)


def test_a_lock_has_names_and_versions_and_no_address(locked):
    (entry,) = json.loads(locked.text)["environments"]
    assert entry["pins"]["pip"] == ["gm-a==1.0", "gm-b==1.0"]
    assert any(pin.startswith("openmpi=5.") for pin in entry["pins"]["conda"])
    assert "/" not in locked.text


def test_a_run_keeps_to_the_lock(locked):
    assert (locked.run.code, locked.run.record("s")["packages"]["gm-b"]) == (1, "1.0"), locked.run


def test_a_stale_lock_is_an_error(locked):
    assert locked.stale.code == 2, locked.stale
    assert "gpumatrix.lock is stale" in locked.stale.stderr
    assert "run `gpumatrix lock`" in locked.stale.stderr


def test_without_an_environment_there_is_nothing_to_lock(gpumatrix, project):
    folder = project('suites.s.launches = [{ name = "a", command = "true" }]')
    result = gpumatrix("lock", "-C", folder)
    assert (result.code, (folder / "gpumatrix.lock").exists()) == (0, False), result
    assert "nothing to lock" in result.stdout


def test_repro_takes_the_versions_of_the_record(gpumatrix, tmp_path):
    folder, index = start(tmp_path)
    git(folder, "init", "-q")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "start")
    failed = gpumatrix("run", "s", "-C", folder, *PINNED)
    assert failed.code == 1, failed
    make_wheel(index, "gm-b", "2.0")
    repeated = gpumatrix("repro", failed.out, "--yes", "-C", folder)
    assert (repeated.code, repeated.record("s")["packages"]["gm-b"]) == (1, "1.0"), repeated


@pytest.mark.slow
def test_repro_drops_the_versions_that_no_longer_fit_and_refuses_misshapen_ones(gpumatrix, tmp_path):
    folder, index = start(tmp_path)
    failed = gpumatrix("run", "s", "-C", folder, *PINNED)
    make_wheel(index, "gm-b", "2.0")
    with (folder / "requirements.txt").open("a") as file:
        file.write("gm-b>=2\n")
    fixed = gpumatrix("repro", failed.out, "--yes", "-C", folder, "--here")
    assert fixed.code == 0, fixed
    assert "the recorded versions of its packages are not used" in fixed.stdout
    file = failed.out / "s/run.json"
    file.write_text(file.read_text().replace("gm-b==1.0", "--pre"))
    refused = gpumatrix("repro", failed.out, "--yes", "-C", folder, "--here")
    assert refused.code == 125, refused
    assert "'--pre' is no package with a version" in refused.stderr


@pytest.mark.slow
def test_locking_again_updates_and_keeps_other_platforms(gpumatrix, tmp_path, runtime):
    folder, index = start(tmp_path)
    lock = folder / "gpumatrix.lock"
    command = ("run", "s", "-C", folder, "--runtime", runtime, "--toolchain", "pinned")
    no_docker = {"DOCKER_HOST": f"unix://{tmp_path}/none"}
    lock.write_text("<<<<<<< HEAD")
    assert "gpumatrix.lock is damaged" in gpumatrix(*command).stderr
    assert "gpumatrix.lock is damaged" in gpumatrix("doctor", "-C", folder, env=no_docker).stdout
    assert gpumatrix("lock", "-C", folder).code == 0
    lock.write_text(lock.read_text().replace('"linux-64"', '"linux-aarch64"'))
    assert "has no versions for linux-64" in gpumatrix(*command).stderr
    make_wheel(index, "gm-b", "2.0")
    assert gpumatrix("lock", "-C", folder, "--runtime", runtime).code == 0
    found = {each["pins"]["platform"]: each["pins"]["pip"][1] for each in json.loads(lock.read_text())["environments"]}
    assert found == {"linux-64": "gm-b==2.0", "linux-aarch64": "gm-b==1.0"}
    result = gpumatrix(*command)
    assert result.code == 0, result


@pytest.mark.slow
def test_a_lock_covers_the_dependencies_of_the_own_package_and_not_its_code(gpumatrix, tmp_path):
    folder, index = start(tmp_path)
    make_wheel(index, "gm-b", "2.0")
    make_wheel(index, "gm-builder")
    (folder / "gpumatrix.toml").write_text(f'environment.install = "."{MANIFEST}')
    (folder / "pyproject.toml").write_text('build-system.requires = ["setuptools", "gm-builder"]')
    setup = "import gm_builder, setuptools; setuptools.setup(name='own', version=gm_builder.VERSION, py_modules=[]"
    (folder / "setup.py").write_text(f"{setup})")
    assert gpumatrix("lock", "-C", folder).code == 0
    make_wheel(index, "gm-builder", "2.0")
    (folder / "setup.py").write_text(f"{setup})  # edited")
    result = gpumatrix("run", "s", "-C", folder, *PINNED)
    assert (result.code, result.record("s")["packages"]["own"]) == (0, "1.0"), result
    (folder / "setup.py").write_text(f"{setup}, install_requires=['gm-a'])")
    result = gpumatrix("run", "s", "-C", folder, *PINNED)
    assert result.code == 2, result
    assert "no longer fits the dependencies of environment.install" in result.stderr
