"""A runtime provides an environment, and a channel to an agent inside it. Nothing above assumes a local process."""

from collections.abc import Callable

from gpumatrix.errors import Unavailable, UsageError
from gpumatrix.plan.options import Options
from gpumatrix.runtime.base import Engine, Runtime


def _docker() -> Engine:
    from gpumatrix.runtime.containers.docker import DockerRuntime

    return DockerRuntime()


def _podman() -> Engine:
    from gpumatrix.runtime.containers.podman import PodmanRuntime

    return PodmanRuntime()


def _apptainer() -> Engine:
    from gpumatrix.runtime.containers.apptainer import ApptainerRuntime

    return ApptainerRuntime()


def _enroot() -> Engine:
    from gpumatrix.runtime.containers.enroot import EnrootRuntime

    return EnrootRuntime()


# The container engines, by their name in --runtime. Each function reaches its engine, or raises Unavailable.
# They import late, because the command line reads this table, and an engine's client is slow to load.
ENGINES: dict[str, Callable[[], Engine]] = {
    "docker": _docker,
    "podman": _podman,
    "apptainer": _apptainer,
    "enroot": _enroot,
}
DEFAULT_ENGINE = "docker"


def choose_runtime(options: Options, container_key: str | None) -> tuple[Runtime, str]:
    """Returns the runtime, and a line that says which and why.

    `container_key` is what the manifest asks of a container, for which the host is no stand-in.
    """
    from gpumatrix.runtime.host import HostRuntime

    if options.runtime == "host":
        return HostRuntime(options.toolchain), "runtime: host"
    name = options.runtime or DEFAULT_ENGINE
    is_chosen = options.runtime or options.image
    if options.cluster and name == "docker":
        problem = "the nodes of a cluster do not use Docker; choose --runtime enroot, apptainer or podman"
        if is_chosen:
            raise UsageError(problem)
        if container_key:
            raise Unavailable(f"the project has {container_key}, and {problem}, or --runtime host to do without")
        return HostRuntime(options.toolchain), "runtime: host, because the nodes of a cluster do not use Docker"
    try:
        return ENGINES[name](), f"runtime: {name}"
    except Unavailable as error:
        if is_chosen:
            raise
        if container_key:
            raise Unavailable(f"the project has {container_key}, so it needs a container: {error}") from None
        return HostRuntime(options.toolchain), f"runtime: host, because {name.title()} does not answer"
