"""`doctor`: checks this host or a cluster, and says how to mend it. Exits with 3 if something would stop every run."""

import os
import resource
import shutil
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpumatrix.cli.arguments import project_from, slurm_arguments
from gpumatrix.cli.commands import doctor_cluster
from gpumatrix.cli.commands.findings import Finding as Finding
from gpumatrix.cli.commands.findings import of_driver, of_gpu
from gpumatrix.environment.conda import toolchain
from gpumatrix.environment.wanted import Wanted, wanted_by
from gpumatrix.errors import ExitCode, Unavailable, UsageError, plural
from gpumatrix.machine.gpus import Gpu, Inventory
from gpumatrix.machine.health import health
from gpumatrix.machine.host import Host, inspect_host
from gpumatrix.machine.locks import GpuLocks
from gpumatrix.matrix import Session, expand
from gpumatrix.matrix.project import Project
from gpumatrix.plan import Options, place
from gpumatrix.runtime import DEFAULT_ENGINE, ENGINES
from gpumatrix.runtime.host import on_path
from gpumatrix.store import paths
from gpumatrix.supervisor.hangs import yama

LEAST_DISK = 10 << 30
_PLACES = {"gpu": "run on a GPU", "cpu": "run on the CPU", "left out": "do not fit in full"}


def main(arguments: Namespace) -> int:
    project, host = project_from(arguments), inspect_host()
    sessions = [session for session in expand(project.manifest) if session.launches]
    own, site = list(_gpus(host, _newest_cuda(sessions))), host
    engines = [name for name in ENGINES if name == DEFAULT_ENGINE or shutil.which(name)]
    cluster, slurm_args = getattr(arguments, "cluster", None), slurm_arguments(arguments)
    if cluster:
        own, offered = doctor_cluster.check(project, slurm_args, _newest_cuda(sessions))
        site, engines = offered or host, [name for name in ENGINES if name != DEFAULT_ENGINE]
    findings = [
        Finding("ok", "host", f"{plural(host.cores, 'core')}, {host.memory / 1024:.0f} GiB"),
        *_platform(),
        *own,
        *(finding for name in engines for finding in _engine(name, () if cluster else host.inventory.gpus)),
        _host_tools(project, sessions),
        *_environments(project, sessions),
        *_limits(),
        _cache(),
        _sessions(project, sessions, site),
    ]
    for finding in findings:
        print(f"{finding.level:8} {finding.subject:13} {finding.text}")
    return ExitCode.ENVIRONMENT if any(each.level == "problem" for each in findings) else ExitCode.PASSED


def _platform() -> Iterator[Finding]:
    if note := toolchain.unpinned_platform():
        yield Finding("note", "platform", note)


def _newest_cuda(sessions: list[Session]) -> int:
    return max((session.environment.cuda or toolchain.CUDA for session in sessions), default=toolchain.CUDA)


def _gpus(host: Host, cuda: int) -> Iterator[Finding]:
    inventory = host.inventory
    for problem in inventory.problems:
        if inventory.driver or inventory.lost:
            yield Finding("problem", "GPU", f"{problem}; check `nvidia-smi`")
        else:
            yield Finding("note", "GPU", f"{problem}; without a GPU, only projects with `cpu = true` run")
    for gpu in inventory.gpus:
        yield from of_gpu(gpu, health(gpu))
    if inventory.gpus:
        yield of_driver(inventory, cuda)
        yield _locks(inventory)


def _locks(inventory: Inventory) -> Finding:
    try:
        GpuLocks(paths.locks(), (gpu.uuid for gpu in inventory.gpus)).close()
    except Unavailable as error:
        return Finding("problem", "locks", str(error))
    return Finding("ok", "locks", str(paths.locks()))


def _engine(name: str, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    subject = name.title()
    try:
        engine = ENGINES[name]()
        yield Finding("ok", subject, engine.describe())
    except Unavailable as error:
        yield Finding("note", subject, str(error))
        return
    if gpus:
        try:
            yield Finding("ok", subject, engine.describe_gpu_access(gpus))
        except Unavailable as error:
            yield Finding(
                "problem" if name == DEFAULT_ENGINE else "note", subject, f"cannot pass GPUs into containers: {error}"
            )


def _host_tools(project: Project, sessions: list[Session]) -> Finding:
    if sessions and all(Wanted(each.environment).needs_toolchain for each in sessions):
        return Finding("ok", "host runtime", "it will use the pinned toolchain, as [environment] asks")
    environment, missing = on_path(project, sessions)
    if missing:
        return Finding("note", "host runtime", f"PATH lacks {', '.join(missing)}; it will use the pinned toolchain")
    assert environment.facts
    tools = ", ".join(f"{name} {version}" for name, version in environment.facts["tools"].items())
    if other := environment.facts["other_mpi"]:
        remedy = "launches with `ranks` need --toolchain pinned, or Open MPI or MPICH first on PATH"
        return Finding("note", "host runtime", f"{tools}; mpirun belongs to {other}, so {remedy}")
    if shutil.which("gdb") or shutil.which("cuda-gdb"):
        return Finding("ok", "host runtime", tools)
    return Finding("note", "host runtime", f"{tools}; install gdb for stacks")


def _environments(project: Project, sessions: list[Session]) -> Iterator[Finding]:
    """Whether the requirements files can be read, and a lock fits them."""
    try:
        for session in {(each.environment, each.table.stage): each for each in sessions}.values():
            wanted_by(project, session, toolchain.variants_of(session.table.stage)[0], Options())
    except UsageError as error:
        yield Finding("problem", "environment", str(error))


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
    counts = Counter("left out" if any(map(plan.misses, plan.session.launches)) else plan.device for plan in plans)
    text = ", ".join(f"{counts[where]} {words}" for where, words in _PLACES.items() if counts[where])
    reasons = [reason for plan in plans for reason in plan.left_out.values()]
    if reasons:
        text += f"; one {reasons[0]}"
    if not any(plan.launches for plan in plans):
        return Finding("problem", "sessions", text)
    return Finding("note" if reasons else "ok", "sessions", text)
