"""Pulling and building images, with a real registry on loopback, BuildKit, and daemons that remap users."""

import base64
import json
import os
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from io import BytesIO

import pytest
from daemons import HOLLOW_MOUNTS, LOGIN, hollow_system, import_hollow_image, needs_program, own_daemon, own_registry
from docker.errors import NotFound
from harness import OWN_IMAGE, made_up_gpus

from gpumatrix.environment.conda import toolchain
from gpumatrix.environment.images import base_image, dockerfiles, image_build, recipes, registry
from gpumatrix.environment.images.docker_client import connect
from gpumatrix.errors import BuildFailed
from gpumatrix.store import paths
from gpumatrix.store.locks import entry_lock

DOCKER = ("--runtime", "docker")
TRIVIAL = 'suites.s.launches = { name = "a", command = "true" }\n'


def docker_config(folder, **config):
    (folder / "docker").mkdir(exist_ok=True)
    (folder / "docker/config.json").write_text(json.dumps(config))
    return {"DOCKER_CONFIG": folder / "docker"}


def login(image, password=LOGIN[1]):
    return {image.partition("/")[0]: {"auth": base64.b64encode(f"{LOGIN[0]}:{password}".encode()).decode()}}


@pytest.fixture
def private_image(needs_docker, tmp_path_factory):
    """The name of an image that only the registry has."""
    api = connect()
    with own_registry(tmp_path_factory.mktemp("registry")) as address:
        name = f"{address}/hollow"
        import_hollow_image(api, name)
        assert "error" not in api.push(name, auth_config=dict(zip(("username", "password"), LOGIN, strict=True)))
        api.remove_image(name)
        yield name
    if api.images(name):
        api.remove_image(name)


def test_a_pull_with_no_login_a_wrong_one_and_the_right_one(gpumatrix, project, private_image, tmp_path):
    def run(auths, image=private_image):
        env = docker_config(tmp_path, auths=auths)
        return gpumatrix("run", "s", *DOCKER, "--image", image, cwd=project(HOLLOW_MOUNTS + TRIVIAL), env=env)

    for auths, reason in (
        ({}, "no basic auth credentials"),
        (login(private_image, "wrong"), "authentication required"),
    ):
        result = run(auths)
        assert result.code == 4 and reason in result.stderr and "log in with `docker login`" in result.stderr, result
    assert "check its name and tag" in run(login(private_image), f"{private_image}:other").stderr
    result = run(login(private_image))
    assert result.code == 0 and "Pull complete" in (result.out / "s/image.log").read_text(), result


@pytest.mark.parametrize("helper", [None, "echo locked; exit 1", "echo nonsense"])
@pytest.mark.parametrize("by", ["pull", "build"])
@pytest.mark.slow
def test_a_broken_credential_helper_is_named_only_where_its_login_is_needed(
    gpumatrix, project, private_image, project_images, tmp_path, helper, by
):
    if helper:
        (tmp_path / "docker-credential-broken").write_text(f"#!/bin/sh\n{helper}\n")
        (tmp_path / "docker-credential-broken").chmod(0o755)
    image = f'image.name = "{private_image}"\n' if by == "pull" else OWN_IMAGE
    folder = project(image + HOLLOW_MOUNTS + TRIVIAL, image_txt=f"FROM {private_image}\nENV A=1\n")

    def run(**config):
        env = docker_config(tmp_path, **config) | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        return gpumatrix("run", "s", *DOCKER, cwd=folder, env=env)

    needed = run(credsStore="broken", auths={private_image.partition("/")[0]: {}})
    assert needed.code == 4 and "docker-credential-broken is broken: mend it" in needed.stderr, needed
    assert "Traceback" not in needed.stderr
    unrelated = run(credHelpers={"other.invalid": "broken"}, auths=login(private_image))
    assert unrelated.code == 0, unrelated


class RateLimit(BaseHTTPRequestHandler):
    def do_GET(self):
        body = {"errors": [{"code": "TOOMANYREQUESTS", "message": "You have reached your pull rate limit."}]}
        self.send_response(200 if self.path == "/v2/" else 429)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    do_HEAD = do_GET


