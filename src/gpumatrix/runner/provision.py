"""Provides the environment of a group of sessions, and finds out what it holds."""

import json
from collections.abc import Sequence
from functools import partial
from typing import cast

from gpumatrix.environment.conda import toolchain
from gpumatrix.environment.wanted import unmet_choices, wanted_by
from gpumatrix.errors import Unavailable, listed
from gpumatrix.plan.placement import describe
from gpumatrix.runner.needs import has_mpirun, missing_launcher
from gpumatrix.runner.session import SessionRun
from gpumatrix.runtime.agent import Agent, JobRunner
from gpumatrix.runtime.base import Environment, probe_command
from gpumatrix.runtime.plain_job import plain_job
from gpumatrix.store.paths import PACKAGE, cache, digest, read_state, write_whole
from gpumatrix.store.pins import Pins, this_platform
from gpumatrix.supervisor.launchers import LAUNCHERS
from gpumatrix.supervisor.probes import environment_probe
from gpumatrix.supervisor.probes.environment_probe import Facts
from gpumatrix.workspace.context import RunContext
from gpumatrix.workspace.folders import MpiInstallation, Workspace, fixed_folders
from gpumatrix.workspace.steps import run_step, run_worker


def _toolchain_variant(sessions: Sequence[SessionRun]) -> str:
    stage = sessions[0].plan.session.table.stage
    return stage if stage == "cpp" else f"{stage}-{'gpu' if _on_gpu(sessions) else 'cpu'}"


def _on_gpu(sessions: Sequence[SessionRun]) -> bool:
    return any(session.plan.device == "gpu" for session in sessions)


async def provide_environment(context: RunContext, sessions: Sequence[SessionRun]) -> Environment:
    declared, variant = [each.plan.session for each in sessions], _toolchain_variant(sessions)
    wanted = wanted_by(context.project, declared[0], variant, context.options)
    if warning := toolchain.unpinned_platform():
        _note(context, sessions, warning)
    work = partial(run_worker, context, sessions[0].folder)
    environment = await context.runtime.provide(context.project, declared, variant, work, wanted)
    context.note_once(f"environment: {environment.description_and_why}")
    if wanted.pins.conda and not environment.has_toolchain:
        _note(context, sessions, f"only pip's versions are pinned in {environment.description}, not conda's")
    _require_driver(context, environment, sessions)
    return await _activated(context, environment) if wanted.packages.conda else environment


async def _activated(context: RunContext, environment: Environment) -> Environment:
    from gpumatrix.runtime.activation import activated  # late: few runs need it

    in_container = f"{fixed_folders(context.project)['cache']}/home"
    home = in_container if context.runtime.isolated else environment.env.get("HOME", "/")
    return await activated(context.runtime, context.project, environment, home)


def _require_driver(context: RunContext, environment: Environment, sessions: Sequence[SessionRun]) -> None:
    inventory, cuda = context.launch_machine.host.inventory, environment.wanted.cuda
    if _on_gpu(sessions) and environment.pinned and inventory.driver and inventory.cuda < cuda:
        raise Unavailable(
            f"driver {inventory.driver} runs CUDA {inventory.cuda}, and the pinned toolchain has {cuda}; "
            f"{toolchain.driver_remedy(inventory.cuda)}, or use your own [image] or tools"
        )


def _note(context: RunContext, sessions: Sequence[SessionRun], note: str) -> None:
    context.note_once(note)
    for session in sessions:
        session.note(note)


async def inspect_environment(workspace: Workspace, agent: Agent, sessions: Sequence[SessionRun]) -> None:
    """Finds out what the environment holds, for the workspace's jobs and for each session's record."""
    environment = workspace.environment
    facts = environment.facts or await _probe(workspace, agent, sessions)
    launcher = LAUNCHERS[facts["launcher"]]
    workspace.mpi = MpiInstallation(launcher, facts["tools"].get("mpi", ""), facts["mpi"], facts["other_mpi"])
    gpu_access = agent.channel.gpu_access
    if gpu_access:
        workspace.context.note_once(f"GPUs: given to the container through {gpu_access}")
    for session in sessions:
        session.record_machine(_machine_facts(session, workspace, facts, gpu_access))
        session.record_packages(facts["packages"], _versions(environment, _toolchain_variant(sessions)))
        if not workspace.context.runtime.isolated:
            session.record_toolchain(environment.pinned)
    _require_choices(environment, facts)
    _require_any_launcher(workspace, sessions)


