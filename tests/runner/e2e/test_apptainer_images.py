"""Images that Apptainer is given as files of this host."""

import hashlib
import io
import json
import shutil
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from daemons import LOGIN, own_registry
from sandboxes import apptainer, small_sandbox

import docker
from gpumatrix.environment.images.registry import NoRegistry, pull_with
from gpumatrix.errors import BuildFailed

pytestmark = pytest.mark.slow
SHOWS_THE_BUILD = """
build.run = "cat /usr/lib/note > {build}/note"
suites.s.launches = [{ name = "a", command = "cat {build}/note" }]"""


@pytest.fixture
def sandbox(tmp_path, apptainer_path):
    root = small_sandbox(tmp_path, apptainer_path)
    (root / "usr/lib/note").write_text("first")
    return root


@pytest.fixture
def run(gpumatrix, apptainer_path):
    def run(folder, image, **env):
        arguments = ("-C", folder, "run", "s", "--runtime", "apptainer", "--image", image)
        return gpumatrix(*arguments, env={"PATH": apptainer_path, **env})

    return run


def said(result):
    assert result.code == 0, result
    return (result.out / "s/a/rank-0.log").read_text().strip()


def save_as_docker_does(root, archive):
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        tar.add(root, ".")
    layers = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer.getvalue()).hexdigest()}"]}
    files = {
        "layer.tar": layer.getvalue(),
        "config.json": json.dumps({"architecture": "amd64", "os": "linux", "rootfs": layers, "config": {}}).encode(),
        "manifest.json": json.dumps([{"Config": "config.json", "Layers": ["layer.tar"]}]).encode(),
    }
    with tarfile.open(archive, "w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))


def test_a_sif_file_runs_stays_and_is_used_by_repro(gpumatrix, project, run, sandbox, apptainer_path, tmp_path):
    image = tmp_path / "my image.sif"
    apptainer(apptainer_path, "build", image, sandbox)
    assert said(run(project(SHOWS_THE_BUILD), image, APPTAINER_DISABLE_CACHE="1")) == "first" and image.exists()
    folder = project('suites.s.launches = [{ name = "a", command = "cat /usr/lib/note; exit 5" }]')
    failed = run(folder, image)
    again = gpumatrix("-C", folder, "repro", failed.out, "--here", "--yes", env={"PATH": apptainer_path})
    assert again.code == 1 and (again.out / "s/a/rank-0.log").read_text() == "first", again


@pytest.mark.parametrize("is_archive", [False, True])
def test_an_image_that_has_changed_is_read_again_and_built_in_again(project, run, sandbox, tmp_path, is_archive):
    folder, image = project(SHOWS_THE_BUILD), f"docker-archive:{tmp_path}/image.tar" if is_archive else sandbox
    for note in ("first", "second"):
        (sandbox / "usr/lib/note").write_text(note)
        if is_archive:
            save_as_docker_does(sandbox, tmp_path / "image.tar")
        result = run(folder, image)
        assert said(result) == note and "build: " in result.stdout
    assert "build: " not in run(folder, image).stdout


@pytest.mark.parametrize("image", ["/no/such.sif", "docker-archive:/no/such.tar"])
def test_a_missing_file_is_named(project, run, image):
    result = run(project(SHOWS_THE_BUILD), image)
    assert result.code == 2 and "there is no image at /no/such" in result.stderr, result


@pytest.mark.parametrize("answers", [False, True])
def test_only_a_registry_that_does_not_answer_counts_as_none(apptainer_path, monkeypatch, tmp_path, answers):
    """Only then may the host's apt sources stand in for the base image."""
    monkeypatch.setenv("PATH", apptainer_path)
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:  # it refuses every request
        source = f"docker://127.0.0.1:{server.server_port}/base"
        if answers:
            threading.Thread(target=server.serve_forever, daemon=True).start()
        else:
            server.server_close()
        with pytest.raises(BuildFailed) as raised:
            pull_with(["apptainer", "pull", "--no-https", "--disable-cache", f"{tmp_path}/a.sif", source], "failed")
        if answers:
            server.shutdown()
    assert isinstance(raised.value, NoRegistry) != answers


def test_a_tmpfs_holds_more_than_apptainers_own_64_mebibytes(project, run, sandbox):
    command = "head -c 100M /dev/zero > /scratch/large && echo written"
    manifest = f'container.tmpfs."/scratch" = ""\nsuites.s.launches = [{{ name = "a", command = "{command}" }}]'
    assert said(run(project(manifest), sandbox)) == "written"


def test_a_tag_that_has_moved_is_fetched_again_and_one_that_cannot_be_checked_says_so(
    project, run, sandbox, tmp_path, needs_docker
):
    folder, api = project(SHOWS_THE_BUILD), docker.from_env().api
    login = dict(zip(("APPTAINER_DOCKER_USERNAME", "APPTAINER_DOCKER_PASSWORD"), LOGIN, strict=True))
    env = login | {"APPTAINER_NOHTTPS": "1", "GPUMATRIX_CACHE": tmp_path / "cache"}
    with own_registry(tmp_path) as address:
        image = f"{address}/small:latest"
        for note in ("first", "second"):
            (sandbox / "usr/lib/note").write_text(note)
            archive = shutil.make_archive(tmp_path / "root", "tar", sandbox)
            api.import_image_from_file(archive, f"{address}/small", "latest", ["ENV PATH=/usr/bin:/bin"])
            api.push(image, auth_config=dict(zip(("username", "password"), LOGIN, strict=True)))
            api.remove_image(image)
            assert said(run(folder, image, **env)) == note
        assert "image: " not in run(folder, image, **env).stdout
    offline = run(folder, image, **env)
    assert said(offline) == "second" and "whether the tag has moved" in offline.stdout
