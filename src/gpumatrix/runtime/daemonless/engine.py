"""What the engines without a daemon share: they run an image from a folder, as a child process of ours."""

import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from gpumatrix.environment.images.recipes import Recipe
from gpumatrix.environment.images.unpacked import Unpacked
from gpumatrix.environment.wanted import NOTHING, Wanted
from gpumatrix.errors import Unavailable
from gpumatrix.machine.gpus import Gpu
from gpumatrix.matrix import Session
from gpumatrix.matrix.project import Project
from gpumatrix.runtime import nvidia
from gpumatrix.runtime.agent import in_thread
from gpumatrix.runtime.base import Bind, Environment, Stored, Worker
from gpumatrix.runtime.daemonless.container import ChildContainer, Setting
from gpumatrix.runtime.inside import LIBRARY, supervisor_bind
from gpumatrix.runtime.toolchains import image_chain
from gpumatrix.store.paths import digest


class Daemonless(ABC):
    name: str  # also that of its program
    isolated = True
    shares_devices = False
    library = LIBRARY
    container: ClassVar[type[ChildContainer]]

    def __init__(self) -> None:
        if not shutil.which(self.name):
            raise Unavailable(f"{self.name} is not on PATH; install {self.name.title()}, or choose another --runtime")
        self._unconfirmed: set[str] = set()  # the tags about which their registry could not be asked

    async def provide(
        self, project: Project, sessions: Sequence[Session], variant: str, work: Worker, wanted: Wanted = NOTHING
    ) -> Environment:
        chain, conda, has_toolchain = await image_chain(project, sessions[0].image, variant, work, wanted)
        final = chain[-1]
        environment = self._as_it_is(project, final.tag) if not final.dockerfile else None
        environment = environment or await self._unpacked(chain, work)
        pinned = final.variant is not None
        return replace(environment, pinned=pinned, wanted=wanted, conda=conda, has_toolchain=has_toolchain)

    async def _unpacked(self, chain: list[Recipe], work: Worker) -> Environment:
        final = chain[-1]
        key = final.tag if final.dockerfile else await self._key_of(final.tag, work)
        unpacked = Unpacked(key)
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
        return Environment(identity, description, False, final.tag, env, unpacked.folder, root=unpacked.root)

    def _as_it_is(self, project: Project, image: str) -> Environment | None:
        """For a ready image that the engine can run without unpacking."""
        return None

    @abstractmethod
    async def _key_of(self, image: str, work: Worker) -> str:
        """Of a ready image, for `Unpacked`."""

    def channel(
        self, project: Project, environment: Environment, binds: list[Bind], gpus: Sequence[Gpu]
    ) -> ChildContainer:
        image, root = str(environment.image), Path(str(environment.root))
        all_binds = [*binds, supervisor_bind()]
        return self.container(Setting(image, root, environment.env, project.manifest.container, all_binds, list(gpus)))

    def describe(self) -> str:
        return self._ask("--version").rpartition(" ")[2]

    def describe_gpu_access(self, gpus: Sequence[Gpu]) -> str:
        nvidia.direct_access(gpus)
        return f"containers get GPUs through {nvidia.DIRECT}"

    def remove_containers(self, job: str | None) -> list[str]:
        """A container ends with the process that started it."""
        return []

    def images(self) -> list[Stored]:
        """They are folders of the cache, which `clean` finds by itself."""
        return []

    def _ask(self, *arguments: str) -> str:
        done = subprocess.run([self.name, *arguments], stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if done.returncode:
            said = done.stderr.strip().rpartition("\n")[2]
            raise Unavailable(f"`{self.name} {arguments[0]}` fails ({said}); mend that, or choose another --runtime")
        return done.stdout.strip()
