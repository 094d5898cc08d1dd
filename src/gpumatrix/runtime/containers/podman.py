"""The Podman engine. Without root, the container's root is the caller."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpumatrix.environment.images import podman
from gpumatrix.environment.images.docker_client import JOB_LABEL, LABEL
from gpumatrix.environment.worker import Worker
from gpumatrix.errors import Unavailable
from gpumatrix.runtime.agent import in_thread
from gpumatrix.runtime.base import HOST_NETWORK, NO_NETWORK, OWN_NETWORK
from gpumatrix.runtime.containers import nvidia
from gpumatrix.runtime.containers.daemonless import (
    ContainerSpec,
    DaemonlessContainer,
    DaemonlessEngine,
    limits,
    mount_options,
)


class PodmanContainer(DaemonlessContainer):
    title = "Podman"

    def _command(self, spec: ContainerSpec, is_interactive: bool) -> list[str]:
        table = spec.table
        _require_access_without_groups(spec.devices)
        argv = [*self._podman(), "run", "--rm", "--interactive", "--init", "--log-driver=none", "--http-proxy=false"]
        argv += ["--tty"] if is_interactive and sys.stdin.isatty() else []
        argv += [] if is_interactive else [f"--name=gpumatrix-{self._label}"]
        argv += [f"--label={LABEL}={os.getpid()}", f"--label={JOB_LABEL}={os.environ.get('GPUMATRIX_JOB', '')}"]
        # The other way, relabelling, would change the user's source and models for good.
        argv += ["--security-opt=label=disable", "--group-add=keep-groups", "--pids-limit=-1"]
        argv += [f"--cap-add={each}" for each in ("SYS_PTRACE", *table.cap_add)]
        network = NO_NETWORK if table.network == OWN_NETWORK else table.network or HOST_NETWORK
        argv.append(f"--network={network}")
        if network == NO_NETWORK:
            argv += [f"--hostname={socket.gethostname()}", f"--add-host={socket.gethostname()}:127.0.0.1"]
        if table.ipc:
            argv.append(f"--ipc={table.ipc}")
        if table.ipc != "host":
            argv.append(f"--shm-size={table.shm_size.lower().replace(' ', '').replace('i', '')}")
        wanted = limits({"nofile": 1 << 20} | table.ulimits)
        argv += [f"--ulimit={name}={size}:{size}" for name, size in wanted.items()]
        argv += [f"--tmpfs={folder}:{options}".removesuffix(":") for folder, options in table.tmpfs.items()]
        argv += [f"--device={device}" for device in (*spec.devices, *table.devices)]
        argv += [f"--env={name}={value}" for name, value in (spec.env | nvidia.NO_OTHERS).items()]
        return [*argv, *mount_options(spec.binds), "--rootfs", f"{spec.root}:O"]

    def _podman(self) -> list[str]:
        """Returns Podman's command. On a node it keeps its own state: the caller's is in a home that nodes share."""
        if not self._is_on_node:
            return podman.command()
        state = [f"--root={self._state}/root", f"--runroot={self._state}/run", "--storage-driver=vfs"]
        return [*podman.command(), *state, "--cgroup-manager=cgroupfs", "--events-backend=none"]

    def _engine_env(self) -> dict[str, str]:
        if not self._is_on_node:
            return dict(os.environ)
        if not self._state.exists():
            self._make_state()
        # The login's runtime folder does not exist here. Podman's helpers find the settings only through HOME.
        folders = {"XDG_RUNTIME_DIR": self._state, "HOME": self._state, "XDG_CONFIG_HOME": self._state / ".config"}
        return os.environ | {name: str(folder) for name, folder in folders.items()}

    def _make_state(self) -> None:
        """Copies the caller's settings, but for the locks: Podman would leave its table of them in /dev/shm."""
        self._state.mkdir(mode=0o700)
        callers = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "containers")
        ours = self._state / ".config/containers"
        if callers.is_dir():
            shutil.copytree(callers, ours, ignore=shutil.ignore_patterns("auth.json"))
        (ours / "containers.conf.d").mkdir(parents=True, exist_ok=True)
        (ours / "containers.conf.d/zz-gpumatrix.conf").write_text('[engine]\nlock_type = "file"\n')

    def _clean_up(self, was_killed: bool) -> None:
        if was_killed:
            removing = [*self._podman(), "rm", "--force", "--time=0", f"gpumatrix-{self._label}"]
            subprocess.run(removing, env=self._engine_env(), stdin=subprocess.DEVNULL, capture_output=True)
        if self._is_on_node:
            with suppress(OSError, ValueError):  # it keeps Podman's namespaces alive
                os.kill(int((self._state / "libpod/tmp/pause.pid").read_text()), signal.SIGKILL)


def _require_access_without_groups(devices: Sequence[Path]) -> None:
    """Only crun keeps the caller's other groups in a container."""
    closed = [device for device in devices if _needs_another_group(device.stat())]
    if closed and podman.info("{{.Host.OCIRuntime.Name}}") != "crun":
        raise Unavailable(
            f"{closed[0]} is open to you only through a group, which Podman keeps only with crun; "
            "install crun, or choose another --runtime"
        )


def _needs_another_group(status: os.stat_result) -> bool:
    is_ours = os.geteuid() in (0, status.st_uid) or status.st_gid == os.getegid()
    return not is_ours and status.st_gid in os.getgroups() and status.st_mode & 0o066 == 0o060


class PodmanRuntime(DaemonlessEngine):
    name = "podman"
    container = PodmanContainer

    async def _key_of(self, image: str, work: Worker) -> str:
        if not await in_thread(podman.inspect, image):
            await work("download", "gpumatrix.environment.images.podman:pull_if_missing", {"image": image})
        found = await in_thread(podman.inspect, image)
        return f"{image}:{found.get('Id')}"

    def network_apart(self, network: str) -> str | None:
        return network if network in (OWN_NETWORK, NO_NETWORK) else None

    def describe(self) -> str:
        return self._ask("info", "--format={{.Version.Version}}{{if .Host.Security.Rootless}}, rootless{{end}}")

    def remove_containers(self, job: str | None) -> list[str]:
        """Removes left-over containers. A running one removes itself, unless its job has ended."""
        wanted = [f"label={JOB_LABEL}={job}"] if job else [f"label={LABEL}", "status=exited"]
        try:
            containers = self._ask("ps", "--all", "--quiet", *(f"--filter={each}" for each in wanted)).split()
        except Unavailable:  # a Podman that does not work has started none
            return []
        if containers:
            self._ask("rm", "--force", "--ignore", "--time=0", *containers)
        return containers
