"""What every runtime offers, and what a container engine offers besides."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

from gpumatrix.environment.wanted import EMPTY_SPEC, EnvironmentSpec
from gpumatrix.environment.worker import Worker
from gpumatrix.machine.gpus import Gpu
from gpumatrix.matrix import Session
from gpumatrix.matrix.project import Project
from gpumatrix.store.paths import python_calling

if TYPE_CHECKING:
    from gpumatrix.supervisor.probes.environment_probe import Facts

SILENCE_SECONDS = 30  # after which an agent counts as lost; it speaks every 2 s
HOST_NETWORK = "host"
NO_NETWORK = "none"  # only a loopback interface
OWN_NETWORK = "of its own"  # whatever keeps a container apart under its engine; no network can have this name


@dataclass(frozen=True)
class Environment:
    id: str  # changes whenever the tools do
    description: str
    pinned: bool = False  # it is our own toolchain
    image: str | None = None
    env: dict[str, str] = field(default_factory=dict)  # what finds the tools, and what their activation sets
    entry: Path | None = None  # its folder in the cache
    facts: "Facts | None" = None  # from the probe, where the runtime has run it already
    wanted: EnvironmentSpec = EMPTY_SPEC  # what the manifest asked of it
    conda: tuple[str, ...] = ()  # its conda packages, where it has our toolchain and they are not those of constraints/
    has_toolchain: bool = False  # it holds our toolchain, perhaps under a project's own Dockerfile
    root: Path | None = None  # the folder or file that an engine without a daemon runs
    why: str = ""  # it was chosen, where there was a choice

    @property
    def description_and_why(self) -> str:
        return f"{self.description}, {self.why}" if self.why else self.description


def probe_command(python: str, library: Path, function: str = "main", module: str = "environment_probe") -> list[str]:
    """Makes the command of a probe. The default one prints the Facts of that Python, as its last line."""
    _, *arguments = python_calling(f"gpumatrix.supervisor.probes.{module}:{function}", python, library)
    return [python, "-B", *arguments]


class Bind(NamedTuple):
    source: Path
    target: str
    writable: bool = False
    optional: bool = False


class Channel(Protocol):
    """The standard streams of an agent. Every method but `hang_up` and `send` may block."""

    gpu_access: str | None  # once connected: the way in which a container got its GPUs
    start_seconds: int  # how long the agent may stay silent before it greets us

    def connect(self) -> None: ...

    def receive(self) -> Iterator[tuple[int, bytes]]:
        """Yields chunks of the agent's stdout (1) and stderr (2), until it has ended."""

    def send(self, data: bytes) -> None: ...

    def hang_up(self) -> None:
        """Closes the agent's stdin, on which it ends all that it started, and itself."""

    def dispose(self) -> None:
        """Removes all that is left of the agent."""

    def explain_loss(self, stderr: str, greeted: bool) -> str: ...

    def interact(self, argv: list[str], cwd: str, env: dict[str, str]) -> int:
        """Runs a command in the same environment, on the caller's terminal."""


@runtime_checkable
class NodeChannel(Protocol):
    """A channel whose agent can also be started on a node of a cluster."""

    def command_for_node(self, variables: Mapping[str, str]) -> list[str]:
        """Makes a command that runs the agent on its own standard streams, with these further variables."""


class Runtime(Protocol):
    name: str
    isolated: bool  # it sees only what is mounted
    shares_devices: bool  # it sees all of the host's
    library: Path  # where its Python finds gpumatrix.supervisor

    async def provide(
        self, project: Project, sessions: Sequence[Session], variant: str, work: Worker, wanted: EnvironmentSpec
    ) -> Environment:
        """Builds or finds the environment. `variant` is that of the built-in toolchain."""

    def network_apart(self, network: str) -> str | None:
        """Returns a mode that reaches what `network` does, with ports of the container's own, if there is one."""

    def channel(
        self, project: Project, environment: Environment, binds: list[Bind], gpus: Sequence[Gpu]
    ) -> Channel: ...


@dataclass(frozen=True)
class Stored:
    """Something that takes room on the disk."""

    name: str
    size: int
    used: float  # Unix time
    remove: Callable[[], bool]  # False: it is in use


class Engine(Runtime, Protocol):
    """A runtime whose `provide` builds an image, and whose `channel` starts a container and gives it its GPUs."""

    def describe(self) -> str:
        """Names the engine's version and set-up, for `doctor`."""

    def describe_gpu_access(self, gpus: Sequence[Gpu]) -> str:
        """Says how containers would get these GPUs. Raises Unavailable where they cannot."""

    def remove_containers(self, job: str | None) -> list[str]:
        """Removes a job's containers, or else those that runs left behind. Returns their ids."""

    def images(self) -> list[Stored]:
        """Lists the images that gpumatrix built."""
