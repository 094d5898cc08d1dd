"""A runtime provides an environment, and a channel to an agent inside it. Nothing above assumes a local process."""

from gpumatrix.errors import Unavailable
from gpumatrix.options import Options
from gpumatrix.runtime.base import Runtime
from gpumatrix.runtime.host import HostRuntime


def choose_runtime(options: Options) -> tuple[Runtime, str]:
    """The runtime, and a line that says which and why."""
    if options.runtime == "host":
        return HostRuntime(options.toolchain), "runtime: host"
    from gpumatrix.runtime.docker import DockerRuntime

    try:
        return DockerRuntime(), "runtime: docker"
    except Unavailable:
        if options.runtime == "docker" or options.image:
            raise
        return HostRuntime(options.toolchain), "runtime: host, because Docker does not answer"