def test_only_a_registry_that_does_not_answer_lets_apt_stand_in(needs_docker, tmp_path, monkeypatch, capsys):
    server = HTTPServer(("127.0.0.1", 0), RateLimit)
    monkeypatch.setattr(recipes, "base", lambda: (f"127.0.0.1:{server.server_port}/debian:12", False))
    monkeypatch.setattr(base_image, "_download", lambda folder: [])
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        with pytest.raises(BuildFailed, match=r"pull rate limit.*; wait"):
            base_image.fetch(connect(), tmp_path / "base.tar")
    finally:
        server.shutdown()
        server.server_close()
    assert not (tmp_path / "base.tar").exists()
    assert base_image.fetch(connect(), tmp_path / "base.tar") is False
    assert "connection refused" in capsys.readouterr().out


def test_a_run_says_when_its_base_system_came_from_apt(gpumatrix, project, needs_docker, tmp_path, monkeypatch):
    def from_apt(api, archive):
        archive.write_bytes(hollow_system())
        return False

    monkeypatch.setattr(base_image, "fetch", from_apt)
    monkeypatch.setattr(toolchain, "install", lambda variant, folder, *_: folder.mkdir())
    monkeypatch.setenv("GPUMATRIX_CACHE", str(tmp_path))
    tag = f"gpumatrix-test-apt:{os.getpid()}"
    image_build.build([{"tag": tag, "variant": "cpp"}])
    try:
        result = gpumatrix("run", "s", "--image", tag, cwd=project(HOLLOW_MOUNTS + TRIVIAL))
    finally:
        connect().remove_image(tag)
    assert result.record("s")["machine"]["environment"] == f"image {tag}, on a base system from the host's apt sources"


class Docker29:
    def inspect_image(self, tag):
        raise NotFound("")

    def pull(self, tag, **settings):
        yield {"status": "Pulling fs layer", "progressDetail": {}, "id": "a1"}
        yield from ({"status": "Downloading", "progressDetail": {"current": n}, "id": "a1"} for n in range(1, 99))
        yield {"errorDetail": {"message": "no space left on device"}}


def test_a_pull_without_the_keys_progress_and_error(capsys):
    with pytest.raises(BuildFailed, match="no space left"):
        registry.pull_if_missing(Docker29(), "a")
    assert capsys.readouterr().out == "pulling a\na1 Pulling fs layer\n"


@pytest.mark.parametrize(
    ("text", "feature"),
    [
        ("# syntax=docker/dockerfile:1\nFROM a", "# syntax="),
        ("run \\\n  # why\n  --mount=type=cache,target=/c true", "run  --mount"),
        ("RUN <<EOF\ntrue\nEOF", "<<EOF"),
        ("RUN python3 - <<-'END' > /x\n\tprint(1)\n\tEND", "<<END"),
        ("COPY --chown=1 <<EOF /x\ntext\nEOF", "<<EOF"),
        ("COPY --from=a --parents x/y /", "COPY --from=a --parents"),
        ("COPY --link a /", "COPY --link"),
        ("ADD --checksum=sha256:0 https://example.invalid/a /", "ADD --checksum"),
        ("ADD https://example.invalid/a.git#v1 /a", "ADD https://example.invalid/a.git"),
        ("FROM --platform=$BUILDPLATFORM a", "$BUILDPLATFORM"),
        ("ARG TARGETARCH\nRUN echo ${TARGETARCH}", "$TARGETARCH"),
        ('ARG TARGETARCH\nRUN make TARGETARCH="$TARGETARCH"', "$TARGETARCH"),
        ("RUN cat <<END-OF\ntext\nEND-OF", "<<END-OF"),
        ("ENV PROMPT='${PWD##*/}'\nRUN true \\\n\n  env ${X%.*}", None),
        ("ENV A=${B%.*}", "ENV A=${B%"),
        ("FROM --platform=linux/amd64 a\nCOPY --from=a --chown=1:1 a--link /\nRUN ls --all ${A%.*}", None),
        ("RUN echo $((1 << n)) && cat <<< text\n# RUN --mount=type=cache", None),
        ("ARG TARGETARCH=amd64\nRUN echo $TARGETARCH ${TARGETOS:-linux} $BUILDOS", None),
    ],
)
def test_what_needs_buildkit(text, feature):
    assert dockerfiles.buildkit_feature(text, ["BUILDOS"]) == feature


@pytest.fixture
def buildx(tmp_path):
    """The variables under which the docker command finds it."""
    needs_program("docker")
    folder = paths.cache() / "projects/tests-buildx"
    with entry_lock(folder) as lock:
        lock.wait()
        if not (folder / "bin/docker-buildx").exists():
            toolchain.install_conda(["docker-buildx=0.34.1"], folder, folder)
    return docker_config(tmp_path, cliPluginsExtraDirs=[str(folder / "bin")])


