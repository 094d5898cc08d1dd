"""Runs the prepare steps that the chosen launches need, unless a finished result is there."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gpumatrix import sources
from gpumatrix.errors import Unavailable
from gpumatrix.execution.build import remove
from gpumatrix.execution.context import passed_variables
from gpumatrix.execution.jobs import fill_all, session_env, workspace_job
from gpumatrix.execution.steps import run_step
from gpumatrix.execution.workspace import Workspace, fixed_folders
from gpumatrix.manifest import steps_in_order
from gpumatrix.matrix import Launch
from gpumatrix.paths import digest, read_state, write_whole
from gpumatrix.placeholders import fill, fill_shell, used
from gpumatrix.plan import Plan
from gpumatrix.project import Project
from gpumatrix.runtime.agent import Agent
from gpumatrix.scheduler import Demand
from gpumatrix.tables import Prepare


@dataclass(frozen=True)
class Step:
    """A prepare step for the values of the axes that it mentions."""

    label: str
    table: Prepare
    plan: Plan
    key: str
    needs: tuple[str, ...]  # labels


def check_requirements(project: Project, plans: Iterable[Plan]) -> None:
    """Lists all that is missing at once, before anything is built."""
    missing: dict[Path, None] = {}
    for plan in plans:
        # Where nothing fits this host, what else is missing is worth knowing too.
        launches = plan.launches or [each for each in plan.session.launches if each.name in plan.left_out]
        names = steps_in_order(project.manifest, [name for launch in launches for name in launch.needs])
        owners: list[Prepare | Launch] = [*(project.manifest.prepare[name] for name in names), *launches]
        values = fixed_folders(project) | plan.session.axes
        for text in (text for owner in owners for text in owner.requires if used(text) <= values.keys()):
            if not (path := project.source / fill(text, values)).exists():
                missing[path if project.models or "{models}" not in text else Path(text)] = None
    if missing:
        listed = "".join(f"\n  {path}" for path in missing)
        raise Unavailable(
            f"the chosen launches need files that are missing:{listed}\nFetch them, or name their folder with --models."
        )


class Preparation:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._project = workspace, workspace.context.project
        self._state = workspace.tree / "prepared.json"  # by label: the key, and the names that it made in {prepared}
        self._steps: dict[str, Step] = {}
        self._labels: dict[tuple[str, str], str] = {}  # by session and step

    def scan(self, plans: Iterable[Plan], build_key: str) -> None:
        manifest = self._project.manifest
        self._steps.clear()
        for plan in plans:
            for name in steps_in_order(manifest, [name for launch in plan.launches for name in launch.needs]):
                table = manifest.prepare[name]
                needs = tuple(self.labels(plan, table.needs))
                mentioned = used(table.run, table.env, table.inputs, table.requires, table.cwd)
                axes = [value for axis, value in plan.session.axes.items() if axis in mentioned and axis != "sm"]
                axes += [part for label in needs for part in label.split("/")[1:] if part not in axes]
                label = self._labels[plan.session.name, name] = "/".join([name, *axes])
                if label not in self._steps:
                    built = build_key if "build" in mentioned and not table.by_commit else None
                    key = digest(self._inputs(table, plan), built, [self._steps[each].key for each in needs])
                    self._steps[label] = Step(label, table, plan, key, needs)

    def labels(self, plan: Plan, names: Iterable[str]) -> list[str]:
        return [self._labels[plan.session.name, name] for name in names]

    def outdated(self) -> list[Step]:
        """In the order in which they must run."""
        state = read_state(self._state)
        return [step for step in self._steps.values() if not self._is_finished(step, state.get(step.label, {}))]

    def _is_finished(self, step: Step, state: dict[str, list[str] | str]) -> bool:
        return state.get("key") == step.key and all(
            os.path.lexists(self._workspace.prepared / n) for n in state["made"]
        )

    def _inputs(self, table: Prepare, plan: Plan) -> object:
        source = self._project.source
        values = self._workspace.on_host | plan.session.axes | {"source": str(source), "out": "", "ranks": ""}
        paths = sources.expand(source, [fill(each, values) for each in (*table.inputs, *table.requires)])
        files = sources.remembered_index(paths)
        commit = table.by_commit and sources.git(source, "rev-parse", "HEAD")
        models = "models" in used(table.run, table.env, self._project.manifest.project.env) and values["models"]
        settings = (table.run, table.env, table.cwd, table.ranks, table.gpus and plan.device)
        return (settings, self._project.manifest.project.env, sources.contents(files), commit, models)

    async def run(self, step: Step, agent: Agent, out: Path, mpi_version: str) -> None:
        context, prepared = self._workspace.context, self._workspace.prepared
        state = {label: each for label, each in read_state(self._state).items() if label != step.label}
        write_whole(self._state, json.dumps(state))
        # Whatever no finished step made is left from an outdated or a half-finished one.
        kept = {name for each in state.values() for name in each["made"]}
        for name in set(os.listdir(prepared)) - kept:
            remove(prepared / name)
        gpus = step.plan.gpus if step.table.gpus else ()
        demand = Demand(
            f"prepare {step.label}", float("inf"), min(step.table.gpus, len(gpus)), gpus, load=0 if gpus else 1
        )
        async with context.scheduler.claim(demand) as devices:
            with context.terminal.activity(demand.label) as activity:
                values = self._workspace.values | step.plan.session.axes
                values |= {"out": str(out), "ranks": str(step.table.ranks or 1)}
                log = out / f"prepare-{step.label.replace('/', '-')}.log"
                job = workspace_job(self._workspace, log, mpi_version, alone=True, gpus=devices)
                job["cwd"] = os.path.join(values["source"], fill(step.table.cwd or "", values))
                job["ranks"], job["timeout"] = step.table.ranks or 0, step.table.timeout * context.options.timeout_scale
                job["env"] = {
                    **self._workspace.step_env(),
                    **session_env(step.plan.session, step.plan.device, devices),
                    **passed_variables(self._project.manifest, context.options.passed_env),
                    **fill_all(self._project.manifest.project.env | step.table.env, values),
                }
                for command in step.table.run:
                    job["shell"] = fill_shell(command, values)
                    await run_step(agent, job, f"prepare step {step.label!r}", activity)
                activity.finish("ready")
        state[step.label] = {"key": step.key, "made": sorted(set(os.listdir(prepared)) - kept)}
        write_whole(self._state, json.dumps(state))
