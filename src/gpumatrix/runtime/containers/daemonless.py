"""What the engines without a daemon share: they run an image from a folder, as a child process, here or on a node."""

import csv
import io
import os
import re
import resource
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import ClassVar

import msgspec

from gpumatrix.environment.images import registry
from gpumatrix.environment.images.docker_client import connect, docker_errors
from gpumatrix.environment.images.recipes import Recipe, UnpackedImage
from gpumatrix.environment.worker import Worker
from gpumatrix.errors import GpumatrixError, Unavailable, UsageError
from gpumatrix.machine.gpus import Gpu
from gpumatrix.manifest.tables import ContainerTable
from gpumatrix.matrix.project import Project
from gpumatrix.runtime.agent import in_thread
from gpumatrix.runtime.base import OWN_NETWORK, Bind, Environment, Stored
from gpumatrix.runtime.containers import nvidia
from gpumatrix.runtime.containers.common import (
    ContainerEngine,
    agent_in_container,
    devices_for_network,
    supervisor_bind,
)
from gpumatrix.runtime.local import ProcessChannel, clean_up_after
from gpumatrix.store.paths import digest, python_calling, remove
from gpumatrix.supervisor import scratch

ENDING_SECONDS = 10


@dataclass(frozen=True)
class ContainerSpec:
    """A container's image, variables, mounts and GPUs, in a form that can be sent to a node."""

    image: str  # its name, for people
    root: Path
    env: dict[str, str]
    table: ContainerTable
    binds: list[Bind]
    gpus: list[Gpu]
    devices: tuple[Path, ...] = ()  # the device nodes of the GPUs and the fabric, once they are known


class DaemonlessContainer(ProcessChannel, ABC):
    """A container whose engine is a child process with the agent's standard streams."""

    title: str

    def __init__(self, spec: ContainerSpec, is_on_node: bool = False) -> None:
        super().__init__()
        self._label = spec.env.get(scratch.LABEL, "") if is_on_node else os.urandom(4).hex()
        self._spec = replace(spec, env=spec.env | {scratch.LABEL: self._label})
        self._is_on_node = is_on_node
        self.gpu_access = nvidia.DIRECT if spec.gpus else None

    @abstractmethod
    def _command(self, spec: ContainerSpec, is_interactive: bool) -> list[str]:
        """Returns the words that come before the program."""

    def _clean_up(self, was_killed: bool) -> None:
        if was_killed:
            clean_up_after(self._label)

    @property
    def _state(self) -> Path:
        """A folder for the engine's own files. It is removed when the container has ended."""
        return Path("/tmp", f"{scratch.of_agent(self._label)}engine")

    def _engine_env(self) -> dict[str, str]:
        return dict(os.environ)

    def connect(self) -> None:
        self._start(self._agent_command(), self._engine_env())

    def command_for_node(self, variables: Mapping[str, str]) -> list[str]:
        # The node makes the command itself: only it knows the devices and the driver of its GPUs.
        spec = msgspec.json.encode(replace(self._spec, env={**self._spec.env, **variables}), enc_hook=str)
        serving = python_calling(f"{__name__}:serve_on_node", sys.executable)
        return [*serving, type(self).__module__, type(self).__name__, spec.decode()]

    def serve(self) -> int:
        """Runs the container on our own standard streams. Slurm's signals reach the agent without us."""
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
            return f"image {self._spec.image!r} cannot run the supervisor ({said}); install sh and Python 3.8 in it"
        if self._spec.table.network == OWN_NETWORK and re.search("network|netns|namespace", said):
            return (
                f"{self.title} cannot give the container a network of its own ({said}); "
                'allow network namespaces on this host, or set network = "host" under [container]'
            )
        return (
            f"{self.title} cannot start the container ({said or 'it ended at once'}); "
            "check [container] in the manifest and `gpumatrix doctor`, or use --runtime host"
        )

    def interact(self, argv: list[str], cwd: str, env: dict[str, str]) -> int:
        """Starts a second container. The variables come in a file, so that no value shows in the process list."""
        with tempfile.NamedTemporaryFile("w", errors="surrogateescape") as file:
            file.writelines(f"export {shlex.quote(f'{name}={value}')}\n" for name, value in env.items())
            file.flush()
            spec = self._with_devices()
            spec = replace(spec, binds=[*spec.binds, Bind(Path(file.name), "/.gpumatrix-env")])
            entering = ["sh", "-c", '. /.gpumatrix-env; cd "$0" && exec "$@"', cwd]
            return subprocess.call([*self._command(spec, True), *entering, *argv], env=self._engine_env())

    def _agent_command(self) -> list[str]:
        return [*self._command(self._with_devices(), False), *agent_in_container()]

    def _with_devices(self) -> ContainerSpec:
        spec = replace(self._spec, devices=tuple(devices_for_network(self._spec.table)))
        if not spec.gpus:
            return spec
        access = nvidia.direct_access(spec.gpus)
        env = spec.env | access.env
        if "PATH" in env:  # otherwise the engine knows the image's variables, and we must not replace them
            env |= {"LD_LIBRARY_PATH": nvidia.library_path(env.get("LD_LIBRARY_PATH", ""))}
        return replace(spec, env=env, binds=[*access.binds, *spec.binds], devices=(*access.devices, *spec.devices))

    def _device_binds(self, spec: ContainerSpec) -> list[Bind]:
        """A site may have an engine that otherwise shares the host's /dev show only a few devices."""
        paths = [*spec.devices, *(Path(each.partition(":")[0]) for each in spec.table.devices)]
        return [Bind(path, str(path), writable=True, optional=True) for path in paths]

    def _hosts_file(self) -> Path:
        """Writes a hosts file: programs look up their host's name, whose usual address is outside their network."""
        self._state.mkdir(mode=0o700, exist_ok=True)
        name = socket.gethostname()
        (self._state / "hosts").write_text(f"127.0.0.1 localhost {name} {name.partition('.')[0]}\n::1 localhost\n")
        return self._state / "hosts"


