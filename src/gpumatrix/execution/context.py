"""What all parts of one run share."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from gpumatrix import variables
from gpumatrix.execution.durations import Durations
from gpumatrix.host import Host
from gpumatrix.locks import GpuLocks
from gpumatrix.options import Options
from gpumatrix.project import Project
from gpumatrix.reports.terminal import Terminal
from gpumatrix.runtime.base import Runtime
from gpumatrix.scheduler import Scheduler
from gpumatrix.tables import Manifest
from gpumatrix.variables import Secrets


@dataclass(frozen=True)
class Context:
    project: Project
    options: Options
    host: Host
    runtime: Runtime
    scheduler: Scheduler
    gpu_locks: GpuLocks | None
    terminal: Terminal
    secrets: Secrets
    durations: Durations


def transport_variables(manifest: Manifest) -> set[str]:
    return {name for transport in manifest.transports.values() for name in transport.env}


def passed_variables(manifest: Manifest, env: Mapping[str, str] | None = None) -> dict[str, str]:
    """By pass-env. A variable that selects a transport is never the caller's to set."""
    never = (*variables.TEST_SELECTORS, *variables.OURS, *transport_variables(manifest))
    return variables.matching(os.environ if env is None else env, manifest.project.pass_env, without=never)
