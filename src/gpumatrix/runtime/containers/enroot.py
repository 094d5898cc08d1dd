"""The Enroot engine. Its containers share the host's processes, devices and /dev/shm."""

import os
import re
import shlex
import subprocess
from functools import cache
from pathlib import Path

from gpumatrix.environment.images import enroot
from gpumatrix.environment.variables import matching
from gpumatrix.environment.worker import Worker
from gpumatrix.errors import Unavailable, UsageError
from gpumatrix.runtime.agent import in_thread
from gpumatrix.runtime.base import HOST_NETWORK, NO_NETWORK, OWN_NETWORK, Bind
from gpumatrix.runtime.containers import nvidia
from gpumatrix.runtime.containers.daemonless import (
    ContainerSpec,
    DaemonlessContainer,
    DaemonlessEngine,
    id_in_docker,
    no_image_at,
    one_for_each_target,
    with_limits,
)
from gpumatrix.store.paths import digest

# A site's hooks hand these on, and mpirun would then take the whole Slurm job for its own.
_OF_THE_STEP = ("SLURM_*", "PMI_*", "PMIX_*")
_SETTINGS = {"ENROOT_MOUNT_HOME": "n", "ENROOT_REMAP_ROOT": "n", "ENROOT_LOGIN_SHELL": "n", **nvidia.NO_OTHERS}
# Enroot writes into a root folder, and other runs share the image's. So each container gets an overlay on that.
# --net brings a new /sys, in which Enroot's own hook would find no place for cgroups of version 1.
_CONFIGURATION = """\
mkdir "$ENROOT_RUNTIME_PATH/upper" "$ENROOT_RUNTIME_PATH/work"
layers="lowerdir=$ENROOT_DATA_PATH/image,upperdir=$ENROOT_RUNTIME_PATH/upper,workdir=$ENROOT_RUNTIME_PATH/work"
enroot-mount - <<< "overlay $ENROOT_ROOTFS overlay $layers,xino=off"
hooks() {{ enroot-mount --root "$ENROOT_ROOTFS" - <<< "/sys/fs/cgroup /sys/fs/cgroup none rbind,nofail,silent"; }}
mounts() {{ printf '%s\\n' {mounts}; }}
rc() {{ exec "$@"; }}
"""


class EnrootContainer(DaemonlessContainer):
    title = "Enroot"

    def _command(self, spec: ContainerSpec, is_interactive: bool) -> list[str]:
        table, binds = spec.table, [*spec.binds, *self._device_binds(spec)]
        options = ["--rw"]
        if table.network not in (None, HOST_NETWORK, NO_NETWORK, OWN_NETWORK):
            raise UsageError(f'container.network: Enroot has no {table.network!r}; use "host" or "none"')
        self._make_state(spec.root)
        if table.network in (NO_NETWORK, OWN_NETWORK):
            if not _has_own_networks():
                remedy = 'update Enroot to one whose `start` has --net, or set network = "host"'
                raise Unavailable(f"container.network: this Enroot cannot cut a container off; {remedy}")
            options.append("--net")
            binds.append(Bind(self._hosts_file(), "/etc/hosts"))
        empty = [f"tmpfs {_escaped(each)} tmpfs x-create=dir,mode=1777" for each in table.tmpfs if each != "/dev/shm"]
        mounts = shlex.join([*empty, *map(_fstab_line, one_for_each_target(binds))])
        configuration = self._state / ("shell.conf" if is_interactive else "agent.conf")
        configuration.write_bytes(os.fsencode(_CONFIGURATION.format(mounts=mounts)))
        env = {"HOME": "/", **spec.env}  # Enroot sets none, and mpirun needs one
        settings = [f"{name}={value}" for name, value in env.items()]
        argv = ["enroot", "start", *options, f"--conf={configuration}", "gpumatrix", "env", *settings]
        return with_limits(table.ulimits, argv)

    def _make_state(self, image: Path) -> None:
        if not (data := self._state / "data").exists():
            self._state.mkdir(mode=0o700, exist_ok=True)
            (data / "gpumatrix").mkdir(parents=True)
            (data / "image").symlink_to(image)  # since a mount's options cannot hold every path

    def _engine_env(self) -> dict[str, str]:
        return matching(os.environ, ["*"], without=_OF_THE_STEP) | _SETTINGS | enroot.own_folders(self._state)


class EnrootRuntime(DaemonlessEngine):
    name = "enroot"
    shares_devices = True
    container = EnrootContainer

    @property
    def has_own_networks(self) -> bool:
        return _has_own_networks()

    def describe(self) -> str:
        version = subprocess.run(
            ["enroot", "version"], capture_output=True, errors="replace", env=enroot.for_questions()
        )
        network = "" if _has_own_networks() else "; it has no --net, so launches share the host's network"
        return f"{version.stdout.strip()}{network}"

    async def _key_of(self, image: str, work: Worker) -> str:
        if file := enroot.file_named(image):
            if not file.is_file():
                raise no_image_at(file)
            return f"{image}:{digest(file, file.stat().st_ctime_ns)}"
        if image.startswith("dockerd://"):
            return f"{image}:{await in_thread(id_in_docker, image.removeprefix('dockerd://'))}"
        if "://" in image.removeprefix("docker://"):
            raise UsageError(f"Enroot cannot follow {image!r}; name an image of a registry, or a .sqsh file")
        return await self._key_in_registry(image, image.removeprefix("docker://").replace("#", "/"))


@cache
def _has_own_networks() -> bool:
    usage = subprocess.run(["enroot", "start", "--help"], capture_output=True, env=enroot.for_questions())
    return b"--net" in usage.stdout + usage.stderr


def _fstab_line(bind: Bind) -> str:
    access = "rw" if bind.writable else "ro"
    return f"{_escaped(str(bind.source))} {_escaped(bind.target)} none x-create=auto,rbind,{access}"


def _escaped(path: str) -> str:
    return re.sub(r"[ \t\n\\]", lambda found: f"\\{ord(found[0]):03o}", path)
