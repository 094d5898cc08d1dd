"""What every runtime offers."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from gpumatrix.gpus import Gpu
from gpumatrix.matrix import Session
from gpumatrix.project import Project

# Runs `module:function` of gpumatrix with a JSON argument on the host, as a step that can be cancelled.
Worker = Callable[[str, str, dict[str, Any]], Awaitable[None]]


@dataclass(frozen=True)
class Environment:
    id: str  # changes whenever the tools do
    description: str
    pinned: bool  # it is our own toolchain
    image: str | None = None
    env: dict[str, str] = field(default_factory=dict)  # what finds the tools
    entry: Path | None = None  # its folder in the cache
    facts: dict[str, Any] | None = None  # from the probe, where the runtime has run it already


class Bind(NamedTuple):
    source: Path
    target: str
    writable: bool = False
    optional: bool = False


class Channel(Protocol):
    """The standard streams of an agent. Every method but `hang_up` and `send` may block."""

    gpu_access: str | None  # once connected: the way in which a container got its GPUs

    def connect(self) -> None: ...

    def receive(self) -> Iterator[tuple[int, bytes]]:
        """Chunks of its stdout (1) and stderr (2), until it has ended."""

    def send(self, data: bytes) -> None: ...

    def hang_up(self) -> None:
        """Closes its stdin, on which it ends all that it started, and itself."""

    def dispose(self) -> None:
        """Leaves nothing of it behind."""

    def explain_loss(self, stderr: str, greeted: bool) -> str: ...

    def interact(self, argv: list[str], cwd: str, env: dict[str, str]) -> int:
        """Runs a command in the same environment, on the caller's terminal."""


class Runtime(Protocol):
    name: str
    isolated: bool  # it sees only what is mounted

    async def provide(self, project: Project, sessions: Sequence[Session], variant: str, work: Worker) -> Environment:
        """Builds or finds the environment. `variant` is that of the built-in toolchain."""

    def channel(
        self, project: Project, environment: Environment, binds: list[Bind], gpus: Sequence[Gpu]
    ) -> Channel: ...
