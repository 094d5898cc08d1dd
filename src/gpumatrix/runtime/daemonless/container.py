"""A container whose engine is a child process with the agent's standard streams, on this host or on a node."""

import csv
import io
import os
import re
import resource
import shlex
import signal
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

import msgspec

from gpumatrix.errors import GpumatrixError, UsageError
from gpumatrix.machine.gpus import Gpu
from gpumatrix.manifest.tables import Container
from gpumatrix.runtime import nvidia
from gpumatrix.runtime.base import OWN_NETWORK, Bind
from gpumatrix.runtime.child import Child
from gpumatrix.runtime.inside import agent_in_container
from gpumatrix.store.paths import python_calling, remove
from gpumatrix.supervisor.cleanup import scratch

ENDING_SECONDS = 10


@dataclass(frozen=True)
class Setting:
    """All that says what a container is like."""

    image: str  # its name, for people
    root: Path
    env: dict[str, str]
    table: Container
    binds: list[Bind]
    gpus: list[Gpu]
    devices: tuple[Path, ...] = ()  # of the GPUs, once they are known


class ChildContainer(Child, ABC):
    title: str

    def __init__(self, setting: Setting, is_on_node: bool = False) -> None:
        super().__init__()
        self._label = setting.env.get(scratch.LABEL, "") if is_on_node else os.urandom(4).hex()
        self._setting = replace(setting, env=setting.env | {scratch.LABEL: self._label})
        self._is_on_node = is_on_node
        self.gpu_access = nvidia.DIRECT if setting.gpus else None

    @abstractmethod
    def _command(self, setting: Setting, is_interactive: bool) -> list[str]:
        """The words before the program."""

    @abstractmethod
    def _clean_up(self, was_killed: bool) -> None: ...

    @property
    def _state(self) -> Path:
        """A folder for the engine's own files. It is removed when the container has ended."""
        return Path("/tmp", f"{scratch.of_agent(self._label)}engine")

    def _engine_env(self) -> dict[str, str]:
        return dict(os.environ)

    def connect(self) -> None:
        self._start(self._agent_command(), self._engine_env())

    def command_for_node(self, variables: Mapping[str, str]) -> list[str]:
        """Only the node knows the devices and the driver of its GPUs."""
        setting = msgspec.json.encode(replace(self._setting, env={**self._setting.env, **variables}), enc_hook=str)
        serving = python_calling(f"{__name__}:serve_on_node", sys.executable)
        return [*serving, type(self).__module__, type(self).__name__, setting.decode()]

    def serve(self) -> int:
        """With our own standard streams for the agent's. Slurm's signals reach the agent without us."""
        signal.signal(signal.SIGTERM, lambda *_: None)
        status = 1
        try:
            status = subprocess.call(self._agent_command(), env=self._engine_env())
        finally:
            self._finish(status)
        return status

    def dispose(self) -> None:
        if not self._process:
            return
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(ENDING_SECONDS)
        self._process.kill()
        self._finish(self._process.wait())

    def _finish(self, status: int) -> None:
        self._clean_up(was_killed=status != 0)
        with suppress(OSError):
            remove(self._state)

    def explain_loss(self, stderr: str, greeted: bool) -> str:
        said = " ".join(stderr.split())[-400:]
        if greeted:
            return f"{self.title}'s container died during the run{f' ({said})' if said else ''}; run again"
        if "no python" in said or '"sh"' in said or "too old" in said:
            return f"image {self._setting.image!r} cannot run the supervisor ({said}); install sh and Python 3.8 in it"
        if self._setting.table.network == OWN_NETWORK and re.search("network|netns|namespace", said):
            return (
                f"{self.title} cannot give the container a network of its own ({said}); "
                'allow network namespaces on this host, or set network = "host" under [container]'
            )
        return (
            f"{self.title} cannot start the container ({said or 'it ended at once'}); "
            "check [container] in the manifest and `gpumatrix doctor`, or use --runtime host"
        )

    def interact(self, argv: list[str], cwd: str, env: dict[str, str]) -> int:
        """In a second container. The variables come in a file, so that no value shows in the process list."""
        with tempfile.NamedTemporaryFile("w", errors="surrogateescape") as file:
            file.writelines(f"export {shlex.quote(f'{name}={value}')}\n" for name, value in env.items())
            file.flush()
            setting = self._with_gpus()
            setting = replace(setting, binds=[*setting.binds, Bind(Path(file.name), "/.gpumatrix-env")])
            entering = ["sh", "-c", '. /.gpumatrix-env; cd "$0" && exec "$@"', cwd]
            return subprocess.call([*self._command(setting, True), *entering, *argv], env=self._engine_env())

    def _agent_command(self) -> list[str]:
        return [*self._command(self._with_gpus(), False), *agent_in_container()]

    def _with_gpus(self) -> Setting:
        setting = self._setting
        if not setting.gpus:
            return setting
        access = nvidia.direct_access(setting.gpus)
        env = setting.env
        if "PATH" in env:  # otherwise the engine knows the image's variables, and we must not replace them
            env = env | {"LD_LIBRARY_PATH": nvidia.library_path(env.get("LD_LIBRARY_PATH", ""))}
        return replace(setting, env=env, binds=[*access.binds, *setting.binds], devices=tuple(access.devices))


def mount_options(binds: Sequence[Bind]) -> list[str]:
    """One for each target, the last given, and outer ones first. Both engines read them as CSV."""
    options = []
    for target, bind in sorted({bind.target: bind for bind in binds}.items()):
        if bind.optional and not bind.source.exists():
            continue
        line = io.StringIO()
        fields = ["type=bind", f"source={bind.source}", f"destination={target}", *([] if bind.writable else ["ro"])]
        csv.writer(line, lineterminator="").writerow(fields)
        options += ["--mount", line.getvalue()]
    return options


def limits(wanted: Mapping[str, int]) -> dict[str, int]:
    """Nobody but root can raise a limit past the caller's hard one. -1 is unlimited."""
    allowed = {}
    for name, size in {"memlock": -1, **wanted}.items():
        if not hasattr(resource, f"RLIMIT_{name.upper()}"):
            raise UsageError(f"container.ulimits: there is no limit {name!r}; use a name such as memlock or stack")
        _, hard = resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))
        allowed[name] = min((each for each in (size, hard) if each >= 0), default=-1)
    return allowed


def serve_on_node() -> None:
    """Its arguments are those of `command_for_node`."""
    module, name, text = sys.argv[1:]
    setting = msgspec.json.decode(text, type=Setting, dec_hook=lambda kind, value: kind(value))
    try:
        sys.exit(getattr(import_module(module), name)(setting, is_on_node=True).serve())
    except (GpumatrixError, OSError) as error:
        sys.exit(str(error))
