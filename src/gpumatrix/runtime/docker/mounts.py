"""Bind mounts. Their paths mean the daemon's host, which is not ours when we run in a container ourselves."""

import re
from contextlib import suppress
from pathlib import Path

from docker.errors import DockerException

import docker
from gpumatrix.errors import Unavailable
from gpumatrix.runtime.base import Bind
from gpumatrix.runtime.inside import LIBRARY as LIBRARY
from gpumatrix.runtime.inside import supervisor_bind as supervisor_bind


def for_daemon(api: docker.APIClient, binds: list[Bind]) -> list[Bind]:
    """One bind for each target, the last given, with its source as the daemon knows it."""
    binds = list({bind.target: bind for bind in binds}.values())
    if (volumes := _own_volumes(api)) is None:
        return binds
    translated = []
    for bind in binds:
        inside = max(
            (each for each in volumes if bind.source.is_relative_to(each)), key=lambda p: len(p.parts), default=None
        )
        if inside:
            translated.append(bind._replace(source=volumes[inside] / bind.source.relative_to(inside)))
        elif not bind.optional:
            raise Unavailable(
                f"gpumatrix runs in a container, and the Docker daemon cannot see {bind.source}; put the checkout, "
                "GPUMATRIX_CACHE and --out on volumes of this container, or use --runtime host"
            )
    return translated


def _own_volumes(api: docker.APIClient) -> dict[Path, Path] | None:
    """If we are in a container of this daemon: where its mounts come from, by where we see them."""
    with suppress(OSError, DockerException):
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace")
        if found := re.search(r"/containers/([0-9a-f]{64})/\S* /etc/(?:hostname|hosts|resolv\.conf) ", mounts):
            own = api.inspect_container(found[1])["Mounts"]
            return {Path(each["Destination"]): Path(each["Source"]) for each in own if each.get("Source")}
    return None
