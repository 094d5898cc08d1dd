"""Builds images with the Docker daemon's classic builder."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tarfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import Any

from docker.errors import APIError, DockerException, NotFound
from docker.utils.build import exclude_paths
from requests import RequestException
from urllib3.exceptions import HTTPError

import docker
from gpumatrix import variables
from gpumatrix.environment import base_image, images, toolchain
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
_UNUSED = re.compile(r"(share/(man|doc|info|locale)|[^/]+/sysroot/usr/(lib\w*|share)/(locale|i18n))/|libexec/.*/cc1obj")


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
    """One builder for each image at a time. The path is always the same, so that Docker's layer cache can hit."""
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
    if recipe.dockerfile is None:
        base_image.pull(api, recipe.tag)
        return
    text = Path(recipe.dockerfile).read_text("utf-8-sig", errors="replace")
    files, arguments = {_DOCKERFILE: text.encode()}, dict(recipe.arguments)
    if recipe.variant:
        with ThreadPoolExecutor() as pool:
            base = pool.submit(base_image.provide, api, text, scratch) if recipe.variant == "cpp" else None
            _pack_toolchain(recipe.variant, scratch)
            arguments |= {"BASE": base.result()} if base else {}
        _send(api, recipe, _context(scratch, ["toolchain.tar"], files), arguments)
    elif _BUILDKIT.search(text):
        _build_with_cli(recipe)
    else:
        context = Path(recipe.context or ".")
        ignore = context / ".dockerignore"
        patterns = (
            [each for line in ignore.read_text().splitlines() if (each := line.strip())] if ignore.exists() else []
        )
        names = sorted(exclude_paths(str(context), [each for each in patterns if not each.startswith("#")]))
        stages = _send(api, recipe, _context(context, names, files | _network_files(text)), arguments)
        for stage in stages[:-1] if NETWORK in text else ():
            with suppress(APIError):  # it holds the host's settings, and perhaps a password
                api.remove_image(stage)
    images.mark_built(recipe.tag)


def _pack_toolchain(variant: str, scratch: Path) -> None:
    """The packages are fetched here, on the host, so its proxy, mirror and certificates never enter the image."""
    folder = scratch / "toolchain"
    toolchain.install(variant, folder, PREFIX)
    below = {pin.split("=")[0] for pin in toolchain.pins("cpp", "conda")} if variant != "cpp" else set()
    records = [json.loads(path.read_bytes()) for path in (folder / "conda-meta").glob("*.json")]
    in_parent = {name for record in records if record["name"] in below for name in record["files"]}
    print("packing the toolchain", flush=True)

    def normalise(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        name = member.name.removeprefix("./")
        # conda-meta names the mirror that the packages came from.
        if name == "conda-meta" or name in in_parent or _UNUSED.match(name):
            return None
        member.mtime, member.uid, member.gid, member.uname, member.gname = 1_700_000_000, 0, 0, "", ""
        member.mode |= 0o055 if member.mode & 0o100 else 0o044
        return member

    with tarfile.open(scratch / "toolchain.tar", "w", copybufsize=1 << 20) as archive:  # type: ignore[call-overload]
        archive.add(folder, ".", filter=normalise)


def _network_files(dockerfile: str) -> dict[str, bytes]:
    """For a throw-away stage that downloads: `COPY .gpumatrix/network /network`, then `. /network/env.sh`."""
    if NETWORK not in dockerfile:
        return {}
    bundle = variables.ca_bundle()
    settings = variables.download_settings(bundle and "/network/ca.pem")
    script = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in settings.items() if name != "HF_HOME")
    return {f"{NETWORK}/env.sh": script.encode(), f"{NETWORK}/ca.pem": Path(bundle).read_bytes() if bundle else b""}


def _context(folder: Path, names: list[str], extra: dict[str, bytes]) -> Iterator[bytes]:
    """A tar stream, made as it is sent: a context can be larger than the free memory or disk."""
    describer = tarfile.open(fileobj=BytesIO(), mode="w")  # noqa: SIM115
    for name in names:
        if (member := describer.gettarinfo(folder / name, name)) is None:
            continue
        yield member.tobuf()
        if member.isfile():
            with open(folder / name, "rb") as file:
                yield from iter(lambda: file.read(1 << 20), b"")
            yield from filter(None, [bytes(-member.size % tarfile.BLOCKSIZE)])
    for name, content in extra.items():
        member = tarfile.TarInfo(name)
        member.size = len(content)
        yield member.tobuf() + content + bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _send(api: docker.APIClient, recipe: Recipe, context: Iterator[bytes], arguments: dict[str, str]) -> list[str]:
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
        buildargs=variables.matching(os.environ, variables.PROXIES) | arguments,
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
