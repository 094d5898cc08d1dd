"""Runs the podman command, to fetch and build images."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpumatrix.environment.images import dockerfiles, registry
from gpumatrix.environment.images.recipes import Recipe
from gpumatrix.errors import BuildFailed, Unavailable

_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs")  # as `stat` names them


def command() -> list[str]:
    """The podman command, with runc where both versions of cgroups are mounted: crun refuses such a host."""
    runc = shutil.which("runc", path=f"{os.environ.get('PATH', '')}:/usr/sbin")
    return ["podman", f"--runtime={runc}"] if runc and os.path.isdir("/sys/fs/cgroup/unified") else ["podman"]


def inspect(image: str) -> dict[str, Any]:
    """Returns an image's description, which is empty where Podman does not have it."""
    done = subprocess.run([*command(), "image", "inspect", "--", image], capture_output=True)
    return {} if done.returncode else dict(json.loads(done.stdout)[0])


def pull_if_missing(image: str) -> None:
    """Pulls an image. A name without a registry means Docker Hub, as it does for the other engines."""
    if inspect(image):
        return
    first, has_slash, _ = image.partition("/")
    names_registry = has_slash and ("." in first or ":" in first or first == "localhost")
    _require_local_storage()
    argv = [*command(), "pull", "--", image if names_registry else f"docker.io/{image}"]
    registry.pull_with(argv, f"Podman cannot pull image {image!r}; check its name, the network and `podman login`")


def _require_local_storage() -> None:
    """Without root, a layer's files need owners that a network file system does not grant."""
    if os.geteuid() and (folder := info("{{.Store.GraphRoot}}")):
        kind = subprocess.run(["stat", "--file-system", "--format=%T", folder], capture_output=True, text=True).stdout
        if kind.strip() in _NETWORK_FILE_SYSTEMS:
            raise Unavailable(
                f"Podman cannot keep images in {folder}, which is on {kind.strip()}; "
                "set `graphroot` to a local disk in ~/.config/containers/storage.conf"
            )


def info(template: str) -> str:
    done = subprocess.run([*command(), "info", f"--format={template}"], capture_output=True, errors="replace")
    return done.stdout.strip()


def export(image: str, archive: Path) -> list[str]:
    """Writes an image's files as a tar file, and returns its variables."""
    creating = [*command(), "create", "--pull=never", "--network=none", "--", image, "true"]
    container = subprocess.run(creating, stdout=subprocess.PIPE).stdout.decode(errors="replace").strip()
    if not container:
        raise BuildFailed(f"Podman cannot open image {image!r}; check `podman info`")
    try:
        if subprocess.call([*command(), "export", f"--output={archive}", container]):
            raise BuildFailed(f"Podman cannot export image {image!r}; check the free space in the cache")
    finally:
        subprocess.run([*command(), "rm", "--volumes", container], capture_output=True)
    return list(inspect(image)["Config"].get("Env") or [])


def import_folder(root: Path, tag: str, env: Iterable[str]) -> None:
    changes = [f"--change=ENV {each}" for each in env]
    with subprocess.Popen(["tar", "-c", "--owner=0", "--group=0", "-C", root, "."], stdout=subprocess.PIPE) as packing:
        status = subprocess.call([*command(), "import", "--quiet", *changes, "-", tag], stdin=packing.stdout)
    if status or packing.returncode:
        raise BuildFailed("Podman cannot import the built-in image; check `podman info` and its free space")


def build(recipe: Recipe, context: Path) -> None:
    """Builds from what Docker would be sent. No layer is kept, since one may hold the host's network settings."""
    argv = [*command(), "build", "--layers=false", "--force-rm", "--format=docker", *dockerfiles.options(recipe)]
    argv += [f"--file={context / dockerfiles.IN_CONTEXT}", f"--ignorefile={os.devnull}"]
    if subprocess.call([*argv, str(context)]):
        raise BuildFailed(f"`podman build` of {recipe.dockerfile} failed")


def remove(tag: str) -> None:
    subprocess.run([*command(), "rmi", "--", tag], capture_output=True)
