"""`list`, `plan` and `schema`, which show what a manifest says or may say. None needs Docker, a GPU or MPI."""

import json
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from gpumatrix.cli.commands.choosing import choose, choose_work
from gpumatrix.frameworks import FRAMEWORKS
from gpumatrix.machine.host import Host, inspect_host
from gpumatrix.manifest import json_schema
from gpumatrix.manifest.placeholders import fill_some
from gpumatrix.manifest.tables import AXES, Manifest
from gpumatrix.matrix import Launch, Session
from gpumatrix.plan.forecast import forecast
from gpumatrix.plan.options import Options
from gpumatrix.plan.placement import Plan, plan_session
from gpumatrix.plan.work import build_commands, prepare_steps
from gpumatrix.projects import Project

_SHOWN_KEYS = (
    "skip",
    "left-out",
    *FRAMEWORKS,
    "filter",
    "args",
    "mpirun-args",
    "wrapper",
    "sanitize",
    "gpu-model",
    "tests",
    "share",
    "env",
    "must-pass",
    "evidence",
)


def print_schema(arguments: Namespace) -> int:
    print(json.dumps(json_schema(), indent=2))
    return 0


def list_sessions(arguments: Namespace) -> int:
    _, sessions = choose(arguments)
    rows = [_identity(session) for session in sessions]
    print(json.dumps({"sessions": rows}) if arguments.json else "\n".join(_table(rows)))
    return 0


def show_plans(arguments: Namespace) -> int:
    project, sessions = choose(arguments)
    sessions, options = choose_work(project, sessions, arguments)
    manifest, host = project.manifest, _host_or_cluster(project, sessions, options)
    durations, plans = _past_durations(project), []
    for session in sessions:
        plan = plan_session(manifest, session, host, options)
        plans.append(_plan_as_json(manifest, plan) | {"forecast": forecast(plan, host, options, durations)})
    if arguments.json:
        print(json.dumps({"sessions": plans}, default=asdict))
    else:
        print("\n\n".join("\n".join(_describe(plan)) for plan in plans))
    return 0


def _past_durations(project: Project) -> dict[str, float]:
    from gpumatrix.reports.terminal.errors import print_note  # late, so that listing stays quick
    from gpumatrix.results.history import RunHistory

    history = RunHistory.of(project, print_note)
    return history.durations() if history.database.path.exists() else {}


def _host_or_cluster(project: Project, sessions: list[Session], options: Options) -> Host:
    if not options.cluster or options.build_only:
        return inspect_host()
    from gpumatrix.cluster.available import available_nodes  # late, so that listing stays quick
    from gpumatrix.cluster.request import wants_gpus

    return available_nodes(options.slurm_args, wants_gpus(project.manifest, sessions, options)).as_host()


def _identity(session: Session) -> dict[str, Any]:
    return {
        "name": session.name,
        "suite": session.suite,
        **{axis: session.axes.get(axis) for axis in AXES},
        "gpus": session.gpus,
        "tags": session.tags,
        "axes": session.axes,
    }


def _table(rows: list[dict[str, Any]]) -> Iterator[str]:
    present = dict.fromkeys(axis for row in rows for axis in row["axes"])
    axes = [axis for axis in dict.fromkeys(AXES) | present if axis in present]
    lines = [["name", *axes, "gpus"]]
    for row in rows:
        lines.append([row["name"], *(row["axes"].get(axis, "-") for axis in axes), str(row["gpus"])])
    return aligned(lines)


def _plan_as_json(manifest: Manifest, plan: Plan) -> dict[str, Any]:
    session, image = plan.session, plan.session.image
    return {
        **_identity(session),
        "device": plan.device,
        "notes": plan.notes,
        "image": image.name or image.dockerfile or f"built-in ({session.table.stage})",
        "environment": {key: value for key, value in vars(session.environment).items() if value},
        "build": [fill_some(command, session.axes) for command in build_commands(manifest, session)],
        "prepare": [
            {"name": name, "run": [fill_some(command, session.axes) for command in manifest.prepare[name].run]}
            # Also for the launches that are left out: a plan is often read on another host than the one that runs it.
            for name in prepare_steps(manifest, session.unwaived)
        ],
        "launches": [_launch_as_json(plan, launch) for launch in session.launches],
    }


def _launch_as_json(plan: Plan, launch: Launch) -> dict[str, Any]:
    keys = launch.as_json()
    keys["env"] = launch.env | plan.env
    if spread := launch.narrowing.spread:
        shards = ", ".join(map(str, spread.fractions))
        keys["share"] = f"{spread.fractions[spread.own]:.0%} of its tests' time; spread over shards {shards}"
    if launch.name in plan.left_out:
        keys["left-out"] = plan.left_out[launch.name]
    return keys


def _describe(plan: dict[str, Any]) -> Iterator[str]:
    yield plan["name"]
    yield f"  device: {plan['device']}"
    for note in plan["notes"]:
        yield f"  note: {note}"
    yield f"  image: {plan['image']}"
    for key, value in plan["environment"].items():
        yield f"  {key}: {', '.join(value) if isinstance(value, tuple) else value}"
    for command in plan["build"]:
        yield f"  build: {command}"
    for step in plan["prepare"]:
        for command in step["run"]:
            yield f"  prepare {step['name']}: {command}"
    for launch in plan["launches"]:
        yield from _describe_launch(launch)
    if plan["forecast"]:
        yield f"  forecast: {plan['forecast']}"


def _describe_launch(launch: dict[str, Any]) -> Iterator[str]:
    start = "started directly" if launch["start"] == "direct" else f"{launch['ranks']} ranks"
    yield f"  launch {launch['name']}: {start}, {launch['gpus']} GPUs, timeout {launch['timeout']:g} s"
    for key, default in (("nodes", 1), ("retries", 0), ("split", 1)):
        if launch[key] != default:
            yield f"    {key}: {launch[key]}"
    for key in _SHOWN_KEYS:
        if value := launch.get(key):
            yield f"    {key}: {_as_words(value)}"


def _as_words(value: str | tuple[str, ...] | dict[str, str]) -> str:
    if isinstance(value, dict):
        return " ".join(f"{name}={each}" for name, each in value.items())
    return value if isinstance(value, str) else " ".join(value)


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
