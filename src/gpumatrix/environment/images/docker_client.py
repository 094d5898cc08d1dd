"""Reaches the Docker daemon, and turns its errors into messages with a remedy."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from docker.context import ContextAPI
from docker.errors import APIError, DockerException

import docker
from gpumatrix.errors import Unavailable
from gpumatrix.machine.health import driver_remedy

LABEL = "gpumatrix.container"  # on every container that we make
JOB_LABEL = "gpumatrix.job"


def connect(timeout: int = 120) -> docker.APIClient:
    try:
        api = docker.from_env(timeout=10).api
    except (DockerException, OSError, ValueError) as error:
        denied = "Permission denied" in str(error)
        remedy = "add your user to the docker group" if denied else "start it"
        raise Unavailable(f"Docker does not answer at {_address()}; {remedy}, or use --runtime host") from None
    api.timeout = timeout
    return api


def _address() -> str:
    if chosen := os.environ.get("DOCKER_HOST"):
        return chosen
    with suppress(DockerException, OSError, ValueError):
        if context := ContextAPI.get_context(os.environ.get("DOCKER_CONTEXT")):
            return f"{context.Host} (context {context.Name})"
    return "the address of its current context"


def export(api: docker.APIClient, image: str, take: Callable[[Iterator[bytes]], None]) -> None:
    """Hands an image's files to `take`, as a tar stream."""
    container = api.create_container(image, ["true"], labels={LABEL: ""})
    try:
        take(api.export(container))
    finally:
        api.remove_container(container, v=True)


@contextmanager
def docker_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except APIError as error:
        raise Unavailable(f"Docker could not {doing}: {error.explanation}; {_remedy(str(error))}") from None
    except (DockerException, OSError):
        raise Unavailable(
            f"Docker stopped answering when asked to {doing}; restart it, or use --runtime host"
        ) from None


def _remedy(error: str) -> str:
    if "nvidia-container" in error:
        return driver_remedy(error) or "check `nvidia-container-cli info`, or use --runtime host"
    if "CDI" in error:
        return "the CDI specification may be stale: run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`"
    if "bind source path does not exist" in error:
        return "the daemon must see the same files as gpumatrix; use --runtime host where it cannot"
    if "no space left" in error:
        return "free space with `gpumatrix clean --all`"
    return "check [container] in the manifest, or use --runtime host"