def one_for_each_target(binds: Sequence[Bind]) -> list[Bind]:
    """Keeps the last bind of each target, and puts outer ones first."""
    by_target = sorted({bind.target: bind for bind in binds}.items())
    return [bind for _, bind in by_target if not bind.optional or bind.source.exists()]


def mount_options(binds: Sequence[Bind]) -> list[str]:
    """Makes the options of Apptainer and Podman, which read them as CSV."""
    options = []
    for source, target, writable, _ in one_for_each_target(binds):
        line = io.StringIO()
        fields = ["type=bind", f"source={source}", f"destination={target}", *([] if writable else ["ro"])]
        csv.writer(line, lineterminator="").writerow(fields)
        options += ["--mount", line.getvalue()]
    return options


def with_limits(wanted: Mapping[str, int], argv: Sequence[str]) -> list[str]:
    return ["prlimit", *(f"--{name}={size}" for name, size in limits(wanted).items()), *argv]


def limits(wanted: Mapping[str, int]) -> dict[str, int]:
    """Caps each limit at the caller's hard one, past which only root can raise it. -1 is unlimited."""
    allowed = {}
    for name, size in {"memlock": -1, **wanted}.items():
        if not hasattr(resource, f"RLIMIT_{name.upper()}"):
            raise UsageError(f"container.ulimits: there is no limit {name!r}; use a name such as memlock or stack")
        _, hard = resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))
        allowed[name] = min((each for each in (size, hard) if each >= 0), default=-1)
    return allowed


def serve_on_node() -> None:
    """Runs, on a node, the container that `command_for_node` has described."""
    module, name, text = sys.argv[1:]
    spec = msgspec.json.decode(text, type=ContainerSpec, dec_hook=lambda kind, value: kind(value))
    try:
        sys.exit(getattr(import_module(module), name)(spec, is_on_node=True).serve())
    except (GpumatrixError, OSError) as error:
        sys.exit(str(error))


class DaemonlessEngine(ContainerEngine):
    name: str  # also that of its program
    container: ClassVar[type[DaemonlessContainer]]

    def __init__(self) -> None:
        if not shutil.which(self.name):
            raise Unavailable(f"{self.name} is not on PATH; install {self.name.title()}, or choose another --runtime")
        self._unconfirmed: set[str] = set()  # the tags about which their registry could not be asked

    async def _provide_image(self, project: Project, chain: list[Recipe], work: Worker) -> Environment:
        final = chain[-1]
        key = final.tag if final.dockerfile else await self._key_of(final.tag, work)
        unpacked = UnpackedImage(key)
        was_there = await in_thread(unpacked.is_finished)
        if not was_there:
            arguments = {"engine": self.name, "recipes": [vars(each) for each in chain], "key": key}
            await work("image", "gpumatrix.environment.images.unpacking:make", arguments)
        description = f"image {final.tag}"
        if was_there and final.tag in self._unconfirmed:
            description += ", as fetched earlier: its registry does not say whether the tag has moved"
        if unpacked.is_from_apt():
            description += ", on a base system from the host's apt sources"
        env = {name: value for name, _, value in (each.partition("=") for each in unpacked.settings())}
        identity = digest(self.name, key, unpacked.is_from_apt())
        return Environment(identity, description, image=final.tag, env=env, entry=unpacked.folder, root=unpacked.root)

    @abstractmethod
    async def _key_of(self, image: str, work: Worker) -> str:
        """Returns the key under which a ready image is unpacked. It changes with the image's content."""

    async def _key_in_registry(self, image: str, name: str) -> str:
        """`name` is the image's as Docker spells it."""
        if "@" in name or "://" in name:
            return image
        found, is_fresh = await in_thread(registry.current_digest, name)
        if not is_fresh:
            self._unconfirmed.add(image)
        return f"{image}@{found}" if found else image

    def channel(
        self, project: Project, environment: Environment, binds: list[Bind], gpus: Sequence[Gpu]
    ) -> DaemonlessContainer:
        image, root = str(environment.image), Path(str(environment.root))
        all_binds = [*binds, supervisor_bind()]
        return self.container(
            ContainerSpec(image, root, environment.env, project.manifest.container, all_binds, list(gpus))
        )

    def describe(self) -> str:
        return self._ask("--version").rpartition(" ")[2]

    def describe_gpu_access(self, gpus: Sequence[Gpu]) -> str:
        nvidia.direct_access(gpus)
        return f"containers get GPUs through {nvidia.DIRECT}"

    def remove_containers(self, job: str | None) -> list[str]:
        # A container ends with the process that started it.
        return []

    def images(self) -> list[Stored]:
        # The images are folders of the cache, which `clean` finds by itself.
        return []

    def _ask(self, *arguments: str) -> str:
        done = subprocess.run([self.name, *arguments], stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if done.returncode:
            said = done.stderr.strip().rpartition("\n")[2]
            raise Unavailable(f"`{self.name} {arguments[0]}` fails ({said}); mend that, or choose another --runtime")
        return done.stdout.strip()


def no_image_at(path: Path) -> UsageError:
    return UsageError(f"there is no image at {path}; correct its path, or name an image of a registry")


def id_in_docker(image: str) -> str:
    with docker_errors(f"find image {image!r}"):
        return str(connect().inspect_image(image)["Id"])
