"""Builds images with the Docker daemon's classic builder."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import filterfalse
from pathlib import Path
from typing import Any

from docker.errors import APIError, DockerException, NotFound
from docker.utils.build import exclude_paths
from requests import RequestException
from urllib3.exceptions import HTTPError

import docker
from gpumatrix import variables
from gpumatrix.environment import archives, base_image, images, toolchain
from gpumatrix.environment.images import Recipe
from gpumatrix.errors import BuildFailed, Unavailable
from gpumatrix.locks import entry_lock
from gpumatrix.paths import cache
from gpumatrix.runtime.docker import connect

PREFIX = Path("/opt/gpumatrix")
NETWORK = ".gpumatrix/network"
_DOCKERFILE = ".gpumatrix/Dockerfile"
_BUILDKIT = re.compile(
    r"^#\s*syntax\s*=|^\s*RUN\s+--|^\s*(COPY|ADD)\s+.*--(link|chmod)|^\s*(RUN|COPY)\s+<<", re.MULTILINE
)
# conda-meta names the mirror that the packages came from; the rest is only large.
_UNUSED = re.compile(
    r"conda-meta|(share/(man|doc|info|locale)|[^/]+/sysroot/usr/(lib\w*|share)/(locale|i18n))/|libexec/.*/cc1obj"
)


def build(recipes: list[dict[str, Any]]) -> None:
    api = connect(timeout=3600)
    try:
        for recipe in (Recipe(**each) for each in recipes):
            with _workspace(recipe) as scratch:
                try:
                    api.inspect_image(recipe.tag)
                except NotFound:
                    _make(api, recipe, scratch)
    except APIError as error:
        raise BuildFailed(f"Docker refused the image: {error.explanation}") from None
    except (DockerException, RequestException, HTTPError):
        raise Unavailable(
            "Docker stopped answering during the image build; restart it, or use --runtime host"
        ) from None


@contextmanager
def _workspace(recipe: Recipe) -> Iterator[Path]:
    """One builder for each image at a time. The next one removes what a killed one left."""
    scratch = cache() / "scratch" / re.sub(r"\W", "-", recipe.tag.rpartition(":")[0] or recipe.tag)
    with entry_lock(scratch) as lock:
        if not lock.take():
            print("waiting for another run's build of this image", flush=True)
            lock.wait()
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _make(api: docker.APIClient, recipe: Recipe, scratch: Path) -> None:
    if recipe.dockerfile:
        _build_dockerfile(api, recipe, Path(recipe.dockerfile).read_text("utf-8-sig", errors="replace"))
    elif recipe.variant:
        _import_toolchain(api, recipe.tag, recipe.variant, scratch)
    else:
        base_image.pull_if_missing(api, recipe.tag)
        return
    images.mark_built(recipe.tag)


def _import_toolchain(api: docker.APIClient, tag: str, variant: str, scratch: Path) -> None:
    """An import writes each file once. A Dockerfile's ADD writes it three times, which is far slower."""
    with ThreadPoolExecutor() as pool:
        base = pool.submit(base_image.fetch, api, scratch / "base.tar")
        toolchain.install(variant, scratch / "toolchain", PREFIX)
        base.result()
    print(f"importing {tag}", flush=True)
    with (scratch / "base.tar").open("rb") as system:
        content = archives.stream(archives.from_tar(system), _toolchain_files(scratch / "toolchain"))
        answer = api.import_image_from_stream(content, *tag.split(":"))
    if '"error"' in answer:
        raise BuildFailed(f"Docker could not import the toolchain: {answer.strip()[-500:]}")


def _toolchain_files(folder: Path) -> Iterator[archives.Entry]:
    names = (str(path.relative_to(folder)) for path in sorted([folder, *folder.rglob("*")]))
    for member, file in archives.from_folder(folder, filterfalse(_UNUSED.match, names), f"{PREFIX}/"):
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        member.mode |= 0o055 if member.mode & 0o100 else 0o044  # whatever the caller's umask
        yield member, file


def _build_dockerfile(api: docker.APIClient, recipe: Recipe, text: str) -> None:
    if _BUILDKIT.search(text):
        _build_with_cli(recipe)
        return
    context = Path(recipe.context or ".")
    ignore = context / ".dockerignore"
    patterns = [line.strip() for line in ignore.read_text().splitlines()] if ignore.exists() else []
    names = sorted(exclude_paths(str(context), [each for each in patterns if each and not each.startswith("#")]))
    ours = archives.from_bytes({_DOCKERFILE: text.encode(), **_network_files(text)})
    stages = _send(api, recipe, archives.stream(ours, archives.from_folder(context, names)))
    for stage in stages[:-1] if NETWORK in text else ():
        with suppress(APIError):  # it holds the host's settings, and perhaps a password
            api.remove_image(stage)


def _network_files(dockerfile: str) -> dict[str, bytes]:
    """For a throw-away stage that downloads: `COPY .gpumatrix/network /network`, then `. /network/env.sh`."""
    if NETWORK not in dockerfile:
        return {}
    bundle = variables.ca_bundle()
    settings = variables.download_settings(bundle and "/network/ca.pem")
    script = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in settings.items() if name != "HF_HOME")
    return {f"{NETWORK}/env.sh": script.encode(), f"{NETWORK}/ca.pem": Path(bundle).read_bytes() if bundle else b""}


def _send(api: docker.APIClient, recipe: Recipe, context: Iterator[bytes]) -> list[str]:
    """Returns the image of each stage."""
    print(f"building {recipe.tag}", flush=True)
    stages = []
    for entry in api.build(
        fileobj=context,  # type: ignore[arg-type]
        custom_context=True,
        dockerfile=_DOCKERFILE,
        tag=recipe.tag,
        target=recipe.target,
        # Docker keeps the proxy arguments out of the image and its history.
        buildargs=variables.matching(os.environ, variables.PROXIES) | recipe.arguments,
        network_mode="host",
        rm=True,
        forcerm=True,
        decode=True,
    ):
        if "error" in entry:  # the stream reports failure as data
            raise BuildFailed(f"{recipe.dockerfile}: {entry['error']}")
        print(entry.get("stream", ""), end="", flush=True)
        stages += [entry["aux"]["ID"]] if "ID" in entry.get("aux", {}) else []
    return stages


def _build_with_cli(recipe: Recipe) -> None:
    """The SDK cannot speak to BuildKit."""
    command = [
        "docker",
        "build",
        "--network=host",
        "--progress=plain",
        f"--tag={recipe.tag}",
        f"--file={recipe.dockerfile}",
    ]
    command += [f"--target={recipe.target}"] if recipe.target else []
    command += [f"--build-arg={name}={value}" for name, value in recipe.arguments.items()]
    command += [f"--build-arg={name}" for name in variables.matching(os.environ, variables.PROXIES)]
    if not shutil.which("docker") or subprocess.call(["docker", "buildx", "version"]):
        raise BuildFailed(f"{recipe.dockerfile} uses BuildKit's syntax; install the docker command with buildx")
    if subprocess.call([*command, str(recipe.context)]):
        raise BuildFailed(f"`docker build` of {recipe.dockerfile} failed")