BOTH = """
ARG GPUMATRIX_IMAGE
FROM ${GPUMATRIX_IMAGE} AS download
COPY .gpumatrix/network /network
ARG WORD
RUN . /network/env.sh && echo "$WORD $PIP_TRUSTED_HOST $no_proxy" > /downloaded
FROM ${GPUMATRIX_IMAGE}
COPY --from=download /downloaded /
COPY *.dat /data/
"""
BUILDKIT_ONLY = """
ARG TARGETOS
RUN --mount=type=bind,source=kept.dat,target=/kept (cat /kept; echo $TARGETOS) > /extra
"""


@pytest.mark.parametrize(("more", "extra"), [("", ""), (BUILDKIT_ONLY, "kept linux\n")], ids=["classic", "buildkit"])
@pytest.mark.slow
def test_the_two_builders_agree(gpumatrix, project, project_images, buildx, more, extra):
    launch = 'suites.s.launches = { name = "a", command = "ls /data; cat /downloaded /extra 2>/dev/null || true" }'
    manifest = f'{OWN_IMAGE}image.build-args.WORD = "word"\n{launch}'
    folder = project(manifest, image_txt=BOTH + more, kept_dat="kept ", ignored_dat="")
    (folder / "image.txt.dockerignore").write_text("ignored.dat\n")
    env = buildx | {"PIP_TRUSTED_HOST": "index.invalid", "no_proxy": "intranet.invalid", "BUILDX_BUILDER": "other"}
    result = gpumatrix("run", "s", *DOCKER, cwd=folder, env=env)
    assert result.code == 0, result
    assert (result.out / "s/a/rank-0.log").read_text() == f"kept.dat\nword index.invalid intranet.invalid\n{extra}"
    image = result.record("s")["machine"]["image"]
    assert ".invalid" not in str([connect().inspect_image(image), connect().history(image)])


def test_buildkits_syntax_without_buildx_is_named(gpumatrix, project, needs_docker, tmp_path):
    folder = project(OWN_IMAGE + TRIVIAL, image_txt="FROM scratch\nCOPY --parents a/b /\n")
    result = gpumatrix("run", "s", *DOCKER, cwd=folder, env={"PATH": tmp_path})
    assert result.code == 4 and "uses `COPY --parents`, which needs BuildKit" in result.stderr, result


def test_a_context_belongs_to_root_and_names_a_file_that_cannot_be_read(tmp_path):
    (tmp_path / "file").touch()
    if os.getuid() == 0:
        os.chown(tmp_path / "file", 1234567, 1234567)
    with tarfile.open(fileobj=BytesIO(b"".join(dockerfiles.context(tmp_path, tmp_path / "image", "")))) as archive:
        assert {(member.uid, member.gid) for member in archive} == {(0, 0)} and "file" in archive.getnames()
    with pytest.raises(BuildFailed, match="missing of the build context: No such file"):
        list(dockerfiles.context(tmp_path / "missing", tmp_path / "image", ""))


@pytest.mark.slow
def test_a_daemon_that_remaps_users_builds_and_runs(gpumatrix, project, needs_docker):
    launch = 'suites.s.launches = { name = "a", command = "cat /owned.txt > {out}/written" }'
    folder = project(OWN_IMAGE + HOLLOW_MOUNTS + launch, image_txt="FROM hollow\nCOPY owned.txt /\n", owned_txt="text")
    with own_daemon("--userns-remap=nobody:nogroup") as address:
        os.chown(folder / "owned.txt", 1234567, 1234567)
        result = gpumatrix("run", "s", *DOCKER, cwd=folder, env={"DOCKER_HOST": address})
    assert result.code == 0, result
    written = result.out / "s/a/written"
    assert (written.read_text(), written.stat().st_uid) == ("text", os.getuid())


@pytest.mark.slow
def test_the_cuda_build_of_torch_installs_and_imports(gpumatrix, project, runtime):
    check = "import torch, transformers, torchao, triton; print('CUDA', torch.version.cuda, torch.cuda.nccl.version())"
    command = json.dumps(f'python3 -m pip check && python3 -c "{check}"')
    launch = f'{{ name = "a", command = {command}, gpus = 1, expect = "CUDA 13" }}'
    folder = project(f'suites.s = {{ stage = "torch", launches = {launch} }}')
    result = gpumatrix("run", "s", "--runtime", runtime, "--toolchain", "pinned", cwd=folder, gpus=made_up_gpus(1))
    assert result.code == 0, result