async def inspect_environment_on_nodes(workspace: Workspace, agents: JobRunner, sessions: Sequence[SessionRun]) -> None:
    """Finds out what the host that built the environment could not show, as it has no GPU."""
    if not any(session.plan.gpus for session in sessions):
        return
    _require_driver(workspace.context, workspace.environment, sessions)
    facts = await _probe(workspace, agents, sessions)
    workspace.mpi = workspace.mpi._replace(build=facts["mpi"])
    for session in sessions:
        session.record_machine({"gpus": describe(session.plan.gpus) or "none"})


async def _probe(workspace: Workspace, agent: JobRunner, sessions: Sequence[SessionRun]) -> Facts:
    """Probes each environment once, and once more with GPUs: parts of MPI load only beside the driver."""
    context = workspace.context
    with_gpus = any(session.plan.gpus for session in sessions)
    key = digest(workspace.environment.id, context.project.manifest.container, _probe_source(), with_gpus)
    memo = cache() / "state" / f"facts-{key}.json"
    known = read_state(memo, Facts)
    if known and known["launcher"] in LAUNCHERS and not known["other_mpi"]:  # that may have been a passing failure
        return cast(Facts, known)
    log = sessions[0].folder / "probe.log"
    job = plain_job(log, probe_command("python3", context.runtime.library))
    job["launcher"] = None  # it would take our settings for the environment's own
    await run_step(agent, job, "inspecting the environment")
    answer = log.read_text().splitlines()[-1]
    write_whole(memo, answer)
    log.unlink()
    return cast(Facts, json.loads(answer))


def _probe_source() -> list[str]:
    """Reads the probe's own source, since another release may ask for other facts."""
    folder = PACKAGE / "supervisor"
    return [
        path.read_text() for path in (folder / "probes/environment_probe.py", *sorted(folder.glob("launchers/*.py")))
    ]


def _machine_facts(session: SessionRun, workspace: Workspace, facts: Facts, gpu_access: str | None) -> dict[str, str]:
    environment = workspace.environment
    machine = {"gpus": describe(session.plan.gpus) or "none"}
    if gpu_access and session.plan.gpus:
        machine["gpu access"] = gpu_access
    machine["environment"] = environment.description_and_why
    machine |= facts["tools"]
    if facts["tools"].get("mpi", environment_probe.UNKNOWN) != environment_probe.UNKNOWN:
        machine["launcher"] = workspace.mpi.launcher.title  # the version does not say whose it is
    # The host's limits may have changed since the probe.
    machine |= facts["limits"] if workspace.context.runtime.isolated else environment_probe.limits()
    if environment.image:
        machine["image"] = environment.image
    return machine


def _versions(environment: Environment, variant: str) -> Pins | None:
    """Returns the versions that are known before pip has run."""
    if not (environment.wanted.asked or environment.conda):
        return None
    conda = sorted(set(environment.conda or toolchain.pins(variant, "conda"))) if environment.has_toolchain else []
    return Pins(environment.wanted.asked, this_platform(), variant, tuple(conda))


def _require_choices(environment: Environment, facts: Facts) -> None:
    if not environment.pinned and (unmet := unmet_choices(environment.wanted.packages, facts)):
        raise Unavailable(
            f"{environment.description} lacks {listed(unmet)}; install that there, or take the key out of [environment]"
        )


def _require_any_launcher(workspace: Workspace, sessions: Sequence[SessionRun]) -> None:
    """Refuses before the build where there is no launcher, and no launch could run without one."""
    context = workspace.context
    launches = [launch for session in sessions for launch in session.plan.launches]
    all_need_it = all(launch.has_mpirun and "PATH" not in launch.env | context.options.env for launch in launches)
    may_do_without = context.options.build_only or context.project.manifest.project.path
    if all_need_it and not may_do_without and not has_mpirun(workspace):
        raise missing_launcher(workspace)
