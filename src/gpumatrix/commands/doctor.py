"""`doctor`: checks this host, and says how to mend it. Exits with 3 if something would stop every run."""

import os
import resource
import shutil
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gpumatrix import gpus, paths
from gpumatrix.arguments import project_from
from gpumatrix.environment import toolchain
from gpumatrix.errors import ExitCode, Unavailable
from gpumatrix.host import Host, inspect_host
from gpumatrix.locks import GpuLocks
from gpumatrix.matrix import Session, expand
from gpumatrix.plan import place, plural
from gpumatrix.project import Project
from gpumatrix.runtime import docker_gpus, nvidia
from gpumatrix.runtime.docker_client import connect, docker_errors
from gpumatrix.runtime.host import on_path
from gpumatrix.supervisor import yama

LEAST_DISK = 10 << 30


class Finding(NamedTuple):
    level: Literal["ok", "note", "problem"]
    subject: str
    text: str


def main(arguments: Namespace) -> int:
    project, host = project_from(arguments), inspect_host()
    sessions = [session for session in expand(project.manifest) if session.launches]
    findings = [
        Finding("ok", "host", f"{plural(host.cores, 'core')}, {host.memory / 1024:.0f} GiB"),
        *_gpus(host),
        *_docker(host),
        _host_tools(project, sessions),
        *_limits(),
        _cache(),
        _sessions(project, sessions, host),
    ]
    for finding in findings:
        print(f"{finding.level:8} {finding.subject:13} {finding.text}")
    return ExitCode.ENVIRONMENT if any(each.level == "problem" for each in findings) else ExitCode.PASSED


def _gpus(host: Host) -> Iterator[Finding]:
    inventory = host.inventory
    for problem in inventory.problems:
        remedy = "check `nvidia-smi`" if inventory.driver else "without a GPU, only projects with `cpu = true` run"
        yield Finding("problem" if inventory.driver else "note", "GPU", f"{problem}; {remedy}")
    for gpu in inventory.gpus:
        state = gpus.health(gpu)
        level: Literal["ok", "note", "problem"] = "problem" if state.fault else "note" if state.strangers else "ok"
        yield Finding(level, "GPU", f"{gpu} {gpu.uuid} {state.fault or state.strangers}".strip())
        if state.takes_one_process:
            yield Finding("note", "GPU", f"{gpu.uuid} {state.complaint(0, shared=True)}")
    if not inventory.gpus:
        return
    if inventory.cuda < toolchain.CUDA:
        yield Finding(
            "note", "driver", f"{inventory.driver} is too old for the built-in image; update it to 580 or later"
        )
    else:
        yield Finding("ok", "driver", f"{inventory.driver}, CUDA {inventory.cuda}")
    try:
        GpuLocks(paths.locks(), (gpu.uuid for gpu in inventory.gpus)).close()
        yield Finding("ok", "locks", str(paths.locks()))
    except Unavailable as error:
        yield Finding("problem", "locks", str(error))


def _docker(host: Host) -> Iterator[Finding]:
    try:
        with docker_errors("describe itself"):
            info = connect().info()
    except Unavailable as error:
        yield Finding("note", "Docker", str(error))
        return
    yield Finding("ok", "Docker", f"{info['ServerVersion']}, storage driver {info['Driver']}")
    if host.inventory.gpus:
        yield _gpus_in_containers(host, info)


def _gpus_in_containers(host: Host, daemon: dict[str, Any]) -> Finding:
    if "nvidia" in daemon.get("Runtimes", {}) or shutil.which("nvidia-container-runtime-hook"):
        return Finding("ok", "Docker", f"containers get GPUs through {docker_gpus.TOOLKIT}")
    if any(each["ID"].startswith("nvidia.com/gpu=GPU-") for each in daemon.get("DiscoveredDevices") or []):
        return Finding("ok", "Docker", f"containers get GPUs through {docker_gpus.CDI}")
    try:
        nvidia.direct_access(host.inventory.gpus)
    except Unavailable as error:
        return Finding("problem", "Docker", f"cannot pass GPUs into containers: {error}")
    return Finding("ok", "Docker", f"has no NVIDIA Container Toolkit; containers get GPUs through {docker_gpus.DIRECT}")


def _host_tools(project: Project, sessions: list[Session]) -> Finding:
    environment, missing = on_path(project, sessions)
    if missing:
        return Finding("note", "host runtime", f"PATH lacks {', '.join(missing)}; it will use the pinned toolchain")
    tools = ", ".join(f"{name} {version}" for name, version in (environment.facts or {})["tools"].items())
    debugger = shutil.which("gdb") or shutil.which("cuda-gdb")
    return Finding(
        "ok" if debugger else "note", "host runtime", tools + ("" if debugger else "; install gdb for stacks")
    )


def _limits() -> Iterator[Finding]:
    locked, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if locked != resource.RLIM_INFINITY:
        remedy = "RDMA on the host runtime needs `ulimit -l unlimited`"
        yield Finding("note", "locked memory", f"{locked >> 10} KiB; {remedy}")
    if os.path.isdir("/dev/shm") and (size := shutil.disk_usage("/dev/shm").total) < 1 << 30:
        yield Finding("note", "/dev/shm", f"{size >> 20} MiB; MPI and NCCL on the host runtime need 1 GiB or more")
    if limit := yama.limit():
        yield Finding("note", "stacks", limit)


def _cache() -> Finding:
    existing = next(path for path in (paths.cache(), *paths.cache().parents, Path("/")) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        return Finding("problem", "cache", f"{paths.cache()} cannot be written; set GPUMATRIX_CACHE")
    free = shutil.disk_usage(existing).free
    remedy = "" if free >= LEAST_DISK else "; a first run needs about 10: see `gpumatrix clean`"
    return Finding("note" if remedy else "ok", "cache", f"{paths.cache()}, {free >> 30} GiB free{remedy}")


def _sessions(project: Project, sessions: list[Session], host: Host) -> Finding:
    plans = [place(project.manifest, session, host, "auto") for session in sessions]
    counts = {
        "run on a GPU": sum(plan.device == "gpu" and not plan.left_out for plan in plans),
        "run on the CPU": sum(plan.device == "cpu" and not plan.left_out for plan in plans),
        "do not fit in full": sum(bool(plan.left_out) for plan in plans),
    }
    text = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    fitting = any(plan.launches for plan in plans)
    reason = next((f"; one {why}" for plan in plans for why in plan.left_out.values()), "")
    return Finding("problem" if not fitting else "note" if reason else "ok", "sessions", f"{text}{reason}")
